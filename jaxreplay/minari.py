"""Offline data from Minari. Needs the `minari` extra."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxreplay._buffer.buffer import Buffer
from jaxreplay._ring import checks
from jaxreplay._ring.spec import numeric
from jaxreplay._ring.state import State
from jaxreplay._ring.types import PyTree, Transition
from jaxreplay._stateful import state_with
from jaxreplay._util.messages import require
from jaxreplay.datasets._minari import episode_steps, loaded, recorded_lengths, whole

require("minari", "minari")
_tqdm = require("tqdm.auto", "minari").tqdm

from jaxreplay.gymnasium import example_step  # noqa: E402 (after the check for this extra)

__all__ = ["episode_steps", "example_step", "from_dataset"]


def from_dataset(
    buffer: Buffer,
    dataset: Any,
    *,
    progress: bool = True,
    steps: Callable[[Any], PyTree] | None = None,
) -> State:
    """Returns a new state that holds a dataset's episodes, as steps like `example_step(dataset)`.

    Each episode goes whole to one environment's ring, and passes the checks of `add`. If not all
    of them fit, it raises, and names the capacity that they need.

    Args:
        buffer: Its capacity should be at least `dataset.total_steps`, and with `num_envs` an
            episode more for each environment.
        dataset: A `MinariDataset`, or the id of one that is on this machine.
        progress: Whether to show a progress bar.
        steps: In place of `episode_steps`, a function from an episode to its steps, with leaves
            `[len(episode), ...]`: to leave out text, or keep infos in `extras`. The first step
            of the first episode is then the example.

    Examples:
        >>> from jaxreplay.minari import from_dataset
        >>> buffer = jxr.Buffer(1000)
        >>> state = from_dataset(buffer, "cartpole/mine-v0", progress=False)
        >>> print(buffer.can_sample(state))
        True
    """
    checks.instance("buffer", buffer, Buffer, "a jaxreplay.Buffer")
    dataset = loaded(dataset)
    if steps is None:
        steps, example = episode_steps, _example(dataset)
    else:
        first = numeric(steps(next(dataset.iterate_episodes())))
        example = jax.tree.map(lambda x: np.atleast_1d(x)[0], first)
    with _tqdm(
        total=dataset.total_steps, unit="step", desc=dataset.id, disable=not progress
    ) as bar:
        return state_with(buffer, example, map(steps, _episodes(dataset, bar.update)))


def _example(dataset: Any) -> Transition:
    try:
        return example_step(dataset)
    except TypeError as error:
        cause = str(error).split(" Leave it out")[0]
        raise TypeError(f"{cause} Pass steps=, a function that leaves it out.") from None


def _episodes(dataset: Any, count: Callable[[int], object]) -> Iterator[Any]:
    for length, episode in zip(recorded_lengths(dataset), dataset.iterate_episodes(), strict=False):
        yield whole(episode, length)
        count(length)
