"""The parts of `Stateful`, each without those around it, and the rules that live in them."""

import random
import threading

import jax
import numpy as np
import pytest
from support.waiting import before_first, held, went

import jaxreplay as jxr
from jaxreplay._buffer import stats
from jaxreplay._buffer.checked import cut
from jaxreplay._buffer.checker import Checker, Rules
from jaxreplay._buffer.operation import engine_of
from jaxreplay._ops.context import JaxContext
from jaxreplay._stateful import records
from jaxreplay._stateful.placement import Placement
from jaxreplay._stateful.prefetcher import Prefetcher
from jaxreplay._stateful.programs import Request
from jaxreplay._stateful.store import Store
from jaxreplay._util.waiting import MustWait

BUFFER = jxr.Buffer(4, sampler=jxr.Prioritized())


def store_and_checker(example=0, buffer=BUFFER):
    store = Store(buffer, buffer.init(example), Placement())
    return store, Checker(Rules.of(store.spec, engine_of(buffer).parts, JaxContext()))


def test_the_checker_gives_stored_dtypes_the_first_time_and_the_next():
    _, checker = store_and_checker({"x": np.zeros(2, np.float16), "key": jax.random.key(0)})
    steps = checker.add({"x": np.ones(2), "key": jax.random.key(5)}, 1.0, 2, None)
    assert [x.tolist() for x in steps.leaves] == [[0, 5], [1, 1]]
    _, checker = store_and_checker(np.int8(0))
    for _ in range(2):
        steps = checker.add(3, 1.0, 2, None)
        dtypes = [x.dtype for x in (*steps.leaves, steps.where, steps.priority)]
        assert dtypes == ["int8", "bool", "float32"]
        with pytest.raises(ValueError, match="cannot hold 300"):
            checker.add(300, 1.0, 2, None)
        with pytest.raises(TypeError, match="priority must be a number"):
            checker.add(3, 1.0, "high", None)


def test_blocks_hold_every_row_once_and_need_no_padding():
    for rows, most_bytes in (0, 99), (1, 1), (70, 8 * 20), (64, 10**9):
        blocks = list(cut(np.arange(rows), most_bytes))
        assert [x for block in blocks for x in block] == list(range(rows))
        assert all(len(block) in (1, 4, 16) for block in blocks[:-1])
        assert all(block.nbytes <= max(most_bytes, 8) for block in blocks)


@pytest.mark.parametrize("in_order", [True, False])
def test_the_store_writes_any_records_once_in_order_and_as_programs_take_them(in_order):
    rng, (store, checker), calls = random.Random(0), store_and_checker(), []
    store.programs.cycle = lambda leaves, _, sent, request: (calls.append(sent), (leaves, None))[1]
    index, store.can_surely_draw, kinds = BUFFER.locate(store.state, [0]), True, []
    for number in range(100):
        kind = rng.choice([None, 1.0, "update"])
        for _ in range(rng.choice([1, 1, 3, 9, 300])):
            kinds.append(kind)
            write = checker.update_priorities(index, np.array([number * 1.0]), None)
            write = write if kind == "update" else checker.add(len(kinds), None, kind, None)
            if not in_order:  # it skips the look at what waits, as an ill-timed handler would
                store.waiting.append(records.layout_of(write).pack(write.arrays))
            elif not store.try_write(write):
                store.write(write)
            if rng.random() < 0.002:
                store.draw(Request.of(0, (1,), None, {}))
    store.flush()
    written = [record for call in calls for record in call]
    numbers = [int(np.frombuffer(x.words, np.int32)[0]) for x in written if x.layout.is_add]
    assert len(written) == len(kinds)
    assert numbers == [number for number, kind in enumerate(kinds, 1) if kind != "update"]
    for call in filter(None, calls):
        adds = [record.layout for record in call[not call[0].layout.is_add :]]
        assert all(
            layout is adds[0] and layout.is_add and len(adds) <= layout.most for layout in adds
        )
    assert max(map(len, calls)) == 257


def test_the_store_keeps_what_it_could_not_write_and_donates_only_to_write():
    def fail():
        raise MemoryError

    store, checker = store_and_checker()
    first = store.state
    assert store.call(stats.size) == 0 and not first.ring.size.is_deleted()
    store.write(checker.add(7, None, None, None))
    with before_first(store.programs, "cycle", fail), pytest.raises(MemoryError):
        store.flush()
    assert store.call(stats.size) == 1 and first.ring.size.is_deleted()


def test_the_store_holds_its_state_still():
    store, checker = store_and_checker()
    with (saving := threading.Lock()):
        state = store.state
        store.hold_still(saving)
        store.write(checker.extend(np.arange(3), None, None, None))
        with pytest.raises(MustWait, match="a save"):
            store.call(stats.size)
        assert BUFFER.size(state) == 0
    assert store.call(stats.size) == 3


def test_the_prefetcher_spends_a_key_only_on_a_batch():
    prefetcher = Prefetcher(2, JaxContext(), [2**64 - 1], [])
    assert prefetcher.next((1,), lambda key: None) is None and prefetcher.keys == [2**64 - 1]
    assert prefetcher.next((1,), str) == str(2**64 - 1)
    assert prefetcher.snapshot() == ([0, 1, 2], ["0", "1"])


def test_the_rate_limit_lets_adds_through_while_nothing_can_be_drawn():
    replay = jxr.Stateful(jxr.Buffer(16, delay=8), 0, limit=jxr.RateLimit(1, slack=2))
    for _ in range(9):
        with pytest.raises(TimeoutError, match="steps to be added"):
            replay.sample(1, timeout=0)
        replay.add(7, timeout=0)
    with pytest.raises(TimeoutError, match="9 steps added and 0 rows sampled"):
        replay.add(7, timeout=0)
    assert [replay.sample(1, timeout=0).data for _ in range(7)] == [7] * 7
    assert went(replay.add, 7)


def test_a_state_that_is_refused_replaces_nothing():
    replay = jxr.Stateful(BUFFER, 0)
    stale = replay.state
    replay.extend(np.arange(2))
    replay.add(2)
    for state, message in (stale, "copy it first"), (jxr.Buffer(5).init(0), "made for"):
        with pytest.raises(ValueError, match=message):
            replay.state = state
    assert held(replay) == [0, 1, 2]


def test_a_writer_of_the_old_example_is_told_after_a_state_with_another():
    with jxr.Stateful(BUFFER, 0) as replay:
        writer = replay.writer(0)
        replay.state = BUFFER.init(np.zeros(2))
        writer.add(7)
        with pytest.raises(RuntimeError, match="a state with another"):
            writer.flush()
        replay.add(np.ones(2))
        assert held(replay) == [[1, 1]]
