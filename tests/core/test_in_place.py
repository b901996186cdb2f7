"""A donated training loop must not copy the buffer: its scratch memory ignores the capacity."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.pairs import in_ci, pairwise

import jaxreplay as jxr
from jaxreplay._ops.copies import copies

CAPACITY = 2**22
RELABEL = jxr.Hindsight(jxr.sparse_reward(0.1), lambda achieved, goal, _: (achieved == goal).all())
SAMPLERS = {
    "uniform": {},
    "distinct": {"sampler": jxr.Uniform(replace=False)},
    "prioritized": {"sampler": jxr.Prioritized()},
    "three trees": {
        "sampler": jxr.Prioritized(normalize="buffer", initial="max_stored"),
        "delay": 2,
    },
    "starts": {"sampler": jxr.Prioritized(), "starts": jxr.Starts(2, 3)},
    "ranking": {"sampler": jxr.GoalRanking(8)},
}
VIEWS = {
    "step": None,
    "n_step": jxr.NStep(3, 0.9),
    "sequence": jxr.Sequence(4, 2, jxr.NStep(2, 0.9)),
    "crossing": jxr.Sequence(4, cross_episodes=True),
    "several": {
        "seen": jxr.Select("obs", jxr.Sequence(1, burn_in=1)),
        "chunk": jxr.Select("action", jxr.Sequence(8)),
        "target": jxr.Select(["reward", "discount", "next_obs"], jxr.NStep(8, 0.9)),
    },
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


def training(buffer, envs, learn_first, rows=16, guarded=False):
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

    def maybe_learn(state, params, key):
        if not guarded:
            return learn(state, params, key)
        ready = buffer.can_sample(state, rows)
        return jax.lax.cond(ready, learn, lambda *x: x[:2], state, params, key)

    def iterate(carry, key):
        state, params = carry
        if learn_first:
            state, params = maybe_learn(state, params, key)
            return (act(state, params), params), None
        return maybe_learn(act(state, params), params, key), None

    return lambda state, params, keys: jax.lax.scan(iterate, (state, params), keys)[0]


def compiled(function, *arguments, has_cond=False, **options):
    if has_cond and jax.default_backend() == "gpu":
        options["xla_gpu_copy_insertion_use_region_analysis"] = True  # as the manual advises
    if jax.__version_info__[:2] == (0, 10):  # as for users, whatever conftest.py has chosen
        options["xla_cpu_use_fusion_emitters"] = True
    jitted = jax.jit(function, donate_argnums=0, compiler_options=options or None)
    return jitted.lower(*arguments).compile()


def assert_no_copy(program, state):
    assert jxr.find_copies(program, state) == []
    # Scratch memory says the same on its own: a copy of booleans would take a byte per slot.
    assert program.memory_analysis().temp_size_in_bytes < CAPACITY / 4


def assert_in_place(parts, learn_first, seeds, envs=4, rows=16, wrap=lambda buffer: buffer):
    buffer = wrap(jxr.Buffer(CAPACITY, envs, **parts))
    keys = jax.ShapeDtypeStruct((5, 2), jnp.uint32)
    arguments = jax.eval_shape(buffer.init, EXAMPLE), jnp.zeros((8, 2)), keys
    run = training(buffer, envs, learn_first, rows)
    if seeds:
        arguments = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((seeds, *x.shape), x.dtype), arguments
        )
        run = jax.vmap(run)
    assert_no_copy(compiled(run, *arguments), arguments[0])


def allowed(sampler, view, storage, relabels, *_):
    return view != "crossing" if relabels else sampler != "ranking"


# Copies come from how a sampler's and a storage's reads meet their writes. The first cases pair
# those, and the others pair everything, with the order of the calls and with vmap.
FIRST = [
    ("prioritized", "step", "dense", False, False, True),
    ("uniform", "n_step", "compact", True, True, False),
    ("three trees", "crossing", "dense", False, True, False),
    ("prioritized", "several", "compact", False, True, False),
]
PAIRS, _ = pairwise(SAMPLERS, VIEWS, STORAGES, *[[False, True]] * 3, allowed=allowed)


@pytest.mark.parametrize(
    ("sampler", "view", "storage", "relabels", "learn_first", "vmapped"),
    in_ci(FIRST + PAIRS),
)
def test_combinations(sampler, view, storage, relabels, learn_first, vmapped):
    parts = {"view": VIEWS[view], "storage": STORAGES[storage], **SAMPLERS[sampler]}
    assert_in_place(parts | {"hindsight": RELABEL if relabels else None}, learn_first, 2 * vmapped)


@pytest.mark.parametrize(
    ("sampler", "view", "storage", "learn_first", "guarded"),
    in_ci(
        [
            ("prioritized", "n_step", "dense", False, True),
            ("prioritized", "step", "dense", True, True),
            ("three trees", "sequence", "dense", False, True),
            ("uniform", "step", "dense", False, True),
            ("distinct", "crossing", "dense", True, True),
            # With these parts, seeds can differ in whether they can sample.
            ("starts", "sequence", "dense", True, False),
            ("ranking", "n_step", "dense", False, False),
            ("prioritized", "step", "compact", True, False),
        ]
    ),
)
def test_seeds_that_make_their_own_state(sampler, view, storage, learn_first, guarded):
    """Unlike a stack of states, they share the ring's counts, and may wait for `can_sample`."""
    parts = {"view": VIEWS[view], "storage": STORAGES[storage], **SAMPLERS[sampler]}
    buffer = jxr.Buffer(CAPACITY, 4, **parts, hindsight=RELABEL if sampler == "ranking" else None)
    run = training(buffer, 4, learn_first, guarded=guarded)
    train = jax.vmap(lambda params, keys: run(buffer.init(EXAMPLE), params, keys))
    arguments = jnp.zeros((2, 8, 2)), jnp.zeros((2, 5, 2), jnp.uint32)
    assert_no_copy(compiled(train, *arguments, has_cond=guarded), jax.eval_shape(train, *arguments))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("sampler", ["three trees", "ranking"])
