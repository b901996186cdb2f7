"""Writes that wait on the host, as bytes, to go to the device together.

A call into JAX costs more than a small write, and each of its arguments adds to that. So the small
leaves of all waiting writes travel as one array of words.
"""

import bisect
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxreplay._core.spec import narrow
from jaxreplay._core.types import Array, PyTree
from jaxreplay._ops.dtypes import from_bits

_SMALL = 2**14  # bytes; a larger leaf travels as an array of its own
_GROUPS = 1, 4, 32, 256  # rows are padded to one of these, so that few programs are compiled
_GROUP_BYTES = 2**21
_WORDS = operator.itemgetter(1)


@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """How the arguments of one kind of call lie in a record. Equal forms are one object."""

    method: str
    structure: Any
    leaves: tuple[tuple[tuple[int, ...], Any], ...]  # shapes and dtypes

    @functools.cached_property
    def parts(self) -> tuple[list[int], list[int], list[int]]:
        """The numbers of the leaves that go as words, as bytes after those, and on their own."""
        parts: dict[int, list[int]] = {4: [], 1: [], 0: []}
        for number, (_, dtype) in enumerate(self.leaves):
            fits = dtype.kind in "biuf" and dtype.itemsize in parts
            parts[dtype.itemsize if fits and self.bytes_of(number) <= _SMALL else 0].append(number)
        return parts[4], parts[1], parts[0]

    @functools.cached_property
    def width(self) -> int:
        """Words in a record."""
        return -(-sum(map(self.bytes_of, self.parts[0] + self.parts[1])) // 4)

    @functools.cached_property
    def most(self) -> int:
        """How many records may go as one group."""
        size = sum(map(self.bytes_of, range(len(self.leaves))))
        groups = _GROUPS if self.method == "add" else ()
        return max((rows for rows in groups if rows * size <= _GROUP_BYTES), default=1)

    def unpack(self, words: Array, large: Sequence[Array]) -> PyTree:
        """The arguments with leaves `[rows, ...]`, from `words` `[rows, width]`."""
        wide, narrow, alone = self.parts
        leaves = dict(zip(alone, large, strict=True))
        for numbers in wide, narrow:
            if numbers is narrow:
                words = lax.bitcast_convert_type(words, np.uint8).reshape(len(words), -1)
            for number in numbers:
                shape, dtype = self.leaves[number]
                mine, words = words[:, : math.prod(shape)], words[:, math.prod(shape) :]
                leaves[number] = from_bits(mine, dtype).reshape(len(mine), *shape)
        return self.structure.unflatten(leaves[number] for number in range(len(leaves)))

    def bytes_of(self, number: int) -> int:
        shape, dtype = self.leaves[number]
        return math.prod(shape) * dtype.itemsize


form_of = functools.cache(Form)


Record = tuple[Form, bytes, Sequence[Any]]  # the words and the large leaves; plain, for speed


def recorder(
    form: Form, names: Sequence[str], given: Sequence[Any], filler: Any = None
) -> Callable[[list[Any]], Record]:
    """Returns a function that copies arrays like `given` into a record. `filler` follows them."""
    given = [*given] if filler is None else [*given, filler]
    wide, narrow_ones, alone = form.parts
    small = wide + narrow_ones
    casts = [
        (number, names[number], dtype)
        for number, (array, (_, dtype)) in enumerate(zip(given, form.leaves, strict=True))
        if array.dtype != dtype
    ]

    pick, padding = _picker([*small, -1]), bytes(-sum(map(form.bytes_of, small)) % 4)

    def record(arrays: list[Any]) -> Record:
        arrays += filler, padding
        for number, name, dtype in casts:
            arrays[number] = narrow(name, arrays[number], dtype)
        try:
            words = b"".join(pick(arrays))
        except TypeError:  # an array with strides
            words = b"".join(x.tobytes() for x in pick(arrays)[:-1]) + padding
        return form, words, [_aligned(arrays[number]) for number in alone] if alone else ()

    return record


def _picker(numbers: list[int]) -> Callable[[list[Any]], Any]:
    return operator.itemgetter(*numbers) if len(numbers) > 1 else lambda x: [x[n] for n in numbers]


def _aligned(array: Any) -> Any:
    """A copy `[1, ...]` at a multiple of 64 bytes, which JAX on CPU reads without another."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    copy = (
        memory[-memory.ctypes.data % 64 :][: array.nbytes]
        .view(array.dtype)
        .reshape(1, *array.shape)
    )
    copy[0] = array
    return copy


Group = tuple[Form, int]  # records of one form, and their number after padding


def joined(records: list[Record], tail: bytes) -> tuple[tuple[Group, ...], Any, list[Any]]:
    """The groups, their words with `tail` after them, and the large leaves of each.

    Only the first record may differ in form from the rest.
    """
    if not records:
        return (), np.frombuffer(tail, np.uint32), []
    groups, padding = _groups(records[0][0], records[-1][0], len(records))
    first, last = records[0][2], records[-1][2]
    if last:
        leaves = zip(*(record[2] for record in records[len(groups) - 1 :]), strict=True)
        last = [_stacked(leaf, groups[-1][1]) for leaf in leaves]
    large = [first, last][-len(groups) :]
    return groups, np.frombuffer(b"".join((*map(_WORDS, records), padding, tail)), np.uint32), large


@functools.lru_cache(16)
def _groups(first: Form, last: Form, records: int) -> tuple[tuple[Group, ...], bytes]:
    lead = () if first is last else ((first, 1),)
    records -= len(lead)
    rows = _GROUPS[bisect.bisect_left(_GROUPS, records)]
    return (*lead, (last, rows)), bytes(4 * last.width * (rows - records))


def _stacked(arrays: Sequence[Any], rows: int) -> Any:
    return arrays[0] if rows == 1 else padded(np.concatenate(arrays), rows)


def padded(array: Any, rows: int) -> Any:
    if len(array) == rows:
        return array
    return np.concatenate([array, np.zeros((rows - len(array), *array.shape[1:]), array.dtype)])


def chunks(arguments: PyTree) -> list[PyTree]:
    """Cut NumPy leaves `[time, ...]` into pieces of few lengths. The last is padded with zeros."""
    leaves = jax.tree.leaves(arguments)
    time, pieces = len(leaves[0]), []
    row_bytes = sum(leaf.nbytes for leaf in leaves) / max(time, 1)
    most = 4 ** int(math.log(max(4 * _GROUP_BYTES / max(row_bytes, 1), 1), 4))
    for start in range(0, time, most):
        rows = 4 ** (((min(time - start, most) - 1).bit_length() + 1) // 2)
        pieces.append(jax.tree.map(lambda x, a=start, n=rows: padded(x[a : a + n], n), arguments))
    return pieces
