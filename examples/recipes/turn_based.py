"""A turn-based game, with a ring for each player.

The winner's move ends a game, so the loser learns of the end only after its own last move. If each
move were stored as it is made, the loser's last step would have no flag and no penalty, and its
returns would run on into the next game.

So a move is held back until that player's next turn. Its `next_obs` is what the player sees then,
and its reward is all that the player got in between. PettingZoo gives every player one more turn
after the end, in which `last` reports the outcome. For a game that you replay from a record, or
that has no such turn, finish every waiting move when the game ends. To learn from the final outcome
alone, see alphazero.py.

Source: `AECEnv.last` and `tictactoe.py` in PettingZoo 1.28.
"""

import numpy as np
import pettingzoo

import jaxreplay as jxr

env, rng = pettingzoo.make("aec", "classic/tictactoe-v3"), np.random.default_rng(0)
env.reset(seed=0)
example = jxr.Transition(env.last()[0], 0, 0.0, env.last()[0], False, False)
replay = jxr.Stateful(jxr.Buffer(10_000, num_envs=2, view=jxr.NStep(3, 0.99)), example)

for _ in range(20):
    env.reset()
    waiting = {}
    for player in env.agent_iter():
        obs, reward, terminated, truncated, _ = env.last()
        if player in waiting:
            step = jxr.Transition(*waiting.pop(player), reward, obs, terminated, truncated)
            replay.add(step, env=env.possible_agents.index(player))
        action = None
        if not (terminated or truncated):
            action = rng.choice(np.flatnonzero(obs["action_mask"]))  # your policy goes here
            waiting[player] = obs, action
        env.step(action)

assert replay.diagnose() == []
