"""The storage interface."""

import abc
from typing import Any, ClassVar, NamedTuple

from jaxreplay._ring import Ring, Write
from jaxreplay._types import Array, PyTree


class Pool(NamedTuple):
    """A ring of frames per environment, as a checkpoint keeps it."""

    frames: Array  # [envs * pool length, ...]
    head: Array  # [envs], the next column to write
    size: Array  # [envs], frames that held steps still need


class Storage(abc.ABC):
    needs_episodes: ClassVar[bool] = False
    saved_settings: ClassVar[tuple[str, ...]] = ()  # those that its state depends on

    @abc.abstractmethod
    def init(self, step: PyTree, ring: Ring) -> Any: ...

    @abc.abstractmethod
    def write(self, state: Any, steps: PyTree, write: Write) -> Any:
        """Store `steps`, whose leaves are `[time, envs, ...]`."""

    def evicted(self, state: Any, ring: Ring, added: int) -> Array | None:
        """The oldest slots `[n, envs]` that can no longer be read after `added` rows came."""
        return None

    @abc.abstractmethod
    def read(self, state: Any, ring: Ring, slot: Array) -> PyTree:
        """The step in one slot."""

    @abc.abstractmethod
    def truncate(self, state: Any, slot: Array) -> Any:
        """Set the `truncated` flag of some slots."""

    @abc.abstractmethod
    def export(self, state: Any, ring: Ring) -> tuple[dict[str, Array], dict[str, Pool]]:
        """What a checkpoint keeps for each slot, and beside the slots."""

    @abc.abstractmethod
    def restore(self, step: PyTree, columns: dict[str, Array], pools: dict[str, Array]) -> Any:
        """Undo `export`. Each pool's head is now at column 0."""
