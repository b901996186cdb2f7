"""Keeps frames by their numbers, as `runs.py` defines them. It knows nothing of JAX."""

import collections
import contextlib
import dataclasses
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from jaxreplay._offload import runs
from jaxreplay._offload.backends import Disk, Memory, damaged
from jaxreplay._offload.runs import STREAM_BITS, Frame
from jaxreplay._ops.arrays import aligned_bytes
from jaxreplay._ops.dtypes import HostArray
from jaxreplay._util.messages import require


@dataclasses.dataclass(slots=True)
class Stream:
    """The frames of one leaf in one ring, in the order in which they came."""

    frame: Frame
    size: int  # of a frame, in bytes
    first: int  # the key of the oldest run that is kept
    key: int  # the key of the run that is still filling
    filling: list[bytes]  # its frames, which are not yet compressed
    stack: bytes  # the newest stack
    numbers: list[int]  # and its frames' numbers


class FrameStore:
    """Its lock lets a save or the prefetching thread read while frames are added."""

    def __init__(
        self, leaves: list[tuple[Frame, int]], envs: int, folder: str | os.PathLike[str] | None
    ) -> None:
        """`leaves` has each leaf's kind of frame, and how many of them make a stack."""
        if len(leaves) * envs >= 2 ** (63 - STREAM_BITS):
            raise ValueError(f"Offload cannot number {len(leaves)} leaves of {envs} rings each.")
        self.zstd = require("zstandard", "offload")
        self.is_on_disk = folder is not None  # where a run can be damaged, so it gets a checksum
        self.codec = self.zstd.ZstdCompressor(1, write_checksum=self.is_on_disk)
        self.backend = Memory() if folder is None else Disk(folder)
        self.recycler = Recycler()
        self.lock, self.envs, self.streams = threading.RLock(), envs, list[Stream]()
        for frame, stack in leaves:
            zeros = bytes(frame.bytes * stack)
            for _ in range(envs):
                key = (len(self.streams) + 1) << STREAM_BITS
                self.streams.append(Stream(frame, frame.bytes, key, key, [], zeros, [0] * stack))

    def stream(self, leaf: int, env: int) -> Stream:
        return self.streams[leaf * self.envs + env]

    def put(self, stream: Stream, stacks: list[bytes]) -> list[list[int]]:
        """Keep a step's one or two stacks, and return their frames' numbers.

        It shares frames by the rule of `Frames._costs`. So `Compact` finds equal numbers exactly
        where it would have found equal frames, and evicts the same steps.
        """
        *first, last = stacks
        if first and first[0] != stream.stack:
            stream.stack, stream.numbers = first[0], self.append(stream, first[0])
        before = stream.numbers
        if stream.stack.endswith(memoryview(last)[: -stream.size]):
            stream.numbers = before[1:] + self.append(stream, last[-stream.size :])
        else:
            stream.numbers = self.append(stream, last)
        stream.stack = last
        return [before, stream.numbers] if first else [stream.numbers]

    def append(self, stream: Stream, frames: bytes) -> list[int]:
        with self.lock:
            start = stream.key + len(stream.filling)
            for at in range(0, len(frames), stream.size):
                stream.filling.append(frames[at : at + stream.size])
                if len(stream.filling) == stream.frame.run:
                    self.backend.blobs[stream.key] = self._compressed(stream.filling)
                    stream.key, stream.filling = stream.key + stream.frame.run, []
        return list(range(start, start + len(frames) // stream.size))

    def read(self, frame: Frame, numbers: list[HostArray]) -> list[HostArray]:
        with self._as_damage():
            return runs.frames(frame, numbers, self._run, self.recycler.bytes)

    def flush(self) -> None:
        with self.lock:
            self.backend.flush()

    def free(self, oldest: HostArray) -> None:
        """Let go of the runs before each stream's `oldest` number, which is 0 for an empty ring."""
        gone, firsts = list[int](), []
        for stream, number in zip(self.streams, oldest.tolist(), strict=True):
            number = number or min(filter(None, stream.numbers), default=stream.key)
            firsts.append(first := number - number % stream.frame.run)
            gone += range(stream.first, first, stream.frame.run)
        with self.lock:
            for stream, first in zip(self.streams, firsts, strict=True):
                stream.first = first
            self.backend.remove(gone)

    def snapshot(self) -> tuple[HostArray, Callable[[int], bytes]]:
        """The sorted keys of all runs, and a function that gives each as it is now, compressed.

        Frames may be added while it is in use, but none may be freed.
        """
        with self.lock:
            filling = {x.key: self._compressed(x.filling) for x in self.streams if x.filling}
            keys = [np.arange(x.first, x.key + bool(x.filling), x.frame.run) for x in self.streams]

        decompress = self.zstd.ZstdDecompressor().decompress

        def blob_of(key: int) -> bytes:
            with self.lock:
                blob = filling.get(key) or self.backend.get(key)
            if self.is_on_disk:  # a damaged run must not replace a sound checkpoint
                with self._as_damage():
                    decompress(blob)
            return blob

        return np.concatenate([np.zeros(0, np.int64), *keys]), blob_of

    def adopt(self, batches: Iterable[dict[int, bytes]]) -> None:
        """Fill an empty store with the runs of a snapshot."""
        spans: dict[int, tuple[int, int]] = {}
        for blobs in batches:
            for key in blobs:
                low, high = spans.get(number := (key >> STREAM_BITS) - 1, (key, key))
                spans[number] = min(low, key), max(high, key)
            self.backend.blobs.update((key, self._with_checksum(x)) for key, x in blobs.items())
            self.backend.flush()
        for number, (first, last) in spans.items():
            stream, newest = self.streams[number], self.zstd.decompress(self.backend.get(last))
            self.backend.remove([last])  # it may not be full, so it is filled again
            stream.first, stream.key = first, last
            self.append(stream, newest)

    def _run(self, key: int) -> runs.Run:
        stream = self.streams[(key >> STREAM_BITS) - 1]
        with self.lock:
            if key == stream.key:
                return b"".join(stream.filling)
            return b"" if key < stream.first else runs.Compressed(self.backend.get(key))

    @contextlib.contextmanager
    def _as_damage(self) -> Iterator[None]:
        try:
            yield
        except self.zstd.ZstdError as error:
            raise damaged(str(error)) from error

    def _with_checksum(self, blob: bytes) -> bytes:
        """A run that was kept in memory has none."""
        if not self.is_on_disk or self.zstd.get_frame_parameters(blob).has_checksum:
            return blob
        return self._compressed([self.zstd.decompress(blob)])

    def _compressed(self, frames: list[bytes]) -> bytes:
        # The codec's result keeps all the memory that the worst case would need, so it is copied.
        return bytes(memoryview(self.codec.compress(b"".join(frames))))


_LEAST, _MOST = 2**20, 2**25  # bytes of an array that is worth keeping, and that may be kept
_KEPT = 8  # arrays


class Recycler:
    """Reuses the memory of batches that nobody holds any more. Any thread may use it.

    The system clears fresh memory page by page, which takes a third as long as decoding into it.
    """

    def __init__(self) -> None:
        self.unused: collections.deque[HostArray] = collections.deque(maxlen=_KEPT)

    def bytes(self, size: int) -> HostArray:
        """As `aligned_bytes`."""
        if not _LEAST <= size <= _MOST:
            return aligned_bytes(size)
        memory = self._take(size)
        # NumPy's views of this array, and so JAX's, refer to it and not to `memory` behind it.
        array = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(array, self.unused.append, memory).atexit = False
        return array

    def _take(self, size: int) -> HostArray:
        for _ in range(len(self.unused)):
            try:
                memory = self.unused.popleft()
            except IndexError:  # another thread has taken the last one
                break
            if len(memory) == size:
                return memory
            self.unused.append(memory)
        return aligned_bytes(size)
