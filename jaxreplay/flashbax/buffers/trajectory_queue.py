"""A queue of sequences, and its calls as functions that take their settings."""

from typing import Any

from jaxreplay._ring.types import Array
from jaxreplay.flashbax import _buffers, _queue, _settings
from jaxreplay.flashbax._buffers import TrajectoryQueue
from jaxreplay.flashbax._records import Experience, TrajectoryQueueSample, finder
from jaxreplay.flashbax._states import TrajectoryQueueState
from jaxreplay.flashbax.buffers.trajectory_buffer import add, init

__all__ = [
    "Experience",
    "TrajectoryQueue",
    "TrajectoryQueueSample",
    "TrajectoryQueueState",
    "add",
    "can_add",
    "can_sample",
    "init",
    "make_trajectory_queue",
    "sample",
]
__getattr__ = finder(__name__)


def make_trajectory_queue(
    max_length_time_axis: int,
    add_batch_size: int,
    add_sequence_length: int,
    sample_sequence_length: int,
    max_size: int | None = None,
) -> TrajectoryQueue[Any]:
    """Returns a queue, whose `sample(state)` removes the oldest steps and returns a new state too.

    `max_size` takes the place of `max_length_time_axis`, if it is given.

    Examples:
        >>> import jaxreplay.flashbax as fbx
        >>> queue = fbx.make_trajectory_queue(8, 1, add_sequence_length=3, sample_sequence_length=2)
        >>> state, sample = queue.sample(queue.add(queue.init(0), np.arange(3)[None]))
        >>> print(sample.experience, queue.can_sample(state))
        [[0 1]] False
    """
    room = _settings.whole_number("add_sequence_length", add_sequence_length)
    sizes = 0, max_size, max_length_time_axis if max_size is None else None
    settings = _settings.for_sequences(add_batch_size, 1, sample_sequence_length, 1, *sizes)
    return _buffers.queue(settings, room)


def can_add(
    state: TrajectoryQueueState, add_sequence_length: int, max_length_time_axis: int
) -> Array:
    """Returns whether there is room for that many steps. The state knows its own length."""
    return _queue.can_add(state, add_sequence_length)


def sample(
    state: TrajectoryQueueState, sequence_length: int
) -> tuple[TrajectoryQueueState, TrajectoryQueueSample[Any]]:
    """Returns the state without its oldest steps, and those steps."""
    return _queue.sample(None, state, sequence_length)


def can_sample(
    state: TrajectoryQueueState, sample_sequence_length: int, max_length_time_axis: int
) -> Array:
    """Returns whether the queue holds that many steps. The state knows its own length."""
    return _queue.can_sample(state, sample_sequence_length)
