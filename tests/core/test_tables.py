"""The operations whose code differs between platforms: tables, above all."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay._ops.arrays import last_of_each
from jaxreplay._ops.search import split_rank
from jaxreplay._ops.table import Table

pytestmark = pytest.mark.varies

ROWS = {
    "one flag": [(bool, ())],
    "narrow floats": [(np.float32, (2,)), (np.complex64, (3,))],
    "floats with flags and an integer": [(np.float32, (63,)), (bool, (2,)), (np.int32, ())],
    "wide floats": [(np.float32, (244,))],
    "an odd number of floats": [(np.float32, (17,))],
    "an even number of floats": [(np.float32, (42,))],
    "odd floats that fill a line": [(np.float32, (127,))],
    "two leaves that are read in pairs": [(np.float32, (27,)), (np.float32, (3,))],
    "two such leaves with an odd sum": [(np.float32, (27,)), (np.float32, (4,))],
    "two leaves that divide a line": [(np.float32, (7,)), (np.float32, ())],
    "odd halves": [(np.float16, (11,))],
    "halves": [(np.float16, (7,))],
    "words": [(np.int8, (5,)), (np.uint16, (3,)), (np.int32, (2, 2)), (bool, ())],
    "a small image": [(np.uint8, (25, 25, 3))],
    "an image": [(np.uint8, (84, 84))],
    "an image of flags": [(bool, (32, 32))],
}


@pytest.mark.parametrize("name", ROWS)
def test_a_table_is_a_plain_array(name):
    rng, index = np.random.default_rng(0), np.int32([[69, 0, -1], [1, 35, 2]])

    def noise(dtype, shape):
        raw = rng.integers(0, 2 if dtype is bool else 256, (6, np.zeros(shape, dtype).nbytes))
        return raw.astype(np.uint8).view(dtype).reshape(2, 3, *shape)

    @jax.jit
    def written(leaves):
        table = Table.empty(70, [x[0, 0] for x in leaves]).write(index, leaves)
        return table.read(jnp.arange(70))

    leaves = [noise(*leaf) for leaf in ROWS[name]]
    for leaf, back in zip(leaves, written(leaves), strict=True):
        plain = np.zeros((71, *leaf.shape[2:]), leaf.dtype)
        plain[index] = leaf
        assert (back.dtype, np.asarray(back).tobytes()) == (leaf.dtype, plain[:70].tobytes())


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_padding_adds_at_most_a_quarter(dtype):
    for size in (1, 2, 4, 7, 17, 65, 129, 244, 420, 1025, 1660, 7056):
        obs = np.zeros(size, dtype)
        step = jxr.Transition(obs, np.int32(0), np.float32(0), obs, np.False_, np.False_)
        state = jax.eval_shape(jxr.Buffer(2**16).init, step)
        held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
        assert held <= 1.25 * 2**16 * sum(x.nbytes for x in jax.tree.leaves(step)), size


@pytest.mark.parametrize(("each", "tables"), [(None, 3), (jxr.NStep(2, 0.9), 5)])
def test_narrow_floats_share_a_row_only_if_the_view_reads_whole_steps(each, tables):
    step = jxr.Transition(np.zeros(17), np.zeros(6), 0.0, np.zeros(17), False, False)
    state = jax.eval_shape(jxr.Buffer(8, view=jxr.Sequence(3, each=each)).init, step)
    assert len(state.storage.tables) == tables


def test_only_the_last_of_equal_indices_is_left():
    """A CPU's scatter keeps the last in any case, so no test of `rewrite` can tell."""
    assert last_of_each(jnp.array([3, 0, 3, -1, 5, 0, 3])).tolist() == [-1, -1, -1, -1, 5, 0, 3]


@pytest.mark.parametrize(("envs", "least"), [(70, 0), (5000, 0), (70, 2)])
def test_every_rank_finds_its_ring(envs, least):
    counts = np.random.default_rng(0).integers(least, 3, envs, np.int32)  # all equal from 2
    group, rank = jax.jit(split_rank)(np.arange(counts.sum(), dtype=np.int32), counts)
    expected = [(env, i) for env, count in enumerate(counts) for i in range(count)]
    assert list(zip(group.tolist(), rank.tolist(), strict=True)) == expected
