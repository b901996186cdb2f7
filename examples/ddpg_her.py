"""DDPG on a sparse-reward pushing task, with and without hindsight."""

import common
import jax
import jax.numpy as jnp
import numpy as np
from common import Envs, Run
from ddpg import DDPG
from goal_tasks import Push

import jaxreplay as jxr

REPLAYS = "plain", "hindsight", "prioritized", "ranking"
NUM_ENVS, BATCH_SIZE, GAMMA = 16, 128, 0.98
UPDATES_PER_CYCLE, CYCLES_PER_EPOCH = 100, 5  # in a cycle, each environment plays one episode


def goal_buffer(replay, capacity, num_envs, reward_fn, episode_length):
    """The agent is the same for every kind of replay; only this differs."""
    samplers = {"prioritized": jxr.Prioritized(), "ranking": jxr.GoalRanking(episode_length)}
    return jxr.Buffer(
        capacity,
        num_envs,
        sampler=samplers.get(replay, jxr.Uniform()),
        hindsight=None if replay == "plain" else jxr.Hindsight(reward_fn),
        view=jxr.NStep(1, GAMMA),
    )


def features(obs):
    hand, puck, goal = obs["observation"], obs["achieved_goal"], obs["desired_goal"]
    return jnp.concatenate([puck, 5 * (hand - puck), 5 * (goal - puck)], -1)


class Pusher:
    def __init__(self, replay):
        task = Push()
        self.envs = Envs(task, task.default_params, NUM_ENVS)
        self.buffer = goal_buffer(replay, 200_000, NUM_ENVS, task.reward, task.STEPS)
        self.ddpg = DDPG(features, (64, 64, 64), (-1 / (1 - GAMMA), 0), action_cost=0.3)

    def init(self, key):
        key, network_key, env_key = jax.random.split(key, 3)
        example = self.envs.example(action=jnp.zeros(2))
        network, replay = self.ddpg.init(network_key, example), self.buffer.init(example)
        return Run(network, replay, self.envs.reset(env_key), key, jnp.int32(0))

    def cycle(self, run, _):
        def act(world, key):
            action_key, env_key = jax.random.split(key)
            action = self.ddpg.explore(run.network.params, world.obs, action_key)
            return self.envs.step(env_key, world, action)

        def learn(carry, key):
            network, replay = carry
            batch = self.buffer.sample(replay, key, BATCH_SIZE)
            network, td_error = self.ddpg.learn(network, batch)
            return (network, self.buffer.update_priorities(replay, batch.index, td_error)), None

        key, act_key, learn_key = jax.random.split(run.key, 3)
        world, steps = jax.lax.scan(act, run.world, jax.random.split(act_key, Push.STEPS))
        carry = run.network, self.buffer.extend(run.replay, steps)
        carry, _ = jax.lax.scan(learn, carry, jax.random.split(learn_key, UPDATES_PER_CYCLE))
        return Run(*carry, world, key, run.iteration + 1), None

    def epoch(self, run):
        run, _ = jax.lax.scan(self.cycle, run, length=CYCLES_PER_EPOCH)
        key, test_key = jax.random.split(run.key)
        _, last_reward = Envs(self.envs.env, self.envs.params, 200).evaluate(
            test_key, lambda _, obs: (None, self.ddpg.act(run.network.params, obs))
        )
        return run._replace(key=key), jnp.mean(last_reward == 0)


def main():
    parser = common.parser(__doc__, "ddpg_her.png", seeds=1, epochs=50)
    parser.add_argument(
        "--replay",
        choices=REPLAYS,
        nargs="+",
        default=["plain", "hindsight"],
        help="one or more; prioritized and ranking both use hindsight",
    )
    args = parser.parse_args()

    curves = {
        name: common.train(Pusher(name), args.seeds, args.epochs, name) for name in args.replay
    }
    steps = NUM_ENVS * Push.STEPS * CYCLES_PER_EPOCH
    common.plot(args.plot, curves, steps, "Push", "success", by_time=True)
    for name, (scores, seconds) in curves.items():
        solved = np.flatnonzero(np.median(scores, 1) >= 0.9)
        when = "never"
        if len(solved):
            when = f"after {steps * (solved[0] + 1):,} steps and {seconds[solved[0]]:.0f} s"
        final = " ".join(f"{score:.2f}" for score in scores[-1])
        print(f"{name}: median reaches 0.9 {when}; after {seconds[-1]:.0f} s, seeds have {final}")
    print("median success:", ", ".join(f"{name} {c.final:.2f}" for name, c in curves.items()))


if __name__ == "__main__":
    main()
