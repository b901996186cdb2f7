"""The buffer: wires the parts together, and holds no algorithm of its own."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxreplay._core import checks
from jaxreplay._core.ring import Ring
from jaxreplay._core.settings import check_part, describe, settle_whole, traced
from jaxreplay._core.spec import Spec, check_episodic
from jaxreplay._core.stats import effective_size, mean_over_steps
from jaxreplay._core.types import Array, Batch, Index, PyTree, Scalar, Stats, Transition
from jaxreplay._goals.hindsight import Hindsight
from jaxreplay._ops.arrays import NOWHERE, after, count, zero_unless
from jaxreplay._ops.counter import Counter
from jaxreplay._ops.noise import Noise
from jaxreplay._samplers.base import Peers, Sampler, magnitude
from jaxreplay._samplers.uniform import Uniform
from jaxreplay._storage.base import Storage
from jaxreplay._storage.dense import Dense
from jaxreplay._views.base import View, Window

_ALONE = Peers()


@jax.tree_util.register_static
class _Maker(str):
    """The settings that shaped a state, in words."""


class State(NamedTuple):
    """A buffer's state: an immutable pytree of arrays. Its fields are private."""

    spec: Spec
    maker: "_Maker"
    ring: Ring
    storage: Any
    sampler: Any
    nonfinite: Counter
    stale: Counter


