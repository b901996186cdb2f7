"""The modules of `flashbax.buffers`, each with its factory and its types."""

from jaxreplay.flashbax._records import finder
from jaxreplay.flashbax.buffers.flat_buffer import make_flat_buffer
from jaxreplay.flashbax.buffers.item_buffer import make_item_buffer
from jaxreplay.flashbax.buffers.mixer import make_mixer
from jaxreplay.flashbax.buffers.prioritised_flat_buffer import make_prioritised_flat_buffer
from jaxreplay.flashbax.buffers.prioritised_item_buffer import make_prioritised_item_buffer
from jaxreplay.flashbax.buffers.prioritised_trajectory_buffer import (
    make_prioritised_trajectory_buffer,
)
from jaxreplay.flashbax.buffers.trajectory_buffer import make_trajectory_buffer
from jaxreplay.flashbax.buffers.trajectory_queue import make_trajectory_queue

__all__ = [
    "make_flat_buffer",
    "make_item_buffer",
    "make_mixer",
    "make_prioritised_flat_buffer",
    "make_prioritised_item_buffer",
    "make_prioritised_trajectory_buffer",
    "make_trajectory_buffer",
    "make_trajectory_queue",
]
__getattr__ = finder(__name__)
