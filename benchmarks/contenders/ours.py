"""jaxreplay, in a compiled loop and from Python."""

import itertools
from pathlib import Path
from typing import Any

import jax
import numpy as np
from harness import pixels
from harness.agents import Agent, AgentCalls, Sample, Step, run_of
from harness.loops import Calls, Drawn, loop
from harness.pixels import PixelBuffer
from harness.timing import Run, compiled, interpreted, learner
from harness.workload import ALPHA, BETA, GAMMA, THRESHOLD, Workload, blocks, rows

import jaxreplay as jxr

HINDSIGHT = jxr.Hindsight(jxr.sparse_reward(THRESHOLD))


def full(work: Workload, buffer: jxr.Buffer) -> jxr.State:
    state, extend = buffer.init(work.example()), jax.jit(buffer.extend, donate_argnums=0)
    for block in work.filling():
        state = extend(state, block)
    assert buffer.stats(state).is_full
    return state


def calls_of(work: Workload, buffer: jxr.Buffer, add: bool = True) -> Calls:
    def sample(state: jxr.State, key: jax.Array) -> Drawn:
        shape = (work.draws, work.batch) if work.draws > 1 else work.batch
        batch = buffer.sample(state, key, shape)
        errors = batch.data.reward
        if errors.ndim > batch.weight.ndim:
            errors = jxr.sequence_priority(errors, batch.mask)
        return Drawn(batch, batch.data, batch.index, batch.weight, errors)

    return Calls(
        buffer.add if add else lambda state, _: state,
        sample,
        buffer.update_priorities,
        lambda state: buffer.can_sample(state, work.batch),
    )


def jaxreplay(work: Workload, add: bool = True, **parts: Any) -> Run:
    buffer = jxr.Buffer(work.capacity, work.envs, **parts)
    return compiled(work, *loop(work, full(work, buffer), calls_of(work, buffer, add)))


def agent(work: Agent) -> Run:
    """An agent's replay through our own interface. It draws the rows that flashbax would."""
    parts: dict[str, Any] = {"sampler": jxr.Prioritized(ALPHA, BETA) if work.prioritized else None}
    if work.span > 1:
        parts |= {"view": jxr.Sequence(work.span, cross_episodes=True), "delay": work.span - 1}
    if work.period > 1:
        parts["starts"] = jxr.Starts(work.period)
    buffer = jxr.Buffer(work.envs * work.length, work.envs, **parts)

    def add(state: jxr.State, steps: Step) -> jxr.State:
        return buffer.extend(state, jax.tree.map(lambda x: x.swapaxes(0, 1), steps))

    def sample(state: jxr.State, key: jax.Array) -> Sample:
        batch = buffer.sample(state, key, work.batch)
        return Sample(batch, batch.data["reward"], batch.index, batch.weight)

    update = buffer.update_priorities if work.prioritized else None
    return run_of(
        work, buffer.init(work.example()), AgentCalls(add, sample, update, buffer.can_sample)
    )


def stateful(work: Workload, sample: bool = True, on_host: bool = False, **parts: Any) -> Run:
    places = {"device": jax.devices("cpu")[0], "output": jax.devices()[0]} if on_host else {}
    replay = jxr.Stateful(jxr.Buffer(work.capacity, work.envs, **parts), work.example(), **places)
    for block in work.filling():
        replay.extend(block)

    def cycle(steps: list[jxr.Transition]) -> None:
        for step in steps:
            replay.add(step)
        if sample:
            batch = replay.sample(work.batch)
            if work.learns:
                errors = learner((batch.data, batch.weight)).block_until_ready()
            else:
                errors = np.asarray(batch.data.reward)  # waits for the whole batch
            if "sampler" in parts:
                replay.update_priorities(batch.index, errors)

    return interpreted(cycle, work.turns(), lambda: jax.block_until_ready(replay.state))


def pixel_buffer(
    steps: jxr.Transition, folder: Path, capacity: int, where: str | None
) -> PixelBuffer:
    parts = {"sampler": jxr.Prioritized(ALPHA, BETA), "view": jxr.NStep(3, GAMMA)}
    buffer = jxr.Buffer(capacity, pixels.ENVS, storage=jxr.Compact(4), **parts)
    offload = where and jxr.Offload(folder if where == "disk" else None)
    replay = jxr.Stateful(buffer, jax.tree.map(lambda x: x[0, 0], steps), offload=offload)
    each, filling = itertools.cycle(rows(steps)), blocks(steps, 16)

    def cycle() -> None:
        replay.add(next(each))
        batch = replay.sample(pixels.BATCH)
        replay.update_priorities(batch.index, np.asarray(batch.data.reward))

    return PixelBuffer(lambda: list(map(replay.extend, filling)), cycle, replay.save)
