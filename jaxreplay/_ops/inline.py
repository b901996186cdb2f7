"""Makes a program run on the thread that calls it, on CPU.

XLA hands a program to one thread, which hands its kernels to another. Waking those, and then the
caller, takes several times as long as a small write and draw. No option of `jit` turns that off,
but the shape of a program does. Each function here takes `one`, a 1 that is an input of the
program, so that XLA cannot simplify the shape away.

JAX documents none of this. If a release changes it, no result changes, but each small `sample` of
a `Stateful` on CPU waits for other threads again. tests/test_inline.py would then fail.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import layout

from jaxreplay._ops.compat import FUSES_LOOPS
from jaxreplay._ops.dtypes import is_key

T = TypeVar("T")


def undispatched(one: Array) -> Array:
    """Returns `one`. A program with a callback, even an unused one, runs on the caller's thread."""
    return lax.cond(True, lambda: one, lambda: jax.pure_callback(abs, one, one))


def changed(one: Array, function: Callable[[T], T], value: T) -> T:
    """`function(value)`, in place, as a loop of one turn. A short program stays on one thread."""
    result: T = lax.fori_loop(jnp.zeros_like(one), one, lambda _, x: function(x), value)
    return result


def made(one: Array, function: Callable[[], T]) -> T:
    """`function()`, wrapped so that it counts as one operation of the program."""
    function = jax.jit(function)  # traced once
    like = jax.eval_shape(function)

    def make(*_: T) -> T:
        result: T = jax.tree.map(_row_major, function())
        return result

    if FUSES_LOOPS:
        return changed(one, make, jax.tree.map(jnp.zeros_like, like))
    # Otherwise a branch is quicker, as it needs no first value.
    result: T = lax.cond(one > 0, make, lambda: jax.tree.map(jnp.zeros_like, like))
    return result


def _row_major(array: Array) -> Array:
    """Without this, XLA transposes a stack of frames outside the wrapper, on other threads."""
    if is_key(array.dtype):
        return array
    constrained: Array = layout.with_layout_constraint(array, layout.Layout((*range(array.ndim),)))
    return constrained
