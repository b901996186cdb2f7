"""TD7 and MR.Q: priorities with a floor, and no weights.

Both agents draw a step in proportion to `max(|error|, 1)**0.4`, so all steps with small errors are
equally likely. Neither uses importance weights, which here is `beta=0`.

They differ in the priority of a new step. MR.Q gives it the largest priority ever seen, which is
`initial="max_seen"`. TD7 does the same, but whenever it updates its target networks, it resets that
value to the largest priority now in the buffer. Our `"max_stored"` does so at every add.

MR.Q reads one buffer in two ways: 3-step returns for its critics, and sequences of 5 for its
encoder. It draws separate batches for the two, and so does the recipe. It never draws a step that
lies within 5 steps of a time limit. We draw it, with a shorter window.

Sources: `buffer.py` and `TD7.py` in `sfujim/TD7`; `buffer.py` and `MRQ.py` in
`facebookresearch/MRQ`.
"""

import jax
import jax.numpy as jnp
from toy import filled, key, steps

import jaxreplay as jxr

for initial, n, of_new in ("max_stored", 1, 1.0), ("max_seen", 3, 32.0):  # TD7, then MR.Q
    lap = jxr.Prioritized(alpha=0.4, beta=0.0, epsilon=0.0, stratified=False, initial=initial)
    buffer = jxr.Buffer(10_000, sampler=lap, view=jxr.NStep(n, gamma=0.99))
    batch = buffer.sample(state := filled(buffer), key, 256)
    for td_errors in jnp.full((256, 2), 32.0), jnp.zeros((256, 2)):  # of both critics
        state = buffer.update_priorities(state, batch.index, jnp.maximum(abs(td_errors).max(1), 1))

    state = buffer.add(state, jax.tree.map(lambda x: x[0], steps))
    assert jnp.isclose(buffer.inspect(state, buffer.locate(state, -1))["priority"], of_new)
    assert (buffer.sample(state, key, 256).weight == 1).all()

for_encoder = buffer.sample(state, key, 256, view=jxr.Sequence(5))
