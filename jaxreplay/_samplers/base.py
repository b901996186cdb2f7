"""The sampler interface, and the way from priorities to masses and weights.

Only `draw` is required; every other ability is a hook with a default.
"""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._ops.arrays import as_divisor, put, take
from jaxreplay._ops.noise import Noise
from jaxreplay._ring.drawable import Change, Drawable
from jaxreplay._ring.names import named_leaves
from jaxreplay._ring.peers import Peers
from jaxreplay._ring.saved import Columns, Persistent, Saved
from jaxreplay._ring.starts import Starts
from jaxreplay._ring.types import Array, PyTree, Scalar


class Draw(NamedTuple):
    """One shard's rows, `[batch]`. Those outside `mask` may hold anything finite."""

    slot: Array
    mask: Array
    probability: Array  # within this shard
    weight: Array | float = 1.0
    total: Array | None = None  # the shard's mass; by default its number of drawable steps
    goal: Array | None = None  # how many steps ahead the goal lies, if the sampler chose it


class Update(NamedTuple):
    """Rows `[n]` of new priorities. A slot may repeat, and may be held but not drawable."""

    slot: Array  # NOWHERE for rows to skip
    priority: Array  # finite and at least 0
    goal: Array | None


class Sampler(Persistent, abc.ABC):
    """Chooses which steps are drawn. `state` is the sampler's own, from `init`."""

    chooses_goals: ClassVar[bool] = False  # it draws a later step too, so an index names a pair
    may_run_dry: ClassVar[bool] = False  # an add can leave it with nothing to draw
    priority_refusal: ClassVar[str | None] = None  # why it takes no `priority=` with new steps

    @property
    def takes_priorities(self) -> bool:
        return type(self).update is not Sampler.update

    @abc.abstractmethod
    def draw(self, state: PyTree, drawable: Drawable, noise: Noise, beta: Scalar | None) -> Draw:
        """Draw one step for each row of `noise`."""

    def init(self, drawable: Drawable) -> PyTree:
        return None

    def add(self, state: PyTree, drawable: Drawable, change: Change) -> PyTree:
        """Follow a change that `drawable` has already seen."""
        return state

    def update(self, state: PyTree, drawable: Drawable, update: Update) -> PyTree:
        """Take new priorities, which the buffer has checked and counted."""
        return state

    def accepts(
        self, state: PyTree, drawable: Drawable, slot: Array, goal: Array | None
    ) -> tuple[Array, Array]:
        """For each row of an update: whether it came in time, and whether `update` gets it."""
        return slot >= 0, slot >= 0

    def end_episodes(
        self, state: PyTree, drawable: Drawable, ended: Array, largest: Array
    ) -> PyTree:
        """Follow a call that `ended` the open episode of some rings, `[envs]`."""
        return state

    def retuned(self, state: PyTree, drawable: Drawable, old: Self) -> PyTree:
        """The state that an `old` sampler's would be, had it had this one's `saved_settings`."""
        return state

    def check_retunable(self) -> None:
        """Raise if its state no longer tells the priorities that `retuned` needs."""

    def check(self, hindsight: Any, starts: Starts) -> None:
        """Raise if it cannot work with these parts."""

    def masses(self, state: PyTree) -> Array | None:
        """Numbers in proportion to the chances of what it draws, or `None` if those are equal."""
        return None

    def counts(self, state: PyTree, drawable: Drawable) -> Array:
        """`[envs]`: how many steps it can draw."""
        return drawable.counts

    def chances(self, state: PyTree, drawable: Drawable, slot: Array) -> Array:
        """For held slots `[n]`: the probability that one draw from this shard picks each."""
        counts = self.counts(state, drawable)
        is_counted = drawable.rank(slot) < take(counts, drawable.ring.env(slot))
        each = 1 / as_divisor(counts.sum()).astype(jnp.float32)
        return jnp.where((drawable.among(slot) >= 0) & is_counted, each, 0)

    def priorities(self, state: PyTree, drawable: Drawable, slot: Array) -> Array | None:
        """For held slots `[n]`: the priority last set, or `None` if a step has none of its own."""
        return None

    def waits_for(self, starts: Starts, ring_length: int) -> str:
        """Why it can draw none of the steps that `delay` has released, and what to do."""
        return (
            f"{starts} allows none of them. Add steps until a ring holds one that it allows, with "
            f"{starts.length - 1} more of its episode. If that never happens in a ring of "
            f"{ring_length}, raise the capacity, or lower the stride or the length."
        )

    def saved(self, state: PyTree, drawable: Drawable) -> dict[str, Saved]:
        """The tables of a checkpoint.

        By default they hold every leaf: one that is `[slots, ...]` for each held step, one that is
        `[envs, ...]` for each environment, and any other once for each shard.
        """
        ring, leaves = drawable.ring, named_leaves(state, "state")
        by_step = [name for name, x in leaves.items() if x.shape[:1] == (ring.num_slots,)]
        by_env = {name: x.shape[:1] == ring.head.shape for name, x in leaves.items()}
        rest = [name for name in leaves if name not in by_step]

        def replaced(new: Columns) -> PyTree:
            return jax.tree.unflatten(jax.tree.structure(state), (leaves | new).values())

        def row(name: str) -> Array:
            shape = leaves[name].shape if by_env[name] else ring.head.shape + leaves[name].shape
            return jnp.broadcast_to(leaves[name], shape)[:, None]

        per_step = Saved.per_step(
            ring,
            lambda slot: {name: take(leaves[name], slot) for name in by_step},
            lambda slot, x: replaced({n: put(leaves[n], slot, x[n]) for n in by_step}),
        )
        per_env = Saved(
            jnp.ones_like(ring.size),
            lambda _: {name: row(name) for name in rest},
            lambda _, x: replaced({n: x[n][:, 0] if by_env[n] else x[n][0, 0] for n in rest}),
        )
        tables = {"sampler": (per_step, by_step), "sampler by environment": (per_env, rest)}
        return {name: table for name, (table, columns) in tables.items() if columns}


MAX_MASS = 2.0**90  # leaves float32 room to sum 2^37 of them
_LARGEST = float(np.finfo(np.float32).max)


def magnitude(priority: Array) -> Array:
    """`|priority|` in float32. What was finite stays finite, and what was not becomes NaN."""
    priority = jnp.abs(priority.astype(float))
    capped = jnp.minimum(priority, _LARGEST)
    return jnp.where(jnp.isfinite(priority), capped, jnp.nan).astype(jnp.float32)


def power(value: Array, exponent: Scalar) -> Array:
    return jnp.minimum(value ** jnp.float32(exponent), MAX_MASS)


def mean_mass(total: Array, count: Array, peers: Peers) -> Array:
    """The `reference` for `relative_to` that leaves weights unnormalized."""
    return peers.sum(total) / as_divisor(peers.sum(count.astype(jnp.float32)))


def least_mass(total: Array, least: Array, peers: Peers) -> Array:
    """The `reference` for `relative_to` that makes the largest weight 1. It skips empty shards."""
    return peers.min(jnp.where(total > 0, least, _LARGEST))


def relative_to(reference: Array, mass: Array, beta: Scalar) -> Array:
    """The weight `(N * P)**-beta`, divided by that of a step with the `reference` mass."""
    return power(reference / as_divisor(mass), beta)


def over_largest(log_weight: Array, mask: Array, peers: Peers) -> Array:
    largest = peers.max(jnp.max(jnp.where(mask, log_weight, -jnp.inf)))
    return jnp.exp(jnp.minimum(log_weight - largest, 0))
