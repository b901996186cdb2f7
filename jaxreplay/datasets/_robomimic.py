"""One HDF5 file with a group for each demonstration.

It follows `docs/datasets/overview.md` and `dataset_states_to_obs.py` in ARISE-Initiative/robomimic,
LIBERO's `scripts/create_dataset.py`, and Isaac Lab's `hdf5_dataset_file_handler.py`.
"""

import re
from pathlib import Path
from typing import Any

import jax

from jaxreplay._ring.types import PyTree, Transition
from jaxreplay.datasets._episodes import Episodes, episodes_of, lengths_by_reading
from jaxreplay.datasets._files import (
    Location,
    Unreadable,
    absolute,
    check_holds,
    check_rows,
    hdf5,
    unread_array,
)
from jaxreplay.datasets._steps import (
    Fields,
    as_rewards,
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
    nothing, and is kept as `extras["dones"]` if the file has it. Rows are taken as they are, though
    LIBERO's script records each observation after that row's action.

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
        # Isaac Lab also saves an episode that was reset before its first action.
        names = [name for name in names if file["data"][name].attrs.get("num_samples", 1)]
        names.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
        demos = [file["data"][name] for name in names]
        if not demos:
            raise Unreadable(f"{path} holds no demonstration" + f" in {mask!r}" * bool(mask) + ".")
        small = [name for name in ("rewards", "dones") if any(name in demo for demo in demos)]
        for demo in demos:
            where = f"{demo.name} of {path}"
            fix = "For a file of raw states, run robomimic's dataset_states_to_obs.py."
            check_holds(where, demo, ["obs"], fix)
            check_holds(where, demo, ["actions", *small], "Remove that demonstration, or mask it.")
        actions = _names_in(demos[0]["actions"], "actions")
        lengths = [len(demo[jax.tree.leaves(actions)[0]]) for demo in demos]
        found = _names_in(demos[0]["obs"], "")
    wanted = chosen(found, fields)

    def read(number: int) -> Transition:
        return _demonstration(path, f"data/{names[number]}", wanted, actions, next_obs)

    return episodes_of(read, lengths_by_reading(read, len(names)) if next_obs else lengths)


def _names_in(node: Any, name: str) -> PyTree:
    """The arrays of numbers in a group, nested as it is. Each is given by its path from there."""
    if hasattr(node, "dtype"):
        return name if is_numbers(node) else None
    return pruned({key: _names_in(child, f"{name}/{key}") for key, child in node.items()})


def _demonstration(
    path: Path, group: str, wanted: PyTree, actions: PyTree, next_obs: bool
) -> Transition:
    with hdf5(path) as file:
        demo, names, where = file[group], jax.tree.leaves(wanted), f"{group} of {path}"
        has_own = next_obs and all(f"next_obs{name}" in demo for name in names)
        large = [kind + name for kind in ("obs", "next_obs")[: 1 + has_own] for name in names]
        if lacking := [name for name in large if name not in demo]:
            raise Unreadable(f"{where} lacks {lacking[0]}. Leave that out with fields=.")
        others = *jax.tree.leaves(actions), "rewards", "dones"
        small = {name: demo[name][()] for name in others if name in demo}
        shapes = {name: demo[name].shape for name in large} | {n: x.shape for n, x in small.items()}
    check_rows(where, shapes, length := len(small[others[0]]))

    def observations(kind: str) -> PyTree:
        return jax.tree.map(lambda name: unread_array(path, f"{group}/{kind}{name}"), wanted)

    steps = episode(
        observations("obs"),
        jax.tree.map(small.__getitem__, actions),
        as_rewards(small.get("rewards", no_reward(length))),
        observations("next_obs") if has_own else None,
        extras={"dones": small["dones"]} if "dones" in small else {},
    )
    return with_next_obs(steps) if next_obs and not has_own else steps
