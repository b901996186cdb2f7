"""The view interface. A view is written for one row; the buffer maps it over the batch."""

import abc

import jax.numpy as jnp

from jaxreplay._ops.noise import Noise
from jaxreplay._ring.ring import Window
from jaxreplay._ring.types import Array, PyTree, has_episodes

BROADCASTS = "shapes"  # the kind of mistake that is refused


def check_suits(view: "View | None", example: PyTree) -> dict[str, str]:
    """Refuse steps for which the view would mislead. Returns what deserves only a warning."""
    mistakes = view.mistakes(example) if view and has_episodes(example) else {}
    if BROADCASTS in mistakes:
        raise ValueError(mistakes[BROADCASTS])
    return mistakes


class View(abc.ABC):
    @property
    def name(self) -> str:
        """For an error about `needs_episodes`."""
        return type(self).__name__

    @property
    def needs_episodes(self) -> bool:
        return True

    @property
    def crosses_episodes(self) -> bool:
        return False

    @property
    def reads_whole_steps(self) -> bool:
        """Whether it returns every leaf of each step that it reads."""
        return False

    def mistakes(self, example: PyTree) -> dict[str, str]:
        """Sentences, by their kind, on what it can do with such steps but is probably not meant."""
        return {}

    @abc.abstractmethod
    def reach(self, ring_length: int) -> tuple[int, int]:
        """The most steps that it reads before and after the drawn one. May refuse the ring."""

    @abc.abstractmethod
    def fold(self, window: Window, noise: Noise, ring_length: int) -> tuple[PyTree, PyTree]:
        """Return one row of the batch's data, and its mask."""


class _AsStored(View):
    """What the view `None` does."""

    needs_episodes = False

    def reach(self, ring_length: int) -> tuple[int, int]:
        return 0, 0

    def fold(self, window: Window, noise: Noise, ring_length: int) -> tuple[PyTree, Array]:
        return window.read(0), jnp.bool_(True)


AS_STORED = _AsStored()
