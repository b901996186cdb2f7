"""Brings batches to where they are used, some of them ahead of time."""

import collections
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from jaxreplay._core.types import Batch, PyTree


class Delivery:
    """The caller keeps other threads out."""

    def __init__(self, output: Any, prefetch: int) -> None:
        self.output, self.prefetch = output, prefetch
        self.kind: Any = None
        self.ahead: collections.deque[Future[Batch] | Batch] = collections.deque()
        # A transfer between platforms waits for its data, so it gets a thread. That starts on use.
        self.mover = ThreadPoolExecutor(1, "jaxreplay")

    def now(self, tree: PyTree) -> Any:
        return tree if self.output is None else jax.device_put(tree, self.output)

    def next(self, kind: Any, draw: Callable[[], Batch]) -> Future[Batch] | Batch:
        """The oldest batch drawn ahead, if those are of this `kind`. Pass it to `arrived`."""
        if kind != self.kind:
            self.ahead.clear()
            self.kind = kind
        while len(self.ahead) <= self.prefetch:
            batch = draw()
            self.ahead.append(batch if self.output is None else self.mover.submit(self.now, batch))
        return self.ahead.popleft()

    def close(self) -> None:
        self.mover.shutdown()


def arrived(batch: Future[Batch] | Batch) -> Batch:
    return batch.result() if isinstance(batch, Future) else batch
