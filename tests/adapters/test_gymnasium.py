import copy
import warnings

import jax
import numpy as np
import pytest
from support.pairs import first_quick

import jaxreplay as jxr

gym = pytest.importorskip("gymnasium")
from jaxreplay.gymnasium import Collector, example_step  # noqa: E402

TASKS = "CartPole-v1", "Blackjack-v1", "Pendulum-v1"


class Witness(gym.Wrapper):
    """Notes every transition, from inside any autoreset."""

    def __init__(self, env):
        super().__init__(env if isinstance(env, gym.Env) else gym.make(env, max_episode_steps=12))
        self.seen = []

    def reset(self, **options):
        self.obs, info = self.env.reset(**options)
        return self.obs, info

    def step(self, action):
        result = obs, reward, terminated, truncated, _ = self.env.step(action)
        self.seen.append(
            copy.deepcopy(jxr.Transition(self.obs, action, reward, obs, terminated, truncated))
        )
        self.obs = obs
        return result


def collected(env, count, **options):
    collector, actions = Collector(env, seed=0, **options), env.action_space
    actions.seed(0)
    rows = [collector.step(actions.sample()) for _ in range(count)]
    return collector, *jax.tree.map(lambda *x: np.stack(x), *rows)


def check(env, witnessed, count=60, stored=False):
    collector, steps, mask = collected(env, count)
    if stored:
        replay = jxr.Stateful(jxr.Buffer(200, collector.num_envs), example_step(env))
        for t in range(count):
            replay.add(*jax.tree.map(lambda x, t=t: x[t], (steps, mask)))
        steps, mask = jax.device_get(replay.contents())
    if collector.num_envs is None:
        steps, mask = jax.tree.map(lambda x: x[:, None], (steps, mask))
    for i, seen in enumerate(witnessed()):
        assert sum(step.terminated or step.truncated for step in seen) >= 4
        made = jax.tree.map(lambda *x: np.stack(x), *seen)
        for held, leaf in zip(*map(jax.tree.leaves, (steps, made)), strict=True):
            np.testing.assert_array_equal(held[mask[:, i], i], leaf.astype(held.dtype))
    env.close()


@pytest.mark.parametrize("autoreset", [False, True])
@pytest.mark.parametrize("name", TASKS)
def test_a_single_environment(name, autoreset):
    env = Witness(name)
    check(gym.wrappers.Autoreset(env) if autoreset else env, lambda: [env.seen])


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
@pytest.mark.parametrize("name", TASKS)
def test_vector_environments(name, mode):
    env = gym.vector.SyncVectorEnv([lambda: Witness(name)] * 3, copy=False, autoreset_mode=mode)
    gym.vector.SyncVectorEnv([lambda: Witness(name)]).close()  # overwrites the shared metadata
    check(gym.vector.VectorWrapper(env), lambda: env.get_attr("seen"))


def test_a_pair_that_was_not_unpacked():
    env = gym.make("CartPole-v1")
    replay = jxr.Stateful(jxr.Buffer(8), example_step(env))
    with pytest.raises(ValueError, match=r"add\(\*collector.step"):
        replay.add(Collector(env, seed=0).step(0))


def test_a_native_vector_environment():
    collector = Collector(gym.make_vec("CartPole-v1", 4, "vector_entry_point"), seed=0)
    steps, where = jax.tree.map(
        lambda *x: np.stack(x), *(collector.step(np.ones(4, int)) for _ in range(40))
    )
    assert steps.terminated.sum() > 8 and (where[1:] == ~steps.terminated[:-1]).all()
    assert (steps.reward[where] == 1).all()


class Nested(gym.Env):
    spaces = gym.spaces
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (2, 3), np.uint8),
        rest=spaces.Tuple(
            [spaces.Discrete(3), spaces.MultiBinary(2), spaces.MultiDiscrete([2, 5])]
        ),
    )
    action_space = spaces.Dict(move=spaces.Box(-1, 1, (2,)), fire=spaces.Discrete(2))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1, False, False, {}


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_nested_spaces(mode):
    Nested.observation_space.seed(0)
    spec = gym.envs.registration.EnvSpec("Nested-v0", Nested, disable_env_checker=True)
    env = gym.vector.SyncVectorEnv([lambda: Witness(spec)] * 2, autoreset_mode=mode)
    assert example_step(env).obs["image"].dtype == np.uint8
    check(env, lambda: env.get_attr("seen"), stored=True)


