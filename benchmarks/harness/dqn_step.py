"""A double DQN with Adam, on JAX alone, to show replay's share of a whole training step."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from harness.workload import GAMMA

ACTIONS = 2
Layers = list[tuple[jax.Array, jax.Array]]


class Agent(NamedTuple):
    online: Layers
    target: Layers
    mean: Layers  # of the gradients, for Adam
    square: Layers
    updates: jax.Array


def init(inputs: int, hidden: int = 128) -> Agent:
    rng, sizes = np.random.default_rng(0), (inputs, hidden, hidden, ACTIONS)
    layers = [
        (rng.standard_normal((m, n), np.float32) * m**-0.5, np.zeros(n, np.float32))
        for m, n in itertools.pairwise(sizes)
    ]
    zeros = jax.tree.map(np.zeros_like, layers)
    return jax.tree.map(jnp.array, Agent(layers, layers, zeros, zeros, np.float32(0)))


def values(layers: Layers, obs: jax.Array) -> jax.Array:
    for weights, bias in layers[:-1]:
        obs = jax.nn.relu(obs @ weights + bias)
    return obs @ layers[-1][0] + layers[-1][1]


def act(agent: Agent, obs: jax.Array, key: jax.Array) -> jax.Array:
    explores, random = jax.random.uniform(key, (2, len(obs)))
    greedy = values(agent.online, obs).argmax(-1)
    return jnp.where(explores < 0.05, random * ACTIONS, greedy).astype(jnp.int32)


def learn(agent: Agent, steps: Any, weight: jax.Array) -> tuple[Agent, jax.Array]:
    """Returns the agent after one update, and the batch's TD errors."""

    def value_of(layers: Layers, obs: jax.Array, action: jax.Array) -> jax.Array:
        return (values(layers, obs) * jax.nn.one_hot(action, ACTIONS)).sum(-1)

    best = values(agent.online, steps.next_obs).argmax(-1)
    goal = steps.reward + GAMMA * ~steps.terminated * value_of(agent.target, steps.next_obs, best)

    def loss(layers: Layers) -> tuple[jax.Array, jax.Array]:
        errors = goal - value_of(layers, steps.obs, steps.action)
        return jnp.mean(weight * errors**2), errors

    gradients, errors = jax.grad(loss, has_aux=True)(agent.online)
    updates = agent.updates + 1
    mean = jax.tree.map(lambda x, g: 0.9 * x + 0.1 * g, agent.mean, gradients)
    square = jax.tree.map(lambda x, g: 0.999 * x + 0.001 * g**2, agent.square, gradients)
    rate = 3e-4 * jnp.sqrt(1 - 0.999**updates) / (1 - 0.9**updates)
    online = jax.tree.map(
        lambda x, m, s: x - rate * m / (jnp.sqrt(s) + 1e-8), agent.online, mean, square
    )
    target = jax.tree.map(lambda old, new: 0.99 * old + 0.01 * new, agent.target, online)
    return Agent(online, target, mean, square, updates), errors
