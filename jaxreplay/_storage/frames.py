"""One observation leaf, kept as a ring of frames per environment.

A stack is a run of consecutive frames. It shares all of them with the stack before it, all but
its newest, or none: whichever a comparison allows.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._ops.arrays import NOWHERE, after, delayed, expand, take
from jaxreplay._ops.dtypes import bits
from jaxreplay._ops.static import Static, static
from jaxreplay._ops.table import Table
from jaxreplay._ring.names import named_leaves
from jaxreplay._ring.ring import Ring, Write
from jaxreplay._ring.saved import Columns, Saved
from jaxreplay._ring.types import Array, PyTree


class _Unsaid(int):
    """Axis 0 as a default. Unlike a 0 that was chosen, it may be refused as a likely mistake."""


UNSAID = _Unsaid(0)


class Stacking(NamedTuple):
    shape: tuple[int, ...]  # of the leaf
    stack: int
    axis: int  # from 0

    def split(self, leaf: Array) -> Array:
        """`[..., stack, *frame]`, from `[..., *shape]`."""
        lead = leaf.ndim - len(self.shape)
        if self.stack == 1:
            return jnp.expand_dims(leaf, lead)
        return jnp.moveaxis(leaf.reshape(leaf.shape[:lead] + self._apart), lead + self.axis, lead)

    def join(self, frames: Array) -> Array:
        lead = frames.ndim - (len(self.shape) + 1 if self.stack == 1 else len(self._apart))
        rows = frames.shape[:lead]
        if self.stack > 1 and self.axis:
            # With the other axes merged, XLA on CPU reads and interleaves frames in one kernel.
            sizes = math.prod(self.shape[: self.axis]), math.prod(self._apart[self.axis + 1 :])
            frames = frames.reshape(*rows, self.stack, *sizes).swapaxes(lead, lead + 1)
        return frames.reshape(rows + self.shape)

    @property
    def _apart(self) -> tuple[int, ...]:
        each = self.shape[self.axis] // self.stack
        middle = (self.stack,) if each == 1 else (self.stack, each)
        return self.shape[: self.axis] + middle + self.shape[self.axis + 1 :]


def stackings(obs: PyTree, frame_stack: PyTree, axis: PyTree) -> tuple[Stacking, ...]:
    """Check `Compact`'s settings against each leaf of an example."""
    stacks, axes = _per_leaf("frame_stack", frame_stack, obs), _per_leaf("axis", axis, obs)
    named = named_leaves(obs, "example.obs").items()
    return tuple(
        _checked(name, leaf.shape, stack, axis)
        for (name, leaf), stack, axis in zip(named, stacks, axes, strict=True)
    )


def _per_leaf(name: str, setting: PyTree, obs: PyTree) -> list[int]:
    try:
        spread = jax.tree.map(lambda n, part: [n] * len(jax.tree.leaves(part)), setting, obs)
    except ValueError:
        raise ValueError(
            f"Compact's {name}={setting!r} does not fit the observation's "
            f"{jax.tree.structure(obs)}. Give one number, or one for each entry."
        ) from None
    return jax.tree.leaves(spread)


def _checked(name: str, shape: tuple[int, ...], stack: int, axis: int) -> Stacking:
    if stack == 1:
        return Stacking(shape, 1, 0)
    fits = -len(shape) <= axis < len(shape) and shape[axis] % stack == 0
    likely = shape.index(stack) if stack in shape else None
    if likely is None and len(shape) == 3 and shape[0] == shape[1] > shape[2]:
        likely = None if shape[2] % stack else 2  # an image with its channels last
    # An image's height is often a multiple of the stack by chance.
    if not fits or (isinstance(axis, _Unsaid) and likely):
        fix = (
            f"Pass axis={likely}."
            if likely is not None
            else "Give the axis along which the frames lie or, if only some leaves are stacked, "
            'say which: frame_stack={"pixels": 4, "joints": 1}.'
        )
        if len(shape) == 3 and shape[2] == 3:
            fix = (
                "It looks like one RGB frame, and a frame is no stack: leave out frame_stack, or "
                "stack frames with a wrapper first. If it does hold a stack, name that axis."
            )
        verdict = "so probably not" if fits else "so not"
        raise ValueError(
            f"{name} has shape {shape}, {verdict} {stack} frames along axis {axis}. {fix}"
        )
    return Stacking(shape, stack, axis % len(shape))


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
