"""IMPALA: a queue of rollouts.

IMPALA learns from each step only once, so it needs a queue. Actors add short rollouts, called
*unrolls*, while there is room, and the learner takes them out oldest first. IMPALA has one queue
for all actors, so a fast actor fills more of a batch. Here each ring gives one unroll to every
batch. Source: DeepMind's `experiment.py`, in a public copy.
"""

import jax.numpy as jnp

import jaxreplay as jxr

queue = jxr.Buffer(4 * 80, num_envs=4)
unrolls = jnp.arange(5 * 20 * 4).reshape(5, 20, 4)
state = queue.init(0)
for unroll in unrolls:  # the fifth finds no room
    state = queue.extend(state, unroll, where=jnp.full((20, 4), queue.can_add(state, 20)))

for unroll in unrolls[:4]:
    state, batch, mask = queue.pop(state, 20)
    assert mask.all() and (batch == unroll).all()
assert queue.size(state) == 0
