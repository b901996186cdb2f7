"""`diagnose` both ways: sound data gets no sentence, and each mistake gets its own."""

import pickle
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from support import recordings
from support.history import KEY
from support.pairs import first_quick, slow

import jaxreplay as jxr
from jaxreplay._diagnose import diagnosis
from jaxreplay._util import messages

SIGNS = {"reset": "after the reset", "filler": "filler", "gap": "a gap", "nan": "not finite"}
N_STEP = jxr.NStep(3, 0.9)


def kinds(sentences):
    return [kind for sentence in sentences for kind, sign in SIGNS.items() if sign in str(sentence)]


def first(steps, axes=2):
    return jax.tree.map(lambda x: x[(0,) * axes], steps)


def found(steps, where, wrap=lambda buffer: buffer, **parts):
    buffer = wrap(jxr.Buffer(where.size, where.shape[1], **{"view": N_STEP} | parts))
    return jxr.diagnose(buffer, buffer.extend(buffer.init(first(steps)), steps, where))


def check(recording, *mistakes, **parts):
    steps, where = recording.made(None)
    for share in 0.1, 0.3, 1:  # a false alarm is likeliest while there is little to go by
        early = np.arange(len(where))[:, None] < share * len(where)
        assert found(steps, where & early, **parts) == []
    for mistake in mistakes:
        right = "gap" if mistake == "no flags" else mistake
        assert kinds(found(*recording.made(mistake), **parts)) == [right]


TASKS = "Pendulum-v1", "CliffWalking-v1", "CartPole-v1", "MountainCar-v0", "Acrobot-v1"


@pytest.mark.parametrize("task", first_quick(TASKS, 2))
def test_gymnasium(task):
    check(recordings.gymnasium(task, "SameStep"), "reset", "gap", "no flags")
    check(recordings.gymnasium(task, "NextStep"), "filler")


@pytest.mark.parametrize("task", slow(["FrozenLake-v1", "Blackjack-v1", "CartPole-v1"]))
def test_tasks_that_only_terminate(task):
    check(recordings.gymnasium(task, "SameStep", limit=500), "reset")
    check(recordings.gymnasium(task, "NextStep", limit=500), "filler")


@pytest.mark.parametrize("task", slow(["CartPole-v1", "Pendulum-v1", "Breakout-MinAtar"]))
def test_gymnax(task):
    """In CartPole and Pendulum, XLA rounds `final_observation` and the next `obs` differently."""
    check(recordings.gymnax(task), "reset", "no flags")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:JAXopt is no longer", "ignore:Brax System", "ignore:Accessing")
def test_brax():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        recording = recordings.brax("inverted_pendulum", 20)
    check(recording, "reset", "gap")


@pytest.mark.parametrize(
    ("mode", "mistake"), slow([("NextStep", "filler"), ("SameStep", "reset")], most=1)
)
@pytest.mark.exhaustive
def test_atari_with_lives(mode, mistake):
    recording = recordings.atari("breakout", mode, life_loss_info=True)
    check(recording, mistake, storage=jxr.Compact(4, episode_length=10))
    assert warned(*recording.made(None)) == []
    frames = recording.steps._replace(  # single frames, which give less away than stacks
        obs=recording.steps.obs[:, :, -1], next_obs=recording.steps.next_obs[:, :, -1]
    )
    check(recording._replace(steps=frames))


def line(obs, next_obs=None, terminated=False, truncated=False, reward=1.0):
    """`(steps, where)` of one environment."""
    obs = np.asarray(obs, np.float32)
    columns = obs, 0, reward, obs + 1 if next_obs is None else next_obs, terminated, truncated
    leaves = [np.broadcast_to(x, obs.shape)[:, None] for x in columns]
    return jxr.Transition(*leaves), np.ones((len(obs), 1), bool)


