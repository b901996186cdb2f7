"""Work between threads: how long to wait, what to put off, and what to share out."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")
Result = TypeVar("Result", covariant=True)

_MOST_THREADS = 8


class MustWait(Exception):
    """A call cannot be made yet, and has changed nothing. The message says what it waits for."""

    def __init__(self, awaited: str, subject: str = "This call") -> None:
        super().__init__(awaited)
        self.subject = subject


def deadline_after(timeout: float | None) -> float:
    """A moment by `time.monotonic`. With `None`, it never comes."""
    if timeout is None:
        return math.inf
    if isinstance(timeout, str) or not hasattr(timeout, "__float__"):
        raise TypeError(f"timeout must be a number of seconds or None, got {timeout!r}.")
    if not timeout >= 0:
        raise ValueError(f"timeout must be at least 0, got {timeout}.")
    return time.monotonic() + float(timeout)


def let_others_in(changed: threading.Condition) -> None:
    """For a call that waits for another thread, and may come from a signal's handler.

    The call that the handler interrupted may hold this lock, which that thread needs.
    """
    with contextlib.suppress(RuntimeError):  # this thread does not hold it, as is usual
        changed.wait(0.01)


class Deferred(Generic[Result]):
    """Work that is put off, so that it can be done without a lock, or in another thread.

    The first thread that asks for the result computes it. Any other waits for that one.
    """

    def __init__(self, compute: Callable[[], Result]) -> None:
        self.compute: Callable[[], Result] | None = compute
        self.error: Exception | None = None
        self.lock = threading.Lock()

    def result(self) -> Result:
        with self.lock:
            if self.compute:
                try:
                    self.value = self.compute()
                except Exception as error:
                    self.error = error
                self.compute = None
        if self.error:
            raise self.error
        return self.value

    def finish(self) -> None:
        """Do the work now. An error is kept for whoever asks for the result."""
        with contextlib.suppress(Exception):
            self.result()


def resolved(value: T | Deferred[T]) -> T:
    return value.result() if isinstance(value, Deferred) else value


def then(value: T | Deferred[T], function: Callable[[T], U]) -> U | Deferred[U]:
    """`function(value)`, which is put off if the value is."""
    if isinstance(value, Deferred):
        return Deferred(lambda: function(value.result()))
    return function(value)


def in_threads(work: Callable[[], None], count: int) -> None:
    """Call `work` in up to `count` threads, this one included. They must share out the work."""
    if (others := min(count, os.cpu_count() or 1, _MOST_THREADS) - 1) < 1:
        return work()
    with ThreadPoolExecutor(others, "jaxreplay") as pool:
        jobs: list[Future[None]] = []
        # Once the main thread has ended, Python's pools take no more work.
        with contextlib.suppress(RuntimeError):
            jobs += (pool.submit(work) for _ in range(others))
        work()
    for job in jobs:
        job.result()
