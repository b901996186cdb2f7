"""Data that need not fit in memory comes and goes in blocks. Each passes the gateway anew."""

import contextlib
import functools
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxreplay._buffer import stats
from jaxreplay._buffer.buffer import Buffer
from jaxreplay._buffer.checked import Steps, cut, note_stored
from jaxreplay._buffer.operation import Operation, engine_of
from jaxreplay._buffer.reader import Reader
from jaxreplay._buffer.sharded import AnyBuffer
from jaxreplay._diagnose.diagnosis import Examiner
from jaxreplay._ops.dtypes import HostArray, is_key
from jaxreplay._ring import checks
from jaxreplay._ring.checks import Numbers
from jaxreplay._ring.index import Index
from jaxreplay._ring.names import named_leaves
from jaxreplay._ring.spec import numeric
from jaxreplay._ring.types import Batch, PyTree, Transition
from jaxreplay._stateful.chunked import reading_ahead
from jaxreplay._stateful.coordinator import Coordinator
from jaxreplay._stateful.episode_blocks import EpisodeBlock, gathered
from jaxreplay._stateful.gateway import Gateway
from jaxreplay._util.messages import shown
from jaxreplay._util.waiting import MustWait
from jaxreplay._views.base import View

BLOCK_BYTES = 2**24
_MOST_PADDING = 4  # a write to all rings may have this many rows for each real step
_SMALL_WRITE = 2**18  # bytes; below this, padding costs less than another call


def reader(
    gateway: Gateway[Coordinator], timeout: float | None = None, only: Coordinator | None = None
) -> Reader:
    """With `only`, it times out once that coordinator has been swapped."""

    def run(action: Callable[[Coordinator], Any]) -> Any:
        def call(coordinator: Coordinator) -> Any:
            if only not in (None, coordinator):
                raise MustWait("steps that have been replaced.")
            return action(coordinator)

        return gateway.run(call, timeout)

    def call(operation: Operation, *arguments: object) -> Any:
        return run(lambda coordinator: coordinator.call(operation, *arguments))

    def read(index: Index, view: View | None) -> Batch:
        return run(lambda coordinator: coordinator.read_block(index, None, {"view": view}))

    now = only or gateway.coordinator
    return Reader(now.parts, now.spec, call, read, gateway.unlocked)


def check_data(gateway: Gateway[Coordinator]) -> None:
    """Run the monitor's checks that are due, in this thread. They wait for nothing."""
    coordinator = gateway.coordinator
    coordinator.monitor.check(Examiner(reader(gateway, timeout=0, only=coordinator)))


def extend(
    gateway: Gateway[Coordinator],
    steps: PyTree,
    where: Numbers | None,
    priority: Numbers | None,
    env: Numbers | None,
    timeout: float | None,
) -> None:
    """A memory map, or an HDF5 or Zarr array, is read one block at a time."""
    blocks: Iterable[Any] = [(steps, where, priority)]
    if any(map(_can_only_be_sliced, jax.tree.leaves(steps))):
        blocks = _sliced(steps, where, priority)
    stored, rings = 0, gateway.coordinator.checker.rings(env)
    try:
        for steps, where, priority in blocks:
            checked = gateway.coordinator.checker.extend(steps, where, priority, rings)
            _write(gateway, checked, timeout, functools.partial(Coordinator.write, write=checked))
            stored += checked.rows or 0
    except Exception as error:
        note_stored(error, stored)
        raise


def _write(
    gateway: Gateway[Coordinator],
    steps: Steps,
    timeout: float | None,
    write: Callable[[Coordinator], None],
) -> None:
    gateway.run(write, timeout)
    if gateway.coordinator.monitor.extended(steps):
        check_data(gateway)


def _sliced(steps: PyTree, where: Numbers | None, priority: Numbers | None) -> Iterator[Any]:
    where, priority = (
        x if _can_only_be_sliced(x) else checks.detached(x) for x in (where, priority)
    )
    named = named_leaves(numeric(steps))
    named |= named_leaves(where, "where") | named_leaves(priority, "priority")
    shapes = {name: tuple(getattr(leaf, "shape", ())) for name, leaf in named.items()}
    (first, like), *_ = shapes.items()
    for name, shape in shapes.items():
        if not shape or shape[:1] != like[:1]:
            raise ValueError(
                f"extend needs leaves that all start with the same time axis, but {name} has shape "
                f"{shape}" + f" and {first} {like}" * (name != first) + "."
            )
    return cut((reading_ahead(steps), where, priority), BLOCK_BYTES)


