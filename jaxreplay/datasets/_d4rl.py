"""One HDF5 file with all steps end to end.

It follows `d4rl/__init__.py`, `offline_env.py` and `scripts/generation` in Farama-Foundation/D4RL.
"""

import numpy as np

from jaxreplay._ring.types import Transition, rows_of
from jaxreplay.datasets._episodes import Episodes, episodes_of, lengths_by_reading
from jaxreplay.datasets._files import (
    Location,
    absolute,
    check_holds,
    check_rows,
    hdf5,
    unread_array,
)
from jaxreplay.datasets._steps import between_flags, episode, with_next_obs

_LARGE, _SMALL = ("observations", "actions", "next_observations"), ("rewards", "terminals")


def d4rl(path: Location) -> Episodes:
    """Returns the episodes of a D4RL file, always with `next_obs`.

    They end at `terminals` or `timeouts`, and the last may just stop. If `terminals` stays set over
    several rows, each is an episode, and `diagnose` says so. The file's arrays are read whole with
    the first episode, and then kept.

    Give it the file itself. `qlearning_dataset` drops the row at each time limit with its flag, so
    returns would run on into the next episode.

    Examples:
        >>> datasets.d4rl("hopper.hdf5")[0].next_obs.shape
        (5, 3)
    """
    path = absolute(path)
    with hdf5(path) as file:
        check_holds(path, file, [*_LARGE[:2], *_SMALL], "Is it a file of D4RL?")
        fix = "Older files leave that to the environment's time limit. Use a newer one, as of v2."
        check_holds(path, file, ["timeouts"], fix)
        reward, terminal, timeout = (file[name][()].ravel() for name in (*_SMALL, "timeouts"))
        shapes = {name: file[name].shape for name in _LARGE if name in file}
    check_rows(path, shapes | {"terminals": terminal.shape, "timeouts": timeout.shape}, len(reward))
    large = [unread_array(path, x) if x in shapes else None for x in _LARGE]
    spans = between_flags((terminal != 0) | (timeout != 0))
    if "next_observations" not in shapes:  # a lone row's reward would pass for a success
        spans = [rows for rows in spans if len(rows) > 1 or terminal[rows[-1]]]

    def read(number: int) -> Transition:
        rows = np.asarray(spans[number])  # an array, so that the caller gets copies
        obs, action, next_obs = rows_of(large, rows)
        steps = episode(obs, action, reward[rows], next_obs, is_terminal=terminal[rows[-1]])
        return with_next_obs(steps) if next_obs is None else steps

    return episodes_of(read, lengths_by_reading(read, len(spans)))
