"""DDPG on Pendulum-v1 with uniform 3-step replay, vmapped over seeds."""

import common
import gymnax
import jax
import jax.numpy as jnp
import optax
from common import Envs, Network, Run

import jaxreplay as jxr

NUM_ENVS, BATCH_SIZE, ITERATIONS_PER_EPOCH = 4, 128, 1000
MAX_TORQUE = 2.0


class DDPG:
    """An actor and a critic, for actions in [-1, 1] and batches from an `NStep` view."""

    def __init__(self, features, hidden, value_range=(None, None), action_cost=0.0, rate=1e-3):
        self.features, self.hidden, self.optimizer = features, hidden, optax.adam(rate)
        self.value_range, self.action_cost = value_range, action_cost

    def init(self, key, example):
        inputs, actions = self.features(example.obs).size, example.action.size
        actor_key, critic_key = jax.random.split(key)
        params = {
            "actor": common.init_mlp(actor_key, inputs, *self.hidden, actions),
            "critic": common.init_mlp(critic_key, inputs + actions, *self.hidden, 1),
        }
        return Network.create(params, self.optimizer)

    def act(self, params, obs):
        return jnp.tanh(common.mlp(params["actor"], self.features(obs)))

    def explore(self, params, obs, key, noise=0.2, random=0.2):
        """The actor's action plus noise or, now and then, any action at all."""
        action = self.act(params, obs)
        noise_key, coin, dice = jax.random.split(key, 3)
        noisy = jnp.clip(action + noise * jax.random.normal(noise_key, action.shape), -1, 1)
        anything = jax.random.uniform(dice, action.shape, minval=-1)
        return jnp.where(jax.random.uniform(coin, action[..., :1].shape) < random, anything, noisy)

    def value(self, params, obs, action):
        return common.mlp(params["critic"], jnp.concatenate([self.features(obs), action], -1))[:, 0]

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
        self.envs = Envs(*gymnax.make("Pendulum-v1"), NUM_ENVS)
        self.buffer = jxr.Buffer(100_000, NUM_ENVS, view=jxr.NStep(3, gamma=0.98))
        self.ddpg = DDPG(features=lambda obs: obs, hidden=(64, 64))

    def init(self, key):
        key, network_key, env_key = jax.random.split(key, 3)
        example = self.envs.example(action=jnp.zeros(1))
        network, replay = self.ddpg.init(network_key, example), self.buffer.init(example)
        return Run(network, replay, self.envs.reset(env_key), key, jnp.int32(0))

    def iterate(self, run, _):
        network, replay, world, key, iteration = run
        key, action_key, env_key, sample_key = jax.random.split(key, 4)

        action = self.ddpg.explore(network.params, world.obs, action_key, random=0.05)
        world, step = self.envs.step(env_key, world, MAX_TORQUE * action)
        replay = self.buffer.add(replay, step._replace(action=action, reward=step.reward / 10))

        network, _ = self.ddpg.learn(network, self.buffer.sample(replay, sample_key, BATCH_SIZE))
        return Run(network, replay, world, key, iteration + 1), None

    def epoch(self, run):
        run, _ = jax.lax.scan(self.iterate, run, length=ITERATIONS_PER_EPOCH)
        key, test_key = jax.random.split(run.key)
        returns, _ = Envs(self.envs.env, self.envs.params, 100).evaluate(
            test_key, lambda _, obs: (None, MAX_TORQUE * self.ddpg.act(run.network.params, obs))
        )
        return run._replace(key=key), returns.mean()


def main():
    args = common.parser(__doc__, "ddpg.png", seeds=4, epochs=15).parse_args()
    curve = common.train(Pendulum(), args.seeds, args.epochs, "Pendulum-v1")
    steps = NUM_ENVS * ITERATIONS_PER_EPOCH
    common.plot(args.plot, {"DDPG": curve}, steps, "Pendulum-v1", "greedy return")
    print("greedy return of each seed:", *(f"{score:.1f}" for score in curve.scores[-1]))
    print(f"median greedy return: {curve.final:.1f}")


if __name__ == "__main__":
    main()
