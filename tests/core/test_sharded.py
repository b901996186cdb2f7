import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh
from support.history import (
    COMPACT,
    EXAMPLE,
    KEY,
    Source,
    assert_close,
    assert_equal,
    check_counts,
    check_reads,
    check_rows,
    drawn,
    hindsight,
    play,
)
from support.pairs import first_quick, slow

import jaxreplay as jxr

pytestmark = [pytest.mark.recent, pytest.mark.devices]
MESH = Mesh(jax.devices(), "data")
BUFFERS = {
    "prioritized": jxr.Buffer(
        24,
        4,
        sampler=jxr.Prioritized(normalize="buffer", initial="max_stored"),
        view=jxr.NStep(3, 0.5),
        delay=1,
    ),
    "uniform": jxr.Buffer(40, 8, view=jxr.Sequence(3, 1), storage=COMPACT),
    "starts": jxr.Buffer(48, 8, sampler=jxr.Uniform(newest=9), starts=jxr.Starts(2, 2)),
    "ranking": jxr.Buffer(32, 4, sampler=jxr.GoalRanking(3), hindsight=hindsight()),
}
each_buffer = pytest.mark.parametrize("buffer", first_quick(BUFFERS.values()), ids=BUFFERS)


@pytest.mark.slow
@each_buffer
def test_against_the_model_of_one_big_buffer(buffer):
    sharded = jxr.Sharded(buffer, MESH)
    for state, model in play(sharded, seed=0, rounds=14, edits=True):
        check_counts(sharded, state, model)
        check_reads(sharded, state, model, buffer.view)
        batch = sharded.sample(state, KEY, 2048)
        assert {step for step, _ in check_rows(buffer, batch, model)} == {
            e.id for e in model.drawable()
        }

        # Row by row, probability times weight is what it would be in one big buffer.
        ids, goals, real = drawn(batch, buffer.view)
        real = real & np.asarray(batch.relabeled if model.ranks else True)
        if real.any():
            chances = model.chances()
            keys = [(ids[i], goals[i]) if model.ranks else ids[i] for i in np.flatnonzero(real)]
            expected = np.array([np.prod(chances[key]) for key in keys]) / max(
                w for _, w in chances.values()
            )
            product = np.asarray(batch.probability * batch.weight)[real]
            assert_close(product, expected * (product[0] / expected[0] if model.ranks else 1), 1e-4)


@pytest.mark.parametrize(
    "sampler",
    [
        jxr.Uniform(replace=False),
        *slow([jxr.Uniform()]),
        *slow(jxr.Prioritized(1.0, 0.5, normalize=n) for n in ("none", "buffer", "batch")),
    ],
    ids=repr,
)
def test_weighted_means_match_one_big_buffer(sampler):
    values = np.arange(80.0).reshape(4, 20).T
    where = np.arange(20)[:, None] < np.array([[20, 0, 3, 12]])
    priority = np.array([[1.0, 1, 9, 3]]) * (1 + values % 2)

    def mean(buffer):
        state = buffer.extend(buffer.init(0.0), values, where, priority=priority)
        batch = jax.vmap(lambda key: buffer.sample(state, key, 64))(jax.random.split(KEY, 500))
        return np.mean(batch.weight * batch.data), np.mean(batch.weight)

    buffer = jxr.Buffer(80, 4, sampler=sampler)
    assert_close(mean(jxr.Sharded(buffer, MESH)), mean(buffer), rtol=0.02)


def cycle(sharded, state, step, where, key):
    state = sharded.add(state, step, where)
    batch = sharded.sample(state, key, (2, 32))
    window = batch.index[..., None].shift(jnp.arange(3))
    reward = (
        sharded.read(state, window, view=None).data.reward
        + batch.data.reward.reshape(2, 32, -1)[..., :1]
    )
    state = sharded.rewrite(state, window, {"reward": reward})
    return sharded.update_priorities(state, batch.index, batch.weight), batch


@each_buffer
@pytest.mark.slow
def test_only_scalars_cross_devices_and_nothing_is_copied(buffer):
    sharded = jxr.Sharded(dataclasses.replace(buffer, capacity=2**22), MESH)
    init = jax.jit(sharded.init).lower(EXAMPLE).compile()
    state = init.out_info
    total = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    memory = init.memory_analysis()
    assert memory.output_size_in_bytes + memory.temp_size_in_bytes < 1.01 * total / 4

    step = jax.tree.map(lambda x: x[0], Source(buffer.num_envs).block(1))
    compiled = jax.jit(cycle, donate_argnums=1).lower(sharded, state, *step, KEY).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**19
    collectives = re.findall(
        r"= (.*?) (all-\w+|all-to-all|collective-\w+|reduce-scatter)[-\w]*\(", compiled.as_text()
    )
    assert {kind for _, kind in collectives} == {"all-reduce"}
    assert not any(re.search(r"\[(?!2?\])", x) for x, _ in collectives)  # one per minibatch


