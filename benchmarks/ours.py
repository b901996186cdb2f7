"""jaxreplay, and the floor that no replay buffer can beat by much."""

import jax
import jax.numpy as jnp
import numpy as np
from workload import THRESHOLD, compiled, interpreted, rows

import jaxreplay as jxr

HINDSIGHT = jxr.Hindsight(jxr.sparse_reward(THRESHOLD))


def full(work, buffer):
    state, extend = buffer.init(work.example()), jax.jit(buffer.extend, donate_argnums=0)
    for block in work.filling():
        state = extend(state, block)
    assert buffer.stats(state).is_full
    return state


def cycle_of(work, buffer, add=True):
    def cycle(state, step, key):
        if add:
            state = buffer.add(state, step)
        batch = buffer.sample(state, key, work.batch)
        errors = batch.data.reward
        if errors.ndim > 1:
            errors = jxr.sequence_priority(errors, batch.mask)
        return buffer.update_priorities(state, batch.index, errors), batch

    return cycle


def jaxreplay(work, add=True, **parts):
    buffer = jxr.Buffer(work.capacity, work.envs, **parts)
    return compiled(work, full(work, buffer), cycle_of(work, buffer, add))


def stateful(work, **parts):
    replay = jxr.Stateful(jxr.Buffer(work.capacity, work.envs, **parts), work.example())
    for block in work.filling():
        replay.extend(block)

    def cycle(step):
        replay.add(step)
        batch = replay.sample(work.batch)
        replay.update_priorities(batch.index, np.asarray(batch.data.reward))

    return interpreted(cycle, rows(work.steps()), lambda: jax.block_until_ready(replay.state))


def floor(work):
    """Random indices and a bare gather; nothing is added."""
    block = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), work.steps())
    columns = jax.tree.map(lambda x: jnp.resize(x, (work.capacity, *x.shape[1:])), block)

    def cycle(columns, step, key):
        index = jax.random.randint(key, (work.batch,), 0, work.capacity)
        return columns, jax.tree.map(lambda x: x[index], columns)

    return compiled(work, columns, cycle)
