"""Bit flipping (Andrychowicz et al. 2017): DQN with and without hindsight."""

import common
import jax
import jax.numpy as jnp
import optax
from common import Envs, Network, Run
from goal_tasks import BitFlip
from matplotlib.figure import Figure

import jaxreplay as jxr

NUM_ENVS, BATCH_SIZE, GAMMA, EPSILON = 16, 128, 0.98, 0.2
UPDATES_PER_CYCLE, CYCLES_PER_EPOCH = 40, 50
SOLVED = 0.95


def q_values(params, obs):
    bits = jnp.concatenate([obs["achieved_goal"], obs["desired_goal"]], -1)
    return common.mlp(params, 2.0 * bits - 1)


def loss(params, target, step):
    goal = step.reward + step.discount * q_values(target, step.next_obs).max(-1)
    goal = jnp.clip(goal, -1 / (1 - GAMMA), 0)
    return jnp.mean((goal - common.pick(q_values(params, step.obs), step.action)) ** 2)


class Flipper:
    def __init__(self, bits, hindsight):
        task = BitFlip(bits)
        self.bits, self.optimizer = bits, optax.adam(1e-3)
        self.envs = Envs(task, task.default_params, NUM_ENVS)
        self.buffer = jxr.Buffer(
            1e6,
            NUM_ENVS,
            # Reaching the goal ends an episode, so a new goal changes `terminated` too.
            hindsight=jxr.Hindsight(task.reward, terminated_fn=task.reached) if hindsight else None,
            view=jxr.NStep(1, GAMMA),
        )

    def init(self, key):
        key, network_key, env_key = jax.random.split(key, 3)
        params = common.init_mlp(network_key, 2 * self.bits, 256, self.bits)
        network = Network.create(params, self.optimizer)
        replay = self.buffer.init(self.envs.example(action=0))
        return Run(network, replay, self.envs.reset(env_key), key, jnp.int32(0))

    def cycle(self, run, _):
        def act(world, key):
            action_key, env_key = jax.random.split(key)
            values = q_values(run.network.params, world.obs)
            return self.envs.step(
                env_key, world, common.epsilon_greedy(action_key, values, EPSILON)
            )

        def learn(network, key):
            batch = self.buffer.sample(replay, key, BATCH_SIZE)
            grads = jax.grad(loss)(network.params, network.target, batch.data)
            return network.step(grads, self.optimizer, target_rate=0.005), None

        key, act_key, learn_key = jax.random.split(run.key, 3)
        world, steps = jax.lax.scan(act, run.world, jax.random.split(act_key, self.bits))
        replay = self.buffer.extend(run.replay, steps)
        network, _ = jax.lax.scan(
            learn, run.network, jax.random.split(learn_key, UPDATES_PER_CYCLE)
        )
        return Run(network, replay, world, key, run.iteration + 1), None

    def epoch(self, run):
        run, _ = jax.lax.scan(self.cycle, run, length=CYCLES_PER_EPOCH)
        key, test_key = jax.random.split(run.key)
        _, last_reward = Envs(self.envs.env, self.envs.params, 256).evaluate(
            test_key, lambda _, obs: (None, q_values(run.network.params, obs).argmax(-1))
        )
        return run._replace(key=key), jnp.mean(last_reward == 0)


def main():
    parser = common.parser(__doc__, "bit_flip.png", seeds=1, epochs=20)
    parser.add_argument(
        "--bits",
        type=common.positive,
        nargs="+",
        default=[20],
        help="sizes to try; a kind of replay drops out after the first that it does not solve",
    )
    args = parser.parse_args()

    figure, last = Figure(figsize=(6, 3.6), layout="constrained"), []
    axes = figure.subplots()
    for name in ("plain", "hindsight"):
        success = {}
        for bits in sorted(args.bits):
            agent, label = Flipper(bits, name == "hindsight"), f"{name}, {bits} bits"
            curve = common.train(agent, args.seeds, args.epochs, label, stop_at=0.99)
            success[bits] = curve.final
            print(f"{label}: success {curve.final:.2f} after {len(curve.scores)} epochs")
            if curve.final < SOLVED:
                break
        axes.plot(list(success), list(success.values()), "o-", label=name)
        last.append(f"{name} at {bits} bits {curve.final:.2f}")
    axes.set(xlabel="bits", ylabel="success", title="Bit flipping", ylim=(-0.05, 1.05))
    axes.legend()
    common.save(figure, args.plot)
    print("median success:", ", ".join(last))


if __name__ == "__main__":
    main()
