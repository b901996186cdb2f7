"""LaBER: priorities that are never out of date.

A stored priority is out of date as soon as the network changes. Large Batch Experience Replay
stores none. It draws four times the batch size uniformly, computes those steps' errors with the
current network, and picks the batch from them in proportion to their errors. The weights keep the
gradient unbiased. Source: `LABER_DDQN.py` in `SuReLI/laber`, which caps errors at 1 for its Huber
loss.
"""

import jax
import jax.numpy as jnp
from toy import key

import jaxreplay as jxr

buffer = jxr.Buffer(1000)
state = buffer.extend(buffer.init(0.0), jnp.linspace(0.1, 1, 1000))


def draw(key: jax.Array, size: int = 32) -> jxr.Batch:
    large_key, small_key = jax.random.split(key)
    large = buffer.sample(state, large_key, 4 * size)
    error = jnp.minimum(abs(large.data), 1) + 1e-8  # of your network, with no gradient
    rows = jax.random.choice(small_key, 4 * size, (size,), p=error / error.sum())
    batch = jax.tree.map(lambda x: x[rows], large)
    return batch._replace(weight=batch.weight * error.mean() / error[rows])


batches = jax.vmap(draw)(jax.random.split(key, 500))
assert abs(batches.data.mean() - 0.37 / 0.55) < 0.01  # in proportion to the error
assert abs((batches.weight * batches.data**2).mean() - 0.37) < 0.01  # but unbiased
