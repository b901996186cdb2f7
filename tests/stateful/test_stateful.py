import copy
import dataclasses
import pickle
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.history import EXAMPLE, Source, assert_close, assert_equal, enable_x64, hindsight
from support.pairs import first_quick
from support.waiting import held

import jaxreplay as jxr

BUFFER = jxr.Buffer(12, 2, sampler=jxr.Prioritized(), view=jxr.NStep(2, 0.9))


def cycle(replay, source):
    replay.add(*jax.tree.map(lambda x: x[0], source.block(1)))
    batch = replay.sample(4, beta=source.rng.random())
    replay.update_priorities(batch.index, source.rng.random(4))
    return batch


@pytest.mark.slow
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


@pytest.mark.slow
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
    with pytest.raises(ValueError, match=r"none of the 3 steps.*finished episodes"):
        replay.sample(1)


def test_a_refused_step_loses_nothing():
    replay = jxr.Stateful(jxr.Buffer(4), 0)
    replay.add(7)
    with pytest.raises(TypeError, match="casting would lose"):
        replay.add(0.5)
    for wide in (2**40, np.int64(2**40), 2**70):
        with pytest.raises(ValueError, match="int32, which cannot hold"):
            replay.add(wide)
    with pytest.raises(TypeError, match="owns its key"):
        replay.sample(jax.random.key(0), 8)
    with pytest.raises(TypeError, match="inside jit"):
        jax.jit(replay.add)(1)
    replay.add(7)
    with pytest.raises(TypeError, match="inside jit"):  # it would be stored once, while tracing
        jax.jit(lambda: replay.add(1))()
    with pytest.raises(TypeError, match="inside jit"):
        jax.jit(lambda: replay.sample(1))()
    assert replay.sample(1).data.tolist() == [7]


@pytest.mark.slow
def test_it_resumes_from_a_checkpoint(tmp_path):
    first, second = jxr.Stateful(BUFFER, EXAMPLE), jxr.Stateful(BUFFER, EXAMPLE, seed=1)
    cycle(first, Source(2, skip=0))
    first.save(tmp_path)
    second.state, second.key = jxr.load(tmp_path, BUFFER, EXAMPLE), first.key
    assert_equal(cycle(first, Source(2, 1)), cycle(second, Source(2, 1)))


def counting(capacity=8, **options):
    replay = jxr.Stateful(
        jxr.Buffer(capacity, sampler=jxr.Prioritized(1.0, 1.0, 0.0)), 0, **options
    )
    replay.extend(np.arange(4))
    return replay


def test_every_kind_of_leaf_survives_staging():
    rng = np.random.default_rng(0)
    dtypes = bool, np.int8, np.uint16, np.int32, np.float32, np.float16, jnp.bfloat16, np.complex64
    steps = [(9 * rng.random((40, 3, 2))).astype(dtype) for dtype in dtypes]
    steps.append(rng.integers(0, 256, (40, 2**15), np.uint8)[:, ::-1])
    replay = jxr.Stateful(jxr.Buffer(40), [x[0] for x in steps])
    for t in range(40):
        replay.add([x[t] if t % 2 else jnp.asarray(x[t]) for x in steps], where=t != 5)
    for back, given in zip(replay.contents()[0], steps, strict=True):
        assert np.asarray(back)[:39].tobytes() == np.delete(given, 5, 0).tobytes()


def test_the_caller_may_donate_what_it_passed():
    replay, delete = counting(), jax.jit(lambda tree: tree, donate_argnums=0)
    batch, step, errors = replay.sample(4), jnp.int32(4), jnp.full(4, 5.0)
    replay.update_priorities(batch.index, errors)
    replay.add(step)
    delete((batch, step, errors))
    assert held(replay) == [0, 1, 2, 3, 4] and replay.stats().max_priority == 5


def test_jaxs_check_for_nan_does_not_take_the_buffer():
    replay = jxr.Stateful(jxr.Buffer(2), 0.0)
    with jax.debug_nans():
        replay.add(np.nan)
        assert np.isnan(np.asarray(replay.sample(1).data)).all() and len(replay) == 1


def test_writes_of_no_rows():
    replay = counting()
    index = replay.sample(4).index[:0]
    replay.update_priorities(index, np.zeros(0))
    replay.rewrite(index, np.zeros(0, int))
    replay.extend(np.zeros(0, int))
    assert held(replay) == [0, 1, 2, 3] and replay.read(index).data.shape == (0,)


