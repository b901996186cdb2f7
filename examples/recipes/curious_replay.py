"""Curious Replay: a priority for every step of a sequence.

Curious Replay makes a world model train on steps that it has rarely seen or predicts badly. Every
step that was trained on gets the priority `c * beta**visits + (loss + epsilon)**alpha`, where
`visits` counts the updates that it took part in. That formula has its own exponent, so the
sampler's is 1. A step that lies in two rows of one batch counts one visit.

A sequence is drawn by the priority of its *last* step, so that new steps are trained on at once. To
get that, the view has a length of 1, and the 63 steps before the drawn one are its burn-in. A
ring's oldest 63 steps have too few steps before them, so their sequences are partly masked. The
authors' code does not draw those.

Source: the classes `CuriousReplay` and `BasePrioritizedReverb` of the authors' DreamerV3, in a
public copy. The constants are yours to choose.
"""

import jax.numpy as jnp
from toy import filled, key, time

import jaxreplay as jxr

view = jxr.Sequence(1, burn_in=63, cross_episodes=True)
buffer = jxr.Buffer(10_000, sampler=jxr.Prioritized(1.0, 0.0, 0.0), view=view)
is_new = time == 399
visits = jnp.where(is_new, 0, 30)
state = filled(buffer, {"time": time, "visits": visits}, priority=jnp.where(is_new, 1e5, 1.0))

batch = buffer.sample(state, key, 16)
window = batch.index[:, None].shift(jnp.arange(-63, 1))
visits, loss = batch.data["visits"] + 1, jnp.zeros((16, 64))
state = buffer.rewrite(state, window, {"visits": visits}, batch.mask)
priority = 1e4 * 0.7**visits + (loss + 0.01) ** 0.7
state = buffer.update_priorities(state, window, priority, batch.mask)
assert (batch.data["time"][:, -1] == 399).sum() >= 15  # sequences end at the new step
assert jnp.isclose(buffer.inspect(state, buffer.locate(state, -1))["priority"], 7000.04)
