"""Small inputs that break other replay libraries, each with its right value."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.history import KEY, assert_close

import jaxreplay as jxr


def exact(**options):
    return jxr.Prioritized(**({"alpha": 1.0, "beta": 1.0, "epsilon": 0.0} | options))


def filled(buffer, steps, **options):
    return buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps, **options)


def path(*places, rewards=None, end="truncated", goal=None):
    """An episode through `places`. With a goal, observations are goal dictionaries."""
    places = np.float32(places)
    count = len(places) - 1
    obs, next_obs = places[:-1], places[1:]
    if goal is not None:
        goals = np.full(count, goal, np.float32)
        obs, next_obs = ({"achieved_goal": x, "desired_goal": goals} for x in (obs, next_obs))
    last, rewards = np.arange(count) == count - 1, np.float32(rewards or [0] * count)
    flags = last & (end == "terminated"), last & (end == "truncated")
    return jxr.Transition(obs, places[:-1], rewards, next_obs, *flags)


def join(*episodes):
    return jax.tree.map(lambda *x: np.concatenate(x), *episodes)


def rows(batch, *columns):
    return set(zip(*(np.asarray(column).tolist() for column in columns), strict=True))


def index_of(batch, *values):
    at = np.array([np.flatnonzero(batch.data == value)[0] for value in values])
    return jax.tree.map(lambda x: x[at], batch.index)


def probabilities(buffer, state):
    batch = buffer.sample(state, KEY, 256)
    return dict(rows(batch, batch.data, batch.probability))


def test_write_across_the_seam():
    buffer = jxr.Buffer(5)
    state = buffer.extend(filled(buffer, np.array([1, 2, 3])), np.array([4, 5, 6]))
    assert buffer.contents(state)[0].tolist() == [2, 3, 4, 5, 6]


@pytest.mark.parametrize("sampler", [jxr.Uniform(), jxr.Uniform(replace=False), exact()])
def test_newest_step_in_a_tiny_batch(sampler):
    buffer = jxr.Buffer(8, sampler=sampler)
    batch = buffer.sample(buffer.add(buffer.init(0), 7), KEY, 1)
    assert (batch.data.tolist(), batch.weight.tolist(), batch.mask.tolist()) == ([7], [1], [True])


def test_filler_steps():
    relabel = jxr.Hindsight(lambda achieved, goal, _: achieved, probability=1.0)
    buffer = jxr.Buffer(20, 2, view=jxr.NStep(5, 1.0), hindsight=relabel)
    envs = path(0, 1, 2, 3, 4, 5, goal=0), path(10, 11, 12, 1000, 14, 15, goal=0)
    state = buffer.init(jax.tree.map(lambda x: x[0], envs[0]))
    for t in range(5):
        step = jax.tree.map(lambda *x, t=t: np.stack(x)[:, t], *envs)
        state = buffer.add(state, step, where=[True, t != 2])
    batch = buffer.sample(state, KEY, 512)
    assert buffer.size(state) == len(set(batch.data.action.tolist())) == 9
    assert_close(batch.probability, 1 / 9)
    assert max(batch.data.reward.max(), batch.data.obs["desired_goal"].max()) < 1000


@pytest.mark.parametrize(
    ("end", "discounts"),
    [("truncated", [0.125, 0.125, 0.25, 0.5]), ("terminated", [0.125, 0, 0, 0])],
)
def test_n_step_at_the_end_of_an_episode(end, discounts):
    buffer = jxr.Buffer(8, view=jxr.NStep(3, 0.5))
    steps = join(path(0, 1, 2, 3, 4, rewards=[1, 2, 4, 8], end=end), path(9, 9, rewards=[99]))
    data = (batch := buffer.sample(filled(buffer, steps), KEY, 64)).data
    found = sorted(rows(batch, data.obs, data.reward, data.next_obs, data.discount))
    assert found[:4] == list(zip(range(4), [3, 6, 8, 8], [3, 4, 4, 4], discounts, strict=True))


def test_n_step_at_the_write_head():
    buffer = jxr.Buffer(4, view=jxr.NStep(3, 0.5))
    steps = path(*range(1, 8), rewards=[1, 2, 3, 4, 5, 6], end=None)
    data = (batch := buffer.sample(filled(buffer, steps), KEY, 64)).data
    assert {row for row in rows(batch, data.obs, data.reward, data.discount) if row[0] == 5} == {
        (5, 8, 0.25)
    }


def test_tree_drift():
    buffer = jxr.Buffer(150, sampler=exact())
    state = filled(buffer, np.arange(100))
    everything = buffer.sample(state, KEY, 100).index  # one stratum for each step

    def update(state, key):
        priority = 10 ** jax.random.uniform(key, (100,), minval=-6, maxval=6)
        return buffer.update_priorities(state, everything, priority), None

    state, _ = jax.lax.scan(update, state, jax.random.split(KEY, 10_000))
    state = buffer.update_priorities(state, everything, np.ones(100))
    batch = buffer.sample(state, KEY, 10_000)
    assert collections.Counter(batch.data.tolist()) == dict.fromkeys(range(100), 100)
    assert set(batch.probability.tolist()) == {np.float32(0.01)}


@pytest.fixture
def four():
    buffer = jxr.Buffer(4, sampler=exact())
    state = filled(buffer, np.arange(4))
    return buffer, state, buffer.sample(state, KEY, 256)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_poisoned_tree(four, poison):
    buffer, state, batch = four
    state = buffer.update_priorities(state, index_of(batch, 2), [poison])
    assert probabilities(buffer, state) == dict.fromkeys(range(4), 0.25)
    assert (buffer.stats(state).nonfinite_updates, buffer.stats(state).max_priority) == (1, 1)


def test_duplicates(four):
    buffer, state, batch = four
    state = buffer.update_priorities(state, index_of(batch, 2, 2, 2), [[2], [9], [4]])
    assert probabilities(buffer, state)[2] == 9 / 12


def test_late_update(four):
    buffer, state, batch = four
    state = buffer.update_priorities(buffer.add(state, 4), index_of(batch, 0), [9.0])
    assert probabilities(buffer, state) == dict.fromkeys(range(1, 5), 0.25)
    assert (buffer.stats(state).stale_updates, buffer.stats(state).max_priority) == (1, 1)


@pytest.mark.parametrize(("normalize", "weights"), [("buffer", [0.25, 0.125]), ("batch", [1, 0.5])])
def test_normalizers(normalize, weights):
    buffer = jxr.Buffer(4, sampler=exact(normalize=normalize))
    state = filled(buffer, np.arange(4), priority=[1, 2, 4, 8])
    batches = (buffer.sample(state, jax.random.key(seed), 2) for seed in range(99))
    batch = next(batch for batch in batches if set(batch.data.tolist()) == {2, 3})
    assert sorted(rows(batch, batch.data, batch.weight)) == list(zip([2, 3], weights, strict=True))


def relabeled(steps, strategy="future", reward_fn=None, terminated_fn=None, **options):
    relabel = jxr.Hindsight(reward_fn or jxr.sparse_reward(0.5), terminated_fn, strategy, 1.0)
    buffer = jxr.Buffer(64, hindsight=relabel)
    return buffer.sample(filled(buffer, steps, **options), KEY, 9000)


def test_last_state_as_a_goal():
    steps = path(10, 11, 12, 13, goal=99)
    assert set(relabeled(steps, "final").data.obs["desired_goal"].tolist()) == {13}
    data = jax.device_get(relabeled(steps).data)
    goals, counts = np.unique(data.obs["desired_goal"][data.action == 10], return_counts=True)
    assert goals.tolist() == [11, 12, 13]
    assert_close(counts, 1000, rtol=0.12)
    assert set(data.next_obs["desired_goal"][data.action == 12]) == {13}
    assert set(data.reward[data.action == 12]) == {0}


def test_reward_arguments():
    data = relabeled(
        path(1, 2, 5, goal=0), "final", lambda achieved, goal, _: achieved - 2 * goal
    ).data
    assert set(data.reward[data.action == 1].tolist()) == {-8}


def test_stale_terminal_flag():
    steps = path(0, 1, 2, 3, goal=3, end="terminated")
    data = (batch := relabeled(steps, "episode", terminated_fn=lambda a, goal, _: a == goal)).data
    found = rows(batch, data.obs["desired_goal"], data.action, data.terminated, data.truncated)
    assert sorted(found)[:3] == [(1, 0, True, False), (1, 1, False, False), (1, 2, False, True)]


def test_padding_as_data():
    steps = join(path(0, 1, 2, 3, 4, 5, goal=9), path(*[777] * 46, goal=9, end=None))
    batch = relabeled(steps, where=np.arange(50) < 5)
    assert set(batch.data.action.tolist()) == {0, 1, 2, 3, 4}
    assert set(batch.data.obs["desired_goal"].tolist()) == {1, 2, 3, 4, 5}
    assert_close(batch.probability, 0.2)


def windows(buffer, state):
    batch = buffer.sample(state, KEY, 256)
    return {
        tuple(obs[mask].tolist())
        for obs, mask in zip(*jax.device_get((batch.data.obs, batch.mask)), strict=True)
    }


def test_wrapped_episodes():
    buffer = jxr.Buffer(8, view=jxr.Sequence(3))
    found = windows(
        buffer, filled(buffer, join(path(*range(7)), path(*range(10, 15)), path(20, 21)))
    )
    assert {w for w in found if len(w) == 3} == {(3, 4, 5), (10, 11, 12), (11, 12, 13)}
    assert {w for w in found if 20 in w} == {(20,)}


def test_final_observation_stored_once():
    buffer = jxr.Buffer(3, storage=jxr.Compact())
    batch = buffer.sample(filled(buffer, join(path(0, 1, 2), path(100, 101, end=None))), KEY, 64)
    assert rows(batch, batch.data.obs, batch.data.next_obs) == {(0, 1), (1, 2), (100, 101)}


def test_resume(tmp_path):
    buffer, steps = jxr.Buffer(8, view=jxr.Sequence(5)), path(0, 1, 2, 3, end=None)
    jxr.save(tmp_path, buffer, filled(buffer, steps))
    state = buffer.end_episodes(jxr.load(tmp_path, buffer, jax.tree.map(lambda x: x[0], steps)))
    found = windows(buffer, buffer.extend(state, path(10, 11, 12)))
    assert found == {(0, 1, 2), (1, 2), (2,), (10, 11), (11,)}


def test_donation_straight_from_init():
    relabel = jxr.Hindsight(jxr.sparse_reward(0.5))
    buffer = jxr.Buffer(8, sampler=jxr.GoalRanking(4), hindsight=relabel, storage=jxr.Compact())
    step = jax.tree.map(lambda x: jnp.asarray(x[0]), path(0, 1, goal=1))
    state = buffer.init(step)
    assert buffer.size(jax.jit(buffer.add, donate_argnums=0)(state, step)) == 1
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state) if leaf.size > 8)


def test_a_relabelled_row_does_not_bootstrap_from_a_crash():
    def has_arrived(achieved, goal, _):
        return achieved == goal

    own = {"get_achieved": lambda obs: obs[0], "set_desired": lambda obs, x: obs.at[1].set(x)}
    with pytest.raises(ValueError, match="also pass get_desired="):
        jxr.Hindsight(jxr.sparse_reward(0.5), has_arrived, **own)
    own |= {"get_desired": lambda obs: obs[1], "strategy": "random", "probability": 1.0}
    relabel = jxr.Hindsight(jxr.sparse_reward(0.5), has_arrived, **own)
    buffer = jxr.Buffer(2, hindsight=relabel, view=jxr.NStep(1, 0.5))
    next_obs, yes = np.float32([[1, 9], [9, 9]]), np.ones(2, bool)  # a crash, and an arrival
    steps = jxr.Transition(next_obs * [0, 1], np.arange(2), np.zeros(2), next_obs, yes, ~yes)
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
    data = buffer.sample(state, jax.random.key(0), 64).data
    rows = zip(data.action.tolist(), data.obs[:, 1].tolist(), data.discount.tolist(), strict=True)
    assert set(rows) == {(0, 1, 0), (0, 9, 0), (1, 1, 0.5), (1, 9, 0)}