def test_a_space_without_a_fixed_shape():
    env = Nested()
    env.observation_space = gym.spaces.Dict(mission=gym.spaces.Text(9))
    with pytest.raises(TypeError, match=r"observation_space\['mission'\].*no fixed shape"):
        example_step(env)


def test_same_step_mode_with_infos_as_a_list():
    env = gym.vector.SyncVectorEnv([lambda: Witness("CartPole-v1")] * 3, autoreset_mode="SameStep")
    check(gym.wrappers.vector.DictInfoToList(env), lambda: env.get_attr("seen"))


class Clock(gym.Env):
    """Its info repeats its observation, as an action mask would."""

    observation_space, action_space = gym.spaces.Discrete(99), gym.spaces.Discrete(2)

    def __init__(self, length=2):
        self.length = length

    def reset(self, seed=None, options=None):
        self.time = 0
        return 0, {"time": 0}

    def step(self, action):
        self.time += 1
        return self.time, 1, self.time == self.length, False, {"time": self.time, "score": 7}


def clocks(mode):
    return gym.vector.SyncVectorEnv([lambda: Clock(1), lambda: Clock(3)], autoreset_mode=mode)


@pytest.mark.parametrize("mode", [None, "list", *gym.vector.AutoresetMode])
def test_obs_info_belongs_to_obs(mode):
    env = Clock() if mode is None else clocks("Disabled" if mode == "list" else mode)
    collector = Collector(gym.wrappers.vector.DictInfoToList(env) if mode == "list" else env)
    for _ in range(7):
        collector.step(env.action_space.sample())
        info = collector.obs_info
        assert np.array_equal(
            [x["time"] for x in info] if mode == "list" else info["time"], collector.obs
        )
        assert mode not in (None, gym.vector.AutoresetMode.DISABLED) or np.all(
            collector.info["score"] == 7
        )


def test_a_partial_reset_leaves_the_others_filler():
    collector = Collector(clocks("NextStep"))
    collector.step([0, 0])
    collector.reset(options={"reset_mask": [False, True]})
    assert collector.obs_info["time"].tolist() == [1, 0]
    assert collector.step([0, 0])[1].tolist() == [False, True]


class Undeclared(gym.vector.VectorEnv):
    """Like EnvPool, it says nothing of its mode."""

    def __init__(self, mode):
        inner = clocks(mode)
        for name in "num_envs", "reset", "step", "action_space":
            setattr(self, name, getattr(inner, name))
        self.single_observation_space, self.single_action_space = (
            Clock.observation_space,
            Clock.action_space,
        )


def test_a_mode_that_is_not_declared(monkeypatch):
    monkeypatch.setattr(gym.vector.VectorEnv, "metadata", {})
    where = collected(Undeclared("NextStep"), 4, autoreset="NextStep")[2]
    assert where[:, 0].tolist() == [True, False, True, False]
    _, steps, where = collected(Undeclared("Disabled"), 4, autoreset="Disabled")
    assert where.all() and steps.obs[:, 1].tolist() == [0, 1, 2, 0]
    with pytest.raises(ValueError, match=r'no "final_obs".*autoreset='):
        collected(Undeclared("NextStep"), 4, autoreset="same_step")
    with pytest.raises(ValueError, match="autoreset must be one of"):
        Collector(Clock(), autoreset="never")


