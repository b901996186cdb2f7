"""Holds the random key, and the batches that were drawn ahead."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias, TypeVar

import jax
import numpy as np

from jaxreplay._ops.context import JaxContext
from jaxreplay._ring.types import Array, Batch
from jaxreplay._util.waiting import Deferred, resolved

Coming: TypeAlias = Batch | Deferred[Batch]
T = TypeVar("T", bound=Coming | None)


class Prefetcher:
    """It keeps `count` batches drawn. Its methods take a function from a key to a batch.

    That may give `None`, if nothing can be drawn. Its key is then kept for the next try.
    """

    def __init__(
        self, count: int, context: JaxContext, keys: Sequence[int], ahead: Sequence[Batch]
    ) -> None:
        self.count, self.context = count, context
        # The keys of the coming batches, as 64-bit numbers: first those of `ahead`, and last one
        # that is still unused. Sampling hashes its key, so counting up gives fresh bits.
        self.keys = list(keys)
        self.ahead: list[Coming] = list(ahead)
        self.shape = ahead[0].weight.shape if ahead else None  # of the batches that are ahead
        self.thread = ThreadPoolExecutor(1, "jaxreplay")  # it starts on first use

    def restart(self, key: int) -> None:
        self.keys, self.ahead = [key], []

    def next(self, shape: tuple[int, ...], draw: Callable[[int], Coming | None]) -> Coming | None:
        if self.ahead and (shape != self.shape or any(map(_has_failed, self.ahead))):
            self.drop_batches()
        self.shape = shape
        while len(self.ahead) <= self.count:
            if (batch := draw(key := self.keys[len(self.ahead)])) is None:
                return None
            self.ahead.append(batch)
            if len(self.keys) == len(self.ahead):
                self.keys.append(_after(key))
            self.work_on(batch)
        del self.keys[0]
        return self.ahead.pop(0)

    def draw_now(self, draw: Callable[[int], T]) -> T:
        """For a call with settings of its own. It leaves the batches that are ahead."""
        if (batch := draw(self.keys[-1])) is not None:
            self.keys[-1] = _after(self.keys[-1])
        return batch

    def work_on(self, batch: Coming) -> None:
        """Decode and deliver it in the thread."""
        if self.count and isinstance(batch, Deferred):
            # Once the main thread has ended, Python's pools take no more work.
            with contextlib.suppress(RuntimeError):
                self.thread.submit(_finish, self.context, batch)

    def drop_batches(self) -> None:
        """Their keys stay, so the same batches are drawn again."""
        self.ahead.clear()

    def snapshot(self) -> tuple[list[int], list[Batch]]:
        try:
            return list(self.keys), jax.block_until_ready(list(map(resolved, self.ahead)))
        except Exception:  # as from a lack of memory
            self.drop_batches()
            return list(self.keys), []

    def close(self) -> None:
        self.thread.shutdown()


def as_words(key: int) -> Array:
    return jax.device_put(np.array([key & 0xFFFFFFFF, key >> 32], np.uint32))


def _after(key: int) -> int:
    return (key + 1) % 2**64


def _has_failed(batch: Coming) -> bool:
    return isinstance(batch, Deferred) and batch.error is not None


def _finish(context: JaxContext, batch: Deferred[Batch]) -> None:
    with context():
        batch.finish()
