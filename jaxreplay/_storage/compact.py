import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay._core.ring import Ring
from jaxreplay._core.settings import traced, whole
from jaxreplay._core.spec import named_leaves
from jaxreplay._core.types import Array, PyTree, Transition
from jaxreplay._ops.arrays import NOWHERE, put
from jaxreplay._storage.base import Storage
from jaxreplay._storage.dense import Dense
from jaxreplay._storage.frames import Frames


class _State(NamedTuple):
    frames: PyTree  # shaped like an observation, with Frames for leaves
    rest: Any  # dense, without the observations


def _is_frames(node: Any) -> bool:
    return isinstance(node, Frames)


def named_frames(state: Any) -> dict[str, Frames]:
    """The frames in the state of any storage, by the name of their leaf."""
    if not isinstance(state, _State):
        return {}
    leaves = jax.tree.leaves_with_path(state.frames, _is_frames)
    return {"step.obs" + jax.tree_util.keystr(path): frames for path, frames in leaves}


def map_frames(change: Callable[[str, Frames], Frames], state: _State) -> _State:
    changed = [change(name, frames) for name, frames in named_frames(state).items()]
    structure = jax.tree.structure(state.frames, _is_frames)
    return state._replace(frames=jax.tree.unflatten(structure, changed))


def _rest(step: Transition) -> Transition:
    return step._replace(obs=None, next_obs=None)


def _observations(step: Transition) -> list[PyTree]:
    return [step.obs] if step.next_obs is None else [step.obs, step.next_obs]


