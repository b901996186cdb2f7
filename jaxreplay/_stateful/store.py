"""Holds a state and the writes that wait for it. Only a store donates, or knows of a save.

Why a step is neither lost nor written twice: one `list.append` accepts it, and from then on it is
either waiting or in the state. It moves only in `flush` and `draw`, which replace the state and
then drop what they wrote. The `Gateway` lets no other thread or signal handler come between.

A program that fails takes a donated state with it. This is why each of them does not:
- Its arguments have passed their checks, and have been computed. So no failure comes in with them.
- A cycle writes at most a few megabytes, and draws along only a batch of at most `_SMALL_BATCH`.
  A larger one is drawn by a program that donates nothing.
- Steps come in blocks, of at most 8 MB from the host and 64 MB from a device, or else of one row.
- `pop` first reads its steps without donating, and then returns none.
- An update or a `rewrite` needs about as much memory as its arguments, which already fit.
So the device must keep that much memory free. The state itself is always written in place.
"""

import functools
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._buffer import stats, writing
from jaxreplay._buffer.checked import CheckedWrite, EpisodeEnds, PriorityUpdate, Steps, total_bytes
from jaxreplay._buffer.operation import Operation, engine_of
from jaxreplay._buffer.sharded import AnyBuffer, Sharded
from jaxreplay._ops.platform import competes_with_host, shares_memory_with_host
from jaxreplay._ring import checks
from jaxreplay._ring.index import Index
from jaxreplay._ring.state import State
from jaxreplay._ring.types import Array, Batch
from jaxreplay._stateful.placement import Placement
from jaxreplay._stateful.programs import Programs, Request, plan_of, write_steps
from jaxreplay._stateful.records import MOST_RECORDS, Record, RecordLayout, layout_of
from jaxreplay._util.waiting import MustWait

T = TypeVar("T")

BACKLOG_BYTES = 256_000_000  # of writes that may wait for a save; then their callers wait too
_OVERHEAD = 1024  # bytes that Python needs for a waiting write
# A call that donates the state and then runs out of memory takes the state with it. So only a
# batch of at most this many bytes is drawn in the same call as the writes before it.
_SMALL_BATCH = 2**22
_LAYOUT = operator.itemgetter(0)
_NO_RECORD = RecordLayout(False, ())

_STORES: "weakref.WeakSet[Store]" = weakref.WeakSet()
_STORES_LOCK = threading.RLock()


