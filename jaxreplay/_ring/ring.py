"""Where steps live: one FIFO ring per environment, and the episodes within it.

Slots are numbered `env * length + column`. A step's age is how many newer steps its ring holds.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreplay._ops.arrays import NOWHERE, after, count, put, running_count, take
from jaxreplay._ops.dtypes import Counter
from jaxreplay._ops.search import split_rank
from jaxreplay._ops.static import Static, static
from jaxreplay._ring.types import Array, PyTree


class Chosen(NamedTuple):
    """The rings that a call writes to. Within that call, an axis of `envs` counts only these."""

    env: Array | None = None  # distinct, or NOWHERE for an entry to skip; `None` is all rings

    def of(self, per_ring: Array) -> Array:
        """Their entries of an array `[rings]`, with 0 for those to skip."""
        if self.env is None:
            return per_ring
        return jnp.where(self.env >= 0, take(per_ring, self.env), 0)

    def into(self, per_ring: Array, new: Array) -> Array:
        """An array `[rings]` with their entries replaced."""
        return new if self.env is None else put(per_ring, self.env, new)


ALL = Chosen()


class Write(NamedTuple):
    """Where the rows of one `extend` go. Every array is `[time, envs]`."""

    taken: Array  # not skipped by `where`
    age: Array  # how many taken rows follow
    slot: Array  # NOWHERE if skipped, or overwritten within this write
    ends: Array | None  # taken, and the last step of an episode
    rings: Chosen = ALL

    def places(self, carried: Array) -> tuple[Array, Array]:
        """Each row's place in its episode, and the place of the step that will come next.

        `carried` is the place of each ring's next step, before this write. It has an entry for
        every ring, chosen or not, and so has the second result.
        """
        added, earlier = count(self.taken, 0)[None], -self.rings.of(carried)[None]
        ends = jnp.zeros_like(self.taken) if self.ends is None else self.ends
        # Where each row's episode starts, counted in this write's rows; negative if earlier.
        next_start = lax.cummax(jnp.where(ends, added - self.age, earlier))
        start = jnp.concatenate([earlier, next_start[:-1]])
        return added - 1 - self.age - start, self.rings.into(carried, added[0] - next_start[-1])


class Episodes(NamedTuple):
    """Episodes are numbered modulo the ring's length, which is the most that it can hold."""

    current: Array  # [envs], the number of the next step's episode
    number: Array  # [slots], of each step's episode
    newest: Array  # [envs * length], by number: the slot of the episode's newest step


