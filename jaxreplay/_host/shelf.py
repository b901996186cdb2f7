"""Keeps frames by their numbers, as `_checkpoint/runs.py` defines them. It knows nothing of JAX."""

import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxreplay._checkpoint import runs
from jaxreplay._checkpoint.runs import LANE_BITS, Frame
from jaxreplay._host.stores import Disk, Memory
from jaxreplay._ops.extras import require


@dataclasses.dataclass(slots=True)
class Lane:
    """The frames of one leaf in one ring, in the order in which they came."""

    frame: Frame
    size: int  # of a frame, in bytes
    first: int  # the key of the oldest run that is kept
    key: int  # the key of the run that is still filling
    filling: list[bytes]  # its frames, which are not yet compressed
    stack: bytes  # the newest stack
    numbers: list[int]  # and its frames' numbers


class Shelf:
    """Its lock lets a save or the prefetching thread read while frames are added."""

    def __init__(
        self, leaves: list[tuple[Frame, int]], envs: int, folder: str | os.PathLike[str] | None
    ) -> None:
        """`leaves` has each leaf's kind of frame, and how many of them make a stack."""
        if len(leaves) * envs >= 2 ** (63 - LANE_BITS):
            raise ValueError(f"Offload cannot number {len(leaves)} leaves of {envs} rings each.")
        zstd = require("zstandard", "offload")
        self.codec = zstd.ZstdCompressor(1, write_checksum=folder is not None)
        self.store = Memory() if folder is None else Disk(folder)
        self.lock, self.envs, self.lanes = threading.RLock(), envs, list[Lane]()
        for frame, stack in leaves:
            zeros = bytes(frame.bytes * stack)
            for _ in range(envs):
                key = (len(self.lanes) + 1) << LANE_BITS
                self.lanes.append(Lane(frame, frame.bytes, key, key, [], zeros, [0] * stack))

    def lane(self, leaf: int, env: int) -> Lane:
        return self.lanes[leaf * self.envs + env]

    def put(self, lane: Lane, stacks: list[bytes]) -> list[list[int]]:
        """Keep a step's one or two stacks, and return their frames' numbers.

        It shares frames by the rule of `Frames._costs`. So `Compact` finds equal numbers exactly
        where it would have found equal frames, and evicts the same steps.
        """
        *first, last = stacks
        if first and first[0] != lane.stack:
            lane.stack, lane.numbers = first[0], self.append(lane, first[0])
        before = lane.numbers
        if lane.stack.endswith(memoryview(last)[: -lane.size]):
            lane.numbers = before[1:] + self.append(lane, last[-lane.size :])
        else:
            lane.numbers = self.append(lane, last)
        lane.stack = last
        return [before, lane.numbers] if first else [lane.numbers]

    def append(self, lane: Lane, frames: bytes) -> list[int]:
        with self.lock:
            start = lane.key + len(lane.filling)
            for at in range(0, len(frames), lane.size):
                lane.filling.append(frames[at : at + lane.size])
                if len(lane.filling) == lane.frame.run:
                    self.store.blobs[lane.key] = self._compressed(lane.filling)
                    lane.key, lane.filling = lane.key + lane.frame.run, []
        return list(range(start, start + len(frames) // lane.size))

    def frames(self, frame: Frame, numbers: Any) -> Any:
        return runs.frames(frame, numbers, functools.partial(self._run, runs.decompressor()))

    def settle(self) -> None:
        with self.lock:
            self.store.settle()

    def free(self, oldest: Any) -> None:
        """Let go of the runs before each lane's `oldest` number, which is 0 for an empty ring."""
        gone, firsts = list[int](), []
        for lane, number in zip(self.lanes, oldest.tolist(), strict=True):
            number = number or min(filter(None, lane.numbers), default=lane.key)
            firsts.append(first := number - number % lane.frame.run)
            gone += range(lane.first, first, lane.frame.run)
        with self.lock:
            if gone:
                self.store.remove(gone)
            for lane, first in zip(self.lanes, firsts, strict=True):
                lane.first = first

    def snapshot(self) -> tuple[Any, Callable[[int], bytes]]:
        """The sorted keys of all runs, and a function that gives each as it is now, compressed.

        Frames may be added while it is in use, but none may be freed.
        """
        with self.lock:
            filling = {x.key: self._compressed(x.filling) for x in self.lanes if x.filling}
            keys = [np.arange(x.first, x.key + bool(x.filling), x.frame.run) for x in self.lanes]

        def blob_of(key: int) -> Any:
            with self.lock:
                return filling.get(key) or self.store.get(key)

        return np.concatenate([np.zeros(0, np.int64), *keys]), blob_of

    def adopt(self, batches: Iterable[dict[int, bytes]]) -> None:
        """Fill a new shelf with the runs of a snapshot."""
        spans: dict[int, tuple[int, int]] = {}
        for blobs in batches:
            for key in blobs:
                low, high = spans.get(number := (key >> LANE_BITS) - 1, (key, key))
                spans[number] = min(low, key), max(high, key)
            self.store.blobs.update(blobs)
            self.store.settle()
        for number, (first, last) in spans.items():
            lane, newest = self.lanes[number], runs.decompressor()(self.store.get(last))
            self.store.remove([last])  # it may not be full, so it is filled again
            lane.first, lane.key = first, last
            self.append(lane, newest)

    def _run(self, decompress: Callable[[bytes], bytes], key: int) -> bytes:
        lane = self.lanes[(key >> LANE_BITS) - 1]
        with self.lock:
            if key == lane.key:
                return b"".join(lane.filling)
            blob = self.store.get(key)
        return decompress(blob) if blob else b""

    def _compressed(self, frames: list[bytes]) -> bytes:
        # The codec's result keeps all the memory that the worst case would need, so it is copied.
        return bytes(memoryview(self.codec.compress(b"".join(frames))))
