"""JAX's transformations give what a plain loop gives."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support.history import (
    COMPACT,
    EXAMPLE,
    KEY,
    Source,
    assert_close,
    assert_equal,
    enable_x64,
    hindsight,
    stack,
)
from support.pairs import first_quick, slow

import jaxreplay as jxr
from jaxreplay._ops.dtypes import Counter

BUFFERS = {
    "distinct": jxr.Buffer(12, 2, sampler=jxr.Uniform(replace=False), view=jxr.Sequence(3, 1)),
    "prioritized": jxr.Buffer(
        80, 2, sampler=jxr.Prioritized(normalize="buffer"), view=jxr.NStep(3, 0.9, True), delay=1
    ),
    "ranking": jxr.Buffer(
        12, 2, sampler=jxr.GoalRanking(3), hindsight=hindsight(), storage=COMPACT
    ),
}
each_buffer = pytest.mark.parametrize("buffer", BUFFERS.values(), ids=BUFFERS)


def each_buffer_but_quickly(name):
    names = sorted(BUFFERS, key=lambda key: key != name)
    cases = first_quick([BUFFERS[key] for key in names], int(name is not None))
    return pytest.mark.parametrize("buffer", cases, ids=names)


def inputs(seed):
    return *Source(2, seed).block(10), jax.random.key_data(
        jax.random.split(jax.random.key(seed), 10)
    )


def iterate(buffer, state, step, where, key):
    state = buffer.add(state, step, where)
    batch = buffer.sample(state, key, 5)
    return buffer.update_priorities(
        state, batch.index, batch.data.action.reshape(5, -1)[:, 0]
    ), batch


def loop(buffer, inputs, state=None):
    state, batches = state or buffer.init(EXAMPLE), []
    for t in range(10):
        state, batch = iterate(buffer, state, *jax.tree.map(lambda x, t=t: x[t], inputs))
        batches.append(batch)
    return stack(batches), buffer.contents(state), buffer.stats(state)


def scan(buffer, inputs, state=None):
    state = state or buffer.init(EXAMPLE)
    state, batches = jax.lax.scan(lambda state, x: iterate(buffer, state, *x), state, inputs)
    return batches, buffer.contents(state), buffer.stats(state)


@pytest.mark.slow
@each_buffer_but_quickly("prioritized")
def test_scan_under_vmap_over_seeds(buffer):
    seeds = [inputs(0), inputs(1)]
    result = jax.jit(jax.vmap(lambda x: scan(buffer, x)))(stack(seeds))
    assert_close(result, stack([loop(buffer, x) for x in seeds]))


@each_buffer_but_quickly("distinct")
def test_cond_under_jit_traces_once(buffer):
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(1)
    def maybe(state, go, *arguments):
        return jax.lax.cond(go, lambda: iterate(buffer, state, *arguments)[0], lambda: state)

    state = plain = buffer.init(EXAMPLE)
    for t in range(10):
        arguments = jax.tree.map(lambda x, t=t: x[t], inputs(0))
        state = maybe(state, t % 3 > 0, *arguments)
        plain = iterate(buffer, plain, *arguments)[0] if t % 3 else plain
    assert_close(state, plain)
    leaves = jax.tree.leaves(state)
    assert all(x.size and not x.weak_type for x in leaves)
    assert len({x.unsafe_buffer_pointer() for x in leaves}) == len(leaves)


@pytest.mark.recent
@pytest.mark.devices
@each_buffer_but_quickly(None)
def test_shard_map(buffer):
    def local(inputs):
        state = jax.lax.pcast(buffer.init(EXAMPLE), "seed", to="varying")
        result = scan(buffer, jax.tree.map(lambda x: x[0], inputs), state)
        return jax.tree.map(lambda x: x[None], result)

    seeds, mesh = [inputs(0), inputs(1)], jax.sharding.Mesh(jax.devices()[:2], "seed")
    run = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=P("seed"), out_specs=P("seed")))
    assert_close(run(stack(seeds)), stack([loop(buffer, x) for x in seeds]))


@pytest.mark.slow
@pytest.mark.devices
def test_pmap():
    buffer, seeds = BUFFERS["prioritized"], [inputs(0), inputs(1)]
    result = jax.pmap(lambda x: scan(buffer, x))(stack(seeds))
    assert_close(result, stack([loop(buffer, x) for x in seeds]))


@pytest.mark.parametrize("sampler", slow([jxr.Prioritized(), jxr.GoalRanking(3)]), ids=repr)
def test_vmap_over_settings(sampler):
    def build(x):
        return jxr.Buffer(
            12,
            2,
            sampler=dataclasses.replace(sampler, alpha=x, beta=1 - x, epsilon=x / 2),
            hindsight=jxr.Hindsight(jxr.sparse_reward(4 * x), probability=x),
            view=jxr.NStep(3, gamma=x, horizon=1 + 2 * x),
        )

    result = jax.jit(jax.vmap(lambda x: scan(build(x), inputs(0))))(jnp.array([0.25, 1.0]))
    assert_close(result, stack([loop(build(x), inputs(0)) for x in (0.25, 1.0)]))


@pytest.mark.slow
@each_buffer_but_quickly("distinct")
def test_x64(buffer):
    expected = loop(buffer, inputs(0))
    with enable_x64():
        result = jax.jit(scan)(buffer, inputs(0))
        assert result[0].data.reward.dtype == np.float64
        assert_close(result, expected)


@each_buffer_but_quickly("prioritized")
def test_counters_started_near_overflow(buffer):
    state = buffer.init(EXAMPLE)
    near = Counter(jnp.full(2, 2**32 - 3, jnp.uint32), jnp.zeros(2, jnp.uint32))
    storage = state.storage
    if buffer.storage:
        frames = tuple(frames._replace(clock=near.low) for frames in storage.frames)
        storage = storage._replace(frames=frames)
    late = state._replace(ring=state.ring._replace(clock=near), storage=storage)
    (batches, contents, stats), expected = loop(buffer, inputs(0), late), loop(buffer, inputs(0))
    assert_equal(batches._replace(index=None), expected[0]._replace(index=None))
    assert_equal((contents, stats.stale_updates), (expected[1], expected[2].stale_updates))
    assert_close(stats.steps_added, 2 * (2**32 - 3) + float(expected[2].steps_added))


def test_a_counter_carries_exactly():
    counter = Counter.zeros()
    for _ in range(5):
        counter = counter.plus(jnp.int32(2**31 - 1))
    assert int(counter.high) << 32 | int(counter.low) == 5 * (2**31 - 1)


def test_the_old_state_stays_valid():
    buffer = jxr.Buffer(2)
    old = buffer.add(buffer.init(0), 1)
    buffer.extend(old, np.array([2, 3]))
    assert buffer.contents(old)[0].tolist() == [1, 0]


@each_buffer_but_quickly("prioritized")
def test_an_empty_buffer_needs_no_cond(buffer):
    state = buffer.init(EXAMPLE)
    with jax.debug_nans():
        batch = buffer.sample(state, KEY, 5)
    assert not batch.mask.any() and not batch.weight.any()
    state = buffer.add(state, *jax.tree.map(lambda x: x[0], inputs(0)[:2]))
    assert_equal(buffer.update_priorities(state, batch.index, [9, 9, 9, np.nan, 9]), state)


@pytest.mark.parametrize("key", [jax.random.PRNGKey(1), jax.random.key(1, impl="rbg")])
def test_other_kinds_of_key(key):
    buffer = jxr.Buffer(3)
    assert set(
        buffer.sample(buffer.extend(buffer.init(0), np.arange(3)), key, 50).data.tolist()
    ) == {0, 1, 2}


@pytest.mark.parametrize("dtype", first_quick([jnp.float32, jnp.float16]))
def test_gradients_pass_through_what_is_stored(dtype):
    buffer = jxr.Buffer(4)

    def total(x):
        steps = {"x": x, "y": x[:, 0], "flag": np.ones(4, bool)}
        state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
        data = buffer.read(state, buffer.locate(state, np.array([1, 1, 3]))).data
        return (3 * data["x"].sum() + data["y"].sum()).astype(float)

    assert jax.grad(total)(jnp.ones((4, 2), dtype)).tolist() == [[0, 0], [8, 6], [0, 0], [4, 3]]


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e5m2])
def test_a_gradient_that_would_overflow_or_vanish_is_refused(dtype):
    buffer = jxr.Buffer(1)

    def scaled(x, stored):
        state = buffer.add(buffer.init(jnp.zeros((), stored)), jnp.asarray(x, stored))
        return 2.0**20 * buffer.contents(state)[0].astype(float).sum()

    with pytest.raises(TypeError, match=r"Gradients cannot pass.*float32"):
        jax.grad(scaled)(1.0, dtype)
    assert jax.grad(scaled)(1.0, jnp.float32) == 2**20
    assert jax.grad(lambda x: x * scaled(jax.lax.stop_gradient(x), dtype))(1.0) == 2**20


@pytest.mark.slow
@pytest.mark.exhaustive
def test_buffers_built_alike_are_equal_and_take_a_traced_threshold():
    def build(threshold):
        return jxr.Buffer(4, hindsight=jxr.Hindsight(jxr.sparse_reward(threshold), probability=1.0))

    assert build(0.5) == build(0.5) != build(2.0) and hash(build(0.5)) == hash(build(0.5))
    obs = {"achieved_goal": np.float32([0, 1]), "desired_goal": np.zeros(2)}
    steps = jxr.Transition(obs, *np.zeros((2, 2)), obs, *np.zeros((2, 2)))
    state = build(0.5).extend(build(0.5).init(jax.tree.map(lambda x: x[0], steps)), steps)
    with jax.checking_leaks():
        worst = jax.jit(lambda x: build(x).sample(state, KEY, 50).data.reward.min())
        assert (worst(0.5), worst(2.0)) == (-1, 0)


@pytest.mark.recent
@pytest.mark.devices
@pytest.mark.slow
def test_explicitly_sharded_steps_and_seeds():
    buffer, seeds = BUFFERS["prioritized"], [inputs(0), inputs(1)]
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:2])
    expected = [loop(buffer, x) for x in seeds]

    def placed(tree, *spec):
        return jax.device_put(tree, jax.NamedSharding(mesh, P(*spec)))

    steps = *placed(seeds[0][:2], None, "x"), seeds[0][2]
    assert_close(loop(buffer, steps), expected[0])
    with jax.set_mesh(mesh):
        assert_close(jax.jit(scan)(buffer, placed(steps[:2], None, "x") + steps[2:]), expected[0])
        run = jax.jit(jax.vmap(lambda x: scan(buffer, x)))
        assert_close(run(placed(stack(seeds), "x")), stack(expected))


def test_a_constant_mask_is_not_counted_while_compiling(monkeypatch):
    """XLA's GPU compiler takes half a minute over the running count of a long one."""
    buffer, operands, cumsum = jxr.Buffer(64, 2), [], jax.lax.cumsum
    monkeypatch.setattr(jax.lax, "cumsum", lambda x: operands.append(x) or cumsum(x))

    def extend(state):
        with jax.ensure_compile_time_eval():  # as XLA does, compute all that is constant
            return state.ring.advance(np.ones((8, 2), bool), np.zeros((8, 2), bool), ())[1]

    jax.eval_shape(extend, buffer.init(0.0))
    assert operands and all(isinstance(x, jax.core.Tracer) for x in operands)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_debugging_without_jit_gives_the_same_batch():
    buffer = jxr.Buffer(4, sampler=jxr.Prioritized())

    def run():
        replay = jxr.Stateful(buffer, jxr.Transition(0.0, 0, 0.0, 0.0, False, False))
        replay.add(jxr.Transition(1.0, 2, 3.0, 4.0, False, 0), where=True, priority=2.0)
        replay.end_episodes(True)
        replay.update_priorities(replay.locate([0]), [5.0])
        return replay.sample(2), buffer.add(replay.state, jxr.Transition(*[1] * 6), 1).ring

    with jax.disable_jit():
        eager = run()
    assert_equal(eager, run())
