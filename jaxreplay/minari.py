"""Offline data from Minari. Needs the `minari` extra."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxreplay._core import checks
from jaxreplay._core.buffer import Buffer, State
from jaxreplay._core.extras import require
from jaxreplay._core.types import Transition

_minari = require("minari", "minari")
_tqdm = require("tqdm.auto", "minari").tqdm

from jaxreplay.gymnasium import example_step  # noqa: E402 (after the check for this extra)

__all__ = ["example_step", "from_dataset"]

_CHUNK_BYTES = 2**22


def from_dataset(buffer: Buffer, dataset: Any, *, progress: bool = True) -> State:
    """A new state that holds a dataset's episodes, with steps like `example_step(dataset)`.

    Each episode goes whole to one environment's ring. If not all of them fit, it keeps the
    last ones, and warns.

    Args:
        buffer: Its capacity should be at least `dataset.total_steps`, and with `num_envs` an
            episode more for each environment.
        dataset: A `MinariDataset`, or the id of one that is on this machine.
        progress: Whether to show a progress bar.
    """
    checks.instance("buffer", buffer, Buffer, "a jaxreplay.Buffer")
    if isinstance(dataset, str):
        dataset = _minari.load_dataset(dataset)
    checks.instance("dataset", dataset, _minari.MinariDataset, "a MinariDataset or its id")
    example, rings = example_step(dataset), _assign(buffer, dataset)
    step_bytes = sum(np.asarray(x).nbytes for x in jax.tree.leaves(example))
    # Chunks have one shape, so this compiles once however the episodes' lengths vary.
    length = min(math.ceil(_CHUNK_BYTES / step_bytes / len(rings)), buffer._length)
    state, extend = buffer.init(example), jax.jit(buffer.extend, donate_argnums=0)

    streams = [_chunks(dataset, episodes, example, length) for episodes in rings]
    total = sum(steps for episodes in rings for steps in episodes.values())
    with _tqdm(total=total, unit="step", desc=dataset.id, disable=not progress) as bar:
        while True:
            chunk, where = jax.tree.map(lambda *x: np.stack(x, 1), *map(next, streams))
            if not where.any():
                break
            if buffer.num_envs is None:
                chunk, where = jax.tree.map(lambda x: x[:, 0], (chunk, where))
            state = jax.block_until_ready(extend(state, chunk, where))
            bar.update(int(where.sum()))

    if (held := int(buffer.size(state))) < dataset.total_steps:
        warnings.warn(
            f"Only {held:,} of the dataset's {dataset.total_steps:,} steps fit capacity="
            f"{buffer.capacity:,}; its first episodes were left out. Raise the capacity.",
            stacklevel=2,
        )
    return state


def _assign(buffer: Buffer, dataset: Any) -> list[dict[int, int]]:
    """For each ring, its episodes and their lengths: from the last one back, while they fit."""
    indices = [int(index) for index in dataset.episode_indices]
    lengths = [int(meta["total_steps"]) for meta in dataset.storage.get_episode_metadata(indices)]
    rings: list[dict[int, int]] = [{} for _ in range(buffer._envs)]
    filled = np.zeros(len(rings), int)
    for index, steps in zip(indices[::-1], lengths[::-1], strict=True):
        if steps > buffer._length:
            raise ValueError(
                f"Episode {index} has {steps:,} steps, but each environment's ring holds "
                f"{buffer._length:,}. Raise the capacity, or lower num_envs."
            )
        ring = int(filled.argmin())
        if filled[ring] + steps > buffer._length:
            break
        rings[ring][index] = steps
        filled[ring] += steps
    return rings


def _chunks(
    dataset: Any, episodes: dict[int, int], example: Transition, length: int
) -> Iterator[tuple[Transition, Any]]:
    """One ring's `(steps, where)`, `length` at a time. After its last episode, all is masked."""

    def blank() -> Transition:
        return jax.tree.map(lambda x: np.zeros((length, *np.shape(x)), np.result_type(x)), example)

    chunk, used = blank(), 0
    for episode in dataset.iterate_episodes(list(episodes)[::-1]) if episodes else ():
        steps, start = _steps(episode), 0
        while start < len(episode):
            count = min(length - used, len(episode) - start)
            for rows, source in zip(*map(jax.tree.leaves, (chunk, steps)), strict=True):
                rows[used : used + count] = source[start : start + count]
            used, start = used + count, start + count
            if used == length:
                yield chunk, np.ones(length, bool)
                chunk, used = blank(), 0
    yield chunk, np.arange(length) < used
    while True:
        yield chunk, np.zeros(length, bool)


def _steps(episode: Any) -> Transition:
    truncated = np.array(episode.truncations, bool)
    truncated[-1:] |= ~np.array(episode.terminations[-1:], bool)  # recording may just have stopped
    obs = jax.tree.map(lambda x: x[:-1], episode.observations)
    next_obs = jax.tree.map(lambda x: x[1:], episode.observations)
    return Transition(
        obs, episode.actions, episode.rewards, next_obs, episode.terminations, truncated
    )
