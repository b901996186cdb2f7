"""A donated training loop must not copy the buffer: its scratch memory ignores the capacity."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr

RELABEL = jxr.Hindsight(jxr.sparse_reward(0.1), lambda achieved, goal, _: (achieved == goal).all())
SAMPLERS = {
    "uniform": {},
    "distinct": {"sampler": jxr.Uniform(replace=False)},
    "prioritized": {"sampler": jxr.Prioritized()},
    "three trees": {
        "sampler": jxr.Prioritized(normalize="buffer", initial="max_stored"),
        "delay": 2,
    },
    "ranking": {"sampler": jxr.GoalRanking(8)},
}
VIEWS = {
    "step": None,
    "n_step": jxr.NStep(3, 0.9),
    "sequence": jxr.Sequence(4, 2, jxr.NStep(2, 0.9)),
    "crossing": jxr.Sequence(4, cross_episodes=True),
}
STORAGES = {
    "dense": None,
    "compact": jxr.Compact({"frames": 4, "achieved_goal": 1, "desired_goal": 1}),
}
OBS = {
    "frames": np.ones((4, 3), jnp.bfloat16),
    "achieved_goal": np.ones(2),
    "desired_goal": np.ones(2),
}
EXAMPLE = jxr.Transition(OBS, np.ones(2), 0.0, OBS, False, False)


def training(buffer, envs, learn_first, rows=16):
    """As in an agent, what is learned depends on the batch, and what is added on that."""

    def act(state, params):
        action = jnp.tanh(jnp.ones((envs, 8)) @ params)

        def observed(like):
            spread = action[:, 0].reshape(envs, *(1,) * like.ndim)
            return jnp.broadcast_to(spread, (envs, *like.shape)).astype(like.dtype)

        obs = jax.tree.map(observed, jax.tree.map(jnp.asarray, OBS))
        reward = action[:, 1]
        step = jxr.Transition(
            obs, action, reward, jax.tree.map(jnp.cos, obs), reward > 0.9, reward < 0
        )
        return buffer.add(state, step)

    def learn(state, params, key):
        batch = buffer.sample(state, key, rows)
        leaves = jax.tree.leaves((batch.data, batch.mask))
        inputs = jnp.concatenate([x.reshape(rows, -1).astype(jnp.float32) for x in leaves], 1)
        hidden = jnp.tanh(inputs @ jnp.resize(params, (inputs.shape[1], 8)))
        errors = hidden @ params
        params += hidden.T @ (batch.weight[:, None] * errors)
        return buffer.update_priorities(state, batch.index, errors[:, 0]), params

    def iterate(carry, key):
        state, params = carry
        if learn_first:
            state, params = learn(state, params, key)
            return (act(state, params), params), None
        return learn(act(state, params), params, key), None

    return lambda state, params, keys: jax.lax.scan(iterate, (state, params), keys)[0]


def scratch(function, *arguments, **options):
    compiled = jax.jit(function, donate_argnums=0, **options).lower(*arguments).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def assert_in_place(parts, learn_first, seeds, envs=4, rows=16, capacity=2**22):
    buffer = jxr.Buffer(capacity, envs, **parts)
    keys = jax.ShapeDtypeStruct((5, 2), jnp.uint32)
    arguments = jax.eval_shape(buffer.init, EXAMPLE), jnp.zeros((8, 2)), keys
    run = training(buffer, envs, learn_first, rows)
    if seeds:
        arguments = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((seeds, *x.shape), x.dtype), arguments
        )
        run = jax.vmap(run)
    # A copy of even one array of booleans would take a byte per slot.
    assert scratch(run, *arguments) < capacity / 4


def combinations():
    count = 0
    for sampler in SAMPLERS:
        for view in VIEWS:
            for storage in STORAGES:
                for relabels in (False, True):
                    if view == "crossing" if relabels else sampler == "ranking":
                        continue
                    # Every combination runs in the order that invites copies; the other order
                    # and vmap take turns.
                    count += 1
                    marks = () if count % 7 == 0 else pytest.mark.slow
                    yield pytest.param(
                        sampler, view, storage, relabels, True, count % 3 == 0, marks=marks
                    )
                    if count % 5 == 0:
                        yield pytest.param(
                            sampler,
                            view,
                            storage,
                            relabels,
                            False,
                            count % 2,
                            marks=pytest.mark.slow,
                        )


@pytest.mark.parametrize(
    ("sampler", "view", "storage", "relabels", "learn_first", "vmapped"), list(combinations())
)
def test_every_combination(sampler, view, storage, relabels, learn_first, vmapped):
    parts = {"view": VIEWS[view], "storage": STORAGES[storage], **SAMPLERS[sampler]}
    assert_in_place(parts | {"hindsight": RELABEL if relabels else None}, learn_first, 2 * vmapped)


@pytest.mark.parametrize("seeds", [None, 2])
@pytest.mark.parametrize("learn_first", [False, True])
@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
def test_both_orders(sampler, learn_first, seeds):
    assert_in_place(SAMPLERS[sampler] | {"view": VIEWS["n_step"]}, learn_first, seeds)


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("sampler", ["three trees", "ranking"])
def test_one_environment(sampler, rows):
    parts = SAMPLERS[sampler] | {"hindsight": RELABEL, "storage": STORAGES["compact"]}
    assert_in_place(parts, learn_first=True, seeds=None, envs=1, rows=rows)


@pytest.mark.parametrize("sampler", ["uniform", "three trees", "ranking"])
def test_single_calls(sampler):
    buffer = jxr.Buffer(
        2**22, 2, **SAMPLERS[sampler], hindsight=RELABEL if sampler == "ranking" else None
    )
    state = jax.eval_shape(buffer.init, EXAMPLE)
    steps = jax.tree.map(lambda x: np.broadcast_to(x, (3, 2, *np.shape(x))), EXAMPLE)
    index = jax.eval_shape(lambda s: buffer.sample(s, jax.random.key(0), 8).index, state)
    assert scratch(buffer.extend, state, steps) < 2**20
    assert scratch(buffer.update_priorities, state, index, np.ones(8)) < 2**20
    assert scratch(buffer.end_episodes, state) < 2**20


def test_region_analysis_serves_loops_whose_steps_ignore_the_batch():
    buffer = jxr.Buffer(2**22, 4, sampler=jxr.Prioritized())

    def iterate(state, key):
        batch = buffer.sample(state, key, 16)
        return buffer.add(state, jax.random.normal(key, (4, 3))), batch.data.sum()

    def run(state, keys):
        return jax.lax.scan(iterate, state, keys)

    arguments = jax.eval_shape(buffer.init, np.ones(3)), jax.random.split(jax.random.key(0), 5)
    options = {"xla_cpu_copy_insertion_use_region_analysis": True}
    assert scratch(run, *arguments, compiler_options=options) < 2**20


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("sampler", ["three trees", "ranking"])
def test_the_one_call_of_a_stateful_cycle(sampler, storage):
    buffer = jxr.Buffer(2**22, 2, **SAMPLERS[sampler], hindsight=RELABEL, storage=STORAGES[storage])

    def cycle(state, index, priority, step):
        state = buffer.add(buffer.update_priorities(state, index, priority), step)
        return state, buffer.sample(state, jax.random.key(0), 8)

    state = jax.eval_shape(buffer.init, EXAMPLE)
    index = jax.eval_shape(lambda s: buffer.sample(s, jax.random.key(0), 8).index, state)
    step = jax.tree.map(lambda x: np.stack([x, x]), EXAMPLE)
    assert scratch(cycle, state, index, np.ones(8), step) < 2**20
