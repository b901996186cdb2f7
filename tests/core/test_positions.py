"""Indices, queues and mixtures on small inputs. The contract suite checks them at random."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.history import KEY, assert_close

import jaxreplay as jxr

EXACT = jxr.Prioritized(1.0, 1.0, 0.0)


@pytest.fixture(scope="module")
def rings():
    """They hold 2..5, nothing, and 20..21."""
    buffer, steps = jxr.Buffer(12, 3, sampler=EXACT), np.arange(6)[:, None] + [[0, 10, 20]]
    return buffer, buffer.extend(buffer.init(0), steps, np.arange(6)[:, None] < [[6, 0, 2]])


def values(buffer, state, index):
    batch = buffer.read(state, index)
    return np.where(batch.mask, batch.data, -1).tolist()


def test_locate(rings):
    buffer, state = rings
    assert values(*rings, buffer.locate(state, np.arange(-1, 7))) == [21, 2, 3, 4, 5, 20, 21, -1]
    index = buffer.locate(state, [[0], [-1], [-3]], env=[-1, 0, 1, 2, 3])
    assert values(*rings, index) == [[-1, 2, -1, 20, -1], [-1, 5, -1, 21, -1], [-1, 3, -1, -1, -1]]


def test_an_index_acts_like_an_array_of_rows(rings):
    index = rings[0].locate(rings[1], np.arange(6))
    assert (len(index), index[:4].shape, index[0].shape, len(list(index))) == (6, (4,), (), 6)
    assert values(*rings, index[::3, None].shift([-1, 1])) == [[-1, 3], [4, -1]]
    assert values(*rings, jax.tree.map(lambda x: x[4], index)) == 20


def test_an_index_knows_when_its_step_comes_and_goes(rings):
    buffer, state = rings
    index = buffer.locate(state, 0).shift(np.array([0, 1, 4]))
    assert values(buffer, state, index) == [2, 3, -1]
    assert values(buffer, buffer.add(state, np.array([6, 7, 8])), index) == [-1, 3, 6]


def test_the_last_duplicate_wins_whole():
    buffer, step = jxr.Buffer(4), {"a": 0, "b": {"c": np.zeros(300), "kept": 7.0}}
    state, rows = buffer.add(buffer.init(step), step), np.arange(50)
    new = {"a": rows, "b": {"c": np.ones((50, 300)) * rows[:, None]}}
    state = buffer.rewrite(state, buffer.locate(state, 0 * rows), new, where=rows < 42)
    held = buffer.read(state, buffer.locate(state, 0)).data
    assert (held["a"], set(held["b"]["c"].tolist()), held["b"]["kept"]) == (41, {41}, 7)


def test_steps_without_flags_form_one_endless_episode():
    buffer = jxr.Buffer(8, starts=jxr.Starts(3, 2))
    state = buffer.extend(buffer.init(0), np.arange(13))
    batch = buffer.sample(state, KEY, 64)
    assert set(batch.data.tolist()) == {6, 9} and (batch.probability == 0.5).all()
    assert np.stack(buffer.extent(state, buffer.locate(state, 1))).tolist() == [1, 6]


def running(count):
    time = np.arange(count)
    return jxr.Transition(time, time, time * 1.0, time + 1, time < 0, time < 0)


def test_places_count_afresh_after_end_episodes():
    buffer, steps = jxr.Buffer(8, starts=jxr.Starts(2)), running(3)
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
    state = buffer.extend(buffer.end_episodes(state), steps)
    assert set(buffer.sample(state, KEY, 64).data.obs.tolist()) == {0, 2}


def test_a_priority_set_during_the_delay_counts_after_it():
    buffer = jxr.Buffer(4, sampler=EXACT, delay=1)
    state = buffer.add(buffer.add(buffer.init(0), 0), 1)
    state = buffer.update_priorities(state, buffer.locate(state, -1), 3.0)
    assert buffer.sample(state, KEY, 4).data.tolist() == [0] * 4
    assert sorted(buffer.sample(buffer.add(state, 2), KEY, 4).data.tolist()) == [0, 1, 1, 1]


def test_a_traced_horizon_stays_between_1_and_n():
    buffer, steps = jxr.Buffer(8, track_episodes=True), running(8)
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)

    @jax.vmap
    def folded(horizon):
        view = jxr.NStep(3, 1.0, horizon=horizon)
        return buffer.read(state, buffer.locate(state, 0), view=view).data.next_obs

    assert folded(jnp.array([0.0, 2.5, 9.0])).tolist() == [1, 2, 3]


@pytest.mark.slow
def test_a_uniform_draw_updates_ranked_pairs_only_in_whole_pieces():
    relabel = jxr.Hindsight(jxr.sparse_reward(0.1), probability=1.0)
    buffer, time = (
        jxr.Buffer(9, sampler=jxr.GoalRanking(2, 1.0, 1.0), hindsight=relabel),
        np.arange(3),
    )
    obs = {"achieved_goal": time * 1.0, "desired_goal": time * 0.0}
    steps = jxr.Transition(obs, time, time, obs, time < 0, time < 0)
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
    batch = buffer.sample(state, KEY, 200, sampler=jxr.Uniform())
    goal = batch.data.obs["desired_goal"]
    state = buffer.update_priorities(state, batch.index, 2 + 2 * goal)
    batch = buffer.sample(state, KEY, 200)
    assert buffer.stats(state).max_priority == 4 and set(batch.data.action.tolist()) == {0, 1}
    assert_close(batch.probability, (2 + 2 * batch.data.obs["desired_goal"]) / 10)


def mixed(shares, empty=""):
    buffers = {
        "b": jxr.Buffer(4, sampler=EXACT),
        "a": jxr.Buffer(4),
        "c": jxr.Buffer(4, sampler=EXACT),
    }
    states = {
        name: buffer.extend(buffer.init(0), 10 * "abc".index(name) + np.arange(4 * (name != empty)))
        for name, buffer in buffers.items()
    }
    return jxr.Mixture(buffers, dict(zip("abc", shares, strict=True))), states


@pytest.mark.slow
def test_a_mixture_follows_its_shares_in_every_run_of_rows():
    mixture, states = mixed([0.5, 0.27, 0.23])
    batch = mixture.sample(states, KEY, 50)
    source = np.asarray(mixture.source(batch.index))
    assert np.bincount(source).tolist() == [25, 14, 11] and (source == batch.data // 10).all()
    runs = np.lib.stride_tricks.sliding_window_view(source == 0, 10).sum(1)
    assert set(runs) <= {4, 5, 6} and (batch.probability == 0.25).all()

    states = mixture.update_priorities(states, batch.index[:10], batch.data[:10])
    for name in "bc":
        largest = batch.data[:10][source[:10] == "abc".index(name)].max()
        assert mixture.buffers[name].stats(states[name]).max_priority == int(largest)


@pytest.mark.slow
def test_traced_shares_choose_each_rows_member_at_random():
    mixture, states = mixed([1, 1, 1])
    sample = jax.jit(lambda shares: mixture.sample(states, KEY, (2000, 10), shares=shares))
    for shares in ([0.02, 0.98, 0.0], [1.0, 2.0, 5.0]):
        batch = sample(dict(zip("abc", shares, strict=True)))
        source = np.asarray(mixture.source(batch.index))
        assert (source == batch.data // 10).all() and (batch.probability == 0.25).all()
        found = np.bincount(source.ravel(), minlength=3) / source.size
        np.testing.assert_allclose(found, np.divide(shares, sum(shares)), rtol=0.15)
    updated = mixture.update_priorities(states, batch.index, batch.data)
    assert [mixture.buffers[x].stats(updated[x]).max_priority for x in "bc"] == [13, 23]
    nothing = sample(dict.fromkeys("abc", 0.0))
    assert not (nothing.mask.any() or nothing.weight.any())
    with pytest.raises(ValueError, match="At least one share"):
        mixture.sample(states, KEY, 4, shares=dict.fromkeys("abc", 0))


def test_a_share_of_less_than_a_row_is_drawn_over_many_batches():
    buffer = jxr.Buffer(2)
    states = {name: buffer.add(buffer.init(0), value) for name, value in [("few", 1), ("many", 0)]}
    mixture = jxr.Mixture(dict.fromkeys(states, buffer), {"few": 1, "many": 255})
    rows = mixture.sample(states, KEY, (4096, 32)).data
    assert rows.sum() == pytest.approx(rows.size / 256, rel=0.15)


def test_an_empty_member_and_one_without_a_share():
    mixture, states = mixed([1, 3, 0], empty="a")
    batch = jax.jit(jxr.Mixture.sample, static_argnums=3)(mixture, states, KEY, (2, 4))
    assert np.sort(mixture.source(batch.index)).tolist() == [[0, 1, 1, 1]] * 2
    assert (batch.mask == (mixture.source(batch.index) == 1)).all()
    assert not mixture.can_sample(states) and mixture.can_sample(mixed([1, 3, 0])[1], 4)


@pytest.mark.recent
@pytest.mark.devices
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_mixture_of_sharded_buffers(kind):
    mesh = jax.make_mesh((4,), ("data",), (getattr(jax.sharding.AxisType, kind),))
    sharded = jxr.Sharded(jxr.Buffer(4, 4, sampler=EXACT), mesh)
    mixture = jxr.Mixture({"a": sharded, "b": sharded}, {"a": 2, "b": 1})
    states = {n: sharded.add(sharded.init(0), np.arange(4) + 10 * (n == "b")) for n in "ab"}
    batch = mixture.sample(states, KEY, 12)
    assert mixture.sample(states, KEY, 12, shares={"a": 0, "b": 1}).index.source.all()
    states = mixture.update_priorities(states, batch.index, batch.data)
    assert [sharded.stats(states[name]).max_priority for name in "ab"] == [3, 13]
    with pytest.raises(ValueError, match="rows for 'a'=6 does not divide"):
        mixture.sample(states, KEY, 9)


def test_mistakes_with_a_mixture():
    mixture, states = mixed([1, 1, 1])
    buffer, index = mixture.buffers["a"], mixture.sample(states, KEY, 3).index
    for message, mistake in {
        r"shares must be a dict with the keys \['a'\]": lambda: jxr.Mixture(
            {"a": buffer}, {"b": 1}
        ),
        "At least one share": lambda: jxr.Mixture({"a": buffer}, {"a": 0}),
        "states must be a dict": lambda: mixture.sample(states["a"], KEY, 3),
        "batches alike.*float32.*int32": lambda: mixture.sample(
            states | {"a": buffer.init(0.0)}, KEY, 3
        ),
        "comes from a Mixture": lambda: buffer.update_priorities(states["a"], index, jnp.ones(3)),
        "does not come from a Mixture": lambda: mixture.source(buffer.locate(states["a"], 0)),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()
