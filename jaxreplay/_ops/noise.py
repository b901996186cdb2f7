"""Random numbers for the rows of one batch."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._core.types import Array

_FIRST_STREAM = 0x6A780000  # far from the counters that jax.random uses with the same key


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


class Noise(NamedTuple):
    """Each call gives one fresh value for every entry of `row`."""

    key: Array  # [2] uint32
    row: Array  # [batch] or, under vmap, a scalar
    streams: Iterator[int]  # advances while tracing

    @classmethod
    def of(cls, key: Array, batch_size: int) -> "Noise":
        words = jax.random.key_data(key)
        if words.shape != (2,):
            words = jax.random.bits(key, (2,), jnp.uint32)
        return cls(words, jnp.arange(batch_size, dtype=jnp.uint32), itertools.count(_FIRST_STREAM))

    def bits(self, *shape: int) -> Array:
        """Shaped `[*shape, *row.shape]`."""
        streams = np.fromiter(self.streams, np.uint32, int(np.prod(shape)))
        streams = streams.reshape(shape + (1,) * self.row.ndim)
        return threefry(self.key, *jnp.broadcast_arrays(streams, self.row))

    def uniform(self, *shape: int) -> Array:
        """Strictly between 0 and 1."""
        return ((self.bits(*shape) >> 9).astype(jnp.float32) + 0.5) * 2.0**-23

    def below(self, bound: Array | int) -> Array:
        """Integers in [0, bound), or 0 for a bound of 0. With 64 bits the bias is below 2^-32."""
        high, low = self.bits(), self.bits()
        bound = jnp.broadcast_to(bound, high.shape).astype(jnp.uint32)
        fraction = high * bound
        carry = fraction + _high_product(low, bound) < fraction
        return (_high_product(high, bound) + carry.astype(jnp.uint32)).astype(jnp.int32)
