"""Lets `save` and `load` treat plain, sharded and stacked states alike."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreplay._checkpoint import logical
from jaxreplay._core import checks
from jaxreplay._core.buffer import Buffer, State
from jaxreplay._core.types import Array, PyTree
from jaxreplay._wrappers.sharded import Sharded, ShardedState


class Runner:
    """Runs a function of `logical` on every shard of every state in a stack."""

    def __init__(self, buffer: Buffer | Sharded, stack: tuple[int, ...]) -> None:
        self.buffer, self.stack = buffer, stack
        self.sharding: Any
        if isinstance(buffer, Sharded):
            self.settings, self.devices = buffer.buffer, buffer._peers.count
            self.sharding = NamedSharding(buffer.mesh, P(*(None for _ in stack), buffer.axis))
            return
        checks.instance("buffer", buffer, Buffer, "a Buffer or a Sharded")
        if jax.process_count() > 1:
            raise ValueError("With several processes, checkpoints need a Sharded buffer.")
        self.settings, self.devices, self.sharding = buffer, 1, jnp.zeros(()).sharding

    def __call__(
        self, function: Callable[..., Any], donate: bool = False, table: str | None = None
    ) -> Any:
        """Returns `(state, per_env=None, ages=None) -> result`."""
        compiled = _donating if donate else _reading
        return functools.partial(compiled, function, table, self.stack, self.buffer)

    def init(self, example: PyTree) -> Any:
        init: Any = self.buffer.init
        for size in reversed(self.stack):
            init = jax.vmap(init, in_axes=None, axis_size=size)
        placed = self.sharding if isinstance(self.buffer, Sharded) else None
        return jax.jit(init, out_shardings=placed)(example)

    def block(self, state: Any, table: str, rows: int) -> dict[str, jax.ShapeDtypeStruct]:
        ages = np.arange(rows, dtype=np.int32)
        block = jax.eval_shape(self(logical.read, table=table), state, None, ages)
        return {
            n: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.sharding)
            for n, x in block.items()
        }


def _run(
    function: Callable[..., Any],
    table: str | None,
    stack: tuple[int, ...],
    buffer: Buffer | Sharded,
    state: Any,
    per_env: PyTree = None,
    ages: Array | None = None,
) -> Any:
    def local(buffer: Buffer, state: State, *arguments: PyTree) -> Any:
        buffer._check(state)
        return function(buffer, state, *(x for x in (*arguments, table) if x is not None))

    def one(state: Any, per_env: PyTree) -> Any:
        if isinstance(buffer, Sharded):
            return buffer._map(local, state, (per_env, P(buffer.axis)), (ages, P()))
        return local(buffer, state, per_env, ages)

    return functools.reduce(lambda f, _: jax.vmap(f), stack, one)(state, per_env)


_reading = jax.jit(_run, static_argnums=(0, 1, 2))
_donating = jax.jit(_run, static_argnums=(0, 1, 2), donate_argnums=4)


def stack_of(buffer: Buffer | Sharded, state: Any) -> tuple[int, ...]:
    sharded = isinstance(buffer, Sharded)
    checks.instance("state", state, ShardedState if sharded else State, "this buffer's state")
    head = state.shards.ring.head if sharded else state.ring.head
    if isinstance(head, jax.core.Tracer):
        raise TypeError(
            "save writes files, so call it outside jit and vmap. It takes a stack whole."
        )
    return head.shape[: -2 if sharded else -1]


def to_host(tree: PyTree) -> PyTree:
    if jax.process_count() > 1:
        return multihost_utils.process_allgather(tree, tiled=True)
    return jax.device_get(tree)
