"""flashbax: donated, inside a scan, in whichever layout and on whichever tree path is faster."""

import contextlib
import functools
import importlib
import sys
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from harness.agents import Agent, AgentCalls, Sample, Step, run_of
from harness.loops import Calls, Drawn, loop
from harness.timing import Run, compiled, fastest
from harness.workload import ALPHA, BETA, GAMMA

import jaxreplay as jxr


def flashbax(work, prioritized=True, n_step=None, sequence=None, ordered=True, module="flashbax"):
    """XLA copies the tree, unless new priorities are `ordered` after the draw by its weights.

    With `module="jaxreplay.flashbax"`, the same program runs with only its import changed.
    """
    fbx = importlib.import_module(module)
    length = n_step or sequence or 1
    layouts = [(length, _whole, _n_step if n_step else _sequence if sequence else _first)]
    if length == 1:  # its flat buffer: two consecutive steps in place of a stored next_obs
        layouts.append((2, _without_next, _pair))
    if work.kind == "pixels":  # whole steps would take 56 KB each, so single frames replace them
        layouts[0] = 5, _newest_frame, _restacked
    paths = _tree_paths(fbx) if prioritized else [{}]
    return fastest(
        _variant(fbx, work, path, ordered, *layout) for layout in layouts for path in paths
    )


def agent(work: Agent, module: str = "flashbax") -> Run:
    """An agent's replay, as it is written for flashbax. `module` is as above."""
    fbx = importlib.import_module(module)
    paths = _tree_paths(fbx) if work.prioritized else [{}]
    return fastest(_agent(fbx, work, path) for path in paths)


def _tree_paths(fbx: ModuleType) -> list[dict[str, str]]:
    """Its path for CPUs sets one priority at a time, which a GPU does in thousands of launches."""
    has_choice = fbx.__name__ == "flashbax" and jax.default_backend() == "cpu"
    return [{"device": device} for device in (["cpu", "gpu"] if has_choice else ["gpu"])]


def _trajectories(fbx: ModuleType, work: Any, path: dict[str, str], **settings: int) -> Any:
    settings |= {"add_batch_size": work.envs, "max_length_time_axis": work.length}
    settings["min_length_time_axis"] = settings["sample_sequence_length"]
    if not path:
        return fbx.make_trajectory_buffer(**settings)
    with contextlib.redirect_stdout(sys.stderr):  # or its remarks would land in the table
        buffer = fbx.make_prioritised_trajectory_buffer(**settings, priority_exponent=ALPHA)
    if fbx.__name__ != "flashbax":
        return buffer
    # Its factory refuses the path of a device that is absent.
    add, put = (functools.partial(f, **path) for f in (buffer.add, buffer.set_priorities))
    return buffer.replace(add=add, set_priorities=put)


def _weights(probabilities: jax.Array) -> jax.Array:
    weight = probabilities**-BETA
    return weight / weight.max()


def _agent(fbx: ModuleType, work: Agent, path: dict[str, str]) -> Run:
    if work.form == "flat":
        buffer = fbx.make_flat_buffer(work.capacity, 1, work.batch, add_batch_size=work.envs)
    elif work.form == "item":
        buffer = fbx.make_item_buffer(work.capacity, 1, work.batch, add_batches=True)
    else:
        sizes = {"sample_batch_size": work.batch, "sample_sequence_length": work.span}
        buffer = _trajectories(fbx, work, path, period=work.period, **sizes)

    def add(state: Any, steps: Step) -> Any:
        if work.form != "trajectory":  # these take one axis: of environments, or of items
            steps = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), steps)
        return buffer.add(state, steps)

    def sample(state: Any, key: jax.Array) -> Sample:
        sample = buffer.sample(state, key)
        steps = sample.experience.first if work.form == "flat" else sample.experience
        if not path:
            return Sample(sample, steps["reward"])
        weight = _weights(sample.probabilities)
        return Sample((sample, weight), steps["reward"], sample.indices, weight)

    state = jax.tree.map(jnp.array, buffer.init(work.example()))
    update = buffer.set_priorities if path else None
    return run_of(work, state, AgentCalls(add, sample, update, buffer.can_sample))


def _variant(fbx, work, path, ordered, length, stored, glue):
    sizes = {"sample_batch_size": work.draws * work.batch, "sample_sequence_length": length}
    buffer = _trajectories(fbx, work, path, period=1, **sizes)

    @functools.partial(jax.jit, donate_argnums=0)
    def extend(state, block):
        return buffer.add(state, jax.tree.map(lambda x: x.swapaxes(0, 1), stored(block)))

    state = jax.tree.map(jnp.array, buffer.init(stored(work.example())))
    for block in work.filling():
        state = extend(state, block)
    assert state.is_full

    def add(state, step):
        return buffer.add(state, jax.tree.map(lambda x: x[:, None], stored(step)))

    def sample(state, key):
        sample = buffer.sample(state, key)
        data, errors = glue(sample.experience)
        if not path:
            return Drawn(data, data, None, 1.0, errors)
        weight = _weights(sample.probabilities)
        batch = data, sample.indices, sample.probabilities, weight
        return Drawn(batch, data, sample.indices, weight if ordered else 1.0, errors)

    def update(state, index, errors):
        if not path:
            return state
        return buffer.set_priorities(state, index, jnp.abs(errors) + 1e-6)

    return compiled(work, *loop(work, state, Calls(add, sample, update, buffer.can_sample)))


def _whole(step):
    return step


def _without_next(step):
    return step._replace(next_obs=None)


def _newest_frame(step):
    return step._replace(obs=step.obs[..., -1], next_obs=None)


def _restacked(steps):
    """Stacks from five single frames. It does nothing about those that span an episode's end."""
    step, frames = jax.tree.map(lambda x: x[:, 3], steps), jnp.moveaxis(steps.obs, 1, -1)
    return step._replace(obs=frames[..., :4], next_obs=frames[..., 1:]), step.reward


def _first(steps):
    step = jax.tree.map(lambda x: x[:, 0], steps)
    return step, step.reward


def _pair(steps):
    step, errors = _first(steps)
    return step._replace(next_obs=steps.obs[:, 1]), errors


def _same_episode(steps):
    ends = (steps.terminated | steps.truncated).astype(jnp.int32)
    return jnp.cumsum(ends, axis=1) - ends == 0


def _n_step(steps):
    mask = _same_episode(steps)
    count, row = mask.sum(1), jnp.arange(len(mask))
    reward = (steps.reward * mask * GAMMA ** jnp.arange(mask.shape[1])).sum(1)
    discount = GAMMA**count * ~steps.terminated[row, count - 1]
    next_obs = steps.next_obs[row, count - 1]
    return (steps.obs[:, 0], steps.action[:, 0], reward, next_obs, discount, count), reward


def _sequence(steps):
    mask = _same_episode(steps)
    return (steps, mask), jxr.sequence_priority(steps.reward, mask)
