"""Hindsight: which goal a row is judged against, and the calls to the user's functions of goals."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxreplay._ops.arrays import NOWHERE
from jaxreplay._ops.noise import Noise
from jaxreplay._ring.casts import cast, converted
from jaxreplay._ring.names import named_leaves
from jaxreplay._ring.ring import Ring, Window
from jaxreplay._ring.settings import Traced, check_choice, check_range, traced
from jaxreplay._ring.types import Array, PyTree, Scalar, Transition, is_one_number

GoalFn = Callable[[PyTree, PyTree, PyTree], Any]


def check_key(obs: PyTree, key: str, callback: str) -> None:
    if not isinstance(obs, Mapping) or key not in obs:
        raise ValueError(
            f"Hindsight looks for obs[{key!r}], but the observation holds "
            f"{', '.join(named_leaves(obs, 'obs'))}. Use that key, or pass {callback}=."
        )


def call(name: str, callback: Callable[..., Any], *arguments: Any) -> Any:
    try:
        result = callback(*arguments)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            f"{name} cannot be traced: it runs inside jit, so it must use jax.numpy, with "
            "jnp.where in place of `if`. An environment's compute_reward is NumPy code; for the "
            "usual distance reward, pass jaxreplay.sparse_reward(threshold)."
        ) from error
    if result is None:
        raise TypeError(f"{name} returned None. Make it return its result.")
    return result


def fit(name: str, result: PyTree, stored: PyTree) -> PyTree:
    """Check a callback's result against what it replaces, and give it that dtype."""
    if (
        is_one_number(stored)
        and isinstance(result, jax.Array | int | float)
        and not jnp.ndim(result)
    ):
        result = jnp.reshape(result, stored.shape)  # a reward or a flag may be stored as [1]
    shapes = [jax.tree.map(jnp.shape, x) for x in (result, stored)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"{name} gave shape {shapes[0]}, but what it replaces has shape {shapes[1]}. "
            "Write it for one step, without a batch axis, and make it match the example."
        )

    def leaf(new: Array, old: Array) -> Array:
        if new is old:
            return new
        if jnp.issubdtype(old.dtype, jnp.integer):  # a float is only rounded, but this could wrap
            new = jnp.asarray(converted(name, new, old.dtype))
        return cast(name, jnp.asarray(new), old.dtype)

    return jax.tree.map(leaf, result, stored)


@traced("probability", "discount")
@dataclasses.dataclass(frozen=True)
class Hindsight:
    """Hindsight experience replay (Andrychowicz et al. 2017), applied when sampling.

    A goal is what some step's next observation achieved. It replaces the desired goal in every
    step that the view reads. Rows that are not relabelled come back as stored.

    Attributes:
        reward_fn: `(next_achieved_goal, goal, extras) -> reward`, in JAX, for one step.
        terminated_fn: The same arguments `-> terminated`. A new terminal ends the view's
            window. A stored one becomes a truncation if this function gives it for the stored
            goal but not for the new one; any other, such as a crash, stays. `None` keeps the flags.
        strategy: Whose goal: a step from this one to the episode's newest (`"future"`), the
            newest (`"final"`), any held step of the `"episode"`, or any at all (`"random"`).
        probability: The share of rows to relabel. The paper's k is `k / (k + 1)`.
        get_achieved: `obs -> goal`. By default `obs["achieved_goal"]`.
        set_desired: `(obs, goal) -> obs`. By default it replaces `obs["desired_goal"]`.
        discount: With `"future"`, the goal k steps ahead has a chance in proportion to
            `discount**k`, within the episode. `None` is uniform.
        get_desired: `obs -> goal`, the reverse of `set_desired`. By default `obs["desired_goal"]`.
            Only `terminated_fn` needs it.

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
    # Checkpoints of an earlier release match settings by their repr, so this stays out of it.
    get_desired: Callable[[PyTree], PyTree] | None = dataclasses.field(default=None, repr=False)

    needs_episodes = True

    def __post_init__(self) -> None:
        for name in ("reward_fn", "terminated_fn", "get_achieved", "set_desired", "get_desired"):
            value = getattr(self, name)
            if not callable(value) and (value is not None or name == "reward_fn"):
                raise TypeError(f"{name} must be a function, got {value!r}.")
        if self.reward_fn is sparse_reward:  # type: ignore[comparison-overlap]
            raise TypeError("reward_fn needs a threshold: write sparse_reward(0.05).")
        if self.terminated_fn and self._hides_stored_goal:
            raise ValueError(
                "terminated_fn needs the stored goal, to tell an episode that reached it from one "
                "that failed. With your own set_desired, also pass get_desired=, a function from "
                "an observation to its desired goal."
            )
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
        achieved = self._achieved(step.next_obs)
        reward = call("reward_fn", self.reward_fn, achieved, goal, step.extras)
        relabeled = step._replace(
            reward=fit("reward_fn", reward, step.reward),
            obs=self._desire(step.obs, goal),
            next_obs=self._desire(step.next_obs, goal),
        )
        if (terminated_fn := self.terminated_fn) is None:
            return relabeled

        def ends_at(goal: PyTree) -> Array:
            flag = call("terminated_fn", terminated_fn, achieved, goal, step.extras)
            flag = jax.tree.map(lambda x: jnp.asarray(x).astype(bool), flag)
            return fit("terminated_fn", flag, step.terminated)

        terminated = ends_at(goal)
        if not self._hides_stored_goal:  # only one from an earlier release's pickle can
            terminated |= step.terminated & ~ends_at(self._desired(step.obs))
        undone = (step.terminated & ~terminated).reshape(step.truncated.shape)
        return relabeled._replace(terminated=terminated, truncated=step.truncated | undone)

    @property
    def _hides_stored_goal(self) -> bool:
        return self.set_desired is not None and self.get_desired is None

    def _desired(self, obs: PyTree) -> PyTree:
        if self.get_desired is not None:
            return call("get_desired", self.get_desired, obs)
        return obs["desired_goal"]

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


def sparse_reward(threshold: Scalar) -> GoalFn:
    """Returns a `reward_fn` that gives 0 within the Euclidean `threshold` of the goal, else -1.

    Examples:
        >>> reward_fn = jxr.sparse_reward(0.1)
        >>> print(reward_fn(1.0, 1.05, None), reward_fn(1.0, 2.0, None))
        0.0 -1.0
    """
    check_range("threshold", threshold)
    return _SparseReward(threshold)


@traced("threshold")
@dataclasses.dataclass(frozen=True)
class _SparseReward(Traced):
    threshold: Scalar

    def __call__(self, achieved: PyTree, goal: PyTree, extras: PyTree = None) -> Array:
        return _sparse_reward(self.threshold, achieved, goal)

    def __reduce__(self) -> tuple[object, ...]:
        return sparse_reward, (self.threshold,)


# Pickles of earlier releases name this function.
def _sparse_reward(
    threshold: Scalar, achieved: PyTree, goal: PyTree, extras: PyTree = None
) -> Array:
    gaps = jax.tree.map(lambda a, b: jnp.asarray(a, float) - jnp.asarray(b, float), achieved, goal)
    distance = jnp.sqrt(sum(jnp.sum(gap**2) for gap in jax.tree.leaves(gaps)))
    return jnp.where(distance <= jnp.asarray(threshold, float), jnp.float32(0), -1)