def test_one_environment(sampler, rows):
    parts = SAMPLERS[sampler] | {"hindsight": RELABEL, "storage": STORAGES["compact"]}
    assert_in_place(parts, learn_first=True, seeds=None, envs=1, rows=rows)


@pytest.mark.recent
@pytest.mark.devices
@pytest.mark.parametrize("learn_first", in_ci([False, True]))
@pytest.mark.slow
def test_vmap_over_a_sharded_buffer(learn_first):
    mesh = jax.sharding.Mesh(jax.devices()[:4], "data")
    assert_in_place(SAMPLERS["prioritized"], learn_first, 2, wrap=lambda x: jxr.Sharded(x, mesh))


@pytest.mark.parametrize("sampler", in_ci(["uniform", "starts", "three trees", "ranking"], quick=0))
def test_single_calls(sampler):
    relabel = RELABEL if sampler == "ranking" else None
    buffer = jxr.Buffer(CAPACITY, 2, **SAMPLERS[sampler], hindsight=relabel)
    state = jax.eval_shape(buffer.init, EXAMPLE)
    steps = jax.tree.map(lambda x: np.broadcast_to(x, (3, 2, *np.shape(x))), EXAMPLE)
    index = jax.eval_shape(lambda s: buffer.sample(s, jax.random.key(0), 8).index, state)
    for call, *arguments in [
        (buffer.extend, steps),
        (buffer.update_priorities, index, np.ones(8)),
        (buffer.rewrite, index, {"reward": np.ones(8)}),
        (buffer.end_episodes,),
        (lambda state: buffer.pop(state, 3),),
    ]:
        assert_no_copy(compiled(call, state, *arguments), state)


@pytest.mark.parametrize(
    ("storage", "seeds"), in_ci([("dense", None), ("compact", None), ("dense", 2)])
)
@pytest.mark.slow
def test_a_loop_that_reads_rewrites_and_pops(storage, seeds):
    buffer = jxr.Buffer(CAPACITY, 2, **SAMPLERS["starts"], storage=STORAGES[storage])
    step = jax.tree.map(lambda x: np.stack([x, x]), EXAMPLE)

    def iterate(carry, key):
        state, step = carry
        state = buffer.add(state, step)
        batch = buffer.sample(state, key, (2, 4))
        later = batch.index.shift(buffer.extent(state, batch.index)[1])
        reward = buffer.read(state, later).data.reward + batch.data.reward
        state = buffer.rewrite(state, later, {"reward": reward})
        state, steps, _ = buffer.pop(buffer.update_priorities(state, later, reward), 1)
        return (state, step._replace(reward=steps.reward[0])), None

    def run(state, step, keys):
        return jax.lax.scan(iterate, (state or buffer.init(EXAMPLE), step), keys)[0]

    state, keys = jax.eval_shape(buffer.init, EXAMPLE), jax.random.split(jax.random.key(0), 5)
    if seeds:  # each makes its own state
        step, keys = jax.tree.map(lambda x: jnp.stack([x] * seeds), (step, keys))
        state, run = None, jax.vmap(run)
    assert_no_copy(compiled(run, state, step, keys), jax.eval_shape(run, state, step, keys))


SIMPLE = jxr.Buffer(CAPACITY, 4, sampler=jxr.Prioritized())


def in_a_loop(iterate, **options):
    def run(state, keys):
        return jax.lax.scan(iterate, state, keys)

    state = jax.eval_shape(SIMPLE.init, np.ones(3))
    return compiled(run, state, jax.random.split(jax.random.key(0), 5), **options), state


def two_draws(state, key, ordered):
    first, second = (SIMPLE.sample(state, key, 8) for key in jax.random.split(key))
    errors = [batch.data[:, 0] * batch.weight for batch in (first, second)]
    state = SIMPLE.update_priorities(state, first.index, sum(errors) if ordered else errors[0])
    return SIMPLE.update_priorities(state, second.index, errors[1]), None


