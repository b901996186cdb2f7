"""How a call reaches the coordinator: the lock, signals, waiting, and the rule for other processes.

The coordinator never waits for another call. It raises `MustWait`, and is tried again as it is at
that later moment. So no thread is ever left holding one that a `load` has replaced.
"""

import contextlib
import os
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Generic, NoReturn, TypeVar

import jax

from jaxreplay._ops.compat import current_trace
from jaxreplay._ops.context import JaxContext
from jaxreplay._ring.checks import NOT_IN_JIT
from jaxreplay._util.signals import SignalsHeld
from jaxreplay._util.waiting import Deferred, MustWait, deadline_after

C = TypeVar("C")
T = TypeVar("T")

IN_A_CHILD = (
    "This Stateful belongs to the process that made it, and this is another. What a child added "
    "would never reach its parent. Give the child replay.writer(env) instead or, for a copy of its "
    "own, pickle.dumps(replay)."
)
_POLL = 0.5  # seconds; a waiter looks again this often, in case an interrupt kept it from waking
_GATEWAYS: "weakref.WeakSet[Gateway[Any]]" = weakref.WeakSet()


class Gateway(Generic[C]):
    """It holds one `coordinator`, which `build` makes from a function that wakes other calls."""

    def __init__(self, context: JaxContext, build: Callable[[Callable[[], None]], C]) -> None:
        self.context, self.trace = context, current_trace()
        # The lock is re-entrant, so that a signal's handler can call. Each `with` takes it
        # directly, because an interrupt could cut short a context manager written in Python.
        self.lock: AbstractContextManager[object] = (lock := threading.RLock())
        self.changed = threading.Condition(lock)
        with self.handlers_waiting(allow_ctrl_c=True), context():
            self.coordinator = build(self.changed.notify_all)
        _GATEWAYS.add(self)

    def run(
        self,
        action: Callable[[C], T | Deferred[T]],
        timeout: float | None = None,
        allow_ctrl_c: bool = False,
    ) -> T:
        """An ordinary call. Returns `action(coordinator)`, once that no longer has to wait."""
        deadline = deadline_after(timeout)
        with self.lock:
            while True:
                try:
                    with self.handlers_waiting(allow_ctrl_c), self.context():
                        result = action(self.coordinator)
                    break
                except MustWait as reason:
                    if (left := deadline - time.monotonic()) <= 0:
                        message = f"{reason.subject} waited {timeout} s for {reason}"
                        raise TimeoutError(message) from None
                self.changed.wait(min(left, _POLL))
        return self.unlocked(result.result) if isinstance(result, Deferred) else result

    def run_small(
        self,
        attempt: Callable[[C, T], bool],
        action: Callable[[C, T], None],
        write: T,
        timeout: float | None = None,
    ) -> None:
        """A small write, for which making signal handlers wait would cost more than the write.

        So they may interrupt the `attempt`, and even swap its coordinator. If that returns false,
        or the caller is inside `jit`, the `action` runs as an ordinary call.
        """
        with self.lock:
            if not (current_trace() == self.trace and attempt(self.coordinator, write)):
                self.run(lambda coordinator: action(coordinator, write), timeout)

    def run_long(self, begin: Callable[[C, threading.Lock], Callable[[], None]]) -> None:
        """A save. `begin` is an ordinary call, and returns work that is then done without the lock.

        It is given another lock, which is held until that work has ended.
        """
        # A `with` lets go of a plain lock whatever interrupts it, so no call can be left waiting.
        with self.handlers_waiting(allow_ctrl_c=True), self.context():
            with (working := threading.Lock()):
                self.run(lambda coordinator: begin(coordinator, working))()
            self.wake()

    def swap(self, build: Callable[[C], C], retire: Callable[[C, C], None]) -> None:
        """Build a new coordinator beside the old one, and then change over in one step."""

        def replace(old: C) -> None:
            new = build(old)
            with SignalsHeld():
                retire(old, new)
                self.coordinator = new
                self.changed.notify_all()

        self.run(replace, allow_ctrl_c=True)

    def unlocked(self, work: Callable[[], T]) -> T:
        """Work that calls JAX, but needs no coordinator."""
        with self.handlers_waiting(), self.context():
            return work()

    def wake(self) -> None:
        with self.lock:
            self.changed.notify_all()

    @property
    def is_forked(self) -> bool:
        return isinstance(self.lock, _ParentsLock)

    def handlers_waiting(self, allow_ctrl_c: bool = False) -> AbstractContextManager[None]:
        """Within it, signal handlers wait. It refuses a call from inside `jit`."""
        if current_trace() == self.trace:
            return SignalsHeld(allow_ctrl_c)
        if not _in_handler():
            raise TypeError(NOT_IN_JIT)
        return _outside_trace(SignalsHeld(allow_ctrl_c))


class AbsentGateway:
    """Takes a gateway's place in a process that `multiprocessing` has sent a `Stateful` to."""

    is_forked = True

    def __getattr__(self, name: str) -> NoReturn:
        raise RuntimeError(IN_A_CHILD)


class _ParentsLock:
    """Takes the lock's place in a forked child. Every call takes the lock, so every call raises."""

    def __enter__(self) -> NoReturn:
        raise RuntimeError(IN_A_CHILD)

    def __exit__(self, *_: object) -> None: ...


def _in_child() -> None:
    for gateway in _GATEWAYS:
        gateway.lock = _ParentsLock()


if os.name == "posix":
    os.register_at_fork(after_in_child=_in_child)


def _in_handler() -> bool:
    """A handler is known by its arguments: Python passes it the frame that it interrupted."""
    return any(
        frame.f_back is argument
        for frame, _ in traceback.walk_stack(None)
        for value in list(frame.f_locals.values())
        for argument in (value if type(value) is tuple else (value,))
        if argument is not None
    )


@contextlib.contextmanager
def _outside_trace(held: SignalsHeld) -> Iterator[None]:
    """A handler may interrupt JAX as it traces. Its calls are no part of what is being traced."""
    with held, jax.core.eval_context():
        yield
