"""Array helpers that keep reads cheap and writes in place."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._types import Array, PyTree

NOWHERE = -1  # the index of a row that must not be written


def take(array: Array, index: Array) -> Array:
    """Read along the first axis. `NOWHERE` reads row 0."""
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def put(array: Array, index: Array | tuple[Array, ...], values: Array | float) -> Array:
    """Write along the first axes, skipping `NOWHERE`.

    Skipping takes the place of `cond`, which `vmap` turns into a select over the whole array.
    """
    return array.at[index].set(values, mode="drop", wrap_negative_indices=False)


def put_largest(array: Array, index: Array | tuple[Array, ...], values: Array) -> Array:
    """`put` for values of at least 0, where the largest wins among equal indices."""
    return put(array, index, 0.0).at[index].max(values, mode="drop", wrap_negative_indices=False)


def after(value: Array, *reads: PyTree) -> Array:
    """Return the integers `value` unchanged, but only once `reads` have been computed.

    XLA copies a whole array when a read of it and a write to it are not ordered by data flow.
    Passing the write's position through here orders them. `lax.optimization_barrier` does not
    on JAX 0.10, so this adds a zero that the compiler cannot see through.
    """
    flag = jnp.int32(0)
    for leaf in jax.tree.leaves(reads):
        flag |= (leaf[(0,) * leaf.ndim] != jnp.zeros((), leaf.dtype)).astype(jnp.int32)
    return value + (lax.population_count(flag) >> 6).astype(value.dtype)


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
