"""Goal-conditioned contrastive RL (Eysenbach et al. 2022) in a maze, with no reward.

A critic learns to tell which of a batch's future places followed which step. Acting is picking
the move that it finds most likely to lead to the goal.
"""

from typing import Any

import common
import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import Network, Run

import jaxreplay as jxr

MAZE = """
#######
#.....#
#.###.#
#...#.#
###.#.#
#...#.#
#######
"""
WALLS = np.array([[cell == "#" for cell in row] for row in MAZE.split()])
PLACES = np.argwhere(~WALLS)
MOVES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])
NUM_ENVS, BATCH_SIZE, EPISODE, EPISODES_PER_EPOCH = 32, 128, 50, 12
HIDDEN, EMBEDDING = 64, 32


def reset(key: jax.Array, count: int) -> dict[str, jax.Array]:
    start, goal = jax.random.choice(key, PLACES, (2, count))
    return {"achieved_goal": start, "desired_goal": goal}


def move(obs: dict[str, jax.Array], action: jax.Array) -> dict[str, jax.Array]:
    ahead = obs["achieved_goal"] + jnp.asarray(MOVES)[action]
    blocked = jnp.asarray(WALLS)[ahead[:, 0], ahead[:, 1], None]
    return obs | {"achieved_goal": jnp.where(blocked, obs["achieved_goal"], ahead)}


def embed(params: Any, obs: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Of each move from the place, `[batch, moves, EMBEDDING]`, and of the goal."""
    place, goal = (
        jax.nn.one_hot(obs[name] @ jnp.array([len(WALLS), 1]), WALLS.size)
        for name in ("achieved_goal", "desired_goal")
    )
    moves = common.mlp(params["step"], place).reshape(-1, len(MOVES), EMBEDDING)
    return moves, common.mlp(params["goal"], goal)


def values(params: Any, obs: dict[str, jax.Array]) -> jax.Array:
    return jnp.einsum("bme,be->bm", *embed(params, obs))


def loss(params: Any, batch: jxr.Batch) -> jax.Array:
    moves, goals = embed(params, batch.data.obs)
    logits = goals @ moves[jnp.arange(BATCH_SIZE), batch.data.action].T
    # Each goal picks its own step, so values for one goal compare across moves.
    return -jnp.mean(batch.weight * jnp.diag(jax.nn.log_softmax(logits)))


class Contrastive:
    def __init__(self, epochs: int) -> None:
        self.optimizer = optax.adam(
            optax.linear_schedule(5e-3, 0, epochs * EPISODES_PER_EPOCH * EPISODE)
        )
        # Every row gets a place from later in its episode, nearer ones more often.
        future = jxr.Hindsight(lambda *_: 0.0, probability=1.0, discount=0.95)
        self.buffer = jxr.Buffer(500_000, NUM_ENVS, hindsight=future)

    def init(self, key: jax.Array) -> Run:
        key, step_key, goal_key = jax.random.split(key, 3)
        sizes = WALLS.size, HIDDEN
        params = {
            "step": common.init_mlp(step_key, *sizes, len(MOVES) * EMBEDDING),
            "goal": common.init_mlp(goal_key, *sizes, EMBEDDING),
        }
        obs = reset(key, NUM_ENVS)
        one = jax.tree.map(lambda x: x[0], obs)
        replay = self.buffer.init(jxr.Transition(one, 0, 0.0, one, False, False))
        return Run(Network.create(params, self.optimizer), replay, obs, key, jnp.int32(0))

    def iterate(self, run: Run, _: None) -> tuple[Run, None]:
        network, replay, obs, key, iteration = run
        key, action_key, reset_key, sample_key = jax.random.split(key, 4)

        action = jax.random.categorical(action_key, values(network.params, obs) / 2)
        next_obs, ends = move(obs, action), jnp.full(NUM_ENVS, iteration % EPISODE == EPISODE - 1)
        step = jxr.Transition(obs, action, jnp.zeros(NUM_ENVS), next_obs, ends & False, ends)
        replay = self.buffer.add(replay, step)
        obs = jax.tree.map(
            lambda new, old: jnp.where(ends[:, None], new, old),
            reset(reset_key, NUM_ENVS),
            next_obs,
        )

        grads = jax.grad(loss)(network.params, self.buffer.sample(replay, sample_key, BATCH_SIZE))
        network = network.step(grads, self.optimizer, target_rate=1.0)
        return Run(network, replay, obs, key, iteration + 1), None

    def epoch(self, run: Run) -> tuple[Run, jax.Array]:
        """The score is the share of 500 random pairs of start and goal in which it gets there."""
        run, _ = jax.lax.scan(self.iterate, run, length=EPISODE * EPISODES_PER_EPOCH)
        key, test_key = jax.random.split(run.key)

        def play(obs: dict[str, jax.Array], _: None) -> tuple[dict[str, jax.Array], jax.Array]:
            obs = move(obs, values(run.network.params, obs).argmax(-1))
            return obs, (obs["achieved_goal"] == obs["desired_goal"]).all(-1)

        _, there = jax.lax.scan(play, reset(test_key, 500), length=EPISODE)
        return run._replace(key=key), there.any(0).mean()


def main() -> None:
    args = common.parser(__doc__, "contrastive.png", seeds=3, epochs=20).parse_args()
    curve = common.train(Contrastive(args.epochs), args.seeds, args.epochs, "Maze")
    steps = NUM_ENVS * EPISODE * EPISODES_PER_EPOCH
    common.plot(args.plot, {"contrastive RL": curve}, steps, "Maze", "success")
    print("success of each seed:", *(f"{score:.2f}" for score in curve.scores[-1]))
    print(f"median success: {curve.final:.2f}")


if __name__ == "__main__":
    main()
