"""Diffusion Policy's windows.

Diffusion Policy trains on windows of `horizon` actions, with the observations of the first
`n_obs_steps` of them. A window may begin up to `pad_before` steps before its episode, and end up to
`pad_after` steps after it. The first or last step is repeated there. The defaults below are the
authors' own for learning from images.

Here the drawn step is the newest observation, so the `pad_before` steps before it are a burn-in.
`Starts` leaves out the steps whose windows would need more padding than `pad_after`. With a short
horizon, the newest observation may itself be padding, so the recipe repeats each episode's last
step as often as that takes. An epoch then has exactly the source's windows. Its sampler returns no
mask, so weight each row by `batch.weight` alone, to train on the padding as it does. If you draw
while episodes are still being recorded, also set `delay=horizon`, or the newest windows are padded
where their episode will go on.

Source: `common/sampler.py` and `config/` in `real-stanford/diffusion_policy`.
"""

import operator
from collections.abc import Iterable

import jax
import numpy as np
from toy_camera import filled

import jaxreplay as jxr


def diffusion_policy(
    episodes: Iterable[jxr.Transition],
    horizon: int = 16,
    n_obs_steps: int = 2,
    n_action_steps: int = 8,
) -> jxr.Stateful:
    pad_before, pad_after = n_obs_steps - 1, n_action_steps - 1
    view = {
        "seen": jxr.Select("obs", jxr.Sequence(1, burn_in=pad_before)),
        "chunk": jxr.Select("action", jxr.Sequence(horizon - pad_before, burn_in=pad_before)),
    }
    real = horizon - pad_before - pad_after  # steps that a window needs, from the drawn one on

    def padded(episode: jxr.Transition) -> jxr.Transition:
        length = len(episode.reward)
        rows = np.minimum(np.arange(length + max(1 - real, 0)), length - 1)
        return jax.tree.map(lambda x: x[rows], episode)._replace(
            terminated=rows < 0, truncated=rows < 0
        )

    buffer = jxr.Buffer(1000, view=view, starts=jxr.Starts(length=max(real, 1)))
    return jxr.Stateful.from_episodes(map(padded, episodes), buffer)


for horizon, n_action_steps in (16, 8), (4, 4), (8, 8):
    (batch,) = diffusion_policy(filled().episodes(), horizon, 2, n_action_steps).epoch(64)
    data = jax.tree.map(operator.itemgetter(batch.weight > 0), batch.data)
    windows = [
        np.clip(first + start + np.arange(horizon), first, first + 19).tolist()
        for first in (0, 20, 40)
        for start in range(-1, 20 - horizon + n_action_steps)
    ]
    assert sorted(data["chunk"].action[..., 0].tolist()) == windows
    assert (data["seen"].obs["state"][..., 0] == data["chunk"].action[:, :2, 0]).all()
