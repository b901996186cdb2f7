"""Keeps Python's signal handlers from running while a `Stateful` is between two states."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at ten times the cost
import contextlib
import ctypes
import itertools
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax

from jaxreplay._ops.compat import current_trace
from jaxreplay._ring.checks import NOT_IN_JIT

T = TypeVar("T")

_GET = _signal.getsignal
_NUMBERS = sorted(int(number) for number in signal.valid_signals() if number < 32)
# Setting a Python handler also resets the system's entry for that signal, which may hold
# faulthandler's handler or asyncio's SA_RESTART. Only C's sigaction can read it and put it back.
_SIGACTION: Any = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: None
_Entry = ctypes.c_char * 256  # more than any system's `struct sigaction`


class Guard:
    """`with guard():` makes handlers wait, and refuses a call from inside `jit`."""

    def __init__(self) -> None:
        self.trace = current_trace()

    def __call__(self, allow_ctrl_c: bool = False) -> contextlib.AbstractContextManager[None]:
        if current_trace() == self.trace:
            return SignalsHeld(allow_ctrl_c)
        if not _in_handler():
            raise TypeError(NOT_IN_JIT)
        return _outside_trace(SignalsHeld(allow_ctrl_c))

    def around(self, function: Callable[[], T]) -> Callable[[], T]:
        def guarded() -> T:
            with self():
                return function()

        return guarded


class SignalsHeld:
    """Within it, Python's signal handlers wait; they run as it ends.

    Handlers run only in the main thread, so in any other it does nothing.
    """

    def __init__(self, allow_ctrl_c: bool = False) -> None:
        self.allowed = signal.default_int_handler if allow_ctrl_c else None
        self.held: dict[int, tuple[Callable[..., Any], Any]] = {}  # the handler and its entry
        self.arrived: dict[int, Any] = {}  # the frame that each signal interrupted

    def __enter__(self) -> None:
        if threading.get_ident() != threading.main_thread().ident:
            return
        try:
            for number in itertools.compress(_NUMBERS, map(callable, map(_GET, _NUMBERS))):
                if (handler := _GET(number)) is not self.allowed:
                    _SIGACTION(number, None, entry := _Entry())
                    self.held[number] = handler, entry
                    _signal.signal(number, self.arrived.__setitem__)
                    _SIGACTION(number, entry, None)
        except BaseException:  # from a handler that was not yet held
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._restore()
        except BaseException:  # from a handler that was already back
            self._restore()
            raise
        finally:
            if self.arrived:
                with contextlib.ExitStack() as calls:  # runs all of them, even if one raises
                    for number, frame in reversed(self.arrived.items()):
                        calls.callback(self.held[number][0], number, frame)

    def _restore(self) -> None:
        for number, (handler, entry) in self.held.items():
            _signal.signal(number, handler)
            _SIGACTION(number, entry, None)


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
