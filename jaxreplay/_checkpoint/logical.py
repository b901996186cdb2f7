"""From one shard's state to what a checkpoint keeps, and back. The parts declare the tables.

Every array that goes in or out starts with the environment axis, so it shards like the steps.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreplay._buffer import reading
from jaxreplay._buffer.methods import Methods, as_example, empty_state
from jaxreplay._buffer.operation import Call, Split, engine_of
from jaxreplay._buffer.parts import Parts
from jaxreplay._buffer.sharded import Spread
from jaxreplay._ops.dtypes import DType
from jaxreplay._ops.static import Static, static
from jaxreplay._ring.names import named_leaves
from jaxreplay._ring.ring import Write
from jaxreplay._ring.saved import Columns, Saved
from jaxreplay._ring.state import State
from jaxreplay._ring.types import Array, PyTree, ends


def _tables(parts: Parts, state: State) -> dict[str, tuple[str, Saved]]:
    """Each table, with the field of the state that it restores."""
    owners = {
        "storage": parts.storage.saved(state.storage, state.ring),
        "places": {} if state.places is None else {"places": state.places.saved(state.ring)},
        "sampler": parts.sampler.saved(state.sampler, parts.drawable(state)),
    }
    return {name: (field, x) for field, tables in owners.items() for name, x in tables.items()}


def tables(parts: Parts, state: State) -> dict[str, tuple[Array, Static[tuple[bool, bool]]]]:
    """For each table: its rows, whether it is loaded after `settle`, and whether it is optional."""
    return {
        name: (table.rows, static((field == "sampler", table.optional)))
        for name, (field, table) in _tables(parts, state).items()
    }


def counts(parts: Parts, state: State) -> PyTree:
    """The counters of a state, each with an environment axis.

    A counter of the whole shard goes in its first environment's entry, with zeros in the others.
    """

    def with_first(x: Array) -> Array:
        return jnp.zeros((parts.envs, *x.shape), x.dtype).at[0].set(x)

    shared = jax.tree.map(with_first, {"dropped": state.dropped, "largest": state.largest})
    return shared | {"clock": state.ring.clock, "size": state.ring.size}


def read(parts: Parts, state: State, ages: Array, table: str) -> Columns:
    return _as_saved(state, table, _tables(parts, state)[table][1].block(ages), jnp.uint16)


def begin(parts: Parts, state: State, saved: PyTree) -> State:
    """Set an empty state's clocks and sizes, so that `write` knows where each row goes."""
    return state._replace(
        ring=state.ring._replace(head=saved["head"], size=saved["size"], clock=saved["clock"]),
        dropped=jax.tree.map(lambda x: x[0], saved["dropped"]),
        largest=saved["largest"][0],
    )


def write(parts: Parts, state: State, columns: Columns, ages: Array, table: str) -> State:
    field, saved = _tables(parts, state)[table]
    return state._replace(
        **{field: saved.write(ages, _as_saved(state, table, columns, jnp.float16))}
    )


def settle(parts: Parts, state: State) -> State:
    """Once the steps are in: drop those that did not fit, and find the episodes and the starts."""
    ring = state.ring
    if (evicted := parts.storage.evicted(state.storage, ring, ring.length)) is not None:
        ring = ring.without(evicted)
    slot = ring.oldest(ring.length)
    if ring.episodes is not None:
        steps, held = reading.stored(parts, state, slot), slot >= 0
        last = held & ends(steps, slot.shape)
        ring = ring.record_episodes(Write(held, ring.age(slot), slot, last))
    drawable = parts.drawable(state._replace(ring=ring))
    drawable, _ = drawable.judge(jnp.where(ring.age(slot) >= drawable.lag, slot, -1))
    return state._replace(ring=ring, queue=drawable.queue)


def _as_saved(state: State, table: str, columns: Columns, dtype: DType) -> Columns:
    """A state holds the bits of a bfloat16 as a float16, and a checkpoint as a uint16."""
    leaves = named_leaves(state.layout.value.spec.step)
    carried = {name for name, leaf in leaves.items() if leaf.dtype == jnp.bfloat16}
    return {
        name: lax.bitcast_convert_type(x, dtype)
        if {name, table} & carried and x.dtype.itemsize == 2
        else x
        for name, x in columns.items()
    }


class PerShard:
    """Runs a function of `logical` on every shard of every state in a stack."""

    def __init__(self, buffer: Methods, stack: tuple[int, ...]) -> None:
        engine = engine_of(buffer)
        self.buffer, self.stack, self.parts = buffer, stack, engine.parts
        self.devices, self.sharding = 1, None
        if isinstance(engine, Spread):
            self.devices, self.sharding = engine.devices, engine.placement(len(stack))
        elif jax.process_count() > 1:
            raise ValueError("With several processes, checkpoints need a Sharded buffer.")

    def __call__(
        self, function: Callable[..., Any], donate: bool = False, table: str | None = None
    ) -> Any:
        """Returns `(state, per_env=None, ages=None) -> result`."""
        compiled = _donating if donate else _reading
        return functools.partial(compiled, function, table, self.stack, donate, self.buffer)

    def init(self, example: PyTree) -> State:
        example = as_example(example)
        init: Any = functools.partial(empty_state, self.buffer)
        if not self.stack:
            return init(example)
        for size in reversed(self.stack):
            init = jax.vmap(init, in_axes=None, axis_size=size)
        return jax.jit(init, out_shardings=self.sharding)(example)

    def columns(self, state: State, table: str) -> dict[str, jax.ShapeDtypeStruct]:
        """The shapes and dtypes of one row of a table, by the names of its columns."""
        return jax.eval_shape(self(read, table=table), state, None, np.zeros(1, np.int32))


def _run(
    function: Callable[..., Any],
    table: str | None,
    stack: tuple[int, ...],
    writes: bool,
    buffer: Methods,
    state: State,
    per_env: PyTree = None,
    ages: Array | None = None,
) -> Any:
    def local(*arguments: Any) -> Any:
        return function(*(x for x in (*arguments, table) if x is not None))

    def one(state: State, per_env: PyTree) -> Any:
        call = Call(local, Split.ENV, State if writes else Split.ENV, undivided=1, static={})
        return engine_of(buffer).run(call, state, per_env, ages)

    return functools.reduce(lambda f, _: jax.vmap(f), stack, one)(state, per_env)


_reading = jax.jit(_run, static_argnums=(0, 1, 2, 3))
_donating = jax.jit(_run, static_argnums=(0, 1, 2, 3), donate_argnums=5)
