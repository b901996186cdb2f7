"""What a manifest says of a buffer and its state, apart from the tables."""

import dataclasses
import functools
import math
import operator
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay._buffer.parts import Parts
from jaxreplay._checkpoint.files import Manifest
from jaxreplay._ops.dtypes import Counter, HostArray
from jaxreplay._ring.names import Keys, keys_of, named_leaves
from jaxreplay._ring.spec import Spec
from jaxreplay._ring.types import PyTree

COUNTS = "clocks", "sizes", "max_priority", "nonfinite_updates", "stale_updates"
LIMIT_COUNTS = "added", "sampled", "most_steps", "most_rows"
_LEAF = re.compile(r"(key<\w+>|[a-z]\w*)\[([\d, ]*)\]")
_OUTCOMES = ("reward",), ("terminated",), ("truncated",)
_MOVING = {
    "settings": "To move its steps to other rings, another sampler or another storage, without "
    "their priorities, call new.add_episodes(Stateful.open(path).episodes()).",
    "example": "To change its steps, change each of that one's episodes(), and give them to "
    "add_episodes.",
}


def describe(parts: Parts, spec: Spec) -> Manifest:
    """`settings` and `example` must match on loading. The rest only serves `Stateful.open`."""
    settings: Manifest = {"num_envs": parts.num_envs, "delay": parts.delay}
    if parts.starts.stride != 1:
        settings["stride"] = parts.starts.stride or "None"
    for role, part in ("sampler", parts.sampler), ("storage", parts.storage):
        settings[role] = type(part).__name__
        for setting in part.saved_settings:
            for name, value in named_leaves(getattr(part, setting), setting).items():
                settings[name] = _as_json(value)
    sampler: Any = parts.sampler
    options = {x.name for x in dataclasses.fields(sampler)} - {*sampler.saved_settings}
    return {
        "settings": settings,
        "example": {name: f"{x.dtype}{list(x.shape)}" for name, x in spec.by_name.items()},
        "sampler_options": {name: _as_json(getattr(sampler, name)) for name in sorted(options)},
        "starts_length": parts.starts.length,
    }


def _as_json(setting: object) -> object:
    if setting is None or isinstance(setting, int | str):
        return setting
    # Samplers compute in float32, so 0.6 and float32(0.6) are one setting.
    return np.asarray(setting, np.float32).astype(str).astype(float).tolist()


def parsed_leaf(text: str) -> tuple[str, tuple[int, ...]]:
    """The dtype's name and the shape, from an entry of the `example`."""
    if not (match := _LEAF.fullmatch(text)):
        raise ValueError(f"{text!r} describes no leaf")
    return match[1], tuple(map(int, re.findall(r"\d+", match[2])))


def setting_for(saved: Manifest, setting: str, keys: Keys) -> Any:
    """`Compact`'s number for the part of an observation at `keys`; `None` if its parts differ."""
    for name, number in saved["settings"].items():
        if name.startswith(setting) and keys[: len(keys_of(name))] == keys_of(name):
            return number
    return None


def offloaded(saved: Manifest) -> list[str]:
    """The names of such leaves. With `Compact`, a leaf's frames have a table of that name."""
    tables = saved.get("offloaded", {}).get("columns", {})
    return [name for table, x in tables.items() for name in (x if table == "steps" else [table])]


