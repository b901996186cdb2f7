"""The sampler interfaces: what every sampler needs, and what priorities and goals add."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay._core.drawable import Change, Drawable
from jaxreplay._core.part import Columns, Part, Saved
from jaxreplay._core.spec import named_leaves
from jaxreplay._core.types import Array, Scalar
from jaxreplay._ops.arrays import put, take
from jaxreplay._ops.noise import Noise


class Draw(NamedTuple):
    """One shard's rows, `[batch]`. Those outside `mask` may hold anything finite."""

    slot: Array
    mask: Array
    probability: Array  # within this shard
    weight: Array | float = 1.0
    total: Array | None = None  # the shard's mass; by default its number of drawable steps
    goal: Array | None = None  # from a GoalSampler: how many steps ahead the goal lies


class Update(NamedTuple):
    """Rows `[n]` of new priorities. A slot may repeat, and may be held but not drawable."""

    slot: Array  # NOWHERE for rows to skip
    priority: Array  # finite and at least 0
    goal: Array | None


class Sampler(Part, abc.ABC):
    """One without a state of its own needs only `draw`."""

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "update") and not hasattr(cls, "masses"):
            raise TypeError(f"{cls.__name__} has an update, so it must subclass PrioritySampler.")

    @abc.abstractmethod
    def draw(self, state: Any, steps: Drawable, noise: Noise, beta: Scalar | None) -> Draw:
        """Draw one step for each row of `noise`."""

    def init(self, steps: Drawable) -> Any:
        return None

    def add(self, state: Any, steps: Drawable, change: Change) -> Any:
        """Follow a change that `steps` has already seen."""
        return state

    def counts(self, state: Any, steps: Drawable) -> Array:
        """`[envs]`: how many steps it can draw."""
        return steps.counts

    def saved(self, state: Any, steps: Drawable) -> dict[str, Saved]:
        """The tables of a checkpoint.

        By default they hold every leaf: one that is `[slots, ...]` for each held step, one that is
        `[envs, ...]` for each environment, and any other once for each shard.
        """
        ring, leaves = steps.ring, named_leaves(state, "state")
        by_step = [name for name, x in leaves.items() if x.shape[:1] == (ring.num_slots,)]
        by_env = {name: x.shape[:1] == ring.head.shape for name, x in leaves.items()}
        rest = [name for name in leaves if name not in by_step]

        def replaced(new: Columns) -> Any:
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


class PrioritySampler(Sampler):
    """A sampler that takes priorities. The buffer checks and counts them first."""

    @abc.abstractmethod
    def update(self, state: Any, steps: Drawable, update: Update) -> Any: ...

    @abc.abstractmethod
    def masses(self, state: Any) -> Array:
        """Numbers in proportion to the chances of what it ranks, for `stats`."""


class GoalSampler(PrioritySampler):
    """A sampler that draws a step together with a later one, whose outcome is the goal."""

    needs_episodes = True

    @abc.abstractmethod
    def accepts(
        self, state: Any, steps: Drawable, slot: Array, goal: Array | None
    ) -> tuple[Array, Array]:
        """For rows of an update: whether they are in time, and whether they name a ranked pair."""

    @abc.abstractmethod
    def end_episodes(self, state: Any, steps: Drawable, ended: Array, largest: Array) -> Any:
        """Follow the rings `[envs]` whose episode was `ended` from outside."""
