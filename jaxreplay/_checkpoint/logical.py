"""From one shard's state to what a checkpoint keeps, and back. The parts declare the tables.

Every array that goes in or out starts with the environment axis, so it shards like the steps.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._buffer import reading
from jaxreplay._buffer.parts import Parts
from jaxreplay._ops.static import Static, static
from jaxreplay._ring.flags import ends
from jaxreplay._ring.ring import Write
from jaxreplay._ring.saved import Columns, Saved
from jaxreplay._ring.spec import named_leaves
from jaxreplay._ring.state import State
from jaxreplay._ring.types import Array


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


def counts(parts: Parts, state: State) -> dict[str, Any]:
    """The counters of a state, each with an environment axis.

    A counter of the whole shard goes in its first environment's entry, with zeros in the others.
    """

    def with_first(x: Array) -> Array:
        return jnp.zeros((parts.envs, *x.shape), x.dtype).at[0].set(x)

    shared = jax.tree.map(with_first, {"dropped": state.dropped, "largest": state.largest})
    return shared | {"clock": state.ring.clock, "size": state.ring.size}


def read(parts: Parts, state: State, ages: Array, table: str) -> Columns:
    return _as_saved(state, table, _tables(parts, state)[table][1].block(ages), jnp.uint16)


def begin(parts: Parts, state: State, saved: dict[str, Any]) -> State:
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


def _as_saved(state: State, table: str, columns: Columns, dtype: Any) -> Columns:
    """A state holds the bits of a bfloat16 as a float16, and a checkpoint as a uint16."""
    leaves = named_leaves(state.layout.value.spec.step)
    carried = {name for name, leaf in leaves.items() if leaf.dtype == jnp.bfloat16}
    return {
        name: lax.bitcast_convert_type(x, dtype)
        if {name, table} & carried and x.dtype.itemsize == 2
        else x
        for name, x in columns.items()
    }