class _Call(NamedTuple):
    """A waiting write that is no record, and so needs a program of its own."""

    layout: RecordLayout
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Store:
    """The caller is inside the `Gateway`. For `try_write`, it is enough to hold the lock."""

    def __init__(
        self,
        buffer: AnyBuffer,
        state: State,
        placement: Placement,
        programs: Programs | None = None,
    ) -> None:
        """It uses the `programs` of an earlier store, if they fit."""
        state = placement.hold(buffer, state)
        self.buffer, self.spec, self.placement = buffer, state.layout.value.spec, placement
        self.leaves: list[Array] = jax.tree.leaves(state)
        self.devices = state.ring.head.sharding.device_set
        can_reuse = programs is not None and programs.fit(buffer, state)
        self.programs = programs if programs and can_reuse else Programs(buffer, state)
        self.keeps_on_device = self.programs.keeps_on_device

        self.waiting: list[Any] = []  # each a `Record` or a `_Call`, oldest first
        self.layouts: dict[Hashable, RecordLayout] = {}  # by a write's `kind`
        # The layout of the newest waiting write, and how many more fit beside it. These only choose
        # when to flush, so no harm is done if a handler's calls put them out of date.
        self.layout, self.room = _NO_RECORD, 0
        self.saving = threading.Lock()  # locked while a save reads the state
        self.backlog = 0  # bytes that came during that save
        self.is_retired = False
        self.is_shared = True  # someone else may hold the state, and use it until the next write

        parts = engine_of(buffer).parts
        drawable = parts.drawable(state)
        evicts = drawable.withholds and parts.storage.can_evict
        self.may_run_dry = parts.sampler.may_run_dry or drawable.queue is not None or evicts
        # Asking the device makes the caller wait for it, so the answer is kept once it is final.
        self.can_surely_draw = False
        with _STORES_LOCK:
            _STORES.add(self)

    def try_write(self, write: Steps | PriorityUpdate) -> bool:
        """Accept a small write if that takes no call into JAX. Returns whether it did.

        Making signal handlers wait would cost more than all of this, so they may run at any point.
        """
        if (layout := self.layouts.get(write.kind)) is self.layout and self.room:
            self.room -= 1
        elif layout is None or not self._join(layout):
            return False
        self.waiting.append(record := layout.pack(write.arrays))
        # If a handler has replaced this store, a record that came after that must be made again.
        return not self.is_retired or id(record) not in map(id, self.waiting)

    def check_room(self) -> None:
        if self.saving.locked() and self.backlog >= BACKLOG_BYTES:
            raise MustWait("a save to end, as 256 MB of steps already wait for it.")

    def write(self, write: CheckedWrite, size: int = 0) -> None:
        """It never waits. `size` is the bytes of steps, with the frames that were offloaded."""
        entry = self._entry(write)
        if self.saving.locked():
            self.backlog += _OVERHEAD + (size or _bytes_in(write))
            self.layout, self.room = _NO_RECORD, 0
            self.waiting.append(_on_host(entry))
        elif not isinstance(entry, _Call):
            if not self._join(entry.layout):
                self.flush()
                self._join(entry.layout)
            self.waiting.append(entry)
        elif isinstance(write, EpisodeEnds) and len(self.waiting) < MOST_RECORDS:
            self.layout, self.room = _NO_RECORD, 0
            self.waiting.append(_on_host(entry))  # so that a writer can leave without a delay
        else:
            self.flush()
            if competes_with_host(self.programs.device):
                # Or the next draw would wait behind a long line of blocks.
                jax.block_until_ready(self.leaves[0])
            self._run(entry.function, *entry.arguments)

    def call(self, operation: Operation, *arguments: Any, **static: Any) -> Any:
        """Returns the result of an operation that reads. One that writes returns nothing."""
        checks.untraced(arguments := operation.checked(self.spec, arguments))
        if operation.writes or shares_memory_with_host(self.programs.device):
            jax.block_until_ready(arguments)  # a computation that failed raises here
        self.flush()
        if not operation.writes:
            state = jax.tree.unflatten(self.programs.structure, self.leaves)
            return operation(self.buffer, state, *self.bring(arguments), **static)
        self._run(operation, *arguments, **static)
        self.can_surely_draw &= operation is not writing.pop

    def can_draw(self) -> bool:
        if self.can_surely_draw:
            return True
        can_draw = bool(self.call(stats.can_sample, 1))
        self.can_surely_draw = can_draw and not self.may_run_dry
        return can_draw

    def draw(self, request: Request) -> Batch | None:
        """Returns `None` if nothing can be drawn."""
        self.check_idle()
        is_small = self.programs.batch_bytes(self.leaves, request) <= _SMALL_BATCH
        if not (is_small and self._front() == len(self.waiting)):
            self.flush()
        may_donate = is_small and (bool(self.waiting) or not self.is_shared)
        batch: Batch = self._cycle(len(self.waiting), request, may_donate)
        if not self.can_surely_draw:
            if not (_has_rows(batch) or self.can_draw()):
                return None
            self.can_surely_draw = not self.may_run_dry
        return batch

    def visit(self, index: Index, key: int) -> Batch:
        self.flush()
        return self.programs.visit(self.leaves, index, key)

    def check_idle(self) -> None:
        if self.saving.locked():
            raise MustWait("a save to end.")

    def flush(self) -> None:
        self.check_idle()
        while self.waiting:
            if count := self._front():
                self._cycle(count, None)
            else:
                self._run(self.waiting[0].function, *self.waiting[0].arguments)
                del self.waiting[0]

    @property
    def state(self) -> State:
        self.flush()
        self.is_shared = True
        return jax.tree.unflatten(self.programs.structure, self.leaves)

    def hold_still(self, saving: threading.Lock) -> None:
        """Leave the state alone while the lock `saving` is held. Writes then only wait."""
        self.saving, self.backlog = saving, 0

    def bring(self, arguments: T) -> T:
        return self.placement.bring(arguments, self.devices)

    def retire(self) -> None:
        """Another store has taken this one's place."""
        self.waiting.clear()
        self.leaves, self.is_retired = [], True

    def _entry(self, write: CheckedWrite) -> Record | _Call:
        """The write as a record or a call, which shares no NumPy array with the caller."""
        if isinstance(write, EpisodeEnds):
            return _Call(_NO_RECORD, writing.end_episodes, (write.where,))
        if write.kind and not isinstance(self.buffer, Sharded):
            if write.kind not in self.layouts:
                self.layouts[write.kind] = layout_of(write)
            return self.layouts[write.kind].pack(write.arrays)
        if isinstance(write, PriorityUpdate):
            *index, priority, where = _copied(write.arrays)
            return _Call(_NO_RECORD, writing.update_priorities, (Index(*index), priority, where))
        arrays = _copied(write.arrays) if write.rows is None else write.padded().arrays
        return _Call(_NO_RECORD, write_steps, (arrays,))

    def _join(self, layout: RecordLayout) -> bool:
        """Take a place for a record, if one program can write it together with what waits."""
        if layout is self.layout and self.room:
            self.room -= 1
            return True
        follows_update = layout.is_add and not self.layout.is_add and self.layout is not _NO_RECORD
        if self.waiting and not follows_update:
            return False
        self.layout, self.room = layout, layout.most - 1
        return True

    def _front(self) -> int:
        return _records_in_one_program(*map(_LAYOUT, self.waiting[:MOST_RECORDS]))

    def _cycle(self, count: int, request: Request | None, may_donate: bool = True) -> Any:
        """Make the first `count` waiting writes, which one program can take, and then the draw."""
        records, programs = self.waiting[:count], self.programs
        first, last = (records[0].layout, records[-1].layout) if count else (_NO_RECORD, _NO_RECORD)
        plan = wanted = plan_of(first, last, count, request and request.signature)
        if wanted not in programs.cycles and may_donate:
            if (chosen := programs.choose(wanted)) is None:
                self._cycle(alone := 1 if wanted.update else count, None)
                return self._cycle(count - alone, request)
            plan = chosen
        self.leaves, batch = programs.cycle(self.leaves, plan, records, request)
        del self.waiting[:count]
        self.room, self.is_shared = 0, self.is_shared and not plan.writes
        return batch

    def _run(self, function: Callable[..., Any], *arguments: Any, **static: Any) -> None:
        arguments = self.bring(arguments)
        self.leaves = self.programs.write(self.leaves, function, *arguments, **static)
        self.is_shared = False