def numbers(mesh=MESH):
    sharded = jxr.Sharded(jxr.Buffer(16, 4, sampler=jxr.Prioritized(1.0, 1.0, 0.0)), mesh)
    return sharded, sharded.extend(sharded.init(0), np.arange(16).reshape(4, 4))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [slice(None, None, -1), slice(3), slice(5, 13)])
def test_any_slice_of_an_index_can_be_updated(rows):
    sharded, state = numbers()
    batch = sharded.sample(state, KEY, 16)
    index, data = batch.index[rows], batch.data[rows]
    state = sharded.update_priorities(state, index, data + 2)
    masses = np.ones(16)
    masses[np.asarray(data)] = np.asarray(data) + 2
    after = jax.device_get(sharded.sample(state, KEY, 400))
    assert_close(
        after.probability, (masses / np.tile(masses.reshape(4, 4).sum(0), 4) / 4)[after.data]
    )
    assert sharded.stats(state).stale_updates == 0


@pytest.mark.slow
def test_indices_can_be_moved_selected_between_and_joined():
    sharded, state = numbers()
    drawn, located = sharded.sample(state, KEY, 16), sharded.locate(state, np.arange(16))
    pairs = (drawn.index, drawn.data), (located, sharded.read(state, located).data)
    for combine in (
        lambda a, _: jnp.roll(a, 4),
        lambda a, b: jnp.where(np.arange(16) % 3 == 0, a, b),
        lambda a, b: jnp.concatenate([a[:4], b[4:]]),
    ):
        index, data = jax.tree.map(combine, *pairs)
        assert sharded.read(state, index).data.tolist() == data.tolist()
        updated = sharded.update_priorities(state, index, data + 2)
        assert_close(sharded.inspect(updated, index)["priority"], data + 2)
    assert_close(sharded.inspect(state, drawn.index)["probability"], drawn.probability)


@pytest.mark.parametrize("kind", first_quick([AxisType.Explicit, AxisType.Auto]))
def test_meshes_with_more_axes_and_of_either_type(kind):
    sharded, state = numbers(jax.make_mesh((2, 2), ("model", "data"), (kind, kind)))
    batch = sharded.sample(state, KEY, 16)
    state = sharded.update_priorities(state, batch.index, batch.data)
    assert sharded.stats(state).max_priority == 15
    assert_equal(
        np.asarray(sharded.contents(state)[0]), np.arange(16, dtype=np.int32).reshape(4, 4)
    )


def test_an_update_inside_grad():
    sharded, state = numbers()
    index = sharded.sample(state, KEY, 16).index

    def loss(scale):
        return scale**2, sharded.update_priorities(state, index, jnp.full(16, scale))

    slope, state = jax.grad(loss, has_aux=True)(3.0)
    assert (slope, sharded.stats(state).max_priority) == (6, 3)


def test_an_epoch_reads_every_device():
    sharded, state = numbers()
    order = np.random.default_rng(0).permutation(16)
    data = sharded.read(state, sharded.locate(state, order)).data
    assert data.tolist() == np.arange(16).reshape(4, 4).T.ravel()[order].tolist()


def test_mistakes():
    sharded, state = numbers()
    for message, mistake in {
        "num_envs=6 does not divide by the 4": lambda: jxr.Sharded(jxr.Buffer(12, 6), MESH),
        "has no num_envs.*multiple of 4": lambda: jxr.Sharded(jxr.Buffer(12), MESH),
        "no axis 'batch'": lambda: jxr.Sharded(sharded.buffer, MESH, "batch"),
        "batch_size=10 does not divide.*multiple of 4": lambda: sharded.sample(state, KEY, 10),
        r"shape \(4,\), got \(8,\)": lambda: sharded.add(state, np.arange(8)),
        "this Sharded's init": lambda: sharded.size(sharded.buffer.init(0)),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()


def test_it_has_its_buffers_capacity():
    assert jxr.Sharded(jxr.Buffer(1000, 4), MESH).capacity == 1000
