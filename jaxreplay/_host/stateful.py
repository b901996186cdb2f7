"""A buffer for Python loops. It only joins the layers that this package's docstring describes."""

import copy
import functools
import math
import os
import threading
from typing import Any, Self

import jax
import numpy as np

from jaxreplay._buffer import looking, reading, stats, writing
from jaxreplay._buffer.buffer import Buffer
from jaxreplay._buffer.diagnosis import Examiner
from jaxreplay._buffer.engine import engine_of
from jaxreplay._buffer.methods import BatchSize, ViewChoice, overrides
from jaxreplay._buffer.operation import Operation
from jaxreplay._buffer.sharded import Sharded
from jaxreplay._checkpoint.io import save
from jaxreplay._host.advisor import Advisor, Watch
from jaxreplay._host.delivery import Coming, Delivery, arrived
from jaxreplay._host.drawer import Drawer
from jaxreplay._host.guard import Guard
from jaxreplay._host.intake import Intake
from jaxreplay._host.owner import Owner
from jaxreplay._host.placement import Placement
from jaxreplay._host.queue import Queue
from jaxreplay._host.rate_limit import Gate, RateLimit
from jaxreplay._ops.dtypes import MOST
from jaxreplay._ring import checks
from jaxreplay._ring.checks import Numbers, amounts, flags
from jaxreplay._ring.index import Index
from jaxreplay._ring.settings import check_part, whole
from jaxreplay._ring.state import State
from jaxreplay._ring.types import Array, Batch, PyTree, Scalar, Stats
from jaxreplay._samplers.uniform import Uniform

_ASK_FIRST = "can_sample() says when it is ready."


