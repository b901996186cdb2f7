"""Decides when to look for a user's mistakes, and warns of them."""

import math
import warnings
from collections.abc import Callable
from typing import Any

from jaxreplay._buffer.parts import Parts
from jaxreplay._host.intake import can_read
from jaxreplay._host.watch import Watch
from jaxreplay._ring.types import PyTree


class Advisor:
    """The caller holds the lock. `shortfall` says why the storage holds too little, if it does."""

    def __init__(self, watch: Watch, parts: Parts, shortfall: Callable[[], str | None]) -> None:
        self.watch, self.shortfall, self.is_watching = watch, shortfall, False
        self.rows_left = self.interval = parts.length // 8 if parts.storage.can_evict else math.inf
        self.is_active = True  # until there is nothing left to look for

    def added(self, step: PyTree, where: Any, is_on_host: bool) -> None:
        self.is_active = bool(self.watch.evidence) or self.rows_left < math.inf
        self.rows_left -= 1
        if self.rows_left <= 0:
            self._check_room()
        # A signal's handler may add while a step is being looked at. Its step is passed over.
        if not self.watch.evidence or self.is_watching:
            return
        # Reading a step back from a device waits for it, so only the first such steps are read.
        if is_on_host or (self.watch.studies and can_read((step, where))):
            try:
                self.is_watching = True
                warning = self.watch.see(step, where)
            finally:
                self.is_watching = False
            if warning:
                warnings.warn(warning, stacklevel=3)

    def extended(self, rows: int) -> None:
        if not self.is_watching:
            self.watch.final.clear()
        self.rows_left -= rows
        if self.rows_left <= 0:
            self._check_room()

    def _check_room(self) -> None:
        warning = self.shortfall()
        self.rows_left = math.inf if warning else self.interval
        if warning:
            warnings.warn(warning, stacklevel=4)
