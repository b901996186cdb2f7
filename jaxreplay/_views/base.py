"""The view interface. A view is written for one row; the buffer maps it over the batch."""

import abc
from collections.abc import Callable
from typing import NamedTuple

from jaxreplay._core.types import Array, PyTree
from jaxreplay._ops.noise import Noise


class Window(NamedTuple):
    """The steps around a drawn one, by their offset from it."""

    # Read whole steps freely: XLA drops the leaves that go unused.
    read: Callable[[Array | int], PyTree]
    # How many steps of the episode lie before and after the one at an offset.
    extent: Callable[[Array | int], tuple[Array, Array]]
    # How many steps the ring holds before and after the drawn one, in whatever episode.
    held: tuple[Array, Array]


class View(abc.ABC):
    @property
    def needs_episodes(self) -> bool:
        return True

    @property
    def crosses_episodes(self) -> bool:
        return False

    @abc.abstractmethod
    def reach(self, ring_length: int) -> tuple[int, int]:
        """The most steps that it reads before and after the drawn one. May refuse the ring."""

    @abc.abstractmethod
    def fold(self, window: Window, noise: Noise, ring_length: int) -> tuple[PyTree, Array]:
        """Return one row of the batch's data, and its mask."""
