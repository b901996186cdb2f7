"""A writer's steps wait here, and a thread sends them to the learner, one block at a time."""

import collections
import contextlib
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from multiprocessing.util import Finalize

from jaxreplay._util.waiting import deadline_after
from jaxreplay._writers import channel
from jaxreplay._writers.channel import Encoded, Intent, Message, Ticket

PARTING = 2.0  # seconds that a caller who cannot wait for long gives the learner
SENDERS: "weakref.WeakSet[Sender]" = weakref.WeakSet()
_GATHER = 0.05  # seconds that a block may take to fill
_ROBOTS_BYTES = 256_000_000  # of steps that a writer holds before even a robot's `add` waits
_OVERHEAD = 1024  # bytes that Python needs for a row


class Sender:
    """Making one takes the ticket's rings over. One block may wait while another travels.

    A robot's holds far more, and greets the learner from its thread, as that may be busy for long.
    The thread ends only when all is stored or the learner is gone, and the process waits for it.
    """

    def __init__(self, ticket: Ticket, while_waiting: Callable[[], None] | None) -> None:
        self.ticket, self.while_waiting, self.token = ticket, while_waiting, secrets.token_bytes(16)
        self.channel, self.process = channel.connect(ticket), os.getpid()
        if ticket.may_wait:
            with contextlib.ExitStack() as on_failure:
                channel.greet(
                    on_failure.enter_context(self.channel), ticket, Intent.WRITE, self.token
                )
                on_failure.pop_all()
        self.watcher, self.lock = channel.Watcher(self.channel), threading.RLock()
        self.changed, self.most = threading.Condition(self.lock), ticket.encoding.most
        row_bytes = sum(ticket.encoding.sizes) + _OVERHEAD
        self.room = self.most if ticket.may_wait else max(_ROBOTS_BYTES // row_bytes, self.most)
        self.waiting: collections.deque[tuple[Message, Encoded]] = collections.deque()
        self.count = 0  # about as many rows as wait; an interrupt may put it off by one
        self.taken = self.stored = 0  # how many writes the thread has taken, and seen stored
        self.is_urgent = self.takes_no_more = False
        self.closing: str | None = None  # why it accepts no more steps
        self.failure: str | None = None  # why the thread has ended
        # Unlike `atexit`, this also runs when a child of `multiprocessing` ends.
        self.at_exit = Finalize(None, self._before_exit, exitpriority=10)
        SENDERS.add(self)
        threading.Thread(target=self._run, name="jaxreplay writer", daemon=True).start()

    def put(self, kind: Message, writes: list[Encoded], timeout: float | None) -> None:
        with self.lock:
            if self.failure or self.watcher.has_hung_up():
                self._fail()
            if self.count >= self.room or timeout is not None:
                self._wait(lambda: self.count < self.room or self.closing, timeout)
            if self.closing:
                raise RuntimeError(self.closing)
            is_first = not self.waiting
            self.waiting += [(kind, write) for write in writes]
            # A signal's handler may have closed the writer since the check above. That sent all
            # that waited, so what waits now came too late.
            if self.takes_no_more and self.waiting:
                self.waiting.clear()
                raise RuntimeError(self.failure or self.closing)
            self.count += sum(rows for rows, _ in writes)
            if is_first or self.count >= self.most:
                self.changed.notify_all()

    def flush(self, timeout: float | None) -> None:
        with self.lock:
            if self.failure or self.watcher.has_hung_up():
                self._fail()
            self._flush(timeout)

    def close(self, timeout: float | None, past_limit: bool = False) -> None:
        """Raises only if some steps are not known to be stored. The thread goes on with those."""
        if os.getpid() != self.process:
            return
        with self.lock:
            self.closing = self.closing or channel.CLOSED
            self.changed.notify_all()
        if past_limit and not self.failure:
            channel.hurry(self.ticket, self.token, timeout)
        with self.lock:
            self._flush(timeout)
            self._wait(lambda: self.failure, timeout)

    def abandon(self, past_limit: bool = False) -> None:
        """Close it for a caller that can neither wait for long nor hear of an error."""
        with contextlib.suppress(RuntimeError, TimeoutError):
            self.close(PARTING, past_limit)

    def collected(self) -> None:
        self.while_waiting = None  # garbage may be collected in the middle of the learner's write
        self.abandon()

    def _before_exit(self) -> None:
        """Another process waits for as long as the learner lives, which may be waiting for it."""
        is_learner = os.getpid() == self.ticket.process
        with contextlib.suppress(RuntimeError, TimeoutError):
            self.close(PARTING if is_learner else None, past_limit=True)

    def _flush(self, timeout: float | None) -> None:
        goal, self.is_urgent = self.taken + len(self.waiting), bool(self.waiting)
        self.changed.notify_all()
        self._wait(lambda: self.stored >= goal, timeout)

    def _wait(self, is_done: Callable[[], object], timeout: float | None) -> None:
        deadline = deadline_after(timeout)
        while not is_done():
            if self.failure:
                raise RuntimeError(self.failure)
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(
                    f"The writer waited {timeout} s for the learner to store its steps. Is the "
                    "learner still sampling, as its rate limit needs?"
                )
            if self.while_waiting:
                self.while_waiting()
            self.changed.wait(min(left, 0.05))

    def _fail(self) -> None:
        """The thread reads the learner's last words, and then this raises them."""
        self.changed.notify_all()
        self._wait(lambda: False, None)

    def _run(self) -> None:
        failure, kind = channel.GONE, None
        try:
            if not self.ticket.may_wait:
                channel.greet(self.channel, self.ticket, Intent.WRITE, self.token)
            while kind is not Message.CLOSE:
                kind, rows, parts = self._take()
                with contextlib.suppress(OSError):  # the learner's last words say why
                    channel.send_block(self.channel, kind, rows, parts)
                while not self._hear():
                    pass
            failure = self.closing or channel.CLOSED
        except RuntimeError as refusal:
            failure = str(refusal)
        finally:
            with self.lock:
                self.failure, self.takes_no_more = failure, True
                self.channel.close()
                self.at_exit.cancel()
                self.changed.notify_all()

    def _hear(self) -> bool:
        """Take the learner's next answer. Returns whether that says a block is stored."""
        reason_to_stop = channel.heard(self.channel)
        with self.lock:
            if reason_to_stop:
                self.closing = self.closing or reason_to_stop
            else:
                self.stored = self.taken
            self.changed.notify_all()
        return not reason_to_stop

    def _take(self) -> tuple[Message, int, list[bytes]]:
        """The next block. The last one says that the writer has closed."""
        with self.lock:
            while not (self.waiting or self.closing):
                if not self.changed.wait(_GATHER) and self.channel.poll():
                    self._hear()
            self.changed.wait_for(
                lambda: self.is_urgent or self.closing or self.count >= self.most, _GATHER
            )
            if not self.waiting:
                self.takes_no_more = True
                return Message.CLOSE, 0, []
            kind, rows, writes = self.waiting[0][0], 0, list[Encoded]()
            while self.waiting and self.waiting[0][0] == kind:
                if rows + self.waiting[0][1][0] > self.most:
                    break
                writes.append(self.waiting.popleft()[1])
                rows += writes[-1][0]
            self.taken, self.is_urgent = self.taken + len(writes), bool(self.waiting)
            self.count = self.count - rows if self.waiting else 0
            self.changed.notify_all()
        if kind is Message.END_EPISODES:
            return kind, rows, [b"".join(part for _, parts in writes for part in parts)]
        return kind, rows, self.ticket.encoding.block(writes)
