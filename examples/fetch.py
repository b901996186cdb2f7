"""DDPG with hindsight on Gymnasium-Robotics' Fetch tasks: the simulator runs on the host."""

import argparse
from dataclasses import replace
from typing import Any, NamedTuple

import common
import gymnasium as gym
import gymnasium_robotics
import jax
import jax.numpy as jnp
import numpy as np
from common import Curve, Network
from ddpg import DDPG
from ddpg_her import GAMMA, REPLAYS, goal_buffer

import jaxreplay as jxr
from jaxreplay.gymnasium import Collector, example_step

TASKS = "FetchReach-v4", "FetchPush-v4", "FetchSlide-v4", "FetchPickAndPlace-v4"
BATCH_SIZE, UPDATES_PER_EPISODE = 256, 20
WANDER_CHANCE, WANDER_STEPS = 0.1, 6


def check_rewards(batch: jxr.Batch, env: Any) -> None:
    """Relabelled rewards must be the ones that the environment would have given."""
    goals = batch.data.next_obs["achieved_goal"], batch.data.next_obs["desired_goal"]
    achieved, desired = (np.asarray(goal, np.float64) for goal in goals)
    # Goals are stored in float32, which may decide a tie differently.
    clear = np.abs(np.linalg.norm(achieved - desired, axis=-1) - env.distance_threshold) > 1e-6
    rewards = env.compute_reward(achieved, desired, {})
    np.testing.assert_array_equal(np.asarray(batch.data.reward)[clear], rewards[clear])


def inputs(obs: dict[str, Any]) -> jax.Array:
    """Leaves out where on the table things are, and how the block turns: neither matters much."""
    seen, gap = obs["observation"], obs["desired_goal"] - obs["achieved_goal"]
    return jnp.concatenate([seen[..., 5:11], seen[..., 14:17], seen[..., 20:], gap], -1)


class Scaler(NamedTuple):
    """Normalizes inputs by their running mean and deviation, as the hindsight paper does."""

    count: Any
    mean: Any
    variance: Any

    def __call__(self, obs: dict[str, Any]) -> jax.Array:
        deviation = jnp.sqrt(jnp.maximum(self.variance, 1e-4))
        return jnp.clip((inputs(obs) - self.mean) / deviation, -5, 5)

    @jax.jit
    def seen(self, obs: dict[str, Any]) -> "Scaler":
        x, share = inputs(obs), 1 / (self.count + 1)
        mean = self.mean + share * (x.mean(0) - self.mean)
        spread = ((x - self.mean) * (x - mean)).mean(0)
        return Scaler(self.count + 1, mean, self.variance + share * (spread - self.variance))


class Fetch:
    def __init__(self, task: str, replay: str, seed: int, episodes: int, tests: int) -> None:
        self.env, self.test_env = Collector(gym.make(task), seed), gym.make(task)
        self.test_env.reset(seed=seed + 1)
        self.steps, example = self.test_env.spec.max_episode_steps, example_step(self.test_env)
        self.episodes, self.tests, self.rng = episodes, tests, np.random.default_rng(seed)
        reward_fn = jxr.sparse_reward(self.test_env.unwrapped.distance_threshold)
        buffer = goal_buffer(replay, 1e6, None, reward_fn, self.steps)
        self.replay = jxr.Stateful(replace(buffer, view=jxr.NStep(2, GAMMA)), example, seed)

        first = inputs(self.env.obs)
        self.scaler = Scaler(jnp.zeros(()), first, jnp.ones_like(first))
        ddpg = DDPG(lambda x: x, (128, 128, 128), (-1 / (1 - GAMMA), 0), action_cost=0.3)
        self.key, network_key = jax.random.split(jax.random.key(seed + 1))
        self.network = ddpg.init(network_key, example._replace(obs=first))

        def explore(params: Any, scaler: Scaler, obs: Any, key: jax.Array) -> tuple[Any, Any]:
            key, noise_key = jax.random.split(key)
            return key, ddpg.explore(params, scaler(obs), noise_key, random=0)

        def learn(network: Network, scaler: Scaler, batch: jxr.Batch) -> tuple[Network, jax.Array]:
            data = batch.data._replace(
                obs=scaler(batch.data.obs), next_obs=scaler(batch.data.next_obs)
            )
            return ddpg.learn(network, batch._replace(data=data))

        self.explore, self.learn = jax.jit(explore), jax.jit(learn)
        self.act = jax.jit(lambda params, scaler, obs: ddpg.act(params, scaler(obs)))

    def epoch(self, network: Network) -> tuple[Network, float]:
        for _ in range(self.episodes):
            self.play(network)
            batch = self.replay.sample(BATCH_SIZE, view=None, sampler=jxr.Uniform())
            check_rewards(batch, self.test_env.unwrapped)
            self.scaler = self.scaler.seen(batch.data.obs)
            for _ in range(UPDATES_PER_EPISODE):
                batch = self.replay.sample(BATCH_SIZE)
                network, td_error = self.learn(network, self.scaler, batch)
                self.replay.update_priorities(batch.index, td_error)
        return network, np.mean([self.succeeds(network) for _ in range(self.tests)])

    def play(self, network: Network) -> None:
        """One episode. Random actions are held for a few steps, or the block is seldom touched."""
        held = 0
        for _ in range(self.steps):
            if held:
                held -= 1
            elif self.rng.random() < WANDER_CHANCE:
                held = self.rng.integers(WANDER_STEPS)
                action = self.rng.uniform(-1, 1, self.test_env.action_space.shape)
            else:
                self.key, action = self.explore(network.params, self.scaler, self.env.obs, self.key)
            self.replay.add(*self.env.step(action))

    def succeeds(self, network: Network) -> float:
        obs, info = self.test_env.reset()
        for _ in range(self.steps):
            action = self.act(network.params, self.scaler, obs)
            obs, *_, info = self.test_env.step(np.asarray(action))
        return info["is_success"]


def train(args: argparse.Namespace, replay: str) -> Curve:
    """The seeds one after another, cut to the length of the first to stop."""
    curves = []
    for seed in range(args.seed, args.seed + args.seeds):
        agent, label = Fetch(args.task, replay, seed, args.episodes, args.tests), f"{replay} {seed}"
        curve = common.run_epochs(
            agent.network, agent.epoch, args.epochs, label, stop_at=args.stop_at
        )
        print(f"{label}, after each epoch:", *(f"{score:.2f}" for score in curve.scores[:, 0]))
        curves.append(curve)
    epochs = min(len(curve.scores) for curve in curves)
    scores = np.hstack([curve.scores[:epochs] for curve in curves])
    return Curve(scores, sum(curve.seconds[:epochs] for curve in curves))


def main() -> None:
    parser = common.parser(__doc__, "fetch.png", seeds=1, epochs=12)
    parser.add_argument("--task", choices=TASKS, default=TASKS[0], help="others need more episodes")
    parser.add_argument(
        "--replay", choices=REPLAYS, nargs="+", default=["hindsight"], help="as in ddpg_her.py"
    )
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--episodes", type=common.positive, default=4, help="in each epoch")
    parser.add_argument("--tests", type=common.positive, default=20, help="episodes, after each")
    parser.add_argument("--stop-at", type=float, default=np.inf, help="this rate of success")
    args = parser.parse_args()

    gym.register_envs(gymnasium_robotics)
    curves = {replay: train(args, replay) for replay in args.replay}
    steps = args.episodes * gym.spec(args.task).max_episode_steps
    common.plot(args.plot, curves, steps, args.task, "success")
    print("success:", *(f"{curve.final:.2f}" for curve in curves.values()))


if __name__ == "__main__":
    main()