class Stateful:
    """Owns a buffer's state and a random key, and writes in place.

    It is for Python loops around environments on the host; inside `jit`, use the `Buffer`. Its
    methods are the buffer's, without the state and the key.

    If `add` returns, the step is stored exactly once, whatever is interrupted or raised later and
    however many threads and signal handlers call. Arguments may be reused or donated as soon as a
    call returns. Now and then it runs the checks of `diagnose` on its newest steps, and warns once
    of each fault.

    Args:
        buffer: The `Buffer` or `Sharded` to wrap.
        example: As for `init`.
        seed: For sampling.
        device: Holds the state; by default JAX's first device.
        output: The device or sharding that batches are delivered to. An array that a sharding
            cannot divide goes whole to each of its devices.
        prefetch: Keep this many batches drawn and on their way. They are that many calls old,
            in their steps, priorities and `beta`.
        limit: A `RateLimit`, to keep actor threads and a learner in step.

    Examples:
        >>> replay = jxr.Stateful(jxr.Buffer(4), example=0)
        >>> replay.add(7)
        >>> print(len(replay), replay.sample(3).data)
        1 [7 7 7]
    """

    def __init__(
        self,
        buffer: Buffer | Sharded,
        example: PyTree,
        seed: int = 0,
        *,
        device: Any = None,
        output: Any = None,
        prefetch: int = 0,
        limit: RateLimit | None = None,
    ) -> None:
        engine_of(buffer)
        check_part("limit", limit, RateLimit, "a RateLimit or None")
        placement, prefetch = (
            Placement.checked(buffer, device, output),
            whole("prefetch", prefetch, 0),
        )
        count = int(np.random.SeedSequence(whole("seed", seed, 0)).generate_state(1, "u8")[0])
        self._open(buffer, placement.init(buffer, example), count, placement, prefetch, limit)

    @property
    def buffer(self) -> Buffer | Sharded:
        """Returns what it wraps. Another that fits the state may be assigned; that compiles anew.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4, sampler=jxr.Prioritized()), 0)
            >>> replay.buffer = jxr.Buffer(4, sampler=jxr.Prioritized(beta=1.0))
            >>> replay.buffer.sampler.beta
            1.0
        """
        return self._queue.owner.buffer

    @buffer.setter
    def buffer(self, buffer: Buffer | Sharded) -> None:
        with self._lock, self._guard():
            self._replace(buffer, self._queue.state())

    @property
    def state(self) -> State:
        """Returns the live state, for the pure methods. Assign to it to restore one.

        The next write reuses its memory, so copy it to keep it.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> snapshot = jax.tree.map(jnp.copy, replay.state)
            >>> replay.add(7)
            >>> replay.state = snapshot
            >>> len(replay)
            0
        """
        with self._lock, self._guard():
            return self._queue.state()

    @state.setter
    def state(self, state: State) -> None:
        checks.instance("state", state, State, "what init, add or load returned")
        with self._lock, self._guard():
            state = self._queue.owner.unshared(state)
            self._replace(self.buffer, self._placement.hold(self.buffer, state))
            self._gate.restart(self.__len__)
            self._advisor.check_soon()

    @property
    def key(self) -> Array:
        """Returns the key for the next `sample`, as two uint32. Save it with the state to resume.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> replay.key = jax.random.key(5)
            >>> print(replay.key)
            [0 5]
        """
        return self._drawer.key

    @key.setter
    def key(self, key: Array) -> None:
        words = np.asarray(jax.random.key_data(checks.key(key, "Stateful.key")))
        self._drawer.count = int(words[0]) | int(words[1]) << 32

    def add(
        self,
        step: PyTree,
        where: Numbers | None = None,
        *,
        priority: Numbers | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `Buffer.add`, but it returns nothing.

        Under a rate limit it may wait, and raises `TimeoutError` after `timeout` seconds.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4, num_envs=2), 0)
            >>> replay.add(np.array([7, 8]), where=[True, False])
            >>> len(replay)
            1
        """
        if where is not None or priority is not None:
            where, priority = flags(where), amounts(priority)
        record = self._intake.record(True, (step, priority, where))
        with self._lock:
            count = self._gate.admit(1, where, timeout) if self._gate.is_active else 0
            if record is None:
                self._call(writing.add, step, where, priority)
            else:
                self._queue.put(record)
            if count:
                self._gate.count(added=count)
            (advisor := self._advisor).left -= 1
            if advisor.left <= advisor.overdue:
                advisor.check()

    def extend(
        self,
        steps: PyTree,
        where: Numbers | None = None,
        *,
        priority: Numbers | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `Buffer.extend`, but it returns nothing, and may wait as `add` does.

        The number of steps may differ from call to call: it compiles for only a few lengths.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> replay.extend(np.arange(3))
            >>> len(replay)
            3
        """
        where = flags(where)
        blocks = self._intake.blocks(steps, where, amounts(priority))
        rows = len(jax.tree.leaves(steps)[0]) if blocks else 0
        with self._lock:
            count = self._gate.admit(rows, where, timeout)
            with self._guard():
                for block in blocks:
                    self._queue.call(writing.extend, *self._placement.bring(block))
                self._gate.count(added=count)
            self._advisor.extended(rows)

    def sample(
        self,
        batch_size: BatchSize,
        beta: Scalar | None = None,
        *,
        view: ViewChoice = ...,
        sampler: Uniform | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Returns a `Batch`, as `Buffer.sample` does. If nothing can be drawn, it raises.

        Under a rate limit it waits instead, and raises `TimeoutError` after `timeout` seconds.
        A call with its own `view` or `sampler` is not prefetched.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> replay.extend(np.arange(3))
            >>> replay.sample((2, 8)).data.shape
            (2, 8)
        """
        if checks.is_one_key(batch_size):
            raise TypeError("Stateful owns its key, so call sample(batch_size) without one.")
        shape, parts = checks.batch_shape(batch_size, beta), overrides(view, sampler)
        draw = functools.partial(self._draw, shape, beta, parts)
        with self._lock:
            batch = self._gate.sample(math.prod(shape), timeout, draw)
            if parts:
                self._advisor.look_at(parts.get("view"))
            if self._advisor.left <= 0:
                self._advisor.check()
            if batch is None:
                why = self._advisor.examiner.drought() or "it is empty. Add steps first."
                raise ValueError(f"Cannot sample: {why[0].lower()}{why[1:]} {_ASK_FIRST}")
        return arrived(batch)

    def update_priorities(
        self, index: Index, priority: Numbers, where: Numbers | None = None
    ) -> None:
        """As `Buffer.update_priorities`, but it returns nothing.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4, sampler=jxr.Prioritized()), 0)
            >>> replay.add(7)
            >>> replay.update_priorities(replay.sample(2).index, [-5.0, 2.0])
            >>> print(replay.stats().max_priority)
            5.0
        """
        checks.instance("index", index, Index, "batch.index, or a slice of it")
        if where is not None or type(priority) is not np.ndarray:  # a record copies an array
            priority, where = amounts(priority), flags(where)
        arguments = index, priority, where
        if (record := self._intake.record(False, arguments)) is None:
            return self._call(writing.update_priorities, *arguments)
        with self._lock:
            self._queue.put(record)

    def end_episodes(self, where: Numbers | None = None) -> None:
        """As `Buffer.end_episodes`, but it returns nothing.

        Examples:
            >>> step = jxr.Transition(0.0, 0, 1.0, 0.0, False, False)
            >>> replay = jxr.Stateful(jxr.Buffer(4), step)
            >>> replay.add(step)
            >>> replay.end_episodes()
            >>> print(replay.sample(1).data.truncated)
            [ True]
        """
        self._call(writing.end_episodes, where)

    def rewrite(self, index: Index, values: PyTree, where: Numbers | None = None) -> None:
        """As `Buffer.rewrite`, but it returns nothing.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), {"x": 0, "y": 0})
            >>> replay.add({"x": 1, "y": 2})
            >>> replay.rewrite(replay.locate(-1), {"y": 9})
            >>> print(replay.sample(1).data["y"])
            [9]
        """
        self._call(writing.rewrite, index, values, where)

    def pop(self, length: int) -> tuple[PyTree, Array]:
        """As `Buffer.pop`, but it returns only `(steps, mask)`.

        Under a rate limit it does not wait, and each step that it removes counts as a sampled row.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> replay.extend(np.arange(3))
            >>> print(replay.pop(2)[0], len(replay))
            [0 1] 1
        """
        length = whole("length", length, 1, MOST)
        with self._lock, self._guard():
            # Reading is what can run out of memory, so it comes first and donates nothing.
            steps, mask = jax.block_until_ready(self._fetch(reading.oldest, length=length))
            self._queue.call(writing.pop, length=length)
            self._drawer.forget()
            self._delivery.ahead.clear()
            if self._gate.balance:
                self._gate.count(sampled=int(mask.sum()))
            return steps, mask

    def read(self, index: Index, *, view: ViewChoice = ...) -> Batch:
        """Returns a `Batch` of these steps, as `Buffer.read` does.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> replay.extend(np.arange(3))
            >>> print(replay.read(replay.locate([0, -1]).shift(1)).mask)
            [ True False]
        """
        with self._lock, self._guard():
            batch: Batch = self._fetch(reading.read, index, self.key, changes=overrides(view))
            self._drawer.advance()
            self._advisor.look_at(overrides(view).get("view"))
            return batch

    def locate(self, position: Numbers, env: Numbers | None = None) -> Index:
        """Returns an `Index` of the steps at these positions, as `Buffer.locate` does.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> replay.extend(np.arange(3))
            >>> print(replay.read(replay.locate([0, -1])).data)
            [0 2]
        """
        return self._fetch(reading.locate, position, env)

    def extent(self, index: Index) -> tuple[Array, Array]:
        """Returns `(before, after)`, as `Buffer.extent` does.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> replay.extend(np.arange(3))
            >>> print(*replay.extent(replay.locate([0, -1])))
            [0 2] [2 0]
        """
        return self._fetch(reading.extent, index)

    def can_sample(self, min_size: float = 1) -> bool:
        """Returns whether at least `min_size` steps can be drawn.

        Examples:
            >>> jxr.Stateful(jxr.Buffer(4), 0).can_sample()
            False
        """
        return bool(self._call(stats.can_sample, min_size))

    def can_add(self, time: int = 1) -> bool:
        """Returns whether `time` more steps fit in every ring, as `Buffer.can_add` does.

        Examples:
            >>> jxr.Stateful(jxr.Buffer(4), 0).can_add(5)
            False
        """
        return bool(self._call(stats.can_add, time))

    def contents(self) -> tuple[PyTree, Array]:
        """Returns `(steps, mask)` of all that is held, as `Buffer.contents` does.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> replay.add(7)
            >>> print(*replay.contents())
            [7 0 0 0] [ True False False False]
        """
        return jax.block_until_ready(self._call(reading.contents))

    def stats(self) -> Stats:
        """Returns `Stats`, as `Buffer.stats` does.

        Examples:
            >>> print(jxr.Stateful(jxr.Buffer(4), 0).stats().is_full)
            False
        """
        return self._call(stats.stats)

    def summary(self) -> dict[str, float]:
        """Returns the dict of `Buffer.summary`, as Python numbers.

        Examples:
            >>> jxr.Stateful(jxr.Buffer(4), 0).summary()["drawable"]
            0
        """
        return {name: x.item() for name, x in jax.device_get(self._call(looking.summary)).items()}

    def inspect(self, index: Index) -> dict[str, Array]:
        """Returns each step's `priority`, `probability`, `age` and `env`, as `Buffer.inspect` does.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> replay.extend(np.arange(3))
            >>> print(replay.inspect(replay.locate([0, -1]))["age"])
            [2 0]
        """
        return self._fetch(looking.inspect, index)

    def diagnose(self) -> list[str]:
        """Returns a sentence for each fault in what is held, as `jaxreplay.diagnose` does.

        Other threads may go on adding while it reads.

        Examples:
            >>> jxr.Stateful(jxr.Buffer(4), 0).diagnose()
            []
        """
        return self._advisor.examiner.everything()

    def __len__(self) -> int:
        return int(self._call(stats.size))

    def save(self, path: str | os.PathLike[str]) -> None:
        """`jaxreplay.save` of its state. It returns nothing, once the checkpoint is on the disk.

        Other threads' calls and signal handlers wait until then, but Ctrl-C interrupts it.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> replay.add(7)
            >>> replay.save("replay")
            >>> replay.state = jxr.load("replay", replay.buffer, 0)
        """
        with self._lock, self._guard(allow_ctrl_c=True):
            save(path, self.buffer, self.state)

    def close(self) -> None:
        """Make `add`, `extend` and `sample` raise `RuntimeError`, also where they now wait.

        It ends the prefetching thread, and returns nothing. What is stored can still be read and
        saved. Leaving a `with` block calls it.

        Examples:
            >>> with jxr.Stateful(jxr.Buffer(4), 0) as replay:
            ...     replay.add(7)
            >>> len(replay)
            1
        """
        with self._lock:
            self._gate.close()
            self._delivery.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """Earlier releases pickled this same dict, so its keys and their meanings are fixed."""
        with self._lock, self._guard():
            return {
                "opening": (self._placement, self._delivery.prefetch, None),
                "buffer": self.buffer,
                "state": self._placement.on_host(self._queue.state()),
                "ahead": (self._delivery.shape, list(map(arrived, self._delivery.ahead))),
                "rest": copy.deepcopy(
                    (self._drawer.count, self._gate.balance, self._advisor.watch)
                ),
            }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        buffer, (count, balance, watch) = saved["buffer"], saved["rest"]
        self._open(
            buffer, saved["opening"][0].hold(buffer, saved["state"]), count, *saved["opening"]
        )
        self._gate.adopt(balance)
        self._advisor: Advisor = Advisor(watch, self._advisor.examiner)
        self._delivery.shape, ahead = saved["ahead"]
        self._delivery.ahead.extend(map(self._delivery.now, ahead))

    def _open(
        self,
        buffer: Buffer | Sharded,
        state: State,
        count: int,
        placement: Placement,
        prefetch: int,
        limit: RateLimit | None,
    ) -> None:
        # The lock is re-entrant, so that a signal's handler can call. Each `with` takes it
        # directly, because an interrupt could cut short a context manager written in Python.
        self._lock, self._guard, self._placement = threading.RLock(), Guard(), placement
        self._queue = Queue(Owner(buffer, state, may_block=not prefetch), self._guard)
        self._drawer, self._delivery = (
            Drawer(self._queue, count),
            Delivery(placement.output, prefetch),
        )
        can_draw = self._guard.around(self._drawer.can_draw)
        self._gate = Gate(self._lock, limit, engine_of(buffer).parts.envs, can_draw)
        self._replace(buffer, state)

    def _replace(self, buffer: Buffer | Sharded, state: State) -> None:
        jax.eval_shape(buffer.size, state)  # refuses a state that does not fit
        queue, spec, parts = self._queue, state.layout.value.spec, engine_of(buffer).parts
        is_alike = hasattr(self, "_intake") and spec == self._intake.spec
        watch = self._advisor.watch if is_alike else Watch()
        queue.owner.take(buffer, state)
        queue.records.clear()
        self._intake: Intake = Intake(buffer, state, queue.owner.platform == "cpu")
        run = functools.partial(_call_on, self._lock, self._guard, queue)
        self._advisor = Advisor(watch, Examiner(parts, spec, run))
        self._drawer.forget()
        self._delivery.ahead.clear()

    def _call(self, operation: Operation, *arguments: Any, **static: Any) -> Any:
        arguments = self._intake.checked(operation, arguments)
        with self._lock, self._guard():
            return self._queue.call(operation, *self._placement.bring(arguments), **static)

    def _fetch(self, operation: Operation, *arguments: Any, **static: Any) -> Any:
        """`_call`, for results that go where batches go."""
        with self._lock, self._guard():
            return self._delivery.now(self._call(operation, *arguments, **static))

    def _draw(self, shape: tuple[int, ...], beta: Any, parts: dict[str, Any]) -> Coming | None:
        with self._guard():
            if self._delivery.prefetch and not parts:
                return self._delivery.next(shape, lambda: self._drawer.draw(shape, beta, {}))
            batch = self._drawer.draw(shape, beta, parts and self._placement.bring(parts))
            return batch and self._delivery.now(batch)


def _call_on(lock: Any, guard: Guard, queue: Queue, *call: Any, **static: Any) -> Any:
    """`Stateful._call` for the advisor. As a method, it would keep a dropped buffer in memory."""
    with lock, guard():
        return queue.call(*call, **static)
