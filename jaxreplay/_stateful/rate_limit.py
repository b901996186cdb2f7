"""Keeps actors and a learner in step."""

import dataclasses
import math
from collections.abc import Callable

from jaxreplay._checkpoint.manifest import LIMIT_COUNTS
from jaxreplay._ring.settings import check_choice, check_range, settle_whole_numbers
from jaxreplay._util.waiting import MustWait


@dataclasses.dataclass(frozen=True)
class RateLimit:
    """For `Stateful`: makes `add` and `sample` wait for each other.

    `sample` waits until `min_size` steps have come. From then on, both wait so that

        |rows sampled - samples_per_insert * (steps added - min_size)| <= slack

    Steps that `where` skips do not count, and a step that `pop` removes counts as a sampled row.
    A writer's last steps pass when its process exits or the `Stateful` closes, and still count.
    While nothing can be drawn, as before the first episode ends, `sample` waits and `add` does
    not; the learner catches up afterwards. After a state is assigned, the count starts afresh,
    with its steps counting towards `min_size`.

    Attributes:
        samples_per_insert: Rows to sample for each step added; the replay ratio.
        min_size: Steps to add before the first sample.
        slack: In rows. Twice this must cover the largest batch plus `samples_per_insert` times
            the largest add, or both could wait forever; a call that breaks this is refused.
            By default it is that sum, so it grows with the calls made.
        block_adds: If false, only `sample` waits, and adds may run ahead by any amount. That is
            for a robot, which cannot wait.

    Examples:
        >>> replay = jxr.Stateful(jxr.Buffer(4), 0, limit=jxr.RateLimit(8, min_size=2))
        >>> replay.add(7)
        >>> replay.sample(1, timeout=0)
        Traceback (most recent call last):
        TimeoutError: The rate limit waited 0 s for steps to be added, with 1 steps added ...
    """

    samples_per_insert: float
    min_size: int = 1
    slack: float | None = None
    block_adds: bool = True

    def __post_init__(self) -> None:
        check_range("samples_per_insert", self.samples_per_insert)
        if not self.samples_per_insert:
            raise ValueError("samples_per_insert must be above 0. For no limit, leave it out.")
        settle_whole_numbers(self, min_size=1)
        check_choice("block_adds", self.block_adds, True, False)
        if self.slack is not None:
            check_range("slack", self.slack)


@dataclasses.dataclass
class Balance:
    """The counts under a `RateLimit`. It never stops both sides.

    A call that is larger than any before it widens the slack, and so must `wake_others`.
    """

    limit: RateLimit
    added: int = 0
    sampled: int = 0
    most_steps: int = 0  # in one call, beyond `min_size`
    most_rows: int = 0

    def may_add(self, steps: int, wake_others: Callable[[], None]) -> bool:
        if not self.limit.block_adds:
            return True
        beyond = min(steps, self._beyond(self.added + steps))
        self._widen(beyond, 0, wake_others)
        return not beyond or self._owed(self.added + steps) <= self._slack

    @property
    def room(self) -> float:
        """How many more steps may be added now."""
        if not self.limit.block_adds:
            return math.inf
        most = (self.sampled + self._slack) / self.limit.samples_per_insert
        return self.limit.min_size + most - self.added

    def may_sample(self, rows: int, wake_others: Callable[[], None]) -> bool:
        self._widen(0, rows, wake_others)
        return self.added >= self.limit.min_size and rows - self._owed(self.added) <= self._slack

    @property
    def counts(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in LIMIT_COUNTS}

    def waiting_for(self, what: str) -> MustWait:
        return MustWait(
            f"{what}, with {self.added} steps added and {self.sampled} rows sampled. Is the other "
            "side still running?",
            subject="The rate limit",
        )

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

    def _widen(self, steps: int, rows: int, wake_others: Callable[[], None]) -> None:
        if steps <= self.most_steps and rows <= self.most_rows:
            return
        steps, rows = max(steps, self.most_steps), max(rows, self.most_rows)
        slack = self.limit.slack if self.limit.block_adds else None
        if slack is not None and self._stride(steps, rows) > 2 * slack:
            raise ValueError(
                f"slack={self.limit.slack} is too small for adds of {steps} steps and batches of "
                f"{rows} rows: both could wait forever. Raise it to at least "
                f"{self._stride(steps, rows) / 2:g}, or make smaller calls."
            )
        self.most_steps, self.most_rows = steps, rows
        wake_others()
