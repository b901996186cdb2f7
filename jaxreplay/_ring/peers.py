"""Sums, maxima and the like over all shards of a buffer."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax


@dataclasses.dataclass(frozen=True)
class Peers:
    """The shards of one buffer, along a mesh axis. With one shard, values pass unchanged."""

    axis: str | None = None
    count: int = 1

    @property
    def me(self) -> Array:
        return jnp.int32(0) if self.axis is None else lax.axis_index(self.axis)

    def sum(self, value: Array) -> Array:
        return value if self.axis is None else lax.psum(value, self.axis)

    def max(self, value: Array) -> Array:
        # pmax has no derivative, and priorities may be computed inside jax.grad.
        return value if self.axis is None else lax.pmax(lax.stop_gradient(value), self.axis)

    def min(self, value: Array) -> Array:
        return value if self.axis is None else -self.max(-value)

    def all(self, flags: Array) -> Array:
        return self.sum(jnp.sum(~flags, dtype=jnp.int32)) == 0

    def gather(self, per_env: Array) -> Array:
        return per_env if self.axis is None else lax.all_gather(per_env, self.axis, tiled=True)