@pytest.mark.parametrize("envs", first_quick([3, None]))
@jax.numpy_dtype_promotion("standard")
@jax.numpy_rank_promotion("allow")
def test_gymnax(envs, monkeypatch):
    gymnax = pytest.importorskip("gymnax")
    from gymnax.wrappers import gym as wrappers

    # Other environments, such as ale-py's, write their mode into this shared dict.
    monkeypatch.setitem(gym.vector.VectorEnv.metadata, "autoreset_mode", "NextStep")
    task, _ = gymnax.make("CartPole-v1")
    env = (
        wrappers.GymnaxToVectorGymWrapper(task, envs) if envs else wrappers.GymnaxToGymWrapper(task)
    )
    step, returned = env.step, []
    env.step = lambda action: returned.append(step(action)) or returned[-1]
    _, steps, where = collected(env, 80)
    obs, _, terminated, _, info = jax.tree.map(lambda *x: np.stack(x), *returned)
    assert where.all() and terminated.sum() > 1 and (steps.terminated == terminated).all()
    assert (steps.next_obs == info["final_observation"]).all() and (steps.obs[1:] == obs[:-1]).all()
    if not envs:
        with pytest.raises(ValueError, match="a wrapper probably changes only those"):
            collected(gym.wrappers.TransformObservation(env, np.negative, env.observation_space), 2)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("lives", first_quick(["life_loss_info", "episodic_life"]))
def test_ale_vector_environment(mode, lives):
    ale = pytest.importorskip("ale_py.vector_env")
    env = ale.AtariVectorEnv("breakout", 2, autoreset_mode=mode, **{lives: True})
    _, steps, where = collected(env, 260)
    # A real step slides its stack of frames by one; a reset does not.
    slides = (steps.obs[:, :, 1:] == steps.next_obs[:, :, :-1]).all((2, 3, 4))
    assert (where == slides).all() and steps.terminated.sum() > 8
    assert where.all() == (mode == "SameStep")


def test_ale_that_returns_only_some_environments():
    ale = pytest.importorskip("ale_py.vector_env")
    with pytest.raises(ValueError, match="batch_size=2"):
        Collector(ale.AtariVectorEnv("pong", 4, batch_size=2))


@pytest.mark.slow
@pytest.mark.parametrize("mode", [None, *gym.vector.AutoresetMode])
def test_gymnasiums_atari_wrappers(mode):
    gym.register_envs(pytest.importorskip("ale_py"))
    pytest.importorskip("cv2")

    def make():
        env = gym.make("ALE/Breakout-v5", frameskip=1)
        env = gym.wrappers.AtariPreprocessing(env, terminal_on_life_loss=True)
        return Witness(gym.wrappers.FrameStackObservation(env, 4))

    env = gym.vector.SyncVectorEnv([make] * 2, autoreset_mode=mode) if mode else make()
    check(env, lambda: env.get_attr("seen") if mode else [env.seen], count=250)


def moves(steps, where, env=0):
    kept = where[:, env]
    return list(zip(steps.obs[kept, env].tolist(), steps.next_obs[kept, env].tolist(), strict=True))


def test_supersuit():
    supersuit, zoo = pytest.importorskip("supersuit"), pytest.importorskip("pettingzoo")

    class Pair(zoo.ParallelEnv):
        possible_agents, render_mode = ["a", "b"], None
        metadata = {"name": "pair"}  # noqa: RUF012

        def observation_space(self, agent):
            return Clock.observation_space

        def action_space(self, agent):
            return Clock.action_space

        def reset(self, seed=None, options=None):
            self.agents, self.time = list(self.possible_agents), 0
            return dict.fromkeys(self.agents, 0), {name: {} for name in self.agents}

        def step(self, actions):
            self.time += 1
            results = self.time, 1.0, self.time == 2, False
            return *(dict.fromkeys("ab", x) for x in results), {"a": {}, "b": {}}

    env = supersuit.pettingzoo_env_to_vec_env_v1(Pair())
    for vector in env, supersuit.concat_vec_envs_v1(env, 2, base_class="gymnasium"):
        collector = Collector(vector)
        rows = [collector.step(np.zeros(vector.num_envs, int)) for _ in range(4)]
        steps, where = jax.tree.map(lambda *x: np.stack(x), *rows)
        assert moves(steps, where, -1) == [(0, 1), (1, 2), (0, 1), (1, 2)]
        assert example_step(vector).obs.shape == ()


