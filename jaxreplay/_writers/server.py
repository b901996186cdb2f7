"""The learner's side of its writers: who has which rings, and a thread for each connection."""

import collections
import contextlib
import dataclasses
import itertools
import math
import os
import secrets
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator
from multiprocessing import AuthenticationError, connection
from typing import Protocol

import numpy as np

from jaxreplay._buffer.checked import EpisodeEnds, Steps
from jaxreplay._buffer.checker import Checker, Rules
from jaxreplay._ops.dtypes import HostArray
from jaxreplay._ring.types import has_episodes
from jaxreplay._util.waiting import let_others_in
from jaxreplay._writers import channel
from jaxreplay._writers.channel import Answer, Channel, Encoding, Intent, Message, Ticket
from jaxreplay._writers.sender import SENDERS
from jaxreplay._writers.writer import Writer

PATIENCE = 10.0  # seconds that a writer which was asked to stop may stay silent
_TAKEN = "Another writer, or another copy of this one, has taken its rings over."
_CLOSING = "This writer's learner has closed its Stateful, and takes no more steps."


class Learner(Protocol):
    """All that a server knows of a `Stateful`."""

    def write_some(self, steps: Steps, past_limit: Callable[[], bool]) -> int:
        """Store the first rows, as soon as some may come. Returns how many that was."""

    def end_episodes(self, ends: EpisodeEnds) -> None: ...

    def wake(self) -> None:
        """Make `write_some` ask `past_limit` again."""

    def while_waiting(self) -> None:
        """Whoever waits for a server's thread in this process calls it meanwhile."""


class Client:
    """One connection. Its own thread reads from it; any thread may ask it to stop, or end it."""

    def __init__(self, line: Channel) -> None:
        self.channel, self.lock, self.done = line, threading.RLock(), threading.Event()
        self.token = b""
        self.is_admitted = self.is_hurried = self.has_lost_steps = False
        self.reason_to_stop = ""
        self.silent_since = time.monotonic()  # it is infinite while the learner has the turn

    @property
    def is_gone(self) -> bool:
        with self.lock:
            return self.channel.closed or channel.Watcher(self.channel).has_hung_up()

    def admit(self) -> None:
        with self.lock:
            self.is_admitted = True
            self.confirm()
            if self.reason_to_stop:
                channel.say(self.channel, Answer.STOP, self.reason_to_stop)

    def confirm(self) -> None:
        with self.lock:
            channel.say(self.channel, Answer.DONE)
            self.silent_since = time.monotonic()

    def stop(self, reason: str) -> None:
        """Ask for the steps that the writer has accepted, which then pass the rate limit."""
        with self.lock:
            self.reason_to_stop, self.is_hurried = reason, True
            self.silent_since = max(self.silent_since, time.monotonic())
            if self.is_admitted:
                channel.say(self.channel, Answer.STOP, reason)

    def hang_up(self, reason: str) -> None:
        with self.lock:
            channel.say(self.channel, Answer.FAILED, reason)
            channel.hang_up(self.channel)


@dataclasses.dataclass(eq=False)
class Lease:
    """The right to some rings, which all copies of a writer share."""

    encoding: Encoding
    holder: Client | None = None  # the copy that wrote last
    is_closed: bool = False

    @property
    def rings(self) -> list[int]:
        return self.encoding.env.ravel().tolist()

    @property
    def is_over(self) -> bool:
        return self.is_closed or (self.holder is not None and self.holder.is_gone)


