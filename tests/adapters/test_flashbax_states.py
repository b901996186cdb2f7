"""The adapter's states: plain ones, `adopt`, `replace`, `experience`, and what was saved."""

import copy
import pickle
import shutil
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.history import KEY, assert_close, assert_equal
from support.pairs import first_quick
from support.paths import FIXTURES

import jaxreplay as jxr
import jaxreplay.flashbax as fbx
from jaxreplay._ops.arrays import aligned_bytes

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:flashbax", "ignore::DeprecationWarning"
)
BUFFERS = {
    "uniform": lambda n=6: fbx.make_trajectory_buffer(2, 64, 3, 1, 3, max_length_time_axis=n),
    "prioritised": lambda n=6: fbx.make_prioritised_trajectory_buffer(2, 64, 3, 2, 3, None, n, 0.5),
    "queue": lambda n=6: fbx.make_trajectory_queue(n, 2, 4, 3),
}


def ids(*numbers):
    return np.int32(numbers) + np.int32([[0], [100]])


def plain(experience, current_index=0, is_full=True):
    return fbx.TrajectoryBufferState(
        experience=experience, current_index=current_index, is_full=is_full
    )


def firsts(rows):
    """The ids at which sequences start, once each is found to be consecutive."""
    assert (np.diff(rows) == 1).all()
    return set(np.asarray(rows)[:, 0].tolist())


WRAPPED = plain(ids(6, 7, 2, 3, 4, 5), 2)


@pytest.mark.parametrize("array", [jnp.asarray, np.asarray])
def test_a_plain_state_is_read_from_its_oldest_step(array):
    buffer = BUFFERS["uniform"](3)
    state = types.SimpleNamespace(**WRAPPED.replace(experience=array(WRAPPED.experience)))
    assert firsts(buffer.sample(state, KEY).experience) == {2, 3, 4, 5, 102, 103, 104, 105}
    state.is_full = False
    assert not buffer.can_sample(state)
    assert set(map(tuple, buffer.sample(state, KEY).experience.tolist())) == {
        (6, 7, 0),
        (106, 107, 0),
    }


def test_sampling_a_plain_state_copies_nothing():
    buffer = fbx.make_flat_buffer(2, 1, 2)
    shapes = plain(jax.ShapeDtypeStruct((4, 10**6, 8), jnp.float32))
    memory = jax.jit(buffer.sample).lower(shapes, KEY).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 10**4
    # A copy of this array would take 32 TB.
    huge = np.broadcast_to(np.float32(7), (8, 10**9, 1000))
    assert (buffer.sample(plain(huge), KEY).experience.second == 7).all()


def test_other_calls_on_a_plain_state_name_vaults_and_adopt():
    uniform, prioritised, queue = (make() for make in BUFFERS.values())
    calls = [(x.add, ids(0)) for x in (uniform, prioritised, queue)]
    calls += [(x,) for x in (prioritised.can_sample, queue.can_sample, queue.can_add, queue.sample)]
    for call, *arguments in [*calls, (prioritised.sample, KEY), (prioritised.set_priorities, 0, 0)]:
        with pytest.raises(TypeError, match=r"Vault.read.*buffer.adopt\(state\)"):
            call(WRAPPED, *arguments)


@pytest.mark.parametrize(
    ("kind", "length"), first_quick((kind, length) for length in (6, 8) for kind in BUFFERS)
)
def test_adopt_keeps_every_step_and_goes_on(kind, length):
    buffer = BUFFERS[kind](length)
    state = buffer.adopt(WRAPPED)
    assert_equal(jax.jit(buffer.adopt)(WRAPPED), state)
    assert jax.tree.structure(state) == jax.tree.structure(buffer.init(0))
    if length == 6:
        assert_equal(state.experience, WRAPPED.experience)
        assert (state.current_index, state.is_full) == (2, True)
    state, oldest = buffer.add(state, ids(8, 9)), 10 - length
    if kind == "queue":
        assert_equal(buffer.sample(state)[1].experience, ids(*range(oldest, oldest + 3)))
    else:
        starts = ids(*range(oldest, 8, 2 if kind == "prioritised" else 1))
        assert firsts(buffer.sample(state, KEY).experience) == set(starts.flat)


@pytest.mark.slow
def test_adopt_takes_only_the_steps_that_are_held():
    state = plain(ids(*range(50)), 4, False)
    adopted = BUFFERS["uniform"]().adopt(state)
    assert_equal(adopted.experience[:, :4], ids(0, 1, 2, 3))
    assert (adopted.current_index, adopted.is_full) == (4, False)
    with pytest.raises(ValueError, match="may hold 50 steps"):
        jax.jit(BUFFERS["uniform"]().adopt)(state)
    assert BUFFERS["uniform"]().adopt(plain(ids())).current_index == 0


