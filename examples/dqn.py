"""Double DQN with prioritized 3-step replay.

Acting, replay and learning are one compiled program, vmapped over seeds. This file needs no other
example, so it can be copied and changed. Start reading at `DQN.iterate`.
"""

import argparse
import itertools
import json
import math
import shutil
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import trange

import jaxreplay as jxr

ENVIRONMENTS = {  # and the width of the network for each
    "CartPole-v1": 64,
    "Acrobot-v1": 64,
    "Breakout-MinAtar": 128,
}
SAMPLERS = {"prioritized": jxr.Prioritized(alpha=0.6), "uniform": jxr.Uniform()}
STORAGES = {"dense": None, "compact": jxr.Compact()}
NUM_ENVS, BATCH_SIZE, ITERATIONS_PER_EPOCH = 8, 128, 1000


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


def q_values(params, obs):
    return mlp(params, obs.reshape(len(obs), -1))


def loss(params, target, batch):
    step = batch.data
    next_action = q_values(params, step.next_obs).argmax(-1)
    next_value = pick(q_values(target, step.next_obs), next_action)
    # `discount` is 0 at a terminal state but not at a time limit, and counts the steps folded.
    goal = jax.lax.stop_gradient(step.reward + step.discount * next_value)
    td_error = goal - pick(q_values(params, step.obs), step.action)
    # A Huber loss would mute the rare failures that a good agent has left to learn from.
    return jnp.mean(batch.weight * td_error**2), td_error


class DQN:
    def __init__(self, env, epochs, sampler="prioritized", storage="dense", num_envs=NUM_ENVS):
        self.env, self.num_envs = gymnax.make(env)[0], num_envs
        obs, _ = self.env.reset(jax.random.key(0))
        self.example = jxr.Transition(obs, 0, 0.0, obs, False, False)
        self.hidden = ENVIRONMENTS[env]
        self.buffer = jxr.Buffer(
            capacity=100_000,
            num_envs=num_envs,
            sampler=SAMPLERS[sampler],
            view=jxr.NStep(3, gamma=0.99),
            storage=STORAGES[storage],
        )
        iterations = epochs * ITERATIONS_PER_EPOCH
        self.epsilon = optax.linear_schedule(1.0, 0.05, iterations // 5)
        self.beta = optax.linear_schedule(0.4, 1.0, iterations)
        self.optimizer = optax.adam(optax.linear_schedule(3e-3, 0.0, iterations))

    def init(self, key):
        key, network_key, env_key = jax.random.split(key, 3)
        sizes = math.prod(self.example.obs.shape), self.hidden, self.hidden
        params = init_mlp(network_key, *sizes, self.env.num_actions)
        network, replay = Network.create(params, self.optimizer), self.buffer.init(self.example)
        return Run(network, replay, reset(self.env, env_key, self.num_envs), key, jnp.int32(0))

    def iterate(self, run, _):
        network, replay, world, key, iteration = run
        key, action_key, env_key, sample_key = jax.random.split(key, 4)

        values = q_values(network.params, world.obs)
        action = epsilon_greedy(action_key, values, self.epsilon(iteration))
        world, step = advance(self.env, env_key, world, action)
        replay = self.buffer.add(replay, step)

        batch = self.buffer.sample(replay, sample_key, BATCH_SIZE, beta=self.beta(iteration))
        grads, td_error = jax.grad(loss, has_aux=True)(network.params, network.target, batch)
        network = network.step(grads, self.optimizer, target_rate=0.02)
        replay = self.buffer.update_priorities(replay, batch.index, td_error)

        return Run(network, replay, world, key, iteration + 1), None

    def epoch(self, run):
        run, _ = jax.lax.scan(self.iterate, run, length=ITERATIONS_PER_EPOCH)
        key, test_key = jax.random.split(run.key)

        def greedy(obs):
            return q_values(run.network.params, obs).argmax(-1)

        return run._replace(key=key), mean_return(self.env, test_key, greedy, episodes=32)


class Checkpoints:
    """Keeps the whole run, in a folder per epoch. The log is written last, to mark it complete."""

    def __init__(self, folder, buffer, example, settings):
        self.folder, self.buffer, self.example = Path(folder).absolute(), buffer, example
        self.settings = settings

    def save(self, run, log):
        import orbax.checkpoint as ocp  # only when needed, as it is slow to import

        folder = self.folder / f"epoch-{len(log):06}"
        jxr.save(folder / "replay", self.buffer, run.replay)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / "agent", run._replace(replay=None), force=True)
        (folder / "log.tmp").write_text(json.dumps({"settings": self.settings, "log": log}))
        (folder / "log.tmp").replace(folder / "log.json")
        for older in self.folder.glob("epoch-" + "[0-9]" * 6):
            if older < folder:
                shutil.rmtree(older)

    def resume(self, run):
        """The newest complete run and its log, or else the given run and an empty log."""
        import orbax.checkpoint as ocp

        newest = max(self.folder.glob("epoch-*/log.json"), default=None)
        if newest is None:
            return run, []
        saved = json.loads(newest.read_text())
        if saved["settings"] != self.settings:
            sys.exit(
                f"{self.folder} holds a run with {saved['settings']}, not {self.settings}. "
                "Repeat those flags, or choose another folder."
            )
        with ocp.StandardCheckpointer() as checkpointer:
            run = checkpointer.restore(newest.parent / "agent", run._replace(replay=None))
        replay = jxr.load(newest.parent / "replay", self.buffer, self.example)
        print(f"resuming after epoch {len(saved['log'])}")
        return run._replace(replay=replay), saved["log"]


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
    parser.add_argument("--epochs", type=positive, default=25, help="how long to train")
    parser.add_argument("--plot", default="dqn.png", help="where to save the plot")
    parser.add_argument("--env", choices=ENVIRONMENTS, default="CartPole-v1", help="from gymnax")
    parser.add_argument("--sampler", choices=SAMPLERS, default="prioritized", help="what to draw")
    parser.add_argument("--storage", choices=STORAGES, default="dense", help="how to keep steps")
    parser.add_argument("--checkpoint", help="a folder to save to each epoch, and to resume from")
    args = parser.parse_args()

    settings = {name: getattr(args, name) for name in ("env", "epochs", "sampler", "storage")}
    agent, checkpoints = DQN(**settings), None
    run = jax.jit(jax.vmap(agent.init))(jax.vmap(jax.random.key)(jnp.arange(args.seeds)))
    # Donating the run lets XLA write to the replay buffer in place.
    epoch, log = jax.jit(jax.vmap(agent.epoch), donate_argnums=0), []
    if args.checkpoint:
        settings["seeds"] = args.seeds
        checkpoints = Checkpoints(args.checkpoint, agent.buffer, agent.example, settings)
        run, log = checkpoints.resume(run)

    start = time.perf_counter() - (log[-1][1] if log else 0)
    for _ in (
        bar := trange(len(log), args.epochs, desc=args.env, initial=len(log), total=args.epochs)
    ):
        run, scores = epoch(run)
        log.append((scores.tolist(), time.perf_counter() - start))
        bar.set_postfix(median=f"{np.median(scores):.2f}")
        if checkpoints:
            checkpoints.save(run, log)

    scores = np.array([scores for scores, _ in log])
    report(scores, NUM_ENVS * ITERATIONS_PER_EPOCH, args.env, args.sampler, args.plot)


if __name__ == "__main__":
    main()
