"""Sum, min and max trees that work on a whole batch per level."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._core.types import Array
from jaxreplay._ops.arrays import after, put, put_largest, take

WIDTH = 8
_COMBINE = {"sum": jnp.add, "min": jnp.minimum, "max": jnp.maximum}


def _depth(size: int) -> int:
    return next(depth for depth in range(1, 33) if WIDTH**depth >= size)


def _first_leaf(size: int) -> int:
    return sum(WIDTH**level for level in range(1, _depth(size)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SegmentTree:
    """A heap without its root: in rows of WIDTH nodes, row n + 1 holds the children of node n.

    Leaves are masses of at least 0. A leaf of 0 is absent, also from the minimum.
    """

    nodes: Array
    kind: str = dataclasses.field(metadata={"static": True})
    size: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, kind: str, size: int) -> "SegmentTree":
        nodes = _first_leaf(size) + math.ceil(size / WIDTH) * WIDTH
        return cls(jnp.zeros(nodes, jnp.float32), kind, size)

    @property
    def depth(self) -> int:
        return _depth(self.size)

    @property
    def root(self) -> Array:
        return self._combine(self.nodes[:WIDTH])

    @property
    def leaves(self) -> Array:
        return self.nodes[_first_leaf(self.size) :][: self.size]

    def get(self, leaf: Array) -> Array:
        return take(self.nodes, leaf + _first_leaf(self.size))

    def set(self, *changes: tuple[Array, Array | float], largest: bool = False) -> "SegmentTree":
        """Apply `(leaves, masses)` changes in turn, skipping negative leaves.

        Leaves within one change are distinct, unless the `largest` mass is to win.
        """
        nodes, first = self.nodes, _first_leaf(self.size)
        for leaf, mass in changes:
            write = put_largest if largest else put
            nodes = write(nodes, jnp.where(leaf < 0, leaf, leaf + first), jnp.float32(mass))

        # Parents are recomputed, never adjusted by a difference, so rounding cannot build up.
        def repair(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            nodes, node = carry
            row = lax.div(node, jnp.int32(WIDTH))
            return put(nodes, row - 1, self._combine(take(nodes.reshape(-1, WIDTH), row))), row - 1

        touched = jnp.concatenate([jnp.maximum(leaf, 0).ravel() for leaf, _ in changes])
        nodes, _ = lax.fori_loop(1, self.depth, repair, (nodes, touched + first))
        return dataclasses.replace(self, nodes=nodes)

    def find(self, low: Array, high: Array, uniform: Array) -> Array:
        """Draw a leaf from each interval [low, high) of cumulative mass.

        One float32 cannot tell millions of leaves apart, so each level places a fresh point,
        from `uniform` `[depth, batch]`, in the part of the interval that its node covers.
        """
        uniform = after(uniform)

        def descend(level: Array | int, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            row, low, high = carry
            masses = take(self.nodes.reshape(-1, WIDTH), row)
            edges = [jnp.zeros_like(low)]
            for child in range(WIDTH):
                edges.append(edges[-1] + masses[:, child])
            start, stop = jnp.clip(low, 0, edges[-1]), jnp.clip(high, 0, edges[-1])
            point = start + (stop - start) * uniform[level]
            chosen, edge = jnp.zeros_like(row), edges[0]
            for child in range(1, WIDTH):
                enter = (point >= edges[child]) & (masses[:, child] > 0)
                chosen, edge = jnp.where(enter, child, chosen), jnp.where(enter, edges[child], edge)
            return row * WIDTH + chosen + 1, low - edge, high - edge

        # The first level runs ahead of the loop, so that under shard_map the carry's type is set.
        top = descend(0, (jnp.zeros(low.shape, jnp.int32), low, high))
        row: Array = lax.fori_loop(1, self.depth, descend, top)[0]
        return row - 1 - _first_leaf(self.size)

    def _combine(self, children: Array) -> Array:
        if self.kind == "min":
            children = jnp.where(children > 0, children, jnp.inf)
        # A fixed order of additions gives the same bits however the tree was built.
        return functools.reduce(_COMBINE[self.kind], jnp.unstack(children, axis=-1))
