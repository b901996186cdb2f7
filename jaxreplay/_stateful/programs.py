"""The compiled programs that a `Store` runs on its state. Those that write donate it.

The usual one is a *cycle*: it makes the waiting writes and then draws a batch, in one call to JAX.
Compiling one takes as long as thousands of calls. So a call first borrows a cycle that does more
than it needs, with blank writes or a batch that is dropped. It gets its own only if it keeps
coming. Either way, the state and the batch are the same. Without borrowing, the small case of
`benchmarks/startup.py` takes about 1.5 times as long.
"""

import bisect
import collections
import functools
import struct
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreplay._buffer import reading
from jaxreplay._buffer.checked import Steps
from jaxreplay._buffer.methods import Overrides, draw
from jaxreplay._buffer.operation import engine_of
from jaxreplay._buffer.sharded import AnyBuffer, Sharded
from jaxreplay._ops.compat import program_options
from jaxreplay._ops.devices import Device
from jaxreplay._ops.dtypes import Structure, from_plain, is_key
from jaxreplay._ops.platform import shares_memory_with_host
from jaxreplay._ring.index import Index
from jaxreplay._ring.state import State
from jaxreplay._ring.types import Array, Batch, PyTree, Scalar
from jaxreplay._stateful.records import GROUPS, Record, RecordLayout, joined, update_layout

PATIENCE = 2000  # calls that may borrow; by then, that has cost about as much as compiling does
_ROWS_PER_CALL = 32  # this many blank rows cost about as much as a call


class Signature(NamedTuple):
    """What a draw is compiled for."""

    shape: tuple[int, ...]
    has_beta: bool
    # Their structure, if there are any. It lies in a tuple since comparing it with None raises.
    overrides: tuple[Any, ...]


class Plan(NamedTuple):
    """What a cycle does, in this order. `None` leaves a stage out."""

    update: RecordLayout | None = None
    add: RecordLayout | None = None
    rows: int = 0  # of adds, after padding
    draw: Signature | None = None

    @property
    def writes(self) -> bool:
        return bool(self.update or self.add)

    @property
    def first_stage(self) -> "Plan":
        if self.update:
            return Plan(self.update)
        return self._replace(draw=None) if self.add else self

    def covers(self, wanted: "Plan") -> bool:
        can_drop_batch = not wanted.draw and not (self.draw and self.draw.overrides)
        return (
            wanted.update in (None, self.update)
            and wanted.add in (None, self.add)
            and wanted.rows <= self.rows
            and (wanted.draw == self.draw or can_drop_batch)
        )


@functools.lru_cache(64)
def plan_of(first: RecordLayout, last: RecordLayout, records: int, draw: Signature | None) -> Plan:
    """For records of which only the first may be an update, and the rest are adds of one layout."""
    update = None if first.is_add or not records else first
    if not (adds := records - bool(update)):
        return Plan(update, draw=draw)
    return Plan(update, last, GROUPS[bisect.bisect_left(GROUPS, adds)], draw)


class Planner:
    """For the plans that have no cycle of their own yet."""

    def __init__(self, envs: int) -> None:
        # Agents usually learn after four steps of one environment, or after each step of several.
        self.usual_rows = 4 if envs == 1 else 1
        self.borrowed = collections.Counter[Plan]()
        self.newest_add: RecordLayout | None = None

    def choose(
        self, wanted: Plan, compiled: Collection[Plan], update: RecordLayout | None
    ) -> Plan | None:
        """The plan to run, or `None` if the first stage should run on its own.

        `update` is the layout of the update that is expected to follow this draw.
        """
        self.newest_add = wanted.add or self.newest_add
        if self.borrowed[wanted] >= PATIENCE:
            return wanted
        if covering := [plan for plan in compiled if plan.covers(wanted)]:
            chosen = min(covering, key=_work)
        elif any(plan.covers(wanted.first_stage) for plan in compiled):
            chosen = None
        else:
            chosen = self._widened(wanted, update)
        self.borrowed[wanted] += 1 + (chosen.rows - wanted.rows if chosen else 0) // _ROWS_PER_CALL
        return chosen

    def _widened(self, wanted: Plan, update: RecordLayout | None) -> Plan:
        """A plan that also covers the calls which are likely to come next."""
        if not wanted.draw:
            return wanted._replace(rows=wanted.add.most if wanted.add else 0)
        if wanted.draw.overrides:
            return wanted
        add = self.newest_add
        rows = max(wanted.rows, min(self.usual_rows, add.most)) if add else 0
        return Plan(wanted.update or update, add, rows, wanted.draw)


