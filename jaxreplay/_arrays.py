"""Array helpers that keep reads cheap and writes in place."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._types import Array, PyTree

NOWHERE = -1  # the index of a row that must not be written


def take(array: Array, index: Array) -> Array:
    """Read along the first axis. `NOWHERE` reads row 0."""
    rest = tuple(range(index.ndim, index.ndim + array.ndim - 1))
    axes = lax.GatherDimensionNumbers(rest, collapsed_slice_dims=(0,), start_index_map=(0,))
    return lax.gather(array, index[..., None], axes, (1, *array.shape[1:]), mode="clip")


def _rows(array: Array, index: Array | tuple[Array, ...], values: Array | float) -> Any:
    """The arguments of a scatter, which has at least two rows.

    XLA turns a scatter of one row into a read and a write, and then copies the array.
    """
    index = index if isinstance(index, tuple) else (index,)
    if index[0].size == 1:
        index = tuple(jnp.append(i, jnp.int32(NOWHERE)) for i in index)
        values = jnp.broadcast_to(values, (1, 1, 1, *array.shape[len(index) :]))[0, 0]
    return array.at[index], values


def put(array: Array, index: Array | tuple[Array, ...], values: Array | float) -> Array:
    """Write along the first axes, skipping `NOWHERE`.

    Skipping takes the place of `cond`, which `vmap` turns into a select over the whole array.
    """
    rows, values = _rows(array, index, values)
    return rows.set(values, mode="drop", wrap_negative_indices=False)


def put_largest(array: Array, index: Array | tuple[Array, ...], values: Array) -> Array:
    """`put` for values of at least 0, where the largest wins among equal indices."""
    rows, values = _rows(put(array, index, 0.0), index, values)
    return rows.max(values, mode="drop", wrap_negative_indices=False)


def after(value: Array, *reads: PyTree) -> Array:
    """Return the integers `value` unchanged, but only once `reads` have been computed.

    XLA copies a whole array when a read of it and a write to it are not ordered by data flow.
    Passing the write's position through here orders them. `lax.optimization_barrier` does not
    on JAX 0.10, so this divides by a 1 that the compiler cannot see through. XLA also takes a
    division for too costly to repeat, so it computes `value` once, not within each of its users.
    """
    flag = jnp.int32(0)
    for leaf in jax.tree.leaves(reads):
        flag |= (leaf[(0,) * leaf.ndim] != jnp.zeros((), leaf.dtype)).astype(jnp.int32)
    return lax.div(value, 1 + (lax.population_count(flag) >> 6))


def count(mask: Array, axis: int | None = None) -> Array:
    return jnp.sum(mask, axis, dtype=jnp.int32)


def running_count(mask: Array) -> Array:
    """How many entries up to and including each one are true, along the first axis."""
    return lax.cumsum(mask.astype(jnp.int32))


def delayed(rows: Array, first: int) -> Array:
    """Each row's predecessor along the first axis."""
    return jnp.concatenate([jnp.full_like(rows[:1], first), rows[:-1]])


def expand(mask: Array, like: Array) -> Array:
    """Append axes to `mask` until it broadcasts against `like`."""
    return mask.reshape(mask.shape + (1,) * (like.ndim - mask.ndim))
