"""Ordinary input just works, and bad input gets an error that names the cause and the fix."""

import collections
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import history
from support.history import KEY, assert_equal
from support.paths import FIXTURES

import jaxreplay as jxr
from jaxreplay._ops import compat

STEP = jxr.Transition(np.zeros(3), 0, 0, np.zeros(3), False, False)
GOALS = {"achieved_goal": np.zeros(2), "desired_goal": np.zeros(2)}
GOAL_STEP = STEP._replace(obs=GOALS, next_obs=GOALS)
REWARD = jxr.sparse_reward(0.1)


def batched(step, *lead):
    return jax.tree.map(lambda x: np.broadcast_to(x, (*lead, *np.shape(x))), step)


def add(step, envs=None, example=STEP, method="add", **options):
    buffer = jxr.Buffer(8, envs, sampler=jxr.Prioritized())
    return getattr(buffer, method)(buffer.init(example), step, **options)


def init(example=STEP, **parts):
    return jxr.Buffer(8, **parts).init(example)


def relabel(*arguments, example=GOAL_STEP, **options):
    return init(example, hindsight=jxr.Hindsight(*arguments, **options))


def sample(*arguments, **options):
    return jxr.Buffer(8).sample(init(), *arguments, **options)


def update(index, priority):
    return jxr.Buffer(8).update_priorities(init(), index, priority)


def rewrite(values, where=None, **parts):
    buffer = jxr.Buffer(8, **parts)
    return buffer.rewrite(init(**parts), sample(KEY, 4).index, values, where)


def rank(**options):
    buffer = jxr.Buffer(8, sampler=jxr.GoalRanking(4), hindsight=jxr.Hindsight(REWARD))
    return buffer.add(buffer.init(GOAL_STEP), GOAL_STEP, **options)


