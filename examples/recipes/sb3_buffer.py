"""A replay buffer for the agents of Stable-Baselines3 and SBX.

Give them this class as their `replay_buffer_class`. That brings n-step returns, and with more
settings compressed or disk storage. It was checked with SAC and DQN of Stable-Baselines3 2.9 and
SBX 0.28. They use no importance weights, so keep the sampler uniform. It takes array observations,
not dictionaries.
"""

from typing import Any

import jax
import numpy as np
from stable_baselines3 import SAC  # or: from sbx import SAC
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer, ReplayBufferSamples

import jaxreplay as jxr


class Replay(ReplayBuffer):
    def __init__(
        self,
        *settings: Any,
        n_steps: int = 1,
        gamma: float = 0.99,
        optimize_memory_usage: bool = False,
        **options: Any,
    ) -> None:
        BaseBuffer.__init__(self, *settings, **options)  # which makes no arrays
        self.handle_timeout_termination = True
        obs = np.zeros(self.obs_shape, self.observation_space.dtype)
        action = np.zeros(self.action_dim, self.action_space.dtype)
        buffer = jxr.Buffer(self.buffer_size, self.n_envs, view=jxr.NStep(n_steps, gamma))
        self.replay = jxr.Stateful(buffer, jxr.Transition(obs, action, 0.0, obs, False, False))

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        cut = np.array([info.get("TimeLimit.truncated", False) for info in infos])
        obs, next_obs = (np.reshape(x, (self.n_envs, *self.obs_shape)) for x in (obs, next_obs))
        action = np.reshape(action, (self.n_envs, self.action_dim))
        self.replay.add(jxr.Transition(obs, action, reward, next_obs, done & ~cut, done & cut))

    def sample(self, batch_size: int, env: Any = None) -> ReplayBufferSamples:
        data = jax.device_get(self.replay.sample(batch_size).data)
        obs, next_obs = (self._normalize_obs(x, env) for x in (data.obs, data.next_obs))
        reward, discount = self._normalize_reward(data.reward[:, None], env), data.discount[:, None]
        done = 0 * discount  # the discount is already 0 after a terminal step
        fields = obs, data.action, next_obs, done, reward, discount
        return ReplayBufferSamples(*map(self.to_torch, fields))

    def size(self) -> int:
        return len(self.replay) // self.n_envs


options = {"replay_buffer_class": Replay, "replay_buffer_kwargs": {"n_steps": 3, "gamma": 0.99}}
model = SAC("MlpPolicy", "Pendulum-v1", buffer_size=1000, learning_starts=200, **options).learn(210)
discounts = model.replay_buffer.sample(2000).discounts
assert np.allclose(discounts.unique(), 0.99 ** np.array([3, 2, 1]))  # a time limit bootstraps
