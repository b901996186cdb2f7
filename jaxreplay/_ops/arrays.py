"""Array helpers that keep reads cheap and writes in place."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._core.types import Array, PyTree

NOWHERE = -1  # the index of a row that must not be written


def take(array: Array, index: Array) -> Array:
    """Read along the first axis. `NOWHERE` reads row 0."""
    if index.ndim and index.size == 1:  # two rows, for the reason given in `_rows`
        return take(array, jnp.concatenate([index, index]))[:1]
    rest = tuple(range(index.ndim, index.ndim + array.ndim - 1))
    axes = lax.GatherDimensionNumbers(rest, collapsed_slice_dims=(0,), start_index_map=(0,))
    return lax.gather(array, index[..., None], axes, (1, *array.shape[1:]), mode="clip")


def _rows(array: Array, index: Array | tuple[Array, ...], values: Array | float) -> Any:
    """The arguments of a scatter, which has at least two rows.

    XLA turns a scatter or gather of one row into slices, which it moves so freely that it then
    has to copy the array.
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
    rows, values = _rows(put(array, index, 0), index, values)
    return rows.max(values, mode="drop", wrap_negative_indices=False)


def after(value: Array, *reads: PyTree) -> Array:
    """Return `value` unchanged, computed once, and only after `reads` have been.

    XLA copies a whole array when a read of it and a write to it are not ordered by data flow.
    Passing the write's position through here orders them. `lax.optimization_barrier` does not
    on JAX 0.10, so this scatters nothing, to places that depend on `reads`. XLA cannot fuse a
    scatter, which also keeps it from computing `value` anew within each of its users.
    """
    flag = jnp.bool_(False)
    for leaf in jax.tree.leaves(reads):
        flag ^= leaf[(0,) * leaf.ndim] != jnp.zeros((), leaf.dtype)
    outside = jnp.full(2, value.size + flag.astype(jnp.int32))
    return put(value.ravel(), outside, 0).reshape(value.shape)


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


def zero_unless(mask: Array, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.where(expand(mask, x), x, jnp.zeros_like(x)), tree)


def bits(array: Array) -> Array:
    """The array's bits as unsigned integers of at most 32 bits, with more axes if need be."""
    if array.dtype == bool:
        return array.astype(jnp.uint8)
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag], -1)
    return lax.bitcast_convert_type(array, f"uint{min(8 * array.dtype.itemsize, 32)}")
