"""Random numbers for the rows of one batch."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._ops.compat import current_trace

_FIRST_STREAM = 0x6A780000  # far from the counters that jax.random uses with the same key


@jax.jit  # traced once for each shape
def threefry(key: Array, x: Array, y: Array) -> Array:
    """Threefry-2x32 (Salmon et al. 2011), the hash behind `jax.random.bits`.

    On CPU JAX runs it as a loop, which costs several times what this one fused kernel does.
    """
    words = key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)
    x, y = x + words[0], y + words[1]
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x = x + y
            y = x ^ (y << turn | y >> (32 - turn))
        x, y = x + words[group % 3], y + words[(group + 1) % 3] + np.uint32(group)
    return x ^ y


def _high_product(a: Array, b: Array) -> Array:
    """The upper 32 bits of `a * b`. On JAX 0.10, `lax.mulhi` does not compile under sharding."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a_high * b_low + (a_low * b_low >> 16)
    return a_high * b_high + (middle >> 16) + (a_low * b_high + (middle & 0xFFFF) >> 16)


def fraction(bits: Array) -> Array:
    """Strictly between 0 and 1."""
    return ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23


@jax.jit
def scaled(high: Array, low: Array, bound: Array | int) -> Array:
    """`bound` times a fraction of 64 bits, rounded down."""
    bound = jnp.broadcast_to(bound, high.shape).astype(jnp.uint32)
    rest = high * bound
    carry = rest + _high_product(low, bound) < rest
    return (_high_product(high, bound) + carry.astype(jnp.uint32)).astype(jnp.int32)


class Noise(NamedTuple):
    """Each call gives one fresh value for every entry of `row`.

    Calls are counted while tracing, and a loop's body is traced once. So inside `scan`, `vmap` and
    the like, draw from `noise.at(i)`.
    """

    key: Array | None  # [2] uint32
    row: Array  # [batch] or, under vmap, a scalar
    streams: Iterator[int]
    trace: Any

    @classmethod
    def of(cls, key: Array | None, shape: tuple[int, ...]) -> "Noise":
        words = key
        if key is not None and (words := jax.random.key_data(key)).shape != (2,):
            words = jax.random.bits(key, (2,), jnp.uint32)
        rows = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
        return cls(words, rows, itertools.count(_FIRST_STREAM), current_trace())

    def of_rows(self, row: Array) -> "Noise":
        """The noise of some of its rows, also as `vmap` hands them out."""
        return self._replace(row=row, trace=current_trace())

    def at(self, turn: Array | int) -> "Noise":
        """Noise that differs with each `turn` of a loop."""
        key = self.of_rows(jnp.uint32(turn)).bits(2)
        return self._replace(key=key, trace=current_trace())

    def bits(self, *shape: int) -> Array:
        """Shaped `[*shape, *row.shape]`."""
        if self.key is None:
            raise ValueError("This view makes random choices, so read needs a key. Pass key=.")
        if self.trace != current_trace():
            raise RuntimeError(
                "Inside scan, vmap or cond, this noise would repeat. Use noise.at(i), with the "
                "loop's index, or draw all values before the loop."
            )
        streams = np.fromiter(self.streams, np.uint32, math.prod(shape))
        streams = streams.reshape(shape + (1,) * self.row.ndim)
        return threefry(self.key, *jnp.broadcast_arrays(streams, self.row))

    def uniform(self, *shape: int) -> Array:
        return fraction(self.bits(*shape))

    def below(self, bound: Array | int) -> Array:
        """Integers in [0, bound), or 0 for a bound of 0. With 64 bits the bias is below 2^-32."""
        return scaled(self.bits(), self.bits(), bound)

    def geometric(self, most: Array, ratio: Array) -> Array:
        """Integers k in [0, most], with a chance in proportion to `ratio**k`, for a ratio to 1."""
        rate = jnp.log(jnp.clip(ratio, 1e-30, 1))
        rate = jnp.minimum(rate, -1e-20)  # at a ratio of 1, the formula's limit is uniform
        reach = jnp.expm1(rate * (most + 1).astype(jnp.float32))
        return jnp.minimum((jnp.log1p(self.uniform() * reach) / rate).astype(jnp.int32), most)
