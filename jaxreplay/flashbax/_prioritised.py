"""The calls of a prioritised buffer. An item's priority is that of its first step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jaxreplay as jxr
from jaxreplay._buffer.operation import engine_of
from jaxreplay._ops.arrays import put
from jaxreplay._ring import checks
from jaxreplay._ring.types import Array, PyTree
from jaxreplay._samplers.base import power
from jaxreplay.flashbax import _states, _uniform
from jaxreplay.flashbax._records import PrioritisedTrajectoryBufferSample
from jaxreplay.flashbax._settings import checked_span, view_of, whole_number
from jaxreplay.flashbax._states import rings_of
from jaxreplay.flashbax._uniform import Axes


def add(
    buffer: jxr.Buffer | None,
    axes: Axes,
    state: Any,
    batch: PyTree,
    sample_sequence_length: int,
    period: int,
    device: str = "cpu",
) -> Any:
    buffer = _buffer(buffer, state, "add")
    span, period = _span(buffer, state, sample_sequence_length), whole_number("period", period)
    return _add(buffer, axes, state, axes.checked(state, batch), span, period)


@functools.partial(jax.jit, static_argnums=(0, 1, 4, 5))
def _add(
    buffer: jxr.Buffer, axes: Axes, state: jxr.State, batch: PyTree, span: int, period: int
) -> jxr.State:
    return type(state)(*extend(buffer, state, axes.by_time(state, batch), span, period))


def extend(
    buffer: jxr.Buffer,
    state: jxr.State,
    steps: PyTree,
    span: int,
    period: int,
    where: Array | None = None,
) -> jxr.State:
    """Add steps, and give the largest priority so far to each item that they complete."""
    engine_of(buffer).parts.check(state)
    (envs, length), time = rings_of(state), len(jax.tree.leaves(steps)[0])
    # The head never overflows, but it tells the place in a period only if that divides the ring.
    added = state.ring.clock.low[0] if length % period else state.ring.head[0]
    phase = (added % period).astype(jnp.int32)
    if span > 1 and time:
        state = _complete_earlier(buffer, state, phase, time, span, period)
    withholds = buffer.delay == span - 1
    if period == 1 and withholds:
        return buffer.extend(state, steps, where)
    row = jnp.arange(time, dtype=jnp.int32)
    starts = (phase + row) % period == 0
    if not withholds:
        starts &= row + span <= time
    priority = jnp.broadcast_to(jnp.where(starts, state.largest, 0)[:, None], (time, envs))
    return buffer.extend(state, steps, where, priority=priority)


def _complete_earlier(
    buffer: jxr.Buffer, state: jxr.State, phase: Array, time: int, span: int, period: int
) -> jxr.State:
    """Give the largest priority to the items that have begun, and that `time` steps complete."""
    oldest = span - 2 - (span - 1 - phase) % period
    age = oldest - jnp.arange(0, min(time, span - 1), period, jnp.int32)[:, None]
    age = jnp.where(age + 1 + time >= span, age, -1)
    if not buffer.delay:
        env = jnp.where(age >= 0, state.ring.envs[None], -1)
        index = buffer.locate(state, -1 - age, env)
        return buffer.update_priorities(state, index, jnp.full(index.shape, state.largest))
    # These steps are still withheld, so the add itself will put their masses into the tree.
    # `update_priorities` would walk the tree a second time.
    mass = power(state.largest, exponent_of(buffer))
    waiting = put(state.sampler.waiting, state.ring.by_age(age), mass)
    return state._replace(sampler=state.sampler._replace(waiting=waiting))


def can_sample(state: Any, min_length_time_axis: int) -> Array:
    state = _states.own(state, "A prioritised buffer's can_sample")
    return _uniform.can_sample(state, min_length_time_axis)


def sample(
    buffer: jxr.Buffer | None,
    axes: Axes,
    state: Any,
    rng_key: Array,
    batch_size: int,
    sequence_length: int,
) -> PrioritisedTrajectoryBufferSample[Any]:
    buffer = _buffer(buffer, state, "A prioritised buffer's sample")
    key, rows = (
        checks.key(rng_key, "sample(state, rng_key)"),
        whole_number("sample_batch_size", batch_size),
    )
    return _sample(buffer, axes, state, key, rows, _span(buffer, state, sequence_length))


@functools.partial(jax.jit, static_argnums=(0, 1, 4, 5))
def _sample(
    buffer: jxr.Buffer, axes: Axes, state: jxr.State, key: Array, rows: int, span: int
) -> PrioritisedTrajectoryBufferSample[Any]:
    batch = buffer.sample(state, key, rows, view=view_of(span))
    # Agents divide by it, so a row that was drawn too early gets a harmless 1.
    chance = jnp.where(batch.probability > 0, batch.probability, 1)
    mask = batch.mask
    if buffer.delay:  # only complete items are drawn, and a mask of whole rows is cheaper to apply
        mask = jnp.broadcast_to(batch.index.env[:, None] >= 0, mask.shape)
    experience = axes.shaped(batch.data, mask)
    return PrioritisedTrajectoryBufferSample(experience, batch.index, chance)


def set_priorities(
    buffer: jxr.Buffer | None,
    state: Any,
    indices: jxr.Index,
    priorities: Any,
    priority_exponent: Any,
    device: str = "cpu",
) -> Any:
    buffer = _buffer(buffer, state, "set_priorities")
    if not isinstance(indices, jxr.Index):
        raise TypeError(
            "indices must be a sample's indices, or a slice of them; got a "
            f"{type(indices).__name__}. To name items by position, use "
            "buffer.buffer.locate(state, position, env)."
        )
    # The buffer applies an exponent of its own, so only the rest is applied here.
    rest = priority_exponent / exponent_of(buffer)
    rest = None if isinstance(rest, float) and rest == 1 else rest
    return _set_priorities(buffer, state, indices, checks.amounts(priorities), rest)


@functools.partial(jax.jit, static_argnums=0)
def _set_priorities(
    buffer: jxr.Buffer, state: jxr.State, indices: jxr.Index, priorities: Array, rest: Array | None
) -> jxr.State:
    if rest is not None:
        priorities = jnp.abs(jnp.asarray(priorities, jnp.float32))
        counts = jnp.isfinite(priorities) & (priorities > 0)
        priorities = jnp.where(counts, priorities ** jnp.float32(rest), priorities)
    if not jnp.ndim(priorities):
        priorities = jnp.broadcast_to(priorities, indices.shape)
    return type(state)(*buffer.update_priorities(state, indices, priorities))


def _buffer(given: jxr.Buffer | None, state: Any, call: str) -> jxr.Buffer:
    """The factory's buffer or, for the functions that come without one, the state's own."""
    state = _states.own(state, call)
    buffer = given or _states.buffer_of(state, None)
    if not _states.is_prioritised(_states.buffer_of(state, buffer)):
        raise TypeError(f"{call} needs a prioritised state. Make it with that buffer's init.")
    return buffer


def _span(buffer: jxr.Buffer, state: jxr.State, given: Any) -> int:
    span = checked_span(given, state.ring.length)
    if buffer.delay not in (0, span - 1):
        raise ValueError(
            f"This state's priorities are for sequences of {buffer.delay + 1} steps, not of "
            f"{span}. Make the state with the sample_sequence_length that you draw."
        )
    return span


def exponent_of(buffer: jxr.Buffer) -> Any:
    assert isinstance(buffer.sampler, jxr.Prioritized)
    return buffer.sampler.alpha
