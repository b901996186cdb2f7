import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._ops.dtypes import Structure
from jaxreplay._ops.static import Static, static
from jaxreplay._ops.table import Table, lane_dtype
from jaxreplay._ring.names import named_leaves
from jaxreplay._ring.ring import Ring, Write
from jaxreplay._ring.saved import Columns, Saved
from jaxreplay._ring.settings import traced
from jaxreplay._ring.types import Array, PyTree
from jaxreplay._storage.base import Storage

_SMALL = 256  # bytes; a larger leaf gains little from sharing a row
_NARROW = 32  # bytes; in windows of steps, a wider leaf of floats is read faster on its own


class _Layout(NamedTuple):
    structure: Structure
    names: tuple[str, ...]
    groups: tuple[tuple[str, ...], ...]  # the leaves of each table


class _State(NamedTuple):
    tables: tuple[Table, ...]
    layout: Static[_Layout]


@traced()
@dataclasses.dataclass(frozen=True)
class Dense(Storage):
    """Every step in full.

    Small leaves share a row, which saves cache misses and launches. But a view or hindsight may
    read one leaf, such as the reward, of many steps. So float leaves share a row only if steps
    are always read as `whole_steps`, and only narrow ones do if they are read `in_windows`.
    """

    whole_steps: bool = False
    in_windows: bool = False

    def init(self, step: PyTree, ring: Ring) -> _State:
        leaves = named_leaves(step)
        groups: dict[Any, list[str]] = {}
        float_limit = (_NARROW if self.in_windows else _SMALL) if self.whole_steps else 0
        for name, leaf in leaves.items():
            most = float_limit if jnp.issubdtype(leaf.dtype, jnp.inexact) else _SMALL
            shares = 0 < leaf.size * leaf.dtype.itemsize <= most
            groups.setdefault(("lanes", lane_dtype(leaf.dtype)) if shares else name, []).append(
                name
            )
        floats, words = (("lanes", np.dtype(dtype)) for dtype in (np.float32, np.uint32))
        float_bytes, word_bytes = (
            sum(leaves[name].size * leaves[name].dtype.itemsize for name in groups.get(group, ()))
            for group in (floats, words)
        )
        # Flags and integers take a third more room in a row of floats. They join it anyway if that
        # makes the row only a little longer, since it saves a table.
        more_lanes = math.ceil(word_bytes / 3) - math.ceil(word_bytes / 4)
        if float_bytes and 4 * more_lanes <= float_bytes / 16:
            groups[floats] += groups.pop(words, [])
        tables = [Table.empty(ring.num_slots, [leaves[n] for n in g]) for g in groups.values()]
        layout = _Layout(
            jax.tree.structure(step), tuple(leaves), tuple(map(tuple, groups.values()))
        )
        return _State(tuple(tables), static(layout))

    def structure(self, state: _State) -> PyTree:
        """A step whose leaves are their names."""
        return jax.tree.unflatten(state.layout.value.structure, state.layout.value.names)

    def write(self, state: _State, steps: PyTree, write: Write) -> _State:
        return self.rewrite(state, write.slot, named_leaves(steps))

    def read(self, state: _State, ring: Ring, slot: Array) -> PyTree:
        leaves: Columns = {}
        for table, names in zip(state.tables, state.layout.value.groups, strict=True):
            leaves.update(zip(names, table.read(slot), strict=True))
        return jax.tree.map(leaves.get, self.structure(state))

    def rewrite(self, state: _State, slot: Array, values: Columns) -> _State:
        # A state that an earlier release pickled may have other names for keys that are enums.
        own_names = named_leaves(self.structure(state))
        values = {own_names[name]: value for name, value in values.items()}

        def written(table: Table, names: tuple[str, ...]) -> Table:
            if not values.keys() & names:
                return table
            row = (
                {}
                if values.keys() >= set(names)
                else dict(zip(names, table.read(slot), strict=True))
            )
            return table.write(slot, [(row | values)[name] for name in names])

        return state._replace(tables=tuple(map(written, state.tables, state.layout.value.groups)))

    def saved(self, state: _State, ring: Ring) -> dict[str, Saved]:
        table = Saved.per_step(
            ring,
            lambda slot: named_leaves(self.read(state, ring, slot)),
            lambda slot, columns: self.rewrite(state, slot, columns),
        )
        return {"steps": table}
