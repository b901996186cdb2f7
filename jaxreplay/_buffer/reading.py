"""The operations that return steps, each written for one shard."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay._buffer.operation import Split, operation
from jaxreplay._buffer.parts import Parts, check_tracked
from jaxreplay._ops.arrays import NOWHERE, after, as_divisor, take, zero_unless
from jaxreplay._ops.noise import Noise
from jaxreplay._ops.search import split_rank
from jaxreplay._ring import checks
from jaxreplay._ring.index import Index
from jaxreplay._ring.ring import Ring, Window
from jaxreplay._ring.state import State
from jaxreplay._ring.types import Array, Batch, PyTree, Scalar, Transition
from jaxreplay._samplers.base import Draw, Sampler
from jaxreplay._storage.base import Storage


def stored(parts: Parts, state: State, slot: Array) -> PyTree:
    return state.layout.value.spec.unpack(_read(parts.storage, state.storage, state.ring, slot))


@jax.jit  # a view reads many times, but this is traced only once
def _read(storage: Storage, held: PyTree, ring: Ring, slot: Array) -> PyTree:
    return storage.read(held, ring, slot)


def find(parts: Parts, state: State, index: Index) -> Array:
    """The slots of the steps, or NOWHERE for those that this shard does not hold."""
    return state.ring.find(index.env - parts.peers.me * parts.envs, index.serial)


@operation(takes=Split.DRAWN)
def sample(
    parts: Parts,
    state: State,
    key: Array,
    beta: Scalar | None,
    sampler: Sampler | None,
    *,
    shape: tuple[int, ...],
) -> Batch:
    noise = Noise.of(key, shape)

    def minibatch(rows: Array) -> Batch:
        return _minibatch(parts, state, noise.of_rows(rows), beta, sampler)

    return functools.reduce(lambda f, _: jax.vmap(f), shape[1:], minibatch)(noise.row)


def _with_index(batch: Batch, index: Index, key: Array | None) -> Batch:
    return batch._replace(index=index)


@operation(takes=Split.ROWS, changes={"hindsight": None}, finish=_with_index)
def read(parts: Parts, state: State, index: Index, key: Array | None) -> Batch:
    return visit.function(parts, state, index, key)


@operation(takes=Split.ROWS, finish=_with_index)
def visit(parts: Parts, state: State, index: Index, key: Array | None) -> Batch:
    """As `read`, but with hindsight, as if the steps had been drawn."""
    slot = after(find(parts, state, index).ravel())  # or XLA finds it again for each entry of data
    noise = Noise.of(key, slot.shape)
    data, mask, source = _rows(parts, state, noise, slot, None)
    data, mask, real, relabeled = jax.tree.map(
        lambda x: x.reshape(index.shape + x.shape[1:]),
        (data, mask, slot >= 0, None if source is None else source >= 0),
    )
    ones = real.astype(jnp.float32)
    no_index: Any = None  # it is put back once the shards' rows are joined
    return Batch(zero_unless(real, data), no_index, ones, ones, mask, relabeled)


@operation(gives=Split.TIME_ENV)
def drawable(parts: Parts, state: State) -> Array:
    """`[time, envs]`, oldest first: whether `delay` and `Starts` let each step be drawn."""
    return parts.drawable(state).among(state.ring.oldest(parts.length)) >= 0


@operation(takes=Split.ROWS)
def extent(parts: Parts, state: State, index: Index) -> tuple[Array, Array]:
    if isinstance(state.layout.value.spec.step, Transition):
        check_tracked(state, "extent")
    slot = find(parts, state, index)
    return zero_unless(slot >= 0, state.ring.extent(jnp.maximum(slot, 0)))


@operation()
def locate(parts: Parts, state: State, position: Array, env: Array | None) -> Index:
    size, clock = map(parts.peers.gather, (state.ring.size, state.ring.clock.low))
    position = checks.positions("position", position)
    if env is None:
        total = jnp.sum(size, dtype=jnp.int32)
        position = jnp.where(position < 0, position + total, position)
        real = (position >= 0) & (position < total)
        env, position = split_rank(position, size)
    else:
        position, env = jnp.broadcast_arrays(position, checks.positions("env", env))
        held = take(size, env)
        position = jnp.where(position < 0, position + held, position)
        real = (env >= 0) & (env < len(size)) & (position >= 0) & (position < held)
    serial = take(clock, env) - (take(size, env) - position).astype(jnp.uint32)
    return Index(jnp.where(real, env, NOWHERE), serial)


@operation(gives=Split.TIME_ENV)
def contents(parts: Parts, state: State) -> tuple[PyTree, Array]:
    return oldest.function(parts, state, length=parts.length)


@operation(gives=Split.TIME_ENV)
def oldest(parts: Parts, state: State, *, length: int) -> tuple[PyTree, Array]:
    slots = state.ring.oldest(length)
    if parts.num_envs is None:
        slots = slots[:, 0]
    steps = zero_unless(slots >= 0, parts.storage.read(state.storage, state.ring, slots))
    return state.layout.value.spec.unpack(steps), slots >= 0


def _minibatch(
    parts: Parts, state: State, noise: Noise, beta: Scalar | None, other: Sampler | None
) -> Batch:
    ring, drawable = state.ring, parts.drawable(state)
    sampler, own = (parts.sampler, state.sampler) if other is None else (other, None)
    draw = sampler.draw(own, drawable, noise, beta)
    chances = draw.probability / parts.peers.count, draw.weight * _share(parts, state, draw)
    # XLA would copy the priorities if an update could overtake this draw's reads of them. Every
    # update depends on the slots, so the slots wait for those reads.
    reads = None if own is None else [jnp.asarray(x) for x in chances]
    slot = after(jnp.where(draw.mask, draw.slot, NOWHERE), reads)
    probability, weight = (jnp.where(slot < 0, 0, x) for x in chances)
    data, mask, source = _rows(parts, state, noise, slot, draw.goal)
    env = jnp.where(slot < 0, NOWHERE, ring.env(slot) + parts.peers.me * parts.envs)
    index = Index(env, ring.serial(slot), None)
    if parts.sampler.chooses_goals:
        goal = jnp.where(source < 0, NOWHERE, (source - slot) % ring.length)
        index = Index(index.env, index.serial, goal)
    relabeled = None if source is None else source >= 0
    return Batch(data, index, probability, weight.astype(jnp.float32), mask, relabeled)


def _share(parts: Parts, state: State, draw: Draw) -> Array | float:
    """Shards draw equally many rows, whatever their mass. This factor on weights corrects that."""
    if parts.peers.count == 1:
        return 1.0
    mass = parts.drawable(state).counts.sum() if draw.total is None else draw.total
    mass = mass.astype(jnp.float32)
    return parts.peers.count * mass / as_divisor(parts.peers.sum(mass))


def _rows(
    parts: Parts, state: State, noise: Noise, slots: Array, goals: Array | None
) -> tuple[PyTree, Array, Any]:
    """For each slot: its data, its mask, and the slot whose outcome became its goal."""
    ring, view = state.ring, parts.view

    def row(number: Array, slot: Array, goal: Array | None) -> tuple[PyTree, Array, Any]:
        own, real, slot, source = noise.of_rows(number), slot >= 0, jnp.maximum(slot, 0), None
        window = Window(
            read=lambda offset: stored(parts, state, ring.shift(slot, offset)),
            extent=lambda offset: ring.extent(ring.shift(slot, offset)),
            held=(ring.older(slot), ring.age(slot)),
        )
        if parts.hindsight is not None:
            source = parts.hindsight.goal_slot(ring, slot, goal, own)
            source = after(jnp.where(real, source, NOWHERE), slot)
            reach = (0, 0) if view is None else view.reach(ring.length)
            window = parts.hindsight.apply(window, stored(parts, state, source), source >= 0, reach)
        if view is None:
            return window.read(0), real, source
        data, mask = view.fold(window, own, ring.length)
        return data, jax.tree.map(lambda x: x & real, mask), source

    return jax.vmap(row)(noise.row, slots, goals)
