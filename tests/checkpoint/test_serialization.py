"""States and settings pass through other libraries' serializers."""

import pickle

import jax
import numpy as np
import pytest
from jax import export
from support.history import COMPACT, EXAMPLE, KEY, assert_equal
from support.pairs import first_quick
from support.paths import FIXTURES

import jaxreplay as jxr


@pytest.mark.parametrize("library", ["pickle", "flax"])
def test_a_state_round_trips(library):
    buffer = jxr.Buffer(8, sampler=jxr.Prioritized(), storage=COMPACT, starts=jxr.Starts(2))
    state = buffer.add(buffer.init(EXAMPLE), EXAMPLE)
    if library == "flax":
        flax = pytest.importorskip("flax.serialization")
        back = flax.from_bytes(buffer.init(EXAMPLE), flax.to_bytes(state))
    else:
        back = pickle.loads(pickle.dumps(state))
    assert_equal(back, state)
    assert buffer.size(back) == 1


def test_a_function_of_a_states_leaves_can_be_exported():
    pytest.importorskip("flatbuffers")
    buffer = jxr.Buffer(4)
    leaves, structure = jax.tree.flatten(buffer.add(buffer.init(0), 7))
    size = jax.jit(lambda leaves: buffer.size(jax.tree.unflatten(structure, leaves)))
    assert export.deserialize(export.export(size)(leaves).serialize()).call(leaves) == 1


def test_settings_pickled_by_the_first_release():
    path = FIXTURES / "v1" / "settings.pickle"
    first, ranking, plain, step = pickle.loads(path.read_bytes())
    view, storage = jxr.Sequence(2, 1, jxr.NStep(2, 0.9)), jxr.Compact(4, -1)
    assert first == jxr.Buffer(
        8, 2, sampler=jxr.Prioritized(0.5), view=view, storage=storage, delay=1
    )
    assert (plain, step) == (jxr.Buffer(8), jxr.Transition(*range(6)))
    assert ranking.hindsight.reward_fn(0.0, 1.0, None) == -1
    assert plain.sample(plain.add(plain.init(0), 7), KEY, 1).data == 7
    assert pickle.loads(pickle.dumps(jxr.Compact(4))) == jxr.Compact(4)


@pytest.mark.recent
@pytest.mark.devices
def test_a_stack_from_pmap_returns_to_pmap(tmp_path):
    pytest.importorskip("orbax.checkpoint")
    buffer = jxr.Buffer(4)
    jxr.save(tmp_path, buffer, jax.pmap(lambda x: buffer.add(buffer.init(0), x))(np.arange(4)))
    steps, _ = jax.pmap(buffer.contents)(jxr.load(tmp_path, buffer, 0))
    assert steps[:, 0].tolist() == [0, 1, 2, 3]


@pytest.mark.recent  # JAX does not promise that an older release reads its pickles
@pytest.mark.slow
def test_what_the_second_release_pickled():
    """Each entry was made with three steps, numbered 1 to 3, and the `Stateful` drew ahead."""
    path = FIXTURES / "v2" / "everything.pickle"
    states, mixture, replay, expected = pickle.loads(path.read_bytes())
    for buffer, state, batch, stats in states:
        assert_equal(buffer.sample(state, KEY, 4).data, batch.data)
        assert buffer.read(state, batch.index).mask.any() and stats.size == 3
        assert buffer.size(buffer.add(state, EXAMPLE)) == 4
    assert mixture == jxr.Mixture({"a": jxr.Buffer(8)}, {"a": 1})
    assert [replay.sample(4, timeout=0).data.tolist() for _ in expected] == expected
    with pytest.raises(TimeoutError):  # its rate limit came too
        replay.sample(4, timeout=0)


def third_release_step(number):
    frames = (number + np.arange(5)[:, None] + np.zeros(300, int)).astype(np.uint8)
    return jxr.Transition(frames[:4], number, 1.0, frames[1:], False, number % 10 == 9)


def check_third_release(replay, expected):
    """It was given steps 0 to 39 and drew a batch. `expected` is what it drew after that."""
    for actions in expected:
        data = replay.sample(4, timeout=0).data
        assert data.action.tolist() == actions
        assert np.array_equal(data.obs, [third_release_step(number).obs for number in actions])
    with pytest.raises(TimeoutError):  # its rate limit's counts came too
        replay.sample(4, timeout=0)
    replay.add(third_release_step(40))
    steps = [third_release_step(number).next_obs for number in range(9, 41)]
    assert np.array_equal(replay.contents()[0].next_obs, steps)


@pytest.mark.recent
@pytest.mark.parametrize("which", first_quick(["in memory", "on disk", "not offloaded"]))
def test_what_the_third_release_pickled(which, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # one of them keeps its frames in a folder named "frames"
    pickles, expected = pickle.loads((FIXTURES / "v3" / "stateful.pickle").read_bytes())
    number = ["in memory", "on disk", "not offloaded"].index(which)
    check_third_release(pickle.loads(pickles[number]), expected[number])


@pytest.mark.recent
def test_what_the_third_releases_stateful_saved():
    parts = {"view": jxr.NStep(2, 0.5), "storage": jxr.Compact(4, episode_length=5)}
    replay = jxr.Stateful(
        jxr.Buffer(32, sampler=jxr.Prioritized(), **parts),
        third_release_step(0),
        prefetch=2,
        limit=jxr.RateLimit(0.5, min_size=20, slack=10),
        offload=jxr.Offload(),
    )
    replay.load(FIXTURES / "v3" / "stateful")
    _, expected = pickle.loads((FIXTURES / "v3" / "stateful.pickle").read_bytes())
    check_third_release(replay, expected[0])


def test_flax_refuses_to_restore_steps_that_lay_in_another_order():
    """Many rings keep their rows by time, unless the view is long. The shapes are the same."""
    serialization = pytest.importorskip("flax.serialization")
    by_ring, by_time = (
        jxr.Buffer(1024, 256, view=jxr.Sequence(n, cross_episodes=True)).init(0.0) for n in (3, 2)
    )
    with pytest.raises(ValueError, match="by_time"):
        serialization.from_bytes(by_time, serialization.to_bytes(by_ring))
