"""Which leaves are offloaded, and the buffer that holds their frames' numbers in their place.

The core draws those numbers as it draws anything. So it needs to know nothing of offloading.
"""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._buffer.buffer import Buffer
from jaxreplay._buffer.operation import engine_of
from jaxreplay._buffer.sharded import Sharded
from jaxreplay._goals.hindsight import Hindsight
from jaxreplay._offload.runs import Frame
from jaxreplay._ops.dtypes import DType, is_key
from jaxreplay._ring.names import as_fields, keys_of, matching, name_of, named_leaves
from jaxreplay._ring.settings import Traced
from jaxreplay._ring.spec import Spec
from jaxreplay._ring.types import Array, PyTree, Transition
from jaxreplay._storage.compact import Compact
from jaxreplay._storage.frames import Stacking, stackings
from jaxreplay._util.messages import warn


@dataclasses.dataclass(frozen=True)
class Offload:
    """For `Stateful`: keeps large leaves outside the state, compressed without loss.

    The same seed and calls give the same batches as without it. With `Compact`, each frame of a
    stack is kept once. It needs the `offload` extra.

    Attributes:
        folder: Keep them in a file in this folder; by default they stay in host memory. The file
            is working space and no checkpoint: it goes when the `Stateful` does.
        fields: Which leaves, named as for `Select`, such as `["obs"]`, `["wrist_camera"]` or
            `["obs.depth"]`. By default, every `uint8` leaf of 1,024 bytes or more. A leaf of
            `obs` takes its twin in `next_obs` along. Rewards, flags and goals stay in the state.

    Examples:
        >>> step = {"screen": np.full((84, 84), 7, np.uint8), "score": 0}
        >>> replay = jxr.Stateful(jxr.Buffer(1e6), step, offload=jxr.Offload())
        >>> replay.add(step)
        >>> replay.sample(32).data["screen"].shape
        (32, 84, 84)
    """

    folder: str | os.PathLike[str] | None = None
    fields: Iterable[str | int] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike | None):
            raise TypeError(f"folder must be a path or None, got {self.folder!r}.")
        if not isinstance(self.fields, Iterable | None):
            raise TypeError(f'fields must be a list of names, as ["obs"]; got {self.fields!r}.')
        if self.fields is not None:
            fields = list(self.fields) if isinstance(self.fields, Mapping) else self.fields
            object.__setattr__(self, "fields", as_fields(fields))


_LARGE = 1024  # bytes
_GOALS = {"achieved_goal", "desired_goal"}
_OUTCOMES = {"reward", "terminated", "truncated"}
_OBSERVATIONS = "step.obs", "step.next_obs"


