"""jaxreplay under a small DQN in a Python loop, in the two forms that the manual shows."""

import functools
from typing import Any

import jax
from harness import small_dqn
from harness.timing import Run, interpreted
from harness.workload import ALPHA, BETA, Workload

import jaxreplay as jxr
from contenders.ours import full


def _buffer(work: Workload, prioritized: bool) -> jxr.Buffer:
    sampler = jxr.Prioritized(ALPHA, BETA) if prioritized else None
    return jxr.Buffer(work.capacity, work.envs, sampler=sampler)


def one_call(work: Workload, prioritized: bool) -> Run:
    """One jitted call adds the steps, and then scans over draw, learn and update."""
    buffer = _buffer(work, prioritized)

    def update(carry: Any, _: None) -> tuple[Any, None]:
        state, agent = carry
        key = jax.random.fold_in(jax.random.key(0), agent.updates.astype(int))
        batch = buffer.sample(state, key, work.batch)
        agent, errors = small_dqn.learn(agent, batch.data, batch.weight)
        return (buffer.update_priorities(state, batch.index, errors), agent), None

    @functools.partial(jax.jit, donate_argnums=0)
    def train(carry: Any, rows: jax.Array) -> Any:
        state = buffer.extend(carry[0], small_dqn.unpacked(rows))
        return jax.lax.scan(update, (state, carry[1]), length=work.draws)[0]

    carry = full(work, buffer), small_dqn.agent()

    def cycle(steps: list[jxr.Transition]) -> None:
        nonlocal carry
        carry = train(carry, small_dqn.rows_of(steps))
        carry[1].updates.block_until_ready()

    return interpreted(cycle, work.turns())


def stateful(work: Workload, prioritized: bool, at_once: bool = False) -> Run:
    replay = jxr.Stateful(_buffer(work, prioritized), work.example())
    for block in work.filling():
        replay.extend(block)

    def add(steps: list[jxr.Transition]) -> None:
        for step in steps:
            replay.add(step)

    def draw(shape: tuple[int, ...]) -> small_dqn.Drawn:
        batch = replay.sample(shape)
        return batch.data, batch.weight if prioritized else None, batch.index

    update = replay.update_priorities if prioritized else None
    return small_dqn.run_of(work, add, draw, update, at_once)
