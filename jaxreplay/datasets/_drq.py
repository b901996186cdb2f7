"""A folder with one `.npz` file for each episode.

It follows `replay_buffer.py` and `dmc.py` in facebookresearch/drqv2 and in denisyarats/exorl.
"""

import re
from pathlib import Path

from jaxreplay._ops.dtypes import HostArray
from jaxreplay._ring.types import Transition
from jaxreplay.datasets._episodes import Episodes, episodes_of
from jaxreplay.datasets._files import Location, Unreadable, absolute, check_holds, check_rows, npz
from jaxreplay.datasets._steps import Unread, episode

_ARRAYS = "observation", "action", "reward", "discount"


def drq(folder: Location) -> Episodes:
    """Returns the episodes that DrQ-v2 or ExORL saved, always with `next_obs`.

    A step with a `discount` of 0 is terminal. DrQ-v2's wrapper turns that 0 into 1, so all of
    its episodes are truncated. Rewards are the recorded ones; ExORL computes each task's own from
    the `physics` array.

    Examples:
        >>> datasets.drq("buffer").lengths[:3].tolist()
        [5, 8, 1]
    """
    paths = (folder := absolute(folder)).glob("[!.]*.npz")
    if not (files := sorted((*_number_and_length(path), path) for path in paths)):
        raise FileNotFoundError(
            f"{folder} {'has no .npz files' if folder.exists() else 'is missing'}. Give the folder "
            "that holds the episodes, which is usually called buffer."
        )
    return episodes_of(lambda number: _read(*files[number][1:]), (file[1] for file in files))


def _number_and_length(path: Path) -> tuple[int, int]:
    if not (found := re.search(r"_(\d+)_(\d+)$", path.stem)):
        raise Unreadable(
            f"{path} is not named as an episode is: by a time, its number and its length, joined "
            "by underscores. Rename it, or move it away."
        )
    return int(found[1]), int(found[2])


def _read(length: int, path: Path) -> Transition:
    """A row has an observation with the action and reward that led to it, so the first has none."""

    def array(name: str) -> HostArray:
        with npz(path) as file:
            check_holds(path, file, _ARRAYS, "Is it an episode of DrQ-v2 or ExORL?")
            check_rows(path, {name: (found := file[name]).shape}, length + 1)
            return found

    obs, later = Unread(lambda: array("observation")), slice(1, None)
    next_obs = Unread(lambda: obs.array()[later].copy())
    reward, terminated = array("reward")[later].ravel(), array("discount")[later].ravel() == 0
    steps = episode(obs[:-1], array("action")[later], reward, next_obs, is_terminal=terminated[-1])
    return steps._replace(terminated=terminated)
