"""TD-MPC2: whole sequences, from episodes that are drawn evenly.

TD-MPC2 trains on short sequences that lie within one episode and always have their full length, the
*horizon*. Each has one observation more than it has actions. `Starts(length=horizon)` allows only
the steps from which a whole sequence follows.

With that alone, every such *start* is equally likely, so long episodes are drawn more. TD-MPC2 uses
TorchRL's `SliceSampler`, which picks an *episode* evenly and then a start in it. To do the same,
add each episode whole, and give its steps a priority of 1 over its number of starts. An episode
that is partly overwritten is then drawn less. If all your episodes are equally long, you need no
priorities.

Sources: `tdmpc2/common/buffer.py` in `nicklashansen/tdmpc2`; TorchRL 0.15.
"""

import jax.numpy as jnp
from toy import chances, filled, key, steps, time

import jaxreplay as jxr

horizon, evenly = 3, jxr.Prioritized(alpha=1.0, beta=0.0, epsilon=0.0)
buffer = jxr.Buffer(
    10_000, sampler=evenly, view=jxr.Sequence(horizon), starts=jxr.Starts(length=horizon)
)
episode_length = jnp.where(time < 40, 40, 360)
uneven = steps._replace(truncated=(time == 39) | (time == 399))
state = filled(buffer, uneven, priority=1 / (episode_length - horizon + 1))

batch = buffer.sample(state, key, 256)
observations = jnp.concatenate([batch.data.obs[:, :1], batch.data.next_obs], 1)
assert batch.mask.all() and observations.shape == (256, 4, 2)
assert jnp.isclose(chances(buffer, state)[:40].sum(), 0.5)
