"""AlphaZero: a game's outcome, written back to all its steps.

The target for every position of a game is the game's outcome, which is known only at its end. So
add the steps as they come. When a game ends, write its outcome back to all of its steps, as seen by
the player who moves in each. The `delay` withholds a step until its game must have ended.

The source is OpenSpiel 2.0's `alpha_zero.py`. It holds a game back and adds it whole, with the
first player's outcome on every step. To learn from each player's rewards by bootstrapping, see
turn_based.py.
"""

import jax
import jax.numpy as jnp
from toy import key

import jaxreplay as jxr

envs, longest = 2, 5
buffer = jxr.Buffer(1000, envs, track_episodes=True, delay=longest - 1)


def add(state: jxr.State, step: jxr.Transition) -> tuple[jxr.State, None]:
    """The step that ends a game pays its outcome to the player who moved."""
    state = buffer.add(state, step)
    newest, back = buffer.locate(state, -1, jnp.arange(envs)), jnp.arange(longest)
    before, _ = buffer.extent(state, newest)
    in_game = step.terminated[:, None] & (back <= before[:, None])
    outcome = step.reward[:, None] * (1 - 2 * (back % 2))
    return buffer.rewrite(state, newest[:, None].shift(-back), {"extras": outcome}, in_game), None


lengths = jnp.array([3, 5])
move = jnp.arange(22)[:, None] % lengths
won = move == lengths - 1
games = jxr.Transition(move, move, won * 1.0, move + 1, won, won & False, jnp.zeros((22, envs)))
state, _ = jax.lax.scan(add, buffer.init(jax.tree.map(lambda x: x[0, 0], games)), games)

data = buffer.sample(state, key, 256).data
assert (data.extras == jnp.where(data.obs % 2 == 0, 1, -1)).all()  # the first player always won
