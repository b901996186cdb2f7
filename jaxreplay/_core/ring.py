"""Where steps live: one FIFO ring per environment, and the episodes within it.

Slots are numbered `env * length + column`. A step's age is how many newer steps its ring holds.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._core.types import Array, Index, PyTree
from jaxreplay._ops.arrays import NOWHERE, after, count, put, running_count, take
from jaxreplay._ops.counter import Counter


class Write(NamedTuple):
    """Where the rows of one `extend` go. Every field is `[time, envs]`."""

    taken: Array  # not skipped by `where`
    age: Array  # how many taken rows follow
    slot: Array  # NOWHERE if skipped, or overwritten within this write
    ends: Array | None  # taken, and the last step of an episode


class Episodes(NamedTuple):
    """Episodes are numbered modulo the ring's length, which is the most that it can hold."""

    current: Array  # [envs], the number of the next step's episode
    number: Array  # [slots], of each step's episode
    newest: Array  # [envs * length], by number: the slot of the episode's newest step


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ring:
    head: Array  # [envs], the next column to write: the clock modulo the length
    size: Array  # [envs]
    clock: Counter  # [envs], steps ever added
    episodes: Episodes | None
    length: int = dataclasses.field(metadata={"static": True})
    delay: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, envs: int, length: int, delay: int, episodic: bool) -> "Ring":
        zeros, table = jnp.zeros(envs, jnp.int32), jnp.zeros(envs * length, jnp.int32)
        episodes = Episodes(zeros, table, table) if episodic else None
        return cls(zeros, zeros, Counter.zeros(envs), episodes, length, delay)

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
    def drawable(self) -> Array:
        return jnp.maximum(self.size - self.delay, 0)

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

    def by_age(self, age: Array) -> Array:
        """The slots with the ages `[n, envs]`, or NOWHERE where no step is held."""
        held = (age >= 0) & (age < self.size[None])
        return jnp.where(held, self.slot(self.envs[None], age), NOWHERE)

    def nth(self, rank: Array, counts: Array) -> Array:
        """Number the oldest `counts` steps of all rings in turn; return the slot of `rank`."""
        ends = lax.cumsum(counts)
        method = "compare_all" if len(ends) <= 64 else "scan"
        env = jnp.searchsorted(ends[:-1], rank, side="right", method=method).astype(jnp.int32)
        column = take(self.head - self.size - ends + counts, env) + rank
        return env * self.length + column % self.length

    def serial(self, slot: Array) -> Array:
        return take(self.clock.low, self.env(slot)) - 1 - self.age(slot).astype(jnp.uint32)

    def holds(self, index: Index) -> Array:
        """Whether a step drawn earlier is still there."""
        env = self.env(index.slot)
        age = take(self.clock.low, env) - 1 - index.serial
        held = age < take(self.size, env).astype(jnp.uint32)
        return held & (age >= self.delay) & (index.slot >= 0)

    def extent(self, slot: Array) -> tuple[Array, Array]:
        """How many held steps of this step's episode lie before it, and how many after."""
        assert self.episodes is not None
        _, numbers, newest = self.episodes
        env, number = self.env(slot), take(numbers, slot)
        base = env * self.length
        previous = take(newest, base + (number - 1) % self.length)
        is_oldest = number == take(numbers, self.slot(env, take(self.size, env) - 1))
        before = jnp.where(is_oldest, self.older(slot), (slot - previous - 1) % self.length)
        return before, (take(newest, base + number) - slot) % self.length

    def advance(self, taken: Array, ends: Array | None, incoming: PyTree) -> tuple["Ring", Write]:
        """Make room for the rows that are `taken`, once all that is `incoming` is computed."""
        added = after(count(taken, 0), incoming)
        ring = dataclasses.replace(
            self,
            head=(self.head + added) % self.length,
            size=jnp.minimum(self.size + added, self.length),
            clock=self.clock.plus(added),
        )
        age = added[None] - running_count(taken)
        slot = jnp.where(taken & (age < self.length), ring.slot(ring.envs[None], age), NOWHERE)
        write = Write(taken, age, slot, None if ends is None else ends & taken)
        return ring.record_episodes(write), write

    def record_episodes(self, write: Write) -> "Ring":
        if self.episodes is None or write.ends is None:
            return self
        current, numbers, newest = self.episodes
        ended = running_count(write.ends)
        number = (current[None] + ended - write.ends.astype(jnp.int32)) % self.length
        is_newest = (write.slot >= 0) & (write.ends | (write.age == 0))
        entry = jnp.where(is_newest, self.envs[None] * self.length + number, NOWHERE)
        episodes = Episodes(
            (current + ended[-1]) % self.length,
            put(numbers, write.slot, number),
            put(newest, entry, write.slot),
        )
        return dataclasses.replace(self, episodes=episodes)

    def end_episodes(self, ended: Array) -> "Ring":
        if self.episodes is None:
            return self
        current = (self.episodes.current + ended.astype(jnp.int32)) % self.length
        return dataclasses.replace(self, episodes=self.episodes._replace(current=current))

    def released(self, write: Write) -> Array:
        """The slots that a write has made drawable: its own, or with a delay earlier ones."""
        return self.by_age(jnp.where(write.taken, write.age + self.delay, -1))

    def oldest(self, most: int) -> Array:
        """The slots `[most, envs]` of each ring's oldest steps."""
        rank = jnp.arange(min(most, self.length), dtype=jnp.int32)
        return self.by_age(self.size[None] - 1 - rank[:, None])

    def without(self, oldest: Array) -> "Ring":
        """Let go of the `oldest` slots."""
        return dataclasses.replace(self, size=self.size - count(oldest >= 0, 0))
