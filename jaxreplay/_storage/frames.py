"""One observation leaf, kept as a ring of frames per environment.

A stack is a run of consecutive frames. It shares all of them with the stack before it, all but
its newest, or none: whichever a comparison allows.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxreplay._ops.arrays import NOWHERE, after, delayed, expand, take
from jaxreplay._ops.dtypes import bits
from jaxreplay._ops.static import Static, static
from jaxreplay._ops.table import Table
from jaxreplay._ring.ring import Ring, Write
from jaxreplay._ring.saved import Columns, Saved
from jaxreplay._ring.types import Array


def _same(a: Array, b: Array) -> Array:
    """Compare `[time, envs, ...]` by bits: 0.0 is not -0.0, and a NaN is itself."""
    changed = bits(a) ^ bits(b)  # on CPU, a maximum takes a third of the time of an `all`
    return jnp.max(changed, axis=tuple(range(2, changed.ndim)), initial=0) == 0


class Frames(NamedTuple):
    pool: Table  # `length` frames for each environment
    head: Array  # [envs], the next column to write
    clock: Array  # [envs], frames ever written; it may wrap, as only differences are used
    sizes: Static[tuple[int, int]]

    @classmethod
    def empty(cls, frames: Array, ring: Ring, episode_length: float) -> "Frames":
        """An episode needs one frame for each step, and a whole stack for its first observation."""
        envs, stack = len(ring.head), len(frames)
        length = ring.length + math.ceil(ring.length * stack / episode_length) + 2 * stack
        if envs * length >= 2**31:
            raise ValueError(
                f"One device holds fewer than 2**31 frames, but this needs {envs * length}. "
                "Lower the capacity, or raise Compact's episode_length."
            )
        zeros = jnp.zeros(envs, jnp.int32)
        pool = Table.empty(envs * length, [frames[0]])
        return cls(pool, zeros, zeros.astype(jnp.uint32), static((stack, length)))

    @property
    def stack(self) -> int:
        return self.sizes.value[0]

    @property
    def length(self) -> int:
        return self.sizes.value[1]

    def back(self, env: Array, starts: Array) -> Array:
        """How many frames ago the stacks began, from the clocks `[..., stacks]` that they got."""
        return (take(self.clock, env)[..., None] - starts).astype(jnp.int32)

    def read(self, env: Array, back: Array) -> Array:
        """`[..., stack, *frame]`: the stacks that began `back` frames ago."""
        return self.pool.read(self._run(env, back))[0]

    def write(self, stacks: list[Array], write: Write) -> tuple["Frames", Array]:
        """Store each step's `stacks`, which are `[time, envs, stack, *frame]`.

        Also returns the clocks `[time, envs, stacks]` at their first frames.
        """
        stacks = [self.pool.encode([frames]) for frames in stacks]
        rings = write.rings
        env, head, clock = map(
            rings.of, (jnp.arange(len(self.head), dtype=jnp.int32), self.head, self.clock)
        )
        costs = jnp.stack(self._costs(stacks, write.taken, env), 1)  # [time, stacks, envs]
        costs = after(jnp.where(write.taken[:, None], costs, 0), write.slot)
        ends = lax.cumsum(costs.reshape(-1, len(env))).reshape(costs.shape)
        total = ends[-1, -1]
        starts = clock[None, None] + (ends - self.stack).astype(jnp.uint32)
        moved = self._replace(
            head=rings.into(self.head, (head + total) % self.length),
            clock=rings.into(self.clock, clock + total.astype(jnp.uint32)),
        )

        env = env[None, :, None]
        from_end = jnp.arange(self.stack, 0, -1, dtype=jnp.int32)[None, None]
        pool = self.pool
        for i, frames in enumerate(stacks):
            back = (total[None] - ends[:, i])[..., None] + from_end
            keep = (from_end <= costs[:, i, :, None]) & (back <= self.length)
            pool = pool.set(jnp.where(keep, moved._row(env, back), NOWHERE), frames)
        return moved._replace(pool=pool), starts.swapaxes(1, 2)

    def saved(self, needed: Array) -> Saved:
        """The newest frames, `needed` of them for each environment."""

        def rows(ages: Array) -> Array:
            env = jnp.arange(len(self.head), dtype=jnp.int32)[:, None]
            return jnp.where(ages[None] < self.length, self._row(env, ages[None] + 1), NOWHERE)

        def write(ages: Array, columns: Columns) -> Frames:
            return self._replace(pool=self.pool.write(rows(ages), [columns["frame"]]))

        return Saved(needed, lambda ages: {"frame": self.pool.read(rows(ages))[0]}, write)

    def _row(self, env: Array, back: Array) -> Array:
        """Where in the pool the frame lies that was written `back` frames ago."""
        return env * self.length + (take(self.head, env) - back) % self.length

    def _run(self, env: Array, back: Array) -> Array:
        within = lax.broadcasted_iota(jnp.int32, (*back.shape, self.stack), back.ndim)
        return self._row(env[..., None], back[..., None] - within)

    def _costs(self, stacks: list[Array], taken: Array, env: Array) -> list[Array]:
        """How many new frames each stack needs."""
        time, envs = taken.shape
        previous = self.pool.get(self._run(env, jnp.full_like(env, self.stack)))[None]
        if time > 1:
            rows = jnp.arange(time, dtype=jnp.int32)[:, None]
            row = delayed(lax.cummax(jnp.where(taken, rows, -1)), -1)
            earlier = stacks[-1][row, jnp.arange(envs, dtype=jnp.int32)[None]]
            previous = jnp.where(expand(row >= 0, earlier), earlier, previous)
        *first, last = stacks
        costs = []
        if first:
            costs.append(jnp.where(_same(previous, first[0]), jnp.int32(0), self.stack))
            previous = first[0]
        # A step costs at least one frame, even if nothing changed. So each new frame can evict at
        # most one step, which bounds the work of a write.
        slid = _same(previous[:, :, 1:], last[:, :, :-1])
        return [*costs, jnp.where(slid, jnp.int32(1), self.stack)]
