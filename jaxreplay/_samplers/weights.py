"""From priorities to masses, and from masses to importance weights."""

import jax.numpy as jnp
import numpy as np

from jaxreplay._ops.arrays import nonzero
from jaxreplay._ring.peers import Peers
from jaxreplay._ring.types import Array, Scalar

MAX_MASS = 2.0**90  # leaves float32 room to sum 2^37 of them
_LARGEST = float(np.finfo(np.float32).max)


def magnitude(priority: Array) -> Array:
    """`|priority|` in float32. What was finite stays finite, and what was not becomes NaN."""
    priority = jnp.abs(priority.astype(float))
    capped = jnp.minimum(priority, _LARGEST)
    return jnp.where(jnp.isfinite(priority), capped, jnp.nan).astype(jnp.float32)


def power(value: Array, exponent: Scalar) -> Array:
    return jnp.minimum(value ** jnp.float32(exponent), MAX_MASS)


def mean_mass(total: Array, count: Array, peers: Peers) -> Array:
    """The `reference` for `relative_to` that leaves weights unnormalized."""
    return peers.sum(total) / nonzero(peers.sum(count.astype(jnp.float32)))


def least_mass(total: Array, least: Array, peers: Peers) -> Array:
    """The `reference` for `relative_to` that makes the largest weight 1. It skips empty shards."""
    return peers.min(jnp.where(total > 0, least, _LARGEST))


def relative_to(reference: Array, mass: Array, beta: Scalar) -> Array:
    """The weight `(N * P)**-beta`, divided by that of a step with the `reference` mass."""
    return power(reference / nonzero(mass), beta)


def over_largest(log_weight: Array, mask: Array, peers: Peers) -> Array:
    largest = peers.max(jnp.max(jnp.where(mask, log_weight, -jnp.inf)))
    return jnp.exp(jnp.minimum(log_weight - largest, 0))
