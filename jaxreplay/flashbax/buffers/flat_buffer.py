"""A uniform buffer of pairs of consecutive steps."""

from typing import Any

from jaxreplay.flashbax import _buffers, _settings
from jaxreplay.flashbax._buffers import TrajectoryBuffer
from jaxreplay.flashbax._records import ExperiencePair, TransitionSample, finder
from jaxreplay.flashbax._uniform import Axes

__all__ = ["ExperiencePair", "TransitionSample", "make_flat_buffer"]
__getattr__ = finder(__name__)


def make_flat_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batch_size: int | None = None,
) -> TrajectoryBuffer[Any, Any, Any]:
    """Returns a buffer that draws pairs of consecutive steps, as `first` and `second`.

    Examples:
        >>> import jaxreplay.flashbax as fbx
        >>> buffer = fbx.make_flat_buffer(max_length=8, min_length=1, sample_batch_size=1)
        >>> state = buffer.add(buffer.add(buffer.init(0), 7), 8)
        >>> print(*buffer.sample(state, jax.random.key(0)).experience)
        [7] [8]
    """
    settings = _settings.for_pairs(max_length, min_length, sample_batch_size, add_batch_size)
    return _buffers.uniform(settings, Axes("pair", add_batch_size is not None, bool(add_sequences)))
