"""JAX's transformations give what a plain loop gives."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from history import COMPACT, EXAMPLE, KEY, Source, assert_close, assert_equal, hindsight, stack
from jax.sharding import PartitionSpec as P

import jaxreplay as jxr
from jaxreplay._ops.counter import Counter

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


@each_buffer
def test_scan_under_vmap_over_seeds(buffer):
    seeds = [inputs(0), inputs(1)]
    result = jax.jit(jax.vmap(lambda x: scan(buffer, x)))(stack(seeds))
    assert_close(result, stack([loop(buffer, x) for x in seeds]))


@each_buffer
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


@each_buffer
def test_shard_map(buffer):
    def local(inputs):
        state = jax.lax.pcast(buffer.init(EXAMPLE), "seed", to="varying")
        result = scan(buffer, jax.tree.map(lambda x: x[0], inputs), state)
        return jax.tree.map(lambda x: x[None], result)

    seeds, mesh = [inputs(0), inputs(1)], jax.sharding.Mesh(jax.devices()[:2], "seed")
    run = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=P("seed"), out_specs=P("seed")))
    assert_close(run(stack(seeds)), stack([loop(buffer, x) for x in seeds]))


def test_pmap():
    buffer, seeds = BUFFERS["prioritized"], [inputs(0), inputs(1)]
    result = jax.pmap(lambda x: scan(buffer, x))(stack(seeds))
    assert_close(result, stack([loop(buffer, x) for x in seeds]))


@pytest.mark.parametrize("sampler", [jxr.Prioritized(), jxr.GoalRanking(3)], ids=repr)
def test_vmap_over_settings(sampler):
    def build(x):
        return jxr.Buffer(
            12,
            2,
            sampler=dataclasses.replace(sampler, alpha=x, beta=1 - x, epsilon=x / 2),
            hindsight=jxr.Hindsight(jxr.sparse_reward(4 * x), probability=x),
            view=jxr.NStep(2, gamma=x),
        )

    result = jax.jit(jax.vmap(lambda x: scan(build(x), inputs(0))))(jnp.array([0.25, 1.0]))
    assert_close(result, stack([loop(build(x), inputs(0)) for x in (0.25, 1.0)]))


@each_buffer
def test_x64(buffer):
    expected = loop(buffer, inputs(0))
    with jax.enable_x64():
        result = jax.jit(scan)(buffer, inputs(0))
        assert result[0].data.reward.dtype == np.float64
        assert_close(result, expected)


@each_buffer
def test_counters_started_near_overflow(buffer):
    state = buffer.init(EXAMPLE)
    near = Counter(jnp.full(2, 2**32 - 3, jnp.uint32), jnp.zeros(2, jnp.uint32))
    storage = state.storage
    if buffer.storage:
        frames = {k: dataclasses.replace(f, clock=near.low) for k, f in storage.frames.items()}
        storage = storage._replace(frames=frames)
    late = state._replace(ring=dataclasses.replace(state.ring, clock=near), storage=storage)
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


@each_buffer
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
