"""Prioritized double DQN on a Gymnasium environment, with one call into JAX for each step.

A call has a fixed cost, which is most of the time when the network is small. So one jitted function
adds the new steps, makes all updates, and chooses the next actions. Start reading at `iterate`.
"""

import functools
import time
from typing import Any, NamedTuple

import common
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import Network, mlp, pick
from tqdm import trange

import jaxreplay as jxr
from jaxreplay.gymnasium import Collector, example_step

NUM_ENVS, BATCH_SIZE, UPDATES, ITERATIONS_PER_EPOCH = 8, 64, 2, 1000


class Run(NamedTuple):
    network: Network
    replay: jxr.State
    key: jax.Array


def packed(step: jxr.Transition, where: Any, obs: Any) -> Any:
    """All that goes to JAX, as one array `[envs, floats]`, since each array costs time."""
    scalars = step.action, step.reward, step.terminated, step.truncated, where
    return np.column_stack([*scalars, step.obs, step.next_obs, obs]).astype(np.float32)


def unpacked(rows: jax.Array) -> tuple[jxr.Transition, jax.Array, jax.Array]:
    action, reward, terminated, truncated, where = rows[:, :5].T
    before, after, obs = jnp.split(rows[:, 5:], 3, axis=1)
    step = jxr.Transition(before, action.astype(int), reward, after, terminated > 0, truncated > 0)
    return step, where > 0, obs


def loss(params: Any, target: Any, batch: jxr.Batch) -> tuple[jax.Array, jax.Array]:
    step = batch.data
    next_value = pick(mlp(target, step.next_obs), mlp(params, step.next_obs).argmax(-1))
    goal = jax.lax.stop_gradient(step.reward + step.discount * next_value)
    td_error = goal - pick(mlp(params, step.obs), step.action)
    return jnp.mean(batch.weight * td_error**2), td_error


def train(name: str, seed: int, epochs: int) -> list[float]:
    """Returns the greedy return after each epoch."""
    envs, iterations = gym.make_vec(name, NUM_ENVS), epochs * ITERATIONS_PER_EPOCH
    buffer = jxr.Buffer(100_000, NUM_ENVS, sampler=jxr.Prioritized(), view=jxr.NStep(3, 0.99))
    optimizer = optax.adam(optax.linear_schedule(3e-3, 0.0, UPDATES * iterations))
    epsilon = optax.linear_schedule(1.0, 0.05, NUM_ENVS * iterations // 5)

    def update(carry: Any, key: jax.Array) -> tuple[Any, None]:
        network, replay = carry
        batch = buffer.sample(replay, key, BATCH_SIZE)
        grads, td_error = jax.grad(loss, has_aux=True)(network.params, network.target, batch)
        network = network.step(grads, optimizer, target_rate=0.01)
        return (network, buffer.update_priorities(replay, batch.index, td_error)), None

    @functools.partial(jax.jit, donate_argnums=0)  # so that the buffer is written in place
    def iterate(run: Run, rows: jax.Array) -> tuple[Run, jax.Array]:
        (step, where, obs), keys = unpacked(rows), jax.random.split(run.key, 2 + UPDATES)
        replay = buffer.add(run.replay, step, where)
        (network, replay), _ = jax.lax.scan(update, (run.network, replay), keys[2:])
        values, chance = mlp(network.params, obs), epsilon(buffer.size(replay))
        return Run(network, replay, keys[0]), common.epsilon_greedy(keys[1], values, chance)

    example, (key, network_key) = example_step(envs), jax.random.split(jax.random.key(seed))
    params = common.init_mlp(network_key, len(example.obs), 64, 64, int(envs.single_action_space.n))
    network = jax.tree.map(jnp.copy, Network.create(params, optimizer))  # none is donated twice
    run, collector = Run(network, buffer.init(example), key), Collector(envs, seed)
    action, scores = np.zeros(NUM_ENVS, int), []
    for _ in trange(epochs, desc=f"seed {seed}"):
        for _ in range(ITERATIONS_PER_EPOCH):
            step, where = collector.step(action)
            run, action = iterate(run, packed(step, where, collector.obs))
        scores.append(mean_return(name, run.network.params))
    return scores


def mean_return(name: str, params: Any, episodes: int = 16) -> float:
    collector, values = Collector(gym.make_vec(name, episodes), seed=10**6), jax.jit(mlp)
    total, running = np.zeros(episodes), np.ones(episodes, bool)
    while running.any():
        step, _ = collector.step(np.argmax(np.asarray(values(params, collector.obs)), -1))
        total += running * step.reward
        running &= ~(step.terminated | step.truncated)
    return float(total.mean())


def main() -> None:
    parser = common.parser(__doc__, "dqn_gymnasium.png", seeds=3, epochs=25)
    parser.add_argument("--env", choices=["CartPole-v1", "Acrobot-v1"], default="CartPole-v1")
    args, start = parser.parse_args(), time.perf_counter()
    scores = np.array([train(args.env, seed, args.epochs) for seed in range(args.seeds)]).T
    curve = common.Curve(scores, np.linspace(0, time.perf_counter() - start, args.epochs + 1)[1:])
    steps = NUM_ENVS * ITERATIONS_PER_EPOCH
    common.plot(args.plot, {"prioritized": curve}, steps, args.env, "greedy return")
    print("greedy return of each seed:", *(f"{score:.1f}" for score in scores[-1]))
    print(f"median greedy return: {curve.final:.1f}")


if __name__ == "__main__":
    main()
