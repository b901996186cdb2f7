"""OGBench: a goal for the value function, and another for the actor.

OGBench's agents learn to reach goals from recorded data, and choose two goals for each drawn step.

- The goal for the value function is the step's own observation (20%), any observation in the buffer
  (30%), or a later one of the same episode (50%). The distance to that later one is geometric, and
  a distance past the episode's end gives its last observation. The shares differ between agents.
- The goal for the actor is a later observation of the same episode, chosen uniformly. OGBench's
  code rounds a uniform number for this, which halves the chances of the nearest and the last.

`extent` says how many steps of the episode follow the drawn one, and `shift` moves to one of them.
Source: OGBench's `GCDataset` and its agents' settings, in public copies. `datasets.ogbench` reads
its files.

Cutting distances off in this way makes an episode's last observation a frequent goal. For
contrastive RL, `Hindsight(..., discount=0.99)` draws geometric distances only within the episode,
which avoids that. `examples/contrastive.py` is a whole agent.
"""

import jax
import jax.numpy as jnp
from toy import filled, key

import jaxreplay as jxr

buffer = jxr.Buffer(10_000, track_episodes=True)
state, keys = filled(buffer), jax.random.split(key, 5)
batch, other = (buffer.sample(state, key, 4096) for key in keys[:2])
_, after = buffer.extent(state, batch.index)


def later(skipped: jax.Array) -> jax.Array:
    return buffer.read(state, batch.index.shift(jnp.minimum(skipped, after))).data.next_obs


kind = jax.random.choice(keys[2], 3, (4096, 1), p=jnp.array([0.2, 0.5, 0.3]))
discounted = later(jax.random.geometric(keys[3], 1 - 0.99, after.shape) - 1)
value_goal = jnp.select([kind == 0, kind == 1], [batch.data.obs, discounted], other.data.obs)
actor_goal = later(jax.random.randint(keys[4], after.shape, 0, after + 1))

way = (actor_goal - batch.data.next_obs)[:, 0] / jnp.maximum(after, 1)  # to the episode's end
assert (way.min(), way.max()) == (0, 1) and abs(way.mean() - 0.5) < 0.03
assert abs((value_goal == batch.data.obs).all(1).mean() - 0.2) < 0.03
