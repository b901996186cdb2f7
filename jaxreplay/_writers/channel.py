"""The connection between a writer and its learner: `multiprocessing`'s, over a Unix socket.

The writer sends a block's kind, rows and size, then its bytes, and waits for the answer that it is
stored. At any time the learner may ask it to stop, or say why the connection ends. Neither side
unpickles what the other sends.
"""

import contextlib
import enum
import math
import os
import select
import socket
import struct
import threading
import weakref
from collections.abc import Iterator
from multiprocessing import connection
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxreplay._buffer.checked import Steps, block_rows
from jaxreplay._buffer.checker import Rules
from jaxreplay._ops.arrays import aligned_bytes
from jaxreplay._ops.dtypes import HostArray

BLOCK_BYTES, BLOCK_ROWS = 2**22, 1024  # the most that travel together
_LARGE = 2**14  # bytes of a column in one row; so a block has at most 256 parts that are large

Encoded = tuple[int, list[bytes]]  # a number of rows, and the bytes of each column


class Encoding:
    """A row is one step for each of the rings `env`, with its `where` and its priority.

    A block holds one whole column after another, so the learner can use its bytes as they are.
    """

    def __init__(self, rules: Rules, env: HostArray) -> None:
        self.rules, self.env = rules, env
        self.columns = [(env.shape + leaf.shape, leaf.dtype) for leaf in rules.leaves.values()]
        self.columns += (env.shape, np.dtype(bool)), (env.shape, rules.priority_dtype)
        self.sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in self.columns]
        self.order = sorted(range(len(self.sizes)), key=lambda number: -self.sizes[number])
        self.most = block_rows(sum(self.sizes), BLOCK_BYTES, BLOCK_ROWS)

    def encoded(self, steps: Steps) -> Encoded:
        """A copy of at most a block of steps. Without priorities, that column holds zeros."""
        rows, columns = steps.rows or 1, [x.tobytes() for x in steps.arrays[:-2]]
        columns.append(
            bytes(rows * self.sizes[-1]) if steps.priority is None else steps.priority.tobytes()
        )
        return rows, columns

    def block(self, writes: list[Encoded]) -> list[bytes]:
        """The bytes to send, in their order. Only small ones are joined, as that copies them."""
        large, small = list[bytes](), list[bytes]()
        for number in self.order:
            parts = large if self.sizes[number] >= _LARGE else small
            parts += (columns[number] for _, columns in writes)
        return [*large, b"".join(small)]

    def decoded(self, data: HostArray, rows: int, has_priority: bool) -> Steps:
        arrays: dict[int, HostArray] = {}
        for number in self.order:
            (shape, dtype), size = self.columns[number], rows * self.sizes[number]
            arrays[number], data = data[:size].view(dtype).reshape(rows, *shape), data[size:]
        *columns, priority = (arrays[number] for number in range(len(arrays)))
        given = priority if has_priority else None
        return Steps(self.rules.spec, None, rows, [*columns, given, self.env])


Channel: TypeAlias = "connection.Connection[Any, Any]"

GREETING = struct.Struct("=qB16s")  # a lease, an intent and a token
HEADER = struct.Struct("=Bqq")  # a block's kind, rows and size
GONE = (
    "This writer's learner has closed its Stateful, or its process has ended. Steps that were "
    "added after the last flush may not have been stored."
)
CLOSED = "This writer is closed. Ask the Stateful for another."

# A forked child inherits every socket. While it held one, the other end would never learn that
# this process has died. So a child closes them all, and no fork comes while one is being made.
NO_FORK = threading.RLock()
SOCKETS: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Message(enum.IntEnum):
    STEPS = 0
    STEPS_WITH_PRIORITIES = 1
    END_EPISODES = 2
    CLOSE = 3


class Intent(enum.IntEnum):
    """Why a copy of a writer connects."""

    WRITE = 0  # it takes the rings over
    DECLINE = 1  # it will never write
    HURRY = 2  # what its other connection still has to send may pass the rate limit


class Answer(enum.IntEnum):
    DONE = 0
    STOP = 1  # accept no more steps, send those that wait, and close
    FAILED = 2


