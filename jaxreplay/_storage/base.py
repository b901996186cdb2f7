"""The storage interface. Slots may have any shape, and NOWHERE is never written."""

import abc
from typing import Any, ClassVar

import jax.numpy as jnp

from jaxreplay._ring.ring import ALL, Chosen, Ring, Write
from jaxreplay._ring.saved import Columns, Persistent, Saved
from jaxreplay._ring.types import Array, PyTree


class Storage(Persistent, abc.ABC):
    @abc.abstractmethod
    def init(self, step: PyTree, ring: Ring) -> PyTree: ...

    @abc.abstractmethod
    def write(self, state: PyTree, steps: PyTree, write: Write) -> PyTree:
        """Store `steps`, whose leaves are `[time, envs, ...]`."""

    @abc.abstractmethod
    def read(self, state: PyTree, ring: Ring, slot: Array) -> PyTree: ...

    @abc.abstractmethod
    def rewrite(self, state: PyTree, slot: Array, values: Columns) -> PyTree:
        """Replace some leaves, named as in `step.extras['z']`, of distinct slots."""

    @abc.abstractmethod
    def saved(self, state: PyTree, ring: Ring) -> dict[str, Saved]:
        """The tables of a checkpoint. A leaf's data lies in a table or a column of its name."""

    # The rest is for a storage that can run out of room before the ring does.

    can_evict: ClassVar[bool] = False

    def evicted(self, state: PyTree, ring: Ring, added: int, rings: Chosen = ALL) -> Array | None:
        """The oldest slots `[n, envs]` that can no longer be read after `added` rows came."""
        return None

    def room(self, state: PyTree, ring: Ring) -> Array:
        """`[envs]`: how many more steps are sure to fit."""
        return ring.length - ring.size

    def crowded(self, state: PyTree, ring: Ring) -> Array:
        """`[envs]`: whether steps leave although the ring has free slots."""
        return jnp.zeros(ring.size.shape, bool)

    def shortfall(self, state: PyTree, ring: Ring) -> dict[str, Array]:
        """Counts that, summed over shards, let `explain` say why rings are crowded."""
        return {}

    def explain(self, figures: dict[str, Any], ring_length: int) -> str | None:
        return None
