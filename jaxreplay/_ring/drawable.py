"""Which steps may be drawn. Samplers ask here, so none of them knows of `delay` or `Starts`."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxreplay._ops.arrays import NOWHERE, take
from jaxreplay._ops.search import split_rank
from jaxreplay._ring.peers import Peers
from jaxreplay._ring.ring import ALL, Chosen, Ring, Write
from jaxreplay._ring.starts import Places, Queue, Starts
from jaxreplay._ring.types import Array


class Change(NamedTuple):
    """What one call did to the steps. Slots are `[n, envs]`, and may be NOWHERE."""

    write: Write  # new steps; those that were in their slots are gone
    entered: Array  # became drawable: the new steps, or earlier ones that had to wait
    evicted: Array | None  # steps that left although nothing took their slots
    priority: Array | None  # of the write's rows if the user gave any; finite and at least 0
    largest: Array  # the largest priority accepted so far


class Drawable(NamedTuple):
    """One shard's drawable steps. It is put together for each call, and never stored."""

    ring: Ring
    places: Places | None
    queue: Queue | None
    delay: int
    starts: Starts
    peers: Peers

    @classmethod
    def empty(cls, ring: Ring, delay: int, starts: Starts, peers: Peers) -> "Drawable":
        places = None if starts.stride == 1 else Places.empty(ring)
        queue = None if starts == Starts() else Queue.empty(ring)
        return cls(ring, places, queue, delay, starts, peers)

    @property
    def lag(self) -> int:
        """The age at which it is decided, for good, whether a step can be drawn."""
        return max(self.delay, self.starts.length - 1)

    @property
    def withholds(self) -> bool:
        """Whether a step can be held without being drawable."""
        return self.lag > 0 or self.queue is not None

    @property
    def counts(self) -> Array:
        """`[envs]`: how many steps can be drawn."""
        ring = self.ring
        if self.queue is None:
            return jnp.maximum(ring.size - self.lag, 0) if self.lag else ring.size
        return jnp.where(ring.size > self.lag, self.queue.since(ring.oldest(1)[0]), 0)

    def newest(self, env: Array, rank: Array) -> Array:
        """The slot of a ring's drawable step that has `rank` newer drawable ones."""
        if self.queue is None:
            return self.ring.slot(env, rank + self.lag)
        return self.queue.newest(self.ring, env, rank)

    def rank(self, slot: Array) -> Array:
        """How many drawable steps of its ring are newer than this drawable one."""
        if self.queue is None:
            return self.ring.age(slot) - self.lag
        return self.queue.since(slot, self.ring.env(slot)) - 1

    def nth(self, rank: Array, counts: Array) -> Array:
        """Number the newest `counts` drawable steps of all rings in turn; return `rank`'s slot."""
        return self.newest(*split_rank(rank, counts))

    def among(self, slot: Array) -> Array:
        """Of these held slots the drawable ones, and NOWHERE for the others."""
        if not self.withholds:
            return slot
        allowed = self.ring.age(slot) >= self.lag
        if self.places is not None:
            allowed &= take(self.places.held, slot) == 0
        if self.starts.length > 1:
            allowed &= self.ring.extent(slot)[1] >= self.starts.length - 1
        return jnp.where(allowed, slot, NOWHERE)

    def follow(self, write: Write) -> tuple["Drawable", Array]:
        """Take in a write that `ring` has seen. Also returns the slots that became drawable."""
        places = self.places and self.places.add(write, self.starts.stride)
        judged = self.ring.by_age(jnp.where(write.taken, write.age + self.lag, -1), write.rings)
        return self._replace(places=places).judge(judged, write.rings)

    def judge(self, slots: Array, rings: Chosen = ALL) -> tuple["Drawable", Array]:
        """Decide on steps that have reached the age `lag`. Also returns those that can be drawn."""
        if self.queue is None:
            return self, slots
        entered = self.among(slots)
        return self._replace(queue=self.queue.add(self.ring, slots, entered, rings)), entered

    def along(self, change: Change, gap: int) -> Array:
        """Slots at most `gap` apart, along all that changed: its steps, and those that entered."""
        ring, rings, time = self.ring, change.write.rings, len(change.write.slot)
        ages = np.r_[:time:gap, time - 1]
        ages = np.union1d(ages, ages + self.lag).astype(np.int32)[:, None]
        first, head = rings.of(ring.envs)[None] * ring.length, rings.of(ring.head)[None]
        # A run that wraps has two more ends, at the ring's first slot and its last.
        slots = [first + (head - 1 - ages) % ring.length, first, first + ring.length - 1]
        return jnp.concatenate(slots if change.evicted is None else [*slots, change.evicted])

    def end_episodes(self, ended: Array) -> "Drawable":
        places = self.places and self.places.end_episodes(ended)
        return self._replace(ring=self.ring.end_episodes(ended), places=places)
