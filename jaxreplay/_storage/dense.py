import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay._core.ring import Ring
from jaxreplay._core.settings import traced
from jaxreplay._core.spec import named_leaves
from jaxreplay._core.types import Array, PyTree
from jaxreplay._ops.arrays import put, take
from jaxreplay._storage.base import Storage

_SMALL = 256  # bytes; a larger leaf gains little from sharing a row


@dataclasses.dataclass(frozen=True)
class _Place:
    table: int
    start: int
    shape: tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _State:
    tables: list[Array]  # each [slots, width]
    structure: object = dataclasses.field(metadata={"static": True})
    places: tuple[_Place, ...] = dataclasses.field(metadata={"static": True})

    @property
    def layout(self) -> PyTree:
        return jax.tree.unflatten(self.structure, self.places)


@traced()
@dataclasses.dataclass(frozen=True)
class Dense(Storage):
    """Every step in full.

    When steps are read `whole`, small leaves of one dtype share a row, which saves cache misses.
    Views and hindsight read single leaves of many steps, and are faster with a table for each.
    """

    whole: bool = False

    def init(self, step: PyTree, ring: Ring) -> _State:
        leaves, structure = jax.tree.flatten(step)
        widths: dict[tuple[Any, int | None], int] = {}
        places = []
        for number, leaf in enumerate(leaves):
            shared = self.whole and leaf.size * leaf.dtype.itemsize <= _SMALL
            table = leaf.dtype, None if shared else number
            start = widths.setdefault(table, 0)
            places.append(_Place(list(widths).index(table), start, leaf.shape))
            widths[table] += leaf.size
        tables = [jnp.zeros((ring.num_slots, n), dtype) for (dtype, _), n in widths.items()]
        return _State(tables, structure, tuple(places))

    def write(self, state: _State, steps: PyTree, slot: Array, taken: Array) -> _State:
        rows: list[list[Array]] = [[] for _ in state.tables]
        for place, leaf in zip(state.places, jax.tree.leaves(steps), strict=True):
            rows[place.table].append(leaf.reshape(*slot.shape, -1))
        tables = [
            put(t, slot, jnp.concatenate(r, -1)) for t, r in zip(state.tables, rows, strict=True)
        ]
        return dataclasses.replace(state, tables=tables)

    def read(self, state: _State, ring: Ring, slot: Array) -> PyTree:
        rows = [take(table, slot) for table in state.tables]

        def leaf(place: _Place) -> Array:
            flat = rows[place.table][..., place.start : place.start + math.prod(place.shape)]
            return flat.reshape(slot.shape + place.shape)

        return jax.tree.map(leaf, state.layout)

    def truncate(self, state: _State, slot: Array) -> _State:
        place, tables = state.layout.truncated, list(state.tables)
        tables[place.table] = put(
            tables[place.table], (slot, jnp.full_like(slot, place.start)), True
        )
        return dataclasses.replace(state, tables=tables)

    def export(self, state: _State, ring: Ring, slot: Array) -> dict[str, Array]:
        return named_leaves(self.read(state, ring, slot))

    def restore(self, state: _State, slot: Array, columns: dict[str, Array]) -> _State:
        return self.write(
            state, [columns[name] for name in named_leaves(state.layout)], slot, slot >= 0
        )
