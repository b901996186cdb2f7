"""Sum, min and max trees that work on a whole batch per level."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._ops import platform
from jaxreplay._ops.arrays import after, on_one_thread, once, put, put_largest, take
from jaxreplay._ops.static import Static, static
from jaxreplay._ops.table import TILE, take_rows

_BITS = 4
WIDTH = 2**_BITS
TOP = 4096  # the levels above one of at most this many nodes are cheaper to compute than to keep
_MANY = 3 * 2**15  # on CPU, XLA splits a read from so many nodes among threads
_FEW = 128  # rows; for more, those threads save about what waking them costs
_COMBINE = {"sum": jnp.add, "min": jnp.minimum, "max": jnp.maximum}


class _Shape(NamedTuple):
    kind: str
    size: int
    kept: tuple[int, ...]  # the rows of WIDTH nodes on each level above the leaves, from the top


class SegmentTree(NamedTuple):
    """Node n of a level combines row n of the level below.

    Leaves are masses of at least 0, and the minimum ignores those that are 0. On CPU, XLA hands
    every read of a large array to several threads, which costs more than a level's work. So the
    many leaves are kept apart from the few inner nodes.
    """

    inner: Array | None
    bottom: Array
    shape: Static[_Shape]

    @classmethod
    def empty(cls, kind: str, size: int) -> "SegmentTree":
        kept: list[int] = []
        rows = _rows(size)
        while rows * WIDTH > TOP:
            kept.insert(0, rows := _rows(rows))
        inner = _zeros(sum(kept)) if kept else None
        return cls(inner, _zeros(_rows(size)), static(_Shape(kind, size, tuple(kept))))

    @property
    def depth(self) -> int:
        return next(d for d in itertools.count(1) if WIDTH**d >= self.shape.value.size)

    @property
    def root(self) -> Array:
        return self._combine(self._top()[0][0])

    @property
    def leaves(self) -> Array:
        return self.bottom[: self.shape.value.size]

    def get(self, leaf: Array) -> Array:
        return take(self.bottom, leaf)

    def set(
        self,
        *changes: tuple[Array, Array | float],
        largest: bool = False,
        near: Array | None = None,
    ) -> "SegmentTree":
        """Apply `(leaves, masses)` changes in turn, skipping negative leaves.

        Leaves within one change are distinct, unless the `largest` mass is to win. If the caller
        knows fewer leaves `near` them, one in every row that changes, only those are repaired.
        """
        bottom, kept = self.bottom, self.shape.value.kept
        for leaf, mass in changes:
            bottom = (put_largest if largest else put)(bottom, leaf, jnp.float32(mass))
        if self.inner is None:
            return self._replace(bottom=bottom)

        # Parents are recomputed, never adjusted by a difference, so rounding cannot build up.
        touched = jnp.concatenate([leaf.ravel() for leaf, _ in changes])
        if near is not None and near.size < touched.size:
            touched = near.ravel()
        parent, on_gpu = jnp.maximum(touched, 0) >> _BITS, self._two_at_once if kept[1:] else None
        inner = platform.choose(self.inner, bottom, parent, default=self._one_by_one, gpu=on_gpu)
        return self._replace(inner=inner, bottom=bottom)

    def _one_by_one(self, inner: Array, bottom: Array, parent: Array) -> Array:
        at = sum(self.shape.value.kept[:-1]) * WIDTH + parent
        return self._upwards(put(inner, at, self._combine(_row(bottom, parent))), parent, 1)

    def _two_at_once(self, inner: Array, bottom: Array, parent: Array) -> Array:
        """For a GPU, where reading many leaves costs less than another launch."""
        kept, above = self.shape.value.kept, parent >> _BITS
        nodes = self._combine(take(bottom.reshape(-1, WIDTH, WIDTH), above))
        own = jnp.take_along_axis(nodes, parent[:, None] & WIDTH - 1, 1, mode="clip")[:, 0]
        at = jnp.stack([sum(kept[:-1]) * WIDTH + parent, sum(kept[:-2]) * WIDTH + above])
        return self._upwards(put(inner, at, jnp.stack([own, self._combine(nodes)])), parent, 2)

    def _upwards(self, inner: Array, parent: Array, done: int) -> Array:
        """Repair the kept levels above the lowest that are `done`."""
        kept = self.shape.value.kept

        def repair(turn: Array | int, inner: Array) -> Array:
            level, node = len(kept) - 1 - done - turn, parent >> (done + turn) * _BITS
            combined = self._combine(_row(inner, _first_row(kept, level + 1) + node))
            return put(inner, _first_row(kept, level) * WIDTH + node, combined)

        return _loop(len(kept) - done, repair, inner)

    def find(self, low: Array, span: Array, uniform: Array) -> tuple[Array, Array]:
        """Draw a leaf from each interval [low, low + span) of cumulative mass, with its mass.

        One float32 cannot tell millions of leaves apart, so each level places a fresh point,
        from `uniform` `[depth, batch]`, in the part of the interval that its node covers.
        """
        kept, top = self.shape.value.kept, self._top()
        # Under shard_map, a loop's first value must already differ between devices. Running the
        # first level before the loops sees to that.
        masses = jnp.broadcast_to(top[0], (len(low), WIDTH))
        found = once(*_choose(masses, low, span, uniform[0]))

        def through(nodes: Array, rows: tuple[int, ...], above: int, found: list[Array]) -> Any:
            def descend(level: Array | int, found: list[Array]) -> list[Array]:
                node, low, _ = found
                masses = _row(nodes, _first_row(rows, level) + node)
                child, *rest = _choose(masses, low, span, uniform[above + level])
                return once(node * WIDTH + child, *rest)

            return _loop(len(rows), descend, found)

        if computed := top[1:-1]:
            nodes = jnp.concatenate(computed).ravel()
            nodes = jnp.pad(nodes, (0, -len(nodes) % TILE))
            found = through(nodes, tuple(map(len, computed)), 1, found)
        if self.inner is not None:
            found = through(self.inner, kept, len(top) - 1, found)
        if self.depth > 1:
            found = through(self.bottom, (0,), self.depth - 1, found)
        return found[0], found[2]

    def _top(self) -> list[Array]:
        """The highest kept level and all above it, each `[rows, WIDTH]`, from the root's row on."""
        _, size, kept = self.shape.value
        nodes = self.bottom if self.inner is None else self.inner
        levels = [nodes[: (kept[0] if kept else _rows(size)) * WIDTH].reshape(-1, WIDTH)]
        while len(levels[0]) > 1:
            level = after(self._combine(levels[0]))
            levels.insert(0, jnp.pad(level, (0, -len(level) % WIDTH)).reshape(-1, WIDTH))
        return levels

    def _combine(self, children: Array) -> Array:
        return _combined(self.shape.value.kind, children)


