"""Minari's datasets, through its own package."""

from typing import Any

import jax
import numpy as np

from jaxreplay._ring import checks
from jaxreplay._ring.types import PyTree, Transition
from jaxreplay._util.messages import require
from jaxreplay.datasets._episodes import Episodes, episodes_of
from jaxreplay.datasets._steps import without_text


def minari(dataset: Any) -> Episodes:
    """Returns the episodes of a `MinariDataset`, or of the one on this machine with that id.

    They have `next_obs`, and text is left out. It needs the `minari` extra. Minari reads all of an
    episode's leaves at once.

    Examples:
        >>> datasets.minari("cartpole/mine-v0")[0].obs.shape[1:]
        (4,)
    """
    lengths = recorded_lengths(dataset := loaded(dataset))

    def read(number: int) -> Transition:
        steps = episode_steps(whole(dataset[number], lengths[number]))
        obs, action, next_obs = map(without_text, (steps.obs, steps.action, steps.next_obs))
        next_obs = jax.tree.map(np.copy, next_obs)  # it shares its memory with `obs`
        return steps._replace(obs=obs, action=action, next_obs=next_obs)

    return episodes_of(read, lengths)


def loaded(dataset: Any) -> Any:
    package = require("minari", "minari")
    if isinstance(dataset, str):
        dataset = package.load_dataset(dataset)
    checks.instance("dataset", dataset, package.MinariDataset, "a MinariDataset or its id")
    return dataset


def recorded_lengths(dataset: Any) -> list[int]:
    recorded = dataset.storage.get_episode_metadata([int(x) for x in dataset.episode_indices])
    return [int(about["total_steps"]) for about in recorded]


def whole(episode: Any, length: int) -> Any:
    if len(episode) != length:
        raise ValueError(
            f"Episode {episode.id} was recorded with {length:,} steps, but Minari read "
            f"{len(episode):,}. Its arrow and parquet formats split an episode of 32,768 rows "
            'or more when reading; upgrade Minari, or store it with data_format="hdf5".'
        )
    return episode


def episode_steps(episode: Any) -> Transition:
    """Returns a Minari episode as steps, with leaves `[time, ...]`. The last ends the episode.

    Examples:
        >>> import minari
        >>> from jaxreplay.minari import episode_steps
        >>> episode = minari.load_dataset("cartpole/mine-v0")[0]
        >>> episode_steps(episode).obs.shape == (len(episode), 4)
        True
    """
    truncated = np.array(episode.truncations, bool)
    truncated[-1:] |= ~np.array(episode.terminations[-1:], bool)  # recording may just have stopped

    def observations(rows: slice) -> PyTree:
        is_text = lambda x: isinstance(x, list)  # noqa: E731
        return jax.tree.map(lambda x: x[rows], episode.observations, is_leaf=is_text)

    obs, next_obs = observations(slice(-1)), observations(slice(1, None))
    return Transition(
        obs, episode.actions, episode.rewards, next_obs, episode.terminations, truncated
    )
