import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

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
    rings: tuple[int, int] | None = None  # with `_ByTime`: how many there are, and their length


class _State(NamedTuple):
    tables: tuple[Table, ...]
    layout: Static[_Layout]


class _ByTime(NamedTuple):
    """Its field has another name, so that Flax and Orbax refuse to fill it from a `_State`."""

    by_time: tuple[Table, ...]
    layout: Static[_Layout]


_Held = _State | _ByTime


@traced()
@dataclasses.dataclass(frozen=True)
class Dense(Storage):
    """Every step in full.

    Small leaves share a row, which saves cache misses and launches. But a view or hindsight may
    read one leaf, such as the reward, of many steps. So float leaves share a row only if steps
    are always read as `whole_steps`, and only narrow ones do if they are read `in_windows`.

    Rows lie ring after ring, so a window is one run of memory. With `by_time` they lie column after
    column, so an add to many rings is one run. That gains a quarter in the benchmark's row "VDN".
    """

    whole_steps: bool = False
    in_windows: bool = False
    by_time: bool = False

    def init(self, step: PyTree, ring: Ring) -> _Held:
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
        if self.by_time:
            rings = len(ring.head), ring.length
            return _ByTime(tuple(tables), static(layout._replace(rings=rings)))
        return _State(tuple(tables), static(layout))

    def structure(self, state: _Held) -> PyTree:
        """A step whose leaves are their names."""
        return jax.tree.unflatten(state.layout.value.structure, state.layout.value.names)

    def write(self, state: _Held, steps: PyTree, write: Write) -> _Held:
        slot, leaves = write.slot, named_leaves(steps)
        if isinstance(state, _State) and min(slot.shape) > 1:  # in the order of the memory
            slot, leaves = jax.tree.map(lambda x: x.swapaxes(0, 1), (slot, leaves))
        return self.rewrite(state, slot, leaves)

    def read(self, state: _Held, ring: Ring, slot: Array) -> PyTree:
        row = _row(state, slot)
        return self._step(state, [table.read(row) for table in state[0]])

    def everything(self, state: _Held, ring: Ring) -> PyTree:
        """All slots, `[envs, length, ...]`. Under `jit`, only what is picked from them is read."""
        envs, length = len(ring.head), ring.length
        if isinstance(state, _State):
            return self._step(state, [table.first(envs, length) for table in state.tables])
        steps = self._step(state, [table.first(length, envs) for table in state.by_time])
        return jax.tree.map(lambda x: x.swapaxes(0, 1), steps)

    def rewrite(self, state: _Held, slot: Array, values: Columns) -> _Held:
        # A state that an earlier release pickled may have other names for keys that are enums.
        own_names = named_leaves(self.structure(state))
        values, row = {own_names[name]: x for name, x in values.items()}, _row(state, slot)

        def written(table: Table, names: tuple[str, ...]) -> Table:
            if not values.keys() & names:
                return table
            has_all = values.keys() >= set(names)
            kept = {} if has_all else dict(zip(names, table.read(row), strict=True))
            return table.write(row, [(kept | values)[name] for name in names])

        tables, layout = state
        return type(state)(tuple(map(written, tables, layout.value.groups)), layout)

    def saved(self, state: _Held, ring: Ring) -> dict[str, Saved]:
        table = Saved.per_step(
            ring,
            lambda slot: named_leaves(self.read(state, ring, slot)),
            lambda slot, columns: self.rewrite(state, slot, columns),
        )
        return {"steps": table}

    def _step(self, state: _Held, by_table: list[list[Array]]) -> PyTree:
        names = itertools.chain(*state.layout.value.groups)
        leaves = dict(zip(names, itertools.chain(*by_table), strict=True))
        return jax.tree.map(leaves.get, self.structure(state))


def _row(state: _Held, slot: Array) -> Array:
    if (rings := state.layout.value.rings) is None:
        return slot
    envs, length = map(jnp.int32, rings)
    return jnp.where(slot < 0, slot, lax.rem(slot, length) * envs + lax.div(slot, length))
