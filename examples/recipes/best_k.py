"""Keeping the best k.

Prioritized Level Replay stores levels of a game in place of steps, and keeps the k that score
highest. Once the buffer is full, a new level replaces the worst one if it is better. Finding that
reads all k scores, which is cheap for thousands of levels.

The source is JaxUED's `level_sampler.py`. It replaces the level that is least likely to be drawn,
which depends both on its score and on how long ago it was played. To draw by rank as it does, see
ranks.py.
"""

import jax
import jax.numpy as jnp
from toy import key

import jaxreplay as jxr

buffer = jxr.Buffer(5)


def offer(state: jxr.State, level: dict[str, jax.Array]) -> tuple[jxr.State, None]:
    held, mask = buffer.contents(state)
    worst, is_full = held["score"].argmin(), mask.all()
    is_better = is_full & (level["score"] > held["score"][worst])
    state = buffer.rewrite(state, buffer.locate(state, worst), level, where=is_better)
    return buffer.add(state, level, where=~is_full), None


levels = {"seed": jnp.arange(100), "score": jax.random.normal(key, (100,))}
state, _ = jax.lax.scan(offer, buffer.init({"seed": 0, "score": 0.0}), levels)
best = levels["score"].argsort()[-5:]
assert set(buffer.contents(state)[0]["seed"].tolist()) == set(best.tolist())