def test_a_sample_too_large_for_memory():
    replay = jxr.Stateful(jxr.Buffer(2), np.zeros(2**20))
    replay.add(np.ones(2**20))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?i)out of memory"):
        replay.sample(2**26)  # 256 TiB, which is more than there are addresses
    assert len(replay) == 1 and replay.sample(1).data.all()


def test_a_failed_computation_harms_only_its_own_call():
    replay = counting()
    index = replay.sample(4).index

    @jax.jit
    def failing(x):
        return jnp.sort(jnp.arange(2.0**46).reshape(2**23, -1) * x[0])[0, :4]

    with pytest.raises(jax.errors.JaxRuntimeError):
        replay.update_priorities(index, failing(np.ones(1)))
    assert held(replay) == [0, 1, 2, 3]


@pytest.mark.parametrize("array", [np.asarray, jax.device_put])
def test_extend_compiles_for_few_lengths(array, caplog):
    replay, blocks = jxr.Stateful(jxr.Buffer(99), 0), [np.arange(n) for n in range(300)]
    with jax.log_compiles():
        for block in blocks:
            replay.extend(array(block))
    assert sum("Compiling" in record.getMessage() for record in caplog.records) <= 6
    assert held(replay) == list(range(200, 299)) and replay.stats().steps_added == 299 * 150


