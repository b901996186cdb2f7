"""A prioritised buffer of independent items."""

from typing import Any

from jaxreplay.flashbax import _buffers, _settings
from jaxreplay.flashbax._buffers import PrioritisedTrajectoryBuffer
from jaxreplay.flashbax._records import finder
from jaxreplay.flashbax._uniform import Axes

__all__ = ["make_prioritised_item_buffer"]
__getattr__ = finder(__name__)


def make_prioritised_item_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batches: bool = False,
    priority_exponent: float = 0.6,
    device: str = "cpu",
) -> PrioritisedTrajectoryBuffer[Any, Any, Any]:
    """Returns an item buffer that draws by priority. `device` is accepted and not needed.

    Examples:
        >>> import jaxreplay.flashbax as fbx
        >>> buffer = fbx.make_prioritised_item_buffer(8, 1, 1, add_batches=True)
        >>> state = buffer.add(buffer.init(0), np.arange(4))
        >>> print(buffer.sample(state, jax.random.key(0)).probabilities)
        [0.25]
    """
    settings = _settings.for_items(max_length, min_length, sample_batch_size)
    axes = Axes("step", bool(add_batches), bool(add_sequences))
    return _buffers.prioritised(settings, axes, priority_exponent)
