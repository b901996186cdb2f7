"""From one device's state to what a checkpoint keeps, and back.

Every array that goes in or out starts with the environment axis, so it shards like the steps.
A table holds rows by age, newest first: `steps`, `priorities`, and one for each pool of frames.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay._core.buffer import Buffer, State
from jaxreplay._core.ring import Write
from jaxreplay._core.types import Array
from jaxreplay._ops.arrays import NOWHERE, put, take, zero_unless
from jaxreplay._ops.counter import Counter
from jaxreplay._storage.compact import map_frames, named_frames
from jaxreplay._storage.frames import Frames

Columns = dict[str, Array]


def sizes(buffer: Buffer, state: State) -> Columns:
    """How many rows each table has."""
    ring = state.ring
    rows = {name: frames.needed(ring) for name, frames in named_frames(state.storage).items()}
    return rows | {"steps": ring.size} | ({"priorities": ring.size} if state.sampler else {})


def counts(buffer: Buffer, state: State) -> tuple[dict[str, Counter], Array]:
    """The counters and the largest priority. What is not per environment sits with the first."""
    first = state.ring.envs == 0
    dropped = {"nonfinite_updates": state.nonfinite, "stale_updates": state.stale}
    dropped, largest = jax.tree.map(
        lambda x: jnp.where(first, x, 0), (dropped, buffer.sampler.max_priority(state.sampler))
    )
    return dropped | {"clocks": state.ring.clock}, largest


def read(buffer: Buffer, state: State, ages: Array, table: str) -> Columns:
    ring = state.ring
    if table in ("steps", "priorities"):
        slot = ring.by_age(ages[:, None]).T
        held = slot >= 0
        if table == "steps":
            columns = buffer._storage.export(state.storage, ring, slot)
        else:
            columns = buffer.sampler.export(state.sampler, ring, slot)
    else:
        frames = named_frames(state.storage)[table]
        held = ages[None] < frames.needed(ring)[:, None]
        columns = {"frame": take(frames.pool, frames.row(ring.envs[:, None], ages[None] + 1))}
    return zero_unless(held, columns)


def begin(buffer: Buffer, state: State, saved: dict[str, Any]) -> State:
    """Set an empty state's clocks and sizes, so that `write` knows where each row goes."""
    ring = dataclasses.replace(state.ring, **{n: saved[n] for n in ("head", "size", "clock")})
    nonfinite, stale = (
        Counter(*(x.sum(dtype=x.dtype) for x in saved[n])) for n in ("nonfinite", "stale")
    )
    return state._replace(ring=ring, nonfinite=nonfinite, stale=stale)


def write(buffer: Buffer, state: State, columns: Columns, ages: Array, table: str) -> State:
    ring = state.ring
    slot = ring.by_age(ages[:, None]).T
    if table == "steps":
        return state._replace(storage=buffer._storage.restore(state.storage, slot, columns))
    if table == "priorities":
        return state._replace(sampler=buffer.sampler.restore(state.sampler, ring, slot, columns))

    def fill(name: str, frames: Frames) -> Frames:
        if name != table:
            return frames
        row = frames.row(ring.envs[:, None], ages[None] + 1)
        row = jnp.where(ages[None] < frames.length, row, NOWHERE)
        return dataclasses.replace(frames, pool=put(frames.pool, row, columns["frame"]))

    return state._replace(storage=map_frames(fill, state.storage))


def settle(buffer: Buffer, state: State) -> State:
    """Once the steps are in: drop those whose frames did not fit, and find the episodes."""
    ring = state.ring
    if (evicted := buffer._storage.evicted(state.storage, ring, ring.length)) is not None:
        ring = ring.without(evicted)
    if ring.episodes is not None:
        slot = ring.oldest(ring.length)
        steps, held = buffer._read(state, slot), slot >= 0
        ends = held & (steps.terminated | steps.truncated)
        ring = ring.record_episodes(Write(held, ring.age(slot), slot, ends))
    return state._replace(ring=ring)


def finish(buffer: Buffer, state: State, max_priority: Array) -> State:
    return state._replace(sampler=buffer.sampler.resume(state.sampler, state.ring, max_priority[0]))
