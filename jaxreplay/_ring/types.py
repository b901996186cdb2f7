"""The records that users hand to a buffer and get back, and the flags that end episodes."""

import math
from typing import Any, NamedTuple, TypeAlias

import jax

from jaxreplay._ops.dtypes import HostArray
from jaxreplay._ops.dtypes import PyTree as PyTree
from jaxreplay._ring.index import Index

Array: TypeAlias = jax.Array
AnyArray: TypeAlias = jax.Array | HostArray
Scalar: TypeAlias = float | jax.Array


class Transition(NamedTuple):
    """One step of an episode. Either flag ends the episode.

    Attributes:
        obs: Any pytree.
        action: Any pytree.
        reward: Stored as a float; may have trailing axes.
        next_obs: The true next observation, never the one after a reset. May be `None` if
            no part reads it.
        terminated: The episode reached a terminal state, so nothing is bootstrapped.
            A boolean or a 0/1 number.
        truncated: The episode was cut off, as by a time limit. A boolean or a 0/1 number.
        extras: Any pytree, such as a recurrent state.

    Examples:
        >>> step = jxr.Transition(np.zeros(3), 0, 1.0, np.ones(3), False, False)
        >>> buffer = jxr.Buffer(4)
        >>> print(buffer.stats(buffer.add(buffer.init(step), step)).mean_reward)
        1.0
    """

    obs: PyTree
    action: PyTree
    reward: Any
    next_obs: PyTree
    terminated: Any
    truncated: Any
    extras: PyTree = None


class NStepTransition(NamedTuple):
    """What `NStep` returns. The target is `reward + discount * value(next_obs)`.

    Attributes:
        obs: Of the first step.
        action: Of the first step.
        reward: The discounted sum of `steps` rewards.
        next_obs: Of the last step.
        discount: `gamma**steps`, or 0 if the last step terminated.
        steps: How many steps were folded.
        extras: Of the first step.

    Examples:
        >>> step = jxr.Transition(0.0, 0, 1.0, 0.0, False, False)
        >>> replay = jxr.Stateful(jxr.Buffer(4, view=jxr.NStep(3, gamma=0.5)), step)
        >>> replay.add(step._replace(terminated=True))
        >>> data = replay.sample(1).data
        >>> print(data.reward, data.discount, data.steps)
        [1.] [0.] [1]
    """

    obs: PyTree
    action: PyTree
    reward: Any
    next_obs: PyTree
    discount: Array
    steps: Array
    extras: PyTree = None


class Batch(NamedTuple):
    """What `sample` returns.

    Attributes:
        data: The steps as the view gives them; leaves `[batch, ...]`.
        index: The drawn steps, for `update_priorities`, `read` and the like.
        probability: `[batch]`, of each draw.
        weight: `[batch]` importance weights; 0 on masked rows.
        mask: `[batch]`, or `[batch, time]` for sequences; false where there is no real step.
            With a dict of views, it and `data` are dicts with the same keys.
        relabeled: `[batch]`, whether hindsight replaced the goal; `None` without hindsight.

    Examples:
        >>> buffer = jxr.Buffer(4)
        >>> batch = buffer.sample(buffer.init(0), jax.random.key(0), 3)  # it is empty
        >>> print(batch.mask, batch.weight)
        [False False False] [0. 0. 0.]
    """

    data: PyTree
    index: Index  # type: ignore[assignment]  # it hides tuple.index
    probability: Array
    weight: Array
    mask: Any
    relabeled: Array | None


class Stats(NamedTuple):
    """What `stats` returns: scalars for logging.

    The three counts are kept exactly, in 64 bits, but reported as floats. Without x64, those
    are rounded beyond 2**24, so do not resume a loop from them.

    Attributes:
        size: Steps held.
        is_full: Whether no ring has room left: every slot holds a step or, under `Compact`,
            steps have begun to leave early.
        steps_added: Steps ever added, without those that `where` skipped.
        mean_reward: Over the steps held; `None` unless steps are `Transition`s.
        max_priority: The largest priority accepted so far, at least 1.
        effective_sample_size: `1 / sum(P**2)` over steps, or over episodes for `GoalRanking`.
        nonfinite_updates: Priorities dropped because they were NaN or infinite.
        stale_updates: Priorities dropped because their step was no longer held.

    Examples:
        >>> buffer = jxr.Buffer(4)
        >>> stats = buffer.stats(buffer.add(buffer.init(0), 7))
        >>> print(stats.size, stats.mean_reward)
        1 None
    """

    size: Array
    is_full: Array
    steps_added: Array
    mean_reward: Array | None
    max_priority: Array
    effective_sample_size: Array
    nonfinite_updates: Array
    stale_updates: Array


FLAGS = "step.terminated", "step.truncated"
PER_AGENT = (
    "For one flag per agent, keep those in extras, and let this one say whether the episode ended "
    "for all."
)


def is_one_number(leaf: Any) -> bool:
    """Datasets often give a flag or a reward the shape `[1]`, which counts too."""
    return hasattr(leaf, "shape") and math.prod(leaf.shape) == 1


def rows_of(steps: PyTree, rows: Any) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[rows], steps)


def has_episodes(example: PyTree) -> bool:
    return isinstance(example, Transition) and all(map(is_one_number, example[4:6]))


def has_links(example: PyTree) -> bool:
    """Whether one step's `next_obs` can be compared with the next step's `obs`."""
    return has_episodes(example) and example.obs is not None and example.obs == example.next_obs


def ends(steps: Transition, shape: tuple[int, ...]) -> Array:
    """Whether each step is its episode's last. `shape` is that of the steps' leading axes."""
    return steps.terminated.reshape(shape) | steps.truncated.reshape(shape)


def check_episodic(example: PyTree, user: str) -> None:
    if not isinstance(example, Transition):
        kind = type(example)
        name = f"{kind.__module__}.Transition" if kind.__name__ == "Transition" else kind.__name__
        name = "single array" if hasattr(example, "shape") else name
        raise TypeError(
            f"{user} needs to know where episodes end, but the example is a {name}. "
            "Store steps as jaxreplay.Transition."
        )
    for name in ("terminated", "truncated"):
        flag = getattr(example, name)
        if is_one_number(flag):
            continue
        if hasattr(flag, "shape"):
            fix = "Give init one step of one environment, with no leading axes."
            fault = f"got shape {flag.shape}. {fix} {PER_AGENT}"
        elif jax.tree.leaves(flag):
            fault = f"but it is a {type(flag).__name__}. {PER_AGENT}"
        else:
            fault = f"but it is {flag}. If it is never set, store False."
        raise ValueError(f"{user} needs example.{name} to be one flag, {fault}")
