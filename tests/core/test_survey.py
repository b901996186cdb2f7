"""The ranges and the strips of frames that `overview` and the command show."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from support.pairs import first_quick

import jaxreplay as jxr
from jaxreplay._buffer.reader import Reader
from jaxreplay._diagnose import survey
from jaxreplay.plot import overview


def filled(buffer, steps, where=None):
    example = jax.tree.map(lambda x: x[(0,) * (1 if where is None else 2)], steps)
    return buffer, buffer.extend(buffer.init(example), steps, where)


def test_ranges_are_those_of_the_steps_held(monkeypatch):
    monkeypatch.setattr(survey, "_BLOCK_STEPS", 7)
    rng = np.random.default_rng(0)
    where, numbers = rng.random((30, 3)) < [1, 0.3, 0], rng.normal(5, 9, (30, 3, 2)).round()
    held = np.concatenate([numbers[where[:, env], env][-16:] for env in range(3)])
    steps = {str(x.dtype): jnp.asarray(numbers, x) for x in (jnp.bfloat16, jnp.int8, jnp.float32)}
    steps |= {"same": np.ones((30, 3, 2)) * [3, np.nan], "empty": np.zeros((30, 3, 0))}
    steps["key"] = jax.random.split(jax.random.key(0), (30, 3))
    ranges = survey.Survey(Reader.of(*filled(jxr.Buffer(48, 3), steps, where))).ranges(2**20)
    assert {name[6:-2]: (x.values, x.remarks(len(held))) for name, x in ranges.items()} == {
        **dict.fromkeys(["bfloat16", "int8", "float32"], (f"{held.min():g} to {held.max():g}", "")),
        **dict.fromkeys(["empty", "key"], ("", "")),
        "same": ("3", "never changes, not all finite"),
    }


def test_large_leaves_are_sampled_and_small_ones_are_not():
    steps = {"large": np.arange(200)[:, None].repeat(50, 1), "rare": np.arange(200) == 123}
    large, rare = survey.Survey(Reader.of(*filled(jxr.Buffer(200), steps))).ranges(2000).values()
    assert (rare.values, rare.remarks(200)) == ("False to True", "")
    assert large.remarks(200) == "in 10 steps read" and large.low < 20 and large.high >= 180


GREY = np.random.default_rng(0).integers(256, size=(20, 32, 40, 1), dtype=np.uint8)
RGB = np.random.default_rng(1).integers(256, size=(20, 32, 40, 3), dtype=np.uint8)
LAYOUTS = {  # a leaf, and the pictures in it
    "RGB, stacked first": (np.concatenate([RGB, ~RGB], 3).transpose(0, 3, 1, 2), [RGB, ~RGB]),
    "grey": (GREY[..., 0], [GREY]),
    "grey, with a channel": (GREY, [GREY]),
    "grey, stacked last": (np.concatenate([GREY, ~GREY] * 2, 3), [GREY, ~GREY] * 2),
    "grey, stacked first": (np.stack([GREY, ~GREY] * 2, 1)[..., 0], [GREY, ~GREY] * 2),
    "RGB": (RGB, [RGB]),
    "RGB, channels first": (RGB.transpose(0, 3, 1, 2), [RGB]),
    "RGB, stacked on an axis": (np.stack([RGB, ~RGB], 1), [RGB, ~RGB]),
    "floats": (RGB / 255, [RGB]),
    "nearly black": (RGB // 64, [RGB // 64]),
}


@pytest.mark.parametrize("layout", first_quick(LAYOUTS, most=4))
def test_the_strip_shows_the_last_whole_episode(layout):
    pytest.importorskip("matplotlib")
    (leaf, pictures), time = LAYOUTS[layout], np.arange(20)
    steps = jxr.Transition(leaf, np.ones((20, 16, 14)), time, leaf, time == 9, time == 15)
    (strip,) = (x for axes in overview(*filled(jxr.Buffer(20), steps)).axes for x in axes.images)
    shown = strip.get_array().reshape(len(pictures), 33, 6, 41, 3)[:, :32, :, :40]
    expected = np.stack(pictures)[:, 10:16].swapaxes(1, 2) / 255
    np.testing.assert_allclose(shown, np.broadcast_to(expected, shown.shape), atol=1e-6)


@pytest.mark.slow
@pytest.mark.recent
@pytest.mark.devices
def test_a_black_camera_is_marked_under_sharded_and_offload():
    pytest.importorskip("matplotlib")
    steps = jax.tree.map(lambda x: x.reshape(5, 4, 32, 40, 3), {"front": RGB, "wrist": 0 * RGB})
    buffer = jxr.Sharded(jxr.Buffer(32, 4), Mesh(jax.devices()[:4], "data"))
    replay = jxr.Stateful(buffer, jax.tree.map(lambda x: x[0, 0], steps), offload=jxr.Offload())
    replay.extend(steps)
    table, front, wrist = overview(replay).axes[4:]
    texts = [x.get_text() for x in table.texts]
    assert texts[2::4] == ["0 to 255", "0"] and texts[3::4] == ["", "never changes"]
    assert front.images[0].get_array()[:32, :40].any()
    assert not wrist.images[0].get_array()[:32, :40].any()