def matched(path: Path, saved: Manifest, given: Manifest) -> Manifest:
    """The manifest with the `given` names for its leaves. It raises if the two differ otherwise.

    A field matches a key, and NumPy's 1 matches Python's. The entry `saved_names` leads back to
    the names that order the columns of a file. Rewards and flags may gain or lose an axis of
    length 1, and `reshaped` has their new shapes.
    """
    reshaped = {}
    for what, key in ("Buffer", "settings"), ("example", "example"):
        ours = {_identity(name): name for name in given[key]}
        renamed = {name: ours.get(_identity(name), name) for name in saved[key]}
        old, new = {renamed[name]: x for name, x in saved[key].items()}, given[key]
        for name in (x for x in old.keys() & new.keys() if keys_of(x) in _OUTCOMES):
            (old_dtype, old_shape), (dtype, shape) = map(parsed_leaf, (old[name], new[name]))
            if old_dtype == dtype and math.prod(old_shape) == math.prod(shape) == 1:
                old[name], reshaped[name] = new[name], shape
        faults = [
            f"{name} was {old.get(name, 'absent')} and is now {new.get(name, 'absent')}"
            for name in old | new
            if old.get(name) != new.get(name)
        ]
        if faults:
            raise ValueError(
                f"The {what} does not match the checkpoint at {path}: {'; '.join(faults)}. "
                f"Load it with what it was saved with, or by Stateful.open(path). {_MOVING[key]}"
            )

    def with_our_names(entries: Manifest) -> Manifest:
        return {renamed.get(name, name): entry for name, entry in entries.items()}

    changes = {
        "example": old,
        "tables": [x | {"name": renamed.get(x["name"], x["name"])} for x in saved["tables"]],
        "saved_names": {ours: theirs for theirs, ours in renamed.items()},
        "reshaped": reshaped,
    }
    if frames := saved.get("offloaded"):
        columns = {table: with_our_names(x) for table, x in frames["columns"].items()}
        changes["offloaded"] = frames | {"columns": with_our_names(columns)}
    return saved | changes


def _identity(name: str) -> tuple[str, Keys]:
    return re.split(r"[.[]", name)[0], keys_of(name)


def picked(path: Path, saved: Manifest, stack_index: Any) -> Manifest:
    """The manifest of one state of a stack. Its `stack_index` says where that lies in the files."""
    stack = tuple(saved["stack"])
    if stack_index is None and not stack:
        return saved
    if not stack:
        raise ValueError(f"{path} holds one state, not a stack of them. Leave out the stack index.")
    problem = f"{path} holds a stack of states with shape {stack}"
    first = 0 if len(stack) == 1 else (0,) * len(stack)
    if stack_index is None:
        raise ValueError(f"{problem}. Pick one, as with stack_index={first}.")
    try:
        places = stack_index if isinstance(stack_index, tuple | list) else [stack_index]
        index = tuple(range(n)[operator.index(i)] for n, i in zip(stack, places, strict=True))
    except (IndexError, TypeError, ValueError):
        raise ValueError(
            f"{problem}, so stack_index={stack_index!r} names none of them. The first is {first}."
        ) from None
    counts = {name: functools.reduce(operator.getitem, index, saved[name]) for name in COUNTS}
    return saved | counts | {"stack": [], "stack_index": index}


def from_counts(counts: PyTree) -> Manifest:
    """`counts` are as `logical.counts` gives them."""
    clock, dropped = (
        c.high.astype(np.uint64) << np.uint64(32) | c.low
        for c in (counts["clock"], counts["dropped"])
    )
    return {
        "clocks": clock.tolist(),
        "sizes": counts["size"].tolist(),
        "max_priority": counts["largest"].max(-1).tolist(),
        "nonfinite_updates": dropped[..., 0].sum(-1).tolist(),
        "stale_updates": dropped[..., 1].sum(-1).tolist(),
    }


def to_counts(manifest: Manifest, parts: Parts) -> PyTree:
    """As `logical.begin` takes them."""

    def counter(count: HostArray) -> Counter:
        return Counter._make((count.astype(np.uint32), (count >> 32).astype(np.uint32)))

    clock, first = np.array(manifest["clocks"], np.uint64), np.arange(parts.envs) == 0
    dropped = [np.array(manifest[f"{x}_updates"], np.uint64) for x in ("nonfinite", "stale")]
    return {
        "head": (clock % parts.length).astype(np.int32),
        "size": np.minimum(manifest["sizes"], parts.length).astype(np.int32),
        "clock": counter(clock),
        "dropped": counter(np.stack([count[..., None] * first for count in dropped], -1)),
        "largest": np.array(manifest["max_priority"], np.float32)[..., None].repeat(parts.envs, -1),
    }
