import copyreg
import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay._ops.arrays import NOWHERE, count
from jaxreplay._ops.static import Static, static
from jaxreplay._ring.names import named_leaves
from jaxreplay._ring.ring import ALL, Chosen, Ring, Write
from jaxreplay._ring.saved import Columns, Saved
from jaxreplay._ring.settings import check_range, traced, whole_number
from jaxreplay._ring.types import Array, PyTree, Transition, ends
from jaxreplay._storage.base import Storage
from jaxreplay._storage.dense import Dense
from jaxreplay._storage.frames import UNSAID, Frames, Stacking, stackings

_REST = Dense()


class _State(NamedTuple):
    frames: tuple[Frames, ...]  # for each leaf of an observation
    rest: Any  # the other leaves, dense. Its `obs` holds the clocks at which the stacks begin.
    stackings: Static[tuple[Stacking, ...]]


def _observations(step: Transition) -> list[PyTree]:
    return [step.obs] if step.next_obs is None else [step.obs, step.next_obs]


@traced()
@dataclasses.dataclass(frozen=True)
class Compact(Storage):
    """Keeps each observation, or each frame of a stack, once.

    You add and receive whole observations, bit for bit as with dense storage, because frames
    are shared only after they are compared. An episode's first observation needs room of its own.
    If episodes are shorter than `episode_length`, or frames do not repeat, the oldest steps leave
    early: `size` says so, and `Stateful` warns.

    Attributes:
        frame_stack: How many frames an observation holds, oldest first; 1 if it is no stack.
            For pytree observations, one number for all leaves or a pytree of numbers, such as
            `{"pixels": 4, "joints": 1}`.
        axis: The axis of one observation along which its frames lie, one entry each or joined,
            as three RGB frames are in `(9, 84, 84)`. May be a pytree too.
        episode_length: The mean length of episodes to leave room for. By default 100, or
            `25 * frame_stack` if that is less.

    Examples:
        >>> frames = np.arange(5, dtype=np.uint8)
        >>> step = jxr.Transition(frames[:4], 0, 0.0, frames[1:], False, False)
        >>> replay = jxr.Stateful(jxr.Buffer(100, storage=jxr.Compact(frame_stack=4)), step)
        >>> replay.add(step)  # it keeps five frames, not eight
        >>> print(replay.sample(1).data.next_obs)
        [[1 2 3 4]]
    """

    frame_stack: PyTree = 1
    axis: PyTree = UNSAID
    episode_length: float | None = None

    needs_episodes = can_evict = True
    layout_settings = ("frame_stack", "axis", "episode_length")
    saved_settings = ("frame_stack", "axis")

    def __post_init__(self) -> None:
        for name, low in ("frame_stack", 1), ("axis", -64):
            leaves, structure = jax.tree.flatten(getattr(self, name), lambda x: x is None)
            leaves = [x if x is UNSAID else whole_number(name, x, low) for x in leaves]
            object.__setattr__(self, name, jax.tree.unflatten(structure, leaves))
        if self.episode_length is not None:
            check_range("episode_length", self.episode_length, low=1)
            object.__setattr__(self, "episode_length", float(self.episode_length))

    def __hash__(self) -> int:
        return hash((*jax.tree.leaves((self.frame_stack, self.axis)), self.episode_length))

    def __reduce__(self) -> tuple[object, ...]:
        axis = {} if self.axis is UNSAID else {"axis": self.axis}  # the default is private
        make = functools.partial(Compact, episode_length=self.episode_length, **axis)
        return make, (self.frame_stack,)

    def init(self, step: Transition, ring: Ring) -> _State:
        observations = _observations(step)
        layouts = [jax.tree.map(jax.typeof, x) for x in observations]
        if layouts[0] != layouts[-1] or not jax.tree.leaves(step.obs):
            raise ValueError(
                "Compact needs example.obs and example.next_obs alike in structure, shapes and "
                f"dtypes, got {layouts[0]} and {layouts[-1]}. Make them so, or use dense storage."
            )
        hows = stackings(step.obs, self.frame_stack, self.axis)
        frames = tuple(
            Frames.empty(how.split(leaf), ring, self.episode_length or min(25 * how.stack, 100))
            for how, leaf in zip(hows, jax.tree.leaves(step.obs), strict=True)
        )
        starts = jax.tree.map(lambda _: jnp.zeros(len(observations), jnp.uint32), step.obs)
        return _State(
            frames, _REST.init(step._replace(obs=starts, next_obs=None), ring), static(hows)
        )

    def write(self, state: _State, steps: Transition, write: Write) -> _State:
        leaves = map(jax.tree.leaves, _observations(steps))
        written = [
            frames.write([how.split(x) for x in stacks], write)
            for frames, how, *stacks in zip(
                state.frames, state.stackings.value, *leaves, strict=True
            )
        ]
        frames, starts = zip(*written, strict=True)
        rest = steps._replace(obs=_like(steps.obs, starts), next_obs=None)
        return state._replace(frames=frames, rest=_REST.write(state.rest, rest, write))

    def read(self, state: _State, ring: Ring, slot: Array) -> Transition:
        step, backs = self._backs(state, ring, slot)

        def observation(which: int) -> PyTree:
            leaves = zip(state.frames, state.stackings.value, backs, strict=True)
            stacks = [how.join(f.read(ring.env(slot), b[..., which])) for f, how, b in leaves]
            return _like(step.obs, stacks)

        has_next = backs[0].shape[-1] == 2
        return step._replace(obs=observation(0), next_obs=observation(1) if has_next else None)

    def rewrite(self, state: _State, slot: Array, values: Columns) -> _State:
        if any(name.startswith(("step.obs", "step.next_obs")) for name in values):
            raise ValueError(
                "Compact shares frames between steps, so observations cannot be rewritten. "
                "Keep what changes in extras, or use dense storage."
            )
        return state._replace(rest=_REST.rewrite(state.rest, slot, values))

    def evicted(self, state: _State, ring: Ring, added: int, rings: Chosen = ALL) -> Array:
        # A row brings at most two stacks of frames, and each frame evicts at most one step.
        most = added * 2 * max(frames.stack for frames in state.frames)
        oldest = ring.oldest(min(most, ring.length), rings)
        backs = self._backs(state, ring, oldest)[1]
        lost = [b[..., 0] > frames.length for frames, b in zip(state.frames, backs, strict=True)]
        return jnp.where(jnp.stack(lost).any(0), oldest, NOWHERE)

    def room(self, state: _State, ring: Ring) -> Array:
        """Assumes the worst: that no frame of the coming steps repeats."""
        pools = zip(state.frames, self._needed(state, ring), strict=True)
        rooms = [(frames.length - needed) // (2 * frames.stack) for frames, needed in pools]
        return jnp.stack([ring.length - ring.size, *rooms]).min(0)

    def crowded(self, state: _State, ring: Ring) -> Array:
        return ring.has_lost & (ring.size < ring.length) & (self.room(state, ring) == 0)

    def shortfall(self, state: _State, ring: Ring) -> dict[str, Array]:
        crowded = self.crowded(state, ring)
        slots = ring.oldest(ring.length)
        steps, held = _REST.read(state.rest, ring, slots), (slots >= 0) & crowded[None]
        ended = count(held & ends(steps, held.shape), 0)
        # Sliding stacks need a frame for each step, and a stack more for each episode.
        pools = zip(state.frames, self._needed(state, ring), strict=True)
        unshared = [needed > ring.size + (ended + 2) * f.stack for f, needed in pools]
        return {
            "rings": count(crowded),
            "steps": count(held),
            "episodes": ended.sum(),
            "unshared": count(crowded & jnp.stack(unshared).any(0)),
        }

    def explain(self, figures: dict[str, Any], ring_length: int) -> str | None:
        if not figures["rings"]:
            return None
        share = figures["steps"] / (figures["rings"] * ring_length)
        length = figures["steps"] / max(figures["episodes"], 1)
        enough = max(int(0.9 * length), 1)
        cause = f"episodes last about {length:.0f} steps. Pass episode_length={enough}."
        if figures["unshared"]:
            cause = (
                "observations do not repeat as it expects. Each obs should equal the next_obs "
                f"before it, and hold {self.frame_stack} frames along axis {self.axis}, oldest "
                "first; flip stacks that are newest first. Or use dense storage."
            )
        return f"Compact holds only {int(100 * share)}% of the capacity, because {cause}"

    def saved(self, state: _State, ring: Ring) -> dict[str, Saved]:
        names = list(named_leaves(_REST.structure(state.rest).obs, "step.obs"))

        def read(slot: Array) -> Columns:
            step, backs = self._backs(state, ring, slot)
            return named_leaves(step._replace(obs=_like(step.obs, backs)))

        def write(slot: Array, columns: Columns) -> _State:
            starts = {
                n: (-columns[n]).astype(jnp.uint32) for n in names
            }  # frame clocks restart at 0
            return state._replace(rest=_REST.rewrite(state.rest, slot, columns | starts))

        def pool(number: int, needed: Array) -> Saved:
            table = state.frames[number].saved(needed)

            def write(ages: Array, columns: Columns) -> _State:
                frames = list(state.frames)
                frames[number] = table.write(ages, columns)
                return state._replace(frames=tuple(frames))

            return table._replace(write=write)

        pools = [pool(*pair) for pair in enumerate(self._needed(state, ring))]
        return dict(zip(names, pools, strict=True)) | {"steps": Saved.per_step(ring, read, write)}

    def _backs(self, state: _State, ring: Ring, slot: Array) -> tuple[Transition, list[Array]]:
        """The rest of the steps and, for each leaf, how many frames ago their stacks began."""
        step = _REST.read(state.rest, ring, slot)
        leaves = zip(state.frames, jax.tree.leaves(step.obs), strict=True)
        return step, [frames.back(ring.env(slot), starts) for frames, starts in leaves]

    def _needed(self, state: _State, ring: Ring) -> list[Array]:
        """For each leaf, `[envs]`: how many of the newest frames the held steps use."""
        backs = self._backs(state, ring, ring.oldest(1)[0])[1]
        return [jnp.where(ring.size > 0, back[:, 0], 0) for back in backs]


def _like(obs: PyTree, leaves: Any) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(obs), leaves)


copyreg.pickle(type(UNSAID), lambda _: (getattr, (Compact, "axis")))  # by a public name
