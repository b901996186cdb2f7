"""Double DQN on Atari: actor threads and a learner around one buffer of compressed frames.

The defaults are a short run that shows speed and memory, too short to learn. Ctrl-C and SIGTERM
save a checkpoint if there is a folder for it, and the same command resumes.
"""

import argparse
import collections
import resource
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import common
import jax
import jax.numpy as jnp
import numpy as np
import optax
from ale_py.vector_env import AtariVectorEnv
from common import Network
from tqdm import tqdm

import jaxreplay as jxr
from jaxreplay.gymnasium import Collector, example_step

BATCH_SIZE, STEPS_PER_UPDATE, ENVS_PER_ACTOR = 32, 4, 4
CONVOLUTIONS = (8, 4, 32, 4), (4, 32, 64, 2), (3, 64, 64, 1)  # size, inputs, outputs, stride
OPTIMIZER = optax.adam(6.25e-5, eps=1.5e-4)


def init_network(key: jax.Array, actions: int) -> Network:
    *keys, head_key = jax.random.split(key, 4)
    filters = [
        jax.nn.initializers.he_uniform()(key, (size, size, inputs, outputs))
        for key, (size, inputs, outputs, _) in zip(keys, CONVOLUTIONS, strict=True)
    ]
    return Network.create((filters, common.init_mlp(head_key, 3136, 512, actions)), OPTIMIZER)


def q_values(params: Any, obs: jax.Array) -> jax.Array:
    x, axes = jnp.moveaxis(obs, 1, -1) / 255, ("NHWC", "HWIO", "NHWC")
    for weights, (*_, stride) in zip(params[0], CONVOLUTIONS, strict=True):
        x = jax.lax.conv_general_dilated(x, weights, (stride,) * 2, "VALID", None, None, axes)
        x = jax.nn.relu(x)
    return common.mlp(params[1], x.reshape(len(x), -1))


@jax.jit
def act(params: Any, obs: jax.Array, key: jax.Array, epsilon: float) -> tuple[jax.Array, jax.Array]:
    key, action_key = jax.random.split(key)
    return key, common.epsilon_greedy(action_key, q_values(params, obs), epsilon)


@jax.jit
def learn(network: Network, batch: jxr.Batch) -> tuple[Network, jax.Array]:
    step = batch.data
    next_action = q_values(network.params, step.next_obs).argmax(-1)
    next_value = common.pick(q_values(network.target, step.next_obs), next_action)

    def loss(params: Any) -> tuple[jax.Array, jax.Array]:
        value = common.pick(q_values(params, step.obs), step.action)
        td_error = step.reward + step.discount * next_value - value
        return jnp.mean(batch.weight * optax.huber_loss(td_error)), td_error

    grads, td_error = jax.grad(loss, has_aux=True)(network.params)
    return network.step(grads, OPTIMIZER, target_rate=0.001), td_error


