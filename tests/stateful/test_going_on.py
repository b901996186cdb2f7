"""After a load, an `open` or an assignment, a `Stateful` has the right steps and chances."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.history import EXAMPLE, Source, assert_close, hindsight
from support.pairs import first_quick
from support.waiting import held

import jaxreplay as jxr

RETURNS = jxr.Buffer(16, view=jxr.NStep(3, 1.0))


def step(obs, reward=1.0):
    return jxr.Transition(obs, 0, reward, obs + 1, False, False)


@pytest.fixture(scope="module")
def midway(tmp_path_factory):
    """Saved five steps into an episode."""
    replay = jxr.Stateful(RETURNS, step(0.0))
    for time in range(5):
        replay.add(step(time + 0.1))
    replay.save(path := tmp_path_factory.mktemp("midway"))
    return path


def returns(replay):
    return replay.read(replay.locate(np.arange(5))).data.reward.tolist()


@pytest.mark.parametrize(
    ("obs", "continued", "goes_on"),
    [(0.0, None, False), (5.1, None, True), (0.0, True, True), (5.1, False, False)],
)
def test_an_episode_goes_on_only_if_the_next_step_follows(midway, obs, continued, goes_on):
    loaded = jxr.Stateful(RETURNS, step(0.0), check=False)
    loaded.load(midway, continued=continued)
    opened = jxr.Stateful.open(midway, RETURNS, continued=continued, check=False)
    for replay in loaded, opened, pickle.loads(pickle.dumps(opened)):
        replay.add(step(9.0), where=False)
        assert not replay.contents()[0].truncated.any()  # nothing has changed so far
        replay.add(step(obs, 100.0))
        replay.add(step(77.0, 100.0))  # only the first step is asked
        assert returns(replay) == ([3, 3, 3, 102, 201] if goes_on else [3, 3, 3, 2, 1])


@pytest.mark.parametrize("kind", first_quick(["plain", "offloaded", "sharded", "no next_obs"]))
def test_each_ring_goes_on_or_ends_by_itself(kind, tmp_path):
    def steps(*numbers):
        frames = np.uint8(numbers)[..., None].repeat(1024, -1)
        no, following = np.zeros(np.shape(numbers), bool), None if "no" in kind else frames + 1
        return jxr.Transition(frames, no, no, following, no, no)

    buffer = jxr.Buffer(32, 4)
    if kind == "sharded":
        buffer = jxr.Sharded(buffer, jax.sharding.Mesh(jax.devices()[:2], "data"))
    offload = jxr.Offload() if kind == "offloaded" else None
    replay = jxr.Stateful(
        buffer, jax.tree.map(lambda x: x[0], steps(0)), offload=offload, check=False
    )
    replay.add(steps(10, 20, 30, 40))
    replay.save(tmp_path)
    replay.load(tmp_path)
    later, where = steps([99, 99, 99], [11, 21, 99]), np.array([[0, 1, 0], [1, 1, 0]])
    replay.extend(jax.device_put(later), where, env=[0, 1, 2])
    replay.add(steps(41), env=[3])
    ended = replay.contents()[0].truncated[0].tolist()
    assert ended == ([True, True, False, True] if "no" in kind else [False, True, False, False])


def test_a_state_that_is_edited_after_a_load_still_ends_its_episode(midway):
    replay = jxr.Stateful.open(midway, RETURNS, check=False)
    replay.state = RETURNS.rewrite(replay.state, replay.locate(0), {"action": 1})
    replay.add(step(0.0, 100.0))
    assert returns(replay) == [3, 3, 3, 2, 1]


def test_a_pickle_ends_the_episode_of_a_writer():
    with jxr.Stateful(RETURNS, step(0.0), check=False) as replay, replay.writer(0) as writer:
        writer.add(step(0.0))
        writer.flush()
        copy = pickle.loads(pickle.dumps(replay))
    copy.add(step(50.0))
    assert [len(episode.reward) for episode in copy.episodes()] == [1, 1]


def test_an_index_outlives_a_load_of_the_checkpoint_that_was_opened(midway):
    index = (replay := jxr.Stateful.open(midway, RETURNS, check=False)).locate(np.arange(5))
    replay.load(midway)
    assert replay.read(index).mask.all()


def test_an_opened_buffer_with_just_room_refuses_to_overwrite(tmp_path):
    buffer = jxr.Buffer(10)
    jxr.save(tmp_path, buffer, buffer.extend(buffer.init(0), np.arange(5)))
    with jxr.Stateful.open(tmp_path) as replay:
        for call in lambda: replay.add(5), lambda: replay.extend(np.arange(3)):
            with pytest.raises(ValueError, match=r"would overwrite.*buffer="):
                call()
        with pytest.raises(RuntimeError, match="would overwrite"), replay.writer(0) as writer:
            writer.add(5)
        replay.pop(1)
        replay.add(5)
        assert held(replay) == [1, 2, 3, 4, 5]
    (roomy := jxr.Stateful.open(tmp_path, jxr.Buffer(5))).add(5)
    assert held(roomy) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "parts",
    [
        {"sampler": jxr.Prioritized(0.5, 1.0, 0.25, "none", False, "max_stored")},
        {"sampler": jxr.Uniform(replace=False, newest=3), "starts": jxr.Starts(2, 3)},
    ],
)
def test_open_draws_as_the_saved_buffer_did(parts, tmp_path):
    buffer = jxr.Buffer(10, **parts)
    jxr.save(tmp_path, buffer, buffer.extend(buffer.init(0), np.arange(5)))
    assert jxr.Stateful.open(tmp_path).buffer == jxr.Buffer(5, **parts)


def prioritized(alpha, **options):
    return jxr.Buffer(8, sampler=jxr.Prioritized(alpha, **options))


def test_another_alpha_applies_to_the_steps_that_are_held():
    replay = jxr.Stateful(prioritized(1.0), 0)
    replay.add(0, priority=100.0)
    replay.buffer = prioritized(0.5)
    replay.add(1, priority=100.0)
    assert_close(replay.inspect(replay.locate([0, 1]))["probability"], np.array([0.5, 0.5]))
    replay.buffer = prioritized(0.0)
    replay.buffer = prioritized(0.0, beta=1.0)
    with pytest.raises(ValueError, match="With alpha=0 no priorities were kept"):
        replay.buffer = prioritized(0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (jxr.Prioritized(0.9, normalize="buffer"), {"alpha": 0.3, "epsilon": 0.5}),
        (jxr.GoalRanking(3), {"alpha": 0.3, "goal_alpha": 1.0, "epsilon": 0.5}),
    ],
)
def test_retuned_chances_are_those_of_a_buffer_that_always_had_the_new_numbers(old, new):
    buffers = [
        jxr.Buffer(20, 2, sampler=sampler, hindsight=hindsight(), delay=1)
        for sampler in (old, dataclasses.replace(old, **new))
    ]
    changed, always = (jxr.Stateful(buffer, EXAMPLE, check=False) for buffer in buffers)
    source, index = Source(2), None
    first, second = source.block(16), source.block(4)
    for replay in changed, always:
        replay.extend(*first)
        index = index or replay.sample(8).index
        replay.update_priorities(index, np.arange(8.0))
    changed.buffer = buffers[1]
    for _ in range(2):
        assert_close(*(x.inspect(x.locate(np.arange(20))) for x in (changed, always)), 1e-4)
        for replay in changed, always:
            replay.extend(*second)


@pytest.mark.parametrize("how", ["load", "assign", "another run"])
def test_an_index_from_before_never_names_another_step(how, tmp_path):
    replay = jxr.Stateful(buffer := prioritized(1.0, epsilon=0.0), {"x": 0})
    replay.add({"x": 1})
    replay.save(tmp_path)
    state = jax.tree.map(jnp.copy, replay.state)
    replay.add({"x": 2})
    index = replay.locate([0, 1])
    if how == "another run":
        jxr.save(tmp_path, buffer, buffer.add(buffer.init({"x": 0}), {"x": 5}))
    replay.load(tmp_path) if how != "assign" else setattr(replay, "state", state)
    replay.add({"x": 3})
    replay.update_priorities(index, np.array([7.0, 8.0]))
    replay.rewrite(index[:], {"x": np.array([70, 80])})
    first, now = (1, 5) if how == "another run" else (7, 70), replay.locate([0, 1])
    assert_close(replay.inspect(now)["priority"], np.array([first[0], 1]))
    assert replay.read(now).data["x"].tolist() == [first[1], 3] and not replay.read(index).mask[1]
    assert replay.stats().stale_updates == 1 + (how == "another run")


@pytest.mark.devices
def test_the_state_stays_on_its_device(tmp_path):
    first, second = jax.devices()[:2]
    replay = jxr.Stateful(jxr.Buffer(4), {"x": 0})
    replay.add({"x": 1})
    replay.save(tmp_path)
    replay.rewrite(replay.locate(0), jax.device_put({"x": 2}, second))
    assert replay.heads().devices() == {first}
    with jax.default_device(second):
        replay.load(tmp_path)
        replay.add({"x": 3})
        assert replay.sample(1).weight.devices() == {first}
        made_there = jxr.Stateful(jxr.Buffer(4), 0)
    replay.state = jax.device_put(replay.state, second)
    assert replay.heads().devices() == {first} and made_there.heads().devices() == {second}


@pytest.mark.recent
@pytest.mark.parametrize("call", ["add", "update_priorities"])
def test_an_argument_whose_computation_fails_harms_nothing(call):
    def fail(_):
        raise MemoryError

    @jax.jit
    def failing(x):
        slowly = jax.lax.fori_loop(0, 20, lambda _, x: jnp.tanh(x @ x), x)  # so it returns first
        return jax.pure_callback(fail, jax.ShapeDtypeStruct((1,), np.float32), slowly)

    mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
    replay = jxr.Stateful(jxr.Sharded(jxr.Buffer(4, 1, sampler=jxr.Prioritized()), mesh), 0.0)
    replay.add(np.ones(1))
    arguments = [] if call == "add" else [replay.sample(1).index]
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="MemoryError"):
        getattr(replay, call)(*arguments, failing(jnp.ones((300, 300))))
    assert held(replay) == [1] and replay.sample(1).weight == 1


def test_episodes_of_a_leaf_of_size_0():
    replay = jxr.Stateful(jxr.Buffer(4), example := step(0.0)._replace(extras=np.zeros(0)))
    replay.add(example)
    assert [episode.extras.shape for episode in replay.episodes("extras")] == [(1, 0)]