def _can_only_be_sliced(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic | jax.Array):
        return isinstance(leaf, np.memmap)
    return hasattr(leaf, "__getitem__") and isinstance(getattr(leaf, "dtype", None), np.dtype)


def add_episodes(
    gateway: Gateway[Coordinator],
    episodes: Iterable[Transition],
    env: Numbers | None,
    leased_rings: Callable[[], list[int]],
    timeout: float | None,
) -> None:
    _check_iterable(episodes, "add_episodes")
    gateway.run(Coordinator.check_open)
    dealer = _Dealer(gateway, gateway.coordinator.checker.rings(env), leased_rings, timeout)
    try:
        for block in gathered(episodes, dealer.checker.rules, dealer.parts.length, BLOCK_BYTES):
            dealer.deal(block)
    except BaseException as error:
        error.add_note(f"add_episodes had stored the first {dealer.stored:,} episodes.")
        raise
    dealer.check_all_are_held()


def first_and_all(episodes: Iterable[Transition]) -> tuple[Transition, Iterator[Transition]]:
    """An example step, and all the episodes. None is read twice."""
    _check_iterable(episodes, "from_episodes")
    rest = iter(shown(episodes, "from_episodes") if isinstance(episodes, Sequence) else episodes)
    if (first := next(rest, None)) is None:
        raise ValueError("from_episodes got no episodes, so it has no example of a step.")
    checks.instance("an episode", first, Transition, "a jaxreplay.Transition of arrays")

    def one_row(leaf: Any) -> HostArray:
        leaf = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        return leaf[0] if is_key(leaf.dtype) else np.zeros(leaf.shape[1:], leaf.dtype)

    example = jax.tree.map(one_row, first, is_leaf=lambda part: type(part) is list)
    return example, itertools.chain(iter([first]), rest)  # the iterator lets go of it


def buffer_for(episodes: Iterable[Transition], buffer: AnyBuffer | None) -> AnyBuffer:
    """One that holds them all. Of an iterator, only `add_episodes` can tell that."""
    _check_iterable(episodes, "from_episodes")
    if not isinstance(episodes, Sequence):
        if buffer is None:
            raise TypeError(
                "from_episodes cannot know how many steps an iterator has. Give it a buffer= with "
                "room for them, or pass a list."
            )
        return buffer
    lengths: Any = getattr(episodes, "lengths", None)  # `Episodes` know theirs without reading
    loads = [0] * (1 if buffer is None else engine_of(buffer).parts.envs)
    for length in map(_steps_in, episodes) if lengths is None else lengths.tolist():
        heapq.heapreplace(loads, loads[0] + length)  # as the dealer will
    if buffer is None:
        return Buffer(max(loads[0], 1), track_episodes=True)
    if max(loads) > engine_of(buffer).parts.length:
        raise ValueError(
            f"These episodes have {sum(loads):,} steps, and need a capacity of "
            f"{max(loads) * len(loads):,}, but the buffer has {buffer.capacity:,}. Raise it."
        )
    return buffer


def _steps_in(episode: Transition) -> int:
    checks.instance("an episode", episode, Transition, "a jaxreplay.Transition of arrays")
    return len(np.atleast_1d(episode.terminated))


def _check_iterable(episodes: object, name: str) -> None:
    if isinstance(episodes, Transition | str) or not isinstance(episodes, Iterable):
        raise TypeError(
            f"{name} takes a list or another iterable of Transitions, got a "
            f"{type(episodes).__name__}. For one episode, write {name}([episode]). For files, see "
            "jaxreplay.datasets."
        )


