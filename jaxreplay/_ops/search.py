"""From a rank among all items to its group, given each group's count."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._ops import platform
from jaxreplay._ops.arrays import count, take

_FEW = 64


def split_rank(rank: Array, counts: Array) -> tuple[Array, Array]:
    """Number the items of all groups in turn. Returns each rank's group, and its rank in there."""
    if len(counts) == 1:
        return jnp.zeros_like(rank), rank
    return platform.choose(rank, counts, default=_on_cpu, gpu=_by_comparing, tpu=_by_comparing)


def _on_cpu(rank: Array, counts: Array) -> tuple[Array, Array]:
    """Groups are usually of one size, and then a division takes the place of a long search."""
    if len(counts) <= _FEW:
        return _by_halving(rank, counts)
    are_even = (counts == jnp.maximum(counts[0], 1)).all()
    found: tuple[Array, Array] = lax.cond(are_even, _by_dividing, _by_halving, rank, counts)
    return found


def _by_dividing(rank: Array, counts: Array) -> tuple[Array, Array]:
    group = jnp.clip(lax.div(rank, counts[0]), 0, len(counts) - 1)
    return group, rank - group * counts[0]


def _by_halving(rank: Array, counts: Array) -> tuple[Array, Array]:
    ends = lax.cumsum(counts)
    method = "compare_all" if len(ends) <= _FEW else "scan"
    group = jnp.searchsorted(ends[:-1], rank, side="right", method=method).astype(jnp.int32)
    return group, rank - take(ends - counts, group)


def _by_comparing(rank: Array, counts: Array) -> tuple[Array, Array]:
    """A binary search would be a loop of launches. This compares more, but in only two rounds."""
    width = len(counts) if len(counts) <= _FEW else math.isqrt(len(counts) - 1) + 1
    blocks = jnp.pad(counts, (0, -len(counts) % width)).reshape(-1, width)
    if len(counts) <= _FEW**2:
        starts = _starts(blocks.ravel()).reshape(blocks.shape)
    else:
        starts = _starts(blocks) + _starts(blocks.sum(1, dtype=jnp.int32))[:, None]
    block = sum(
        ((start <= rank).astype(jnp.int32) for start in jnp.unstack(starts[1:, 0])),
        jnp.zeros_like(rank),
    )
    place = count(take(starts, block)[..., 1:] <= rank[..., None], -1)
    return jnp.minimum(block * width + place, len(counts) - 1), rank - take(starts, (block, place))


def _starts(counts: Array) -> Array:
    """The sum of the entries before each one, along the last axis, in one kernel."""
    shape = (*counts.shape, counts.shape[-1])
    mine, other = (lax.broadcasted_iota(jnp.int32, shape, counts.ndim + i) for i in (-1, 0))
    return jnp.sum(jnp.where(other < mine, counts[..., None, :], 0), -1, jnp.int32)
