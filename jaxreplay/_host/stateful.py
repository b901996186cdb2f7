"""A buffer for Python loops."""

import copy
import functools
import math
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from jaxreplay._checkpoint.io import save
from jaxreplay._core import checks
from jaxreplay._core.buffer import Buffer
from jaxreplay._core.checks import Numbers, detached
from jaxreplay._core.engine import engine_of
from jaxreplay._core.index import Index
from jaxreplay._core.methods import BatchSize, ViewChoice, sample_options, shortfall
from jaxreplay._core.settings import check_part, whole
from jaxreplay._core.state import State
from jaxreplay._core.types import Array, Batch, PyTree, Scalar, Stats
from jaxreplay._host.delivery import Delivery, arrived
from jaxreplay._host.intake import Intake
from jaxreplay._host.owner import Owner
from jaxreplay._host.placement import Placement
from jaxreplay._host.rate_limit import Gate, RateLimit
from jaxreplay._host.watch import Watch
from jaxreplay._samplers.base import GoalSampler
from jaxreplay._samplers.uniform import Uniform
from jaxreplay._wrappers.sharded import Sharded


class Stateful:
    """Owns a buffer's state and a random key, and writes in place.

    It is for Python loops around environments on the host; inside `jit`, use the `Buffer`. Its
    methods are the buffer's, without the state and the key.

    If `add` returns, the step is stored exactly once, whatever is interrupted or raised later and
    however many threads call. Arguments may be reused or donated as soon as a call returns.

    Args:
        buffer: The `Buffer` or `Sharded` to wrap.
        example: As for `init`.
        seed: For sampling.
        device: Holds the state; by default JAX's first device.
        output: The device or sharding that batches are delivered to.
        prefetch: Keep this many batches drawn and on their way. They are that many calls old,
            in their steps, priorities and `beta`.
        limit: A `RateLimit`, to keep actor threads and a learner in step.
    """

    _owner: Owner
    _intake: Intake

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
        self._open(Placement.checked(buffer, device, output), whole("prefetch", prefetch, 0), limit)
        # Sampling hashes the key, so counting on from it gives fresh bits.
        self._key = int(np.random.SeedSequence(whole("seed", seed, 0)).generate_state(1, "u8")[0])
        self._own(buffer, self._placement.init(buffer, example))
        self._watch = Watch(self._intake.spec.step, self._intake.parts.num_envs)

    @property
    def buffer(self) -> Buffer | Sharded:
        """What it wraps. Another one that fits the state may be assigned; that compiles anew."""
        return self._owner.buffer

    @buffer.setter
    def buffer(self, buffer: Buffer | Sharded) -> None:
        with self._lock:
            self._own(buffer, self.state)

    @property
    def state(self) -> State:
        """The live state, for the pure methods. Assign to it to restore one.

        The next write reuses its memory; `jax.tree.map(jnp.copy, replay.state)` keeps a snapshot.
        """
        return self._read(lambda state: state)

    @state.setter
    def state(self, state: State) -> None:
        with self._lock:
            checks.instance("state", state, State, "what init, add or load returned")
            self._own(self.buffer, self._placement.hold(self._owner.unshared(state)))
            self._gate.restart(len(self) if self._gate.balance else 0)

    @property
    def key(self) -> Array:
        """The key for the next `sample`, as two uint32. Save it with the state to resume."""
        return jax.device_put(np.array([self._key & 0xFFFFFFFF, self._key >> 32], np.uint32))

    @key.setter
    def key(self, key: Array) -> None:
        words = np.asarray(jax.random.key_data(checks.key(key, "Stateful.key")))
        self._key = int(words[0]) | int(words[1]) << 32

    def add(
        self,
        step: PyTree,
        where: Numbers | None = None,
        *,
        priority: Numbers | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `Buffer.add`. A rate limit makes it wait, or raise `TimeoutError` at `timeout`."""
        if where is not None or priority is not None:
            where, priority = detached(where), detached(priority)
        record = self._intake.record("add", (step, priority, where))
        with self._lock:
            steps = self._admit(1, where, timeout) if self._gate.balance or self._gate.closed else 0
            if record is not None:
                self._owner.stage(record)
            else:
                self._write("add", (self._intake.own(step), where, priority))
            self._until_check -= 1
            if steps or self._until_check <= 0:
                self._added(steps)
            if self._watch.evidence and (record is not None or self._looks_at(step, where)):
                self._warn(self._watch.see(step, where))

    def extend(
        self,
        steps: PyTree,
        where: Numbers | None = None,
        *,
        priority: Numbers | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `Buffer.extend` and `add`. Lengths may vary: it compiles for only a few."""
        where = detached(where)
        blocks = self._intake.blocks(steps, where, detached(priority))
        rows = len(jax.tree.leaves(steps)[0]) if blocks else 0
        with self._lock:
            count = self._admit(rows, where, timeout)
            self._write("extend", *blocks)
            self._watch.final.clear()
            self._until_check -= rows
            self._added(count)

    def sample(
        self,
        batch_size: BatchSize,
        beta: Scalar | None = None,
        *,
        view: ViewChoice = ...,
        sampler: Uniform | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """As `Buffer.sample`, but it raises `ValueError` if nothing can be drawn.

        Under a rate limit it waits, or raises `TimeoutError` after `timeout` seconds. A call with
        its own `view` or `sampler` is not prefetched.
        """
        if checks.is_one_key(batch_size):
            raise TypeError("Stateful owns its key, so call sample(batch_size) without one.")
        shape, options = checks.batch_shape(batch_size, beta), sample_options(view, sampler)
        rows = math.prod(shape)
        with self._lock:
            self._gate.before_sample(rows, timeout)
            if self._delivery.prefetch and not options:
                batch = self._delivery.next(shape, lambda: self._draw(shape, beta, {}))
            else:
                batch = self._delivery.now(self._draw(shape, beta, options))
            self._gate.count(sampled=rows)
        return arrived(batch)

    def update_priorities(
        self, index: Index, priority: Numbers, where: Numbers | None = None
    ) -> None:
        """As `Buffer.update_priorities`."""
        checks.instance("index", index, Index, "batch.index, or a slice of it")
        arguments = index, detached(priority), detached(where)
        record = self._intake.record("update_priorities", arguments)
        with self._lock:
            if record is None:
                self._write("update_priorities", (checks.index(index), *arguments[1:]))
            else:
                self._owner.stage(record)

    def end_episodes(self, where: Numbers | None = None) -> None:
        """As `Buffer.end_episodes`."""
        self._write("end_episodes", (detached(where),))

    def rewrite(self, index: Index, values: PyTree, where: Numbers | None = None) -> None:
        """As `Buffer.rewrite`."""
        self._write("rewrite", (checks.index(index), self._intake.own(values), detached(where)))

    def pop(self, length: int) -> tuple[PyTree, Array]:
        """As `Buffer.pop`; returns `(steps, mask)`."""
        length = whole("length", length, 1)
        with self._lock:
            # Reading is what can run out of memory, so it comes first and donates nothing.
            oldest = jax.block_until_ready(self._read(_oldest, self.buffer, length))
            oldest = self._delivery.now(oldest)
            self._has_steps = False
            self._delivery.ahead.clear()
            self._owner.write("pop", [()], length)
            return oldest

    def read(self, index: Index, *, view: ViewChoice = ...) -> Batch:
        """As `Buffer.read`."""
        with self._lock:
            key, index = self._placement.bring((self.key, index))
            batch = self._read(self.buffer.read, index, view=view, key=key)
            self._key = (self._key + 1) % 2**64
        return self._delivery.now(batch)

    def locate(self, position: Numbers, env: Numbers | None = None) -> Index:
        """As `Buffer.locate`."""
        arguments = self._placement.bring((detached(position), detached(env)))
        return self._delivery.now(self._read(self.buffer.locate, *arguments))

    def extent(self, index: Index) -> tuple[Array, Array]:
        """As `Buffer.extent`."""
        return self._delivery.now(self._read(self.buffer.extent, self._placement.bring(index)))

    def can_sample(self, min_size: float = 1) -> bool:
        """As `Buffer.can_sample`."""
        return bool(self._read(self.buffer.can_sample, min_size))

    def can_add(self, time: int = 1) -> bool:
        """As `Buffer.can_add`."""
        return bool(self._read(self.buffer.can_add, time))

    def contents(self) -> tuple[PyTree, Array]:
        """As `Buffer.contents`."""
        return jax.block_until_ready(self._read(self.buffer.contents))

    def stats(self) -> Stats:
        """As `Buffer.stats`."""
        return self._read(self.buffer.stats)

    def __len__(self) -> int:
        return int(self._read(self.buffer.size))

    def save(self, path: str | os.PathLike[str]) -> None:
        """`jaxreplay.save` of its state, while other threads' calls wait."""
        with self._lock:
            save(path, self.buffer, self.state)

    def close(self) -> None:
        """Make `add`, `extend` and `sample` raise `RuntimeError`, also where they now wait.

        It ends the prefetching thread. What is stored can still be read and saved.
        """
        with self._lock:
            self._gate.close()
            self._delivery.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            ahead = [arrived(batch) for batch in self._delivery.ahead]
            return {
                "opening": (self._placement, self._delivery.prefetch, None),
                "buffer": self.buffer,
                "state": self._read(lambda state: jax.tree.map(np.array, state)),
                "ahead": (self._delivery.kind, ahead),
                "rest": copy.deepcopy((self._key, self._gate.balance, self._watch)),
            }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._open(*saved["opening"])
        self._own(saved["buffer"], self._placement.hold(saved["state"]))
        self._key, self._gate.balance, self._watch = saved["rest"]
        self._delivery.kind, ahead = saved["ahead"]
        self._delivery.ahead.extend(map(self._delivery.now, ahead))

    def _open(self, placement: Placement, prefetch: int, limit: RateLimit | None) -> None:
        # Re-entrant, so that a signal's handler can save. `with` must take the lock itself: the
        # condition's `__enter__` is Python code, which an interrupt can cut short.
        self._lock = threading.RLock()
        self._gate = Gate(self._lock, limit)
        self._placement, self._delivery = placement, Delivery(placement.output, prefetch)

    def _own(self, buffer: Buffer | Sharded, state: State) -> None:
        parts, previous = engine_of(buffer).parts, getattr(self, "_owner", None)
        jax.eval_shape(buffer.size, state)  # refuses a state that does not fit
        if previous and (spec := state.layout.value.spec) != self._intake.spec:
            self._watch = Watch(spec.step, parts.num_envs)
        owner = Owner(buffer, state, previous, may_block=not self._delivery.prefetch)
        self._intake, self._owner = Intake(buffer, state, owner.platform == "cpu"), owner
        self._delivery.ahead.clear()
        # Asking whether it is empty waits for the device, so ask only while it still could be.
        withholds = parts.steps(state).withholds
        shrinks = isinstance(parts.sampler, GoalSampler) or state.queue is not None
        self._may_run_dry = shrinks or (withholds and parts.storage.can_evict)
        self._has_steps = False
        self._until_check = parts.length // 8 if parts.storage.can_evict else math.inf

    def _read(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with self._lock:
            return self._owner.read(function, *arguments, **options)

    def _write(self, method: str, *calls: tuple[Any, ...]) -> None:
        checks.untraced(calls)
        with self._lock:
            self._owner.write(method, self._placement.bring(list(calls)))

    def _draw(self, shape: tuple[int, ...], beta: Scalar | None, options: dict[str, Any]) -> Batch:
        batch = self._owner.sample(self._key, shape, beta, self._placement.bring(options))
        if self._may_run_dry or not self._has_steps:
            if not (batch.mask.any() or self.can_sample()):
                why = "it is empty"
                if len(self):
                    why = f"its {len(self)} steps wait for the delay, a start or an episode's end"
                raise ValueError(f"Cannot sample: {why}. Add steps until can_sample() is true.")
            self._has_steps = True
        self._key = (self._key + 1) % 2**64
        return batch

    def _admit(self, rows: int, where: Any, timeout: float | None) -> int:
        """Wait until these rows may be added. Returns how many steps they are."""
        steps = 0
        if self._gate.balance:
            steps = rows * self._intake.parts.envs if where is None else int((where != 0).sum())
        self._gate.before_add(steps, timeout)
        return steps

    def _added(self, steps: int) -> None:
        self._gate.count(added=steps)
        if self._until_check <= 0:
            warning = self._read(lambda state: shortfall(self.buffer, state))
            self._until_check = math.inf if warning else self._intake.parts.length // 8
            self._warn(warning, stacklevel=4)

    def _looks_at(self, step: PyTree, where: Any) -> bool:
        """Reading a step back from its device waits for it, so only the first are watched."""
        return self._watch.studies and self._intake.can_read((step, where))

    def _warn(self, warning: str | None, stacklevel: int = 3) -> None:
        if warning:
            warnings.warn(warning, stacklevel=stacklevel)


@functools.partial(jax.jit, static_argnums=2)
def _oldest(state: State, buffer: Buffer | Sharded, length: int) -> Any:
    return buffer.pop(state, length)[1:]
