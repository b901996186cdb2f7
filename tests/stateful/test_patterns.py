"""A `Stateful` compiles few cycles, and a call that borrows one gets what its own would give."""

import jax
import numpy as np
import pytest
from support.pairs import first_quick
from support.waiting import fresh_process

import jaxreplay as jxr
from jaxreplay._stateful import programs

BUFFER = jxr.Buffer(64, sampler=jxr.Prioritized())


def cycles(replay):
    """What each compiled cycle does: whether it updates, how many it adds, and whether it draws."""
    compiled = replay._gateway.coordinator.store.programs.cycles
    return [(bool(x.update), x.rows, bool(x.draw)) for x in compiled]


def play(replay, adds, size=1):
    """One batch after each number of `adds`. All but the second are followed by an update."""
    batches = []
    for turn, count in enumerate(adds):
        for number in range(count):
            replay.add(np.full(size, 100 * turn + number))
        batches.append(batch := replay.sample(4))
        if turn != 1:
            replay.update_priorities(batch.index, np.arange(4.0) + turn)
    return jax.device_get((batches, replay.state))


def test_an_agent_compiles_one_cycle_to_fill_and_one_to_learn():
    replay = jxr.Stateful(BUFFER, np.zeros(1, int))
    replay.add(np.zeros(1, int))
    assert len(replay) == 1
    play(replay, [40, 4, 4, 1, 0, 300, 9])
    assert cycles(replay) == [(False, 256, False), (True, 4, True)]


@pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.slow), 5000])
def test_a_borrowed_cycle_gives_the_same_bits(size, monkeypatch):
    borrows, own = (jxr.Stateful(BUFFER, np.zeros(size, int)) for _ in range(2))
    got = play(borrows, [3, 1, 0], size)
    monkeypatch.setattr(programs, "PATIENCE", 0)
    jax.tree.map(np.testing.assert_array_equal, got, play(own, [3, 1, 0], size))
    assert (len(cycles(borrows)), len(cycles(own))) == (1, 4)


@pytest.mark.parametrize("seed", first_quick(range(4)))
def test_draws_of_every_kind_may_take_turns(seed, monkeypatch):
    draws = [
        {},
        {"sampler": jxr.Uniform()},
        {"view": jxr.Sequence(2, cross_episodes=True)},
        {"beta": 0.5},
    ]

    def results():
        rng, batches = np.random.default_rng(seed), []
        replay = jxr.Stateful(BUFFER, 0)
        replay.extend(np.arange(8))
        for kind in [seed, (seed + 1) % 4, *rng.integers(4, size=2 * seed)]:
            replay.add(kind)
            batches.append(batch := replay.sample(4, **draws[kind]))
            if seed and rng.integers(2):
                replay.update_priorities(batch.index, rng.random(4))
        return jax.device_get((batches, replay.state))

    borrowed = results()
    monkeypatch.setattr(programs, "PATIENCE", 0)
    jax.tree.map(np.testing.assert_array_equal, borrowed, results())


def test_a_call_that_keeps_coming_gets_its_own_cycle():
    replay = jxr.Stateful(jxr.Buffer(4), 0)
    for _ in range(programs.PATIENCE):
        replay.add(7)
        len(replay)
    assert cycles(replay) == [(False, 256, False), (False, 1, False)]


def test_a_draw_alone_leaves_a_state_that_was_handed_out():
    replay = jxr.Stateful(jxr.Buffer(4), 0)
    replay.add(7)
    replay.sample(1)
    state = replay.state
    replay.sample(1)
    assert replay.buffer.size(state) == 1


@pytest.mark.slow
def test_a_second_run_finds_every_program_in_the_persistent_cache(tmp_path):
    code = """
        jax.config.update("jax_compilation_cache_dir", sys.argv[1])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        events = []
        jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
        replay = jxr.Stateful(jxr.Buffer(64, sampler=jxr.Prioritized()), 0.0)
        for number in range(80):
            replay.add(1.0)
            if number > 40 and not number % 4:
                replay.update_priorities(replay.sample(4).index, np.ones(4))
        print(events.count("compile_requests_use_cache"), events.count("cache_hits"))
    """
    first, second = (fresh_process(code, tmp_path).stdout.split() for _ in range(2))
    assert int(first[0]) > 0 and first[1] == "0" and second == [first[0], first[0]]