MISTAKES = {
    "capacity must be at least 1": lambda: jxr.Buffer(0),
    "capacity must be a whole number, got 1.5": lambda: jxr.Buffer(1.5),
    "capacity must be a whole number, got '8'": lambda: jxr.Buffer("8"),
    "at most 2..30 steps.*Sharded": lambda: jxr.Buffer(2e9).init(0),
    "num_envs must be at least 1": lambda: jxr.Buffer(8, 0),
    "would withhold all 4 steps": lambda: jxr.Buffer(8, 2, delay=4),
    r"Write Prioritized\(...\)": lambda: jxr.Buffer(8, sampler=jxr.Prioritized),
    "view must be an NStep": lambda: jxr.Buffer(8, view=jxr.Uniform()),
    "alpha must be finite and at least 0": lambda: jxr.Prioritized(alpha=np.nan),
    "beta must be between 0 and 1": lambda: jxr.Prioritized(beta=2),
    "Call the schedule": lambda: jxr.Prioritized(beta=lambda t: 0.4),
    "must be a scalar.*vmap": lambda: jxr.NStep(3, jnp.ones(2)),
    "'batch', 'buffer', 'none'; got 'max'": lambda: jxr.Prioritized(normalize="max"),
    "n must be at least 1": lambda: jxr.NStep(0, 0.9),
    "9 steps is longer.*ring of 8": lambda: jxr.Buffer(16, 2, view=jxr.Sequence(6, 3)),
    "GoalRanking.*got hindsight=None": lambda: jxr.Buffer(8, sampler=jxr.GoalRanking(4)),
    "GoalRanking.*strategy='final'": lambda: jxr.Buffer(
        8, sampler=jxr.GoalRanking(4), hindsight=jxr.Hindsight(REWARD, strategy="final")
    ),
    "a goal belongs to one episode": lambda: jxr.Buffer(
        8, view=jxr.Sequence(2, cross_episodes=True), hindsight=jxr.Hindsight(REWARD)
    ),
    "NStep needs.*dict.*Transition": lambda: init({"x": 0}, view=jxr.NStep(2, 0.9)),
    "Compact needs.*Transition": lambda: init({"x": 0}, storage=jxr.Compact()),
    "end_episodes needs.*Transition": lambda: jxr.Buffer(8).end_episodes(init(0)),
    "one flag.*no leading axes": lambda: init(batched(STEP, 4), view=jxr.Sequence(2)),
    "'a' is a Stateful. Use Stateful.mix": lambda: jxr.Mixture(
        {"a": jxr.Stateful(jxr.Buffer(8), 0)}, {"a": 1}
    ),
    "holds no arrays": lambda: init(None),
    r"example is empty, with shapes \(0, 3\)": lambda: init(np.zeros((0, 3))),
    r"step.obs should have shape \(4, 3\), got \(3,\). Add the environment axis": lambda: add(
        STEP, 4
    ),
    "with num_envs, .*; for several steps": lambda: add(batched(STEP, 4)),
    r"\(3, 3\), got \(3,\). Add the environment axis.*None.(?! Or)": lambda: add(STEP, 3),
    r"example.extras\['id'\] must be a number.*got str": lambda: init(
        STEP._replace(extras={"id": "a"})
    ),
    "step.next_obs must be a number.*array of object": lambda: add(
        STEP._replace(next_obs=np.array([None]))
    ),
    "use extend": lambda: add(batched(STEP, 5, 4), 4),
    "for a single step, use add": lambda: add(batched(STEP, 4), 4, method="extend"),
    r"must start with the axes \[time, num_envs\]": lambda: add(
        batched(STEP, 4, 5), 4, method="extend"
    ),
    "did the example given to init have that axis": lambda: add(
        batched(STEP, 4), 4, batched(STEP, 4)
    ),
    "step.reward.*Squeeze": lambda: add(batched(STEP._replace(reward=np.ones(1)), 4), 4),
    "step.obs.*Reshape": lambda: add(STEP._replace(obs=np.ones(1))),
    "step.action is stored as int32, got float64": lambda: add(STEP._replace(action=0.5)),
    "step.next_obs is missing": lambda: add(STEP._replace(next_obs=None)),
    "step.extras is not in the example": lambda: add(STEP._replace(extras=1)),
    r"where needs one value per step: \[num_envs\]": lambda: add(batched(STEP, 4), 4, where=True),
    "priority needs one value per step": lambda: add(STEP, priority=[1, 2]),
    "Leave out priority=": lambda: rank(priority=1.0),
    "batch_size.*traced.*static_argnames": lambda: jax.jit(lambda size: sample(KEY, size))(4),
    "batch_size must be at least 1": lambda: sample(KEY, 0),
    "needs one key.*got int": lambda: sample(4, KEY),
    "beta must be between 0 and 1, got -1": lambda: sample(KEY, 4, beta=-1),
    "one priority per row.*sequence_priority": lambda: update(
        sample(KEY, 4).index, np.ones((4, 2))
    ),
    "index must be batch.index": lambda: update(np.arange(4), np.ones(4)),
    "state must be what init or add returned": lambda: jxr.Buffer(8).add(STEP, init()),
    "made for 1 rings of 8.*has 1 rings of 9": lambda: jxr.Buffer(9).size(init()),
    "made for.*Uniform.*has.*Prioritized": lambda: jxr.Buffer(8, sampler=jxr.Prioritized()).size(
        init()
    ),
    "does not track": lambda: jxr.Buffer(8, view=jxr.NStep(2, 0.9)).sample(init(), KEY, 1),
    "under jax.vmap": lambda: jxr.Buffer(8).size(jax.vmap(init)(np.zeros(2))),
    "looks for obs..achieved_goal...*get_achieved": lambda: relabel(REWARD, example=STEP),
    "pass set_desired": lambda: relabel(REWARD, example=STEP, get_achieved=lambda obs: obs),
    "next_obs.*is None": lambda: relabel(REWARD, example=GOAL_STEP._replace(next_obs=None)),
    "cannot be traced.*sparse_reward": lambda: relabel(lambda a, g, _: np.linalg.norm(a - g)),
    r"reward_fn gave shape \(2,\)": lambda: relabel(lambda a, g, _: a - g),
    "reward_fn returned None": lambda: relabel(lambda a, g, _: None),
    r"terminated_fn gave shape \(2,\)": lambda: relabel(REWARD, lambda a, g, _: a == g),
    "set_desired gave shape": lambda: relabel(REWARD, set_desired=lambda obs, goal: goal),
    "needs a threshold": lambda: jxr.Hindsight(jxr.sparse_reward),
    "Pass axis=1": lambda: init(
        STEP._replace(obs=np.ones((8, 4)), next_obs=None), storage=jxr.Compact(4)
    ),
    "does not fit the observation": lambda: init(GOAL_STEP, storage=jxr.Compact({"pixels": 4})),
    "alike in structure": lambda: init(STEP._replace(next_obs=np.ones(2)), storage=jxr.Compact()),
    "probably not 3 frames.*Pass axis=2": lambda: init(
        STEP._replace(obs=np.ones((84, 84, 9)), next_obs=None), storage=jxr.Compact(3)
    ),
    "episode_length must be finite and at least 1": lambda: jxr.Compact(episode_length=0),
    r"looks like \[num_envs, time\]": lambda: add(batched(STEP, 4, 2), 4, method="extend"),
    "example.terminated.*one flag per agent": lambda: init(
        STEP._replace(terminated=np.ones(3)), view=jxr.NStep(2, 0.9)
    ),
    "step.terminated.*one flag per agent": lambda: add(STEP._replace(terminated=np.ones(3))),
    "step.action is stored as int32, which cannot hold 1099511627776": lambda: add(
        STEP._replace(action=np.int64(2**40))
    ),
    "uint8, which cannot hold -1": lambda: add(-1, example=np.uint8(0)),
    "stride must be at least 1": lambda: jxr.Starts(0),
    "needs more steps than.*ring of 8": lambda: jxr.Buffer(8, starts=jxr.Starts(length=9)),
    "takes no starts=": lambda: jxr.Buffer(
        8, sampler=jxr.GoalRanking(4), hindsight=jxr.Hindsight(REWARD), starts=jxr.Starts(2)
    ),
    "Leave out discount=": lambda: jxr.Buffer(
        8, sampler=jxr.GoalRanking(4), hindsight=jxr.Hindsight(REWARD, discount=0.9)
    ),
    'discount.*needs strategy="future"': lambda: jxr.Hindsight(REWARD, None, "final", discount=0.9),
    "must be a Uniform, because": lambda: sample(KEY, 4, sampler=jxr.Prioritized()),
    "NStep needs episodes.*track_episodes=True": lambda: sample(KEY, 4, view=jxr.NStep(2, 0.9)),
    "extent needs episodes": lambda: jxr.Buffer(8).extent(init(), sample(KEY, 4).index),
    "read needs a key": lambda: jxr.Buffer(8).read(
        init(track_episodes=True), sample(KEY, 4).index, view=jxr.NStep(2, 0.9, random=True)
    ),
    "position must be whole numbers": lambda: jxr.Buffer(8).locate(init(), 0.5),
    "offset must be whole numbers": lambda: sample(KEY, 4).index.shift(0.5),
    "where needs the index's shape": lambda: rewrite({"reward": np.ones(4)}, [True]),
    "truncated cannot be rewritten": lambda: rewrite({"truncated": np.ones(4, bool)}),
    r"values\['rewards'\] names no leaf.*step.reward": lambda: rewrite({"rewards": np.ones(4)}),
    r"new step.obs should have shape \(4, 3\)": lambda: rewrite({"obs": np.ones(3)}),
    "observations cannot be rewritten": lambda: rewrite(
        {"obs": np.ones((4, 3))}, storage=jxr.Compact()
    ),
    r"Axis 1, of length 5.*agents": lambda: update(
        sample(KEY, 4).index, jxr.sequence_priority(*np.ones((2, 4, 5, 3)))
    ),
    r"is a test_inputs.Transition.*jaxreplay.Transition": lambda: init(
        collections.namedtuple("Transition", "obs")(0), view=jxr.NStep(2, 0.9)
    ),
    "terminated to be one flag, but it is a dict.*extras": lambda: init(
        STEP._replace(terminated={"a": False, "b": False}), view=jxr.NStep(2, 0.9)
    ),
    "one RGB frame, and a frame is no stack(?!.*axis=2)": lambda: init(
        STEP._replace(obs=np.ones((84, 84, 3)), next_obs=None), storage=jxr.Compact(3)
    ),
    r"batch.mask\[:, burn_in:\]": lambda: jxr.sequence_priority(np.ones((2, 3)), np.ones((2, 5))),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISTAKES[message]()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "zstandard", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[checkpoint\]"'):
        jxr.Stateful.open(FIXTURES / "v4" / "robot")
    with pytest.raises(ImportError, match=r'pip install "\.\[offload\]"'):
        jxr.Stateful(jxr.Buffer(8), np.zeros(2000, np.uint8), offload=jxr.Offload())


def test_what_needs_a_recent_jax_says_so(monkeypatch):
    monkeypatch.setattr(compat, "_VERSION", (0, 5, 3))
    mesh, buffer = jax.sharding.Mesh(jax.devices()[:1], "data"), jxr.Buffer(24, 4)
    old = FIXTURES / "v1/uniform"
    for call in (lambda: jxr.Sharded(buffer, mesh), lambda: jxr.load(old, buffer, history.EXAMPLE)):
        with pytest.raises(ImportError, match=r"needs JAX 0\.10\.2 or later"):
            call()


def test_numpy_arrays_may_be_reused_while_the_device_is_busy():
    """JAX reads an array that is aligned to 64 bytes in place, whenever it gets to it."""
    memory = np.zeros(4096 + 64, np.uint8)
    obs = memory[-memory.ctypes.data % 64 :][:4096].view(np.float32)
    buffer, learner = jxr.Buffer(60), jax.jit(lambda x: jnp.tanh(x @ x))
    state, params = buffer.init(obs), jnp.ones((300, 300))
    for t in range(60):
        obs[:], params = t, learner(params)
        state = buffer.add(state, obs)
    assert (np.asarray(buffer.contents(state)[0]) == np.arange(60)[:, None]).all()


def test_ordinary_input():
    buffer = jxr.Buffer(1e1, np.int64(2), sampler=jxr.Prioritized(1), view=jxr.NStep(2.0, 1))
    step = jxr.Transition(
        np.ones((2, 3)),
        np.array([1, 2]),
        np.array([3, 4]),
        np.ones((2, 3), int),
        np.array([1, 0]),
        np.zeros(2),
    )
    state = buffer.add(buffer.init(STEP), step, np.array([1, 1]), priority=[1, 2])
    state = buffer.extend(state, jax.tree.map(lambda x: x[None][:0], step))
    steps, mask = buffer.contents(state)
    assert_equal(
        (steps.reward[0], steps.terminated[0]), (np.float32([3, 4]), np.array([True, False]))
    )
    assert (
        mask.shape == (5, 2)
        and buffer.can_sample(state, 2e0)
        and not buffer.can_sample(state, 1e10)
    )
    assert buffer.sample(state, KEY, np.int64(3), beta=np.float64(1)).data.obs.shape == (3, 3)


@pytest.mark.parametrize("storage", [None, jxr.Compact()])
def test_leaves_come_back_bit_for_bit(storage):
    patterns = np.random.default_rng(0).integers(0, 256, (4, 16), np.uint8)
    patterns[0], patterns[1] = 0, [0, 0, 0, 128] * 4  # 0.0 and -0.0
    patterns[2] = [1, 0, 192, 127] * 4  # NaN, with a payload
    dtypes = (
        np.float32,
        np.float16,
        jnp.bfloat16,
        jnp.float8_e4m3fn,
        np.uint32,
        np.int8,
        np.complex64,
    )
    obs = [patterns.view(dtype) for dtype in dtypes]
    keys, no = jax.random.split(KEY, 4), np.zeros(4, bool)
    steps = jxr.Transition(obs, jnp.arange(4).astype(jnp.int4), np.zeros(4), obs, no, no, keys)
    buffer = jxr.Buffer(40, storage=storage)
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
    held = jax.tree.map(lambda x: x[:4], buffer.contents(state)[0])
    for back, given in zip(held.obs + held.next_obs, obs + obs, strict=True):
        assert (back.dtype, np.asarray(back).tobytes()) == (given.dtype, given.tobytes())
    assert (held.extras == keys).all() and held.action.tolist() == [0, 1, 2, 3]


def test_vector_rewards_and_no_next_obs():
    buffer = jxr.Buffer(4, view=jxr.NStep(2, 0.5), delay=1)
    steps = jxr.Transition(
        np.zeros(2), np.zeros(2), np.array([[1, 2], [4, 8]]), None, *np.zeros((2, 2))
    )
    with pytest.warns(UserWarning, match="next_obs is None"):
        state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
    data = buffer.sample(state, KEY, 1).data
    assert (data.reward.tolist(), data.discount.tolist(), data.next_obs) == ([[3, 6]], [0.25], None)


def test_sequences_across_episodes_take_any_pytree():
    Point = collections.namedtuple("Point", "x")
    buffer = jxr.Buffer(3, view=jxr.Sequence(2, 1, cross_episodes=True))
    batch = buffer.sample(buffer.extend(buffer.init(Point(0)), Point(np.arange(5))), KEY, 30)
    rows = {(*x, *mask) for x, mask in zip(batch.data.x.tolist(), batch.mask.tolist(), strict=True)}
    assert rows == {(2, 2, 3, 0, 1, 1), (2, 3, 4, 1, 1, 1), (3, 4, 4, 1, 1, 0)}


def test_hindsight_on_flat_observations():
    relabel = jxr.Hindsight(
        REWARD,
        strategy="final",
        probability=1,
        get_achieved=lambda obs: obs[:1],
        set_desired=lambda obs, goal: obs.at[1:].set(goal),
    )
    buffer, places = jxr.Buffer(4, hindsight=relabel), np.float32([[0, 9], [1, 9], [2, 9]])
    steps = jxr.Transition(places[:-1], np.zeros(2), -np.ones(2), places[1:], *np.zeros((2, 2)))
    data = buffer.sample(
        buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps), KEY, 20
    ).data
    rows = set(map(tuple, np.column_stack([data.obs, data.next_obs, data.reward]).tolist()))
    assert rows == {(0, 2, 1, 2, -1), (1, 2, 2, 2, 0)}
