"""Two gymnax environments with goals. The reward is 0 at the goal and -1 elsewhere."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from gymnax.environments.environment import Environment, EnvParams

import jaxreplay as jxr


class State(NamedTuple):
    obs: dict
    time: jax.Array


class BitFlip(Environment):
    """Each action flips one of n bits. Reach the goal's pattern within n steps."""

    def __init__(self, bits):
        self.bits, self.reward = bits, jxr.sparse_reward(0.5)

    @property
    def default_params(self):
        return EnvParams(max_steps_in_episode=self.bits)

    def reached(self, achieved, goal, extras=None):
        return jnp.all(achieved == goal)

    def reset_env(self, key, params):
        start, goal = jax.random.bernoulli(key, shape=(2, self.bits))
        obs = {"achieved_goal": start, "desired_goal": goal}
        return obs, State(obs, jnp.int32(0))

    def step_env(self, key, state, action, params):
        bits = state.obs["achieved_goal"] ^ (jnp.arange(self.bits) == action)
        obs = state.obs | {"achieved_goal": bits}
        goals = bits, obs["desired_goal"]
        return obs, State(obs, state.time + 1), self.reward(*goals), self.reached(*goals), {}


class Push(Environment):
    """Steer a round hand so that a puck ends up at the goal. It moves only when touched."""

    STEPS, SPEED, CONTACT, TOLERANCE = 50, 0.08, 0.2, 0.05

    def __init__(self):
        self.reward = jxr.sparse_reward(self.TOLERANCE)

    @property
    def default_params(self):
        return EnvParams(max_steps_in_episode=self.STEPS)

    def reset_env(self, key, params):
        puck_key, hand_key, goal_key = jax.random.split(key, 3)

        def around(key, nearest, farthest):
            turn, reach = jax.random.uniform(key, (2,))
            direction = jnp.stack([jnp.cos(2 * jnp.pi * turn), jnp.sin(2 * jnp.pi * turn)])
            return puck + direction * (nearest + reach * (farthest - nearest))

        puck = jax.random.uniform(puck_key, (2,), minval=-0.3, maxval=0.3)
        hand, goal = around(hand_key, 0.22, 0.35), around(goal_key, 0.5, 0.9)
        obs = {"observation": hand, "achieved_goal": puck, "desired_goal": goal}
        return obs, State(obs, jnp.int32(0))

    def step_env(self, key, state, action, params):
        hand = jnp.clip(state.obs["observation"] + self.SPEED * action, -1.5, 1.5)
        puck = state.obs["achieved_goal"]
        distance = jnp.linalg.norm(puck - hand)
        puck = jnp.where(
            distance < self.CONTACT, hand + (puck - hand) * self.CONTACT / distance, puck
        )
        obs = state.obs | {"observation": hand, "achieved_goal": puck}
        reward = self.reward(puck, obs["desired_goal"])
        return obs, State(obs, state.time + 1), reward, jnp.bool_(False), {}
