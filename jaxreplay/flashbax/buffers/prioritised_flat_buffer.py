"""A prioritised buffer of pairs of consecutive steps."""

from typing import Any

from jaxreplay.flashbax import _buffers, _settings
from jaxreplay.flashbax._buffers import PrioritisedTrajectoryBuffer
from jaxreplay.flashbax._records import PrioritisedTransitionSample, finder
from jaxreplay.flashbax._uniform import Axes
from jaxreplay.flashbax.buffers.prioritised_trajectory_buffer import Indices, Probabilities

__all__ = [
    "Indices",
    "PrioritisedTransitionSample",
    "Probabilities",
    "make_prioritised_flat_buffer",
]
__getattr__ = finder(__name__)


def make_prioritised_flat_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batch_size: int | None = None,
    priority_exponent: float = 0.6,
    device: str = "cpu",
) -> PrioritisedTrajectoryBuffer[Any, Any, Any]:
    """Returns a flat buffer that draws by priority. `device` is accepted and not needed.

    Examples:
        >>> import jaxreplay.flashbax as fbx
        >>> buffer = fbx.make_prioritised_flat_buffer(8, 1, 1, add_sequences=True)
        >>> state = buffer.add(buffer.init(0), np.arange(3))
        >>> print(buffer.sample(state, jax.random.key(0)).probabilities)
        [0.5]
    """
    settings = _settings.for_pairs(max_length, min_length, sample_batch_size, add_batch_size)
    axes = Axes("pair", add_batch_size is not None, bool(add_sequences))
    return _buffers.prioritised(settings, axes, priority_exponent)
