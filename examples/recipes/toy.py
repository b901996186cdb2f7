"""Made-up steps for the recipes: four episodes of 100.

The recipes have no networks, so constants stand in for the errors and values that yours would
compute. Each ends with an `assert` of what its method is meant to do.
"""

from typing import Any

import jax
import jax.numpy as jnp

import jaxreplay as jxr

key, time = jax.random.key(0), jnp.arange(400)
obs = jnp.stack([time, -time], 1) * 1.0
next_obs = obs + jnp.array([1, -1])
steps = jxr.Transition(obs, obs[:, :1], jnp.ones(400), next_obs, time < 0, time % 100 == 99)


def filled(buffer: jxr.Buffer, steps: Any = steps, **options: Any) -> jxr.State:
    return buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps, **options)


def chances(buffer: jxr.Buffer, state: jxr.State) -> jax.Array:
    """The probability of drawing each step."""
    return buffer.inspect(state, buffer.locate(state, time))["probability"]
