"""Emphasizing recent experience.

This method makes K updates in a row, and each draws from a smaller and newer part of the buffer.
Update number k draws from the newest `max(capacity * eta**(1000 * k / K), least)` steps. The
authors start `eta` at 0.994 and raise it to 1 over the run, with `least=5000`. Source: `SOP_ere.py`
in `AutumnWu/Streamlined-Off-Policy-Learning`.
"""

import jax
import jax.numpy as jnp
from toy import filled, key

import jaxreplay as jxr

buffer = jxr.Buffer(10_000)
state = filled(buffer)


def draw(k: jax.Array, updates: int = 50, eta: float = 0.994, least: int = 200) -> jxr.Batch:
    newest = jnp.maximum(10_000 * eta ** (1000 * k / updates), least)
    return buffer.sample(state, jax.random.fold_in(key, k), 256, sampler=jxr.Uniform(newest=newest))


batches = jax.lax.map(draw, jnp.arange(50))
assert batches.data.obs[0, :, 0].min() < 100 and batches.data.obs[-1, :, 0].min() >= 200