TIME, NOISE = np.arange(200), np.random.default_rng(0).normal(size=(2, 200))
SOUND = {
    "lives": line(TIME, terminated=TIME % 10 == 9, reward=0.0),
    "lives and game overs": line(TIME % 50, terminated=TIME % 10 == 9, reward=0.0),
    "cut without a reset": line(TIME, truncated=TIME % 10 == 9),
    "standing still": line(0 * TIME, 0.0, truncated=TIME % 10 == 9, reward=0.0),
    "a round trip": line(TIME % 5, (TIME + 1) % 5, truncated=TIME % 10 == 9),
    "either zero": line(0.0 * (-1) ** TIME, 0.0),
    **{
        f"noise of {size}": line(
            TIME % 20 + size * NOISE[0], TIME % 20 + 1 + size * NOISE[1], truncated=TIME % 20 == 19
        )
        for size in (1e-6, 5e-4, 0.03, 1)
    },
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_data_that_looks_suspicious(name):
    assert found(*SOUND[name]) == []


def test_a_gap_matters_only_if_a_part_reads_across_it():
    steps = line([0, 1, 50, 51])
    (sentence,) = found(*steps)
    assert re.search("position 1 of environment 0.*truncated.*end_episodes", sentence)
    assert found(*steps, view=jxr.NStep(1, 0.9)) == []


def test_values_that_are_not_finite_are_named_by_leaf():
    step = {"a": np.float16(0), "b": {"c": np.zeros(2)}, "d": jnp.bfloat16(0), "n": 0, "key": KEY}
    buffer = jxr.Buffer(2)
    state = buffer.add(buffer.init(step), step | {"b": {"c": np.array([0, np.inf])}})
    state = buffer.add(state, step | {"d": jnp.bfloat16(np.nan)})
    assert [x.split()[0] for x in jxr.diagnose(buffer, state)] == ["step['b']['c']", "step['d']"]
    assert jxr.diagnose(buffer, buffer.pop(state, 2)[0]) == []  # what has left does not count


def test_any_block_and_span_find_the_same(monkeypatch, capsys):
    """Every step is read, and so is every pair, also where two blocks or spans meet."""
    monkeypatch.setattr(diagnosis, "_BLOCK_STEPS", 4)
    monkeypatch.setattr(diagnosis, "_SPAN", 8)
    buffer = jxr.Buffer(42, 2, view=N_STEP)
    for fault in range(10, 29):  # the rings wrap, and hold the times from 9 on
        steps, _ = jax.tree.map(lambda x: x.repeat(2, 1), line(np.arange(30)))
        steps.obs[fault:, 1] += 50
        steps.next_obs[fault:, 1] += 50
        steps.reward[fault, 0] = np.nan
        sentences = jxr.diagnose(buffer, buffer.extend(buffer.init(first(steps)), steps))
        places = re.findall(r"position (\d+) of environment (\d)", " ".join(sentences))
        assert sorted(places) == sorted([(f"{fault - 9}", "0"), (f"{fault - 10}", "1")])
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(messages, "PATIENCE", -1)
    jxr.diagnose(buffer, buffer.extend(buffer.init(first(steps)), steps))
    assert capsys.readouterr().err.endswith("diagnose: 100%\n")


GOALS = {"achieved_goal": 0.0, "desired_goal": 0.0}
RANKING = {"sampler": jxr.GoalRanking(9), "hindsight": jxr.Hindsight(jxr.sparse_reward(1))}
DROUGHTS = {
    "delay=5 withholds.*lower the delay": {"delay": 5},
    "length=6.*allows none.*5 more": {"starts": jxr.Starts(length=6)},
    "only from finished episodes.*end_episodes": RANKING,
}


@pytest.mark.parametrize("cause", first_quick(DROUGHTS))
def test_why_nothing_can_be_drawn(cause):
    step = jxr.Transition(GOALS, 0, 0.0, GOALS, False, False)
    replay = jxr.Stateful(jxr.Buffer(8, **DROUGHTS[cause]), step)
    assert replay.diagnose() == []
    for _ in range(3):
        replay.add(step)
    (sentence,) = replay.diagnose()
    assert re.search(f"None of the 3 steps.*{cause}", sentence)
    with pytest.raises(ValueError, match=f"Cannot sample.*{cause}"):
        replay.sample(1)


def test_priorities_that_are_all_zero():
    buffer = jxr.Buffer(4, sampler=jxr.Prioritized(epsilon=0))
    (sentence,) = jxr.diagnose(buffer, buffer.add(buffer.init(0), 1, priority=0))
    assert "every priority is 0" in sentence


def test_a_storage_that_holds_less_than_its_capacity():
    steps, where = line(TIME % 2, truncated=TIME % 2 == 1)
    buffer = jxr.Buffer(100, 1, storage=jxr.Compact())
    (sentence,) = jxr.diagnose(buffer, buffer.extend(buffer.init(first(steps)), steps, where))
    assert re.search("holds only 7.% of the capacity.*episode_length=", sentence)


@pytest.mark.recent
@pytest.mark.devices
@pytest.mark.slow
def test_sharded():
    recording = recordings.gymnasium("Pendulum-v1", "SameStep")
    for mistake in None, "reset", "gap":
        steps, where = jax.tree.map(lambda x: x.repeat(2, 1), recording.made(mistake))
        where[:, 0] = False
        sharded = found(steps, where, lambda x: jxr.Sharded(x, Mesh(jax.devices(), "data")))
        assert sharded == found(steps, where) and len(sharded) == bool(mistake)


def test_a_stack_of_states_and_a_traced_one():
    buffer = jxr.Buffer(4)
    states = jax.vmap(lambda x: buffer.add(buffer.init(0.0), x))(np.float32([0, np.nan]))
    (sentence,) = jxr.diagnose(buffer, states)
    assert sentence.startswith("State 1 of the stack: step holds")
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(jxr.diagnose)(buffer, states)


def warned(steps, where, block=1, array=np.asarray, **parts):
    """What a `Stateful` warns of, if it gets the steps in blocks, and is then sampled."""
    buffer = jxr.Buffer(where.size, where.shape[1], **{"view": N_STEP} | parts)
    replay = jxr.Stateful(buffer, first(steps))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for start in range(0, len(where), block):
            rows = start if block == 1 else slice(start, start + block)
            given = jax.tree.map(lambda x, rows=rows: array(x[rows]), (steps, where))
            (replay.add if block == 1 else replay.extend)(*given)
        if block > 1:
            replay.sample(1)
        copy = pickle.loads(pickle.dumps(replay))
        copy.state = copy.state  # which makes it look again
        copy.sample(1)
    assert all(warning.filename == __file__ for warning in caught)
    sentences = [str(warning.message) for warning in caught]
    assert sentences == replay.diagnose()
    return sentences


@pytest.mark.parametrize("block", first_quick([64, 1, 7, 200]))
@pytest.mark.parametrize("mistake", [None, "reset", "filler", "gap"])
def test_stateful_warns_once_of_the_same(mistake, block):
    recording = recordings.gymnasium(
        "Pendulum-v1", "NextStep" if mistake == "filler" else "SameStep"
    )
    assert kinds(warned(*recording.made(mistake), block)) == [mistake] * bool(mistake)


@pytest.mark.slow
def test_stateful_with_steps_on_the_device():
    recording = recordings.gymnasium("Pendulum-v1", "SameStep")
    assert kinds(warned(*recording.made("reset"), array=jnp.asarray)) == ["reset"]


def test_the_next_sample_checks_what_extend_brought():
    replay = jxr.Stateful(jxr.Buffer(2**16), 0.0)
    replay.extend(np.zeros(3))
    replay.sample(1)
    replay.extend(np.where(np.arange(40_000) == 4000, np.nan, 0))
    with pytest.warns(UserWarning, match="not finite, as at position 4003"):
        replay.sample(1)


def test_stateful_goes_on_checking_in_a_long_run():
    replay = jxr.Stateful(jxr.Buffer(2**16, 256), 0.0)
    with pytest.warns(UserWarning, match="not finite"):
        for time in range(3000):
            replay.add(np.full(256, np.nan if time > 1000 else 0))
