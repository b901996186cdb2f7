"""A prioritised buffer of sequences, and its calls as functions that take their settings."""

from typing import Any

import jaxreplay as jxr
from jaxreplay._ring.types import Array
from jaxreplay.flashbax import _buffers, _prioritised, _settings, _uniform
from jaxreplay.flashbax._buffers import PrioritisedTrajectoryBuffer
from jaxreplay.flashbax._records import Experience, PrioritisedTrajectoryBufferSample, finder
from jaxreplay.flashbax._states import PrioritisedTrajectoryBufferState
from jaxreplay.flashbax._uniform import Axes
from jaxreplay.flashbax.buffers.trajectory_buffer import can_sample

__all__ = [
    "Indices",
    "Priorities",
    "PrioritisedTrajectoryBuffer",
    "PrioritisedTrajectoryBufferSample",
    "PrioritisedTrajectoryBufferState",
    "Probabilities",
    "can_sample",
    "make_prioritised_trajectory_buffer",
    "prioritised_add",
    "prioritised_init",
    "prioritised_sample",
    "set_priorities",
]
__getattr__ = finder(__name__)


Indices = jxr.Index
Priorities = Array
Probabilities = Array


def make_prioritised_trajectory_buffer(
    add_batch_size: int,
    sample_batch_size: int,
    sample_sequence_length: int,
    period: int,
    min_length_time_axis: int,
    max_size: int | None = None,
    max_length_time_axis: int | None = None,
    priority_exponent: float = 0.6,
    device: str = "cpu",
) -> PrioritisedTrajectoryBuffer[Any, Any, Any]:
    """Returns a trajectory buffer that draws by priority. `device` is accepted and not needed.

    A sequence starts at every `period`-th step ever added, so a ring's length is rounded down to a
    multiple of that. It gets the largest priority so far when its last step arrives.

    Examples:
        >>> import jaxreplay.flashbax as fbx
        >>> buffer = fbx.make_prioritised_trajectory_buffer(1, 2, 2, 2, 2, max_length_time_axis=8)
        >>> state = buffer.add(buffer.init(0), np.arange(4)[None])
        >>> sample = buffer.sample(state, jax.random.key(0))
        >>> state = buffer.set_priorities(state, sample.indices, sample.experience[:, 0])
        >>> print(buffer.sample(state, jax.random.key(1)).experience[0])
        [2 3]
    """
    sizes = min_length_time_axis, max_size, max_length_time_axis
    settings = _settings.for_sequences(
        add_batch_size, sample_batch_size, sample_sequence_length, period, *sizes
    )
    length = settings.length - settings.length % settings.period
    if length < settings.span:
        raise ValueError(
            f"period={period} rounds the {settings.length} steps of a ring down to {length}, fewer "
            f"than sample_sequence_length={settings.span}. Raise max_length_time_axis or max_size."
        )
    return _buffers.prioritised(settings._replace(length=length), Axes(), priority_exponent)


def prioritised_init(
    experience: Experience, add_batch_size: int, max_length_time_axis: int, period: int
) -> PrioritisedTrajectoryBufferState[Experience]:
    """Returns an empty state for this module's functions. It is the same for any period."""
    buffer = _settings.buffer_for(add_batch_size, max_length_time_axis, exponent=1.0)
    return _uniform.init(buffer, experience)


def prioritised_add(
    state: PrioritisedTrajectoryBufferState[Experience],
    batch: Experience,
    sample_sequence_length: int,
    period: int,
    device: str,
) -> PrioritisedTrajectoryBufferState[Experience]:
    """Returns the state with `batch` added. What that completes gets the largest priority."""
    return _prioritised.add(None, Axes(), state, batch, sample_sequence_length, period)


def prioritised_sample(
    state: PrioritisedTrajectoryBufferState[Experience],
    rng_key: Array,
    batch_size: int,
    sequence_length: int,
    period: int,
) -> PrioritisedTrajectoryBufferSample[Experience]:
    """Returns sequences drawn by priority. Where they start was settled when they were added."""
    return _prioritised.sample(None, Axes(), state, rng_key, batch_size, sequence_length)


def set_priorities(
    state: PrioritisedTrajectoryBufferState[Experience],
    indices: Indices,
    priorities: Priorities,
    priority_exponent: float,
    device: str,
) -> PrioritisedTrajectoryBufferState[Experience]:
    """Returns the state with new priorities for the items of a sample."""
    return _prioritised.set_priorities(None, state, indices, priorities, priority_exponent)
