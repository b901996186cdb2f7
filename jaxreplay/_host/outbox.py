"""A writer's steps wait here, and a thread sends them to the learner, one block at a time."""

import collections
import contextlib
import math
import os
import threading
import time
from collections.abc import Callable

from jaxreplay._host import channel
from jaxreplay._host.channel import Kind, Ticket
from jaxreplay._ring.settings import check_range

_GATHER = 0.05  # seconds that a block may take to fill


class Outbox:
    """Making one takes the ticket's rings over. At most one block waits while another travels."""

    def __init__(self, ticket: Ticket) -> None:
        self.channel, self.process = channel.connect(ticket, wants_rings=True), os.getpid()
        self.hung_up, self.lock = channel.watcher(self.channel), threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.block_bytes = ticket.rows.most * ticket.rows.dtype.itemsize
        self.waiting: collections.deque[tuple[Kind, bytes]] = collections.deque()
        self.bytes = 0  # about as many as wait; an interrupt may put it off by a row
        self.taken = self.stored = 0  # how many pieces the thread has taken, and seen stored
        self.is_urgent = self.is_broken = False
        self.failure: str | None = None
        threading.Thread(target=self._run, name="jaxreplay writer", daemon=True).start()

    def put(self, kind: Kind, pieces: list[bytes], timeout: float | None) -> None:
        with self.lock:
            if self.failure or self.hung_up.poll(0):
                self._fail()
            if self.bytes >= self.block_bytes or timeout is not None:
                self._wait(lambda: self.bytes < self.block_bytes, timeout)
            is_first = not self.waiting
            self.waiting += [(kind, piece) for piece in pieces]
            self.bytes += sum(map(len, pieces))
            if is_first or self.bytes >= self.block_bytes:
                self.changed.notify_all()

    def flush(self, timeout: float | None) -> None:
        with self.lock:
            if self.failure or self.hung_up.poll(0):
                self._fail()
            self._flush(timeout)

    def close(self, timeout: float | None) -> None:
        """Raises only if some steps are not known to be stored."""
        if os.getpid() != self.process:
            return
        with self.lock:
            try:
                self._flush(timeout)
                self.waiting.append((Kind.CLOSE, b""))
                with contextlib.suppress(RuntimeError):
                    self._flush(timeout)
            finally:
                self.is_broken = True
                channel.hang_up(self.channel)
                self.changed.notify_all()

    def _flush(self, timeout: float | None) -> None:
        goal, self.is_urgent = self.taken + len(self.waiting), bool(self.waiting)
        self.changed.notify_all()
        self._wait(lambda: self.stored >= goal, timeout)

    def _wait(self, is_done: Callable[[], bool], timeout: float | None) -> None:
        if timeout is not None and timeout != math.inf:
            check_range("timeout", timeout)
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not is_done():
            if self.failure:
                raise RuntimeError(self.failure)
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(
                    f"The writer waited {timeout} s for the learner to store its steps. Is the "
                    "learner still sampling, as its rate limit needs?"
                )
            self.changed.wait(min(left, 1))

    def _fail(self) -> None:
        """The thread reads the learner's last words, and then this raises them."""
        self.is_broken = True
        self.changed.notify_all()
        self._wait(lambda: False, None)

    def _run(self) -> None:
        answer = None
        try:
            with contextlib.suppress(OSError):
                while answer is None and (block := self._take()):
                    self.channel.send_bytes(block)
                    if (answer := self.channel.recv()) is None:
                        with self.lock:
                            self.stored = self.taken
                            self.changed.notify_all()
            answer = answer or self.channel.recv()
        except (OSError, EOFError):
            pass
        finally:
            with self.lock:
                self.failure = answer or channel.GONE
                self.channel.close()
                self.changed.notify_all()

    def _take(self) -> bytes | None:
        """The next block, or `None` once the connection has ended."""
        with self.lock:
            while not (self.waiting or self.is_broken):
                self.changed.wait(1)
            self.changed.wait_for(
                lambda: self.is_urgent or self.is_broken or self.bytes >= self.block_bytes, _GATHER
            )
            if self.is_broken:
                return None
            kind, size, pieces = self.waiting[0][0], 0, list[bytes]()
            while self.waiting and self.waiting[0][0] == kind:
                if pieces and size + len(self.waiting[0][1]) > self.block_bytes:
                    break
                pieces.append(self.waiting.popleft()[1])
                size += len(pieces[-1])
            self.taken += len(pieces)
            self.bytes, self.is_urgent = (
                (self.bytes - size) * bool(self.waiting),
                bool(self.waiting),
            )
            self.changed.notify_all()
        return b"".join([bytes([kind]), *pieces])
