"""Keeps Ctrl-C and other signals from cutting in between a donation and its result."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at ten times the cost
import contextlib
import itertools
import signal
import threading
from typing import Any

_GET = _signal.getsignal
_NUMBERS = sorted(int(number) for number in signal.valid_signals() if number < 32)


class SignalsHeld:
    """Within it, Python's signal handlers wait; they run as it ends.

    Handlers run only in the main thread, so in any other it does nothing.
    """

    def __init__(self) -> None:
        self.handlers: dict[int, Any] = {}
        self.waiting: dict[int, Any] = {}

    def __enter__(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        try:
            for number in itertools.compress(_NUMBERS, map(callable, map(_GET, _NUMBERS))):
                self.handlers[number] = _GET(number)
                _signal.signal(number, self.waiting.__setitem__)
        except BaseException:  # from a handler that was not yet swapped
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._restore()
        except BaseException:  # from a handler that was already back
            self._restore()
            raise
        finally:
            if self.waiting:
                with contextlib.ExitStack() as calls:  # runs all, also if one raises
                    for number, frame in reversed(self.waiting.items()):
                        calls.callback(self.handlers[number], number, frame)

    def _restore(self) -> None:
        for number, handler in self.handlers.items():
            _signal.signal(number, handler)