def _work(plan: Plan) -> tuple[bool, int, bool]:
    return bool(plan.draw), plan.rows, bool(plan.update)


_TAIL = struct.Struct("=Qf")  # the last three words of a cycle's input: a key, and beta
_NO_DRAW = None, _TAIL.pack(0, 0), Overrides()


_signature = functools.lru_cache(16)(Signature)


class Request(NamedTuple):
    """A draw, as it is passed to its program."""

    signature: Signature
    tail: bytes
    overrides: Overrides  # a view or a sampler, for this call

    @classmethod
    def of(
        cls, key: int, shape: tuple[int, ...], beta: Scalar | None, overrides: Overrides
    ) -> "Request":
        structure = (jax.tree.structure(overrides),) if overrides else ()
        tail = _TAIL.pack(key, 0 if beta is None else beta)
        fields = _signature(shape, beta is not None, structure), tail, overrides
        return tuple.__new__(cls, fields)  # quicker than `cls(...)`


class Programs:
    """For one buffer and one layout of its state, which travels as a list because that is quicker.

    They outlive a store, so that loading a checkpoint compiles nothing anew.
    """

    def __init__(self, buffer: AnyBuffer, state: State) -> None:
        self.buffer, self.structure = buffer, jax.tree.structure(state)
        self.device = _device_of(state)
        # Then steps and priorities that are JAX arrays never come to the host.
        self.keeps_on_device = isinstance(buffer, Sharded) or not shares_memory_with_host(
            self.device
        )
        self.compiled: dict[Any, Any] = {}
        self.cycles: dict[Plan, Any] = {}
        self.planner = Planner(engine_of(buffer).parts.envs)
        self.sizes: dict[Signature, int] = {}

    def fit(self, buffer: AnyBuffer, state: State) -> bool:
        found = jax.tree.structure(state), _device_of(state)
        return buffer is self.buffer and found == (self.structure, self.device)

    def write(
        self, leaves: list[Array], function: Callable[..., Any], *arguments: Any, **static: Any
    ) -> list[Array]:
        """The leaves after `function(buffer, state, *arguments, **static)`."""
        if (program := self.compiled.get(key := (function, *static.items()))) is None:
            write = functools.partial(_write, function, self.buffer, self.structure, **static)
            program = self.compiled[key] = jax.jit(write, donate_argnums=0)
        return program(leaves, *arguments)

    def choose(self, wanted: Plan) -> Plan | None:
        """As `Planner.choose`."""
        sampler, update = engine_of(self.buffer).parts.sampler, None
        if wanted.draw and sampler.takes_priorities and not self.keeps_on_device:
            update = update_layout(wanted.draw.shape, sampler.chooses_goals, jnp.result_type(float))
        return self.planner.choose(wanted, self.cycles, update)

    def cycle(
        self, leaves: list[Array], plan: Plan, records: list[Record], request: Request | None
    ) -> tuple[list[Array], Any]:
        """The leaves after these writes, and the batch if the plan draws one."""
        _, tail, overrides = request or _NO_DRAW
        update, add, rows, _ = plan
        words, large = joined(update, add, rows, records, tail)
        if is_new := (program := self.cycles.get(plan)) is None:
            size = self.batch_bytes(leaves, request) if request else 0
            program = jax.jit(
                functools.partial(_cycle, self.buffer, self.structure, plan),
                donate_argnums=(0,) if plan.writes else (),
                compiler_options=program_options(self.device, size),
            )
        written, batch = program(leaves, words, large, overrides)
        if is_new:
            if not plan.writes:  # so that a batch that does not fit in memory raises here
                jax.block_until_ready(batch)
            self.cycles[plan] = program
        return written or leaves, batch

    def visit(self, leaves: list[Array], index: Index, key: int) -> Batch:
        """For an index on the host. It travels with the key as one array, which is quicker."""
        words = np.concatenate(
            [index.env.view(np.uint32), index.serial, np.array([key], "<u8").view("<u4")], None
        )
        if (program := self.compiled.get(name := (_visit, index.shape))) is None:
            visit = functools.partial(_visit, self.buffer, self.structure, index.shape)
            options = program_options(self.device, _bytes_of(visit, leaves, words))
            program = self.compiled[name] = jax.jit(visit, compiler_options=options)
        return program(leaves, words)

    def batch_bytes(self, leaves: list[Array], request: Request) -> int:
        if (size := self.sizes.get(signature := request.signature)) is None:
            key: Any = np.zeros(2, np.uint32)
            sample = functools.partial(draw, self.buffer, key=key, shape=signature.shape, beta=None)
            state = jax.tree.unflatten(self.structure, leaves)
            size = self.sizes[signature] = _bytes_of(sample, state, given=request.overrides)
        return size


