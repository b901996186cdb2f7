"""`Stateful`: replay for Python loops.

    Stateful -> Gateway -> Coordinator -> store, offloader, prefetcher, balance, checker, monitor

docs/contributing.md says what each does. Code outside this folder uses only the names below.
"""

from jaxreplay._stateful.rate_limit import RateLimit
from jaxreplay._stateful.stateful import Stateful, reader_of, state_with

__all__ = ["RateLimit", "Stateful", "reader_of", "state_with"]
