"""The operations that count, and that show what a buffer holds. They return no steps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._buffer import reading
from jaxreplay._buffer.operation import Split, operation
from jaxreplay._buffer.parts import Parts
from jaxreplay._ops.arrays import as_divisor, count, zero_unless
from jaxreplay._ops.dtypes import rounded_up
from jaxreplay._ring.index import Index
from jaxreplay._ring.peers import Peers
from jaxreplay._ring.state import State
from jaxreplay._ring.types import Array, PyTree, Stats, Transition, ends, has_episodes


@operation()
def size(parts: Parts, state: State) -> Array:
    return parts.peers.sum(jnp.sum(state.ring.size, dtype=jnp.int32))


@operation()
def heads(parts: Parts, state: State) -> Array:
    return parts.peers.gather(state.ring.head)


@operation()
def held(parts: Parts, state: State) -> tuple[Array, Array]:
    """For each ring: the serial number of its oldest step, and its size."""
    oldest = state.ring.clock.low - state.ring.size.astype(jnp.uint32)
    return parts.peers.gather(oldest), parts.peers.gather(state.ring.size)


@operation()
def room(parts: Parts, state: State) -> Array:
    return parts.peers.gather(parts.storage.room(state.storage, state.ring))


@operation()
def can_sample(parts: Parts, state: State, min_size: Array) -> Array:
    return drawable_count(parts, state) >= rounded_up(min_size)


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
        effective = drawable_count(parts, state).astype(jnp.float32)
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
        return drawable_count(parts, state) > 0
    return parts.peers.max(masses.max()) > 0


@operation()
def crowding(parts: Parts, state: State) -> dict[str, Array]:
    figures = parts.storage.shortfall(state.storage, state.ring)
    return jax.tree.map(parts.peers.sum, figures)


def drawable_count(parts: Parts, state: State) -> Array:
    counts = parts.sampler.counts(state.sampler, parts.drawable(state))
    return parts.peers.sum(jnp.sum(counts, dtype=jnp.int32))


def _mean_over_steps(values: PyTree, held: Array, peers: Peers) -> Array | None:
    """The mean of all entries of the held steps, or `None` if `values` has no leaves."""
    leaves = [x.reshape(len(x), -1).astype(float) for x in jax.tree.leaves(values)]
    if not leaves:
        return None
    total = jnp.concatenate(leaves, 1).mean(1).sum(where=held)
    return peers.sum(total) / as_divisor(peers.sum(count(held))).astype(float)


def _effective_size(masses: Array, peers: Peers) -> Array:
    masses /= as_divisor(peers.max(masses.max()))  # or their squares could overflow
    return peers.sum(masses.sum()) ** 2 / as_divisor(peers.sum((masses**2).sum()))


_PERCENTILES = {"min": 0, "p10": 10, "median": 50, "p90": 90, "p99": 99, "max": 100}


def _counted_from_zero(found: dict[str, Array], index: Index) -> dict[str, Array]:
    return found | {name: found[name] - 1 for name in ("age", "env")}


@operation(takes=Split.ROWS, finish=_counted_from_zero)
def inspect(parts: Parts, state: State, index: Index) -> dict[str, Array]:
    """Shards' results are summed, so a step not held is all 0, and `age` and `env` count from 1."""
    slot = reading.find(parts, state, index).ravel()
    held, slot, drawable = slot >= 0, jnp.maximum(slot, 0), parts.drawable(state)
    priority = parts.sampler.priorities(state.sampler, drawable, slot)
    chance = parts.sampler.chances(state.sampler, drawable, slot)
    found = {
        "priority": jnp.ones_like(chance) if priority is None else priority,
        "probability": chance / parts.peers.count,
        "age": state.ring.age(slot) + 1,
        "env": index.env.ravel() + 1,
    }
    return jax.tree.map(lambda x: x.reshape(index.shape), zero_unless(held, found))


@operation()
def summary(parts: Parts, state: State) -> dict[str, Array]:
    ring, peers = state.ring, parts.peers
    counts = stats.function(parts, state)._asdict()
    figures = {name: value for name, value in counts.items() if value is not None}
    figures["drawable"] = drawable_count(parts, state)
    held = ring.older(ring.slots) >= 0
    if has_episodes(state.layout.value.spec.step):
        last = ends(reading.stored(parts, state, ring.slots), held.shape)
        episodes = peers.sum(count(held & (last | (ring.age(ring.slots) == 0))))
        figures["episodes"] = episodes
        figures["mean_episode_length"] = figures["size"].astype(float) / as_divisor(
            episodes
        ).astype(float)
    priority = parts.sampler.priorities(state.sampler, parts.drawable(state), ring.slots)
    if priority is not None:
        found = _percentiles(priority, held, figures["size"], peers)
        figures |= {f"priority_{name}": x for name, x in zip(_PERCENTILES, found, strict=True)}
    return figures


def _percentiles(values: Array, held: Array, size: Array, peers: Peers) -> Array:
    """For each percentile, the smallest value with that share of all at or below it.

    A sort would need every shard's values in one place. But floats of at least 0 are in the order
    of their bits, so the answer can be found bit by bit, from counts alone.
    """
    percent = jnp.int32(list(_PERCENTILES.values()))
    wanted = jnp.maximum(size // 100 * percent + (size % 100 * percent + 99) // 100, 1)
    words = lax.bitcast_convert_type(jnp.where(held, values, jnp.inf), jnp.int32)

    def refine(done: Array, found: Array) -> Array:
        tried = found | jnp.int32(2**30) >> jnp.int32(done)
        below = peers.sum(count(words[None] < tried[:, None], 1))
        return jnp.where(below < wanted, tried, found)

    found = lax.fori_loop(0, 31, refine, jnp.zeros_like(wanted))
    return lax.bitcast_convert_type(jnp.where(size > 0, found, 0), jnp.float32)


class Timeline(NamedTuple):
    """A few numbers for every step, `[envs, length]`, oldest first. What does not apply is None."""

    held: Any
    probability: Any
    priority: Any
    reward: Any  # the sum of its entries
    ends: Any
    has_lost: Any  # [envs], whether any step has left the ring


@operation()
def timeline(parts: Parts, state: State) -> Timeline:
    by_ring = state.ring.oldest(parts.length).T
    slot, drawable = jnp.maximum(by_ring, 0).ravel(), parts.drawable(state)
    reward = last = None
    if has_episodes(state.layout.value.spec.step):
        steps = reading.stored(parts, state, slot)
        sums = [x.reshape(len(x), -1).astype(float).sum(1) for x in jax.tree.leaves(steps.reward)]
        reward, last = sum(sums, jnp.zeros(slot.shape)), ends(steps, slot.shape)
    # GoalRanking reads a whole episode for each step, so the chances come in batches.
    chance = lax.map(
        lambda one: parts.sampler.chances(state.sampler, drawable, one[None])[0],
        slot,
        batch_size=min(len(slot), 2**14),
    )
    priority = parts.sampler.priorities(state.sampler, drawable, slot)
    flat = by_ring >= 0, chance / parts.peers.count, priority, reward, last
    columns: Any = jax.tree.map(lambda x: x.reshape(by_ring.shape), flat)
    return jax.tree.map(parts.peers.gather, Timeline._make((*columns, state.ring.has_lost)))
