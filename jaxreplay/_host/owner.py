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
from jaxreplay._host.staging import Group, Record, joined
from jaxreplay._ops import inline
from jaxreplay._ops.compat import current_trace, small_program_options
from jaxreplay._wrappers.sharded import Sharded

# A call that donates the state and then runs out of memory takes the state with it. So only a
# batch of at most this many bytes is drawn in the same call as the writes before it. On CPU, it
# is also drawn on one thread.
_SMALL_BATCH = 2**22
_ONE = struct.pack("=I", 1)
_AS_IT_IS = contextlib.nullcontext()

_OWNERS: "weakref.WeakSet[Owner]" = weakref.WeakSet()
_OWNERS_LOCK = threading.RLock()


class Owner:
    """Holds a state, and the writes that wait for it. The caller keeps other threads out.

    Whatever is raised at whatever moment, the two together hold each write once.
    """

    def __init__(
        self, buffer: Buffer | Sharded, state: State, previous: "Owner | None", may_block: bool
    ) -> None:
        self.buffer, self.may_block = buffer, may_block
        self.leaves = jax.tree.leaves(state)  # a list passes through jit faster
        self.structure: Any = jax.tree.structure(state)
        self.platform = next(iter(state.ring.head.devices())).platform
        self.waiting: list[Record] = []
        self.trace = current_trace()
        self.programs: dict[Any, Any] = {}
        self.batch_bytes: dict[Any, int] = {}
        if previous and previous.buffer is buffer and previous.structure == self.structure:
            self.programs = previous.programs
        with _OWNERS_LOCK:
            _OWNERS.add(self)

    @property
    def state(self) -> State:
        state: State = self.structure.unflatten(self.leaves)
        return state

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
                    self.leaves = jax.tree.leaves(program(self.state, *arguments))

    def sample(self, key: int, shape: tuple[int, ...], beta: Any, options: dict[str, Any]) -> Batch:
        draw = shape, beta is not None, jax.tree.structure(options) if options else None
        is_new = draw not in self.batch_bytes
        words = struct.pack("=IIf", key & 0xFFFFFFFF, key >> 32, 0 if beta is None else beta)
        with self._undisturbed():
            size = self._measure(shape, options) if is_new else self.batch_bytes[draw]
            if size > _SMALL_BATCH:
                self._flush()
            batch: Batch = self._run((*draw, size <= _SMALL_BATCH), words, options)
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

    def _run(self, draw: Any, tail: bytes, options: dict[str, Any]) -> Any:
        """One call: all that waits, and then a draw, if any."""
        groups, words, large = joined(self.waiting, tail + _ONE)
        if (program := self.programs.get((groups, draw))) is None:
            program = self.programs[groups, draw] = self._program(groups, draw)
        with _expected():
            leaves, batch = program(self.leaves, words, large, options)
        if groups:
            self.leaves = leaves
            self.waiting.clear()
        return batch

    def _program(self, groups: tuple[Group, ...], draw: Any) -> Any:
        options = small_program_options(self.platform) if not draw or draw[-1] else None
        is_inline = bool(options) and self.may_block and isinstance(self.buffer, Buffer)
        cycle = functools.partial(_cycle, self.buffer, self.structure, groups, draw, is_inline)
        return jax.jit(cycle, donate_argnums=(0,) if groups else (), compiler_options=options)

    def _measure(self, shape: tuple[int, ...], options: dict[str, Any]) -> int:
        def sample(state: State, key: Array, options: dict[str, Any]) -> Batch:
            return self.buffer.sample(state, key, shape, **options)

        batch = jax.eval_shape(sample, self.state, np.zeros(2, np.uint32), options)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(batch))


def _expected() -> contextlib.AbstractContextManager[Any]:
    """Steps are meant to move to the device, also under JAX's transfer guard, and may hold NaN.

    JAX's checks for that raise after the call, when its state has already been donated.
    """
    guard = jax.transfer_guard_host_to_device
    if not (guard.value or jax.debug_nans.value or jax.debug_infs.value):
        return _AS_IT_IS
    with contextlib.ExitStack() as stack:
        for context in (guard("allow"), jax.debug_nans(False), jax.debug_infs(False)):
            stack.enter_context(context)
        return stack.pop_all()


def _call(buffer: Any, method: str, static: tuple[Any, ...], state: State, *arguments: Any) -> Any:
    if method in ("add", "extend"):
        return getattr(buffer, method)(state, *arguments[:2], priority=arguments[2])
    result = getattr(buffer, method)(state, *arguments, *static)
    return result if isinstance(result, State) else result[0]


def _cycle(
    buffer: Buffer | Sharded,
    structure: Any,
    groups: tuple[Group, ...],
    draw: Any,
    is_inline: bool,
    leaves: list[Array],
    words: Array,
    large: list[tuple[Array, ...]],
    options: dict[str, PyTree],
) -> tuple[list[Array] | None, Batch | None]:
    """`words` are those of each group, then the key and beta of a draw, and last a 1."""

    def write(state: State) -> State:
        rest = words
        for (form, rows), arrays in zip(groups, large, strict=True):
            mine, rest = rest[: rows * form.width], rest[rows * form.width :]
            arguments = form.unpack(mine.reshape(rows, form.width), arrays)
            if form.method == "add":
                steps, priority, where = arguments
                state = buffer.extend(state, steps, where, priority=priority)
            else:
                state = buffer.update_priorities(state, *jax.tree.map(lambda x: x[0], arguments))
        return state

    def sample() -> Batch:
        beta = lax.bitcast_convert_type(words[-2], jnp.float32) if draw[1] else None
        return buffer.sample(state, words[-4:-2], draw[0], beta, **options)

    state = structure.unflatten(leaves)
    if is_inline:
        one = inline.undispatched(words[-1])
        state = inline.changed(one, write, state) if groups else state
        batch = draw and inline.made(one, sample)
    else:
        state = write(state)
        batch = draw and sample()
    return jax.tree.leaves(state) if groups else None, batch
