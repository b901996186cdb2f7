"""One HDF5 file with a group for each demonstration.

It follows `docs/datasets/overview.md` and `dataset_states_to_obs.py` in ARISE-Initiative/robomimic.
"""

import functools
import re
from pathlib import Path
from typing import Any

import jax

from jaxreplay._ops.dtypes import HostArray
from jaxreplay._ring.types import PyTree, Transition
from jaxreplay.datasets._episodes import Episodes, episodes_of, lengths_by_reading
from jaxreplay.datasets._files import Location, Unreadable, absolute, check_holds, check_rows, hdf5
from jaxreplay.datasets._steps import (
    Fields,
    Unread,
    chosen,
    episode,
    is_numbers,
    no_reward,
    pruned,
    with_next_obs,
)


def robomimic(
    path: Location, fields: Fields = None, *, next_obs: bool = False, mask: str | None = None
) -> Episodes:
    """Returns the demonstrations of a file that robomimic, MimicGen, LIBERO or Isaac Lab wrote.

    `dones` may be set in every step after a success, or in the last step of a failure. So it ends
    nothing, and is kept as `extras["dones"]` if the file has it.

    Args:
        path: The HDF5 file.
        fields: The observations to read, named as for `Select`; by default all that are numbers.
        next_obs: Whether steps have one: the file's own, or else the next row's `obs`.
        mask: The name of one of the file's lists of demonstrations, such as `"train"`.

    Examples:
        >>> demos = datasets.robomimic("lift.hdf5", ["robot0_eef_pos"], mask="train")
        >>> list(demos[0].obs)
        ['robot0_eef_pos']
    """
    path = absolute(path)
    with hdf5(path) as file:
        check_holds(path, file, ["data"], "Is it a file in robomimic's layout?")
        names = list(file["data"])
        if mask is not None:
            check_holds(
                f"The group mask of {path}", file.get("mask", []), [mask], "Pick one of those."
            )
            listed = file["mask"][mask].asstr()[()].tolist()
            check_holds(f"The group data of {path}", names, listed, "Its mask names that one.")
            names = listed
        names.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
        demos = [file["data"][name] for name in names]
        if not demos:
            raise Unreadable(f"{path} holds no demonstration" + f" in {mask!r}" * bool(mask) + ".")
        for demo in demos:
            fix = "For a file of raw states, run robomimic's dataset_states_to_obs.py."
            check_holds(f"{demo.name} of {path}", demo, ["actions", "obs"], fix)
        lengths = [len(demo["actions"]) for demo in demos]
        found = _names_in(demos[0]["obs"], "")
    wanted = chosen(found, fields)

    def read(number: int) -> Transition:
        return _demonstration(path, f"data/{names[number]}", wanted, next_obs)

    return episodes_of(read, lengths_by_reading(read, len(names)) if next_obs else lengths)


def _names_in(node: Any, name: str) -> PyTree:
    """The arrays of numbers in a group, nested as it is. Each is given by its path from there."""
    if hasattr(node, "dtype"):
        return name if is_numbers(node) else None
    return pruned({key: _names_in(child, f"{name}/{key}") for key, child in node.items()})


def _demonstration(path: Path, group: str, wanted: PyTree, next_obs: bool) -> Transition:
    with hdf5(path) as file:
        demo, names, where = file[group], jax.tree.leaves(wanted), f"{group} of {path}"
        has_own = next_obs and all(f"next_obs{name}" in demo for name in names)
        large = [kind + name for kind in ("obs", "next_obs")[: 1 + has_own] for name in names]
        if lacking := [name for name in large if name not in demo]:
            raise Unreadable(f"{where} lacks {lacking[0]}. Leave that out with fields=.")
        small = {name: demo[name][()] for name in ("actions", "rewards", "dones") if name in demo}
        shapes = {name: demo[name].shape for name in large} | {n: x.shape for n, x in small.items()}
    check_rows(where, shapes, length := len(small["actions"]))

    def observations(kind: str) -> PyTree:
        return jax.tree.map(
            lambda name: Unread(functools.partial(_array, path, f"{group}/{kind}{name}")), wanted
        )

    steps = episode(
        observations("obs"),
        small["actions"],
        small.get("rewards", no_reward(length)).reshape(length),
        observations("next_obs") if has_own else None,
        extras={"dones": small["dones"]} if "dones" in small else {},
    )
    return with_next_obs(steps) if next_obs and not has_own else steps


def _array(path: Path, name: str) -> HostArray:
    with hdf5(path) as file:
        return file[name][()]
