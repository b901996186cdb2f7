"""Data that does not fit a step as it is: flags at starts, text, and leaves of varying size."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxreplay as jxr


def from_starts(path: str, time_limit: int) -> Iterator[jxr.Transition]:
    """The episodes of a file that flags each one's first row.

    Used as an end, such a flag would join that row to the episode before it. The flags do not say
    why an episode ended. One that is shorter than the time limit counts as terminated, which is
    right only if the recording did not stop in the middle of it. There is no final observation, so
    the last row is kept only if it is terminal.

    Source: `gail/dataset/record_expert.py` in `hill-a/stable-baselines`.
    """
    with np.load(path) as file:
        obs, action, reward = file["obs"], file["actions"], file["rewards"].ravel()
        starts = np.flatnonzero(file["episode_starts"])
    for episode in np.split(np.arange(len(reward)), starts[1:]):
        rows = episode if len(episode) < time_limit else episode[:-1]
        next_obs, no = obs[np.minimum(rows + 1, episode[-1])], np.zeros(len(rows), bool)
        is_last = rows == episode[-1]
        yield jxr.Transition(obs[rows], action[rows], reward[rows], next_obs, is_last, no)


def with_instructions(
    recordings: Iterable[tuple[str, jxr.Transition]], table: Path
) -> jxr.Stateful:
    """Keeps each distinct instruction once, in `table`, and its number in each step's `extras`.

    Tokens or an embedding would be repeated in every step. A batch instead looks them up, as
    `embeddings[batch.data.extras]`, which also works inside `jit`. A checkpoint does not hold the
    table, so keep it beside that. If the instruction can change within an episode, put its number
    in `obs` and `next_obs`. To merge runs with different tables, renumber them on the way.
    """
    numbers: dict[str, int] = {}

    def numbered(text: str, episode: jxr.Transition) -> jxr.Transition:
        number = numbers.setdefault(text, len(numbers))
        return episode._replace(extras=np.full(len(episode.reward), number))

    replay = jxr.Stateful.from_episodes([numbered(*recording) for recording in recordings])
    table.write_text(json.dumps(list(numbers)))
    return replay


def with_clouds(
    recordings: Iterable[tuple[list[Any], jxr.Transition]], buffer: jxr.Buffer, most: int = 4096
) -> jxr.Stateful:
    """Pads point clouds with zeros to the `most` points, and stores their true `count` beside them.

    An episode comes with one cloud more than it has steps. With `Offload` the padding takes almost
    no room, since zeros compress to nearly nothing. A drawn batch still has the padded size.
    """

    def padded(clouds: list[Any], episode: jxr.Transition) -> jxr.Transition:
        points = np.stack([np.pad(cloud, [(0, most - len(cloud)), (0, 0)]) for cloud in clouds])
        seen = {"points": points, "count": np.array([len(cloud) for cloud in clouds])}
        obs, next_obs = jax.tree.map(lambda x: x[:-1], seen), jax.tree.map(lambda x: x[1:], seen)
        return episode._replace(obs=obs, next_obs=next_obs)

    episodes = (padded(*recording) for recording in recordings)
    return jxr.Stateful.from_episodes(episodes, buffer, offload=jxr.Offload(fields=["obs.points"]))
