"""What an actor holds: it checks steps at once, and leaves their sending to a `Sender`."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Self

from jaxreplay._buffer.checker import Checker
from jaxreplay._ring import checks
from jaxreplay._ring.checks import Numbers
from jaxreplay._ring.types import PyTree
from jaxreplay._util.signals import SignalsHeld
from jaxreplay._writers import channel
from jaxreplay._writers.channel import BLOCK_BYTES, BLOCK_ROWS, Intent, Message, Ticket
from jaxreplay._writers.sender import Sender

_WRITERS: "weakref.WeakSet[Writer]" = weakref.WeakSet()


class Writer:
    """Adds steps to some rings of a `Stateful`, from a thread or another process of this machine.

    `Stateful.writer` makes one. Pass it to a process as you would any argument. It checks and
    copies each step at once, and sends steps in blocks, within about 0.1 s. It starts no JAX
    backend, so an actor takes no accelerator's memory.

    A pickled or forked copy takes the rings over with its first write: their open episodes end,
    and earlier copies raise. So a restarted actor may use the same one. A process that exits first
    waits until its steps are stored. If it is killed, its steps up to some point are stored, and
    its open episodes end there. If the learner closes or dies, its calls raise `RuntimeError`.

    Examples:
        >>> replay = jxr.Stateful(jxr.Buffer(8, num_envs=4), 0)
        >>> with replay.writer([2, 3]) as writer:
        ...     writer.add(np.array([7, 8]))
        >>> print(replay.contents()[0][0])
        [0 0 7 8]
    """

    def __init__(self, ticket: Ticket) -> None:
        checks.instance("A Writer's argument", ticket, Ticket, "made by Stateful.writer(env)")
        self._ticket, self._is_closed = ticket, False
        self._checker, self._encoding = Checker(ticket.encoding.rules), ticket.encoding
        self._while_waiting: Callable[[], None] | None = None  # in the learner's own process
        self._start_afresh()
        _WRITERS.add(self)

    def add(
        self,
        step: PyTree,
        where: Numbers | None = None,
        *,
        priority: Numbers | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `Stateful.add` with this writer's `env`. The step is sure to be stored after `flush`.

        It waits while the learner is two blocks behind, and raises `TimeoutError` after `timeout`
        seconds. Under `RateLimit(block_adds=False)`, the learner may be 256 MB behind.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4, sampler=jxr.Prioritized()), 0)
            >>> with replay.writer(0) as writer:
            ...     writer.add(7, priority=2.0)
            >>> print(replay.stats().max_priority)
            2.0
        """
        row = self._encoding.encoded(self._checker.add(step, where, priority, self._encoding.env))
        self._opened().put(_KINDS[priority is not None], [row], timeout)

    def extend(
        self,
        steps: PyTree,
        where: Numbers | None = None,
        *,
        priority: Numbers | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `Stateful.extend` with this writer's `env`.

        The learner stores as many of the steps at a time as its rate limit lets in.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> with replay.writer(0) as writer:
            ...     writer.extend(np.arange(3))
            >>> len(replay)
            3
        """
        checked = self._checker.extend(steps, where, priority, self._encoding.env)
        blocks = list(map(self._encoding.encoded, checked.blocks(BLOCK_BYTES, BLOCK_ROWS)))
        self._opened().put(_KINDS[priority is not None], blocks, timeout)

    def end_episodes(self, where: Numbers | None = None) -> None:
        """As `Stateful.end_episodes` with this writer's `env`.

        Examples:
            >>> step = jxr.Transition(0.0, 0, 1.0, 0.0, False, False)
            >>> replay = jxr.Stateful(jxr.Buffer(4), step)
            >>> with replay.writer(0) as writer:
            ...     writer.add(step)
            ...     writer.end_episodes()
            ...     writer.add(step)
            >>> len(list(replay.episodes()))
            2
        """
        ended = self._checker.end_episodes(where, self._encoding.env).where
        self._opened().put(Message.END_EPISODES, [(1, [ended.tobytes()])], None)

    def flush(self, timeout: float | None = None) -> None:
        """Wait until all its steps are stored. After `timeout` seconds it raises instead.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> writer = replay.writer(0)
            >>> writer.add(7)
            >>> writer.flush()
            >>> len(replay)
            1
        """
        if self._sender or self._is_closed:
            self._opened().flush(timeout)

    def close(self) -> None:
        """Flush, end its open episodes, and free its rings for another writer.

        Leaving a `with` block calls it. After an exception, the last steps pass the rate limit,
        and what the learner has not stored within 2 s follows in the background.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> replay.writer(0).close()
            >>> another = replay.writer(0)
        """
        self._close(lambda sender: sender.close(None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            return self.close()
        self._close(lambda sender: sender.abandon(past_limit=True))  # which raises no second error

    def __reduce__(self) -> tuple[object, ...]:
        return Writer, (self._ticket,)

    def _start_afresh(self) -> None:
        self._sender: Sender | None = None
        self._lock = threading.RLock()

    def _opened(self) -> Sender:
        if self._sender is None and not self._is_closed:
            with self._lock, SignalsHeld(allow_ctrl_c=True):  # a handler's `close` must find it
                if self._sender is None and not self._is_closed:
                    self._sender = Sender(self._ticket, self._while_waiting)
                    weakref.finalize(self, self._sender.collected).atexit = False
        if self._sender is None or self._is_closed:
            raise RuntimeError(channel.CLOSED)
        return self._sender

    def _close(self, close_sender: Callable[[Sender], None]) -> None:
        was_closed, self._is_closed = self._is_closed, True
        if self._sender and not was_closed:
            close_sender(self._sender)
        elif not was_closed:
            with contextlib.suppress(RuntimeError), channel.connect(self._ticket) as line:
                channel.greet(line, self._ticket, Intent.DECLINE)


_KINDS = Message.STEPS, Message.STEPS_WITH_PRIORITIES


def _in_child() -> None:
    for writer in _WRITERS:
        writer._start_afresh()


if os.name == "posix":
    os.register_at_fork(after_in_child=_in_child)