@functools.partial(jax.jit, static_argnums=0)  # traced once for each shape
def _combined(kind: str, children: Array) -> Array:
    """A fixed order of additions gives the same bits however, and wherever, the tree was built."""

    def halving(parts: list[Array]) -> Array:
        while half := len(parts) // 2:
            parts = list(map(_COMBINE[kind], parts[:half], parts[half:]))
        (nodes,) = parts
        return nodes[..., 0] if nodes.shape[-1] == 1 else halving(jnp.split(nodes, 2, -1))

    if kind == "min":
        children = jnp.where(children > 0, children, jnp.inf)
    # Only if all columns are taken out at once does a GPU combine them in one kernel.
    return platform.choose(
        children, default=lambda x: halving([x]), gpu=lambda x: halving(jnp.split(x, WIDTH, -1))
    )


def _rows(nodes: int) -> int:
    return -(-nodes // WIDTH)


def _zeros(rows: int) -> Array:
    """Padded to whole tiles of 8 lines, or a TPU would copy the array to view it as lines."""
    nodes = rows * WIDTH
    return jnp.zeros(nodes + -nodes % (8 * TILE if nodes > 64 * TILE else TILE), jnp.float32)


def _first_row(rows: tuple[int, ...], level: Array | int) -> Array | int:
    if isinstance(level, int):
        return sum(rows[:level])
    return jnp.asarray(np.cumsum([0, *rows[:-1]]), jnp.int32)[level]


@jax.jit  # traced once for all levels
def _row(nodes: Array, row: Array) -> Array:
    return platform.choose(nodes, row, default=_row_on_cpu, gpu=_plain_row, tpu=_row_on_tpu)


def _plain_row(nodes: Array, row: Array) -> Array:
    return take(nodes.reshape(-1, WIDTH), row)


def _row_on_cpu(nodes: Array, row: Array) -> Array:
    """`on_one_thread` is for small batches, as in the row "Prioritized, 1 env, batch 32"."""
    rows = _plain_row(nodes, row)
    return on_one_thread(rows) if nodes.size >= _MANY and row.size <= _FEW else rows


def _row_on_tpu(nodes: Array, row: Array) -> Array:
    return take_rows(nodes.reshape(-1, TILE), row, WIDTH, TILE)


def _loop(levels: int, body: Callable[..., Any], start: Any) -> Any:
    """On a GPU each turn of a loop costs launches of its own; on a CPU unrolling is slower."""

    def run(start: Any, unroll: bool = False) -> Any:
        return lax.fori_loop(0, levels, lambda i, x: body(jnp.int32(i), x), start, unroll=unroll)

    if levels < 2:
        return body(0, start) if levels else start
    return platform.choose(start, default=run, gpu=functools.partial(run, unroll=True))


@jax.jit
def _choose(masses: Array, low: Array, span: Array, uniform: Array) -> tuple[Array, ...]:
    """Pick a child, never one without mass. Returns it, `low` from its start, and its mass."""
    return platform.choose(masses, low, span, uniform, default=_by_halving, tpu=_by_lanes)


def _point(total: Array, low: Array, span: Array, uniform: Array) -> Array:
    start, stop = jnp.clip(low, 0, total), jnp.clip(low + span, 0, total)
    return start + (stop - start) * uniform


def _by_lanes(masses: Array, low: Array, span: Array, uniform: Array) -> tuple[Array, ...]:
    """`_choose` for a TPU, where taking each column out of an array would be an operation."""
    ends = lax.cumsum(masses, 1)
    edges = jnp.pad(ends[:, :-1], [(0, 0), (1, 0)])
    enter = (_point(ends[:, -1], low, span, uniform)[:, None] >= edges) & (masses > 0)
    child = lax.broadcasted_iota(jnp.int32, masses.shape, 1)
    chosen = jnp.where(enter, child, 0).max(1)
    edge, mass = (jnp.where(child == chosen[:, None], x, 0).sum(1) for x in (edges, masses))
    return chosen, low - edge, mass


def _by_halving(masses: Array, low: Array, span: Array, uniform: Array) -> tuple[Array, ...]:
    sums = [list(jnp.unstack(masses, axis=1))]
    while len(sums[-1]) > 1:
        sums.append([a + b for a, b in zip(sums[-1][::2], sums[-1][1::2], strict=True)])
    point = _point(sums.pop()[0], low, span, uniform)
    child, edge = jnp.zeros(low.shape, jnp.int32), jnp.zeros_like(low)
    while sums:
        left, right = sums.pop()
        enter = (point >= edge + left) & (right > 0)
        child, edge = 2 * child + enter.astype(jnp.int32), jnp.where(enter, edge + left, edge)
        sums = [
            [lax.select(enter, x[len(x) // 2 + i], x[i]) for i in range(len(x) // 2)] for x in sums
        ]
    return child, low - edge, jnp.where(enter, right, left)
