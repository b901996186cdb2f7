"""DDPG with hindsight on Gymnasium-Robotics' Fetch tasks: the simulator runs on the host."""

import common
import gymnasium as gym
import gymnasium_robotics
import jax
import jax.numpy as jnp
import numpy as np
from ddpg import DDPG
from ddpg_her import GAMMA, REPLAYS, goal_buffer

import jaxreplay as jxr
from jaxreplay.gymnasium import Collector, example_step

TASKS = "FetchReach-v4", "FetchPush-v4", "FetchSlide-v4", "FetchPickAndPlace-v4"
BATCH_SIZE, EPISODES_PER_EPOCH, UPDATES_PER_EPISODE, TEST_EPISODES = 256, 4, 40, 20


def check_rewards(batch, env):
    """Relabelled rewards must be the ones that the environment would have given."""
    goals = batch.data.next_obs["achieved_goal"], batch.data.next_obs["desired_goal"]
    achieved, desired = (np.asarray(goal, np.float64) for goal in goals)
    # Goals are stored in float32, which may decide a tie differently.
    clear = np.abs(np.linalg.norm(achieved - desired, axis=-1) - env.distance_threshold) > 1e-6
    rewards = env.compute_reward(achieved, desired, {})
    np.testing.assert_array_equal(np.asarray(batch.data.reward)[clear], rewards[clear])


class Fetch:
    def __init__(self, task, replay, seed):
        self.env, self.test_env = Collector(gym.make(task), seed), gym.make(task)
        self.test_env.reset(seed=seed + 1)
        self.steps, example = self.test_env.spec.max_episode_steps, example_step(self.test_env)
        reward_fn = jxr.sparse_reward(self.test_env.unwrapped.distance_threshold)
        buffer = goal_buffer(replay, 1e6, None, reward_fn, self.steps)
        self.replay = jxr.Stateful(buffer, example, seed)

        start = self.env.obs["observation"]

        def features(obs):  # centred, and in units of 10 cm
            gap = obs["desired_goal"] - obs["achieved_goal"]
            return 10 * jnp.concatenate([obs["observation"] - start, gap], -1)

        ddpg = DDPG(features, (128, 128, 128), (-1 / (1 - GAMMA), 0), action_cost=1.0)
        self.key, network_key = jax.random.split(jax.random.key(seed + 1))
        self.network = ddpg.init(network_key, example)
        self.act, self.explore, self.learn = map(jax.jit, (ddpg.act, ddpg.explore, ddpg.learn))

    def epoch(self, network):
        for _ in range(EPISODES_PER_EPOCH):
            self.key, *keys = jax.random.split(self.key, self.steps + 1)
            for key in keys:
                step, where = self.env.step(self.explore(network.params, self.env.obs, key))
                self.replay.add(step, where)
            for _ in range(UPDATES_PER_EPISODE):
                batch = self.replay.sample(BATCH_SIZE)
                network, td_error = self.learn(network, batch)
                self.replay.update_priorities(batch.index, td_error)
            check_rewards(batch, self.test_env.unwrapped)
        return network, np.mean([self.succeeds(network) for _ in range(TEST_EPISODES)])

    def succeeds(self, network):
        obs, info = self.test_env.reset()
        for _ in range(self.steps):
            obs, *_, info = self.test_env.step(np.asarray(self.act(network.params, obs)))
        return info["is_success"]


def main():
    parser = common.parser(__doc__, "fetch.png", epochs=12)
    parser.add_argument("--task", choices=TASKS, default=TASKS[0], help="others need more epochs")
    parser.add_argument("--replay", choices=REPLAYS, default="hindsight", help="as in ddpg_her.py")
    parser.add_argument("--seed", type=int, default=0, help="for the agent and the environment")
    args = parser.parse_args()

    gym.register_envs(gymnasium_robotics)
    agent = Fetch(args.task, args.replay, args.seed)
    curve = common.run_epochs(agent.network, agent.epoch, args.epochs, args.task)
    common.plot(
        args.plot, {args.replay: curve}, EPISODES_PER_EPOCH * agent.steps, args.task, "success"
    )
    print(f"success: {curve.final:.2f}")


if __name__ == "__main__":
    main()