class Server:
    """It hands what its writers send to the `learner`. Its lock is never held meanwhile.

    It opens its socket for the first writer.
    """

    def __init__(self, learner: Learner) -> None:
        self.learner, self.lock, self.numbers = learner, threading.RLock(), itertools.count()
        self.turnstile = threading.Lock()  # so that only one writer competes with the learner
        self.leases: dict[int, Lease] = {}  # by number, until a ring goes to another
        self.latest: dict[int, Client] = {}  # by ring: who writes to it, or is next to
        self.clients: set[Client] = set()
        self.hurried = collections.deque[bytes](maxlen=2**16)  # tokens; one may outrun its writer
        self.threads: list[threading.Thread] = []
        self.folder, self.secret, self.is_closed = "", secrets.token_bytes(32), False

    def writer(self, rules: Rules, env: HostArray, may_wait: bool) -> Writer:
        """`env` has been checked."""
        lease = Lease(Encoding(rules, env))
        if not (rings := set(lease.rings)):
            raise ValueError("A writer needs at least one ring, but env is empty.")
        with self.lock:
            earlier = {n: x for n, x in self.leases.items() if not rings.isdisjoint(x.rings)}
            if taken := [min(rings & {*x.rings}) for x in earlier.values() if not x.is_over]:
                raise ValueError(
                    f"Ring {taken[0]} already has a writer, and two would mix their episodes. Give "
                    "a restarted actor the same writer, or close that one first; one that has not "
                    "yet added is still in use. For more actors, raise num_envs."
                )
            if not self.folder:
                self._listen()
            self.leases = {n: x for n, x in self.leases.items() if n not in earlier}
            self.leases[number := next(self.numbers)] = lease
        address = os.path.join(self.folder, "hub")
        writer = Writer(Ticket(address, self.secret, os.getpid(), number, lease.encoding, may_wait))
        writer._while_waiting = self.learner.while_waiting
        return writer

    def leased_rings(self) -> list[int]:
        """Those that have a writer, or for which a writer's last steps are still to be stored."""
        with self.lock:
            leased = [ring for x in self.leases.values() if not x.is_over for ring in x.rings]
            return leased + self.open_rings()

    def open_rings(self) -> list[int]:
        """Those whose episodes a writer may have left open."""
        with self.lock:
            return sorted(ring for ring, client in self.latest.items() if client in self.clients)

    def close(self, collects: bool) -> int:
        """Stop every writer, and end the threads. Returns how many writers may have lost steps."""
        with self.lock:
            if self.folder and not self.is_closed:
                shutil.rmtree(self.folder, ignore_errors=True)
                while self._accept_one():  # a robot has accepted steps before it is answered
                    pass
                with contextlib.suppress(OSError):
                    self.socket.shutdown(socket.SHUT_RDWR)
            self.is_closed, clients = True, list(self.clients)
        self._stop(clients, _CLOSING, PATIENCE if collects else 0)
        # A thread that is still inside JAX when Python exits would abort the process.
        deadline = time.monotonic() + PATIENCE
        for thread in {*self.threads} - {threading.current_thread()}:
            while thread.is_alive() and time.monotonic() < deadline:
                self.learner.while_waiting()
                thread.join(0.01)
        return sum(client.has_lost_steps for client in clients)

    def _stop(self, clients: Collection[Client], reason: str, patience: float) -> None:
        """Collect the steps that these have accepted. One that stays silent is hung up on."""
        for client in clients:
            client.stop(reason)
        self.learner.wake()
        for client in clients:
            while patience and not client.done.wait(0.01):
                if time.monotonic() > client.silent_since + patience:
                    break
                self.learner.while_waiting()
                for sender in list(SENDERS):
                    let_others_in(sender.changed)
            if not client.done.is_set():
                client.has_lost_steps = True
                client.hang_up(f"{reason} Its last steps may not have been stored.")

    def _listen(self) -> None:
        if not hasattr(socket, "AF_UNIX"):
            raise OSError(
                "Writers need Unix sockets, which Python lacks on this system. Let actors add from "
                "threads, with env=, or use Ray, or run under Linux."
            )
        folder = tempfile.mkdtemp(prefix="jaxreplay-")  # which only this user can enter
        try:
            with channel.NO_FORK:
                address = os.path.join(folder, "hub")
                self.socket = socket.create_server(address, family=socket.AF_UNIX, backlog=4096)
                channel.SOCKETS.add(self.socket)
        except OSError as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise OSError(
                f"The writers' socket cannot be made at {address} ({error.__context__ or error}). "
                "Set TMPDIR to a local folder whose path has at most 80 characters, such as /tmp."
            ) from error
        self.socket.setblocking(False)
        self.folder = folder
        self._start(self._accept)

    def _start(self, target: Callable[..., None], *arguments: object) -> None:
        thread = threading.Thread(
            target=target, args=arguments, name="jaxreplay server", daemon=True
        )
        thread.start()
        self.threads = [*filter(threading.Thread.is_alive, self.threads), thread]

    def _accept(self) -> None:
        while not self.is_closed:
            if connection.wait([self.socket], 0.5):
                self._accept_one()
        with self.lock:
            self.socket.close()

    def _accept_one(self) -> bool:
        with contextlib.suppress(OSError), self.lock, channel.NO_FORK:
            self.clients.add(client := Client(channel.opened(self.socket.accept()[0])))
            self._start(self._serve, client)
            return True
        return False

    def _serve(self, client: Client) -> None:
        try:
            with contextlib.suppress(OSError, EOFError, AuthenticationError):
                connection.deliver_challenge(client.channel, self.secret)
                connection.answer_challenge(client.channel, self.secret)
                number, intent, token = channel.GREETING.unpack(client.channel.recv_bytes())
                if intent == Intent.WRITE:
                    self._store_all(client, number, token)
                else:
                    self._note(number, Intent(intent), token)
                    client.confirm()
                    self.learner.wake()
        finally:
            with self.lock, client.lock:
                self.clients.discard(client)
                client.channel.close()
            client.done.set()

    def _note(self, number: int, intent: Intent, token: bytes) -> None:
        with self.lock:
            if intent is Intent.HURRY:
                self.hurried.append(token)
                for client in self.clients:
                    client.is_hurried |= client.token == token
            elif lease := self.leases.get(number):
                lease.is_closed |= lease.holder is None

    def _admit(self, client: Client, number: int, token: bytes) -> Lease | None:
        """Returns the lease once all that its earlier holders accepted is stored."""
        with self.lock:
            if (lease := self.leases.get(number)) is None:
                client.hang_up(_TAKEN)
                return None
            client.token, client.silent_since = token, math.inf
            client.is_hurried |= token in self.hurried
            earlier = {self.latest[ring] for ring in lease.rings if ring in self.latest}
            self.latest.update(dict.fromkeys(lease.rings, client))
            lease.holder, lease.is_closed = client, False
        if earlier := {other for other in earlier if not other.done.is_set()}:
            self._stop(earlier, _TAKEN, PATIENCE)
        for other in earlier:
            other.done.wait()
        client.admit()
        return lease

    def _store_all(self, client: Client, number: int, token: bytes) -> None:
        if (lease := self._admit(client, number, token)) is None:
            return
        failure = None
        try:
            self._end_episodes(client, lease.encoding)
            while (block := channel.received_block(client.channel)) and block[0] != Message.CLOSE:
                client.silent_since = math.inf
                self._store(client, lease.encoding, *block)
                client.confirm()
        except Exception as error:  # the actor is the one to hear of it
            failure = f"The learner could not store this writer's steps: {error}"
        self._end_episodes(client, lease.encoding)
        with self.lock:
            lease.is_closed |= lease.holder is client
        client.has_lost_steps |= bool(failure)
        client.hang_up(failure) if failure else client.confirm()

    def _store(
        self, client: Client, encoding: Encoding, message: Message, rows: int, data: HostArray
    ) -> None:
        if message is Message.END_EPISODES:
            where = np.reshape(data.reshape(rows, -1).any(0), encoding.rules.num_envs or ())
            return self.learner.end_episodes(EpisodeEnds(encoding.rules.spec, where))
        steps = encoding.decoded(data, rows, message is Message.STEPS_WITH_PRIORITIES)
        while steps.rows:
            with self._turn(client):
                rows = self.learner.write_some(steps, lambda: client.is_hurried)
            steps = steps.sliced(slice(rows, None))

    @contextlib.contextmanager
    def _turn(self, client: Client) -> Iterator[None]:
        """One that is hurried goes ahead, as the writer whose turn it is may wait for ever."""
        has_turn = False
        while not (has_turn or client.is_hurried):
            has_turn = self.turnstile.acquire(timeout=0.1)
        try:
            yield
        finally:
            if has_turn:
                self.turnstile.release()

    def _end_episodes(self, client: Client, encoding: Encoding) -> None:
        client.silent_since = math.inf
        if has_episodes(encoding.rules.spec.step):
            # If the Stateful has been given another example, these episodes are no longer in it.
            with contextlib.suppress(ValueError):
                self.learner.end_episodes(Checker(encoding.rules).end_episodes(None, encoding.env))
        client.silent_since = time.monotonic()
