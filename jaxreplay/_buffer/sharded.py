"""One buffer over many devices."""

import dataclasses
from typing import Any

from jax.sharding import Mesh

from jaxreplay._buffer.buffer import Buffer
from jaxreplay._buffer.engine import Engine, engine_of
from jaxreplay._buffer.methods import Methods
from jaxreplay._buffer.spread import Spread
from jaxreplay._ops import devices
from jaxreplay._ops.compat import require_recent
from jaxreplay._ring import checks
from jaxreplay._ring.settings import traced


@traced("buffer")
@dataclasses.dataclass(frozen=True)
class Sharded(Methods):
    """A `Buffer` spread over one axis of a mesh, with the same methods.

    Capacity, `num_envs` and the batch size are global. Each device holds its share of the
    environments and draws its share of a batch, and only scalars cross devices. Weights make up
    for unequal shards, so use them with `Uniform` too. An empty shard's rows are masked.

    An index that comes straight from `sample` is used where it lies. Any other works too, but is
    sent to every device.

    Attributes:
        buffer: The settings. `num_envs` must divide by the size of the axis.
        mesh: May span processes, through `jax.distributed`.
        axis: The mesh axis to shard over.

    Examples:
        >>> count, mesh = jax.device_count(), jax.sharding.Mesh(jax.devices(), "data")
        >>> buffer = jxr.Sharded(jxr.Buffer(1000, num_envs=count), mesh)
        >>> state = buffer.add(buffer.init(0), np.arange(count))
        >>> buffer.sample(state, jax.random.key(0), count).data.tolist() == list(range(count))
        True
    """

    buffer: Buffer
    mesh: Mesh
    axis: str = "data"

    def __post_init__(self) -> None:
        require_recent("Sharded")
        checks.instance("buffer", self.buffer, Buffer, "a jaxreplay.Buffer")
        checks.instance("mesh", self.mesh, Mesh, "a jax.sharding.Mesh")
        if self.axis not in self.mesh.axis_names:
            raise ValueError(
                f"The mesh has no axis {self.axis!r}; pick from {self.mesh.axis_names}."
            )
        engine = engine_of(self)
        assert isinstance(engine, Spread)
        engine.share("num_envs", self.buffer.num_envs)
        if engine.parts.envs * engine.parts.length >= 2**31:
            raise ValueError(f"capacity must be below 2**31, got {self.buffer.capacity}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return _by_names, (self.buffer, devices.named(self.mesh), self.axis)


def _by_names(buffer: Buffer, mesh: Any, axis: str) -> Sharded:
    return Sharded(buffer, devices.found(mesh), axis)


@engine_of.register
def _(sharded: Sharded) -> Engine:
    return Spread(engine_of(sharded.buffer).parts, sharded.mesh, sharded.axis)
