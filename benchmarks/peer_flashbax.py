"""flashbax: donated, inside a scan, in whichever layout and on whichever tree path is faster."""

import functools

import flashbax as fbx
import jax
import jax.numpy as jnp
from workload import ALPHA, BETA, GAMMA, compiled, fastest

import jaxreplay as jxr


def flashbax(work, prioritized=True, n_step=None, sequence=None, ordered=True):
    """XLA copies the tree, unless new priorities are `ordered` after the draw by its weights."""
    length = n_step or sequence or 1
    glue = _n_step if n_step else _sequence if sequence else _first
    layouts = [(length, True, glue)]
    if length == 1:  # its flat buffer: two consecutive steps in place of a stored next_obs
        layouts.append((2, False, _pair))
    paths = [{"device": "cpu"}, {"device": "gpu"}] if prioritized else [{}]
    return fastest(_variant(work, path, ordered, *layout) for layout in layouts for path in paths)


def _variant(work, path, ordered, length, store_next, glue):
    settings = {
        "add_batch_size": work.envs,
        "sample_batch_size": work.draws * work.batch,
        "sample_sequence_length": length,
        "period": 1,
        "min_length_time_axis": length,
        "max_length_time_axis": work.length,
    }
    if path:
        buffer = fbx.make_prioritised_trajectory_buffer(**settings, priority_exponent=ALPHA)
    else:
        buffer = fbx.make_trajectory_buffer(**settings)

    def stored(step):
        return step if store_next else step._replace(next_obs=None)

    @functools.partial(jax.jit, donate_argnums=0)
    def extend(state, block):
        return buffer.add(state, jax.tree.map(lambda x: x.swapaxes(0, 1), stored(block)))

    state = jax.tree.map(jnp.array, buffer.init(stored(work.example())))
    for block in work.filling():
        state = extend(state, block)
    assert state.is_full

    def cycle(state, step, key):
        state = buffer.add(state, jax.tree.map(lambda x: x[:, None], stored(step)), **path)
        sample = buffer.sample(state, key)
        data, errors = glue(sample.experience)
        if not path:
            return state, data
        weight = sample.probabilities**-BETA
        weight /= weight.max()
        errors = jnp.abs(errors * weight if ordered else errors)
        state = buffer.set_priorities(state, sample.indices, errors + 1e-6, **path)
        return state, (data, sample.indices, sample.probabilities, weight)

    return compiled(work, state, cycle)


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
