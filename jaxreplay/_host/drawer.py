"""Draws batches with a key of its own, and knows whether there is anything to draw."""

from typing import Any

import jax
import numpy as np

from jaxreplay._buffer import stats
from jaxreplay._buffer.engine import engine_of
from jaxreplay._host.cycle import Request
from jaxreplay._host.queue import Queue
from jaxreplay._ring.types import Array, Batch


class Drawer:
    """The caller holds the lock and the guard."""

    def __init__(self, queue: Queue, count: int) -> None:
        self.queue = queue
        self.count = count  # sampling hashes its key, so a counter gives fresh bits
        self.forget()

    @property
    def key(self) -> Array:
        return jax.device_put(np.array([self.count & 0xFFFFFFFF, self.count >> 32], np.uint32))

    def advance(self) -> None:
        self.count = (self.count + 1) % 2**64

    def forget(self) -> None:
        """Call this when steps were removed or replaced."""
        parts = engine_of(self.queue.owner.buffer).parts
        drawable = parts.drawable(self.queue.owner.state)
        evicts = drawable.withholds and parts.storage.can_evict
        self.may_run_dry = parts.sampler.may_run_dry or drawable.queue is not None or evicts
        # Asking the device makes the caller wait for it, so the answer is kept once it is final.
        self.is_sure = False

    def can_draw(self) -> bool:
        if self.is_sure:
            return True
        can = bool(self.queue.call(stats.can_sample, 1))
        self.is_sure = can and not self.may_run_dry
        return can

    def draw(self, shape: tuple[int, ...], beta: Any, overrides: dict[str, Any]) -> Batch | None:
        """Returns `None` if nothing can be drawn, and then keeps its key."""
        batch = self.queue.sample(Request.of(self.count, shape, beta, overrides))
        if not self.is_sure:
            if not (batch.mask.any() or self.can_draw()):
                return None
            self.is_sure = not self.may_run_dry
        self.advance()
        return batch
