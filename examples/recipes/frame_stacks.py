"""Stacks of frames, made when drawing.

A dataset often holds single frames, while the network wants the last k. (If your steps already hold
stacks, use `Compact` instead.) An n-step return needs two stacks: one that ends at its `obs`, and
one that ends at its `next_obs`.

Read the k frames up to the drawn step and the n frames after it, and join them. The first stack is
the start of that row. The second begins `steps` later, which is fewer than n near an episode's end.

Before an episode's start, its first frame is repeated. For zeros there, apply the mask. These are
`padding_type="reset"` and `"zero"` in the source, Gymnasium 1.3's `FrameStackObservation`. Once an
episode's start is overwritten, its oldest held step is padded as if it were the first.
"""

import jax
import jax.numpy as jnp
from toy_camera import filled

import jaxreplay as jxr

k, n = 4, 3
view = {
    "past": jxr.Select("obs.image", jxr.Sequence(1, burn_in=k - 1)),
    "future": jxr.Select("next_obs.image", jxr.Sequence(n)),
    "return": jxr.Select(["action", "reward", "discount", "steps"], jxr.NStep(n, gamma=0.99)),
}


def stacked(batch: jxr.Batch, zeros: bool = False) -> jxr.NStepTransition:
    """The n-step return, with `obs` and `next_obs` as stacks `[batch, k, ...]`."""
    past, step = batch.data["past"].obs["image"], batch.data["return"]
    if zeros:
        past = jnp.where(batch.mask["past"][:, :, None, None, None], past, 0)
    frames = jnp.concatenate([past, batch.data["future"].next_obs["image"]], 1)
    later = jax.vmap(lambda row, start: row[start + jnp.arange(k)])(frames, step.steps)
    return step._replace(obs=past, next_obs=later)


replay = filled(view=view)
batch = replay.read(replay.locate([21, 38]))  # or sample
repeated, zeroed = stacked(batch), stacked(batch, zeros=True)
assert repeated.obs[..., 0, 0, 0].tolist() == [[20, 20, 20, 21], [35, 36, 37, 38]]
assert zeroed.obs[..., 0, 0, 0].tolist() == [[0, 0, 20, 21], [35, 36, 37, 38]]
assert repeated.next_obs[..., 0, 0, 0].tolist() == [[21, 22, 23, 24], [37, 38, 39, 40]]
