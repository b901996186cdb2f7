"""Where a `Stateful` keeps its state, and where its batches go."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._core.buffer import Buffer
from jaxreplay._core.state import State
from jaxreplay._core.types import PyTree
from jaxreplay._wrappers.sharded import Sharded


@dataclasses.dataclass(frozen=True)
class Placement:
    device: Any = None
    output: Any = None

    @classmethod
    def checked(cls, buffer: Buffer | Sharded, device: Any, output: Any) -> "Placement":
        if device is not None and not isinstance(device, jax.Device):
            raise TypeError(f'device must be one device, as jax.devices("cpu")[0]; got {device!r}.')
        if output is not None and not isinstance(output, jax.Device | jax.sharding.Sharding):
            raise TypeError(f"output must be a device or a sharding, got {output!r}.")
        if not isinstance(buffer, Sharded):
            if device is None and output is not None:
                (device,) = jnp.zeros(()).devices()
        elif device is not None:
            raise ValueError("A Sharded buffer lies on its mesh. Leave out device=.")
        return cls(device, output)

    def init(self, buffer: Buffer | Sharded, example: PyTree) -> State:
        """Allocates only where the state stays."""
        if self.device is None:
            return buffer.init(example)
        spec = jax.eval_shape(buffer.init, example).layout.value.spec
        with jax.default_device(self.device):
            return self.hold(buffer.init(spec.unpack(spec.zeros())))

    def hold(self, state: State) -> State:
        """NumPy leaves are copied, as their memory cannot be donated."""
        state = jax.tree.map(lambda x: np.array(x) if isinstance(x, np.ndarray) else x, state)
        return jax.device_put(state, self.device)

    def bring(self, tree: PyTree) -> Any:
        """Arrays from wherever batches went, to where the state can use them."""
        if self.device is not None:
            return jax.device_put(tree, self.device) if tree else tree
        return tree if self.output is None else jax.device_get(tree)

    def __reduce__(self) -> tuple[Any, ...]:
        names = [
            (x.platform, x.id) if isinstance(x, jax.Device) else x for x in vars(self).values()
        ]
        return _by_names, tuple(names)


def _by_names(*names: Any) -> Placement:
    def find(platform: str, number: int) -> Any:
        return next(device for device in jax.devices(platform) if device.id == number)

    return Placement(*(find(*name) if isinstance(name, tuple) else name for name in names))