@traced()
@dataclasses.dataclass(frozen=True)
class Compact(Storage):
    """Keeps each observation, or each frame of a stack, once.

    You add and receive whole observations, bit for bit as with dense storage, because frames
    are shared only after they are compared. There is room for one episode start in 100 steps
    (in 25 without stacking). With more, or with data that does not repeat, the oldest steps
    leave early and `size` says so.

    Attributes:
        frame_stack: How many frames an observation holds, oldest first; 1 if it is no stack.
            For pytree observations, one number for all leaves or a pytree of numbers, such as
            `{"pixels": 4, "joints": 1}`.
        axis: The axis of one observation along which its frames lie. May be a pytree too.
    """

    frame_stack: PyTree = 1
    axis: PyTree = 0

    needs_episodes = True
    layout_settings = saved_settings = ("frame_stack", "axis")

    def __post_init__(self) -> None:
        for name, low in ("frame_stack", 1), ("axis", -64):
            leaves, structure = jax.tree.flatten(getattr(self, name), lambda x: x is None)
            leaves = [whole(name, leaf, low) for leaf in leaves]
            object.__setattr__(self, name, jax.tree.unflatten(structure, leaves))

    def __hash__(self) -> int:
        return hash(tuple(jax.tree.leaves((self.frame_stack, self.axis))))

    def init(self, step: Transition, ring: Ring) -> _State:
        observations = _observations(step)
        layouts = [jax.tree.map(jax.typeof, x) for x in observations]
        if layouts[0] != layouts[-1] or not jax.tree.leaves(step.obs):
            raise ValueError(
                "Compact needs example.obs and example.next_obs alike in structure, shapes and "
                f"dtypes, got {layouts[0]} and {layouts[-1]}. Make them so, or use dense storage."
            )
        self._check_stacks(step.obs)
        frames = jax.tree.map(
            lambda x: Frames.empty(x, len(observations), ring), self._to_stacks(step.obs, 0)
        )
        return _State(frames, Dense().init(_rest(step), ring))

    def write(self, state: _State, steps: Transition, slot: Array, taken: Array) -> _State:
        frames = jax.tree.map(
            lambda frames, *stacks: frames.write(list(stacks), slot, taken),
            state.frames,
            *(self._to_stacks(x, 2) for x in _observations(steps)),
            is_leaf=_is_frames,
        )
        return _State(frames, Dense().write(state.rest, _rest(steps), slot, taken))

    def evicted(self, state: _State, ring: Ring, added: int) -> Array:
        leaves = jax.tree.leaves(state.frames, _is_frames)
        # A row brings at most two stacks of frames, and each frame evicts at most one step.
        oldest = ring.oldest(added * 2 * max(frames.stack for frames in leaves))
        lost = jnp.stack([frames.back(ring, oldest)[..., 0] > frames.length for frames in leaves])
        return jnp.where(lost.any(0), oldest, NOWHERE)

    def read(self, state: _State, ring: Ring, slot: Array) -> Transition:
        def observation(which: int) -> PyTree:
            def leaf(frames: Frames, axis: int) -> Array:
                stack = frames.read(ring.env(slot), frames.back(ring, slot)[..., which])
                if frames.stack == 1:
                    return stack.squeeze(slot.ndim)
                return jnp.moveaxis(stack, slot.ndim, axis if axis < 0 else slot.ndim + axis)

            axes = self._per_leaf("axis", jax.tree.map(id, state.frames, is_leaf=_is_frames))
            return jax.tree.map(leaf, state.frames, axes, is_leaf=_is_frames)

        has_next = jax.tree.leaves(state.frames, _is_frames)[0].starts.shape[1] == 2
        step: Transition = Dense().read(state.rest, ring, slot)
        return step._replace(obs=observation(0), next_obs=observation(1) if has_next else None)

    def truncate(self, state: _State, slot: Array) -> _State:
        return state._replace(rest=Dense().truncate(state.rest, slot))

    def export(self, state: _State, ring: Ring, slot: Array) -> dict[str, Array]:
        starts = {name: frames.back(ring, slot) for name, frames in named_frames(state).items()}
        return Dense().export(state.rest, ring, slot) | starts

    def restore(self, state: _State, slot: Array, columns: dict[str, Array]) -> _State:
        def leaf(name: str, frames: Frames) -> Frames:
            starts = (-columns[name]).astype(jnp.uint32)  # the frames' clock is at 0
            return dataclasses.replace(frames, starts=put(frames.starts, slot, starts))

        return map_frames(leaf, state._replace(rest=Dense().restore(state.rest, slot, columns)))

    def _per_leaf(self, setting: str, obs: PyTree) -> PyTree:
        try:
            return jax.tree.broadcast(getattr(self, setting), obs)
        except ValueError:
            raise ValueError(
                f"Compact's {setting}={getattr(self, setting)!r} does not fit the observation's "
                f"{jax.tree.structure(obs)}. Give one number, or one for each entry."
            ) from None

    def _to_stacks(self, obs: PyTree, lead: int) -> PyTree:
        """Put each leaf's frames on the axis that follows the `lead` leading ones."""

        def leaf(x: Array, stack: int, axis: int) -> Array:
            if stack == 1:
                return jnp.expand_dims(x, lead)
            return jnp.moveaxis(x, axis if axis < 0 else lead + axis, lead)

        stacks, axes = self._per_leaf("frame_stack", obs), self._per_leaf("axis", obs)
        return jax.tree.map(leaf, obs, stacks, axes)

    def _check_stacks(self, obs: PyTree) -> None:
        stacks, axes = (jax.tree.leaves(self._per_leaf(x, obs)) for x in ("frame_stack", "axis"))
        named = named_leaves(obs, "example.obs").items()
        for (name, leaf), stack, axis in zip(named, stacks, axes, strict=True):
            if stack > 1 and not (-leaf.ndim <= axis < leaf.ndim and leaf.shape[axis] == stack):
                fix = (
                    f"Pass axis={leaf.shape.index(stack)}."
                    if stack in leaf.shape
                    else "Give the frames an axis of their own or, if only some leaves are "
                    'stacked, say which: frame_stack={"pixels": 4, "joints": 1}.'
                )
                raise ValueError(
                    f"{name} has shape {leaf.shape}, so not {stack} frames along axis {axis}. {fix}"
                )
