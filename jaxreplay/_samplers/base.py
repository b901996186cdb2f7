"""The sampler interface, and what prioritized samplers share."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxreplay._core.ring import Ring, Write
from jaxreplay._core.types import Array, Index, Scalar
from jaxreplay._ops.noise import Noise

MAX_MASS = 2.0**90  # leaves float32 room to sum 2^37 of them


class Peers:
    """The buffers that are sampled together with this one. Alone, each reduction is a no-op."""

    count: int = 1

    def sum(self, value: Array) -> Array:
        return value

    def max(self, value: Array) -> Array:
        return value

    def min(self, value: Array) -> Array:
        return -self.max(-value)

    def share(self, mass: Array) -> Array | float:
        """The factor on weights that makes up for every peer drawing equally many rows."""
        if self.count == 1:
            return 1.0
        return self.count * mass / nonzero(self.sum(mass))


class Draw(NamedTuple):
    """Every field is `[batch]`. Rows outside `mask` may hold anything finite."""

    slot: Array
    mask: Array
    probability: Array
    weight: Array
    goal: Array | None = None  # steps ahead to the goal, if the sampler chooses it


class Sampler(abc.ABC):
    """A sampler with no state of its own needs only `draw`."""

    needs_episodes: ClassVar[bool] = False
    picks_goals: ClassVar[bool] = False
    prioritized: ClassVar[bool] = False  # whether priorities mean anything to it
    layout_settings: ClassVar[tuple[str, ...]] = ()  # those that shape its state
    saved_settings: ClassVar[tuple[str, ...]] = ()  # those that give a checkpoint its meaning

    def init(self, ring: Ring) -> Any:
        return None

    def add(
        self,
        state: Any,
        ring: Ring,
        write: Write,
        evicted: Array | None,
        priority: Array | None,
        peers: Peers,
    ) -> Any:
        """Follow a write. `ring` is the ring after it; `evicted` slots left early."""
        return state

    def end_episodes(self, state: Any, ring: Ring, ended: Array) -> Any:
        return state

    @abc.abstractmethod
    def draw(self, state: Any, ring: Ring, noise: Noise, beta: Scalar | None, peers: Peers) -> Draw:
        """Draw one step for each row of `noise`."""

    def holds(self, state: Any, ring: Ring, index: Index) -> Array:
        """Whether an update for `index` is still in time."""
        return ring.holds(index)

    def update(self, state: Any, ring: Ring, index: Index, priority: Array, peers: Peers) -> Any:
        """Set finite, non-negative priorities, skipping negative slots."""
        return state

    def drawable(self, state: Any, ring: Ring) -> Array:
        """How many steps of each environment can be drawn."""
        return ring.drawable

    def masses(self, state: Any, ring: Ring) -> Array:
        """For each slot, a number proportional to its chance."""
        slots = ring.slots
        return ((ring.older(slots) >= 0) & (ring.age(slots) >= ring.delay)).astype(jnp.float32)

    def max_priority(self, state: Any) -> Array:
        return jnp.float32(1)

    def export(self, state: Any, ring: Ring, slot: Array) -> dict[str, Array]:
        """What a checkpoint keeps of these slots."""
        return {}

    def resume(self, state: Any, ring: Ring, max_priority: Array) -> Any:
        """Finish a state whose slots have all been restored."""
        return state

    def restore(self, state: Any, ring: Ring, slot: Array, columns: dict[str, Array]) -> Any:
        """Undo `export`, into a state that began empty."""
        return state


def magnitude(priority: Array) -> Array:
    """`|priority|` in float32. What was finite stays finite, and what was not becomes NaN."""
    priority = jnp.abs(priority.astype(float))
    capped = jnp.minimum(priority, float(np.finfo(np.float32).max))
    return jnp.where(jnp.isfinite(priority), capped, jnp.nan).astype(jnp.float32)


def power(value: Array, exponent: Scalar) -> Array:
    return jnp.minimum(value ** jnp.float32(exponent), MAX_MASS)


def nonzero(value: Array) -> Array:
    """A safe divisor, for results that are masked anyway where `value` is 0."""
    return jnp.where(value > 0, value, 1)