class Ticket(NamedTuple):
    """All that a writer needs, and so what its pickle holds."""

    address: str
    secret: bytes
    process: int  # the learner's
    lease: int
    encoding: Encoding
    may_wait: bool  # false for a robot, whose `add` must not wait for its learner


def opened(end: socket.socket) -> Channel:
    """The caller holds `NO_FORK`."""
    end.setblocking(True)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**22)  # so that a block takes few calls
    SOCKETS.add(channel := connection.Connection(end.detach()))
    return channel


def connect(ticket: Ticket) -> Channel:
    """It does not wait for the learner. `greet` must follow."""
    try:
        with NO_FORK, socket.socket(socket.AF_UNIX) as end:
            end.connect(ticket.address)
            return opened(end)
    except OSError as error:
        raise RuntimeError(GONE) from error


def greet(channel: Channel, ticket: Ticket, intent: Intent, token: bytes = b"") -> None:
    """A `token` tells this copy of the writer from any other."""
    try:
        connection.answer_challenge(channel, ticket.secret)
        connection.deliver_challenge(channel, ticket.secret)
        channel.send_bytes(GREETING.pack(ticket.lease, intent, token))
    except (OSError, EOFError) as error:
        raise RuntimeError(GONE) from error
    heard(channel)


def hurry(ticket: Ticket, token: bytes, timeout: float | None) -> None:
    """It needs a second connection, since the first may be waiting for the rate limit."""
    with contextlib.suppress(RuntimeError), connect(ticket) as channel:
        if channel.poll(timeout):
            greet(channel, ticket, Intent.HURRY, token)


def say(channel: Channel, answer: Answer, reason: str = "") -> None:
    with contextlib.suppress(OSError):
        channel.send_bytes(bytes([answer]) + reason.encode(errors="backslashreplace"))


def heard(channel: Channel) -> str:
    """The reason to stop, or nothing if the last request is done. It raises for a failure."""
    try:
        data = channel.recv_bytes()
    except (OSError, EOFError) as error:
        raise RuntimeError(GONE) from error
    if data[0] == Answer.FAILED:
        raise RuntimeError(data[1:].decode())
    return data[1:].decode()


class Watcher:
    """Tells whether the other end of a connection has hung up, even if there is more to read."""

    def __init__(self, channel: Channel) -> None:
        self.poller = select.poll()
        self.poller.register(channel, select.POLLHUP)

    def has_hung_up(self) -> bool:
        try:
            return bool(self.poller.poll(0))
        except RuntimeError:  # a signal's handler has interrupted this very call
            return False


def send_block(channel: Channel, kind: Message, rows: int, parts: list[bytes]) -> None:
    """The connection's own `send_bytes` and `recv_bytes` would each copy a block once more."""
    channel.send_bytes(HEADER.pack(kind, rows, size := sum(map(len, parts))))
    with _socket_of(channel) as end:
        if size and (sent := end.sendmsg(parts)) < size:
            end.sendall(b"".join(parts)[sent:])


def received_block(channel: Channel) -> tuple[Message, int, HostArray] | None:
    """A block that was cut short by its sender's death counts as none."""
    with contextlib.suppress(OSError, EOFError), _socket_of(channel) as end:
        kind, rows, size = HEADER.unpack(channel.recv_bytes())
        rest = (data := aligned_bytes(size)).data
        while rest and (count := end.recv_into(rest, 0, socket.MSG_WAITALL)):
            rest = rest[count:]
        return None if rest else (Message(kind), rows, data)
    return None


def hang_up(channel: Channel) -> None:
    """Wakes whoever waits at either end. What has arrived can still be read."""
    with contextlib.suppress(OSError), _socket_of(channel) as end:
        end.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def _socket_of(channel: Channel) -> Iterator[socket.socket]:
    end = socket.socket(socket.AF_UNIX, fileno=channel.fileno())
    try:
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        yield end
    finally:
        end.detach()


def _in_child() -> None:
    for inherited in list(SOCKETS):
        inherited.close()
    NO_FORK.release()


if os.name == "posix":
    os.register_at_fork(
        before=NO_FORK.acquire, after_in_parent=NO_FORK.release, after_in_child=_in_child
    )
