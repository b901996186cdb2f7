"""The compiled cycles, written once for every contender: plain, guarded, and a DQN's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from harness import dqn_step
from harness.timing import Cycle
from harness.workload import Workload


class Drawn(NamedTuple):
    batch: Any  # all that the library returned
    data: Any
    index: Any
    weight: Any
    errors: jax.Array  # one for each row, read off the data where no network computes them


class Calls(NamedTuple):
    """A library's calls."""

    add: Callable[[Any, Any], Any]
    sample: Callable[[Any, jax.Array], Drawn]
    update: Callable[..., Any]  # of a state, an index, errors and, for the guard "where", flags
    can_sample: Callable[[Any], jax.Array]


def loop(work: Workload, state: Any, calls: Calls) -> tuple[Any, Cycle]:
    """What the loop that `work` asks for carries at its start, and its cycle."""

    def learn(state: Any, key: jax.Array) -> tuple[Any, Any]:
        drawn = calls.sample(state, key)
        return calls.update(state, drawn.index, drawn.errors * drawn.weight), drawn.batch

    def plain(state: Any, step: Any, key: jax.Array) -> tuple[Any, Any]:
        return learn(calls.add(state, step), key)

    def by_where(state: Any, step: Any, key: jax.Array) -> tuple[Any, Any]:
        drawn = calls.sample(state := calls.add(state, step), key)
        ready, errors = calls.can_sample(state), drawn.errors * drawn.weight
        return calls.update(state, drawn.index, errors, jnp.full(errors.shape, ready)), drawn.batch

    def by_cond(state: Any, step: Any, key: jax.Array) -> tuple[Any, Any]:
        def skip(state: Any, key: jax.Array) -> tuple[Any, Any]:
            return state, jax.tree.map(jnp.zeros_like, jax.eval_shape(learn, state, key)[1])

        state = calls.add(state, step)
        return jax.lax.cond(calls.can_sample(state), learn, skip, state, key)

    def training(carry: Any, step: Any, key: jax.Array) -> tuple[Any, Any]:
        (state, agent), (action_key, sample_key) = carry, jax.random.split(key)
        state = calls.add(state, step._replace(action=dqn_step.act(agent, step.obs, action_key)))
        drawn = calls.sample(state, sample_key)
        agent, errors = dqn_step.learn(agent, drawn.data, drawn.weight)
        return (calls.update(state, drawn.index, errors * drawn.weight), agent), errors

    if work.trains:
        return (state, dqn_step.init(work.example().obs.size)), training
    return state, {None: plain, "where": by_where, "cond": by_cond}[work.guard]
