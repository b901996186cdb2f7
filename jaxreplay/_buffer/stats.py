"""The operations that count. Each sums over all shards itself, so all return the same."""

import jax
import jax.numpy as jnp

from jaxreplay._buffer import reading
from jaxreplay._buffer.operation import operation
from jaxreplay._buffer.parts import Parts
from jaxreplay._ops.arrays import count, nonzero
from jaxreplay._ops.dtypes import rounded_up
from jaxreplay._ring.peers import Peers
from jaxreplay._ring.state import State
from jaxreplay._ring.types import Array, PyTree, Stats, Transition


@operation()
def size(parts: Parts, state: State) -> Array:
    return parts.peers.sum(jnp.sum(state.ring.size, dtype=jnp.int32))


@operation()
def heads(parts: Parts, state: State) -> Array:
    return parts.peers.gather(state.ring.head)


@operation()
def can_sample(parts: Parts, state: State, min_size: Array) -> Array:
    return drawable(parts, state) >= rounded_up(min_size)


@operation()
def can_add(parts: Parts, state: State, time: Array) -> Array:
    return parts.peers.all(parts.storage.room(state.storage, state.ring) >= rounded_up(time))


@operation()
def stats(parts: Parts, state: State) -> Stats:
    ring, peers, rewards = state.ring, parts.peers, None
    if isinstance(state.layout.value.spec.step, Transition):
        rewards = reading.stored(parts, state, ring.slots).reward
    if (masses := parts.sampler.masses(state.sampler)) is not None:
        effective = _effective_size(masses, peers)
    else:
        effective = drawable(parts, state).astype(jnp.float32)
    nonfinite, stale = peers.sum(state.dropped.as_float())
    return Stats(
        size=size.function(parts, state),
        is_full=peers.all((ring.size == ring.length) | parts.storage.crowded(state.storage, ring)),
        steps_added=peers.sum(ring.clock.as_float().sum()),
        mean_reward=_mean_over_steps(rewards, ring.older(ring.slots) >= 0, peers),
        max_priority=peers.max(state.largest),
        effective_sample_size=effective,
        nonfinite_updates=nonfinite,
        stale_updates=stale,
    )


@operation()
def has_mass(parts: Parts, state: State) -> Array:
    """Whether a batch would have a real row. With `epsilon=0`, drawable steps may have no mass."""
    if (masses := parts.sampler.masses(state.sampler)) is None:
        return drawable(parts, state) > 0
    return parts.peers.max(masses.max()) > 0


@operation()
def crowding(parts: Parts, state: State) -> dict[str, Array]:
    figures = parts.storage.shortfall(state.storage, state.ring)
    return jax.tree.map(parts.peers.sum, figures)


def drawable(parts: Parts, state: State) -> Array:
    counts = parts.sampler.counts(state.sampler, parts.drawable(state))
    return parts.peers.sum(jnp.sum(counts, dtype=jnp.int32))


def _mean_over_steps(values: PyTree, held: Array, peers: Peers) -> Array | None:
    """The mean of all entries of the held steps, or `None` if `values` has no leaves."""
    leaves = [x.reshape(len(x), -1).astype(float) for x in jax.tree.leaves(values)]
    if not leaves:
        return None
    total = jnp.concatenate(leaves, 1).mean(1).sum(where=held)
    return peers.sum(total) / nonzero(peers.sum(count(held))).astype(float)


def _effective_size(masses: Array, peers: Peers) -> Array:
    masses /= nonzero(peers.max(masses.max()))  # or their squares could overflow
    return peers.sum(masses.sum()) ** 2 / nonzero(peers.sum((masses**2).sum()))
