"""Data as people record it gives what clean data gives, or a message that names the cause."""

import collections
import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.history import COMPACT, EXAMPLE, KEY, Source, assert_equal, hindsight
from support.pairs import first_quick, slow
from support.paths import FIXTURES
from support.released import column_step, flat_step

import jaxreplay as jxr

STEP = jxr.Transition(0.0, 0, 1.0, 0.0, False, False)
N_STEP = jxr.NStep(3, 0.5)


@pytest.mark.parametrize("name", ["reward", "terminated"])
def test_rewards_shaped_unlike_their_discounts_are_refused(name):
    step, plain = STEP._replace(**{name: np.zeros(1)}), jxr.Buffer(4, track_episodes=True)
    replay, buffer = jxr.Stateful(plain, step), jxr.Buffer(4, view={"a": jxr.Select("obs", N_STEP)})
    replay.add(step)
    for call in [
        lambda: buffer.init(step),
        lambda: jxr.Stateful(buffer, step),
        lambda: plain.sample(replay.state, KEY, 2, view=jxr.Sequence(2, each=N_STEP)),
        lambda: replay.sample(2, view=N_STEP),
        lambda: setattr(replay, "buffer", buffer),
    ]:
        with pytest.raises(ValueError, match=r"\[batch, batch\].*Squeeze"):
            call()


def test_a_reward_for_each_agent_is_allowed():
    step, buffer = STEP._replace(reward=np.ones(3)), jxr.Buffer(4, view=N_STEP)
    assert buffer.sample(buffer.add(buffer.init(step), step), KEY, 2).data.reward.shape == (2, 3)


def test_a_saved_reward_with_an_axis_loads_as_a_scalar_and_always_opens():
    path, buffer = FIXTURES / "v4" / "column", jxr.Buffer(32, view=N_STEP)
    steps, _ = buffer.contents(jxr.load(path, buffer, flat_step(0)))
    assert steps.reward.tolist() == list(range(3, 35))
    with pytest.raises(ValueError, match="loads with either example"):
        jxr.load(path, buffer, column_step(0))
    with pytest.warns(UserWarning, match=r"\[batch, batch\]") as warned:
        replay = jxr.Stateful.open(path, buffer)
    assert [(x.filename, str(x.message)) for x in warned] == [(__file__, *replay.diagnose())]


def test_no_next_obs():
    with pytest.warns(UserWarning, match="nothing can be bootstrapped"):
        jxr.Buffer(4, view=N_STEP).init(STEP._replace(next_obs=None))


def columns(steps):
    names = "reward", "terminated", "truncated"
    return steps._replace(**{name: np.asarray(getattr(steps, name))[..., None] for name in names})


EVERYTHING = {"sampler": jxr.GoalRanking(4), "hindsight": hindsight(), "storage": COMPACT}


@pytest.mark.parametrize("parts", slow([{}, EVERYTHING]))
def test_rewards_and_flags_as_columns(parts, tmp_path):
    buffer, (steps, where) = jxr.Buffer(20, 2, view=N_STEP, **parts), Source(2).block(15)

    def use(example, steps):
        state = buffer.end_episodes(buffer.extend(buffer.init(example), steps, where))
        if parts and jax.__version_info__ >= (0, 10, 2):
            jxr.save(tmp_path, buffer, state)
            state = jxr.load(tmp_path, buffer, example)
        data = buffer.sample(state, KEY, 32).data
        return data, (jxr.diagnose(buffer, state), buffer.summary(state)["episodes"].item())

    (plain, said), (wide, said_too) = use(EXAMPLE, steps), use(columns(EXAMPLE), columns(steps))
    assert_equal(
        wide, plain._replace(reward=plain.reward[:, None], discount=plain.discount[:, None])
    )
    assert said == said_too


def big_endian(value):
    return np.asarray(value).astype(np.asarray(value).dtype.newbyteorder(">"))


def tensor(value):
    return pytest.importorskip("torch").from_numpy(np.array(value))


