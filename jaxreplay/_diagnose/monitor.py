"""A `Stateful`'s own checks: when they run, which steps they read, and what they have warned of."""

import contextlib
import dataclasses
import math
import threading

import numpy as np

from jaxreplay._buffer.checked import Steps
from jaxreplay._buffer.parts import Parts
from jaxreplay._buffer.reader import Spans
from jaxreplay._diagnose.diagnosis import Examiner, in_order, selected
from jaxreplay._diagnose.fingerprints import Fingerprints, can_be_faulty
from jaxreplay._ops.dtypes import HostArray
from jaxreplay._ring.spec import Spec
from jaxreplay._ring.types import has_episodes
from jaxreplay._util.messages import warn
from jaxreplay._views.base import View

_EARLY = 4096  # steps; until this many have come, checks are frequent
_STEPS, _BYTES = 2**14, 2**28  # the most that one check reads
_BYTES_A_STEP = 2**16  # of larger steps only a share is read, or checking would slow the draws
_LEAST = 64  # steps in a row that are read of a ring, however many rings there are


@dataclasses.dataclass
class Watch:
    """What outlasts a monitor. The defaults also stand in where an earlier pickle has no value."""

    told: frozenset[str] = frozenset()  # the kinds of fault that were warned of
    rows: float = 0  # how many had been added at the last check
    has_new_steps: bool = False  # all steps were replaced, and none of these has been checked

    def with_new_steps(self) -> "Watch":
        return Watch(self.told, self.rows, True)


class Monitor:
    """`left` counts the rows until the next check. A row is a step for every ring.

    A check sends the waiting writes to the state, which a `sample` does anyway. So once `left`
    reaches 0 the next `sample` checks, and a write does only at `overdue`, if no `sample` came.
    Threads count without a lock, since a row more or less only moves a check.
    """

    def __init__(self, parts: Parts, spec: Spec, watch: Watch, is_on: bool) -> None:
        self.spec, self.watch, self.is_on = spec, watch, is_on
        self.envs, self.reads_steps = parts.envs, is_on and can_be_faulty(spec.step)
        self.most = max(min(_BYTES // spec.step_bytes, _STEPS), _LEAST)
        measures_room = is_on and parts.storage.can_evict
        self.room_interval = max(parts.length // 8, 1) if measures_room else math.inf
        self.steps_due, self.room_due = watch.rows + 16, watch.rows + self.room_interval
        self.is_bulk = False
        self.seen: HostArray | None = None  # by ring, the serial of its next step at the last check
        self.recent: Fingerprints | None = None  # of the newest steps that were read
        self.busy = threading.Lock()
        self._plan(watch.rows)
        if watch.has_new_steps:
            watch.has_new_steps = False
            self.check_soon()

    def added(self, steps: Steps) -> bool:
        """Returns whether a check is overdue."""
        self.left -= steps.arrays[-3].size / self.envs  # of `where`; a property would cost more
        return self.left <= self.overdue

    def extended(self, steps: Steps) -> bool:
        """As `added`. Early on, no more data may ever come, so the next `sample` checks this."""
        is_early = (self.due - self.left) * self.envs < _EARLY
        self.added(steps)
        if is_early:
            self.check_soon()
        return self.left <= self.overdue

    def check_soon(self) -> None:
        """Many steps came at once. The next `sample` checks the oldest of them and the newest."""
        self.is_bulk, self.steps_due = True, self.due - self.left
        self._plan(self.steps_due)

    def forget(self) -> None:
        """Steps were rewritten, so what was read of them may no longer be true."""
        self.recent = None

    def look_at(self, view: View | None) -> None:
        """For a view that one call was given. `init` has warned of the buffer's own."""
        if view is not None and self.is_on and has_episodes(self.spec.step):
            self._tell(view.mistakes(self.spec.step))

    def check(self, examiner: Examiner) -> None:
        """If the steps cannot be read now, as during a save, a later check reads them."""
        if self.busy.locked():  # in another thread, or in the call that a handler interrupted
            return
        found: dict[str, str] = {}
        with self.busy, contextlib.suppress(OSError, MemoryError):
            rows = self.due - self.left
            reads, measures = rows >= self.steps_due, rows >= self.room_due
            if reads:  # ever more rarely, so that a long run spends under 1% of its time here
                pause = rows // 4 if rows * self.envs < _EARLY else rows
                self.steps_due = rows + max(min(pause, 64 * self.most // self.envs), 16)
            if measures:
                self.room_due = rows + self.room_interval
            self._plan(rows)
            if reads:
                found = self._faults_in_new_steps(examiner)
            if measures and "room" not in self.watch.told and (sentence := examiner.shortfall()):
                found["room"] = sentence
        self._tell(found)

    def _faults_in_new_steps(self, examiner: Examiner) -> dict[str, str]:
        """Earlier steps count too, since a mistake shows only over several episodes."""
        oldest, sizes = examiner.reader.held()
        end = oldest + sizes.astype(np.uint32)
        unseen = sizes if self.seen is None else np.minimum(end - self.seen, sizes)
        # The last step that was seen is read again, as `end_episodes` may have changed its flag.
        unseen = np.where(unseen > 0, np.minimum(unseen + 1, sizes), 0).astype(np.int32)
        each = max(self.most // max(int(np.count_nonzero(unseen)), 1), _LEAST)
        share = 1 if self.is_bulk else _BYTES_A_STEP / self.spec.step_bytes
        newest = np.minimum(unseen, np.clip(unseen * share, 16, each)).astype(np.int32)
        spans = [(end - newest.astype(np.uint32), newest)]
        if self.is_bulk:
            spans.append((end - unseen.astype(np.uint32), np.minimum(unseen - newest, each)))
        blocks = [x for span in spans for x in examiner.blocks(Spans(*span), self.most)]
        self.seen, self.is_bulk = end, False
        if not blocks:
            return {}
        steps = in_order([*filter(None, [self.recent]), *blocks], oldest)
        steps = selected(steps, steps.position < sizes[steps.env])  # those still held
        age = sizes[steps.env] - 1 - steps.position
        self.recent = selected(steps, np.sort(np.argsort(age, kind="stable")[:_EARLY]))
        return examiner.faults([steps])

    def _tell(self, found: dict[str, str]) -> None:
        for kind, sentence in found.items():
            if kind not in self.watch.told:
                self.watch.told |= {kind}
                warn(sentence)

    def _plan(self, rows: float) -> None:
        if not self.reads_steps:
            self.steps_due = 2**50
        self.watch.rows, self.due = rows, min(self.steps_due, self.room_due)
        self.left, self.overdue = self.due - rows, -min(8 + rows // 16, self.room_interval / 4)
