"""A DQN with two layers of 64, which learns in a Python loop from any library's batches."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxreplay as jxr
from harness import dqn_step
from harness.timing import Run, interpreted
from harness.workload import Workload

OBS = 4
WIDTH = 2 * OBS + 4  # floats in a packed step

Drawn = tuple[Any, Any, Any]  # steps, which may be packed; their weights, or `None`; their index


def agent() -> dqn_step.Agent:
    return dqn_step.init(OBS, hidden=64)


def packed(steps: jxr.Transition) -> Any:
    """NumPy's steps as one array, which a call into JAX takes faster than six."""
    rows = np.empty((*steps.reward.shape, WIDTH), np.float32)
    rows[..., :OBS], rows[..., OBS:-4] = steps.obs, steps.next_obs
    rows[..., -4], rows[..., -3] = steps.action, steps.reward
    rows[..., -2], rows[..., -1] = steps.terminated, steps.truncated
    return rows


def rows_of(steps: list[jxr.Transition]) -> Any:
    return np.array([*map(packed, steps)])


def unpacked(rows: jax.Array) -> jxr.Transition:
    action, reward, terminated, truncated = jax.numpy.unstack(rows[..., -4:], axis=-1)
    obs, next_obs = rows[..., :OBS], rows[..., OBS:-4]
    return jxr.Transition(obs, action.astype(int), reward, next_obs, terminated > 0, truncated > 0)


@functools.partial(jax.jit, donate_argnums=0)
def learn(agent: dqn_step.Agent, steps: Any, weight: Any) -> tuple[dqn_step.Agent, jax.Array]:
    """One update for a batch, or one after another for a stack of batches."""
    steps = steps if isinstance(steps, jxr.Transition) else unpacked(steps)
    if steps.reward.ndim > 1:
        return jax.lax.scan(lambda agent, batch: learn(agent, *batch), agent, (steps, weight))
    return dqn_step.learn(agent, steps, 1.0 if weight is None else weight)


def run_of(
    work: Workload,
    add: Callable[[list[jxr.Transition]], None],
    draw: Callable[[tuple[int, ...]], Drawn],
    update: Callable[[Any, jax.Array], None] | None,
    at_once: bool,
) -> Run:
    """A cycle ends when the network is ready, as an agent needs that for its next action."""
    learner = agent()
    shapes = [(work.draws, work.batch)] if at_once else [(work.batch,)] * work.draws

    def cycle(steps: list[jxr.Transition]) -> None:
        nonlocal learner
        add(steps)
        for shape in shapes:
            data, weight, index = draw(shape)
            learner, errors = learn(learner, data, weight)
            if update:
                update(index, errors)
        learner.updates.block_until_ready()

    return interpreted(cycle, work.turns())
