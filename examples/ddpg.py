"""DDPG on Pendulum-v1 with uniform 3-step replay, vmapped over seeds.

This file needs no other example, so it can be copied and changed. Start reading at
`Pendulum.iterate`.
"""

import argparse
import itertools
from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import trange

import jaxreplay as jxr

NUM_ENVS, BATCH_SIZE, ITERATIONS_PER_EPOCH = 4, 128, 1000
MAX_TORQUE = 2.0


def init_mlp(key, *sizes):
    keys, init = jax.random.split(key, len(sizes) - 1), jax.nn.initializers.lecun_uniform()
    shapes = itertools.pairwise(sizes)
    return [(init(k, shape), jnp.zeros(shape[1])) for k, shape in zip(keys, shapes, strict=True)]


def mlp(layers, x):
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    weights, bias = layers[-1]
    return x @ weights + bias


class Network(NamedTuple):
    """Parameters, their slowly moving copy for targets, and the optimizer's state."""

    params: Any
    target: Any
    opt_state: Any

    @classmethod
    def create(cls, params, optimizer):
        return cls(params, params, optimizer.init(params))

    def step(self, grads, optimizer, target_rate):
        updates, opt_state = optimizer.update(grads, self.opt_state)
        params = optax.apply_updates(self.params, updates)
        target = optax.incremental_update(params, self.target, target_rate)
        return Network(params, target, opt_state)


class World(NamedTuple):
    obs: jax.Array
    state: Any


class Run(NamedTuple):
    """All that changes while one seed trains."""

    network: Network
    replay: jxr.State
    world: World
    key: jax.Array
    iteration: jax.Array


def reset(env, key, count):
    return World(*jax.vmap(env.reset)(jax.random.split(key, count)))


def advance(env, key, world, action):
    """Step a batch of gymnax environments. Returns the new world, and the `Transition` made."""
    keys = jax.random.split(key, len(action))
    obs, state, reward, terminated, truncated, info = jax.vmap(env.step)(keys, world.state, action)
    # When an episode ends, `obs` already belongs to the next one.
    step = jxr.Transition(
        world.obs, action, reward, info["final_observation"], terminated, truncated
    )
    return World(obs, state), step


def mean_return(env, key, policy, episodes):
    def play(carry):
        key, world, running, total = carry
        key, step_key = jax.random.split(key)
        world, step = advance(env, step_key, world, policy(world.obs))
        return (
            key,
            world,
            running & ~(step.terminated | step.truncated),
            total + running * step.reward,
        )

    key, reset_key = jax.random.split(key)
    start = key, reset(env, reset_key, episodes), jnp.ones(episodes, bool), jnp.zeros(episodes)
    return jax.lax.while_loop(lambda carry: carry[2].any(), play, start)[3].mean()


class DDPG:
    """An actor and a critic, for actions in [-1, 1] and batches from an `NStep` view."""

    def __init__(self, features, hidden, value_range=(None, None), action_cost=0.0, rate=1e-3):
        self.features, self.hidden, self.optimizer = features, hidden, optax.adam(rate)
        self.value_range, self.action_cost = value_range, action_cost

    def init(self, key, example):
        inputs, actions = self.features(example.obs).size, example.action.size
        actor_key, critic_key = jax.random.split(key)
        params = {
            "actor": init_mlp(actor_key, inputs, *self.hidden, actions),
            "critic": init_mlp(critic_key, inputs + actions, *self.hidden, 1),
        }
        return Network.create(params, self.optimizer)

    def act(self, params, obs):
        return jnp.tanh(mlp(params["actor"], self.features(obs)))

    def explore(self, params, obs, key, noise=0.2, random=0.2):
        """The actor's action plus noise or, now and then, any action at all."""
        action = self.act(params, obs)
        noise_key, coin, dice = jax.random.split(key, 3)
        noisy = jnp.clip(action + noise * jax.random.normal(noise_key, action.shape), -1, 1)
        anything = jax.random.uniform(dice, action.shape, minval=-1)
        return jnp.where(jax.random.uniform(coin, action[..., :1].shape) < random, anything, noisy)

    def value(self, params, obs, action):
        return mlp(params["critic"], jnp.concatenate([self.features(obs), action], -1))[:, 0]

    def learn(self, network, batch):
        """One gradient step. Also returns the TD errors."""
        step, target = batch.data, network.target
        next_value = self.value(target, step.next_obs, self.act(target, step.next_obs))
        goal = jnp.clip(step.reward + step.discount * next_value, *self.value_range)

        def loss(params):
            td_error = goal - self.value(params, step.obs, step.action)
            action = self.act(params, step.obs)
            gain = self.value(jax.lax.stop_gradient(params), step.obs, action)
            actor_loss = self.action_cost * jnp.mean(action**2) - gain.mean()
            return jnp.mean(batch.weight * td_error**2) + actor_loss, td_error

        grads, td_error = jax.grad(loss, has_aux=True)(network.params)
        return network.step(grads, self.optimizer, target_rate=0.01), td_error