@pytest.mark.slow
def test_two_draws_before_their_updates():
    program, state = in_a_loop(lambda *x: two_draws(*x, ordered=False))
    is_copied = program.memory_analysis().temp_size_in_bytes >= CAPACITY / 4
    if is_copied or jax.__version_info__ < (0, 12, 2):  # from then on, XLA can order them itself
        (sentence, *_) = jxr.find_copies(program, state)
        assert "the priorities" in sentence and "two samples come before their updates" in sentence
    else:
        assert_no_copy(program, state)
    assert_no_copy(*in_a_loop(lambda *x: two_draws(*x, ordered=True)))


def test_a_batch_as_large_as_the_state_is_no_copy():
    buffer = jxr.Buffer(2**16, sampler=jxr.Prioritized())
    state = jax.eval_shape(buffer.init, {"pair": np.zeros(2), "reward": 0.0})

    def learn(state, key, last):
        batch = buffer.sample(state, key, 2**15).data["pair"]
        return state, jnp.tanh(batch) @ jnp.ones((2, 2)) * 3, 2 * last

    def relabel(state):
        index = buffer.locate(state, jnp.arange(2**16))
        return buffer.rewrite(
            state, index, {"reward": 2 * buffer.read(state, index).data["reward"]}
        )

    for program in (
        compiled(learn, state, jax.random.key(0), jnp.ones((2**15, 2))),
        compiled(relabel, state),
    ):
        assert jxr.find_copies(program, state) == []


def test_other_causes_of_copies_are_named():
    buffer = jxr.Buffer(CAPACITY)
    state = jax.eval_shape(buffer.init, 0.0)
    (sentence,) = jxr.find_copies(jax.jit(buffer.add).lower(state, 1.0).compile(), state)
    assert "stored steps (16.8 MB)" in sentence and "not donated" in sentence

    def maybe(state, go):
        return jax.lax.cond(go, lambda: buffer.add(state, 1.0), lambda: state)

    stack = jax.eval_shape(jax.vmap(buffer.init), np.zeros(2))
    program = compiled(jax.vmap(maybe), stack, np.ones(2, bool))
    assert "pass the whole stack" in jxr.find_copies(program, state)[0]
    (sentence,) = jxr.find_copies(program, stack)
    assert "lax.cond does under vmap" in sentence

    def made_inside(key):
        state = buffer.add(buffer.init(0.0), jax.random.normal(key))
        return state, buffer.add(state, 1.0)  # keeps the older state

    program = jax.jit(made_inside).lower(jax.random.key(0)).compile()
    assert not any("donated" in sentence for sentence in jxr.find_copies(program, state))
    with pytest.raises(TypeError, match="needs a compiled program"):
        jxr.find_copies(jax.jit(buffer.add), state)


@pytest.mark.recent
@pytest.mark.slow
def test_region_analysis_serves_loops_whose_steps_ignore_the_batch():
    def iterate(state, key):
        batch = SIMPLE.sample(state, key, 16)
        return SIMPLE.add(state, jax.random.normal(key, (4, 3))), batch.data.sum()

    assert_no_copy(*in_a_loop(iterate, xla_cpu_copy_insertion_use_region_analysis=True))


@pytest.mark.parametrize(
    ("sampler", "storage"),
    in_ci([("prioritized", "dense"), ("three trees", "compact"), ("ranking", "compact")]),
)
def test_the_programs_that_a_stateful_compiles(sampler, storage, monkeypatch):
    relabel = RELABEL if sampler == "ranking" else None
    buffer = jxr.Buffer(
        CAPACITY, 2, **SAMPLERS[sampler], hindsight=relabel, storage=STORAGES[storage]
    )
    replay, calls, jit = jxr.Stateful(buffer, EXAMPLE), [], jax.jit

    def spy(function, **options):
        program = jit(function, **options)
        if "donate_argnums" not in options:  # a part of another program
            return program

        def call(*arguments):
            shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
            calls.append(program.lower(*shapes).compile())
            return program(*arguments)

        return call

    monkeypatch.setattr(jax, "jit", spy)
    step = jax.tree.map(lambda x: np.stack([x, x]), EXAMPLE._replace(truncated=True))
    for _ in range(2):
        for _ in range(3):
            replay.add(step)
        batch = replay.sample(8)
        replay.update_priorities(batch.index, np.ones(8))
    replay.end_episodes()
    assert len(replay) == 12 and len(calls) == 4
    for program in calls:
        assert_no_copy(program, replay.state)


def test_a_copy_around_a_cond_is_named():
    """Only a GPU's compiler makes it, so this is the outline of such a program."""
    text = """%skip (x: f32[99]) -> f32[99] {
  %x = f32[99]{0} parameter(0)
  ROOT %copy = f32[99]{0} copy(%x)
}

%learn (y: f32[99]) -> f32[99] {
  %y = f32[99]{0} parameter(0)
  %copy.1 = f32[99]{0} copy(%y)
  ROOT %written = f32[99]{0} scatter(%copy.1, %at, %values)
}

ENTRY %main (go: pred[], z: f32[99]) -> f32[99] {
  ROOT %cond = f32[99]{0} conditional(%go, %z, %z), true_computation=%learn, false_computation=%skip
}
"""
    assert [(copy.size, copy.skips) for copy in copies(text)] == [(99, True), (99, False)]
