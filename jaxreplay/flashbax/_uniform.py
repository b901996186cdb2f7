"""The calls of a uniform buffer, and the axes of what goes into any buffer and comes out.

As in flashbax, the calls take their sizes from the state.
"""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

import jaxreplay as jxr
from jaxreplay._buffer.operation import engine_of
from jaxreplay._buffer.reading import stored
from jaxreplay._ops.arrays import after, once, take, zero_unless
from jaxreplay._ops.noise import Noise, scaled
from jaxreplay._ring import checks
from jaxreplay._ring.names import named_leaves
from jaxreplay._ring.types import Array, PyTree
from jaxreplay._util.messages import warn
from jaxreplay.flashbax import _states
from jaxreplay.flashbax._records import ExperiencePair, TrajectoryBufferSample
from jaxreplay.flashbax._settings import checked_span, whole_number
from jaxreplay.flashbax._states import rings_of, stack_of, swapped


class Axes(NamedTuple):
    item: Literal["sequence", "pair", "step"] = "sequence"  # what a row of a sample is
    batched: bool = True  # whether an add has a batch axis
    timed: bool = True  # whether an add has a time axis

    def checked(self, state: jxr.State, batch: PyTree) -> PyTree:
        """What an add was given, checked and copied as for `Buffer.add`."""
        batch = state.layout.value.spec.converted(batch, root="batch")
        (envs, length), (rings, time) = rings_of(state), self._sizes(state, batch)
        if rings != envs:
            raise ValueError(
                f"This buffer adds to one ring, but this state has add_batch_size={envs}. Use the "
                "buffer that made it."
            )
        if time > length:
            warn(
                f"This add has {time} steps for a time axis of {length}, so only the newest "
                f"{length} are kept. To keep all, make a buffer that has room for them."
            )
        return batch

    def by_time(self, state: jxr.State, batch: PyTree) -> PyTree:
        """`[time, envs, ...]`, with each step broadcast to the example's shape."""
        sizes, lead = self._sizes(state, batch), self.batched + self.timed
        known = named_leaves(state.layout.value.spec.step, "batch")

        def fitted(name: str, leaf: Array) -> Array:
            given = jnp.shape(leaf)[lead:]
            wanted = known[name].shape if name in known else given  # `extend` names a stray leaf
            padded = (1,) * (len(wanted) - len(given)) + given
            if len(given) > len(wanted) or any(
                size not in (1, full) for size, full in zip(padded, wanted, strict=True)
            ):
                raise ValueError(
                    f"{name} has the shape {jnp.shape(leaf)}, so each step's is {given}, which "
                    f"does not broadcast to the example's {wanted}. Reshape it, or give init one "
                    "step of this shape, without batch and time axes."
                )
            return jnp.broadcast_to(jnp.reshape(leaf, sizes + padded), sizes + wanted)

        leaves = [fitted(name, leaf) for name, leaf in named_leaves(batch, "batch").items()]
        return swapped(jax.tree.unflatten(jax.tree.structure(batch), leaves))

    def shaped(self, steps: PyTree, mask: Array) -> PyTree:
        """A sample's experience, from rows of steps or of sequences. Masked steps are zeros."""
        steps = zero_unless(mask, steps)
        if mask.ndim == 1:
            return steps if self.item == "step" else jax.tree.map(lambda x: x[:, None], steps)
        if self.item == "pair":
            return ExperiencePair(_nth(0, steps), _nth(1, steps))
        return steps

    def _sizes(self, state: jxr.State, batch: PyTree) -> tuple[int, int]:
        """How many rings an add has steps for, and how many steps for each."""
        envs, joins = rings_of(state)[0], self.item == "step"
        wanted = ["batch" if joins else f"add_batch_size={envs}"] * self.batched
        wanted += ["time"] * self.timed
        leads = {jnp.shape(leaf)[: len(wanted)] for leaf in jax.tree.leaves(batch)}
        lead = min(leads, key=len, default=())
        fits = len(lead) == len(wanted) and (joins or not self.batched or lead[0] == envs)
        if len(leads) > 1 or not fits:
            raise ValueError(
                f"add needs leaves that all start with the axes [{', '.join(wanted)}], but they "
                f"start with {' or '.join(map(str, sorted(leads)))}."
            )
        rows, time = lead[0] if self.batched else 1, lead[-1] if self.timed else 1
        return (1, rows * time) if joins else (rows, time)


