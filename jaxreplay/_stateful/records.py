"""Small writes that wait on the host, as bytes, to go to the device together.

A call into JAX costs more than a small write, and each of its arguments adds to that. So the small
arrays of all waiting writes travel as one array of words.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxreplay._buffer.checked import PriorityUpdate, Steps
from jaxreplay._ops.arrays import NOWHERE, aligned_bytes
from jaxreplay._ops.dtypes import DType, HostArray, from_bits
from jaxreplay._ring.types import Array

_SMALL = 2**14  # bytes; a larger array travels as an argument of its own
GROUPS = 1, 4, 32, 256  # rows are padded to one of these, so that few programs are compiled
MOST_RECORDS = 1 + GROUPS[-1]  # that one program takes: an update, and then a group of adds
_GROUP_BYTES = 2**21
_WORDS = operator.itemgetter(1)


class Record(NamedTuple):
    """The arguments of one `add` or `update_priorities`, copied."""

    layout: "RecordLayout"
    words: bytes  # the small arrays, end to end
    large: Sequence[HostArray]  # the other arrays, each `[1, ...]`


@dataclasses.dataclass(frozen=True, eq=False)
class RecordLayout:
    """How the arguments of one kind of write lie in a record. Equal layouts are one object."""

    is_add: bool  # or else it is an update of priorities
    arrays: tuple[jax.ShapeDtypeStruct | None, ...]  # `None` for an argument that was left out

    @functools.cached_property
    def positions(self) -> tuple[list[int], list[int], list[int]]:
        """Of the arrays that are small with items of 4 bytes, small with 1 byte, and large."""
        by_size: dict[int, list[int]] = {4: [], 1: [], 0: []}
        for position, array in enumerate(self.arrays):
            if array is not None:
                fits = array.dtype.kind in "biuf" and array.dtype.itemsize in by_size
                is_small = fits and self._bytes([position]) <= _SMALL
                by_size[array.dtype.itemsize if is_small else 0].append(position)
        return by_size[4], by_size[1], by_size[0]

    @functools.cached_property
    def width(self) -> int:
        """Words in a record."""
        return -(-self._bytes(self.positions[0] + self.positions[1]) // 4)

    @functools.cached_property
    def most(self) -> int:
        """How many records may go as one group."""
        size, groups = 4 * self.width + self._bytes(self.positions[2]), GROUPS * self.is_add
        return max((rows for rows in groups if rows * size <= _GROUP_BYTES), default=1)

    @functools.cached_property
    def pack(self) -> Callable[[list[Any]], Record]:
        """A function that copies arrays into a record. It is made once, as each `add` calls it."""
        wide, narrow, alone = self.positions
        small, padding = wide + narrow, bytes(-self._bytes(wide + narrow) % 4)
        pick = operator.itemgetter(*small) if len(small) > 1 else lambda x: [x[n] for n in small]

        def pack(arrays: list[Any]) -> Record:
            try:
                words = b"".join(pick(arrays)) + padding
            except TypeError:  # an array that is not contiguous in memory
                words = b"".join(array.tobytes() for array in pick(arrays)) + padding
            large = [_aligned(arrays[position]) for position in alone] if alone else ()
            return tuple.__new__(Record, (self, words, large))  # twice as quick as `Record(...)`

        return pack

    @functools.cached_property
    def blank(self) -> Record:
        """A record that changes nothing: an add that `where` skips, or an update of no step."""
        arrays: list[Any] = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), [*self.arrays])
        if not self.is_add:
            arrays[0].fill(NOWHERE)
        return self.pack(arrays)

    def unpack(self, words: Array, large: Sequence[Array]) -> list[Any]:
        """The arrays, each `[rows, ...]`, from `words` `[rows, width]`."""
        wide, narrow, alone = self.positions
        found = dict(zip(alone, large, strict=True))
        for positions in wide, narrow:
            if positions is narrow:
                words = lax.bitcast_convert_type(words, np.uint8).reshape(len(words), -1)
            for position in positions:
                like: Any = self.arrays[position]
                mine, words = words[:, : like.size], words[:, like.size :]
                found[position] = from_bits(mine, like.dtype).reshape(len(mine), *like.shape)
        return [found.get(position) for position in range(len(self.arrays))]

    def _bytes(self, positions: list[int]) -> int:
        arrays: list[Any] = [self.arrays[position] for position in positions]
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


_interned = functools.cache(RecordLayout)


def layout_of(write: Steps | PriorityUpdate) -> RecordLayout:
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), write.arrays)
    return _interned(isinstance(write, Steps), tuple(shapes))


def update_layout(shape: tuple[int, ...], has_goal: bool, priority: DType) -> RecordLayout:
    """Of `update_priorities` for a whole batch, without `where`. `priority` is a dtype."""
    dtypes = np.int32, np.uint32, np.int32 if has_goal else None, priority, None
    return _interned(False, jax.tree.map(lambda x: jax.ShapeDtypeStruct(shape, x), dtypes))


def joined(
    update: RecordLayout | None,
    add: RecordLayout | None,
    rows: int,
    records: list[Record],
    tail: bytes,
) -> tuple[HostArray, list[HostArray]]:
    """Records as a cycle takes them, with blank ones for what is missing of an update and `rows`.

    Returns the small arrays of all records and then the `tail`, as uint32, and the large arrays.
    """
    if update and not (records and records[0].layout is update):
        records = [update.blank, *records]
    large = [*records[0].large] if update else []
    if add:
        records = records + [add.blank] * (rows + bool(update) - len(records))
        if records[-1].large:
            columns = zip(*(record.large for record in records[-rows:]), strict=True)
            large += (column[0] if rows == 1 else np.concatenate(column) for column in columns)
    return np.frombuffer(b"".join((*map(_WORDS, records), tail)), np.uint32), large


def _aligned(array: HostArray) -> HostArray:
    """A copy `[1, ...]`."""
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(1, *array.shape)
    copy[0] = array
    return copy