class Foreign:
    """Like a tensor of another library: NumPy can read it, and JAX cannot."""

    def __init__(self, value):
        self.value = np.array(value)
        self.dtype, self.shape = types.SimpleNamespace(), self.value.shape

    def __array__(self, dtype=None, copy=None):
        return self.value

    def __len__(self):
        return len(self.value)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [big_endian, Foreign, tensor])
def test_arrays_of_other_kinds_for_every_argument(kind):
    def use(to):
        buffer, numbers = jxr.Buffer(12, 3, sampler=jxr.Prioritized()), np.float32([2, 3, 4])
        step, where = to(numbers), to(np.int32([1, 0, 1]))
        state = buffer.add(buffer.init(to(np.float32(0))), step, where, priority=to(numbers))
        index = buffer.locate(state, to(np.int32([0, -1, 0])), to(np.int32([0, 2, 1])))
        index = index.shift(to(np.int32([0, 0, 1])))
        state = buffer.update_priorities(state, index, to(numbers + 1), where)

        replay = jxr.Stateful(buffer, to(np.float32(0)))
        replay.add(step, where, priority=to(numbers))
        replay.update_priorities(index, to(numbers + 1), where)
        replay.extend(to(numbers[None]), to(np.int32([[0, 1, 0]])), priority=to(numbers[None]))
        return state, replay.state, jxr.sequence_priority(step, where)

    assert_equal(use(np.asarray), use(kind))  # JAX's cache, once filled, ignores the byte order


def test_a_setting_in_the_other_byte_order():
    def drawn(to):
        buffer = jxr.Buffer(4, view=jxr.NStep(3, to(np.float32(0.5))))
        return buffer.sample(buffer.add(buffer.init(STEP), STEP), KEY, 1).data.discount

    assert drawn(np.asarray) == drawn(big_endian) == 0.5


def test_dicts_of_any_kind_are_matched_by_key():
    plain, ordered = {"a": 1, "b": 2.0}, collections.OrderedDict(b=2.0, a=1)
    for example, step in (plain, ordered), (ordered, plain):
        replay = jxr.Stateful(buffer := jxr.Buffer(4), example)
        replay.state = buffer.add(replay.state, step)
        replay.add(step)
        replay.add(step)
        replay.extend(jax.tree.map(lambda x: np.array([x]), step))
        held, _ = replay.contents()
        assert (held["a"].tolist(), held["b"].tolist()) == ([1] * 4, [2] * 4)


@pytest.mark.parametrize(
    "large", first_quick([2**32, 2**31, np.int64(2**32), np.uint32(2**32 - 1), 10**30])
)
def test_no_number_wraps_around(large):
    buffer = jxr.Buffer(4, sampler=jxr.Prioritized(), view=jxr.NStep(large, 0.5, horizon=large))
    state = buffer.add(buffer.add(buffer.init(STEP), STEP), STEP, large, priority=large)
    assert buffer.size(state) == 2 and buffer.stats(state).max_priority == float(np.float32(large))
    assert not buffer.can_sample(state, large) and not buffer.can_add(state, large)
    first = buffer.locate(state, 0)
    for index in buffer.locate(state, large), buffer.locate(state, 0, large), first.shift(large):
        assert not buffer.read(state, index, view=None).mask
    assert buffer.read(state, first).data.steps == 2
    newest = jxr.Uniform(newest=large)
    assert buffer.sample(state, KEY, 1, sampler=newest).probability == 0.5
    for name, make in {
        "n": lambda: jxr.NStep(large, 0.5, random=True),
        "stride": lambda: jxr.Starts(large),
        "max_episode_length": lambda: jxr.GoalRanking(large),
        "length": lambda: buffer.pop(state, large),
    }.items():
        with pytest.raises(ValueError, match=f"{name} must be at most"):
            make()


def test_an_unsigned_position_on_the_device_does_not_wrap():
    buffer = jxr.Buffer(4)
    state, large = buffer.add(buffer.init(0), 7), jnp.uint32(2**32 - 1)
    assert buffer.inspect(state, buffer.locate(state, large))["env"] == -1
    assert not buffer.can_sample(state, large)


