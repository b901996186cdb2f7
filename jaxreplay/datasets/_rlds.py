"""A stream of episodes, each with a stream of steps.

It follows "Dataset Format" in the README of google-research/rlds.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxreplay._ring.settings import check_choice
from jaxreplay._ring.types import Transition, rows_of
from jaxreplay.datasets._files import check_holds
from jaxreplay.datasets._steps import (
    Fields,
    as_rewards,
    chosen,
    episode,
    no_reward,
    pays_only_at_the_end,
    with_next_obs,
    without_text,
)

_AS_NUMPY = 'Pass what tfds.as_numpy(tfds.load(name, split="train")) returns.'


def rlds(
    dataset: Iterable[Mapping[str, Any]], fields: Fields = None, *, last_is_step: bool | None = None
) -> Iterator[Transition]:
    """Returns an iterator over the episodes of an RLDS dataset, always with `next_obs`.

    The last step's `is_terminal` says whether an episode terminated. `is_first` and `is_last` are
    not needed. Text is left out.

    Args:
        dataset: What `tfds.as_numpy` gives for one split.
        fields: The observations to keep, named as for `Select`; by default all that are numbers.
        last_is_step: Whether an episode's last step has a real action and reward. By default it is
            only the final observation, as RLDS specifies, unless it holds the only reward.

    Examples:
        >>> steps = [{"observation": {"x": time}, "action": 0, "reward": 1.0} for time in range(3)]
        >>> (episode,) = datasets.rlds([{"steps": steps}])
        >>> print(episode.obs["x"], episode.next_obs["x"])
        [0 1] [1 2]
    """
    check_choice("last_is_step", last_is_step, None, True, False)
    if isinstance(dataset, Mapping | str) or not isinstance(dataset, Iterable):
        raise TypeError(
            f"rlds takes one split's episodes, got a {type(dataset).__name__}. {_AS_NUMPY}"
        )
    episodes = (_read(number, x, fields, last_is_step) for number, x in enumerate(dataset))
    return (steps for steps in episodes if steps is not None and len(steps.reward))


def _read(
    number: int, recorded: Mapping[str, Any], fields: Fields, last_is_step: bool | None
) -> Transition | None:
    check_holds(f"Episode {number}", recorded, ["steps"], _AS_NUMPY)
    if not isinstance(columns := recorded["steps"], Mapping):
        if not (rows := [_numbers_in(number, step, fields) for step in columns]):
            return None
        columns = _stacked(number, rows)
    columns = _numbers_in(number, columns, fields)
    obs, action = columns["observation"], columns["action"]
    length = len(jax.tree.leaves(action)[0])
    reward = as_rewards(columns.get("reward", no_reward(length)))
    is_terminal = np.any(columns.get("is_terminal", [False])[-1:])
    if last_is_step or (last_is_step is None and pays_only_at_the_end(reward)):
        return with_next_obs(episode(obs, action, reward, is_terminal=is_terminal))
    next_obs = rows_of(obs, np.arange(1, length))
    obs, action, reward = rows_of((obs, action, reward), slice(-1))
    return episode(obs, action, reward, next_obs, is_terminal=is_terminal)


def _numbers_in(number: int, step: Mapping[str, Any], fields: Fields) -> dict[str, Any]:
    needed = "observation", "action"
    step = {name: step[name] for name in (*needed, "reward", "is_terminal") if name in step}
    if any(hasattr(leaf, "numpy") for leaf in jax.tree.leaves(step)):
        raise TypeError(f"Episode {number} holds tensors, but rlds reads NumPy. {_AS_NUMPY}")
    step = without_text(step)
    check_holds(f"A step of episode {number}", step, needed, "RLDS needs numbers under that name.")
    return step | {"observation": chosen(step["observation"], fields)}


def _stacked(number: int, rows: list[dict[str, Any]]) -> dict[str, Any]:
    try:
        return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)
    except ValueError as error:
        raise ValueError(
            f"The steps of episode {number} differ in their keys or shapes ({error}). Leave such "
            "observations out with fields=, or pad them."
        ) from None
