"""SAC with half of each batch from recorded data, in the manner of RLPD (Ball et al. 2023).

On MountainCarContinuous-v0, the only reward is at a hilltop that random play rarely reaches. The
data is from a noisy script that pushes the way the car is moving.
"""

from typing import Any

import common
import gymnax
import jax
import jax.numpy as jnp
import optax
from common import Envs, Network, Run, World

import jaxreplay as jxr

NUM_ENVS, BATCH_SIZE, UPDATES_PER_STEP, ITERATIONS_PER_EPOCH = 2, 64, 4, 500
EPISODE, RECORDED, HIDDEN, TEMPERATURE = 300, 5_000, 64, 0.005


def features(obs: jax.Array) -> jax.Array:
    return (obs + jnp.array([0.3, 0])) / jnp.array([0.5, 0.03])


def act(params: Any, obs: jax.Array, noise: jax.Array | float) -> tuple[jax.Array, jax.Array]:
    """An action for standard normal `noise`, and its log-probability up to a constant."""
    mean, log_scale = jnp.split(common.mlp(params["actor"], features(obs)), 2, -1)
    log_scale = jnp.clip(log_scale, -5, 1)
    action = jnp.tanh(mean + jnp.exp(log_scale) * noise)
    return action, (-(noise**2) / 2 - log_scale - jnp.log(1 - action**2 + 1e-6)).sum(-1)


def values(params: Any, obs: jax.Array, action: jax.Array) -> jax.Array:
    """`[2, batch]`, from both critics."""
    inputs = jnp.concatenate([features(obs), action], -1)
    return jnp.stack([common.mlp(critic, inputs)[:, 0] for critic in params["critics"]])


def loss(params: Any, target: Any, batch: jxr.Batch, key: jax.Array) -> jax.Array:
    step, frozen = batch.data, jax.lax.stop_gradient(params)
    noise, next_noise = jax.random.normal(key, (2, *step.action.shape))
    action, log_chance = act(frozen, step.next_obs, next_noise)
    next_value = values(target, step.next_obs, action).min(0) - TEMPERATURE * log_chance
    errors = step.reward + step.discount * next_value - values(params, step.obs, step.action)
    action, log_chance = act(params, step.obs, noise)
    gain = values(frozen, step.obs, action).mean(0) - TEMPERATURE * log_chance
    return jnp.mean(batch.weight * ((errors**2).sum(0) - gain))


class SAC:
    def __init__(self, recorded_share: float) -> None:
        env, params = gymnax.make("MountainCarContinuous-v0")
        self.envs = Envs(env, params.replace(max_steps_in_episode=EPISODE), NUM_ENVS)
        self.optimizer = optax.adam(1e-3)
        self.buffer = jxr.Buffer(100_000, NUM_ENVS, view=jxr.NStep(5, gamma=0.99))
        self.mixture = jxr.Mixture(
            {"online": self.buffer, "recorded": self.buffer},
            {"online": 1 - recorded_share, "recorded": recorded_share},
        )

    def step(self, key: jax.Array, world: World, action: jax.Array) -> tuple[World, jxr.Transition]:
        world, step = self.envs.step(key, world, action)
        return world, step._replace(reward=step.reward / 10)

    def record(self, key: jax.Array) -> jxr.Transition:
        def play(world: World, key: jax.Array) -> tuple[World, jxr.Transition]:
            noise_key, env_key = jax.random.split(key)
            push = 0.6 * jnp.sign(world.obs[:, 1:]) + jax.random.normal(noise_key, (NUM_ENVS, 1))
            return self.step(env_key, world, jnp.clip(push, -1, 1))

        keys = jax.random.split(key, RECORDED // NUM_ENVS + 1)
        return jax.lax.scan(play, self.envs.reset(keys[0]), keys[1:])[1]

    def init(self, key: jax.Array) -> Run:
        key, env_key, data_key, actor_key, *critic_keys = jax.random.split(key, 6)
        params = {
            "actor": common.init_mlp(actor_key, 2, HIDDEN, HIDDEN, 2),
            "critics": [common.init_mlp(key, 3, HIDDEN, HIDDEN, 1) for key in critic_keys],
        }
        empty = self.buffer.init(self.envs.example(action=jnp.zeros(1)))
        replay = {"online": empty, "recorded": self.buffer.extend(empty, self.record(data_key))}
        network = Network.create(params, self.optimizer)
        return Run(network, replay, self.envs.reset(env_key), key, jnp.int32(0))

    def iterate(self, run: Run, _: None) -> tuple[Run, None]:
        network, replay, world, key, iteration = run
        key, action_key, env_key, sample_key, loss_key = jax.random.split(key, 5)

        action, _ = act(network.params, world.obs, jax.random.normal(action_key, (NUM_ENVS, 1)))
        world, step = self.step(env_key, world, action)
        replay = replay | {"online": self.buffer.add(replay["online"], step)}

        def update(network: Network, inputs: tuple[jxr.Batch, jax.Array]) -> tuple[Network, None]:
            grads = jax.grad(loss)(network.params, network.target, *inputs)
            return network.step(grads, self.optimizer, target_rate=0.01), None

        # One draw serves all updates, and each minibatch has its share of recorded rows.
        batches = self.mixture.sample(replay, sample_key, (UPDATES_PER_STEP, BATCH_SIZE))
        keys = jax.random.split(loss_key, UPDATES_PER_STEP)
        network, _ = jax.lax.scan(update, network, (batches, keys))
        return Run(network, replay, world, key, iteration + 1), None

    def epoch(self, run: Run) -> tuple[Run, jax.Array]:
        run, _ = jax.lax.scan(self.iterate, run, length=ITERATIONS_PER_EPOCH)
        key, test_key = jax.random.split(run.key)
        returns, _ = Envs(self.envs.env, self.envs.params, 32).evaluate(
            test_key, lambda _, obs: (None, act(run.network.params, obs, 0.0)[0])
        )
        return run._replace(key=key), returns.mean()


def main() -> None:
    args = common.parser(__doc__, "offline_to_online.png", seeds=3, epochs=10).parse_args()
    curves = {
        name: common.train(SAC(share), args.seeds, args.epochs, name)
        for name, share in {"online only": 0.0, "half recorded": 0.5}.items()
    }
    steps = NUM_ENVS * ITERATIONS_PER_EPOCH
    common.plot(args.plot, curves, steps, "MountainCarContinuous-v0", "greedy return")
    for name, curve in curves.items():
        print(f"{name}, each seed:", *(f"{score:.1f}" for score in curve.scores[-1]))
    print("median greedy return:", ", ".join(f"{name} {c.final:.1f}" for name, c in curves.items()))


if __name__ == "__main__":
    main()