@pytest.mark.slow
def test_a_vault_and_a_prioritised_state_of_flashbaxs_own(tmp_path):
    pytest.importorskip("flashbax")
    from jaxreplay.flashbax.vault import Vault

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        buffer = BUFFERS["uniform"]()
        state = buffer.init({"id": 0})
        vault = Vault("test", state.experience, str(tmp_path))
        for start in 0, 4:
            vault.write(state := buffer.add(state, {"id": ids(*range(start, start + 4))}))
        rows = buffer.sample(vault.read(), KEY).experience["id"]
        assert firsts(rows) == set(ids(*range(6)).flat)


def chances(buffer, state):
    """By an item's first step."""
    sample = buffer.sample(state, KEY)
    first = np.reshape(sample.experience, (len(sample.probabilities), -1))[:, 0]
    return dict(zip(first.tolist(), sample.probabilities.tolist(), strict=True))


@pytest.mark.parametrize("length", first_quick([6, 10]))
def test_adopt_keeps_flashbaxs_priorities(length):
    theirs = pytest.importorskip("flashbax")
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        other = theirs.make_prioritised_trajectory_buffer(2, 64, 3, 2, 3, None, 6, 0.5)
        state = other.add(other.init(jnp.int32(0)), jnp.asarray(ids(0, 1, 2, 3, 4)))
        state = other.add(state, jnp.asarray(ids(5, 6, 7)))
        drawn = other.sample(state, KEY)
        state = other.set_priorities(state, drawn.indices, 4.0 + drawn.experience[:, 0] % 7)
        expected = chances(other, state)
    buffer = BUFFERS["prioritised"](length)
    assert len(set(expected.values())) > 2
    assert_close(chances(buffer, adopted := buffer.adopt(state)), expected)
    later = chances(buffer, buffer.add(adopted, ids(8)))
    assert later[6] == later[106] == pytest.approx(max(later.values()))
    with pytest.raises(ValueError, match="priorities for period=2"):
        fbx.make_prioritised_trajectory_buffer(2, 64, 3, 1, 3, None, 6).adopt(state)


@pytest.mark.parametrize("compiles", [False, True])
def test_an_assignment_into_experience_is_refused_by_the_next_call(compiles):
    buffer = fbx.make_item_buffer(4, 1, 2)
    sample = jax.jit(buffer.sample) if compiles else buffer.sample
    state = buffer.add(buffer.init({"r": 0}), {"r": 1})
    assert type(state.experience) is dict and sample(state, KEY).experience["r"].tolist() == [1, 1]
    state.experience["r"] *= 10
    with pytest.raises(TypeError, match=r"assigned into.*state.replace"):
        sample(state, KEY)
    state = state.replace(experience=state.experience)
    assert sample(state, KEY).experience["r"].tolist() == [10, 10]


def test_an_array_that_is_reused_for_every_add():
    buffer, item = fbx.make_item_buffer(50, 1, 2), aligned_bytes(2**16).view(np.float32)
    state = buffer.init(item)
    for number in range(50):
        item[:] = number
        state = buffer.add(state, item)
    assert state.experience[0, :, 0].tolist() == list(range(50))


def test_replace():
    buffer = BUFFERS["uniform"]()
    state = buffer.init(0).replace(**WRAPPED)
    assert_equal(state, buffer.adopt(WRAPPED))
    assert firsts(buffer.sample(state, KEY).experience) == set(ids(2, 3, 4, 5).flat)
    assert_equal(state.replace(experience=-state.experience).ring, state.ring)
    emptied = state.replace(current_index=0, is_full=False)
    assert type(emptied) is type(state) and not buffer.can_sample(emptied)
    assert_equal(emptied.replace(current_index=2, is_full=True), state)
    assert firsts(buffer.sample(buffer.add(emptied, ids(20, 21, 22)), KEY).experience) == {20, 120}


@pytest.mark.slow
def test_replace_in_a_stack_under_jit_and_through_a_checkpoint(tmp_path):
    buffer = BUFFERS["uniform"]()
    stack = jax.vmap(buffer.init)(jnp.zeros(2, int))
    fields = {"experience": np.stack([WRAPPED.experience] * 2), "current_index": np.int32([2, 6])}
    stack = jax.jit(lambda state, x: state.replace(**x, is_full=True))(stack, fields)
    assert stack.current_index.tolist() == [2, 0] and stack.is_full.all()
    jxr.save(tmp_path, buffer.buffer, state := jax.tree.map(lambda x: x[0], stack))
    assert_equal(buffer.adopt(jxr.load(tmp_path, buffer.buffer, 0)), state)