def test_a_ring_too_short_for_its_stride():
    settings = {"view": jxr.Sequence(80), "delay": 79, "starts": jxr.Starts(stride=40)}
    with pytest.warns(UserWarning, match="nothing can be drawn.*at least 119 steps") as warned:
        buffer = jxr.Buffer(98, **settings)
    assert warned[0].filename == __file__
    dataclasses.replace(buffer, capacity=119)


def test_find_copies_says_when_it_cannot_tell(monkeypatch):
    compiled = jax.jit(lambda x: x).lower(state := jxr.Buffer(4).init(0)).compile()
    monkeypatch.setattr(type(compiled), "as_text", lambda _: None)
    (sentence,) = jxr.find_copies(compiled, state)
    assert "cannot tell" in sentence


def ways_to_add(example, envs=None):
    """`add` and `extend` of a `Buffer` and of a `Stateful`, each as a function of rows."""
    buffer = jxr.Buffer(8, envs)
    state, replay = buffer.init(example), jxr.Stateful(buffer, example, check=False)

    def one_by_one(add, *given):
        for row in range(len(jax.tree.leaves(given)[0])):
            add(*jax.tree.map(lambda x, row=row: x[row], given))

    return [
        lambda *given: buffer.extend(state, *given),
        lambda *given: one_by_one(lambda *x: buffer.add(state, *x), *given),
        replay.extend,
        lambda *given: one_by_one(replay.add, *given),
    ]


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
@pytest.mark.parametrize("dtype", first_quick([np.float64, jnp.bfloat16]))
def test_nan_is_no_flag(flag, dtype):
    nulls = np.array([1.0, 0.0, np.nan], dtype)  # last, so that it meets `add`'s quick path
    sound = jax.tree.map(lambda x: np.full(3, x), STEP)
    for add in ways_to_add(STEP):
        with pytest.raises(ValueError, match=f"step.{flag} holds NaN.*pandas"):
            add(sound._replace(**{flag: nulls}))
        with pytest.raises(ValueError, match="where holds NaN"):
            add(sound, nulls)
        add(sound._replace(**{flag: nulls}), np.array([True, True, False]))


@pytest.mark.parametrize(
    ("stored", "fits", "too_large"),
    [
        (np.int32, np.array([5], "timedelta64[s]"), np.array(["2024-05-01"], "datetime64[ns]")),
        (np.int32, np.array([5], "datetime64[D]"), np.array(["NaT"], "timedelta64[s]")),
        (jnp.int4, np.array([-8]), np.array([100])),
        (jnp.uint4, np.array([15], np.uint8), np.array([-1], jnp.int4)),
        (np.uint8, np.array([7], jnp.int4), np.array([-1], jnp.int4)),
    ],
)
def test_no_kind_of_integer_wraps_around(stored, fits, too_large):
    for add in ways_to_add({"time": np.zeros((), stored)}):
        add({"time": fits})
        with pytest.raises(ValueError, match=r"step\['time'\] is stored as.*cannot hold"):
            add({"time": too_large})


@pytest.mark.slow
@pytest.mark.parametrize("parts", [{}, {"storage": jxr.Compact(), "view": N_STEP}])
def test_leaves_of_size_zero(parts, tmp_path):
    def step(time):
        obs = {"none": np.zeros((*np.shape(time), 0, 3), np.float32), "time": time * 1.0}
        after, empty = obs | {"time": time + 1.0}, np.zeros((*np.shape(time), 0), np.uint8)
        return jxr.Transition(obs, empty, time * 0.0, after, time < 0, time < 0, empty > 0)

    replay = jxr.Stateful(buffer := jxr.Buffer(8, **parts), step(np.int32(0)))
    replay.extend(step(np.arange(3)))
    replay.add(step(np.int32(3)))
    replay.save(tmp_path)
    state = jxr.load(tmp_path, buffer, step(np.int32(0)))
    data = buffer.sample(buffer.add(state, step(np.int32(4))), KEY, 64).data
    assert set(data.obs["time"].tolist()) == {0, 1, 2, 3, 4} and replay.diagnose() == []
    assert (data.next_obs["none"].shape, data.action.shape) == ((64, 0, 3), (64, 0))
    assert replay.sample(2).data.extras.dtype == bool and buffer.summary(state)["size"] == 4
