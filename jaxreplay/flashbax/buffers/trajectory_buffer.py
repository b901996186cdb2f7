"""A uniform buffer of sequences, and its calls as functions that take their settings."""

from typing import Any

from jaxreplay._ring.types import Array
from jaxreplay.flashbax import _buffers, _settings, _uniform
from jaxreplay.flashbax._buffers import TrajectoryBuffer
from jaxreplay.flashbax._records import (
    BufferSample,
    BufferState,
    Experience,
    TrajectoryBufferSample,
    finder,
)
from jaxreplay.flashbax._states import TrajectoryBufferState
from jaxreplay.flashbax._uniform import Axes

__all__ = [
    "BufferSample",
    "BufferState",
    "Experience",
    "TrajectoryBuffer",
    "TrajectoryBufferSample",
    "TrajectoryBufferState",
    "add",
    "can_sample",
    "init",
    "make_trajectory_buffer",
    "sample",
]
__getattr__ = finder(__name__)


def make_trajectory_buffer(
    add_batch_size: int,
    sample_batch_size: int,
    sample_sequence_length: int,
    period: int,
    min_length_time_axis: int,
    max_size: int | None = None,
    max_length_time_axis: int | None = None,
) -> TrajectoryBuffer[Any, Any, Any]:
    """Returns a buffer that takes `[add_batch_size, time, ...]` and draws sequences uniformly.

    A sequence starts a multiple of `period` steps after its ring's oldest step.

    Examples:
        >>> import jaxreplay.flashbax as fbx
        >>> buffer = fbx.make_trajectory_buffer(1, 1, 3, 4, 3, max_length_time_axis=8)
        >>> state = buffer.add(buffer.init(0), np.arange(5)[None])
        >>> print(buffer.sample(state, jax.random.key(0)).experience)
        [[0 1 2]]
    """
    sizes = min_length_time_axis, max_size, max_length_time_axis
    settings = _settings.for_sequences(
        add_batch_size, sample_batch_size, sample_sequence_length, period, *sizes
    )
    return _buffers.uniform(settings, Axes())


def init(
    experience: Experience, add_batch_size: int, max_length_time_axis: int
) -> TrajectoryBufferState[Experience]:
    """Returns an empty state for steps like `experience`."""
    return _uniform.init(_settings.buffer_for(add_batch_size, max_length_time_axis), experience)


def add(
    state: TrajectoryBufferState[Experience], batch: Experience
) -> TrajectoryBufferState[Experience]:
    """Returns the state with `batch` added, whose leaves are `[add_batch_size, time, ...]`."""
    return _uniform.add(None, Axes(), state, batch)


def sample(
    state: TrajectoryBufferState[Experience],
    rng_key: Array,
    batch_size: int,
    sequence_length: int,
    period: int,
) -> TrajectoryBufferSample[Experience]:
    """Returns sequences that start a multiple of `period` steps after their ring's oldest."""
    return _uniform.sample(None, Axes(), state, rng_key, batch_size, sequence_length, period)


def can_sample(state: TrajectoryBufferState[Experience], min_length_time_axis: int) -> Array:
    """Returns whether the rings are full or hold that many steps."""
    return _uniform.can_sample(state, min_length_time_axis)
