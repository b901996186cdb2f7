"""The operations that change a state, each written for one shard."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreplay._buffer import reading
from jaxreplay._buffer.operation import Split, operation
from jaxreplay._buffer.parts import Parts
from jaxreplay._ops.arrays import NOWHERE, after, last_of_each, once
from jaxreplay._ops.dtypes import Counter
from jaxreplay._ops.static import static
from jaxreplay._ring import checks
from jaxreplay._ring.drawable import Change, Drawable
from jaxreplay._ring.index import Index
from jaxreplay._ring.ring import ALL, Chosen, Ring, Write
from jaxreplay._ring.spec import Spec
from jaxreplay._ring.starts import Starts
from jaxreplay._ring.state import Layout, State
from jaxreplay._ring.types import FLAGS, Array, PyTree, Transition, check_episodic, ends
from jaxreplay._samplers.base import Sampler, Update, magnitude

Given = Array | None
_NONFINITE, _STALE = 1, 2  # why a priority was dropped


def init(parts: Parts, example: PyTree) -> State:
    if (slots := parts.envs * parts.length) > 2**30:
        raise ValueError(
            f"One device holds at most 2**30 steps, got {slots}. "
            "Lower the capacity, or spread the buffer over devices with Sharded."
        )
    spec = Spec.of(example)
    episodic = parts.episodic
    if parts.starts != Starts() and isinstance(spec.step, Transition):
        episodic.append("Starts")
    for user in episodic + [type(parts.storage).__name__] * parts.storage.needs_episodes:
        check_episodic(spec.step, user)
    if parts.hindsight is not None:
        parts.hindsight.check(spec.example())
    ring = Ring.empty(parts.envs, parts.length, bool(episodic))
    drawable = Drawable.empty(ring, parts.delay, parts.starts, parts.peers)
    return State(
        static(Layout(spec, parts.description)),
        ring,
        drawable.places,
        drawable.queue,
        parts.storage.init(spec.zeros(), ring),
        parts.sampler.init(drawable),
        Counter.zeros(2),
        jnp.ones(1, jnp.float32)[0],  # JAX would not place a scalar constant on a mesh
    )


@operation(takes=Split.ENV, gives=State)
def add(parts: Parts, state: State, step: PyTree, where: Given, priority: Given) -> State:
    return _add(parts, state, step, where, priority, has_time=False)


@operation(takes=Split.TIME_ENV, gives=State)
def extend(parts: Parts, state: State, steps: PyTree, where: Given, priority: Given) -> State:
    return _add(parts, state, steps, where, priority, has_time=True)


# With `env`, every shard gets all steps, and skips those of the others' rings.


@operation(gives=State)
def add_to(
    parts: Parts, state: State, step: PyTree, where: Given, priority: Given, env: Array
) -> State:
    return _add(parts, state, step, where, priority, has_time=False, env=env)


@operation(gives=State)
def extend_to(
    parts: Parts, state: State, steps: PyTree, where: Given, priority: Given, env: Array
) -> State:
    return _add(parts, state, steps, where, priority, has_time=True, env=env)


def _chosen(parts: Parts, env: Array) -> Chosen:
    """Skips rings that this shard lacks, and all but the first of a ring's entries."""
    env = checks.positions("env", env).ravel() - parts.peers.me * parts.envs
    env = jnp.where((env >= 0) & (env < parts.envs), env, NOWHERE)
    return Chosen(last_of_each(env[::-1])[::-1] if len(env) > 1 else env)


def _add(
    parts: Parts,
    state: State,
    steps: PyTree,
    where: Given,
    priority: Given,
    has_time: bool,
    env: Given = None,
) -> State:
    spec, envs = state.layout.value.spec, parts.envs if env is None else env.size
    axes = checks.env_axes(parts.num_envs, env)
    takes_all = where is None and env is None
    steps, where, axes = checks.added(spec, steps, where, priority, axes, has_time)
    if not (time := axes.get("time", 1)) or not envs:
        return state
    steps, where, priority = jax.tree.map(
        lambda x: x.reshape(time, envs, *x.shape[len(axes) :]), (steps, where, priority)
    )
    assert where is not None
    rings = ALL if env is None else _chosen(parts, env)
    if rings.env is not None:
        where &= rings.env[None] >= 0
    last = ends(steps, where.shape) if state.ring.episodes else None
    # An earlier update may still be reading the ring, so this write waits for its result.
    incoming = steps, priority, state.sampler
    ring, write = state.ring.advance(where, last, incoming, rings, takes_all)
    storage = parts.storage.write(state.storage, steps, write)
    if priority is not None and parts.sampler.takes_priorities:
        priority = magnitude(priority)
        accepted = where & ~jnp.isnan(priority)
        seen = parts.peers.max(lax.cummax(jnp.max(jnp.where(accepted, priority, 0), axis=1)))
        seen = jnp.broadcast_to(jnp.maximum(seen, state.largest)[:, None], where.shape)
        priority = jnp.where(accepted, priority, seen)
        state = _tally(parts, state, jnp.where(where & ~accepted, jnp.int32(_NONFINITE), 0), seen)
    else:
        priority = None
    if (evicted := parts.storage.evicted(storage, ring, time, rings)) is not None:
        ring = ring.without(evicted, rings)
    drawable, entered = parts.drawable(state._replace(ring=ring)).follow(write)
    change = Change(write, entered, evicted, priority, state.largest)
    sampler = parts.sampler.add(state.sampler, drawable, change)
    return _with(state, drawable)._replace(storage=storage, sampler=sampler)


