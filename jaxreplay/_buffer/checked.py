"""Writes that have passed the `Checker`, and the one way in which steps are cut into blocks."""

import math
from collections.abc import Hashable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._ops.devices import to_host
from jaxreplay._ops.dtypes import HostArray, is_key
from jaxreplay._ring.index import Index
from jaxreplay._ring.names import keys_of
from jaxreplay._ring.spec import Spec
from jaxreplay._ring.types import AnyArray, PyTree, rows_of

_ON_DEVICE_FACTOR = 8  # blocks that stay on their device are larger, as each costs a call to cut


class Steps(NamedTuple):
    """An `add` or an `extend`. The arrays of an `add` may still be the caller's own."""

    spec: Spec
    kind: Hashable  # for an `add` in NumPy: equal if their shapes and dtypes are. Else `None`.
    rows: int | None  # the length of the time axis; `None` for an `add`, which has none
    # The leaves, with random keys as their data, and then `where`, `priority` and `env`. They are
    # one list because a small `add` copies them in one call.
    arrays: list[Any]

    @property
    def leaves(self) -> list[Any]:
        return self.arrays[:-3]

    @property
    def where(self) -> AnyArray:
        return self.arrays[-3]

    @property
    def priority(self) -> AnyArray | None:
        return self.arrays[-2]

    @property
    def env(self) -> HostArray | None:
        return self.arrays[-1]

    @property
    def rings(self) -> HostArray:
        """The numbers of the rings that it has steps for."""
        if self.env is not None:
            return self.env.ravel()
        return np.arange(math.prod(self.where.shape[self.rows is not None :]))

    @property
    def taken(self) -> HostArray:
        """`[rows, rings]`: which steps `where` lets in."""
        return np.asarray(to_host(self.where), bool).reshape(-1, len(self.rings) or 1)

    @property
    def size(self) -> int:
        """How many steps `where` lets in."""
        return int(np.count_nonzero(self.where if self.kind else self.taken))

    def first_obs(self, rings: Set[int]) -> dict[int, bytes]:
        """For each of these rings that gets a step: the bits of the first one's `obs`."""
        if not rings or rings.isdisjoint(self.rings.tolist()):
            return {}
        taken, leaves = self.taken, []
        for (name, like), leaf in zip(self.spec.by_name.items(), self.leaves, strict=True):
            if keys_of(name)[0] == "obs":
                leaf = np.asarray(to_host(leaf), None if is_key(like.dtype) else like.dtype)
                leaves.append(leaf.reshape(taken.shape + leaf.shape[self.where.ndim :]))
        return {
            ring: as_bytes(leaves, taken[:, column].argmax(), column)
            for column, ring in enumerate(self.rings.tolist())
            if ring in rings and taken[:, column].any()
        }

    def with_leaves(self, leaves: list[HostArray]) -> "Steps":
        return self._replace(arrays=[*leaves, self.where, self.priority, self.env])

    def sliced(self, rows: slice) -> "Steps":
        return self._with_rows(rows_of(self._per_row, rows))

    def blocks(self, most_bytes: int, most_rows: float = math.inf) -> Iterator["Steps"]:
        """An `add` is one block."""
        if is_on_device(self._per_row):
            most_bytes *= _ON_DEVICE_FACTOR
            if total_bytes(self._per_row) <= most_bytes:
                return iter([self])
        if self.rows is None:
            return iter([self])
        return map(self._with_rows, cut(self._per_row, most_bytes, most_rows))

    def padded(self) -> "Steps":
        """With a power of 4 of rows, so that few lengths are compiled. `where` skips the rest."""
        if not self.rows or is_on_device(self._per_row):
            return self
        rows = 4 ** (((self.rows - 1).bit_length() + 1) // 2)
        return self._with_rows(jax.tree.map(lambda x: _padded(x, rows), self._per_row))

    @property
    def _per_row(self) -> list[Any]:
        """The arrays that have the time axis."""
        return self.arrays[:-1]

    def _with_rows(self, per_row: list[Any]) -> "Steps":
        return Steps(self.spec, None, len(per_row[0]), [*per_row, self.env])


class PriorityUpdate(NamedTuple):
    """An `update_priorities`. Its arrays may still be the caller's own."""

    spec: Spec
    kind: Hashable  # as for an `add`
    arrays: list[Any]  # the index's env, serial and goal; the priority; and `where`
    timeline: object  # the index's

    @property
    def steps(self) -> Index:
        env, serial, goal = self.arrays[:3]
        return Index(env, serial, goal, timeline=self.timeline)

    def with_index(self, index: Index) -> "PriorityUpdate":
        return self._replace(arrays=[index.env, index.serial, index.goal, *self.arrays[3:]])


class EpisodeEnds(NamedTuple):
    """An `end_episodes`."""

    spec: Spec
    where: AnyArray  # with an entry for every ring


CheckedWrite = Steps | PriorityUpdate | EpisodeEnds


def is_on_device(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))


def total_bytes(tree: PyTree) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def as_bytes(leaves: Sequence[HostArray], *place: int | np.integer[Any]) -> bytes:
    """The bits of one step, of leaves that have many."""
    return b"".join(leaf[place].tobytes() for leaf in leaves)


def block_rows(row_bytes: int, most_bytes: int, most_rows: float = math.inf) -> int:
    """The rows of a whole block: a power of 4, which needs no padding, and at least 1."""
    most = int(max(min(most_bytes // max(row_bytes, 1), most_rows), 1))
    return 4 ** ((most.bit_length() - 1) // 2)


def cut(tree: PyTree, most_bytes: int, most_rows: float = math.inf) -> Iterator[PyTree]:
    """Leaves `[time, ...]` in blocks. Each is sliced only in its turn, so they may lie on disk."""
    leaves = jax.tree.leaves(tree)
    row_bytes = sum(math.prod(x.shape[1:]) * getattr(x.dtype, "itemsize", 4) for x in leaves)
    rows = block_rows(row_bytes, most_bytes, most_rows)
    for start in range(0, leaves[0].shape[0], rows):
        yield rows_of(tree, slice(start, start + rows))


def note_stored(error: BaseException, rows: int) -> None:
    """Say how far an `extend` got. An outer loop adds its own rows to an inner one's."""
    if rows_before := vars(error).get("rows_stored"):
        error.__notes__.pop()
    if rows := rows + (rows_before or 0):
        vars(error)["rows_stored"] = rows
        error.add_note(
            f"The first {rows:,} rows of this extend were stored, and the rest were not."
        )


def _padded(array: HostArray, rows: int) -> HostArray:
    if len(array) == rows:
        return array
    return np.concatenate([array, np.zeros((rows - len(array), *array.shape[1:]), array.dtype)])
