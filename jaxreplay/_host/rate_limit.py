"""Keeps actors and a learner in step."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable

from jaxreplay._core.settings import check_range, settle_whole

_POLL = 0.5  # seconds; a waiter looks again this often, in case an interrupt cut its wake-up short


@dataclasses.dataclass(frozen=True)
class RateLimit:
    """For `Stateful`: makes `add` and `sample` wait for each other.

    `sample` waits until `min_size` steps have come. From then on, both wait so that

        |rows sampled - samples_per_insert * (steps added - min_size)| <= slack

    Steps that `where` skips do not count. After a state is assigned, the count starts afresh, with
    its steps counting towards `min_size`.

    Attributes:
        samples_per_insert: Rows to sample for each step added; the replay ratio.
        min_size: Steps to add before the first sample.
        slack: In rows. Twice this must cover the largest batch plus `samples_per_insert` times
            the largest add, or both could wait forever; a call that breaks this is refused.
            By default it is that sum, so it grows with the calls made.
    """

    samples_per_insert: float
    min_size: int = 1
    slack: float | None = None

    def __post_init__(self) -> None:
        check_range("samples_per_insert", self.samples_per_insert)
        if not self.samples_per_insert:
            raise ValueError("samples_per_insert must be above 0. For no limit, leave it out.")
        settle_whole(self, min_size=1)
        if self.slack is not None:
            check_range("slack", self.slack)


@dataclasses.dataclass
class Balance:
    """The counts under a `RateLimit`. The caller keeps other threads out."""

    limit: RateLimit
    added: int = 0
    sampled: int = 0
    most_steps: int = 0  # in one call, beyond `min_size`
    most_rows: int = 0

    def may_add(self, steps: int) -> bool:
        beyond = min(steps, self._beyond(self.added + steps))
        self._widen(beyond, 0)
        return not beyond or self._owed(self.added + steps) <= self._slack

    def may_sample(self, rows: int) -> bool:
        self._widen(0, rows)
        return self.added >= self.limit.min_size and rows - self._owed(self.added) <= self._slack

    @property
    def _slack(self) -> float:
        given = self.limit.slack
        return self._stride(self.most_steps, self.most_rows) if given is None else given

    def _beyond(self, added: int) -> int:
        return max(added - self.limit.min_size, 0)

    def _owed(self, added: int) -> float:
        return self.limit.samples_per_insert * self._beyond(added) - self.sampled

    def _stride(self, steps: int, rows: int) -> float:
        return self.limit.samples_per_insert * steps + rows

    def _widen(self, steps: int, rows: int) -> None:
        steps, rows = max(steps, self.most_steps), max(rows, self.most_rows)
        if self.limit.slack is not None and self._stride(steps, rows) > 2 * self.limit.slack:
            raise ValueError(
                f"slack={self.limit.slack} is too small for adds of {steps} steps and batches of "
                f"{rows} rows: both could wait forever. Raise it to at least "
                f"{self._stride(steps, rows) / 2:g}, or make smaller calls."
            )
        self.most_steps, self.most_rows = steps, rows


class Gate:
    """Where calls wait for a rate limit, or learn that all is closed. The caller holds the lock."""

    def __init__(self, lock: "threading.RLock", limit: RateLimit | None) -> None:
        self.changed = threading.Condition(lock)
        self.balance = Balance(limit) if limit else None
        self.closed = False

    def before_add(self, steps: int, timeout: float | None) -> None:
        self._wait(lambda balance: balance.may_add(steps), timeout, "rows to be sampled")

    def before_sample(self, rows: int, timeout: float | None) -> None:
        if self.balance or self.closed or timeout is not None:
            self._wait(lambda balance: balance.may_sample(rows), timeout, "steps to be added")

    def count(self, added: int = 0, sampled: int = 0) -> None:
        if self.balance:
            self.balance.added += added
            self.balance.sampled += sampled
            self.changed.notify_all()

    def restart(self, size: int) -> None:
        if self.balance:
            self.balance = Balance(self.balance.limit)
            self.count(added=min(size, self.balance.limit.min_size))

    def close(self) -> None:
        self.closed = True
        self.changed.notify_all()

    def _wait(self, may: Callable[[Balance], bool], timeout: float | None, what: str) -> None:
        if timeout is not None and timeout != math.inf:
            check_range("timeout", timeout)
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self.closed and (balance := self.balance):
            before = balance.most_steps, balance.most_rows
            if may(balance):
                return
            if before != (balance.most_steps, balance.most_rows):  # that may free the other side
                self.changed.notify_all()
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(
                    f"The rate limit waited {timeout} s for {what}, with {balance.added} steps "
                    f"added and {balance.sampled} rows sampled. Is the other side still running?"
                )
            self.changed.wait(min(left, _POLL))
        if self.closed:
            raise RuntimeError("This Stateful is closed.")
