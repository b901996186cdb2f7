"""Where a `Stateful` keeps its state, and where its batches go."""

import contextlib
import dataclasses
import functools
from collections.abc import Set
from typing import TypeAlias, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxreplay._buffer.operation import engine_of
from jaxreplay._buffer.sharded import AnyBuffer, Sharded, Spread
from jaxreplay._ops import devices
from jaxreplay._ops.devices import Device
from jaxreplay._ring.state import State
from jaxreplay._ring.types import Batch

T = TypeVar("T")
Output: TypeAlias = Device | Sharding | None


@dataclasses.dataclass(frozen=True)
class Placement:
    """Without a `device`, the state lies on the first one, or on its buffer's mesh.

    It is then not committed to that device, so its batches can meet arrays on any other.
    """

    device: Device | None = None
    output: Output = None

    @classmethod
    def checked(
        cls, buffer: AnyBuffer | None, device: Device | None, output: Output
    ) -> "Placement":
        """It reads the caller's default device, so it is made outside the `JaxContext`."""
        if device is not None and not isinstance(device, jax.Device):
            raise TypeError(f'device must be one device, as jax.devices("cpu")[0]; got {device!r}.')
        if output is not None and not isinstance(output, jax.Device | Sharding):
            raise TypeError(f"output must be a device or a sharding, got {output!r}.")
        if isinstance(buffer, Sharded):
            if device is not None:
                raise ValueError("A Sharded buffer lies on its mesh. Leave out device=.")
        elif device is None and (output is not None or devices.default() != devices.first()):
            device = devices.default()
        return cls(device, output)

    def as_default(self) -> contextlib.AbstractContextManager[object]:
        """Within it, a new state takes memory only on the device that will hold it."""
        return contextlib.nullcontext() if self.device is None else jax.default_device(self.device)

    def hold(self, buffer: AnyBuffer, state: State) -> State:
        """Put a state where it stays. NumPy leaves are copied, as JAX cannot donate them."""
        state = jax.tree.map(lambda x: np.array(x) if isinstance(x, np.ndarray) else x, state)
        is_placed = isinstance(state.largest, jax.Array)
        if isinstance(engine := engine_of(buffer), Spread):
            return state if is_placed else jax.device_put(state, engine.placement(0))
        is_elsewhere = is_placed and state.largest.devices() != {devices.first()}
        return jax.device_put(state, self.device or (devices.first() if is_elsewhere else None))

    def hold_batch(self, buffer: AnyBuffer, batch: Batch) -> Batch:
        """Put a batch that was saved where a draw would have left it."""
        if isinstance(engine := engine_of(buffer), Spread):
            return jax.device_put(batch, engine.placement(batch.weight.ndim - 1))
        return jax.device_put(batch, self.device)

    def bring(self, tree: T, home: Set[Device]) -> T:
        """Move arguments to where a state on the devices `home` can use them without following."""
        arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
        if self.device is not None:
            return jax.device_put(jax.tree.map(_off_mesh, tree), self.device) if arrays else tree
        is_elsewhere = any(x.committed and x.sharding.device_set != home for x in arrays)
        return jax.device_get(tree) if is_elsewhere or self.output is not None else tree

    def deliver(self, tree: T) -> T:
        """Move a result to where batches go."""
        if (output := self.output) is None:
            return tree
        if isinstance(output, NamedSharding):
            return jax.device_put(tree, jax.tree.map(lambda x: _fit(output, x.shape), tree))
        return jax.device_put(tree, output)


def _off_mesh(leaf: object) -> object:
    """An array from an explicit mesh would keep that mesh in its type, even on one device."""
    is_on_mesh = isinstance(getattr(leaf, "sharding", None), NamedSharding)
    return jax.device_get(leaf) if is_on_mesh else leaf


def _by_names(*names: devices.Named) -> Placement:
    """Pickles of earlier releases name this function."""
    return Placement(*map(devices.found, names))


@functools.lru_cache(256)
def _fit(output: NamedSharding, shape: tuple[int, ...]) -> NamedSharding:
    """An array that cannot be divided as `output` says goes whole to each of its devices."""
    try:
        output.check_compatible_aval(shape)
        output.shard_shape(shape)
    except ValueError:
        return NamedSharding(output.mesh, PartitionSpec())
    return output
