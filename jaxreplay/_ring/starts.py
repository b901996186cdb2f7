"""Which places in an episode can be drawn."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp

from jaxreplay._ops.arrays import NOWHERE, put, running_count, take
from jaxreplay._ops.dtypes import MOST
from jaxreplay._ring.ring import Chosen, Ring, Write
from jaxreplay._ring.saved import Columns, Saved
from jaxreplay._ring.settings import settle_whole_numbers
from jaxreplay._ring.types import Array


@dataclasses.dataclass(frozen=True)
class Starts:
    """Limits which steps are drawn, exactly: probabilities and weights count only these.

    A place counts from the episode's true first step, also once that is overwritten. Steps that
    are no `Transition`s form one endless episode. It works with `Uniform` and `Prioritized`.

    Attributes:
        stride: A step's place in its episode must be a multiple of this. `None` allows only an
            episode's first step.
        length: This many steps of the episode, from the drawn one on, must be held.

    Examples:
        >>> replay = jxr.Stateful(jxr.Buffer(8, starts=jxr.Starts(stride=3, length=2)), 0)
        >>> replay.extend(np.arange(7))  # no step follows 6 yet
        >>> print(np.unique(replay.sample(64).data))
        [0 3]
    """

    stride: int | None = 1
    length: int = 1

    def __post_init__(self) -> None:
        settle_whole_numbers(self, length=1)
        if self.stride is not None:
            settle_whole_numbers(self, MOST, stride=1)


class Places(NamedTuple):
    """Each step's place in its episode, modulo the stride, so 0 marks a start.

    With `stride=None`, every step but an episode's first gets 1.
    """

    held: Array  # [slots]
    coming: Array  # [envs], of the next step

    @classmethod
    def empty(cls, ring: Ring) -> "Places":
        return cls(jnp.zeros(ring.num_slots, jnp.int32), jnp.zeros_like(ring.head))

    def add(self, write: Write, stride: int | None) -> "Places":
        place, coming = (
            jnp.minimum(x, 1) if stride is None else x % stride for x in write.places(self.coming)
        )
        return Places(put(self.held, write.slot, place), coming)

    def end_episodes(self, ended: Array) -> "Places":
        return self._replace(coming=jnp.where(ended, 0, self.coming))

    def saved(self, ring: Ring) -> Saved:
        """Row 0 holds the coming step's place, which even an empty ring has. Held steps follow."""

        def read(ages: Array) -> Columns:
            held = take(self.held, ring.by_age(ages[:, None] - 1).T)
            return {"place": jnp.where(ages[None] == 0, self.coming[:, None], held)}

        def write(ages: Array, columns: Columns) -> Places:
            place = columns["place"]
            held = put(self.held, ring.by_age(ages[:, None] - 1).T, place)
            return Places(held, jnp.where(ages[0] == 0, place[:, 0], self.coming))

        return Saved(ring.size + 1, read, write, optional=True)


class Queue(NamedTuple):
    """Each ring's starts, oldest first. Starts leave in that order, so a difference counts them."""

    slots: Array  # [envs * length], a ring of its own for each environment
    earlier: Array  # [slots], how many starts had entered before this step was judged
    head: Array  # [envs]
    clock: Array  # [envs], starts ever entered; it may wrap, as only differences are used

    @classmethod
    def empty(cls, ring: Ring) -> "Queue":
        slots, envs = (jnp.zeros(n, jnp.int32) for n in (ring.num_slots, len(ring.head)))
        return cls(slots, slots.astype(jnp.uint32), envs, envs.astype(jnp.uint32))

    def add(self, ring: Ring, judged: Array, entered: Array, rings: Chosen) -> "Queue":
        """Both are slots `[n, envs]`, oldest first."""
        enters = entered >= 0
        through = running_count(enters)
        before = through - enters.astype(jnp.int32)
        env, head, clock = map(rings.of, (ring.envs, self.head, self.clock))
        entry = env[None] * ring.length + (head[None] + before) % ring.length
        return Queue(
            put(self.slots, jnp.where(enters, entry, NOWHERE), entered),
            put(self.earlier, judged, clock[None] + before.astype(jnp.uint32)),
            rings.into(self.head, (head + through[-1]) % ring.length),
            rings.into(self.clock, clock + through[-1].astype(jnp.uint32)),
        )

    def since(self, slot: Array, env: Array | None = None) -> Array:
        """How many starts lie at or after each judged `slot`. Without `env`, one for each ring."""
        clock = self.clock if env is None else take(self.clock, env)
        return (clock - take(self.earlier, slot)).astype(jnp.int32)

    def newest(self, ring: Ring, env: Array, rank: Array) -> Array:
        return take(self.slots, env * ring.length + (take(self.head, env) - 1 - rank) % ring.length)
