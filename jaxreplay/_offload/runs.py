"""Frames outside a state. Each has a number, and a run of them is compressed together.

A number has 64 bits, and a state holds it as two uint32. The bits above `STREAM_BITS` name its
stream, which is one leaf of one ring, and the rest count that stream's frames. 0 is a frame of
zeros. A run's key is the number of its first frame, which is a multiple of the run's length.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxreplay._ops.arrays import aligned_bytes
from jaxreplay._ops.dtypes import DType, HostArray
from jaxreplay._util.messages import require
from jaxreplay._util.waiting import in_threads

STREAM_BITS = 40
_RUN_BYTES = 2**16  # frames compress better together, but a draw must decode a whole run
_AT_A_TIME = 16  # runs that a thread fetches in a row, so that threads seldom meet at the lock
_BYTES_A_THREAD = 2**20  # of frames; for fewer, starting a thread costs more than it saves


class Frame(NamedTuple):
    """What the frames of a leaf look like."""

    dtype: str
    shape: tuple[int, ...]
    run: int  # how many are compressed together; a power of two

    @classmethod
    def of(cls, dtype: DType | str, shape: tuple[int, ...]) -> "Frame":
        fit = _RUN_BYTES // cls(str(dtype), shape, 1).bytes
        return cls(str(dtype), shape, 2 ** min(max(fit, 1).bit_length() - 1, 4))

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Compressed(NamedTuple):
    blob: bytes


Run = Compressed | bytes | memoryview  # one that has left is empty


def as_numbers(words: HostArray) -> HostArray:
    return np.ascontiguousarray(words, "<u4").view("<i8")[..., 0]


def as_words(numbers: HostArray) -> HostArray:
    return np.array(numbers, "<i8", order="C")[..., None].view("<u4")


def frames(
    frame: Frame,
    numbers: Sequence[HostArray],
    run_of: Callable[[int], Run],
    allocate: Callable[[int], HostArray] = aligned_bytes,
) -> list[HostArray]:
    """For each array of numbers, its frames. Each run is decoded once, on all cores if that pays.

    Only masked rows can ask for a frame that has left, and they get zeros.
    """
    outputs, run_bytes = [allocate(x.size * frame.bytes) for x in numbers], frame.run * frame.bytes
    views = [output.data for output in outputs]
    spans = np.concatenate([_spans(frame, x.ravel(), which) for which, x in enumerate(numbers)])
    spans = spans[np.argsort(spans[:, 0])]
    firsts = np.flatnonzero(np.diff(spans[:, 0], prepend=-1))  # of each run's spans
    cuts = [*firsts[::_AT_A_TIME].tolist(), len(spans)]
    work = iter([spans[start:end] for start, end in itertools.pairwise(cuts)])

    def decode() -> None:
        codec = require("zstandard", "offload").ZstdDecompressor()
        for chunk in work:
            some = chunk.tolist()
            fetched = {key: run_of(key) if key else b"" for key in {span[0] for span in some}}
            for key, which, start, to, length in some:
                place = views[which][to : to + length]
                if key in fetched:  # the spans of one run follow each other
                    run = fetched.pop(key)
                if isinstance(run, Compressed):
                    # Given room for a whole run, Zstandard decodes it straight into the batch.
                    if (
                        length == run_bytes
                        and codec.stream_reader(run.blob).readinto(place) == length
                    ):
                        run = place
                        continue
                    run = memoryview(codec.decompress(run.blob))
                part = run[start : start + length]
                place[:] = part if len(part) == length else bytes(length)

    # Small frames are mostly copied, which holds Python's lock, so more threads would gain nothing.
    in_threads(decode, len(firsts) * run_bytes // _BYTES_A_THREAD if frame.run == 1 else 1)
    shapes = (x.shape + frame.shape for x in numbers)
    return [x.view(frame.dtype).reshape(shape) for x, shape in zip(outputs, shapes, strict=True)]


def _spans(frame: Frame, numbers: HostArray, which: int) -> HostArray:
    """A stack's frames mostly follow each other in one run, and are then copied together.

    A row for each such span: its run's key, `which`, and in bytes its start in the run, its start
    in the result, and its length.
    """
    within = numbers % frame.run
    rows = np.flatnonzero((np.diff(numbers, prepend=numbers[:1]) != 1) | (within == 0))
    in_bytes = np.stack([within[rows], rows, np.diff(rows, append=len(numbers))], 1) * frame.bytes
    return np.column_stack([numbers[rows] - within[rows], np.full(len(rows), which), in_bytes])