class _Dealer:
    """Deals episodes out to the rings, in order. So those that are stored are the first ones."""

    def __init__(
        self,
        gateway: Gateway[Coordinator],
        env: HostArray | None,
        leased_rings: Callable[[], list[int]],
        timeout: float | None,
    ) -> None:
        self.gateway, self.leased_rings, self.timeout = gateway, leased_rings, timeout
        self.checker, self.parts = gateway.coordinator.checker, gateway.coordinator.parts
        self.reader = reader(gateway, timeout)
        self.rings = set(range(self.parts.envs) if env is None else env.ravel().tolist())
        self._free_rings()
        oldest, self.sizes = self.reader.held()  # as the rings were before this call
        self.clocks = oldest + self.sizes.astype(np.int64)
        self.given = np.zeros(self.parts.envs, np.int64)  # steps of this call, for each ring
        self.stored = 0  # episodes

    def deal(self, block: EpisodeBlock) -> None:
        rings, least_length = self._rings_for(block.lengths)
        self._write(block.part(0, len(rings)), rings)
        if len(rings) < len(block.lengths):
            raise ValueError(
                f"Episode {self.stored} does not fit, at capacity={self._capacity:,}, without "
                "overwriting steps of this same call. Raise the capacity to at least "
                f"{least_length * self.parts.envs:,}, or more if more episodes follow. For an "
                "endless stream, make one call for each episode."
            )

    def check_all_are_held(self) -> None:
        """`Compact` may run out of frames before a ring is full."""
        if not self.parts.storage.can_evict:
            return
        with contextlib.suppress(TimeoutError):  # a save is running, and all episodes are stored
            if lost := np.maximum(self.given - self.reader.held().counts, 0).sum():
                why = self.parts.storage.explain(self.reader.get(stats.crowding), self.parts.length)
                raise ValueError(
                    f"add_episodes lost {lost:,} of its {self.given.sum():,} steps, at capacity="
                    f"{self._capacity:,}. {why or 'Another thread added or popped steps.'}"
                )

    @property
    def _capacity(self) -> int:
        return self.parts.envs * self.parts.length

    def _free_rings(self) -> HostArray:
        if not (free := sorted(self.rings.difference(self.leased_rings()))):
            why = "Every ring that it may use has a writer" if self.rings else "env is empty"
            raise ValueError(
                f"add_episodes has no ring to add to. {why}. Close a writer, or give env= a ring "
                "that has none."
            )
        return np.array(free)

    def _rings_for(self, lengths: HostArray) -> tuple[HostArray, int]:
        """A ring for each episode, up to the first that fits none, and the length that it needs.

        Each goes to the ring that then has the fewest steps, of those in which it overwrites no
        step of this call. Full rings hold equally many, so those take turns.
        """
        free = self._free_rings()
        free = free[np.argsort(self.clocks[free], kind="stable")]
        given, count, chosen = self.given[free].tolist(), len(free), list[int]()
        # One number holds both a load and its ring, as numbers compare faster than pairs.
        heap = sorted(((self.sizes + self.given)[free] * count + np.arange(count)).tolist())
        for length in lengths.tolist():
            too_full = []
            while heap and given[heap[0] % count] + length > self.parts.length:
                too_full.append(heapq.heappop(heap))
            if not heap:
                return free[chosen], min(given) + length
            chosen.append(ring := heapq.heapreplace(heap, heap[0] + length * count) % count)
            given[ring] += length
            for entry in too_full:
                heapq.heappush(heap, entry)
        return free[chosen], 0

    def _write(self, block: EpisodeBlock, rings: HostArray) -> None:
        counts = np.bincount(rings, block.lengths, self.parts.envs).astype(int)
        padded, episodes = counts.max() * len(counts), len(rings)
        is_small = padded * self.checker.spec.step_bytes <= _SMALL_WRITE
        is_even = is_small or padded <= _MOST_PADDING * counts.sum()
        is_one_ring = counts.max() == counts.sum()
        # A rate limit would take a large write as a reason to let the actors run far ahead.
        limit = self.gateway.coordinator.options.limit
        if episodes > 1 and (limit or not (is_even or is_one_ring)):
            self._write(block.part(0, episodes // 2), rings[: episodes // 2])
            return self._write(block.part(episodes // 2, episodes), rings[episodes // 2 :])
        if not counts.any():
            self.stored += episodes
            return
        if is_one_ring:
            steps = block.in_one_ring(self.checker.rules, counts.argmax())
        else:
            steps = block.in_all_rings(self.checker.rules, rings)
        may_be_open = np.flatnonzero((counts > 0) & (self.given == 0) & (self.clocks > 0))

        def write(coordinator: Coordinator) -> None:
            """Signal handlers wait meanwhile, so the counts are always true."""
            coordinator.write(steps, may_be_open.tolist())
            self.given += counts
            self.stored += episodes

        _write(self.gateway, steps, self.timeout, write)
