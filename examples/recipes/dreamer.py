"""DreamerV3: fresh sequences first, and latents that are written back.

DreamerV3 trains on sequences of 65 steps, which run through episode ends. Its replay does two more
things:

- It stores the world model's latent state with each step. A sequence's first step only supplies the
  latent to start from. After an update, the new latents of the other 64 steps are written back.
- It trains on new steps before old ones. Each environment's steps are cut into *fresh* sequences
  that do not overlap. A batch takes the oldest fresh sequences that have not been used yet, and
  uniform draws fill the rest of it.

The latents are large, so a second view reads them at the first step only. Environments may advance
at different speeds, so `added` and `taken` count for each one. We take fresh sequences from the
environments in turn, where Dreamer takes them in the order in which they were completed. Source:
`embodied/core/replay.py` and `dreamerv3/agent.py` in `danijar/dreamerv3`.
"""

import jax
import jax.numpy as jnp
from toy import key, time

import jaxreplay as jxr

envs, length, rows = 4, 1 + 64, 16
view = {
    "steps": jxr.Select("obs", jxr.Sequence(length, cross_episodes=True)),  # all but the latent
    "first": jxr.Select("latent"),
}
buffer = jxr.Buffer(10_000, envs, view=view, starts=jxr.Starts(length=length))
grid = 1000 * jnp.arange(envs) + time[:140, None]  # [time, envs]
rollout = {"obs": grid, "latent": jnp.zeros((140, envs, 8))}
added = jnp.array([140, 70, 30, 140])
state = buffer.init({"obs": 0, "latent": jnp.zeros(8)})
state = buffer.extend(state, rollout, where=time[:140, None] < added)


def fresh_first(
    buffer: jxr.Buffer,
    state: jxr.State,
    key: jax.Array,
    added: jax.Array,
    taken: jax.Array,
    ring_length: int = 10_000 // envs,
) -> tuple[jxr.Batch, jax.Array]:
    """For each environment, `added` counts its steps and `taken` its used fresh sequences."""
    overwritten = added - ring_length
    taken = jnp.maximum(taken, (overwritten + length - 1) // length)  # skip those that are lost
    turn, env = jnp.divmod(jnp.arange(rows * envs), envs)
    back = added[env] - (taken[env] + turn) * length  # from the ring's end to a sequence's start
    chosen = jnp.argsort(back < length, stable=True)[:rows]  # complete sequences come first
    env, back = env[chosen], back[chosen]
    is_fresh = back >= length
    fresh, uniform = buffer.locate(state, -back, env), buffer.sample(state, key, rows, view=None)
    index = jax.tree.map(lambda a, b: jnp.where(is_fresh, a, b), fresh, uniform.index)
    return buffer.read(state, index), taken.at[env].add(is_fresh.astype(int))


batch, taken = fresh_first(buffer, state, key, added, taken=jnp.zeros(envs, int))
latents = batch.data["first"]["latent"][:, None] + jnp.ones((rows, 64, 8))  # your world model's
state = buffer.rewrite(
    state, batch.index[:, None].shift(jnp.arange(1, length)), {"latent": latents}
)
assert batch.data["steps"]["obs"][:5, 0].tolist() == [0, 1000, 3000, 65, 3065]
assert taken.tolist() == [2, 1, 0, 2] and batch.mask["steps"].all()
assert (buffer.read(state, batch.index.shift(64)).data["first"]["latent"] == 1).all()
