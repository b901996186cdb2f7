"""What the examples share that has nothing to do with replay: networks, environments, plots.

dqn.py and ddpg.py have their own, so that each can be copied alone.
"""

import argparse
import itertools
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import trange

import jaxreplay as jxr


def init_mlp(key, *sizes):
    keys, init = jax.random.split(key, len(sizes) - 1), jax.nn.initializers.lecun_uniform()
    shapes = itertools.pairwise(sizes)
    return [(init(k, shape), jnp.zeros(shape[1])) for k, shape in zip(keys, shapes, strict=True)]


def mlp(layers, x):
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    weights, bias = layers[-1]
    return x @ weights + bias


def pick(values, action):
    return jnp.take_along_axis(values, action[..., None], axis=-1)[..., 0]


def epsilon_greedy(key, values, epsilon):
    coin, dice = jax.random.split(key)
    random = jax.random.randint(dice, values.shape[:-1], 0, values.shape[-1])
    return jnp.where(jax.random.uniform(coin, random.shape) < epsilon, random, values.argmax(-1))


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
    obs: Any
    state: Any


class Envs:
    """A batch of gymnax environments that speaks in `Transition`s."""

    def __init__(self, env, params, count):
        self.env, self.params, self.count = env, params, count

    def reset(self, key):
        keys = jax.random.split(key, self.count)
        return World(*jax.vmap(self.env.reset, (0, None))(keys, self.params))

    def step(self, key, world, action):
        keys, step = jax.random.split(key, self.count), jax.vmap(self.env.step, (0, 0, 0, None))
        obs, state, reward, terminated, truncated, info = step(
            keys, world.state, action, self.params
        )
        # When an episode ends, `obs` already belongs to the next one.
        next_obs = info["final_observation"]
        transition = jxr.Transition(world.obs, action, reward, next_obs, terminated, truncated)
        return World(obs, state), transition

    def example(self, action):
        """One step, for `Buffer.init`."""
        obs, _ = self.env.reset(jax.random.key(0), self.params)
        return jxr.Transition(obs, action, 0.0, obs, False, False)

    def evaluate(self, key, policy, memory=None):
        """The return and the last reward of one episode in each environment.

        `policy(memory, obs)` gives the next memory and the action.
        """

        def advance(carry):
            key, world, memory, running, total, last = carry
            key, step_key = jax.random.split(key)
            memory, action = policy(memory, world.obs)
            world, step = self.step(step_key, world, action)
            total, last = total + running * step.reward, jnp.where(running, step.reward, last)
            return key, world, memory, running & ~(step.terminated | step.truncated), total, last

        key, reset_key = jax.random.split(key)
        zeros = jnp.zeros(self.count)
        start = key, self.reset(reset_key), memory, zeros == 0, zeros, zeros
        return jax.lax.while_loop(lambda carry: carry[3].any(), advance, start)[4:]


class Run(NamedTuple):
    """All that changes while one seed trains."""

    network: Any
    replay: Any
    world: Any
    key: jax.Array
    iteration: jax.Array


class Curve(NamedTuple):
    scores: np.ndarray  # [epochs, seeds]
    seconds: np.ndarray  # [epochs], since the start, with compilation

    @property
    def final(self):
        return float(np.median(self.scores[-1]))


def train(agent, seeds, epochs, label, **options):
    """Run `agent.init(key)`, then `agent.epoch(run) -> (run, score)`, for all seeds at once."""
    run = jax.jit(jax.vmap(agent.init))(jax.vmap(jax.random.key)(jnp.arange(seeds)))
    # Donating the run lets XLA write to the replay buffer in place.
    epoch = jax.jit(jax.vmap(agent.epoch), donate_argnums=0)
    return run_epochs(run, epoch, epochs, label, **options)


def run_epochs(run, epoch, epochs, label, stop_at=np.inf):
    log, start = [], time.perf_counter()
    with trange(epochs, desc=label) as bar:
        for _ in bar:
            run, scores = epoch(run)
            scores = np.atleast_1d(scores)
            log.append((scores.tolist(), time.perf_counter() - start))
            bar.set_postfix(median=f"{np.median(scores):.2f}")
            if np.median(scores) >= stop_at:
                break
    return Curve(*map(np.array, zip(*log, strict=True)))


def draw(axes, x, scores, label=None):
    """The median over seeds, in a band from the worst seed to the best."""
    (line,) = axes.plot(x, np.median(scores, 1), label=label)
    axes.fill_between(x, scores.min(1), scores.max(1), color=line.get_color(), alpha=0.15, lw=0)


def plot(path, curves, steps_per_epoch, title, score, by_time=False):
    figure = Figure(figsize=(10 if by_time else 6, 3.6), layout="constrained")
    panels = figure.subplots(1, 1 + by_time, squeeze=False)[0]
    for label, (scores, seconds) in curves.items():
        draw(panels[0], steps_per_epoch * np.arange(1, len(scores) + 1), scores, label)
        if by_time:
            draw(panels[1], seconds, scores)
            panels[1].set(xlabel="seconds, for all seeds together")
    panels[0].set(xlabel="environment steps", ylabel=score, title=title)
    panels[0].locator_params("x", nbins=6)
    panels[0].legend()
    save(figure, path)


def save(figure, path):
    figure.savefig(path, dpi=90)
    print(f"saved {path}")


def positive(text):
    """An argument type: a whole number of at least 1, also written as `1e6`."""
    value = float(text)
    if value < 1 or not value.is_integer():
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text}")
    return int(value)


def parser(doc, plot, seeds=None, epochs=None):
    parser = argparse.ArgumentParser(
        description=doc, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    if seeds:
        parser.add_argument("--seeds", type=positive, default=seeds, help="how many seeds to run")
    if epochs:
        parser.add_argument("--epochs", type=positive, default=epochs, help="how long to train")
    parser.add_argument("--plot", default=plot, help="where to save the plot")
    return parser