@pytest.mark.parametrize("clone", [copy.copy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_continues_alike(clone):
    replay = counting(prefetch=1, device=jax.devices()[-1])
    replay.sample(4)
    replay.add(4)
    other = clone(replay)
    for _ in range(3):
        assert_equal(other.sample(4), replay.sample(4))
    replay.add(5)
    assert (len(replay), len(other)) == (6, 5)


def test_two_that_are_given_one_state_do_not_share_it():
    first, second = counting(), counting()
    second.state = first.state
    first.add(4)
    assert (held(first), held(second)) == ([0, 1, 2, 3, 4], [0, 1, 2, 3])


def test_another_buffer_takes_effect_or_is_refused():
    replay = counting()
    replay.add(4)
    replay.buffer = dataclasses.replace(replay.buffer, view=jxr.Sequence(2, cross_episodes=True))
    with pytest.raises(ValueError, match="made for 1 rings of 8"):
        replay.buffer = jxr.Buffer(9)
    assert replay.sample(4).data.shape == (4, 2) and len(replay) == 5


@pytest.mark.parametrize("x64", [False, True])
def test_large_seeds_are_independent(x64):
    with enable_x64(x64):
        replays = [jxr.Stateful(jxr.Buffer(4), 0, seed) for seed in (0, 1, 2**32)]
        keys = {tuple(replay.key.tolist()) for replay in replays}
        replays[0].add(2**40 if x64 else 1)
        assert replays[0].sample(1).data == (2**40 if x64 else 1)
        assert len(keys | {tuple(replays[0].key.tolist())}) == 4


def test_positions_and_queues():
    replay = counting(4, prefetch=2)
    replay.sample(4)
    replay.rewrite(index := replay.locate([0, -1]), [10, 13] * np.ones(2, int))
    replay.update_priorities(index, [5, 6], where=[0, 1])
    assert replay.read(index).data.tolist() == [10, 13] and replay.stats().max_priority == 6
    assert replay.extent(index)[1].tolist() == [3, 0] and not replay.can_add()
    assert replay.pop(3)[0].tolist() == [10, 1, 2] and replay.can_add(3)
    assert replay.sample(4).data.tolist() == [13] * 4
    assert replay.sample((1, 2), view=None, sampler=jxr.Uniform(False)).mask.tolist() == [[1, 0]]
    replay.pop(3)
    with pytest.raises(ValueError, match="it is empty"):
        replay.sample(4)


@pytest.mark.recent
@pytest.mark.devices
@pytest.mark.parametrize("prefetch", [0, 2])
def test_only_steps_batches_and_priorities_move(prefetch):
    _, home, *others = jax.devices()
    output = (
        jax.NamedSharding(jax.sharding.Mesh(others, "x"), jax.P("x")) if prefetch else others[0]
    )
    with counting(2**16, device=home, output=output, prefetch=prefetch) as replay:
        before = [x.unsafe_buffer_pointer() for x in jax.tree.leaves(replay.state) if x.size > 999]
        step, errors = jax.device_put((4, np.full(4, 3.0)), others[0])
        with jax.transfer_guard("disallow"):
            for _ in range(3):
                replay.add(step)
                batch = replay.sample(4)
                replay.update_priorities(batch.index, errors)
            rows = replay.read(batch.index)
        assert {x.device for x in jax.tree.leaves((batch, rows))} == {output}
        leaves = jax.tree.leaves(replay.state)
        assert [x.unsafe_buffer_pointer() for x in leaves if x.size > 999] == before
        assert {x.device for x in leaves} == {home} and replay.stats().max_priority == 3
    assert not any(thread.name.startswith("jaxreplay") for thread in threading.enumerate())


def test_prefetched_batches_are_that_many_calls_old():
    replay = jxr.Stateful(jxr.Buffer(1), 0, prefetch=2)
    seen = [replay.add(t) or int(replay.sample(1).data[0]) for t in range(6)]
    assert seen == [0, 0, 0, 1, 2, 3]


@pytest.mark.recent
@pytest.mark.devices
@pytest.mark.slow
def test_it_wraps_a_sharded_buffer():
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    replay = jxr.Stateful(jxr.Sharded(jxr.Buffer(16, 4, sampler=jxr.Prioritized()), mesh), 0)
    replay.add(np.arange(4))
    for time in range(7):
        replay.extend(jnp.full((time, 4), time), where=np.ones((time, 4)) * (time < 3))
    batch = replay.sample(8)
    replay.update_priorities(batch.index, np.full(8, 2.0))
    assert held(replay) == [0, 1, 2, 3] + [1] * 4 + [2] * 8 and replay.stats().max_priority == 2
    assert replay.read(replay.locate(4)).data == 1 and replay.pop(1)[0].tolist() == [[0, 1, 2, 3]]


def test_a_step_unlike_the_one_before_it_is_checked_afresh():
    step = {"x": np.arange(3, dtype=np.float32), "n": np.array(1, np.int32), "none": None}
    replay, expected = jxr.Stateful(jxr.Buffer(20), step), []
    for change, error in [
        ({"x": np.arange(6, dtype=np.float32)[::-2]}, None),
        ({"x": np.array([7, 8, 9], np.int32)}, None),  # as many bytes
        ({"x": np.full(3, 0.5)}, None),
        ({"x": np.ones((3, 1), np.float32)}, ValueError),
        ({"x": [1.0, 2.0, 3.0]}, ValueError),
        ({"n": np.array(0.5, np.float32)}, TypeError),
        ({"none": np.ones(1)}, ValueError),
        ({"more": np.ones(1)}, ValueError),
    ]:
        replay.add(step)
        expected.append(step["x"])
        if error:
            with pytest.raises(error, match=next(iter(change))):
                replay.add(step | change)
        else:
            replay.add(step | change)
            expected.append(change["x"])
    steps, mask = jax.device_get(replay.contents())
    np.testing.assert_array_equal(steps["x"][mask], expected)


@pytest.mark.slow
@pytest.mark.recent
@pytest.mark.devices
def test_results_that_an_output_sharding_cannot_divide():
    output = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:4], "x"), jax.P("x"))
    replay = counting(output=output)
    assert replay.read(replay.locate([0, 1, 2])).data.tolist() == [0, 1, 2]
    assert replay.read(replay.locate(-1)).data == 3 and replay.sample(3).mask.all()
    assert replay.sample(4).data.sharding == output
    steps, _ = replay.pop(3)
    assert steps.tolist() == [0, 1, 2] and steps.devices() == output.device_set


@pytest.mark.recent
@pytest.mark.devices
@pytest.mark.parametrize("clone", first_quick([lambda x: pickle.loads(pickle.dumps(x)), copy.copy]))
def test_a_copy_of_a_sharded_one_continues_alike(clone):
    mesh = jax.sharding.Mesh(jax.devices()[:0:-1][:2], "data")
    output = jax.NamedSharding(mesh, jax.P("data"))
    replay = jxr.Stateful(jxr.Sharded(jxr.Buffer(8, 2), mesh), 0, output=output)
    replay.add(np.arange(2))
    other = clone(replay)
    assert other.buffer == replay.buffer and other.state.ring.size.sharding == output
    for each in replay, other:
        each.add(np.arange(2, 4))
    assert_equal(batch := other.sample(4), replay.sample(4))
    assert batch.data.sharding == output