def empty(kind="uniform"):
    return BUFFERS[kind]().init(0)


MISTAKES = {
    r"it has \(2, 6\) and got \(2, 1\).*TrajectoryBufferState": lambda: empty().replace(
        experience=ids(0)
    ),
    "got no such leaf": lambda: empty().replace(experience={"id": WRAPPED.experience}),
    "would lose values": lambda: empty().replace(experience=np.full((2, 6), 0.5)),
    "from 0 to the length of the time axis, 6; got 7": lambda: empty().replace(current_index=7),
    "current_index must be a whole number": lambda: empty().replace(current_index=0.5),
    r"is_full must have the shape \(\)": lambda: empty().replace(is_full=[True, True]),
    "got read_index.*init again": lambda: empty("queue").replace(read_index=0),
    "prioritised state has no replace": lambda: empty("prioritised").replace(is_full=False),
    r'no sum_tree_state.*inspect.*"priority"': lambda: empty("prioritised").sum_tree_state,
    "pass it to its adopt": lambda: fbx.TrajectoryQueueState(experience=0, read_index=0),
    "add_batch_size=2, but this buffer has 1": lambda: fbx.make_item_buffer(99, 1, 1).adopt(
        WRAPPED
    ),
    "was made for 2 rings of 6.*adopt TrajectoryBufferState": lambda: BUFFERS["uniform"](8).adopt(
        empty()
    ),
    r"start with \(2, 1\) or \(2, 2\)": lambda: BUFFERS["uniform"]().adopt(
        plain([ids(0), ids(0, 1)])
    ),
    "stack of states": lambda: BUFFERS["uniform"]().sample(plain(ids(0), np.arange(2)), KEY),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_what_cannot_work_says_what_to_write(message):
    with pytest.raises((AttributeError, TypeError, ValueError), match=message):
        MISTAKES[message]()


def test_types_and_fields():
    uniform, prioritised = empty(), empty("prioritised")
    assert not isinstance(uniform, fbx.PrioritisedTrajectoryBufferState)
    assert isinstance(prioritised, fbx.PrioritisedTrajectoryBufferState)
    for state in uniform, prioritised:
        assert isinstance(state, fbx.TrajectoryBufferState) and isinstance(state, jxr.State)
        assert_equal(type(state)(**state._asdict()), copy.deepcopy(state))  # as Flax rebuilds it
    assert list(vars(uniform).keys()) == ["experience", "current_index", "is_full"]
    assert vars(prioritised)["running_index"] == prioritised["running_index"] == 0
    assert uniform["experience"].shape == (2, 6) and uniform[1] is uniform.ring
    assert_equal(pickle.loads(pickle.dumps(WRAPPED)), WRAPPED)


@pytest.mark.slow
@pytest.mark.parametrize("span", [1, 2])
def test_experience_of_every_kind_of_leaf(span):
    rng = np.random.default_rng(0)
    likes = [((), bool), ((3,), np.int8), ((5, 7), np.float32), ((2,), np.complex64)]
    likes += [((), np.float16), ((21, 24), np.uint8), ((300,), np.int32), ((0,), np.float32)]
    batch = [rng.integers(0, 2 + 97 * (x is not bool), (3, 11, *s)).astype(x) for s, x in likes]
    buffer = fbx.make_trajectory_buffer(3, 1, span, 1, span, max_length_time_axis=11)
    state = buffer.add(buffer.init([x[0, 0] for x in batch]), batch)
    assert_equal(state.experience, batch)


def test_many_rings_hold_their_steps_by_time():
    buffer = fbx.make_flat_buffer(256 * 3, 1, 64, add_batch_size=256)
    state, steps = buffer.init(0), 10 * np.arange(256, dtype=np.int32)
    for time in range(4):
        state = buffer.add(state, steps + time)
    assert_equal(state.experience, steps[:, None] + np.int32([[3, 1, 2]]))
    first, second = buffer.sample(state, KEY).experience
    assert set((first % 10).tolist()) == {1, 2} and (second == first + 1).all()


@pytest.mark.slow
def test_a_loop_that_picks_rows_of_experience_reads_only_those():
    buffer = fbx.make_trajectory_buffer(4, 1, 2, 1, 2, max_length_time_axis=10**4)
    state = buffer.init({"obs": jnp.zeros(27), "reward": 0.0})

    def compiled(use):
        def turn(state, number):
            batch = {"obs": jnp.full((4, 1), number, float), "reward": jnp.ones((4, 1))}
            state = buffer.add(state, batch)
            return state, use(state.experience["obs"], number * jnp.arange(32))

        loop = jax.jit(lambda x: jax.lax.scan(turn, x, jnp.arange(5)), donate_argnums=0)
        return loop.lower(state).compile()

    picking = compiled(lambda obs, at: obs[at % 4, at])
    assert picking.memory_analysis().temp_size_in_bytes < 10**5
    assert jxr.find_copies(picking, state) == []
    sorting = compiled(lambda obs, at: jnp.sort(obs, 1)[0, 0])
    assert any("state.experience is built" in x for x in jxr.find_copies(sorting, state))


@pytest.mark.recent  # the pickles hold arrays of JAX 0.10.2
@pytest.mark.parametrize(
    ("form", "kind"), first_quick(((x, y) for x in ("pickle", "save") for y in BUFFERS), 3)
)
def test_what_the_first_release_saved(form, kind, tmp_path):
    """Each was given steps 0 to 7. Item 2 has the priority 25, and the queue has lost 3 steps."""
    buffer, path = BUFFERS[kind](), FIXTURES / "flashbax" / kind
    example = {"id": np.int32(0), "x": np.zeros(2, np.float32)}
    if form == "pickle":
        state = pickle.loads(path.with_suffix(".pickle").read_bytes())
    else:
        shutil.copytree(path, tmp_path / kind)
        state = buffer.adopt(jxr.load(tmp_path / kind, buffer.buffer, example))
    assert type(state) is type(buffer.init(example)) and state.current_index == 2
    assert_equal(state.experience["id"][:, 3:], ids(3, 4, 5))
    if kind == "prioritised":
        sample = buffer.sample(state, KEY)
        assert_close(sample.probabilities, np.where(sample.experience["id"][:, 0] == 2, 5, 1) / 8)
    state = buffer.add(state, {"id": ids(8), "x": np.zeros((2, 1, 2))})
    if kind == "queue":
        assert_equal(buffer.sample(state)[1].experience["id"], ids(3, 4, 5))
    else:
        starts = ids(4, 6) if kind == "prioritised" else ids(3, 4, 5, 6)
        assert firsts(buffer.sample(state, KEY).experience["id"]) == set(starts.flat)


@pytest.mark.recent
def test_the_samples_that_the_first_release_pickled():
    drawn, pair = pickle.loads((FIXTURES / "flashbax" / "samples.pickle").read_bytes())
    assert isinstance(drawn, fbx.PrioritisedTrajectoryBufferSample) and drawn.indices.shape == (8,)
    assert [x.tolist() for x in pair["experience"]] == [[7], [8]]


@pytest.mark.parametrize("length", first_quick([8, 20]))
def test_a_larger_buffer_holds_loaded_steps_from_its_first_column(length, tmp_path):
    small, large = BUFFERS["uniform"](), BUFFERS["uniform"](length)
    state = small.add(small.add(small.init(0), ids(0, 1, 2, 3, 4)), ids(5, 6, 7, 8, 9))
    jxr.save(tmp_path, small.buffer, state)
    state = large.adopt(jxr.load(tmp_path, large.buffer, 0))
    assert_equal(state.experience[:, : int(state.current_index)], ids(4, 5, 6, 7, 8, 9))
    assert not state.is_full and jax.eval_shape(large.init, 0).experience.shape == (2, length)


@pytest.mark.parametrize("stack", first_quick([False, True]))
def test_a_larger_prioritised_buffer_does_so_too(stack, tmp_path):
    small, large = (
        fbx.make_prioritised_item_buffer(size, 1, 4, priority_exponent=1) for size in (4, 8)
    )
    state = small.init(0)
    for item in range(1, 7):
        state = small.add(state, item)
    index = small.buffer.locate(state, np.arange(4))
    state = small.set_priorities(state, index, np.float32([3, 4, 5, 6]))
    jxr.save(tmp_path, small.buffer, jax.tree.map(lambda x: x[None], state) if stack else state)
    state = large.adopt(jxr.load(tmp_path, large.buffer, 0))
    state = jax.tree.map(lambda x: x[0], state) if stack else state
    assert state.experience[:, : int(state.current_index)].tolist() == [[3, 4, 5, 6]]
    assert all(chance == pytest.approx(x / 18) for x, chance in chances(large, state).items())


def test_indices_refuse_to_be_compared():
    buffer = BUFFERS["prioritised"]()
    first, second = (buffer.sample(buffer.init(0), KEY).indices for _ in range(2))
    assert first in {first} and first not in (None, "first")
    with pytest.raises(TypeError, match="not an array of integers"):
        first != second  # noqa: B015