def unshared(state: State) -> State:
    """A copy of a state that a store holds, whose next write would delete it. Else the state."""
    with _STORES_LOCK:
        is_held = any(leaf is state.ring.head for store in _STORES for leaf in store.leaves)
    return jax.tree.map(jnp.copy, state) if is_held else state


@functools.lru_cache(16)
def _records_in_one_program(*layouts: RecordLayout) -> int:
    """At most an update, and then adds of one layout."""
    if layouts[:1] == (_NO_RECORD,):
        return 0
    first = int(bool(layouts) and not layouts[0].is_add)
    for layout, alike in itertools.groupby(layouts[first:]):
        return first + layout.is_add * min(len(list(alike)), layout.most)
    return first


def _has_rows(batch: Batch) -> bool:
    """NumPy is asked where it can be, since JAX would compile a program for this."""
    mask = jax.tree.leaves(batch.mask)[0].block_until_ready()
    return bool((np.asarray(mask) if mask.is_fully_addressable else mask).any())


def _bytes_in(write: CheckedWrite) -> int:
    return total_bytes(write.where if isinstance(write, EpisodeEnds) else write.arrays)


def _copied(tree: T) -> T:
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, tree)


def _on_host(entry: Record | _Call) -> Record | _Call:
    """A call that waits must not keep the caller's JAX arrays, which may be donated meanwhile."""

    def own(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            return leaf
        return np.array(leaf) if leaf.is_fully_addressable else jnp.copy(leaf)

    if not isinstance(entry, _Call):
        return entry
    return entry._replace(arguments=jax.tree.map(own, entry.arguments))
