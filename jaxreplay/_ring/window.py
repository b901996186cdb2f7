"""What a view reads, and hindsight relabels."""

from collections.abc import Callable
from typing import NamedTuple

from jaxreplay._ring.types import Array, PyTree


class Window(NamedTuple):
    """The steps around a drawn one, by their offset from it."""

    # The step at an offset. A view may read whole steps, as XLA drops the leaves that go unused.
    read: Callable[[Array | int], PyTree]
    # How many steps of the episode lie before and after the one at an offset.
    extent: Callable[[Array | int], tuple[Array, Array]]
    # How many steps the ring holds before and after the drawn one, in whatever episode.
    held: tuple[Array, Array]
