"""Priorities by rank.

With priorities in proportion to errors, one huge error can take over every batch. Here a step's
priority is 1 over its rank by error, so an outlier gets no more than first place.

Ranks need a sort. `rank_all` sorts the whole buffer, so call it only now and then. In between,
`update` ranks new errors against the last sort. A new step gets priority 1, as first place does.
Store it with a large error, so that the next sort does not move it down before it has been drawn.

The source is Schaul et al. 2016, sections 3.3 and 4, with `alpha=0.7` and `beta=0.5`. The paper
draws from precomputed ranges of ranks, where we draw from the priorities.
"""

import jax
import jax.numpy as jnp

import jaxreplay as jxr

buffer = jxr.Buffer(1000, sampler=jxr.Prioritized(alpha=0.7, beta=0.5, epsilon=0.0))


@jax.jit
def rank_all(state: jxr.State) -> tuple[jxr.State, jax.Array]:
    held, mask = buffer.contents(state)
    negated = jnp.where(mask, -held["error"], jnp.inf)  # so that the largest comes first
    order = negated.argsort()
    rank = 1 + jnp.arange(buffer.capacity)
    return buffer.update_priorities(state, buffer.locate(state, order), 1 / rank), negated[order]


def update(state: jxr.State, index: jxr.Index, error: float, sorted_errors: jax.Array) -> jxr.State:
    state = buffer.rewrite(state, index, {"error": abs(error)})
    rank = 1 + jnp.searchsorted(sorted_errors, -abs(error))
    return buffer.update_priorities(state, index, 1 / rank)


state = buffer.extend(buffer.init({"error": 0.0}), {"error": jnp.array([0.1, 1e6, 0.2, 3.0])})
state, sorted_errors = rank_all(state)
index, mass = buffer.locate(state, jnp.arange(4)), jnp.array([4, 1, 3, 2]) ** -0.7
assert jnp.allclose(buffer.inspect(state, index)["probability"], mass / mass.sum())

state = update(state, index[0], -5.0, sorted_errors)
assert jnp.isclose(buffer.inspect(state, index[0])["priority"], 1 / 2)
