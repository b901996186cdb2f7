"""What commit eea02d7 pickled and saved.

Each `Stateful` got steps 0 to 34, drew a batch and updated it. It was then pickled and saved, and
`BATCHES` holds the leaves of the three batches that it drew next.
"""

import pickle

import jax
import numpy as np
import pytest
import zstandard
from support import released
from support.history import EXAMPLE, KEY, assert_close, assert_equal, stack
from support.paths import FIXTURES

import jaxreplay as jxr

pytestmark = [pytest.mark.recent, pytest.mark.devices]  # an older JAX may not read its pickles
FOLDER = FIXTURES / "v4"
STATEFUL, STATES, OTHERS = pickle.loads(zstandard.decompress((FOLDER / "pickles.zst").read_bytes()))
BATCHES = {name: batches for name, (_, batches) in STATEFUL.items()}
STEPS = {
    "robot": released.robot_step,
    "own_goals": released.flat_step,
    "column": released.column_step,
    "enums": released.enum_step,
    "sharded": lambda number: stack([released.flat_step(number + x) for x in (0, 100)]),
}


def check_it_goes_on(replay, name):
    for expected in BATCHES[name]:
        batch = replay.sample(4, timeout=0)
        assert_close(jax.tree.leaves((batch.data, batch.weight, batch.mask)), expected)
    if name == "robot":
        with pytest.raises(TimeoutError):  # its rate limit's counts came too
            replay.sample(4, timeout=0)
    replay.add(STEPS[name](35))
    assert_close(replay.contents()[0], stack([STEPS[name](number) for number in range(4, 36)]))


@pytest.mark.parametrize(
    "name", ["robot", *(pytest.param(x, marks=pytest.mark.slow) for x in list(STEPS)[1:])]
)
def test_a_pickled_stateful(name):
    replay = pickle.loads(STATEFUL[name][0])
    check_it_goes_on(replay, name)
    if name == "column":
        assert replay.sample(1).weight.devices() == {jax.devices()[2]}
        assert replay.heads().devices() == {jax.devices()[1]}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["robot", "enums", "sharded"])
def test_a_new_pickle_names_nothing_private(name):
    again = pickle.dumps(pickle.loads(STATEFUL[name][0]))
    assert b"jaxreplay._" not in again
    check_it_goes_on(pickle.loads(again), name)


def test_a_saved_stateful():
    assert jxr.Stateful.open(FOLDER / "robot").buffer.sampler.beta == 1
    replay = jxr.Stateful(released.ROBOT, released.robot_step(0), **released.ROBOTS_OPTIONS)
    replay.load(FOLDER / "robot")
    check_it_goes_on(replay, "robot")


@pytest.mark.slow
@pytest.mark.parametrize("name", STATES)
def test_a_pickled_state(name):
    buffer, state, batch = pickle.loads(STATES[name])
    drawn = buffer.sample(state, KEY, 4)
    if buffer.hindsight:  # that commit bootstrapped from ends that the goal does not explain
        assert (drawn.data.discount <= batch.data.discount).all()
        drawn = drawn._replace(data=drawn.data._replace(discount=batch.data.discount))
    assert_close(drawn, batch)
    assert buffer.read(state, batch.index).mask.any()
    later = buffer.add(state, EXAMPLE, env=0)
    assert buffer.stats(later).steps_added == buffer.stats(state).steps_added + 1


@pytest.mark.slow
def test_flashbaxs_buffer_and_a_mixture():
    buffer, state, sample, mixture = pickle.loads(OTHERS)
    assert_equal(buffer.sample(state, KEY).experience, sample.experience)
    state = buffer.set_priorities(state, sample.indices, np.ones(4))
    assert buffer.can_sample(buffer.add(state, {"x": np.zeros((2, 2), int)}))
    assert mixture == jxr.Mixture({"a": jxr.Buffer(8)}, {"a": 1})
