"""A 64-bit count that needs no x64."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Counter(NamedTuple):
    low: Array
    high: Array

    @classmethod
    def zeros(cls, *shape: int) -> "Counter":
        return cls(jnp.zeros(shape, jnp.uint32), jnp.zeros(shape, jnp.uint32))

    def plus(self, amount: Array) -> "Counter":
        low = self.low + amount.astype(jnp.uint32)
        return Counter(low, self.high + (low < self.low).astype(jnp.uint32))

    def as_float(self) -> Array:
        return self.high.astype(float) * 2.0**32 + self.low.astype(float)