class Ring(NamedTuple):
    head: Array  # [envs], the next column to write: the clock modulo the length
    size: Array  # [envs]
    clock: Counter  # [envs], steps ever added
    episodes: Episodes | None
    columns: Static[int]

    @classmethod
    def empty(cls, envs: int, length: int, episodic: bool) -> "Ring":
        zeros, table = jnp.zeros(envs, jnp.int32), jnp.zeros(envs * length, jnp.int32)
        episodes = Episodes(zeros, table, table) if episodic else None
        return cls(zeros, zeros, Counter.zeros(envs), episodes, static(length))

    @property
    def length(self) -> int:
        return self.columns.value

    @property
    def envs(self) -> Array:
        return jnp.arange(len(self.head), dtype=jnp.int32)

    @property
    def num_slots(self) -> int:
        return len(self.head) * self.length

    @property
    def slots(self) -> Array:
        return jnp.arange(self.num_slots, dtype=jnp.int32)

    @property
    def newest(self) -> Array:
        """`[envs]`: each ring's newest slot, or NOWHERE."""
        return self.by_age(jnp.zeros_like(self.head)[None])[0]

    @property
    def has_lost(self) -> Array:
        """`[envs]`: whether any step has left."""
        return (self.clock.high > 0) | (self.clock.low > self.size.astype(jnp.uint32))

    def env(self, slot: Array) -> Array:
        return lax.div(slot, jnp.int32(self.length))

    def age(self, slot: Array) -> Array:
        return (take(self.head, self.env(slot)) - 1 - slot) % self.length

    def older(self, slot: Array) -> Array:
        """How many held steps are older than this one; negative if it is not held."""
        return take(self.size, self.env(slot)) - 1 - self.age(slot)

    def slot(self, env: Array, age: Array) -> Array:
        return env * self.length + (take(self.head, env) - 1 - age) % self.length

    def shift(self, slot: Array, offset: Array | int) -> Array:
        """The slot that lies `offset` steps later in the same ring."""
        if isinstance(offset, int) and not offset:
            return slot
        return self.env(slot) * self.length + (slot + offset) % self.length

    def by_age(self, age: Array, rings: Chosen = ALL) -> Array:
        """The slots with the ages `[n, envs]`, or NOWHERE where no step is held."""
        env, head, size = (rings.of(x)[None] for x in (self.envs, self.head, self.size))
        slot = jnp.where(age < head, env, env + 1) * self.length + head - 1 - age
        return jnp.where((age >= 0) & (age < size), slot, NOWHERE)

    def nth(self, rank: Array) -> Array:
        """Number the held steps of all rings in turn; return the slot of `rank`."""
        return self.slot(*split_rank(rank, self.size))

    def serial(self, slot: Array) -> Array:
        """How many steps the ring had been given before this one, modulo 2^32."""
        return take(self.clock.low, self.env(slot)) - 1 - self.age(slot).astype(jnp.uint32)

    def find(self, env: Array, serial: Array) -> Array:
        """The slot of the step that got this serial number, or NOWHERE if it is not held."""
        age = take(self.clock.low, env) - 1 - serial
        held = (env >= 0) & (env < len(self.head)) & (age < take(self.size, env).astype(jnp.uint32))
        return jnp.where(held, self.slot(env, age.astype(jnp.int32)), NOWHERE)

    def extent(self, slot: Array) -> tuple[Array, Array]:
        """How many held steps of this step's episode lie before it, and how many after."""
        if self.episodes is None:  # steps without flags form one endless episode
            return self.older(slot), self.age(slot)
        _, numbers, newest = self.episodes
        env, number = self.env(slot), take(numbers, slot)
        base = env * self.length
        previous = take(newest, base + (number - 1) % self.length)
        is_oldest = number == take(numbers, self.slot(env, take(self.size, env) - 1))
        before = jnp.where(is_oldest, self.older(slot), (slot - previous - 1) % self.length)
        return before, (take(newest, base + number) - slot) % self.length

    def advance(
        self,
        taken: Array,
        ends: Array | None,
        incoming: PyTree,
        rings: Chosen = ALL,
        takes_all: bool = False,
    ) -> tuple["Ring", Write]:
        """Make room for the rows that are `taken`, once all that is `incoming` is computed.

        If the caller knows that it `takes_all`, they need not be counted.
        """
        # XLA would count a long constant mask while compiling, which can take half a minute on a
        # GPU. A mask that depends on the head, which is never negative, is not constant.
        if len(taken) > 1:
            taken &= rings.of(self.head)[None] >= 0
        if takes_all:
            added = jnp.full_like(self.head, len(taken))
            through = jnp.arange(1, len(taken) + 1, dtype=jnp.int32)[:, None]
        else:
            added = rings.into(jnp.zeros_like(self.head), count(taken, 0))
            through = running_count(taken)
        # Every write's position comes from `added`, so these zeros make all writes wait. They come
        # from an array that XLA cannot simplify, since a GPU then moves all counts in one kernel.
        countdown = np.arange(len(self.head), dtype=np.int32)[::-1]
        added += jnp.minimum(after(jnp.asarray(countdown), incoming), 0)
        ring = self._replace(
            head=(self.head + added) % self.length,
            size=jnp.minimum(self.size + added, self.length),
            clock=self.clock.plus(added),
        )
        age = rings.of(added)[None] - through
        slot = jnp.where(taken, ring.by_age(age, rings), NOWHERE)
        write = Write(taken, age, slot, None if ends is None else ends & taken, rings)
        return ring.record_episodes(write), write

    def record_episodes(self, write: Write) -> "Ring":
        if self.episodes is None or write.ends is None:
            return self
        (everyones, numbers, newest), rings = self.episodes, write.rings
        current, ended = rings.of(everyones), running_count(write.ends)
        number = (current[None] + ended - write.ends.astype(jnp.int32)) % self.length
        is_newest = (write.slot >= 0) & (write.ends | (write.age == 0))
        entry = jnp.where(is_newest, rings.of(self.envs)[None] * self.length + number, NOWHERE)
        episodes = Episodes(
            rings.into(everyones, (current + ended[-1]) % self.length),
            put(numbers, write.slot, number),
            put(newest, entry, write.slot),
        )
        return self._replace(episodes=episodes)

    def end_episodes(self, ended: Array) -> "Ring":
        if self.episodes is None:
            return self
        current = (self.episodes.current + ended.astype(jnp.int32)) % self.length
        return self._replace(episodes=self.episodes._replace(current=current))

    def oldest(self, most: int, rings: Chosen = ALL) -> Array:
        """The slots `[most, envs]` of each ring's oldest steps."""
        age = rings.of(self.size)[None] - 1 - jnp.arange(most, dtype=jnp.int32)[:, None]
        return self.by_age(age, rings)

    def without(self, oldest: Array, rings: Chosen = ALL) -> "Ring":
        """Let go of the `oldest` slots."""
        return self._replace(
            size=rings.into(self.size, rings.of(self.size) - count(oldest >= 0, 0))
        )


class Window(NamedTuple):
    """The steps around a drawn one, by their offset from it."""

    # The step at an offset. A view may read whole steps, as XLA drops the leaves that go unused.
    read: Callable[[Array | int], PyTree]
    # How many steps of the episode lie before and after the one at an offset.
    extent: Callable[[Array | int], tuple[Array, Array]]
    # How many steps the ring holds before and after the drawn one, in whatever episode.
    held: tuple[Array, Array]