@operation(gives=(State, Split.TIME_ENV, Split.TIME_ENV))
def pop(parts: Parts, state: State, *, length: int) -> tuple[State, PyTree, Array]:
    steps, mask = reading.oldest.function(parts, state, length=length)
    oldest = after(state.ring.oldest(min(length, parts.length)), steps, state.sampler)
    state = state._replace(ring=state.ring.without(oldest))
    # The sampler is told of a write that adds nothing and evicts these steps. Its empty positions
    # are computed from `oldest`, so that it too comes after the reads.
    nowhere, no = jnp.minimum(oldest[:1], NOWHERE), jnp.zeros((1, parts.envs), bool)
    change = Change(Write(no, nowhere, nowhere, no), nowhere, oldest, None, state.largest)
    sampler = parts.sampler.add(state.sampler, parts.drawable(state), change)
    return state._replace(sampler=sampler), steps, mask


@operation(takes=Split.ENV, gives=State)
def end_episodes(parts: Parts, state: State, where: Given) -> State:
    return _end(parts, state, checks.mask(where, parts.axes).reshape(-1))


@operation(gives=State)
def end_episodes_of(parts: Parts, state: State, where: Given, env: Array) -> State:
    where = checks.mask(where, checks.env_axes(parts.num_envs, env)).reshape(-1)
    ended = jnp.zeros(parts.envs, bool)
    return _end(parts, state, _chosen(parts, env).into(ended, where) if env.size else ended)


def _end(parts: Parts, state: State, ended: Array) -> State:
    check_episodic(state.layout.value.spec.step, "end_episodes")
    slot = state.ring.newest
    newest = reading.stored(parts, state, slot)
    is_open = (slot < 0) | ~ends(newest, slot.shape)
    ended &= is_open
    drawable = parts.drawable(state).end_episodes(ended)
    sampler = parts.sampler.end_episodes(state.sampler, drawable, ended, state.largest)
    flag = {"step.truncated": jnp.ones_like(newest.truncated)}
    storage = parts.storage.rewrite(state.storage, jnp.where(ended, slot, NOWHERE), flag)
    return _with(state, drawable)._replace(storage=storage, sampler=sampler)


@operation(takes=Split.ROWS, gives=State)
def update_priorities(
    parts: Parts, state: State, index: Index, priority: Array, where: Given
) -> State:
    priority = magnitude(checks.priorities(priority, index.shape))
    real = checks.rows(where, index.shape) & (index.env >= 0)
    if not parts.sampler.takes_priorities or not priority.size:
        return state
    index, priority, real = jax.tree.map(jnp.ravel, (index, priority, real))
    drawable, finite = parts.drawable(state), ~jnp.isnan(priority)
    slot = reading.find(parts, state, index)
    held, accepted = parts.sampler.accepts(state.sampler, drawable, slot, index.goal)
    accepted &= real & finite
    fault = jnp.where(real, jnp.where(finite, jnp.where(held, 0, _STALE), _NONFINITE), 0)
    priority = jnp.where(accepted, priority, 0)
    slot, priority, fault, seen = once(
        jnp.where(accepted, slot, NOWHERE),
        priority,
        jnp.int32(fault),
        jnp.maximum(priority, state.largest),
        after=state.sampler,
    )
    change = Update(slot, priority, index.goal)
    state = state._replace(sampler=parts.sampler.update(state.sampler, drawable, change))
    return _tally(parts, state, fault, seen)


@operation(takes=Split.ROWS, gives=State)
def rewrite(parts: Parts, state: State, index: Index, values: PyTree, where: Given) -> State:
    spec = state.layout.value.spec
    values = spec.pack_some(values, index.shape)
    if isinstance(spec.step, Transition) and any(name.startswith(FLAGS) for name in values):
        raise ValueError(
            "terminated and truncated cannot be rewritten, because they mark where episodes end. "
            "Use end_episodes to cut off an open one."
        )
    slot = jnp.where(checks.rows(where, index.shape), reading.find(parts, state, index), NOWHERE)
    if not slot.size:
        return state
    values = {name: x.reshape(slot.size, *x.shape[slot.ndim :]) for name, x in values.items()}
    slot = after(last_of_each(slot.ravel()), values)
    return state._replace(storage=parts.storage.rewrite(state.storage, slot, values))


@operation(gives=State)
def retuned(parts: Parts, state: State, old: Sampler) -> State:
    """The state, after the sampler has taken the place of the `old` one. It reads all slots."""
    return state._replace(sampler=parts.sampler.retuned(state.sampler, parts.drawable(state), old))


def _with(state: State, drawable: Drawable) -> State:
    return state._replace(ring=drawable.ring, places=drawable.places, queue=drawable.queue)


def _tally(parts: Parts, state: State, fault: Array, seen: Array) -> State:
    """Count the faults, and keep the largest priority of those `seen`, all in one kernel."""

    def merge(left: list[Array], right: list[Array]) -> list[Array]:
        return [left[0] + right[0], left[1] + right[1], jnp.maximum(left[2], right[2])]

    rows = [jnp.int32(fault == _NONFINITE), jnp.int32(fault == _STALE), lax.stop_gradient(seen)]
    zeros = [np.zeros((), x.dtype) for x in rows]
    nonfinite, stale, largest = lax.reduce(rows, zeros, merge, range(fault.ndim))
    dropped = state.dropped.plus(jnp.where(jnp.arange(2) == 0, nonfinite, stale))
    return state._replace(dropped=dropped, largest=parts.peers.max(largest))