@traced("sampler", "hindsight", "view", "storage")
@dataclasses.dataclass(frozen=True)
class Buffer:
    """A replay buffer's settings. Every method is pure and jit-compiled.

    ```python
    buffer = jxr.Buffer(1000, sampler=jxr.Prioritized())
    state = buffer.add(buffer.init({"x": 0.0}), {"x": 1.5})
    batch = buffer.sample(state, jax.random.key(0), 32)
    state = buffer.update_priorities(state, batch.index, batch.data["x"])
    ```

    Attributes:
        capacity: Steps, over all environments. Each has its own ring of
            `ceil(capacity / num_envs)`.
        num_envs: The length of the inputs' environment axis; `None` if they have none.
        sampler: Which step is drawn: `Uniform`, `Prioritized` or `GoalRanking`.
        hindsight: Which goal it is given: `None` or a `Hindsight`.
        view: What is read around it: `None` (the step as stored), `NStep` or `Sequence`.
        storage: How steps are kept: `None` (dense) or `Compact`.
        delay: How many of each environment's newest steps are withheld from sampling.
    """

    capacity: int
    num_envs: int | None = None
    _: dataclasses.KW_ONLY
    sampler: Sampler = Uniform()  # noqa: RUF009 (frozen)
    hindsight: Hindsight | None = None
    view: View | None = None
    storage: Storage | None = None
    delay: int = 0

    def __post_init__(self) -> None:
        settle_whole(self, capacity=1, delay=0)
        if self.num_envs is not None:
            settle_whole(self, num_envs=1)
        if self.sampler is None:
            object.__setattr__(self, "sampler", Uniform())
        check_part("sampler", self.sampler, Sampler, "a Uniform, Prioritized or GoalRanking")
        check_part("hindsight", self.hindsight, Hindsight, "a Hindsight or None")
        check_part("view", self.view, View, "an NStep, a Sequence or None")
        check_part("storage", self.storage, Storage, "a Compact or None")
        if self.delay >= self._length:
            raise ValueError(
                f"delay={self.delay} would withhold all {self._length} steps of each "
                "environment's ring. Lower it, or raise the capacity."
            )
        if self.view is not None:
            self.view.reach(self._length)
        if self.sampler.picks_goals and getattr(self.hindsight, "strategy", None) != "future":
            raise ValueError(
                "GoalRanking draws a step together with a later goal, so it needs "
                f'hindsight=Hindsight(..., strategy="future"); got hindsight={self.hindsight}.'
            )
        if self.hindsight is not None and self.view is not None and self.view.crosses_episodes:
            raise ValueError(
                "Hindsight cannot relabel a Sequence with cross_episodes=True, because a goal "
                "belongs to one episode. Drop one of the two."
            )

    def init(self, example: PyTree) -> State:
        """Return an empty state for steps like `example`: one step, with no leading axes."""
        return self._init(checks.numeric(example, "example"))

    def add(
        self,
        state: State,
        step: PyTree,
        where: ArrayLike | None = None,
        *,
        priority: ArrayLike | None = None,
    ) -> State:
        """Add one step per environment.

        Args:
            state: Stays valid. To write in place, call this inside a `jit` that donates it.
            step: Leaves `[num_envs, ...]`.
            where: `[num_envs]`; steps where it is false are skipped.
            priority: `[num_envs]`, for actors that compute their own. A non-finite one is
                counted and replaced by the largest accepted so far.
        """
        return self._add(state, *checks.add_arguments(step, where, priority), False)

    def extend(
        self,
        state: State,
        steps: PyTree,
        where: ArrayLike | None = None,
        *,
        priority: ArrayLike | None = None,
    ) -> State:
        """Like repeated `add`, but vectorised. Every argument starts with a time axis."""
        return self._add(state, *checks.add_arguments(steps, where, priority), True)

    def sample(
        self, state: State, key: Array, batch_size: int, beta: Scalar | None = None
    ) -> Batch:
        """Draw a batch. From an empty buffer it has finite data, a false mask and zero weights.

        Args:
            state: The state to read.
            key: A JAX random key.
            batch_size: A Python int.
            beta: Overrides the sampler's `beta`, so that it can follow a schedule.
        """
        batch_size = checks.sample_arguments(key, batch_size, beta)
        return self._sample(state, key, batch_size, beta)

    def update_priorities(self, state: State, index: PyTree, priority: ArrayLike) -> State:
        """Give drawn steps the magnitudes of `priority`, which is `[batch]` or `[batch, 1]`.

        Among duplicates the largest wins. Non-finite values, and updates for steps that were
        overwritten since the draw, are dropped and counted in `stats`.
        """
        return self._update(state, index, checks.unlisted(priority))

    @jax.jit
    def end_episodes(self, state: State, where: ArrayLike | None = None) -> State:
        """Mark open episodes as truncated. Call it after resetting environments yourself."""
        self._check(state)
        check_episodic(state.spec.step, "end_episodes")
        ring = state.ring
        slot = ring.slot(ring.envs, jnp.int32(0))
        newest = self._read(state, slot)
        chosen = checks.mask(checks.unlisted(where), self._axes).reshape(-1)
        ended = chosen & (ring.size > 0) & ~(newest.terminated | newest.truncated)
        ring = ring.end_episodes(ended)
        return state._replace(
            ring=ring,
            storage=self._storage.truncate(state.storage, jnp.where(ended, slot, NOWHERE)),
            sampler=self.sampler.end_episodes(state.sampler, ring, ended),
        )

    @jax.jit
    def size(self, state: State) -> Array:
        """How many steps are held."""
        self._check(state)
        return jnp.sum(state.ring.size, dtype=jnp.int32)

    @jax.jit
    def can_sample(self, state: State, min_size: ArrayLike = 1) -> Array:
        """Whether at least `min_size` steps can be drawn."""
        return self._can_sample(state, min_size, _ALONE)

    @jax.jit
    def contents(self, state: State) -> tuple[PyTree, Array]:
        """All that is held, as `(steps, mask)`: `[time, num_envs, ...]`, oldest first.

        Each environment's steps start at time 0; what follows them is masked and zero.
        """
        self._check(state)
        slots = state.ring.oldest(self._length)
        if self.num_envs is None:
            slots = slots[:, 0]
        steps = zero_unless(slots >= 0, self._storage.read(state.storage, state.ring, slots))
        return state.spec.unpack(steps), slots >= 0

    @jax.jit
    def stats(self, state: State) -> Stats:
        """Figures for logging. It reads every reward and priority, so do not call it each step."""
        return self._stats(state, _ALONE)

    @property
    def _envs(self) -> int:
        return self.num_envs or 1

    @property
    def _length(self) -> int:
        return -(-self.capacity // self._envs)

    @property
    def _axes(self) -> dict[str, int]:
        return {} if self.num_envs is None else {"num_envs": self.num_envs}

    @property
    def _storage(self) -> Storage:
        return self.storage or Dense(whole=self.view is None and self.hindsight is None)

    @property
    def _episodic_parts(self) -> list[str]:
        parts = self.sampler, self.hindsight, self.view
        return [type(part).__name__ for part in parts if part and part.needs_episodes]

    @property
    def _maker(self) -> _Maker:
        parts = ", ".join(describe(p, p.layout_settings) for p in (self.sampler, self._storage))
        return _Maker(f"{self._envs} rings of {self._length} steps, delay={self.delay}, {parts}")

    def _check(self, state: State) -> None:
        checks.instance("state", state, State, "what init or add returned")
        ring = state.ring
        if ring.head.ndim > 1:
            raise ValueError("This state is a stack of states. Call the method under jax.vmap.")
        if state.maker != self._maker:
            raise ValueError(
                f"This state was made for {state.maker}, but this Buffer has {self._maker}. "
                "Use the Buffer that made it."
            )
        if self._episodic_parts and ring.episodes is None:
            raise ValueError(
                f"{self._episodic_parts[0]} needs episodes, which this state does not track. "
                "Make the state with this Buffer's init."
            )

    def _read(self, state: State, slot: Array) -> PyTree:
        return state.spec.unpack(self._storage.read(state.storage, state.ring, slot))

    @jax.jit
    def _init(self, example: PyTree) -> State:
        if self._envs * self._length > 2**30:
            raise ValueError(
                f"One device holds at most 2**30 steps, got capacity={self.capacity}. "
                "Lower it, or spread the buffer over devices with Sharded."
            )
        spec = Spec.of(example)
        for part in self._episodic_parts + (["Compact"] if self._storage.needs_episodes else []):
            check_episodic(spec.step, part)
        if self.hindsight is not None:
            self.hindsight.check(spec.unpack(spec.zeros()))
        ring = Ring.empty(self._envs, self._length, self.delay, bool(self._episodic_parts))
        storage, sampler = self._storage.init(spec.zeros(), ring), self.sampler.init(ring)
        return State(spec, self._maker, ring, storage, sampler, Counter.zeros(), Counter.zeros())

    @functools.partial(jax.jit, static_argnums=(5, 6))
    def _add(
        self,
        state: State,
        steps: PyTree,
        where: Array | None,
        priority: Array | None,
        has_time: bool,
        peers: Peers = _ALONE,
    ) -> State:
        self._check(state)
        steps, where, axes = checks.added(state.spec, steps, where, priority, self._axes, has_time)
        time = axes.get("time", 1)
        if priority is not None:
            priority = magnitude(priority)
        if not time:
            return state
        steps, where, priority = jax.tree.map(
            lambda x: x.reshape(time, self._envs, *x.shape[len(axes) :]), (steps, where, priority)
        )

        ends = steps.terminated | steps.truncated if state.ring.episodes else None
        # Waiting for the sampler's state orders this write after all that an update has read.
        ring, write = state.ring.advance(where, ends, (steps, priority, state.sampler))
        storage = self._storage.write(state.storage, steps, write.slot, write.taken)
        evicted = self._storage.evicted(storage, ring, time)
        if evicted is not None:
            ring = ring.without(evicted)
        sampler = self.sampler.add(state.sampler, ring, write, evicted, priority, peers)
        if priority is not None and self.sampler.prioritized:
            state = state._replace(
                nonfinite=state.nonfinite.plus(count(where & jnp.isnan(priority)))
            )
        return state._replace(ring=ring, storage=storage, sampler=sampler)

    @functools.partial(jax.jit, static_argnums=(3, 5))
    def _sample(
        self, state: State, key: Array, batch_size: int, beta: Scalar | None, peers: Peers = _ALONE
    ) -> Batch:
        self._check(state)
        noise = Noise.of(key, batch_size)
        draw = self.sampler.draw(state.sampler, state.ring, noise, beta, peers)
        probability = jnp.where(draw.mask, draw.probability / peers.count, 0)
        weight = jnp.where(draw.mask, draw.weight, 0)
        drawn = after(jnp.where(draw.mask, draw.slot, NOWHERE), probability, weight)
        slot = jnp.maximum(drawn, 0)
        data, mask, relabeled = jax.vmap(
            lambda row, *rest: self._row(state, noise._replace(row=row), *rest)
        )(noise.row, slot, draw.mask, draw.goal)
        goal = None if draw.goal is None else jnp.where(relabeled, draw.goal, NOWHERE)
        index = Index(drawn, state.ring.serial(slot), goal)
        return Batch(data, index, probability, weight, mask, relabeled)

    def _row(
        self, state: State, noise: Noise, slot: Array, real: Array, goal: Array | None
    ) -> tuple[PyTree, Array, Any]:
        """One row of a batch: its data, its mask and whether it was relabelled."""
        ring, relabeled = state.ring, None
        window = Window(
            read=lambda offset: self._read(state, ring.shift(slot, offset)),
            extent=lambda offset: ring.extent(ring.shift(slot, offset)),
            held=(ring.older(slot), ring.age(slot)),
        )
        if self.hindsight is not None:
            source = self.hindsight.goal_slot(ring, slot, goal, noise)
            source = after(jnp.where(real, source, NOWHERE), slot)
            relabeled = source >= 0
            reach = (0, 0) if self.view is None else self.view.reach(ring.length)
            window = self.hindsight.apply(window, self._read(state, source), relabeled, reach)
        if self.view is None:
            return window.read(0), real, relabeled
        data, mask = self.view.fold(window, noise, ring.length)
        return data, mask & real, relabeled

    @functools.partial(jax.jit, static_argnums=4)
    def _update(self, state: State, index: Index, priority: Array, peers: Peers = _ALONE) -> State:
        self._check(state)
        checks.instance("index", index, Index, "batch.index, or a slice of it")
        priority = magnitude(checks.priorities(priority, index.slot.shape))
        if not self.sampler.prioritized or not priority.size:
            return state
        index = jax.tree.map(jnp.ravel, index)
        real, finite = index.slot >= 0, ~jnp.isnan(priority)
        held = self.sampler.holds(state.sampler, state.ring, index)
        index = index._replace(slot=jnp.where(finite & held, index.slot, NOWHERE))
        priority = jnp.where(finite & held, priority, 0)
        return state._replace(
            sampler=self.sampler.update(state.sampler, state.ring, index, priority, peers),
            nonfinite=state.nonfinite.plus(count(real & ~finite)),
            stale=state.stale.plus(count(real & finite & ~held)),
        )

    def _can_sample(self, state: State, min_size: ArrayLike, peers: Peers) -> Array:
        self._check(state)
        drawable = jnp.sum(self.sampler.drawable(state.sampler, state.ring), dtype=jnp.int32)
        return peers.sum(drawable) >= jnp.ceil(min_size).astype(jnp.int32)

    def _stats(self, state: State, peers: Peers) -> Stats:
        self._check(state)
        ring, sampler = state.ring, self.sampler
        is_transition = isinstance(state.spec.step, Transition)
        rewards = self._read(state, ring.slots).reward if is_transition else None
        size = peers.sum(self.size(state))
        return Stats(
            size=size,
            is_full=size == ring.num_slots * peers.count,
            steps_added=peers.sum(ring.clock.total()),
            mean_reward=mean_over_steps(rewards, ring.older(ring.slots) >= 0, peers),
            max_priority=peers.max(sampler.max_priority(state.sampler)),
            effective_sample_size=effective_size(sampler.masses(state.sampler, ring), peers),
            nonfinite_updates=peers.sum(state.nonfinite.total()),
            stale_updates=peers.sum(state.stale.total()),
        )