class Agent:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.envs = args, args.actors * ENVS_PER_ACTOR
        self.games = [AtariVectorEnv(args.game, ENVS_PER_ACTOR) for _ in range(args.actors)]
        buffer = jxr.Buffer(
            args.capacity,
            self.envs,
            sampler=jxr.Prioritized(alpha=0.5),
            view=jxr.NStep(3, gamma=0.99),
            storage=jxr.Compact(frame_stack=4),
        )
        self.replay = jxr.Stateful(
            buffer,
            example_step(self.games[0]),
            args.seed,
            device=jax.devices("cpu")[0],
            output=jax.devices()[0],
            prefetch=2,
            limit=jxr.RateLimit(BATCH_SIZE / STEPS_PER_UPDATE, min_size=args.warm_up, slack=512),
            offload=None if args.uncompressed else jxr.Offload(args.disk),
        )
        self.network = init_network(jax.random.key(args.seed), self.games[0].single_action_space.n)
        self.updates, self.returns = 0, list[tuple[int, float]]()
        self.is_stopping = False
        self.calls: dict[str, list[float | None]] = collections.defaultdict(list)

    @property
    def steps(self) -> int:
        return self.args.warm_up + STEPS_PER_UPDATE * self.updates

    def timed(self, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Notes how long a call takes, unless the rate limit makes it wait."""
        start, seconds = time.perf_counter(), self.calls[call.__name__]
        try:
            result = jax.block_until_ready(call(*arguments, **options, timeout=0))
        except TimeoutError:
            seconds.append(None)
            return call(*arguments, **options)
        seconds.append(time.perf_counter() - start)
        return result

    def actor(self, number: int) -> None:
        """Each actor fills rings of its own."""
        rings = number * ENVS_PER_ACTOR + np.arange(ENVS_PER_ACTOR)
        with self.replay:  # if this thread fails, that closes the buffer and so stops the others
            seeds = np.random.default_rng([self.args.seed, number, self.updates]).integers(
                2**30, size=2
            )
            collector, key = Collector(self.games[number], int(seeds[0])), jax.random.key(seeds[1])
            totals = np.zeros(ENVS_PER_ACTOR)
            while True:
                epsilon = max(1 - self.steps / 250_000, 0.01)
                key, action = act(self.network.params, collector.obs, key, epsilon)
                step, where = collector.step(action)
                self.timed(self.replay.add, step, where, env=rings)
                totals += step.reward
                for env in np.flatnonzero(step.terminated | step.truncated):
                    self.returns.append((self.steps, totals[env]))
                    totals[env] = 0

    def stop(self, *_: object) -> None:
        """A signal's handler. The learner ends its update first, so that it saves a whole one."""
        self.is_stopping = True

    def learner(self, bar: tqdm) -> None:
        while self.steps < self.args.steps and not self.is_stopping:
            beta = 0.4 + 0.6 * self.steps / self.args.steps
            batch = self.timed(self.replay.sample, BATCH_SIZE, beta)
            self.network, td_error = jax.block_until_ready(learn(self.network, batch))
            start = time.perf_counter()
            self.replay.update_priorities(batch.index, td_error)
            self.calls["update"].append(time.perf_counter() - start)
            self.updates += 1
            bar.set_postfix(episodes=len(self.returns), refresh=False)
            bar.update(STEPS_PER_UPDATE)
            if self.updates % (self.args.save_every // STEPS_PER_UPDATE or 1) == 0:
                self.save()

    def run(self) -> None:
        bar = tqdm(desc=self.args.game, initial=self.steps, total=self.args.steps, unit="step")
        with ThreadPoolExecutor(self.args.actors) as pool, self.replay, bar:
            actors = [pool.submit(self.actor, number) for number in range(self.args.actors)]
            try:
                self.learner(bar)
            except KeyboardInterrupt:
                self.stop()
            except RuntimeError:  # an actor has closed the buffer; its error is the one to show
                self.replay.close()
                for error in (actor.exception() for actor in actors):
                    if "is closed" not in str(error):
                        raise error from None
                raise
        if self.is_stopping:
            print("interrupted")
        self.save()

    def save(self) -> None:
        if folder := self.args.checkpoint:
            self.replay.save(folder / "replay")
            notes = {"updates": self.updates, "returns": list(self.returns), "game": self.args.game}
            np.savez(folder / "draft.npz", *jax.tree.leaves(self.network), **notes)
            (folder / "draft.npz").replace(folder / "agent.npz")

    def resume(self) -> None:
        if not (folder := self.args.checkpoint) or not (folder / "agent.npz").exists():
            return
        with np.load(folder / "agent.npz") as saved:
            if (game := str(saved.get("game", self.args.game))) != self.args.game:
                sys.exit(f"{folder} holds a run of {game}. Pass --game {game}, or another folder.")
            structure = jax.tree.structure(self.network)
            leaves = [jnp.asarray(saved[f"arr_{i}"]) for i in range(structure.num_leaves)]
            self.network = structure.unflatten(leaves)
            self.replay.key = saved.get("key", self.replay.key)  # older checkpoints keep it here
            self.updates, self.returns = int(saved["updates"]), saved["returns"].tolist()
        self.replay.load(folder / "replay")
        self.replay.end_episodes()  # the saved games do not go on
        print(
            f"resuming at {self.steps:,} steps, with {len(self.replay):,} in the buffer", flush=True
        )

    def replay_seconds(self) -> float:
        """Each kind of call counts at its median, which leaves out waiting and compiling."""
        timed = [[x for x in calls if x is not None] or [0] for calls in self.calls.values()]
        return sum(
            np.median(x) * len(calls) for x, calls in zip(timed, self.calls.values(), strict=True)
        )


def main() -> None:
    parser, whole = common.parser(__doc__, "atari.png"), common.positive
    parser.add_argument("--game", default="breakout", help="the name of one of ale-py's ROMs")
    parser.add_argument("--steps", type=whole, default=8_000, help="1e7 in a full run")
    parser.add_argument("--capacity", type=whole, default=1_000_000, help="steps")
    parser.add_argument("--disk", type=Path, help="a folder to keep the frames in, not in memory")
    parser.add_argument("--uncompressed", action="store_true", help="7.5 GB for a million steps")
    parser.add_argument("--warm-up", type=whole, default=2_000, help="steps; 2e4 in a full run")
    parser.add_argument(
        "--actors", type=whole, default=2, help=f"each plays {ENVS_PER_ACTOR} games"
    )
    parser.add_argument("--seed", type=int, default=0, help="threads make runs differ all the same")
    parser.add_argument("--checkpoint", type=Path, help="a folder to save to, and to resume from")
    parser.add_argument("--save-every", type=whole, default=500_000, help="steps")
    agent = Agent(args := parser.parse_args())

    signal.signal(signal.SIGTERM, agent.stop)
    agent.resume()
    start, before = time.perf_counter(), agent.replay.stats().steps_added
    agent.run()
    seconds, steps = time.perf_counter() - start, agent.replay.stats().steps_added - before

    figure = common.Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(*np.reshape(agent.returns, (-1, 2)).T, ".")
    axes.set(xlabel="environment steps", ylabel="clipped return, while exploring", title=args.game)
    common.save(figure, args.plot)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    print(
        f"{steps / seconds:.1f} steps per second, {100 * agent.replay_seconds() / seconds:.1f}% of "
        f"the time in replay, {len(agent.replay):,} steps held, {peak / 1e9:.2f} GB at the peak"
    )


if __name__ == "__main__":
    main()
