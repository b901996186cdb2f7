"""One observation leaf, kept as a ring of frames per environment.

A stack is a run of consecutive frames. It shares all of them with the stack before it, all but
its newest, or none: whichever a comparison allows.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._core.ring import Ring
from jaxreplay._core.types import Array
from jaxreplay._ops.arrays import NOWHERE, after, bits, delayed, expand, put, take


def pool_length(ring_length: int, stack: int) -> int:
    """An episode takes `stack` frames more than it has steps; leave room for one in 100 steps."""
    return ring_length + math.ceil(ring_length * max(stack, 4) / 100) + 2 * stack


def _same(a: Array, b: Array) -> Array:
    """Compare `[time, envs, ...]` by bits: 0.0 is not -0.0, and a NaN is itself."""
    equal = bits(a) == bits(b)
    return jnp.all(equal, axis=tuple(range(2, equal.ndim)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Frames:
    pool: Array  # [envs * pool length, *frame]
    head: Array  # [envs], the next column to write
    clock: Array  # [envs], frames ever written; it may wrap, as only differences are used
    starts: Array  # [slots, stacks per step], the clock at each stack's first frame
    stack: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, frames: Array, stacks_per_step: int, ring: Ring) -> "Frames":
        envs, stack = len(ring.head), len(frames)
        pool = jnp.zeros((envs * pool_length(ring.length, stack), *frames.shape[1:]), frames.dtype)
        starts = jnp.zeros((ring.num_slots, stacks_per_step), jnp.uint32)
        return cls(pool, jnp.zeros(envs, jnp.int32), jnp.zeros(envs, jnp.uint32), starts, stack)

    @property
    def length(self) -> int:
        return len(self.pool) // len(self.head)

    def back(self, ring: Ring, slot: Array) -> Array:
        """`[..., stacks per step]`: how many frames ago each stack of a step began."""
        clock = take(self.clock, ring.env(slot))
        return (clock[..., None] - take(self.starts, slot)).astype(jnp.int32)

    def needed(self, ring: Ring) -> Array:
        """`[envs]`: how many of the newest frames the held steps use."""
        oldest = ring.slot(ring.envs, ring.size - 1)
        return jnp.where(ring.size > 0, self.back(ring, oldest)[:, 0], 0)

    def row(self, env: Array, back: Array) -> Array:
        """Where in the pool the frame lies that was written `back` frames ago."""
        return env * self.length + (take(self.head, env) - back) % self.length

    def read(self, env: Array, back: Array) -> Array:
        """`[..., stack, *frame]`: the stacks that began `back` frames ago."""
        within = lax.broadcasted_iota(jnp.int32, (*back.shape, self.stack), back.ndim)
        return take(self.pool, self.row(env[..., None], back[..., None] - within))

    def write(self, stacks: list[Array], slot: Array, taken: Array) -> "Frames":
        """Store each step's `stacks`, which are `[time, envs, stack, *frame]`."""
        costs = jnp.stack(self._costs(stacks, taken), 1)  # [time, stacks per step, envs]
        costs = jnp.where(taken[:, None], costs, 0)
        ends = lax.cumsum(costs.reshape(-1, len(self.head))).reshape(costs.shape)
        total = after(ends[-1, -1], slot)
        starts = self.clock[None, None] + (ends - self.stack).astype(jnp.uint32)
        moved = dataclasses.replace(
            self,
            head=(self.head + total) % self.length,
            clock=self.clock + total.astype(jnp.uint32),
            starts=put(self.starts, slot, starts.swapaxes(1, 2)),
        )

        env = jnp.arange(len(self.head), dtype=jnp.int32)[None, :, None]
        from_end = jnp.arange(self.stack, 0, -1, dtype=jnp.int32)[None, None]
        pool = self.pool
        for i, frames in enumerate(stacks):
            back = (total[None] - ends[:, i])[..., None] + from_end
            keep = (from_end <= costs[:, i, :, None]) & (back <= self.length)
            pool = put(pool, jnp.where(keep, moved.row(env, back), NOWHERE), frames)
        return dataclasses.replace(moved, pool=pool)

    def _costs(self, stacks: list[Array], taken: Array) -> list[Array]:
        """How many new frames each stack needs."""
        time, envs = taken.shape
        env = jnp.arange(envs, dtype=jnp.int32)
        previous = self.read(env, jnp.full_like(env, self.stack))[None]
        if time > 1:
            rows = jnp.arange(time, dtype=jnp.int32)[:, None]
            row = delayed(lax.cummax(jnp.where(taken, rows, -1)), -1)
            earlier = stacks[-1][row, env[None]]
            previous = jnp.where(expand(row >= 0, earlier), earlier, previous)
        *first, last = stacks
        costs = []
        if first:
            costs.append(jnp.where(_same(previous, first[0]), jnp.int32(0), self.stack))
            previous = first[0]
        # The last stack always costs a frame, which bounds how many steps a write can evict.
        slid = _same(previous[:, :, 1:], last[:, :, :-1])
        return [*costs, jnp.where(slid, jnp.int32(1), self.stack)]
