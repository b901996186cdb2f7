import jax
import numpy as np
import pytest
from history import EXAMPLE, Source, assert_close, assert_equal, hindsight

import jaxreplay as jxr

BUFFER = jxr.Buffer(12, 2, sampler=jxr.Prioritized(), view=jxr.NStep(2, 0.9))


def cycle(replay, source):
    replay.add(*jax.tree.map(lambda x: x[0], source.block(1)))
    batch = replay.sample(4, beta=source.rng.random())
    replay.update_priorities(batch.index, source.rng.random(4))
    return batch


def test_calls_in_any_order_do_what_the_pure_methods_do():
    replay, state, source = (
        jxr.Stateful(BUFFER, EXAMPLE, seed=3),
        BUFFER.init(EXAMPLE),
        Source(2, skip=0),
    )
    batch, keys = None, set()
    for call in [
        "add",
        "sample",
        *source.rng.choice(["add", "update", "sample"] * 4 + ["extend", "end"], 80),
    ]:
        steps, where = source.block(2)
        if call == "sample":
            keys.add(key := tuple(replay.key.tolist()))
            assert_close(batch := replay.sample(4), BUFFER.sample(state, np.uint32(key), 4))
            continue
        method, arguments = {
            "add": ("add", jax.tree.map(lambda x: x[0], (steps, where))),
            "extend": ("extend", (steps, where)),
            "update": (
                "update_priorities",
                (batch and batch.index, (9 * source.rng.random(4)).tolist()),
            ),
            "end": ("end_episodes", ([True, False],)),
        }[call]
        getattr(replay, method)(*arguments)
        state = getattr(BUFFER, method)(state, *arguments)
    assert_close(replay.state, state)
    assert_close((replay.stats(), replay.contents()), (BUFFER.stats(state), BUFFER.contents(state)))
    assert len(replay) == 12 and len(keys) > 15


def test_a_steady_loop_neither_copies_nor_compiles(caplog):
    replay, source = (
        jxr.Stateful(jxr.Buffer(2**16, 2, sampler=jxr.Prioritized()), EXAMPLE),
        Source(2, skip=0),
    )

    def addresses():
        return [x.unsafe_buffer_pointer() for x in jax.tree.leaves(replay.state) if x.size > 999]

    before = addresses()
    for _ in range(2):
        cycle(replay, source)
    with jax.log_compiles():
        for _ in range(5):
            cycle(replay, source)
    assert not caplog.records and addresses() == before


def test_the_caller_may_reuse_its_arrays():
    replay, step = jxr.Stateful(jxr.Buffer(50), np.zeros(2**16)), np.zeros(2**16, np.float32)
    for t in range(50):
        step[:] = t
        replay.add(step)
    assert (np.asarray(replay.contents()[0]) == np.arange(50)[:, None]).all()


def test_sampling_when_nothing_can_be_drawn():
    replay = jxr.Stateful(
        jxr.Buffer(3, 1, sampler=jxr.GoalRanking(9), hindsight=hindsight()), EXAMPLE
    )
    with pytest.raises(ValueError, match=r"it is empty.*can_sample"):
        replay.sample(1)
    source = Source(1, end=0, skip=0)
    replay.extend(*source.block(2))
    replay.end_episodes()
    assert replay.sample(1).mask.all()
    replay.extend(*source.block(3))
    with pytest.raises(ValueError, match="3 steps wait"):
        replay.sample(1)


def test_a_refused_step_loses_nothing():
    replay = jxr.Stateful(jxr.Buffer(4), 0)
    replay.add(7)
    with pytest.raises(TypeError, match="casting would lose"):
        replay.add(0.5)
    with pytest.raises(TypeError, match="inside jit"):
        jax.jit(replay.add)(1)
    assert replay.sample(1).data.tolist() == [7]


def test_it_resumes_from_a_checkpoint(tmp_path):
    pytest.importorskip("orbax.checkpoint")
    first, second = jxr.Stateful(BUFFER, EXAMPLE), jxr.Stateful(BUFFER, EXAMPLE, seed=1)
    cycle(first, Source(2, skip=0))
    jxr.save(tmp_path, BUFFER, first.state)
    second.state, second.key = jxr.load(tmp_path, BUFFER, EXAMPLE), first.key
    assert_equal(cycle(first, Source(2, 1)), cycle(second, Source(2, 1)))


def test_it_warns_of_the_reset_observation_as_next_obs():
    def run(final):
        replay = jxr.Stateful(jxr.Buffer(8), jxr.Transition(0, 0, 0, 0, False, False))
        for start in range(0, 50, 10):
            replay.add(jxr.Transition(start, 0, 0, start + 1, False, False))
            replay.add(jxr.Transition(start + 1, 0, 0, start + final, False, True))

    run(final=2)  # a warning here would be an error
    with pytest.warns(UserWarning, match="observation after the reset"):
        run(final=10)
