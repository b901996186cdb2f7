import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.pairs import first_quick

import jaxreplay as jxr
from jaxreplay._ops.segment_tree import WIDTH, SegmentTree

pytestmark = pytest.mark.varies
put = jax.jit(lambda tree, leaf, mass: tree.set((leaf, mass), largest=True))
find, root = jax.jit(SegmentTree.find), jax.jit(lambda tree: tree.root)


DEEP = 2**21  # leaves; from 2**20 + 1 on, `set` repairs the inner levels in a loop
KINDS = "sum", "min", "max"


@pytest.mark.parametrize(
    ("kind", "size"), [*itertools.product(KINDS, [1, WIDTH + 1, DEEP]), ("sum", 70_000)]
)
def test_root_and_leaves_follow_a_plain_array(kind, size):
    rng, tree, plain = np.random.default_rng(size), SegmentTree.empty(kind, size), np.zeros(size)
    for _ in range(30):
        leaf, mass = rng.integers(-1, size, 20), rng.integers(0, 50, 20).astype(np.float32)
        tree = put(tree, leaf, mass)
        for i in set(leaf) - {-1}:
            plain[i] = mass[leaf == i].max()
        least = plain[plain > 0].min(initial=np.inf)
        assert root(tree) == {"sum": plain.sum(), "min": least, "max": plain.max()}[kind]
        assert np.array_equal(tree.leaves, plain)


@pytest.mark.parametrize("size", [9, 700, 70_000, DEEP])
def test_find_inverts_the_cumulative_mass(size):
    rng, mass = np.random.default_rng(0), np.zeros(size, np.float32)
    leaf = rng.permutation(size)[:70_000]
    mass[leaf] = rng.integers(0, 4, len(leaf))
    tree = put(SegmentTree.empty("sum", size), leaf, mass[leaf])
    low = np.arange(mass.sum(), dtype=np.float32)
    found, masses = find(tree, low, 1.0, jnp.full((tree.depth, len(low)), 0.5))
    assert found.tolist() == np.repeat(np.arange(size), mass.astype(int)).tolist()
    assert masses.tolist() == mass[found].tolist()


@pytest.mark.parametrize("uniform", [0.0, 1.0])
def test_a_descent_never_enters_zero_mass(uniform):
    leaf, mass = np.array([70, 71, 300, 301]), np.float32([1e-9, 3e7, 0.1, 1e-30])
    tree = put(SegmentTree.empty("sum", 700), leaf, mass)
    edges = np.float32([-1, 0, 1e-9, 3e7, 3.1e7, np.inf])
    for span in edges[1:]:
        found, _ = find(tree, edges[:-1], span, jnp.full((tree.depth, 5), uniform))
        assert set(found.tolist()) <= set(leaf)


@pytest.mark.parametrize(
    "parts",
    first_quick(
        [
            {"delay": 37, "starts": jxr.Starts(3)},
            {},
            {"delay": 2, "storage": jxr.Compact(episode_length=10**4)},  # it lets steps go early
        ]
    ),
)
def test_a_block_of_steps_repairs_every_row_that_it_changes(parts):
    """Only a few leaves of a block are followed up the tree. Rings begin and wrap inside rows."""
    sampler = jxr.Prioritized(1.0, epsilon=0.0, normalize="buffer", initial="max_stored")
    buffer, rng = jxr.Buffer(50 * 101, 50, sampler=sampler, **parts), np.random.default_rng(0)
    state = buffer.init(jxr.Transition(0.0, 0, 0.0, 0.0, False, False))
    for turn in range(12):
        env = rng.permutation(50)[:7] if turn % 3 == 2 else None
        shape = 70, 50 if env is None else 7
        obs, ends = rng.random((2, *shape), np.float32), rng.random(shape) < 0.1
        steps = jxr.Transition(obs[0], np.zeros(shape, np.int32), obs[0], obs[1], ends, ends)
        where, priority = rng.random(shape) < rng.random((1, shape[1])), rng.integers(1, 99, shape)
        state = buffer.extend(state, steps, where, priority=priority, env=env)
        for tree, plain in zip(state.sampler, (np.sum, least, np.max), strict=False):
            rows = np.asarray(tree.bottom).reshape(-1, WIDTH)
            expected, nodes = np.apply_along_axis(plain, 1, rows), np.asarray(tree.inner)
            assert np.array_equal(np.nan_to_num(nodes[: len(rows)], posinf=0), expected)


def least(masses):
    return min(masses[masses > 0], default=0.0)
