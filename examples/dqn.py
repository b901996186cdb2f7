"""Double DQN with prioritized 3-step replay.

Acting, replay and learning are one compiled program, vmapped over seeds.
"""

import math

import common
import gymnax
import jax
import jax.numpy as jnp
import optax
from common import Envs, Network, Run

import jaxreplay as jxr

ENVIRONMENTS = {  # and the width of the network for each
    "CartPole-v1": 64,
    "Acrobot-v1": 64,
    "Breakout-MinAtar": 128,
}
SAMPLERS = {"prioritized": jxr.Prioritized(alpha=0.6), "uniform": jxr.Uniform()}
STORAGES = {"dense": None, "compact": jxr.Compact()}
NUM_ENVS, BATCH_SIZE, ITERATIONS_PER_EPOCH = 8, 128, 1000


def q_values(params, obs):
    return common.mlp(params, obs.reshape(len(obs), -1))


def loss(params, target, batch):
    step = batch.data
    next_action = q_values(params, step.next_obs).argmax(-1)
    next_value = common.pick(q_values(target, step.next_obs), next_action)
    # `discount` is 0 at a terminal state but not at a time limit, and counts the steps folded.
    goal = jax.lax.stop_gradient(step.reward + step.discount * next_value)
    td_error = goal - common.pick(q_values(params, step.obs), step.action)
    # A Huber loss would mute the rare failures that a good agent has left to learn from.
    return jnp.mean(batch.weight * td_error**2), td_error


class DQN:
    def __init__(self, env, epochs, sampler="prioritized", storage="dense", num_envs=NUM_ENVS):
        self.envs = Envs(*gymnax.make(env), num_envs)
        self.example = self.envs.example(action=0)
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
        params = common.init_mlp(network_key, *sizes, self.envs.env.num_actions)
        network, replay = Network.create(params, self.optimizer), self.buffer.init(self.example)
        return Run(network, replay, self.envs.reset(env_key), key, jnp.int32(0))

    def iterate(self, run, _):
        network, replay, world, key, iteration = run
        key, action_key, env_key, sample_key = jax.random.split(key, 4)

        values = q_values(network.params, world.obs)
        action = common.epsilon_greedy(action_key, values, self.epsilon(iteration))
        world, step = self.envs.step(env_key, world, action)
        replay = self.buffer.add(replay, step)

        batch = self.buffer.sample(replay, sample_key, BATCH_SIZE, beta=self.beta(iteration))
        grads, td_error = jax.grad(loss, has_aux=True)(network.params, network.target, batch)
        network = network.step(grads, self.optimizer, target_rate=0.02)
        replay = self.buffer.update_priorities(replay, batch.index, td_error)

        return Run(network, replay, world, key, iteration + 1), None

    def epoch(self, run):
        run, _ = jax.lax.scan(self.iterate, run, length=ITERATIONS_PER_EPOCH)
        key, test_key = jax.random.split(run.key)
        return run._replace(key=key), self.greedy_return(run.network.params, test_key)

    def greedy_return(self, params, key):
        envs = Envs(self.envs.env, self.envs.params, 32)
        returns, _ = envs.evaluate(key, lambda _, obs: (None, q_values(params, obs).argmax(-1)))
        return returns.mean()


def main():
    parser = common.parser(__doc__, "dqn.png", seeds=4, epochs=25)
    parser.add_argument("--env", choices=ENVIRONMENTS, default="CartPole-v1", help="from gymnax")
    parser.add_argument("--sampler", choices=SAMPLERS, default="prioritized", help="what to draw")
    parser.add_argument("--storage", choices=STORAGES, default="dense", help="how to keep steps")
    parser.add_argument("--checkpoint", help="a folder to save to each epoch, and to resume from")
    args = parser.parse_args()

    settings = {name: getattr(args, name) for name in ("env", "epochs", "sampler", "storage")}
    agent, checkpoints = DQN(**settings), None
    if args.checkpoint:
        from checkpoints import Checkpoints  # Orbax is slow to import

        settings["seeds"] = args.seeds
        checkpoints = Checkpoints(args.checkpoint, agent.buffer, agent.example, settings)
    curve = common.train(agent, args.seeds, args.epochs, args.env, checkpoints=checkpoints)

    steps = NUM_ENVS * ITERATIONS_PER_EPOCH
    common.plot(args.plot, {args.sampler: curve}, steps, args.env, "greedy return")
    print("greedy return of each seed:", *(f"{score:.1f}" for score in curve.scores[-1]))
    print(f"median greedy return: {curve.final:.1f}")


if __name__ == "__main__":
    main()
