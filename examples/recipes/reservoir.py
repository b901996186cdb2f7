"""A reservoir: an even sample of all steps so far.

A ring forgets everything old. A reservoir instead holds an even sample of all steps so far, as
continual learning and Neural Fictitious Self-Play need. Once it is full, step number t picks a
random place from 0 to t. If the buffer has that place, the step replaces what is there; otherwise
it is dropped.

The held steps are then no longer in order, so store dicts and use no view. Source:
`ReservoirBuffer` in OpenSpiel 2.0's `nfsp.py`, which takes one step at a time.
"""

import jax
import jax.numpy as jnp
from toy import key

import jaxreplay as jxr

buffer = jxr.Buffer(10)


def offer(state: jxr.State, steps: dict[str, jax.Array], seen: int, key: jax.Array) -> jxr.State:
    """`steps` is a dict of leaves `[n, ...]`, and `seen` counts those that came before."""
    number = seen + jnp.arange(len(steps["obs"]))
    state = buffer.extend(state, steps, where=number < buffer.capacity)
    place = jax.random.randint(key, number.shape, 0, number + 1)
    return buffer.rewrite(state, buffer.locate(state, place), steps, number >= buffer.capacity)


def held_of_40(key: jax.Array) -> jax.Array:
    state = buffer.init({"obs": 0})
    for seen in range(0, 40, 8):
        state = offer(state, {"obs": seen + jnp.arange(8)}, seen, jax.random.fold_in(key, seen))
    return buffer.contents(state)[0]["obs"]


held = jax.vmap(held_of_40)(jax.random.split(key, 4000))
assert jnp.allclose(jnp.bincount(held.ravel()) / 4000, 10 / 40, atol=0.03)
