"""Hindsight: which goal a row is judged against."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp

from jaxreplay._goals.callbacks import GoalFn, call, check_key, fit
from jaxreplay._goals.sparse import sparse_reward
from jaxreplay._ops.arrays import NOWHERE
from jaxreplay._ops.noise import Noise
from jaxreplay._ring.ring import Ring
from jaxreplay._ring.settings import check_choice, check_range, traced
from jaxreplay._ring.types import Array, PyTree, Scalar, Transition
from jaxreplay._ring.window import Window


@traced("probability", "discount")
@dataclasses.dataclass(frozen=True)
class Hindsight:
    """Hindsight experience replay (Andrychowicz et al. 2017), applied when sampling.

    A goal is what some step's next observation achieved. It replaces the desired goal in every
    step that the view reads. Rows that are not relabelled come back as stored.

    Attributes:
        reward_fn: `(next_achieved_goal, goal, extras) -> reward`, in JAX, for one step.
        terminated_fn: The same arguments `-> terminated`. A new terminal ends the view's
            window; an undone one becomes a truncation. `None` keeps the stored flags.
        strategy: Whose goal: a step from this one to the episode's newest (`"future"`), the
            newest (`"final"`), any held step of the `"episode"`, or any at all (`"random"`).
        probability: The share of rows to relabel. The paper's k is `k / (k + 1)`.
        get_achieved: `obs -> goal`. By default `obs["achieved_goal"]`.
        set_desired: `(obs, goal) -> obs`. By default it replaces `obs["desired_goal"]`.
        discount: With `"future"`, the goal k steps ahead has a chance in proportion to
            `discount**k`, within the episode. `None` is uniform.

    Examples:
        >>> obs = {"achieved_goal": 0.0, "desired_goal": 9.0}
        >>> step = jxr.Transition(obs, 0, -1.0, obs, False, True)  # it missed its goal
        >>> hindsight = jxr.Hindsight(jxr.sparse_reward(0.1), probability=1.0)
        >>> replay = jxr.Stateful(jxr.Buffer(4, hindsight=hindsight), step)
        >>> replay.add(step)
        >>> data = replay.sample(1).data
        >>> print(data.obs["desired_goal"], data.reward)
        [0.] [0.]
    """

    reward_fn: GoalFn
    terminated_fn: GoalFn | None = None
    strategy: Literal["future", "final", "episode", "random"] = "future"
    probability: Scalar = 0.8
    get_achieved: Callable[[PyTree], PyTree] | None = None
    set_desired: Callable[[PyTree, PyTree], PyTree] | None = None
    discount: Scalar | None = None

    needs_episodes = True

    def __post_init__(self) -> None:
        for name in ("reward_fn", "terminated_fn", "get_achieved", "set_desired"):
            value = getattr(self, name)
            if not callable(value) and (value is not None or name == "reward_fn"):
                raise TypeError(f"{name} must be a function, got {value!r}.")
        if self.reward_fn is sparse_reward:  # type: ignore[comparison-overlap]
            raise TypeError("reward_fn needs a threshold: write sparse_reward(0.05).")
        check_choice("strategy", self.strategy, "future", "final", "episode", "random")
        check_range("probability", self.probability, 1)
        if self.discount is not None:
            check_range("discount", self.discount, 1)
            if self.strategy != "future":
                raise ValueError(
                    f'discount weighs later goals, so it needs strategy="future"; got '
                    f"{self.strategy!r}."
                )

    def check(self, step: Transition) -> None:
        """Try the callbacks on an example."""
        if step.next_obs is None:
            raise ValueError(
                "Hindsight takes goals from next_obs, but the example's is None. Store next_obs."
            )
        self._relabel(step, self._achieved(step.next_obs))

    def goal_slot(self, ring: Ring, slot: Array, ahead: Array | None, noise: Noise) -> Array:
        """The slot of the step whose outcome becomes the goal, or NOWHERE to keep the stored goal.

        If the sampler has chosen that step, `ahead` says how many steps later it lies.
        """
        before, after = ring.extent(slot)
        if ahead is not None:
            source = ring.shift(slot, ahead)
        elif self.discount is not None:
            source = ring.shift(slot, noise.geometric(after, jnp.float32(self.discount)))
        elif self.strategy == "future":
            source = ring.shift(slot, noise.below(after + 1))
        elif self.strategy == "final":
            source = ring.shift(slot, after)
        elif self.strategy == "episode":
            source = ring.shift(slot, noise.below(before + after + 1) - before)
        else:
            source = ring.nth(noise.below(jnp.sum(ring.size, dtype=jnp.int32)))
        return jnp.where(noise.uniform() < jnp.float32(self.probability), source, NOWHERE)

    def apply(
        self, window: Window, goal_step: Transition, relabeled: Array, reach: tuple[int, int]
    ) -> Window:
        """The window as it would be had `goal_step`'s outcome been the goal."""
        goal = self._achieved(goal_step.next_obs)

        def read(offset: Array | int) -> Transition:
            stored = window.read(offset)
            return jax.tree.map(
                lambda new, old: old if new is old else jnp.where(relabeled, new, old),
                self._relabel(stored, goal),
                stored,
            )

        if self.terminated_fn is None or reach == (0, 0):
            return window._replace(read=read)

        # New terminals split the episode; keep the part that holds the drawn step.
        before, after = window.extent(0)
        offsets = jnp.arange(-reach[0], reach[1], dtype=jnp.int32)
        terminal = jax.vmap(read)(offsets).terminated.reshape(offsets.shape)
        after = jnp.min(jnp.where(terminal & (offsets >= 0), jnp.minimum(offsets, after), after))
        before = jnp.min(jnp.where(terminal & (offsets < 0), jnp.minimum(~offsets, before), before))
        return window._replace(read=read, extent=lambda offset: (before + offset, after - offset))

    def _relabel(self, step: Transition, goal: PyTree) -> Transition:
        arguments = self._achieved(step.next_obs), goal, step.extras
        reward = fit("reward_fn", call("reward_fn", self.reward_fn, *arguments), step.reward)
        step = step._replace(
            obs=self._desire(step.obs, goal),
            next_obs=self._desire(step.next_obs, goal),
            reward=reward,
        )
        if self.terminated_fn is None:
            return step
        flag = call("terminated_fn", self.terminated_fn, *arguments)
        flag = jax.tree.map(lambda x: jnp.asarray(x).astype(bool), flag)
        terminated = fit("terminated_fn", flag, step.terminated)
        undone = (step.terminated & ~terminated).reshape(step.truncated.shape)
        return step._replace(terminated=terminated, truncated=step.truncated | undone)

    def _achieved(self, obs: PyTree) -> PyTree:
        if self.get_achieved is not None:
            return call("get_achieved", self.get_achieved, obs)
        check_key(obs, "achieved_goal", "get_achieved")
        return obs["achieved_goal"]

    def _desire(self, obs: PyTree, goal: PyTree) -> PyTree:
        if self.set_desired is not None:
            return fit("set_desired", call("set_desired", self.set_desired, obs, goal), obs)
        check_key(obs, "desired_goal", "set_desired")
        goal = fit("The achieved goal", goal, obs["desired_goal"])
        return type(obs)({**obs, "desired_goal": goal})
