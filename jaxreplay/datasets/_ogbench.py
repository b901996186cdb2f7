"""One `.npz` file with all rows end to end.

It follows `load_dataset` in `ogbench/utils.py` of seohongpark/ogbench.
"""

import numpy as np

from jaxreplay._ops.dtypes import HostArray
from jaxreplay._ring.types import Transition
from jaxreplay.datasets._episodes import Episodes, episodes_of
from jaxreplay.datasets._files import Location, Unreadable, absolute, check_holds, check_rows, npz
from jaxreplay.datasets._steps import Unread, between_flags, episode, no_reward


def ogbench(path: Location) -> Episodes:
    """Returns the episodes of an OGBench file, always with `next_obs`.

    Its `terminals` mark the row of an episode's final observation, so every episode is truncated.
    Rewards are 0, since they depend on the goals that you draw. The file's arrays are read whole
    with the first episode, and then kept.

    Examples:
        >>> datasets.ogbench("antmaze.npz")[0].truncated.tolist()
        [False, False, False, False, True]
    """
    path = absolute(path)
    with npz(path) as file:
        check_holds(path, file, ["observations", "actions", "terminals"], "Is it one of OGBench?")
        if made := {"valids", "next_observations"}.intersection(file):
            raise Unreadable(
                f"{path} has {min(made)!r}, so it holds what OGBench's loader returned, whose rows "
                "mean something else. Give the file as it was published."
            )
        is_last = file["terminals"].ravel()

    def whole(name: str) -> HostArray:
        with npz(path) as file:
            check_rows(path, {name: (array := file[name]).shape}, len(is_last))
            return array

    obs, action = Unread(lambda: whole("observations")), Unread(lambda: whole("actions"))
    spans = between_flags(is_last)

    def read(number: int) -> Transition:
        rows = np.asarray(spans[number][:-1])
        return episode(obs[rows], action[rows], no_reward(len(rows)), obs[rows + 1])

    return episodes_of(read, (len(rows) - 1 for rows in spans))
