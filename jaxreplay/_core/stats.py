"""The figures in `Stats` that take a pass over the buffer."""

import jax
import jax.numpy as jnp

from jaxreplay._core.types import Array, PyTree
from jaxreplay._ops.arrays import count
from jaxreplay._samplers.base import Peers, nonzero


def mean_over_steps(values: PyTree, held: Array, peers: Peers) -> Array | None:
    """The mean of all entries of the held steps, or `None` if `values` has no leaves."""
    leaves = [x.reshape(len(x), -1).astype(float) for x in jax.tree.leaves(values)]
    if not leaves:
        return None
    total = jnp.concatenate(leaves, 1).mean(1).sum(where=held)
    return peers.sum(total) / nonzero(peers.sum(count(held))).astype(float)


def effective_size(masses: Array, peers: Peers) -> Array:
    masses /= nonzero(peers.max(masses.max()))  # or their squares could overflow
    return peers.sum(masses.sum()) ** 2 / nonzero(peers.sum((masses**2).sum()))
