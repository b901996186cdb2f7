"""Q-chunking: a chunk of actions, with its return.

Q-chunking's critic values a chunk of h actions, so it needs those actions and the h-step return
from the same step. An episode's end may cut a chunk short. The critic's loss then leaves out the
whole row, and the actor's cloning loss leaves out the missing actions.

The source's `masks` are 0 where a step stops bootstrapping although its episode goes on, as after a
success in robomimic or OGBench. Store them in `extras`; for robomimic they are `1 - dones`.

The chunk's mask is what the source calls `valid`. We fill a short chunk with its last real action,
where the source reads on into the next episode. While you collect, `delay=h - 1` keeps a chunk from
being cut short at a ring's newest step. Source: `sample_sequence` in `utils/datasets.py`, and
`agents/acfql.py`, in `ColinQiyangLi/qc`.
"""

import jax.numpy as jnp
import numpy as np
from toy_camera import filled, steps, time

import jaxreplay as jxr

h, gamma = 5, 0.99
view = {
    "chunk": jxr.Select(["action", "masks"], jxr.Sequence(h)),
    "return": jxr.Select(["obs", "reward", "discount", "next_obs"], jxr.NStep(h, gamma)),
}
batch = filled(steps._replace(extras={"masks": np.float32(time != 30)}), view=view).sample(256)
chunk, valid, step = batch.data["chunk"].action, batch.mask["chunk"], batch.data["return"]
discount = step.discount * batch.data["chunk"].extras["masks"].min(1)
target = step.reward + discount * jnp.ones(256)  # your critic's value at step.next_obs
is_whole = valid[:, -1]
critic_loss = jnp.mean(is_whole * (jnp.zeros(256) - target) ** 2)  # and at step.obs and chunk

now = step.obs["state"][:, 0]
assert (is_whole == (now % 20 <= 20 - h)).all()
assert (step.next_obs["state"][:, 0] == now + h)[is_whole].all()
assert jnp.allclose(step.reward, (valid * chunk[..., 0]) @ gamma ** jnp.arange(h))
stops = (now == 15) | ((now > 25) & (now <= 30))  # at the terminal step 19, or at step 30
assert jnp.allclose(discount[is_whole], jnp.where(stops, 0, gamma**h)[is_whole])
