"""A uniform buffer of independent items."""

from typing import Any

from jaxreplay.flashbax import _buffers, _settings
from jaxreplay.flashbax._buffers import TrajectoryBuffer
from jaxreplay.flashbax._records import finder
from jaxreplay.flashbax._uniform import Axes

__all__ = ["make_item_buffer"]
__getattr__ = finder(__name__)


def make_item_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batches: bool = False,
) -> TrajectoryBuffer[Any, Any, Any]:
    """Returns a buffer of independent items.

    Examples:
        >>> import jaxreplay.flashbax as fbx
        >>> buffer = fbx.make_item_buffer(max_length=8, min_length=1, sample_batch_size=2)
        >>> print(buffer.sample(buffer.add(buffer.init(0), 7), jax.random.key(0)).experience)
        [7 7]
    """
    settings = _settings.for_items(max_length, min_length, sample_batch_size)
    return _buffers.uniform(settings, Axes("step", bool(add_batches), bool(add_sequences)))
