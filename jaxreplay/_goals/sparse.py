import dataclasses

import jax
import jax.numpy as jnp

from jaxreplay._goals.callbacks import GoalFn
from jaxreplay._ring.settings import Traced, check_range, traced
from jaxreplay._ring.types import Array, PyTree, Scalar


def sparse_reward(threshold: Scalar) -> GoalFn:
    """Returns a `reward_fn` that gives 0 within the Euclidean `threshold` of the goal, else -1.

    Examples:
        >>> reward_fn = jxr.sparse_reward(0.1)
        >>> print(reward_fn(1.0, 1.05, None), reward_fn(1.0, 2.0, None))
        0.0 -1.0
    """
    check_range("threshold", threshold)
    return _SparseReward(threshold)


@traced("threshold")
@dataclasses.dataclass(frozen=True)
class _SparseReward(Traced):
    threshold: Scalar

    def __call__(self, achieved: PyTree, goal: PyTree, extras: PyTree = None) -> Array:
        return _sparse_reward(self.threshold, achieved, goal)


# Pickles of earlier releases name this function.
def _sparse_reward(
    threshold: Scalar, achieved: PyTree, goal: PyTree, extras: PyTree = None
) -> Array:
    gaps = jax.tree.map(lambda a, b: jnp.asarray(a, float) - jnp.asarray(b, float), achieved, goal)
    distance = jnp.sqrt(sum(jnp.sum(gap**2) for gap in jax.tree.leaves(gaps)))
    return jnp.where(distance <= jnp.asarray(threshold, float), jnp.float32(0), -1)
