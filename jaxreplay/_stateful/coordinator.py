"""What each call of a `Stateful` does under its lock, with parts that do not know each other."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax
import numpy as np

from jaxreplay._buffer import reading, stats, writing
from jaxreplay._buffer.checked import (
    CheckedWrite,
    EpisodeEnds,
    PriorityUpdate,
    Steps,
    note_stored,
    total_bytes,
)
from jaxreplay._buffer.checker import Checker, Rules
from jaxreplay._buffer.methods import BatchSize, Overrides
from jaxreplay._buffer.operation import Operation, engine_of
from jaxreplay._diagnose.monitor import Monitor
from jaxreplay._ops.devices import to_host
from jaxreplay._ops.dtypes import key_as_data
from jaxreplay._ring import checks
from jaxreplay._ring.checks import Numbers
from jaxreplay._ring.index import Index
from jaxreplay._ring.state import State
from jaxreplay._ring.types import Array, Batch, PyTree, Scalar, has_episodes
from jaxreplay._stateful.prefetcher import Coming, Prefetcher, as_words
from jaxreplay._stateful.programs import Programs, Request
from jaxreplay._stateful.rate_limit import Balance
from jaxreplay._stateful.snapshot import Held, Options, Snapshot
from jaxreplay._stateful.store import Store
from jaxreplay._util.waiting import Deferred, MustWait, resolved, then

T = TypeVar("T")

_BLOCK_BYTES = 2**23  # of steps that are written at a time


class Coordinator:
    """Its caller is inside the `Gateway`. For `try_write`, it is enough to hold the lock.

    With an offloader, the store's steps hold numbers in place of their frames, so `buffer` and
    `spec`, which are the user's, differ from the store's.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        options: Options,
        wake_others: Callable[[], None],
        programs: Programs | None = None,
    ) -> None:
        held, placement = snapshot.held, options.placement
        self.options, self.wake_others, self.is_closed = options, wake_others, False
        self.buffer, self.spec, self.parts = held.buffer, held.spec, engine_of(held.buffer).parts
        self.timeline, self.open_episodes = snapshot.timeline, snapshot.open_episodes

        self.store = Store(held.inner_buffer, held.state, placement, programs)
        self.offloader = held.offloader
        ahead = [placement.deliver(placement.hold_batch(self.buffer, x)) for x in snapshot.ahead]
        self.prefetcher = Prefetcher(options.prefetch, options.context, snapshot.keys, ahead)
        self.balance = snapshot.balance or self._fresh_balance()
        keeps_on_device = self.store.keeps_on_device and not self.offloader
        self.checker = Checker(Rules.of(self.spec, self.parts, options.context), keeps_on_device)
        self.monitor = Monitor(self.parts, self.spec, snapshot.watch, options.check)
        self._end_episodes(snapshot.rings_to_end)

    def snapshot(self) -> Snapshot:
        """It is valid until the next write or, from `held_still`, until the save ends."""
        held = Held(self.buffer, self.spec, self.store.buffer, self.store.state, self.offloader)
        self._free_frames()
        keys, ahead = self.prefetcher.snapshot()
        watch = self.monitor.watch
        return Snapshot(held, keys, ahead, self.balance, watch, self.timeline, self.open_episodes)

    def held_still(self, saving: threading.Lock) -> Snapshot:
        """For a save. While that lock is held, writes only wait, and reads wait for them."""
        snapshot = self.snapshot()
        self.store.hold_still(saving)
        return snapshot

    def successor(self, snapshot: Snapshot, options: Options | None = None) -> "Coordinator":
        """One that can take this one's place, and compiles nothing that this one has."""
        return Coordinator(snapshot, options or self.options, self.wake_others, self.store.programs)

    def retire(self, successor: "Coordinator") -> None:
        successor.is_closed = self.is_closed
        self.timeline.lead_to(successor.timeline)
        self.store.retire()

    def close(self) -> None:
        self.is_closed = True
        self.wake_others()

    def finish_prefetching(self) -> None:
        self.prefetcher.close()

    def check_open(self) -> None:
        if self.is_closed:
            raise RuntimeError("This Stateful is closed. It can still be read and saved.")

    # Writing

    def try_write(self, write: Steps | PriorityUpdate) -> bool:
        """Accept a small write if that takes no call into JAX. Returns whether it did."""
        if write.spec is not self.spec:
            return False
        if isinstance(write, PriorityUpdate):
            return write.timeline in (None, self.timeline) and self.store.try_write(write)
        if self.is_closed or self.offloader or not (write.kind and self.options.may_overwrite):
            return False
        if self.open_episodes and not self.open_episodes.keys().isdisjoint(write.rings.tolist()):
            return False
        if self.balance is None:
            return self.store.try_write(write)
        may_add = self.balance.may_add(write.size, self.wake_others)
        is_written = may_add and self.store.try_write(write)
        self._count(added=write.size * is_written)
        return is_written

    def write(self, write: CheckedWrite, ended_rings: Collection[int] = ()) -> None:
        """Steps may name rings whose open episodes end before them."""
        self._check_example(write)
        if isinstance(write, Steps):
            self.check_open()
            self._admit(write.size if self.balance else 0)
            self._store_steps(write, ended_rings)
            return
        if isinstance(write, PriorityUpdate):
            write = write.with_index(self.timeline.updated(write.steps))
        self.store.write(write)
        self._count()  # an episode that ends may give the learner something to draw

    def write_some(self, steps: Steps, past_limit: bool) -> int:
        """For a writer: store as many rows as the rate limit lets in now, and return how many."""
        self._check_example(steps)
        per_row, room = steps.taken.sum(1), math.inf
        if not past_limit:
            self._admit(int(per_row[0]))
            room = self.balance.room if self.balance else room
        rows = max(int(np.count_nonzero(np.cumsum(per_row) <= room)), 1)
        self._store_steps(steps := steps.sliced(slice(rows)))
        self.monitor.added(steps)
        return rows

    def rewrite(self, index: Index, values: PyTree, where: Numbers | None) -> None:
        if self.offloader:
            self.offloader.check_rewrite(values)
        self.store.call(writing.rewrite, self.timeline.updated(index), values, where)
        self.monitor.forget()

    def pop(self, length: int) -> tuple[PyTree, Array]:
        # Reading is what can run out of memory, so it comes first and donates nothing.
        oldest = self._with_frames(self.store.call(reading.oldest, length=length))
        steps, mask = jax.block_until_ready(resolved(self.delivered(oldest)))
        self.prefetcher.drop_batches()
        self.store.call(writing.pop, length=length)
        self._free_frames()
        self._count(sampled=int(mask.sum()) if self.balance else 0)
        return steps, mask

    def _check_example(self, write: CheckedWrite) -> None:
        if write.spec != self.spec:
            raise ValueError(
                "These steps fit the example that the Stateful had, but it has since been given a "
                "state with another. Add steps like the new example, through new writers."
            )

    def _admit(self, steps: int) -> None:
        """Raises `MustWait` unless so many steps may come now.

        While nothing can be drawn the learner waits, so the actors must not.
        """
        self.store.check_room()
        if (
            self.balance
            and not self.balance.may_add(steps, self.wake_others)
            and self.store.can_draw()
        ):
            raise self.balance.waiting_for("rows to be sampled")

    def _store_steps(self, steps: Steps, ended_rings: Collection[int] = ()) -> None:
        """For steps that were admitted. If the disk fills on the way, the error says where."""
        if not self.options.may_overwrite:
            self._check_room_for(steps)
        self._end_episodes(ended_rings)
        stored = 0
        for block in steps.blocks(_BLOCK_BYTES):
            try:
                numbered = self._numbered(block)
                self._end_unless_continued(block)
                self.store.write(numbered, total_bytes(block.arrays))
            except Exception as error:
                note_stored(error, stored)
                raise
            stored += block.rows or 0
            self._count(added=block.size if self.balance else 0)

    def _end_unless_continued(self, steps: Steps) -> None:
        """After a load, a ring's first step goes on with its episode only if it follows on."""
        first_obs = steps.first_obs(self.open_episodes.keys())
        self._end_episodes([x for x, obs in first_obs.items() if obs != self.open_episodes.pop(x)])

    def _check_room_for(self, steps: Steps) -> None:
        room = jax.device_get(self.store.call(stats.room))[steps.rings]
        if (steps.taken.sum(0) > room).any():
            raise ValueError(
                f"These steps would overwrite others, as this Stateful was made with just room for "
                f"its own, at capacity={self.buffer.capacity:,}. To add steps, give it a buffer= "
                "with the capacity that you want, in Stateful.open or Stateful.from_episodes."
            )

    def _end_episodes(self, rings: Collection[int]) -> None:
        if len(rings) and has_episodes(self.spec.step):
            where = np.isin(np.arange(self.parts.envs), list(rings))
            self.store.write(EpisodeEnds(self.spec, where.reshape(self.parts.num_envs or ())))

    def _count(self, added: int = 0, sampled: int = 0) -> None:
        if self.balance:
            self.balance.added += added
            self.balance.sampled += sampled
            self.wake_others()

    def _fresh_balance(self) -> Balance | None:
        if (limit := self.options.limit) is None:
            return None
        held = jax.device_get(self.store.call(stats.size))
        return Balance(limit, added=min(int(held), limit.min_size))

    # Reading. A result that needs frames comes back `Deferred`, to be decoded without the lock.

    def sample(
        self, batch_size: BatchSize, beta: Scalar | None, given: Overrides, salt: int
    ) -> Coming | None:
        """If nothing can be drawn, it waits under a limit, and otherwise returns `None`.

        A `salt` other than 0 changes the keys of the batches that this call draws.
        """
        self.check_open()
        rows = math.prod(shape := checks.batch_shape(batch_size, beta))
        if self.balance and not self.balance.may_sample(rows, self.wake_others):
            raise self.balance.waiting_for("steps to be added")
        draw = functools.partial(self._draw, shape, beta, given and self.store.bring(given), salt)
        batch = self.prefetcher.draw_now(draw) if given else self.prefetcher.next(shape, draw)
        if batch is None:
            if self.balance:
                raise self.balance.waiting_for("steps to be added")
            return None
        self._count(sampled=rows)
        return then(batch, self.timeline.marked)

    def give_back(self, rows: int) -> None:
        """For rows that were sampled, but never reached the learner."""
        self._count(sampled=-rows)

    def drawable(self) -> Index:
        """All steps that can be drawn, ring after ring and oldest first, as NumPy."""
        (oldest, _), may_draw = to_host((self.call(stats.held), self.call(reading.drawable)))
        env, place = np.nonzero(may_draw.T)
        return self.timeline.marked(Index(env.astype(np.int32), oldest[env] + place.astype("u4")))  # type: ignore[arg-type]

    def visit(self, index: Index, key: int) -> Coming:
        """A batch of an epoch. It spends no key, and the rate limit does not count it."""
        batch = self.store.visit(self.timeline.updated(index), key)
        self.prefetcher.work_on(coming := self.delivered(self._batch_with_frames(batch)))
        return then(coming, self.timeline.marked)

    def read(self, index: Index, given: Overrides) -> Coming:
        def read(key: int) -> Coming:
            return self.delivered(self.read_block(index, as_words(key), given))

        return then(self.prefetcher.draw_now(read), self.timeline.marked)

    def read_block(self, index: Index, key: Array | None, given: Overrides) -> Coming:
        """It spends no key, and the batch stays where the state is."""
        index = self.timeline.updated(index)
        return self._batch_with_frames(self.store.call(reading.read, index, key, changes=given))

    def state(self) -> State:
        if self.offloader:
            raise ValueError(
                "With offload=, the state holds numbers in place of the large leaves, so it "
                "cannot be read. Use this Stateful's own methods, such as save and episodes."
            )
        return self.store.state

    def key(self) -> Array:
        return as_words(self.prefetcher.keys[0])

    def draw_from(self, key: Array) -> None:
        words = np.asarray(key_as_data(key))
        self.prefetcher.restart(int(words[0]) | int(words[-1]) << 32)

    def contents(self) -> tuple[PyTree, Array] | Deferred[tuple[PyTree, Array]]:
        return self._with_frames(self.store.call(reading.contents))

    def locate(self, position: Numbers, env: Numbers | None) -> Index | Deferred[Index]:
        index: Index = self.store.call(reading.locate, position, env)
        return then(self.delivered(index), self.timeline.marked)

    def look_up(self, operation: Operation, index: Index) -> Any:
        """For an operation that takes an index, and returns no steps."""
        return self.delivered(self.store.call(operation, self.timeline.updated(index)))

    def call(self, operation: Operation, *arguments: object) -> Any:
        """For an operation that takes no index, and returns no steps."""
        return self.store.call(operation, *arguments)

    def delivered(self, result: T | Deferred[T]) -> T | Deferred[T]:
        """On its way to the `output`. A transfer between platforms waits, so it is deferred."""
        if (placement := self.options.placement).output is None:
            return result
        return Deferred(lambda: placement.deliver(resolved(result)))

    def _draw(
        self, shape: tuple[int, ...], beta: Scalar | None, given: Overrides, salt: int, key: int
    ) -> Coming | None:
        batch = self.store.draw(Request.of(key ^ salt, shape, beta, given))
        return None if batch is None else self.delivered(self._batch_with_frames(batch))

    # Frames

    def _numbered(self, steps: Steps) -> Steps:
        """Give the frames to the offloader, and return the steps with their numbers."""
        if (offloader := self.offloader) is None:
            return steps
        if offloader.should_free:
            self._free_frames()
        # Earlier frames go to the disk first. If that is full, nothing of this call is stored.
        try:
            offloader.frames.flush()
        except OSError:
            self._free_frames()
            offloader.frames.flush()
        return steps.with_leaves(offloader.numbered(steps.leaves, steps.where, steps.env))

    def _batch_with_frames(self, batch: Batch) -> Coming:
        return self.offloader.batch_to_fill(batch) if self.offloader else batch

    def _with_frames(
        self, masked: tuple[PyTree, Array]
    ) -> tuple[PyTree, Array] | Deferred[tuple[PyTree, Array]]:
        steps, mask = masked
        return (
            then(self.offloader.to_fill(steps), lambda x: (x, mask)) if self.offloader else masked
        )

    def _free_frames(self) -> None:
        """Let go of the frames of steps that have left. During a save, that must wait."""
        if self.offloader:
            with contextlib.suppress(MustWait):
                self.offloader.free(self.store.call(reading.oldest, length=1)[0])