class Pendulum:
    def __init__(self):
        self.env, _ = gymnax.make("Pendulum-v1")
        self.buffer = jxr.Buffer(100_000, NUM_ENVS, view=jxr.NStep(3, gamma=0.98))
        self.ddpg = DDPG(features=lambda obs: obs, hidden=(64, 64))

    def init(self, key):
        key, network_key, env_key = jax.random.split(key, 3)
        obs, _ = self.env.reset(jax.random.key(0))
        example = jxr.Transition(obs, jnp.zeros(1), 0.0, obs, False, False)
        network, replay = self.ddpg.init(network_key, example), self.buffer.init(example)
        return Run(network, replay, reset(self.env, env_key, NUM_ENVS), key, jnp.int32(0))

    def iterate(self, run, _):
        network, replay, world, key, iteration = run
        key, action_key, env_key, sample_key = jax.random.split(key, 4)

        action = self.ddpg.explore(network.params, world.obs, action_key, random=0.05)
        world, step = advance(self.env, env_key, world, MAX_TORQUE * action)
        replay = self.buffer.add(replay, step._replace(action=action, reward=step.reward / 10))

        network, _ = self.ddpg.learn(network, self.buffer.sample(replay, sample_key, BATCH_SIZE))
        return Run(network, replay, world, key, iteration + 1), None

    def epoch(self, run):
        run, _ = jax.lax.scan(self.iterate, run, length=ITERATIONS_PER_EPOCH)
        key, test_key = jax.random.split(run.key)

        def greedy(obs):
            return MAX_TORQUE * self.ddpg.act(run.network.params, obs)

        return run._replace(key=key), mean_return(self.env, test_key, greedy, episodes=100)


def report(scores, steps_per_epoch, title, label, path):
    """Plot the median of `scores` `[epochs, seeds]`, in a band from the worst seed to the best."""
    figure, steps = (
        Figure((6, 3.6), layout="constrained"),
        steps_per_epoch * np.arange(1, len(scores) + 1),
    )
    axes = figure.subplots()
    axes.plot(steps, np.median(scores, 1), label=label)
    axes.fill_between(steps, scores.min(1), scores.max(1), alpha=0.15, lw=0)
    axes.set(xlabel="environment steps", ylabel="greedy return", title=title)
    axes.locator_params("x", nbins=6)
    axes.legend()
    figure.savefig(path, dpi=90)
    print(f"saved {path}")
    print("greedy return of each seed:", *(f"{score:.1f}" for score in scores[-1]))
    print(f"median greedy return: {np.median(scores[-1]):.1f}")


def positive(text):
    """An argument type: a whole number of at least 1, also written as `1e6`."""
    value = float(text)
    if value < 1 or not value.is_integer():
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text}")
    return int(value)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--seeds", type=positive, default=4, help="how many seeds to run")
    parser.add_argument("--epochs", type=positive, default=15, help="how long to train")
    parser.add_argument("--plot", default="ddpg.png", help="where to save the plot")
    args, agent = parser.parse_args(), Pendulum()

    run = jax.jit(jax.vmap(agent.init))(jax.vmap(jax.random.key)(jnp.arange(args.seeds)))
    # Donating the run lets XLA write to the replay buffer in place.
    epoch, scores = jax.jit(jax.vmap(agent.epoch), donate_argnums=0), []
    for _ in (bar := trange(args.epochs, desc="Pendulum-v1")):
        run, returns = epoch(run)
        scores.append(returns)
        bar.set_postfix(median=f"{np.median(returns):.2f}")
    report(np.array(scores), NUM_ENVS * ITERATIONS_PER_EPOCH, "Pendulum-v1", "DDPG", args.plot)


if __name__ == "__main__":
    main()
