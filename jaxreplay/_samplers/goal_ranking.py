"""Two-level prioritized hindsight."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax

from jaxreplay._ops.arrays import NOWHERE, after, as_divisor, put, put_largest, take
from jaxreplay._ops.dtypes import MOST
from jaxreplay._ops.noise import Noise
from jaxreplay._ops.segment_tree import SegmentTree
from jaxreplay._ops.table import Table
from jaxreplay._ring.drawable import Change, Drawable
from jaxreplay._ring.ring import Ring
from jaxreplay._ring.saved import Columns, Saved
from jaxreplay._ring.settings import check_range, settle_whole_numbers, traced
from jaxreplay._ring.starts import Starts
from jaxreplay._ring.types import Array, Scalar
from jaxreplay._samplers.base import MAX_MASS, Draw, Sampler, Update, over_largest, power

_UNSET = -1.0  # marks a value that no update has set; the piece's initial error stands for it


class _State(NamedTuple):
    """What is ranked is a piece: an episode, or `max_episode_length` steps of a longer one."""

    tree: SegmentTree  # a piece's mass, at its first slot
    initial_error: Array  # [slots], at a piece's first slot
    errors: Table  # [max_episode_length] for each slot, by how far ahead the goal lies
    step_error: Array  # [slots], the sum of the step's errors
    step_mass: Array  # [slots], the same sum after raising them to goal_alpha
    position: Array  # [slots], within the piece
    closes: Array  # [slots], whether it is a piece's last step
    next_position: Array  # [envs]


_COLUMNS = ("initial_error", "step_error", "step_mass", "position", "closes")


@traced("alpha", "goal_alpha", "beta", "goal_beta", "epsilon")
@dataclasses.dataclass(frozen=True)
class GoalRanking(Sampler):
    """Two-level prioritized hindsight (Hindsight Goal Ranking, Luu and Yoo 2021).

    An episode of T steps has `K = T(T+1)/2` pairs of a step and a goal that this or a later
    step reached. Each pair has an error `e = |priority| + epsilon`, which starts at the largest
    seen when the episode ends. Over E drawable episodes:

        P(episode) ∝ mean(e)**alpha
        P(pair | episode) ∝ e**goal_alpha
        weight ∝ (E * P(episode))**-beta * (K * P(pair | episode))**-goal_beta

    Weights are divided by the batch's largest. Only finished episodes whose first step is
    still held are drawn, and a row that kept its own goal updates nothing. It needs
    `Hindsight(strategy="future")`.

    Attributes:
        max_episode_length: Sets memory: 4 bytes times this, per step. A longer episode is
            ranked in pieces of this length, each like an episode of its own.
        alpha: The exponent for episodes. Like `goal_alpha` and `epsilon`, it applies when a
            priority is set.
        goal_alpha: The exponent for pairs.
        beta: From 0 to 1. `sample(..., beta=)` overrides it.
        goal_beta: From 0 to 1; `None` follows `beta`, also when `sample` overrides that.
        epsilon: Keeps a pair with priority 0 drawable.

    Examples:
        >>> obs = {"achieved_goal": 0.0, "desired_goal": 9.0}
        >>> step = jxr.Transition(obs, 0, -1.0, obs, False, True)  # it missed its goal
        >>> hindsight = jxr.Hindsight(jxr.sparse_reward(0.1), probability=1.0)
        >>> buffer = jxr.Buffer(4, sampler=jxr.GoalRanking(2), hindsight=hindsight)
        >>> state = buffer.add(buffer.init(step), step)
        >>> print(buffer.sample(state, jax.random.key(0), 1).probability)  # there is one pair
        [1.]
    """

    max_episode_length: int
    alpha: Scalar = 0.6
    goal_alpha: Scalar = 0.6
    beta: Scalar = 0.4
    goal_beta: Scalar | None = None
    epsilon: Scalar = 1e-6

    needs_episodes = chooses_goals = may_run_dry = True
    priority_refusal = (
        "GoalRanking ranks pairs of a step and a goal, so a step has no priority of its own. "
        "Leave out priority=, or use Prioritized."
    )
    layout_settings = ("max_episode_length",)
    saved_settings = ("max_episode_length", "alpha", "goal_alpha", "epsilon")

    def __post_init__(self) -> None:
        settle_whole_numbers(self, MOST, max_episode_length=1)
        for name in ("alpha", "goal_alpha", "epsilon"):
            check_range(name, getattr(self, name))
        check_range("beta", self.beta, 1)
        if self.goal_beta is not None:
            check_range("goal_beta", self.goal_beta, 1)

    def check(self, hindsight: Any, starts: Starts) -> None:
        if hindsight is None or hindsight.strategy != "future":
            raise ValueError(
                "GoalRanking draws a step together with a later goal, so it needs "
                f'hindsight=Hindsight(..., strategy="future"); got hindsight={hindsight}.'
            )
        if hindsight.discount is not None:
            raise ValueError("GoalRanking picks goals by their priority. Leave out discount=.")
        if starts != Starts():
            raise ValueError(
                "GoalRanking ranks all steps of an episode together, so it takes no starts=. "
                "Use Uniform or Prioritized."
            )

    def init(self, drawable: Drawable) -> _State:
        slots = drawable.ring.num_slots
        zeros = jnp.zeros(slots, jnp.float32)
        return _State(
            tree=SegmentTree.empty("sum", slots),
            initial_error=zeros,
            errors=Table.empty(slots, [jnp.zeros(self.max_episode_length, jnp.float32)]),
            step_error=zeros,
            step_mass=zeros,
            position=zeros.astype(jnp.int32),
            closes=zeros.astype(bool),
            next_position=jnp.zeros_like(drawable.ring.head),
        )

    def add(self, state: _State, drawable: Drawable, change: Change) -> _State:
        if change.priority is not None:
            raise ValueError(self.priority_refusal)
        write, most = change.write, self.max_episode_length
        assert write.ends is not None
        position, next_position = (x % most for x in write.places(state.next_position))
        unset = jnp.full((*write.slot.shape, most), _UNSET, jnp.float32)
        state = state._replace(
            errors=state.errors.set(write.slot, unset),
            step_error=put(state.step_error, write.slot, _UNSET),
            step_mass=put(state.step_mass, write.slot, _UNSET),
            position=put(state.position, write.slot, position),
            closes=put(state.closes, write.slot, write.ends | (position == most - 1)),
            next_position=next_position,
        )
        gone = [write.slot] if change.evicted is None else [write.slot, change.evicted]
        return self._rank(state, drawable.ring, change.entered, gone, change.largest)

    def end_episodes(
        self, state: _State, drawable: Drawable, ended: Array, largest: Array
    ) -> _State:
        ended &= state.next_position > 0
        last = jnp.where(ended, drawable.ring.newest, NOWHERE)
        state = state._replace(
            closes=put(state.closes, last, True),
            next_position=jnp.where(ended, 0, state.next_position),
        )
        return self._rank(state, drawable.ring, drawable.among(last), [], largest)

    def draw(self, state: _State, drawable: Drawable, noise: Noise, beta: Scalar | None) -> Draw:
        ring, total, low = drawable.ring, state.tree.root, jnp.zeros(noise.row.shape, jnp.float32)
        uniform = after(noise.uniform(state.tree.depth))
        first, mass = state.tree.find(low, jnp.float32(jnp.inf), uniform)
        length, initial = self._length(ring, first), take(state.initial_error, first)

        by_step = self._steps(state.step_mass, ring, first, length, self._pair_mass(initial))
        position = _choose(by_step, noise.uniform())
        slot = ring.shift(first, position)
        by_error, by_mass = self._pairs(state.errors, slot, length - position, initial)
        goal = _choose(by_mass, noise.uniform())
        error = jnp.take_along_axis(by_error, goal[:, None], 1, mode="clip")[:, 0]
        chance = self._pair_mass(error) / as_divisor(by_step.sum(1))

        # E and the total mass are the same in every row, so they cancel when normalizing.
        beta = jnp.float32(self.beta if beta is None else beta)
        goal_beta = beta if self.goal_beta is None else jnp.float32(self.goal_beta)
        log_weight = -beta * jnp.log(as_divisor(mass))
        log_weight -= goal_beta * jnp.log(as_divisor(_num_pairs(length) * chance))
        weight = over_largest(log_weight, mass > 0, drawable.peers)
        return Draw(slot, mass > 0, mass / as_divisor(total) * chance, weight, total, goal)

    def accepts(
        self, state: _State, drawable: Drawable, slot: Array, goal: Array | None
    ) -> tuple[Array, Array]:
        ring, position = drawable.ring, take(state.position, slot)
        held = (slot >= 0) & (ring.older(slot) >= position)
        if goal is None:
            return held, jnp.zeros_like(held)
        # A row of a uniform draw may lie in a piece that is still open, or aim beyond its piece.
        slot = jnp.maximum(slot, 0)
        ahead = jnp.minimum(ring.extent(slot)[1], self.max_episode_length - 1 - position)
        last = drawable.among(ring.shift(slot, ahead))
        return held, held & (goal >= 0) & (goal <= ahead) & (last >= 0) & take(state.closes, last)

    def update(self, state: _State, drawable: Drawable, update: Update) -> _State:
        ring, (slot, priority, goal) = drawable.ring, update
        if goal is None:
            return state
        position = take(state.position, slot)
        first = after(ring.shift(jnp.maximum(slot, 0), -position), position)
        length, initial = self._length(ring, first), take(state.initial_error, first)

        cell = state.errors.cell(slot, goal)
        errors = state.errors._replace(
            lines=put_largest(state.errors.lines, cell, self._error(priority))
        )
        by_error, by_mass = self._pairs(errors, slot, length - position, initial)
        step_error = put(state.step_error, slot, by_error.sum(1))
        mean = self._steps(step_error, ring, first, length, initial).sum(1) / _num_pairs(length)
        return state._replace(
            tree=state.tree.set((jnp.where(slot >= 0, first, NOWHERE), power(mean, self.alpha))),
            errors=errors,
            step_error=step_error,
            step_mass=put(state.step_mass, slot, by_mass.sum(1)),
        )

    def retuned(self, state: _State, drawable: Drawable, old: Self) -> _State:
        ring, slots = drawable.ring, drawable.ring.slots

        def moved(error: Array) -> Array:
            priority = jnp.maximum(error - jnp.float32(old.epsilon), 0)
            return jnp.where(error < 0, _UNSET, self._error(priority))

        errors = state.errors.set(slots, moved(state.errors.get(slots)))
        initial_error, first = moved(state.initial_error), ring.shift(slots, -state.position)
        length, initial = self._length(ring, first), take(initial_error, first)
        by_error, by_mass = self._pairs(errors, slots, length - state.position, initial)
        step_error = jnp.where(state.step_error < 0, _UNSET, by_error.sum(1))
        mean = self._steps(step_error, ring, first, length, initial).sum(1) / _num_pairs(length)
        ranked = jnp.where(state.tree.leaves > 0, slots, NOWHERE)
        return state._replace(
            tree=state.tree.set((ranked, power(mean, self.alpha))),
            initial_error=initial_error,
            errors=errors,
            step_error=step_error,
            step_mass=jnp.where(state.step_mass < 0, _UNSET, by_mass.sum(1)),
        )

    def counts(self, state: _State, drawable: Drawable) -> Array:
        """Leaves out the oldest piece if its first step is gone, and the newest if it is open."""
        ring = drawable.ring
        oldest, newest = (
            ring.slot(ring.envs, ring.size - 1),
            drawable.newest(ring.envs, jnp.int32(0)),
        )
        lost = take(state.position, oldest)
        rest = jnp.minimum(ring.extent(oldest)[1] + 1, self.max_episode_length - lost)
        cut_off = jnp.where(lost > 0, rest, 0)
        return jnp.maximum(drawable.counts - cut_off - _unfinished(state, newest), 0)

    def masses(self, state: _State) -> Array:
        return state.tree.leaves

    def chances(self, state: _State, drawable: Drawable, slot: Array) -> Array:
        """Summed over the step's goals."""
        ring, position = drawable.ring, take(state.position, slot)
        first = ring.shift(slot, -position)
        unset = self._pair_mass(take(state.initial_error, first))
        by_step = self._steps(state.step_mass, ring, first, self._length(ring, first), unset)
        own = jnp.take_along_axis(by_step, position[:, None], 1, mode="clip")[:, 0]
        chance = (
            state.tree.get(first) / as_divisor(state.tree.root) * (own / as_divisor(by_step.sum(1)))
        )
        return jnp.where(ring.older(slot) >= position, chance, 0)

    def waits_for(self, starts: Starts, ring_length: int) -> str:
        return (
            "GoalRanking draws only from finished episodes whose first step is still held. Add "
            "steps until an episode ends, or call end_episodes. If episodes are longer than a "
            f"ring of {ring_length} steps, raise the capacity or lower max_episode_length."
        )

    def saved(self, state: _State, drawable: Drawable) -> dict[str, Saved]:
        ring = drawable.ring

        def read(slot: Array) -> Columns:
            columns = {name: take(getattr(state, name), slot) for name in _COLUMNS}
            return columns | {"errors": state.errors.get(slot), "mass": state.tree.get(slot)}

        def write(slot: Array, columns: Columns) -> _State:
            arrays: Any = {n: put(getattr(state, n), slot, columns[n]) for n in _COLUMNS}
            new = state._replace(
                tree=state.tree.set((slot, columns["mass"])),
                errors=state.errors.set(slot, columns["errors"]),
                **arrays,
            )
            coming = jnp.where(ring.size > 0, _unfinished(new, ring.newest), new.next_position)
            return new._replace(next_position=coming)

        # The next step's position follows from the newest step. A ring that was popped empty
        # has none, so it needs this table.
        emptied = Saved(
            ((ring.size == 0) & (state.next_position > 0)).astype(jnp.int32),
            lambda _: {"position": state.next_position[:, None]},
            lambda _, x: state._replace(
                next_position=jnp.where(ring.size > 0, state.next_position, x["position"][:, 0])
            ),
            optional=True,
        )
        return {"priorities": Saved.per_step(ring, read, write), "pieces": emptied}

    def _rank(
        self, state: _State, ring: Ring, entered: Array, gone: list[Array], largest: Array
    ) -> _State:
        """Forget the pieces that began in `gone`, and enter those that end in `entered`."""
        position = take(state.position, entered)
        whole = (entered >= 0) & take(state.closes, entered) & (ring.older(entered) >= position)
        first = jnp.where(whole, ring.shift(entered, -position), NOWHERE)
        error = self._error(largest)
        tree = state.tree.set(*[(slot, 0.0) for slot in gone], (first, power(error, self.alpha)))
        return state._replace(tree=tree, initial_error=put(state.initial_error, first, error))

    def _error(self, priority: Array) -> Array:
        return jnp.minimum(priority + jnp.float32(self.epsilon), MAX_MASS)

    def _pair_mass(self, error: Array) -> Array:
        # XLA vectorises exp and log on CPU, but not pow.
        exponent = jnp.float32(self.goal_alpha)
        mass = jnp.where(error > 0, jnp.exp(exponent * jnp.log(as_divisor(error))), 0.0**exponent)
        return jnp.minimum(mass, MAX_MASS)

    def _length(self, ring: Ring, first: Array) -> Array:
        return after(jnp.minimum(ring.extent(first)[1] + 1, self.max_episode_length), first)

    def _steps(self, sums: Array, ring: Ring, first: Array, length: Array, unset: Array) -> Array:
        """`[batch, max_episode_length]`: the `sums` of each step of the pieces."""
        position = jnp.arange(self.max_episode_length, dtype=jnp.int32)[None]
        goals = (length[:, None] - position).astype(jnp.float32)
        sums = take(sums, ring.shift(first[:, None], position))
        return jnp.where(goals > 0, jnp.where(sums < 0, goals * unset[:, None], sums), 0)

    def _pairs(self, errors: Table, slot: Array, goals: Array, unset: Array) -> tuple[Array, Array]:
        """`[batch, max_episode_length]`: the errors and the masses of the steps' pairs."""
        real = jnp.arange(self.max_episode_length, dtype=jnp.int32)[None] < goals[:, None]
        error = errors.get(slot)
        error = jnp.where(error < 0, unset[:, None], error)
        return jnp.where(real, error, 0), jnp.where(real, self._pair_mass(error), 0)


def _unfinished(state: _State, slot: Array) -> Array:
    """How many steps up to this one belong to a piece that it does not close."""
    return jnp.where(take(state.closes, slot), 0, take(state.position, slot) + 1)


def _num_pairs(length: Array) -> Array:
    steps = length.astype(jnp.float32)
    return steps * (steps + 1) / 2


def _choose(masses: Array, uniform: Array) -> Array:
    """In each row, a column in proportion to its mass, and never one without mass."""

    def visit(carry: tuple[Array, Array], column: tuple[Array, Array]) -> tuple[Any, None]:
        (left, chosen), (mass, number) = carry, column
        return (left - mass, jnp.where((left >= 0) & (mass > 0), number, chosen)), None

    # Unrolled, this is one kernel; on CPU a cumsum takes several times as long.
    point = uniform * masses.sum(1)
    columns = masses.T, jnp.arange(masses.shape[1], dtype=jnp.int32)
    start = point, jnp.zeros_like(point, jnp.int32)
    return after(lax.scan(visit, start, columns, unroll=64)[0][1])
