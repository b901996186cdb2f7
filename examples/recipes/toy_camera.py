"""Made-up steps with images, for the recipes: three episodes of 20.

Every leaf holds its step's number, so that an `assert` can tell which steps were read.
"""

from typing import Any

import jax
import numpy as np

import jaxreplay as jxr


def observe(number: Any) -> dict[str, Any]:
    image = np.ones((8, 8, 3), np.uint8) * number.astype(np.uint8)[:, None, None, None]
    return {"image": image, "state": np.float32(number[:, None] * [1, -1])}


time = np.arange(60)
action, reward = np.float32(time[:, None]), np.float32(time)
terminated, truncated = time == 19, np.isin(time, [39, 59])
steps = jxr.Transition(observe(time), action, reward, observe(time + 1), terminated, truncated)


def filled(steps: jxr.Transition = steps, **parts: Any) -> jxr.Stateful:
    replay = jxr.Stateful(jxr.Buffer(1000, **parts), jax.tree.map(lambda x: x[0], steps))
    replay.extend(steps)
    return replay