class FrameGroup(NamedTuple):
    """A leaf, or a leaf of `obs` and its twin in `next_obs`, which share their frames."""

    names: tuple[str, ...]
    dtype: DType
    how: Stacking
    frame: Frame
    table: str  # where a checkpoint has it
    columns: tuple[str, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a placeholder: two words for each frame."""
        return (2,) if self.how.stack == 1 else (self.how.stack, 2)


class Placeholders:
    """`spec` describes the steps that the user gives and gets."""

    def __init__(self, offload: Offload, buffer: Buffer | Sharded, spec: Spec) -> None:
        if isinstance(buffer, Sharded) and buffer.mesh.is_multi_process:
            raise ValueError(
                "Offload keeps frames in one process, but this Sharded buffer spans several. Give "
                "each process a Stateful of its own, or leave out offload=."
            )
        self.spec, self.groups = spec, _groups(offload, buffer, spec.step)
        self.by_name = {name: group for group in self.groups for name in group.names}
        if not self.groups:
            warn(
                f"Offload has nothing to keep: no leaf of a step is uint8 with {_LARGE:,} bytes or "
                'more. Store images as uint8, or name the leaves, as in Offload(fields=["obs"]).'
            )

    @property
    def inner_spec(self) -> Spec:
        leaves = [
            jax.ShapeDtypeStruct(self.by_name[name].shape, jnp.uint32)
            if name in self.by_name
            else x
            for name, x in self.spec.by_name.items()
        ]
        return Spec(self.spec.structure, tuple(leaves))

    @property
    def columns(self) -> dict[str, dict[str, Any]]:
        """The offloaded columns of each table, as a checkpoint's manifest lists them."""
        tables: dict[str, dict[str, Any]] = {}
        for group in self.groups:
            frame = group.frame._asdict() | {"shape": list(group.frame.shape)}
            tables.setdefault(group.table, {}).update(dict.fromkeys(group.columns, frame))
        return tables

    def inner(self, buffer: Buffer | Sharded) -> Buffer | Sharded:
        if isinstance(buffer, Sharded):
            return dataclasses.replace(buffer, buffer=self.inner(buffer.buffer))  # type: ignore[arg-type]
        storage, hindsight = buffer.storage, buffer.hindsight
        if isinstance(storage, Compact):
            obs = self.spec.step.obs
            hows = stackings(obs, storage.frame_stack, storage.axis)
            names = named_leaves(obs, "step.obs")
            axes = [0 if n in self.by_name else x.axis for n, x in zip(names, hows, strict=True)]
            storage = dataclasses.replace(
                storage, axis=jax.tree.unflatten(jax.tree.structure(obs), axes)
            )
        return dataclasses.replace(
            buffer, storage=storage, hindsight=hindsight and self._blinded(hindsight)
        )

    def _blinded(self, hindsight: Hindsight) -> Hindsight:
        """Given numbers for frames, the callbacks would return wrong rewards. So they get None."""
        hidden, changes = frozenset(self.by_name), {}
        in_extras = any(name.startswith("step.extras") for name in hidden)
        for name, blind in _BLIND.items():
            callback = getattr(hindsight, name)
            is_needed = blind is not _judge or (in_extras and not isinstance(callback, Traced))
            if callback is not None and is_needed:
                changes[name] = functools.partial(_explained, name, hidden, blind, callback)
        vars(blinded := copy.copy(hindsight)).update(changes)
        return blinded


def _groups(offload: Offload, buffer: Buffer | Sharded, step: PyTree) -> list[FrameGroup]:
    leaves, chosen, storage = (
        named_leaves(step),
        _chosen(offload, step),
        engine_of(buffer).parts.storage,
    )
    hows: dict[str, Stacking] = {}
    if isinstance(storage, Compact):
        found = stackings(step.obs, storage.frame_stack, storage.axis)
        hows = dict(zip(named_leaves(step.obs, "step.obs"), found, strict=True))
    groups: list[FrameGroup] = []
    for name, leaf in leaves.items():
        twin = name.replace(*_OBSERVATIONS, 1)
        is_pair = isinstance(step, Transition) and twin != name and leaves.get(twin) == leaf
        names = (name, twin) if is_pair else (name,)
        if chosen.isdisjoint(names) or any(name in group.names for group in groups):
            continue
        dtype = np.dtype(np.uint16) if leaf.dtype == jnp.bfloat16 else leaf.dtype
        if is_key(dtype) or dtype.kind not in "biufc" or dtype.type.__module__ != "numpy":
            raise TypeError(f"{name} is {dtype}, which cannot be offloaded. Take it out of fields.")
        how = hows.get(name, Stacking(leaf.shape, 1, 0))
        frame = Frame.of(dtype, jax.eval_shape(how.split, leaf).shape[1:])
        table, columns = (name, ("frame",)) if name in hows else ("steps", names)
        groups.append(FrameGroup(names, leaf.dtype, how, frame, table, columns))
    return groups


def _chosen(offload: Offload, step: PyTree) -> set[str]:
    leaves = named_leaves(step)
    paths = {name: keys_of(name) for name in leaves}
    outcomes = _OUTCOMES if isinstance(step, Transition) else set()
    free = {n: x for n, x in paths.items() if not (_GOALS & {*x} or outcomes & {*x[:1]})}
    if offload.fields is None:
        return {n for n in free if leaves[n].dtype == np.uint8 and leaves[n].size >= _LARGE}
    chosen = set[str]()
    for field in offload.fields:
        is_full_name = field in leaves  # as `Stateful.open` gives them
        found = {str(field)} if is_full_name else matching(step, field, "Offload's fields")
        if not (found := found & free.keys()):
            raise ValueError(
                f"{field!r} cannot be offloaded: rewards, flags and goals stay in the state, where "
                "views and hindsight read them. Take it out of fields."
            )
        chosen |= found
    return chosen


def _is_hidden(hidden: frozenset[str], roots: tuple[str, ...], path: Iterable[object]) -> bool:
    return any(name_of(path, root) in hidden for root in roots)


def _without(hidden: frozenset[str], roots: tuple[str, ...], tree: PyTree) -> PyTree:
    return jax.tree.map_with_path(lambda p, x: None if _is_hidden(hidden, roots, p) else x, tree)


def _judge(
    hidden: frozenset[str],
    callback: Callable[..., PyTree],
    achieved: PyTree,
    goal: PyTree,
    extras: PyTree,
) -> PyTree:
    return callback(achieved, goal, _without(hidden, ("step.extras",), extras))


def _achieved(hidden: frozenset[str], callback: Callable[..., PyTree], obs: PyTree) -> PyTree:
    goal = callback(_without(hidden, _OBSERVATIONS, obs))
    if len(jax.tree.leaves(goal)) < len(jax.tree.leaves(callback(obs))):
        raise ValueError("it returned one as the goal")
    return goal


def _desired(
    hidden: frozenset[str], callback: Callable[..., PyTree], obs: PyTree, goal: PyTree
) -> PyTree:
    def leaf(path: Iterable[object], old: Array, new: Array | None) -> Array | None:
        if not _is_hidden(hidden, _OBSERVATIONS, path):
            return new
        if new is not None:
            raise ValueError("it replaced one")
        return old

    return jax.tree.map_with_path(leaf, obs, callback(_without(hidden, _OBSERVATIONS, obs), goal))


def _explained(
    name: str,
    hidden: frozenset[str],
    blind: Callable[..., PyTree],
    callback: Callable[..., PyTree],
    *arguments: PyTree,
) -> PyTree:
    try:
        return blind(hidden, callback, *arguments)
    except Exception as error:  # it ran on whole steps before, so a missing leaf is the cause
        raise ValueError(
            f"Hindsight's {name} gets None for the offloaded leaves {', '.join(sorted(hidden))}, "
            f"but needs one of them ({error}). Keep what it reads in the state, by naming only "
            "other leaves in Offload(fields=...)."
        ) from error


_BLIND: dict[str, Callable[..., Any]] = {
    "reward_fn": _judge,
    "terminated_fn": _judge,
    "get_achieved": _achieved,
    "get_desired": _achieved,
    "set_desired": _desired,
}
