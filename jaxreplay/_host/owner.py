"""The one place where a state is donated and replaced."""

import contextlib
import functools
import struct
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreplay._core import checks
from jaxreplay._core.buffer import Buffer
from jaxreplay._core.state import State
from jaxreplay._core.types import Array, Batch, PyTree
from jaxreplay._host.signals import SignalsHeld
from jaxreplay._host.staging import Record, groups
from jaxreplay._ops.compat import current_trace, small_program_options
from jaxreplay._wrappers.sharded import Sharded

# A call that donates the state and then runs out of memory takes the state with it. So only a
# batch of at most this many bytes is drawn in the same call as the writes before it.
_SMALL_BATCH = 2**22
_ONE_THREAD = 2**18  # bytes; on CPU, more threads cost a smaller batch more than they save

_OWNERS: "weakref.WeakSet[Owner]" = weakref.WeakSet()
_OWNERS_LOCK = threading.RLock()


class Owner:
    """Holds a state, and the writes that wait for it. The caller keeps other threads out.

    Whatever is raised at whatever moment, the two together hold each write once.
    """

    state: State

    def __init__(self, buffer: Buffer | Sharded, state: State, previous: "Owner | None") -> None:
        self.buffer, self.state = buffer, state
        self.platform = next(iter(state.ring.head.devices())).platform
        self.waiting: list[Record] = []
        self.trace = current_trace()
        self.programs: dict[Any, Any] = {}
        self.batch_bytes: dict[Any, int] = {}
        if previous and previous.buffer is buffer:
            self.programs = previous.programs
        with _OWNERS_LOCK:
            _OWNERS.add(self)

    def unshared(self, state: State) -> State:
        """A copy if another owner holds this state, as its next write would delete it."""
        with _OWNERS_LOCK:
            heads = [other.state.ring.head for other in _OWNERS if other is not self]
        is_shared = any(head is state.ring.head for head in heads)
        return jax.tree.map(jnp.copy, state) if is_shared else state

    def stage(self, record: Record) -> None:
        """What waits is at most an update and one group of adds, which is one call's work."""
        waiting, form = self.waiting, record[0]
        if waiting and not (
            form.method == "add"
            and (len(waiting) < form.most or waiting[-form.most][0] is not form)
            and (waiting[-1][0] is form or waiting[-1][0].method != "add")
        ):
            self.read(lambda _: None)
        waiting.append(record)

    def read(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with self._undisturbed():
            self._flush()
            with _expected():
                return function(self.state, *arguments, **options)

    def write(self, method: str, calls: list[tuple[Any, ...]], *static: Any) -> None:
        """Run one of the buffer's methods in place, once for each of the `calls`."""
        if self.platform == "cpu":  # a failed computation raises here, and spoils no state
            jax.block_until_ready(calls)
        if (program := self.programs.get((method, static))) is None:
            function = functools.partial(_call, self.buffer, method, static)
            program = self.programs[method, static] = jax.jit(function, donate_argnums=0)
        with self._undisturbed():
            self._flush()
            for arguments in calls:
                with _expected():
                    self.state = program(self.state, *arguments)

    def sample(self, key: int, shape: tuple[int, ...], beta: Any, options: dict[str, Any]) -> Batch:
        draw = shape, beta is not None, jax.tree.structure(options) if options else None
        is_new = draw not in self.batch_bytes
        words = struct.pack("=IIf", key & 0xFFFFFFFF, key >> 32, 0 if beta is None else beta)
        with self._undisturbed():
            size = self._measure(shape, options) if is_new else self.batch_bytes[draw]
            if size > _SMALL_BATCH:
                self._flush()
            batch: Batch = self._run((*draw, size <= _ONE_THREAD), words, options)
        if is_new:  # so that running out of memory raises here
            jax.block_until_ready(batch)
            self.batch_bytes[draw] = size
        return batch

    def _undisturbed(self) -> SignalsHeld:
        if current_trace() != self.trace:  # the state would become a tracer
            raise TypeError(checks.NOT_IN_JIT)
        return SignalsHeld()

    def _flush(self) -> None:
        if self.waiting:
            self._run(None, b"", {})

    def _run(self, draw: Any, words: bytes, options: dict[str, Any]) -> Any:
        """One call: all that waits, and then a draw, if any."""
        writes = groups(self.waiting)
        kinds = tuple([group.kind for group in writes])
        if (program := self.programs.get((kinds, draw))) is None:
            program = self.programs[kinds, draw] = jax.jit(
                functools.partial(_cycle, self.buffer, kinds, draw),
                donate_argnums=(0,) if writes else (),
                compiler_options=small_program_options(self.platform)
                if not draw or draw[-1]
                else None,
            )
        joined = np.frombuffer(b"".join([*[group.words for group in writes], words]), np.uint32)
        with _expected():
            state, batch = program(self.state, joined, [group.large for group in writes], options)
        if writes:
            self.state = state
            self.waiting.clear()
        return batch

    def _measure(self, shape: tuple[int, ...], options: dict[str, Any]) -> int:
        def sample(state: State, key: Array, options: dict[str, Any]) -> Batch:
            return self.buffer.sample(state, key, shape, **options)

        batch = jax.eval_shape(sample, self.state, np.zeros(2, np.uint32), options)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(batch))


def _expected() -> contextlib.AbstractContextManager[Any]:
    """Steps are meant to move to the device, also under JAX's transfer guard, and may hold NaN.

    JAX's checks for that raise after the call, when its state has already been donated.
    """
    moving = jax.transfer_guard_host_to_device("allow")
    if not (jax.debug_nans.value or jax.debug_infs.value):
        return moving
    with contextlib.ExitStack() as stack:
        for context in (moving, jax.debug_nans(False), jax.debug_infs(False)):
            stack.enter_context(context)
        return stack.pop_all()


def _call(buffer: Any, method: str, static: tuple[Any, ...], state: State, *arguments: Any) -> Any:
    if method in ("add", "extend"):
        return getattr(buffer, method)(state, *arguments[:2], priority=arguments[2])
    result = getattr(buffer, method)(state, *arguments, *static)
    return result if isinstance(result, State) else result[0]


def _cycle(
    buffer: Buffer | Sharded,
    kinds: tuple[Any, ...],
    draw: Any,
    state: State,
    words: Array,
    large: list[tuple[Array, ...]],
    options: dict[str, PyTree],
) -> tuple[State | None, Batch | None]:
    for (form, rows), arrays in zip(kinds, large, strict=True):
        mine, words = words[: rows * form.width], words[rows * form.width :]
        arguments = form.unpack(mine.reshape(rows, form.width), arrays)
        if form.method == "add":
            steps, priority, where = arguments
            state = buffer.extend(state, steps, where, priority=priority)
        else:
            state = buffer.update_priorities(state, *jax.tree.map(lambda x: x[0], arguments))
    batch = None
    if draw:
        beta = lax.bitcast_convert_type(words[2], jnp.float32) if draw[1] else None
        batch = buffer.sample(state, words[:2], draw[0], beta, **options)
    return state if kinds else None, batch
