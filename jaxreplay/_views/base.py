"""The view interface. A view is written for one row; the buffer maps it over the batch."""

import abc

from jaxreplay._ops.noise import Noise
from jaxreplay._ring.types import Array, PyTree
from jaxreplay._ring.window import Window


class View(abc.ABC):
    @property
    def needs_episodes(self) -> bool:
        return True

    @property
    def crosses_episodes(self) -> bool:
        return False

    def doubts(self, example: PyTree) -> dict[str, str]:
        """Sentences, by their kind, on what it can do with such steps but is probably not meant."""
        return {}

    @abc.abstractmethod
    def reach(self, ring_length: int) -> tuple[int, int]:
        """The most steps that it reads before and after the drawn one. May refuse the ring."""

    @abc.abstractmethod
    def fold(self, window: Window, noise: Noise, ring_length: int) -> tuple[PyTree, Array]:
        """Return one row of the batch's data, and its mask."""
