import copy

import jax
import numpy as np
import pytest

import jaxreplay as jxr

gym = pytest.importorskip("gymnasium")
from jaxreplay.gymnasium import Collector, example_step  # noqa: E402

TASKS = "CartPole-v1", "Blackjack-v1", "Pendulum-v1"


class Witness(gym.Wrapper):
    """Notes every transition, from inside any autoreset."""

    def __init__(self, name):
        super().__init__(gym.make(name, max_episode_steps=12))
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


def check(env, witnessed):
    collector = Collector(env, seed=0)
    replay = jxr.Stateful(jxr.Buffer(200, collector.num_envs), example_step(env))
    env.action_space.seed(0)
    for _ in range(60):
        replay.add(*collector.step(env.action_space.sample()))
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
    check(env, lambda: env.get_attr("seen"))


def test_a_space_without_a_fixed_shape():
    env = Nested()
    env.observation_space = gym.spaces.Dict(mission=gym.spaces.Text(9))
    with pytest.raises(TypeError, match=r"observation_space\['mission'\].*no fixed shape"):
        example_step(env)