class Batched(gym.Env):
    """Like Isaac Lab: a plain `Env` that steps many, and resets each as its episode ends."""

    num_envs, lengths = 2, np.array([2, 3])
    observation_space = gym.spaces.MultiDiscrete([9, 9])
    action_space = gym.spaces.MultiDiscrete([2, 2])

    def __init__(self, gives_final=True):
        self.gives_final = gives_final

    def reset(self, seed=None, options=None):
        self.time = np.zeros(2, int)
        return self.time, {}

    def step(self, action):
        final = self.time + 1
        self.time = final % self.lengths
        info = {"final_obs": final} if self.gives_final else {}
        return self.time, np.ones(2), self.time == 0, np.zeros(2, bool), info


@pytest.mark.parametrize("has_single_spaces", [False, True])
def test_a_batched_simulator_that_is_a_plain_env(has_single_spaces):
    env = Batched()
    if has_single_spaces:
        env.single_observation_space = Clock.observation_space
        env.single_action_space = Clock.action_space
    collector, steps, where = collected(env := gym.wrappers.OrderEnforcing(env), 4)
    assert collector.num_envs == 2 and example_step(env).obs.shape == ()
    assert moves(steps, where, 0) == [(0, 1), (1, 2), (0, 1), (1, 2)]
    assert moves(steps, where, 1) == [(0, 1), (1, 2), (2, 3), (0, 1)]


@pytest.mark.parametrize(
    "make", [lambda: Batched(gives_final=False), lambda: Undeclared("NextStep")]
)
def test_a_mode_that_nothing_tells_is_never_guessed(make):
    with pytest.raises(ValueError, match=r"declares no autoreset mode.*autoreset="):
        collected(make(), 2)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("shared_memory", [False, True])
def test_a_reset_right_after_an_end_in_other_processes(shared_memory):
    env = gym.vector.AsyncVectorEnv([lambda: Clock(1), lambda: Clock(3)], shared_memory)
    collector = Collector(env)
    collector.step([0, 0])
    collector.reset()
    rows = [collector.step([0, 0]) for _ in range(2)]
    env.close()
    steps, where = jax.tree.map(lambda *x: np.stack(x), *rows)
    assert moves(steps, where, 0) == [(0, 1)] and moves(steps, where, 1) == [(0, 1), (1, 2)]


def test_an_environment_that_ignores_the_reset_mask():
    collector = Collector(gym.make_vec("CartPole-v1", 3), seed=0)
    collector.step([1, 1, 1])
    with pytest.raises(ValueError, match=r"ignored reset_mask.*end_episodes"):
        collector.reset(options={"reset_mask": [True, False, False]})
    step, where = collector.step([1, 1, 1])
    assert where.all() and np.abs(step.obs).max() <= 0.05  # all three start afresh


@pytest.fixture
def envpool():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*precision lowered")  # as it makes its spaces
        yield pytest.importorskip("envpool")


@pytest.mark.slow
@pytest.mark.parametrize("how", [{"options": {"reset_mask": [0, 1, 0]}}, {"env_id": [1]}])
def test_envpool(envpool, how):
    collector = Collector(envpool.make_gymnasium("CartPole-v1", num_envs=3, seed=0))
    rows = [collector.step(np.ones(3, int)) for _ in range(3)]
    before, after = collector.obs, collector.reset(**how)
    assert after.shape == (3, 4) and (after == before).all(1).tolist() == [True, False, True]
    assert collector.obs_info["elapsed_step"].tolist() == [3, 0, 3]

    rows = [collector.step(np.ones(3, int)) for _ in range(40)]
    steps, where = jax.tree.map(lambda *x: np.stack(x), *rows)
    assert (steps.obs[0] == after).all() and steps.terminated.sum() > 8
    # In a real step, the cart moves by its speed times 0.02 s.
    moved = np.isclose(
        steps.next_obs[..., 0], steps.obs[..., 0] + 0.02 * steps.obs[..., 1], 0, 1e-6
    )
    assert (where == moved).all()


@pytest.mark.slow
def test_envpool_that_returns_only_some_environments(envpool):
    with pytest.raises(ValueError, match="batch_size=2"):
        Collector(envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=2))
