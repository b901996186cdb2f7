"""BBF: n and gamma on a schedule, with one compilation.

BBF changes its n-step returns as it trains. After each reset of the network, n falls from 10 to 3
and gamma rises from 0.97 to 0.997, both exponentially over 10,000 updates. A new n would mean a new
compilation, so the view always reads 10 steps, and its `horizon` says how many of them count. The
horizon and gamma may be JAX values, so this compiles once. The buffer has no view of its own, so
`track_episodes=True` tells it to keep the episode ends that each call's view will need.

A step is drawn by the square root of its loss, and weighted by the inverse square root of that
chance. BBF's model loss also needs the observations and actions of the 5 following steps, which a
second view reads from the same draw.

Source: `bbf/agents/spr_agent.py` and `BBF.gin` in `google-research/google-research`.
"""

import jax
import jax.numpy as jnp
from toy import filled, key, time

import jaxreplay as jxr

buffer = jxr.Buffer(10_000, sampler=jxr.Prioritized(0.5, 0.5, 1e-10), track_episodes=True)
state = filled(buffer, priority=jnp.where(time < 200, 16.0, 1.0))  # the losses


@jax.jit
def draw(state: jxr.State, key: jax.Array, updates: int) -> jxr.Batch:
    done = jnp.minimum(updates / 10_000, 1)
    view = {
        "return": jxr.NStep(10, gamma=1 - 0.03 * 0.1**done, horizon=jnp.round(10 * 0.3**done)),
        "model": jxr.Select(["obs", "action"], jxr.Sequence(6)),
    }
    return buffer.sample(state, key, 32, view=view)


batch = draw(state, key, 10_000)
early, late = draw(state, key, 0).data["return"], batch.data["return"]
assert (early.steps.max(), late.steps.max()) == (10, 3)
assert jnp.allclose(early.discount.min(), 0.97**10) and jnp.allclose(late.discount.min(), 0.997**3)
assert jnp.allclose(batch.weight, jnp.where(late.obs[:, 0] < 200, 0.5, 1))
assert (batch.data["model"].obs[:, 0] == late.obs).all()
