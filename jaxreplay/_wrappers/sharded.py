"""One buffer over many devices."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from jaxreplay._core import checks
from jaxreplay._core.buffer import Buffer, State
from jaxreplay._core.settings import traced
from jaxreplay._core.types import Array, Batch, Index, PyTree, Scalar, Stats
from jaxreplay._ops.arrays import NOWHERE
from jaxreplay._samplers.base import Peers


class ShardedState(NamedTuple):
    """The state of a `Sharded` buffer. Its fields are private."""

    shards: State  # leaves [devices, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Index:
    local: Index
    shard: Array
    drawn: int = dataclasses.field(metadata={"static": True})  # tells a batch from a slice


@dataclasses.dataclass(frozen=True)
class _Axis(Peers):
    name: str = ""
    count: int = 1

    def sum(self, value: Array) -> Array:
        return lax.psum(value, self.name)

    def max(self, value: Array) -> Array:
        return lax.pmax(value, self.name)


@traced("buffer")
@dataclasses.dataclass(frozen=True)
class Sharded:
    """A `Buffer` spread over one axis of a mesh, with the same methods.

    Capacity, `num_envs` and the batch size are global. Each device holds its share of the
    environments and draws its share of a batch, and only scalars cross devices. Weights make up
    for unequal shards, so use them with `Uniform` too.

    Attributes:
        buffer: The settings. `num_envs` must divide by the size of the axis.
        mesh: May span processes, through `jax.distributed`.
        axis: The mesh axis to shard over.
    """

    buffer: Buffer
    mesh: Mesh
    axis: str = "data"

    def __post_init__(self) -> None:
        checks.instance("buffer", self.buffer, Buffer, "a jaxreplay.Buffer")
        checks.instance("mesh", self.mesh, Mesh, "a jax.sharding.Mesh")
        if self.axis not in self.mesh.axis_names:
            raise ValueError(
                f"The mesh has no axis {self.axis!r}; pick from {self.mesh.axis_names}."
            )
        self._share("num_envs", self.buffer.num_envs)
        if self.buffer._envs * self.buffer._length >= 2**31:
            raise ValueError(f"capacity must be below 2**31, got {self.buffer.capacity}.")

    @jax.jit
    def init(self, example: PyTree) -> ShardedState:
        """As `Buffer.init`. Each device allocates only its own shard."""
        return self._spmd(lambda local, x: _wrap(local.init(x)), [(example, P())], P(self.axis))

    def add(
        self,
        state: ShardedState,
        step: PyTree,
        where: ArrayLike | None = None,
        *,
        priority: ArrayLike | None = None,
    ) -> ShardedState:
        """As `Buffer.add`."""
        return self._add(state, *checks.add_arguments(step, where, priority), False)

    def extend(
        self,
        state: ShardedState,
        steps: PyTree,
        where: ArrayLike | None = None,
        *,
        priority: ArrayLike | None = None,
    ) -> ShardedState:
        """As `Buffer.extend`."""
        return self._add(state, *checks.add_arguments(steps, where, priority), True)

    def sample(
        self, state: ShardedState, key: Array, batch_size: int, beta: Scalar | None = None
    ) -> Batch:
        """As `Buffer.sample`. Rows stay on their device, and are masked if it is empty."""
        return self._sample(state, key, checks.sample_arguments(key, batch_size, beta), beta)

    def update_priorities(
        self, state: ShardedState, index: PyTree, priority: ArrayLike
    ) -> ShardedState:
        """As `Buffer.update_priorities`.

        Keep a whole batch in its order: rows moved to another device's share count as stale.
        An index of any other size is sent to every device, and may be in any order.
        """
        checks.instance("index", index, _Index, "batch.index, or a slice of it")
        return self._update(state, index, checks.unlisted(priority))

    @jax.jit
    def end_episodes(self, state: ShardedState, where: ArrayLike | None = None) -> ShardedState:
        """As `Buffer.end_episodes`."""
        where = checks.mask(checks.unlisted(where), self.buffer._axes)
        return self._map(Buffer.end_episodes, state, (where, P(self.axis)))

    @jax.jit
    def size(self, state: ShardedState) -> Array:
        """As `Buffer.size`."""
        return self._map(lambda local, shard: self._peers.sum(local.size(shard)), state, out=P())

    @jax.jit
    def can_sample(self, state: ShardedState, min_size: ArrayLike = 1) -> Array:
        """As `Buffer.can_sample`, counting over all devices."""
        check = functools.partial(Buffer._can_sample, peers=self._peers)
        return self._map(check, state, (min_size, P()), out=P())

    @jax.jit
    def contents(self, state: ShardedState) -> tuple[PyTree, Array]:
        """As `Buffer.contents`, sharded by environment."""
        return self._map(Buffer.contents, state, out=P(None, self.axis))

    @jax.jit
    def stats(self, state: ShardedState) -> Stats:
        """As `Buffer.stats`, over all devices."""
        return self._map(functools.partial(Buffer._stats, peers=self._peers), state, out=P())

    @property
    def _peers(self) -> _Axis:
        return _Axis(self.axis, self.mesh.shape[self.axis])

    def _share(self, name: str, size: int | None) -> int:
        devices = self._peers.count
        if size is None or size % devices:
            raise ValueError(
                f"{name}={size} does not divide by the {devices} devices on mesh axis "
                f"{self.axis!r}. Use a multiple of {devices}."
            )
        return size // devices

    def _spmd(self, function: Callable[..., Any], inputs: list[tuple[Any, P]], out: P) -> Any:
        """Run `function(local buffer, *values)` on every device, for `(value, spec)` inputs."""
        envs = self._share("num_envs", self.buffer.num_envs)
        local = dataclasses.replace(self.buffer, capacity=envs * self.buffer._length, num_envs=envs)
        values, specs = zip((local, P()), *inputs, strict=True)
        if self.axis in self.mesh.explicit_axes:  # shard_map does not move these by itself
            values = jax.reshard(values, tuple(NamedSharding(self.mesh, s) for s in specs))
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=specs, out_specs=out, check_vma=False
        )(*values)

    def _map(
        self,
        method: Callable[..., Any],
        state: ShardedState,
        *inputs: tuple[Any, P],
        out: P | None = None,
    ) -> Any:
        """Run `method(local buffer, shard, *values)`. Results are split by device by default."""
        self._check(state)

        def run(local: Buffer, state: ShardedState, *values: Any) -> Any:
            result = method(local, jax.tree.map(lambda x: x[0], state.shards), *values)
            return _wrap(result) if isinstance(result, State) else result

        split = P(self.axis)
        return self._spmd(run, [(state, split), *inputs], split if out is None else out)

    def _check(self, state: ShardedState) -> None:
        checks.instance("state", state, ShardedState, "what this Sharded's init or add returned")
        if (shape := state.shards.ring.head.shape[:-1]) != (self._peers.count,):
            raise ValueError(
                f"This state is stacked as {shape}, but the mesh has {self._peers.count} devices. "
                "Use vmap for a stack of seeds, or save and load to change the mesh."
            )

    @functools.partial(jax.jit, static_argnums=5)
    def _add(
        self,
        state: ShardedState,
        steps: PyTree,
        where: Array | None,
        priority: Array | None,
        has_time: bool,
    ) -> ShardedState:
        self._check(state)
        # Checked here too, so that errors speak of global shapes.
        checks.added(state.shards.spec, steps, where, priority, self.buffer._axes, has_time)
        spec = P(None, self.axis) if has_time else P(self.axis)
        return self._map(
            lambda local, shard, rows: local._add(shard, *rows, has_time, self._peers),
            state,
            ((steps, where, priority), spec),
        )

    @functools.partial(jax.jit, static_argnums=3)
    def _sample(
        self, state: ShardedState, key: Array, batch_size: int, beta: Scalar | None
    ) -> Batch:
        rows = self._share("batch_size", batch_size)

        def sample(local: Buffer, shard: State, key: Array, beta: Scalar | None) -> Batch:
            me = lax.axis_index(self.axis)
            batch = local._sample(shard, jax.random.fold_in(key, me), rows, beta, self._peers)
            return batch._replace(index=_Index(batch.index, jnp.full(rows, me), batch_size))

        return self._map(sample, state, (key, P()), (beta, P()))

    @jax.jit
    def _update(self, state: ShardedState, index: _Index, priority: Array) -> ShardedState:
        checks.priorities(priority, index.shard.shape)
        whole = index.shard.shape == (index.drawn,)

        def update(local: Buffer, shard: State, index: _Index, priority: Array) -> State:
            mine, (slot, serial, goal) = index.shard == lax.axis_index(self.axis), index.local
            if whole:  # no other device sees a foreign row, so make it count as stale here
                serial = jnp.where(mine, serial, serial + np.uint32(2**31))
            else:
                slot = jnp.where(mine, slot, NOWHERE)
            return local._update(shard, Index(slot, serial, goal), priority, self._peers)

        spec = P(self.axis) if whole else P()
        return self._map(update, state, (index, spec), (priority, spec))


def _wrap(shard: State) -> ShardedState:
    return ShardedState(jax.tree.map(lambda x: x[None], shard))
