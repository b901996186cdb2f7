"""LeRobot's `delta_timestamps`, as a dict of views.

LeRobot gives each key a list of times, in seconds from the drawn frame. A time outside the episode
gives the episode's nearest frame, and is marked in `<key>_is_pad`. `Sequence` pads in the same way,
and its mask is the opposite of that mark.

A `Sequence` has no gaps and always includes the drawn step. So the recipe reads the shortest such
window around each key's times, and then picks from it. Unlike LeRobot, it thus also reads the
frames between times that lie far apart. It rounds each time to a frame, where LeRobot refuses a
time that is not close to one. And it returns only the keys that you list.

Source: `dataset_reader.py` and `feature_utils.py` in `src/lerobot/datasets` of
`huggingface/lerobot`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from toy_camera import filled, steps

import jaxreplay as jxr

fps = 10
delta_timestamps = {
    "observation.images.top": [-0.1, 0.0],
    "observation.state": [-0.4, -0.2, 0.0],
    "action": [0.0, 0.1, 0.2, 0.3],
}
view, positions = {}, {}
for name, seconds in delta_timestamps.items():
    offsets = [round(second * fps) for second in seconds]
    before, after = -min(0, *offsets), max(0, *offsets)
    path = "step.action" if name == "action" else f"obs.{name}"
    view[name] = jxr.Select(path, jxr.Sequence(1 + after, burn_in=before))
    positions[name] = before + np.array(offsets)


def as_lerobot(batch: jxr.Batch) -> dict[str, jax.Array]:
    items = {}
    for name, wanted in positions.items():
        [leaf] = jax.tree.leaves(batch.data[name])
        time_axis = batch.weight.ndim
        items[name] = jnp.take(leaf, wanted, time_axis)
        items[f"{name}_is_pad"] = ~jnp.take(batch.mask[name], wanted, time_axis)
    return items


obs = {"observation.images.top": steps.obs["image"], "observation.state": steps.obs["state"]}
replay = filled(steps._replace(obs=obs, next_obs=None), view=view)
items = as_lerobot(replay.read(replay.locate([22, 38])))  # or sample
assert items["observation.images.top"].shape == (2, 2, 8, 8, 3)
assert items["observation.state"][0, :, 0].tolist() == [20, 20, 22]
assert items["observation.state_is_pad"][0].tolist() == [True, False, False]
assert items["action"][1, :, 0].tolist() == [38, 39, 39, 39]
assert items["action_is_pad"][1].tolist() == [False, False, True, True]
assert as_lerobot(replay.sample((5, 3)))["action"].shape == (5, 3, 4, 1)