def _nth(number: int, steps: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[:, number], steps)


def init(buffer: jxr.Buffer, experience: PyTree) -> Any:
    return _states.with_attributes(buffer, buffer.init(experience))


def add(default: jxr.Buffer | None, axes: Axes, state: Any, batch: PyTree) -> Any:
    buffer = _states.buffer_of(_states.own(state, "add"), default)
    if _states.is_prioritised(buffer):
        raise TypeError("This state is prioritised, so add to it with the buffer that made it.")
    return _add(buffer, axes, state, axes.checked(state, batch))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _add(buffer: jxr.Buffer, axes: Axes, state: jxr.State, batch: PyTree) -> jxr.State:
    return type(state)(*buffer.extend(state, axes.by_time(state, batch)))


def can_sample(state: Any, min_length_time_axis: int) -> Array:
    if _states.is_plain(state):
        is_full = jnp.asarray(state.is_full, bool)
        return is_full | (jnp.asarray(state.current_index) >= min_length_time_axis)
    ring = _states.own(state, "can_sample").ring
    return _holds(ring.size, min_length_time_axis, ring.length)


@functools.partial(jax.jit, static_argnums=2)
def _holds(size: Array, least: Array, length: int) -> Array:
    return size.min(-1) >= jnp.minimum(least, length)


def sample(
    default: jxr.Buffer | None,
    axes: Axes,
    state: Any,
    rng_key: Array,
    batch_size: int,
    sequence_length: int,
    period: int,
) -> TrajectoryBufferSample[Any]:
    key = checks.key(rng_key, "sample(state, rng_key)")
    rows, period = whole_number("sample_batch_size", batch_size), whole_number("period", period)
    if _states.is_plain(state):
        state, (envs, length) = _states.checked(state)
        sizes = envs, length, rows, checked_span(sequence_length, length), period
        if all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(state.experience)):
            return _sample_on_device(axes, state, key, *sizes)
        return _sample_plain(axes, state, key, *sizes)  # `jit` would copy all of a NumPy array
    buffer = _states.buffer_of(_states.own(state, "sample"), default)
    if stack_of(state):
        raise ValueError("This state is a stack of states. Call sample under jax.vmap or jax.pmap.")
    return _sample(
        buffer, axes, state, key, rows, checked_span(sequence_length, state.ring.length), period
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 4, 5, 6))
def _sample(
    buffer: jxr.Buffer, axes: Axes, state: jxr.State, key: Array, rows: int, span: int, period: int
) -> TrajectoryBufferSample[Any]:
    (parts := engine_of(buffer).parts).check(state)
    ring, held = state.ring, state.ring.size.min()
    env, place = _draw(key, held, len(ring.size), rows, span, period)
    # Without `once`, XLA would draw each slot again for every leaf.
    slot, place = once(ring.slot(env, take(ring.size, env) - 1 - place), place)
    return TrajectoryBufferSample(axes.shaped(stored(parts, state, slot), place < held))


def _sample_plain(
    axes: Axes,
    state: _states.PlainState,
    key: Array,
    envs: int,
    length: int,
    rows: int,
    span: int,
    period: int,
) -> TrajectoryBufferSample[Any]:
    oldest, held = _states.extent(state, length)
    env, place = _draw(key, held, envs, rows, span, period)
    steps = _states.take(state.experience, env, (oldest + place) % length)
    return TrajectoryBufferSample(axes.shaped(steps, place < held))


_sample_on_device = jax.jit(_sample_plain, static_argnums=(0, 3, 4, 5, 6, 7))


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _draw(
    key: Array, held: Array, envs: int, rows: int, span: int, period: int
) -> tuple[Array, Array]:
    """For each step of a sample its ring, and how many steps of that ring are older."""
    starts = jnp.maximum(held - span, 0) // period + 1
    bits = after(Noise.of(key, (rows,)).bits(4 if envs > 1 else 2))  # all in one kernel
    env, start = scaled(bits[0], bits[1], envs), scaled(bits[-2], bits[-1], starts) * period
    if span == 1:
        return env, start
    return env[:, None], start[:, None] + jnp.arange(span, dtype=jnp.int32)[None]
