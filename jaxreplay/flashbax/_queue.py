"""The calls of a queue, other than those that it shares with a uniform buffer."""

import functools
from typing import Any

import jax

import jaxreplay as jxr
from jaxreplay._ring.types import Array
from jaxreplay.flashbax import _states
from jaxreplay.flashbax._records import TrajectoryQueueSample
from jaxreplay.flashbax._settings import checked_span
from jaxreplay.flashbax._states import swapped


def can_add(state: Any, add_sequence_length: int) -> Array:
    ring = _states.own(state, "can_add").ring
    return _has_room(ring.size, ring.length - add_sequence_length)


@jax.jit
def _has_room(size: Array, most: Array) -> Array:
    return size.max(-1) <= most


def can_sample(state: Any, sample_sequence_length: int) -> Array:
    return _holds(_states.own(state, "A queue's can_sample").ring.size, sample_sequence_length)


@jax.jit
def _holds(size: Array, least: Array) -> Array:
    return size.min(-1) >= least


def sample(
    default: jxr.Buffer | None, state: Any, sequence_length: int
) -> tuple[Any, TrajectoryQueueSample[Any]]:
    buffer = _states.buffer_of(_states.own(state, "A queue's sample"), default)
    return _sample(buffer, state, checked_span(sequence_length, state.ring.length))


@functools.partial(jax.jit, static_argnums=(0, 2))
def _sample(buffer: jxr.Buffer, state: jxr.State, span: int) -> tuple[jxr.State, Any]:
    new, steps, _ = buffer.pop(state, span)
    return type(state)(*new), TrajectoryQueueSample(swapped(steps))
