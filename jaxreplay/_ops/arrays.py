"""Array helpers that keep reads cheap and writes in place."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxreplay._ops import platform
from jaxreplay._ops.dtypes import HostArray, PyTree

NOWHERE = -1  # the index of a row that must not be written

_FOR_ONE_THREAD = 2**16  # bytes

Where = Array | tuple[Array, ...]


def _positions(index: Where) -> Array:
    """An index, or a tuple with one for each axis, as one array `[..., axes]`."""
    parts = jnp.broadcast_arrays(*(index if isinstance(index, tuple) else (index,)))
    return jnp.stack(parts, -1) if len(parts) > 1 else parts[0][..., None]


def take(array: Array, index: Where, width: int | None = None) -> Array:
    """Read along the first axes. `NOWHERE` reads row 0.

    With `width`, that many entries are read from the last index on.
    """
    at = _positions(index)
    *shape, axes = at.shape
    if shape and at.size == axes:  # two rows, for the reason given in `_scatter`
        return take(array, tuple(jnp.unstack(jnp.concatenate([at, at]), axis=-1)), width)[:1]
    sizes = (1,) * (axes - 1) + (width or 1,) + array.shape[axes:]
    dropped = axes - (width is not None)
    kept = tuple(range(len(shape), len(shape) + array.ndim - dropped))
    numbers = lax.GatherDimensionNumbers(kept, tuple(range(dropped)), tuple(range(axes)))
    return lax.gather(array, at, numbers, sizes, mode="clip")


def _scatter(
    scatter: Callable[..., Array], array: Array, index: Where, values: Any, width: int | None
) -> Array:
    at = _positions(index)
    axes = at.shape[-1]
    window = (() if width is None else (width,)) + array.shape[axes:]
    values = jnp.broadcast_to(jnp.asarray(values, array.dtype), at.shape[:-1] + window)
    at, values = at.reshape(-1, axes), values.reshape(-1, *window)
    # XLA rewrites a scatter or gather of one row as a slice, may then move it past a write, and
    # copies the array to allow that. A second row, which is never written, prevents the rewrite.
    if len(at) == 1:
        at = jnp.concatenate([at, jnp.full_like(at, NOWHERE)])
        values = jnp.broadcast_to(values, (2, *window))
    numbers = lax.ScatterDimensionNumbers(
        tuple(range(1, values.ndim)), tuple(range(array.ndim - len(window))), tuple(range(axes))
    )
    at = _for_each_seed(at, lax.stop_gradient((array, values)))
    return scatter(array, at, values, numbers, mode="drop")


@custom_vmap
def _for_each_seed(at: Array, operands: tuple[Array, Array]) -> Array:
    """Returns `at`, which under `vmap` gets a seed axis if the operands have one.

    To write at positions that all seeds share, JAX 0.5.3 transposes the whole array.
    """
    return at


@_for_each_seed.def_vmap
def _(size: int, batched: Any, at: Array, operands: tuple[Array, Array]) -> Any:
    return _for_each_seed(at if batched[0] else lax.broadcast(at, (size,)), operands), True


def put(array: Array, index: Where, values: Array | float, width: int | None = None) -> Array:
    """Write along the first axes, skipping `NOWHERE`. `width` is as in `take`.

    Skipping takes the place of `cond`, which `vmap` turns into a select over the whole array.
    """
    return _scatter(lax.scatter, array, index, values, width)


def put_largest(array: Array, index: Where, values: Array) -> Array:
    """`put` for values of at least 0, where the largest wins among equal indices."""
    return _scatter(lax.scatter_max, put(array, index, 0), index, values, None)


def last_of_each(index: Array) -> Array:
    """`NOWHERE` in place of all but the last of equal indices; a scatter may keep any of them."""
    ordered, row = lax.sort((index, jnp.arange(len(index), dtype=jnp.int32)), num_keys=2)
    is_last = ordered != jnp.append(ordered[1:], jnp.int32(NOWHERE))
    return put(index, row, jnp.where(is_last, ordered, NOWHERE))


def once(*values: Array, after: PyTree = None) -> list[Array]:
    """Return 32-bit `values` of one shape unchanged, computed once and `after` some reads.

    XLA copies a whole array when a read of it and a write to it are not ordered by data flow.
    Passing the write's position through here orders them.
    """
    reads = [leaf for leaf in jax.tree.leaves(after) if np.size(leaf)]
    return _once(list(values), lax.stop_gradient(reads))


@jax.custom_jvp
@jax.jit  # traced once for each shape
def _once(values: list[Array], reads: list[Array]) -> list[Array]:
    return _ordered(values, reads)


_once.defjvp(lambda arrays, dots: (_once(*arrays), dots[0]))


@custom_vmap
def _ordered(values: list[Array], reads: list[Array]) -> list[Array]:
    return platform.choose(values, reads, default=_reduced, gpu=_barred, tpu=_barred)


@_ordered.def_vmap
def _(size: int, batched: Any, values: list[Array], reads: list[Array]) -> Any:
    """A value that all seeds share stays shared, although it waits for the reads of each.

    Otherwise a ring's counts would get a seed axis, and a `cond` on `can_sample` would run both
    branches and copy the buffer.
    """
    if differ := any(batched[0]):
        values = [
            x if has else lax.broadcast(x, (size,))
            for x, has in zip(values, batched[0], strict=True)
        ]
    return _once(values, reads), [differ] * len(values)


def _barred(values: list[Array], reads: list[Array]) -> list[Array]:
    return lax.optimization_barrier((values, reads))[0]


def _reduced(values: list[Array], reads: list[Array]) -> list[Array]:
    """On CPU, XLA removes barriers too early, but it keeps a reduction with several results.

    So each value is paired with itself and merged back, beside a flag that depends on the reads.
    """
    flag = jnp.bool_(False)
    for leaf in reads:
        flag ^= leaf[(0,) * leaf.ndim] != jnp.zeros((), leaf.dtype)
    twice = [jnp.broadcast_to(x, (2, *values[0].shape)) for x in (flag.astype(jnp.uint32), *values)]

    def merge(left: list[Array], right: list[Array]) -> list[Array]:
        nothing = left[0] & right[0] & (left[0] ^ right[0])  # always 0, but XLA cannot tell
        cast = lax.bitcast_convert_type  # inside the reduction, it needs no kernel of its own
        pairs = zip(left, right, strict=True)
        return [cast(cast(a, "uint32") | cast(b, "uint32") | nothing, a.dtype) for a, b in pairs]

    return list(lax.reduce(twice, [np.zeros((), x.dtype) for x in twice], merge, [0])[1:])


def after(value: Array, *reads: PyTree) -> Array:
    """`once`, for one value."""
    return once(value, after=reads)[0]


@jax.custom_jvp
@jax.jit  # traced once for each shape
def on_one_thread(rows: Array) -> Array:
    """Returns `rows` `[..., width]`, just taken from a large array, without waking a second thread.

    On CPU, XLA splits a gather among threads by the size of the array that it reads from. For a few
    rows, waking a thread takes longer than the read. But it never splits a kernel that ends in a
    `dynamic_update_slice`, so the rows are written into a slightly wider array. Without this, the
    benchmark's row "DQN, one environment" takes nearly three times as long.
    """
    return _unsplit(rows)


on_one_thread.defjvp(lambda rows, dots: (on_one_thread(*rows), *dots))


@custom_vmap
def _unsplit(rows: Array) -> Array:
    if not 0 < rows.size * rows.dtype.itemsize <= _FOR_ONE_THREAD:
        return rows
    *lead, width = rows.shape
    wider = lax.broadcasted_iota(rows.dtype, (*lead, width + 1), len(lead))
    wider = lax.dynamic_update_slice(wider, rows, (0,) * rows.ndim)
    # Nothing merges with a scatter. Without one, XLA undoes all this for rows that feed a network.
    spare = tuple(jnp.int32(x) for x in (*[0] * len(lead), width))
    return put(wider, spare, 0)[..., :width]


@_unsplit.def_vmap
def _(size: int, batched: Any, rows: Array) -> Any:
    """Decides anew, by the size of the whole batch."""
    return on_one_thread(rows), True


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


def as_divisor(value: Array) -> Array:
    """A safe divisor, for results that are masked anyway where `value` is 0."""
    return jnp.where(value > 0, value, 1)


def aligned_bytes(size: int) -> HostArray:
    """NumPy bytes whose address is a multiple of 64. JAX on CPU would copy any others."""
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]