def write_steps(buffer: AnyBuffer, state: State, arrays: list[Any]) -> State:
    """`add` or `extend`, for the arrays of checked `Steps`."""
    spec = state.layout.value.spec
    given = Steps(spec, None, None, arrays)
    where, env = given.where, given.env
    steps = spec.structure.unflatten(
        from_plain(leaf, like.dtype) if is_key(like.dtype) else leaf
        for leaf, like in zip(given.leaves, spec.leaves, strict=True)
    )
    envs = (buffer.buffer if isinstance(buffer, Sharded) else buffer).num_envs
    has_time = where.ndim > (envs is not None if env is None else env.ndim)
    write = buffer.extend if has_time else buffer.add
    return write(state, steps, where, priority=given.priority, env=env)


def _device_of(state: State) -> Device:
    return min(state.ring.head.devices(), key=lambda device: device.id)


def _bytes_of(function: Callable[..., Batch], *arguments: Any, **options: Any) -> int:
    batch = jax.tree.leaves(jax.eval_shape(function, *arguments, **options))
    return sum(x.size * x.dtype.itemsize for x in batch)


def _visit(
    buffer: AnyBuffer,
    structure: Structure,
    shape: tuple[int, ...],
    leaves: list[Array],
    words: Array,
) -> Batch:
    env, serial = words[:-2].reshape(2, *shape)
    index = Index(lax.bitcast_convert_type(env, jnp.int32), serial)
    return reading.visit(buffer, structure.unflatten(leaves), index, words[-2:])


def _write(
    function: Callable[..., Any],
    buffer: AnyBuffer,
    structure: Structure,
    leaves: list[Array],
    *arguments: Any,
    **static: Any,
) -> list[Array]:
    result = function(buffer, structure.unflatten(leaves), *arguments, **static)
    return jax.tree.leaves(result if isinstance(result, State) else result[0])


def _cycle(
    buffer: AnyBuffer,
    structure: Structure,
    plan: Plan,
    leaves: list[Array],
    words: Array,
    large: list[Any],
    overrides: PyTree,
) -> tuple[list[Array] | None, Batch | None]:
    state, batch = structure.unflatten(leaves), None
    for layout, rows, write in (plan.update, 1, _update), (plan.add, plan.rows, _add_all):
        if layout:
            size, count = rows * layout.width, len(layout.positions[2])
            arrays = layout.unpack(words[:size].reshape(rows, layout.width), large[:count])
            state, words, large = write(buffer, state, arrays), words[size:], large[count:]
    if signature := plan.draw:
        beta = lax.bitcast_convert_type(words[2], jnp.float32) if signature.has_beta else None
        batch = draw(buffer, state, words[:2], signature.shape, beta, overrides)
    return jax.tree.leaves(state) if plan.writes else None, batch


def _add_all(buffer: AnyBuffer, state: State, arrays: list[Any]) -> State:
    if arrays[-1] is None:
        return write_steps(buffer, state, arrays)

    def add(state: State, row: list[Any]) -> tuple[State, None]:  # each names its own rings
        return write_steps(buffer, state, row), None

    return lax.scan(add, state, arrays)[0]


def _update(buffer: AnyBuffer, state: State, arrays: list[Any]) -> State:
    *index, priority, where = jax.tree.map(lambda x: x[0], arrays)
    return buffer.update_priorities(state, Index(*index), priority, where)
