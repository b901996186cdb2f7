"""What people write in plain JAX."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from harness.agents import Agent, AgentCalls, Sample, run_of
from harness.timing import Run, compiled
from harness.workload import ALPHA, BETA, Workload


def _columns(work: Workload) -> Any:
    block = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), work.steps())
    return jax.tree.map(lambda x: jnp.resize(x, (work.capacity, *x.shape[1:])), block)


def bare_gather(work: Workload, length: int = 1) -> Run:
    """Random indices and one gather per field, of `length` consecutive steps; nothing is added."""

    def read(column: jax.Array, start: jax.Array) -> jax.Array:
        if length == 1:
            return column[start]
        return jax.vmap(lambda i: jax.lax.dynamic_slice_in_dim(column, i, length))(start[0])

    def cycle(columns: Any, step: Any, key: jax.Array) -> Any:
        index = jax.random.randint(key, (work.draws, work.batch), 0, work.capacity)
        return columns, jax.tree.map(lambda x: read(x, index), columns)

    return compiled(work, _columns(work), cycle)


def bare_copies(work: Agent) -> Run:
    """Only copies an agent's steps in, to consecutive rows, and its sequences out."""

    def add(state: Any, steps: Any) -> Any:
        columns, head = state
        steps = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), steps)
        count = work.envs * work.adds
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=head, axis=0)
        return jax.tree.map(put, columns, steps), (head + count) % work.capacity

    def sample(state: Any, key: jax.Array) -> Sample:
        start = jax.random.randint(key, (work.batch, 1), 0, work.capacity - work.span)
        index = start + jnp.arange(work.span)[None]
        steps = jax.tree.map(lambda x: x.at[index].get(mode="promise_in_bounds"), state[0])
        return Sample(steps, steps["reward"])

    columns = jax.tree.map(lambda x: jnp.zeros((work.capacity, *x.shape), x.dtype), work.example())
    return run_of(work, (columns, jnp.int32(0)), AgentCalls(add, sample))


def cumsum(work: Workload) -> Run:
    """Priorities by a cumulative sum and a search, as in TD7 and MR.Q."""

    def cycle(state: Any, step: Any, key: jax.Array) -> Any:
        columns, masses, head, largest = state
        new = (head + jnp.arange(work.envs)) % work.capacity
        columns = jax.tree.map(lambda column, x: column.at[new].set(x), columns, step)
        masses = masses.at[new].set(largest)
        ends = jnp.cumsum(masses)
        index = jnp.searchsorted(ends, jax.random.uniform(key, (work.batch,)) * ends[-1])
        data, mass = jax.tree.map(lambda x: x[index], (columns, masses))
        weight = (mass.min() / mass) ** BETA
        mass = (jnp.abs(data.reward * weight) + 1e-6) ** ALPHA
        state = columns, masses.at[index].set(mass), new[-1] + 1, jnp.maximum(largest, mass.max())
        return state, (data, index, weight)

    state = _columns(work), jnp.ones(work.capacity), jnp.int32(0), jnp.float32(1)
    return compiled(work, state, cycle)
