"""The storage interface. Slots may have any shape, and NOWHERE is never written."""

import abc
from typing import Any, ClassVar

from jaxreplay._core.ring import Ring
from jaxreplay._core.types import Array, PyTree


class Storage(abc.ABC):
    needs_episodes: ClassVar[bool] = False
    layout_settings: ClassVar[tuple[str, ...]] = ()  # those that shape its state
    saved_settings: ClassVar[tuple[str, ...]] = ()  # those that give a checkpoint its meaning

    @abc.abstractmethod
    def init(self, step: PyTree, ring: Ring) -> Any: ...

    @abc.abstractmethod
    def write(self, state: Any, steps: PyTree, slot: Array, taken: Array) -> Any:
        """Store `steps`, whose leaves are `[time, envs, ...]`. `taken` is as in `Write`."""

    def evicted(self, state: Any, ring: Ring, added: int) -> Array | None:
        """The oldest slots `[n, envs]` that can no longer be read after `added` rows came."""
        return None

    @abc.abstractmethod
    def read(self, state: Any, ring: Ring, slot: Array) -> PyTree: ...

    @abc.abstractmethod
    def truncate(self, state: Any, slot: Array) -> Any:
        """Set the `truncated` flag of some slots."""

    @abc.abstractmethod
    def export(self, state: Any, ring: Ring, slot: Array) -> dict[str, Array]:
        """What a checkpoint keeps of these slots."""

    @abc.abstractmethod
    def restore(self, state: Any, slot: Array, columns: dict[str, Array]) -> Any:
        """Undo `export`, into a state that began empty."""
