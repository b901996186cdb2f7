import dataclasses

import jax
import jax.numpy as jnp

from jaxreplay._arrays import put, take
from jaxreplay._config import traced
from jaxreplay._ring import Ring, Write
from jaxreplay._spec import named_leaves
from jaxreplay._storage.base import Pool, Storage
from jaxreplay._types import Array, PyTree


@traced()
@dataclasses.dataclass(frozen=True)
class Dense(Storage):
    """One array `[slots, ...]` for each leaf."""

    def init(self, step: PyTree, ring: Ring) -> PyTree:
        return jax.tree.map(lambda x: jnp.zeros((ring.num_slots, *x.shape), x.dtype), step)

    def write(self, state: PyTree, steps: PyTree, write: Write) -> PyTree:
        return jax.tree.map(lambda column, rows: put(column, write.slot, rows), state, steps)

    def read(self, state: PyTree, ring: Ring, slot: Array) -> PyTree:
        return jax.tree.map(lambda column: take(column, slot), state)

    def truncate(self, state: PyTree, slot: Array) -> PyTree:
        return state._replace(truncated=put(state.truncated, slot, True))

    def export(self, state: PyTree, ring: Ring) -> tuple[dict[str, Array], dict[str, Pool]]:
        return named_leaves(state), {}

    def restore(self, step: PyTree, columns: dict[str, Array], pools: dict[str, Array]) -> PyTree:
        return jax.tree.unflatten(jax.tree.structure(step), map(columns.get, named_leaves(step)))
