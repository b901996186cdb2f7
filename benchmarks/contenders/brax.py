"""Brax's own queue, as its SAC uses it."""

from typing import Any

import jax
from brax.training.replay_buffers import UniformSamplingQueue
from harness.agents import Agent, AgentCalls, Sample, Step, run_of
from harness.timing import Run


def queue(work: Agent) -> Run:
    buffer = UniformSamplingQueue(work.capacity, work.example(), work.batch)

    def add(state: Any, steps: Step) -> Any:
        return buffer.insert(state, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), steps))

    def sample(state: Any, key: jax.Array) -> Sample:
        _, steps = buffer.sample(state.replace(key=key))
        return Sample(steps, steps["reward"])

    return run_of(work, buffer.init(jax.random.key(0)), AgentCalls(add, sample))
