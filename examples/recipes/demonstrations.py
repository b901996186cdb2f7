"""RLPD and DQfD: recorded steps beside new ones.

Both agents learn from recorded steps together with their own, so each is a `Mixture` of two
buffers. docs/recorded.md shows how to fill the one for the demonstrations, and how to mix in a
Python loop.

RLPD draws uniformly, and alternates recorded and new steps row by row. It makes many updates per
step, so this draws 20 batches in one call. `examples/offline_to_online.py` is a whole agent.
Source: `train_finetuning.py` in `ikostrikov/rlpd`.

DQfD never overwrites its demonstrations. It gives them a larger `epsilon`, the constant that is
added to every priority, so they are still drawn once their errors are small. Their rows also get a
margin loss, and `source` says which rows those are. It learns from both the 1-step and the 10-step
return of each drawn step, so the view is a dict of the two.

DQfD draws from demonstrations and its own steps by one set of priorities, so their shares of a
batch drift. Here the shares are fixed, and the 25% is our choice. Source: Hester et al. 2018, with
its supplement.
"""

import jax.numpy as jnp
from toy import chances, filled, key

import jaxreplay as jxr

buffer = jxr.Buffer(10_000, view=jxr.NStep(1, gamma=0.99))
mixture = jxr.Mixture({"demos": buffer, "online": buffer}, {"demos": 0.5, "online": 0.5})
batches = mixture.sample({"demos": filled(buffer), "online": filled(buffer)}, key, (20, 256))
assert (mixture.source(batches.index) == jnp.arange(256) % 2).all()


view = {
    "short": jxr.NStep(1, gamma=0.99),
    "long": jxr.Select(["reward", "discount", "next_obs"], jxr.NStep(10, gamma=0.99)),
}
buffers = {
    name: jxr.Buffer(10_000, sampler=jxr.Prioritized(0.4, 0.6, epsilon), view=view)
    for name, epsilon in {"demos": 1.0, "online": 0.001}.items()
}
mixture = jxr.Mixture(buffers, {"demos": 0.25, "online": 0.75})
states = {name: filled(buffer) for name, buffer in buffers.items()}
batch = mixture.sample(states, key, 32)
is_demo = mixture.source(batch.index) == 0
states = mixture.update_priorities(states, batch.index, jnp.zeros(32))

demos, online = (chances(buffers[name], states[name]) for name in buffers)
now, later = batch.data["short"].obs[:, 0], batch.data["long"].next_obs[:, 0]
assert is_demo.sum() == 8 and (later - now == jnp.minimum(10, 100 - now % 100)).all()
assert demos.min() / demos.max() > 0.75 and online.min() / online.max() < 0.07  # once learnt
