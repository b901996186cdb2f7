"""`Select` and dicts of views beside the other features. The contract suite checks their rows."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.history import COMPACT, EXAMPLE, KEY, Source, assert_equal, hindsight
from support.pairs import first_quick
from support.parts import SEVERAL

import jaxreplay as jxr
from jaxreplay._offload import runs

STEPS = Source(2, skip=0, jump=0).block(16)[0]
CHUNKS = {
    "seen": jxr.Select("obs", jxr.Sequence(1, burn_in=1)),
    "chunk": jxr.Select("action", jxr.Sequence(6)),
}


def filled(buffer):
    return buffer.extend(buffer.init(EXAMPLE), STEPS)


ROBOT = {
    "observation.images.top": 1,
    "observation.state": 2,
    "action": 3,
    "action.is_pad": 4,
    "more": ({"state": 5}, 6),
}


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ("observation.state", [2]),
        ("observation", [1, 2]),
        (["observation.images", "action"], [1, 3]),
        ("state", [5]),
        ("more.1", [6]),
        (0, [5]),
        (np.int64(1), [6]),
        ("step.more.0", [5]),
    ],
)
def test_what_a_name_matches(fields, kept):
    buffer = jxr.Buffer(2, view=jxr.Select(fields))
    data = buffer.sample(buffer.add(buffer.init(ROBOT), ROBOT), KEY, 1).data
    assert sorted(int(x[0]) for x in jax.tree.leaves(data)) == kept
    assert data.keys() == ROBOT.keys() and (data["more"] is None) == (kept[0] < 5)


def test_a_path_after_step_is_no_key_deeper_down():
    step = {"action": 1, "extras": {"action": 2}}
    buffer = jxr.Buffer(2, view=jxr.Select("step.action"))
    data = buffer.sample(buffer.add(buffer.init(step), step), KEY, 1).data
    assert data["action"] == 1 and data["extras"] is None


def test_a_mixture_whose_members_differ_in_what_is_left_out():
    buffer, steps = jxr.Buffer(2, view=jxr.Select("x")), {"a": {"x": 1, "y": 0}, "b": {"x": 2}}
    states = {name: buffer.add(buffer.init(step), step) for name, step in steps.items()}
    mixture = jxr.Mixture(dict.fromkeys(steps, buffer), dict.fromkeys(steps, 1))
    assert mixture.sample(states, KEY, 2).data["x"].tolist() == [1, 2]


def sample_with(view):
    buffer = jxr.Buffer(32, 2, view=view)
    return jax.eval_shape(lambda: buffer.sample(buffer.init(EXAMPLE), KEY, 1))


REFUSED = {
    r"names 'obs.fra', but there is only obs.achieved_goal, ": lambda: sample_with(
        jxr.Select("obs.fra")
    ),
    "names 'terminated', but.*discount": lambda: sample_with(
        jxr.Select("terminated", jxr.NStep(2, 0.9))
    ),
    r"In view\['b'\]: Select of NStep names 'rewrad'": lambda: jxr.Buffer(
        32, view={"a": None, "b": jxr.Select("rewrad", jxr.NStep(2, 0.9, random=True))}
    ).init(EXAMPLE),
    "fields must be a name or a list.*got {": lambda: jxr.Select({"obs": "image"}),
    "pass one view's mask": lambda: jxr.sequence_priority(np.ones(2), {"a": np.ones(2)}),
    "at least one name": lambda: jxr.Select([]),
    "fields must be a name": lambda: jxr.Select(jxr.Sequence(2)),
    "Select's view must be": lambda: jxr.Select("obs", "action"),
    "put a Select into each entry": lambda: jxr.Select("obs", CHUNKS),
    "do not nest": lambda: sample_with({"a": CHUNKS}),
    "Sequence needs episodes": lambda: jxr.Buffer(8).sample(
        jxr.Buffer(8).init(EXAMPLE), KEY, 1, view={"a": None} | CHUNKS
    ),
    "needs an entry": lambda: sample_with({}),
    r"view\['a'\] must be": lambda: sample_with({"a": "obs"}),
    "longer than each environment's ring": lambda: sample_with({"a": None, "b": jxr.Sequence(99)}),
    "Hindsight cannot relabel": lambda: jxr.Buffer(
        8, hindsight=hindsight(), view={"a": jxr.Sequence(2, cross_episodes=True)}
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_refused(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message]()


def test_a_buffer_with_a_dict_is_a_value():
    first, second = (jxr.Buffer(32, view=x) for x in (CHUNKS, dict(reversed(CHUNKS.items()))))
    assert first == second == pickle.loads(pickle.dumps(first)) and hash(first) == hash(second)
    assert first.view == CHUNKS and dataclasses.replace(first, delay=0) == first
    assert first != jxr.Buffer(32, view={"seen": CHUNKS["seen"]})


def test_under_vmap_with_traced_settings():
    state = filled(buffer := jxr.Buffer(32, 2, track_episodes=True))

    def draw(gamma, select):
        view = jxr.NStep(4, gamma, random=True)
        view = {"a": jxr.Select("reward", view), "b": None} if select else view
        return buffer.sample(state, KEY, (2, 4), view=view).data

    selected, whole = (jax.vmap(draw, (0, None))(jnp.array([0.5, 0.9]), x) for x in (True, False))
    assert_equal((selected["a"].reward, selected["b"].action), (whole.reward, whole.action))


@pytest.mark.slow
@pytest.mark.parametrize("shares", [{"a": 1.0, "b": 1.0}, None])
def test_in_a_mixture(shares):
    def draw(view):
        buffer = jxr.Buffer(32, 2, view=view)
        mixture = jxr.Mixture({"a": buffer, "b": buffer}, {"a": 1, "b": 1})
        states = {"a": filled(buffer), "b": buffer.init(EXAMPLE)}
        return mixture.sample(states, KEY, 16, shares=shares)

    both, one = draw(CHUNKS), draw(jxr.Sequence(6))
    assert_equal((both.data["chunk"].action, both.mask["chunk"]), (one.data.action, one.mask))
    assert 0 < both.mask["seen"][:, 1].sum() < 16


@pytest.mark.recent
@pytest.mark.devices
@pytest.mark.slow
def test_on_a_sharded_buffer():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "data")
    state = filled(buffer := jxr.Sharded(jxr.Buffer(32, 2, view=CHUNKS, storage=COMPACT), mesh))
    batch = buffer.sample(state, KEY, 8)
    whole = buffer.read(state, batch.index, view=jxr.Sequence(6))
    assert_equal((batch.data["chunk"].action, batch.mask["chunk"]), (whole.data.action, whole.mask))
    assert_equal(buffer.read(state, batch.index[::-1]).data, jax.tree.map(np.flipud, batch.data))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_with_offload_prefetch_and_a_checkpoint(tmp_path):
    buffer = jxr.Buffer(32, 2, view=SEVERAL, storage=COMPACT, hindsight=hindsight())
    plain, offloaded, resumed = (
        jxr.Stateful(buffer, EXAMPLE, prefetch=2, offload=x, check=False)
        for x in (None, *[jxr.Offload(fields="obs.frames")] * 2)
    )
    for replay in plain, offloaded:
        replay.extend(STEPS)
    assert_equal(plain.sample(8), offloaded.sample(8))
    for replay in plain, offloaded:
        replay.extend(STEPS)  # so the batches that were drawn ahead differ from new ones
    offloaded.save(tmp_path)
    resumed.load(tmp_path)
    copied = pickle.loads(pickle.dumps(resumed))
    for _ in range(3):
        assert_equal([resumed.sample(8), copied.sample(8)], [plain.sample(8)] * 2)


@pytest.mark.parametrize("folder", first_quick([True, False]))
def test_offload_decodes_only_what_is_selected(folder, tmp_path, monkeypatch):
    frames = np.random.default_rng(0).integers(256, size=(65, 40_000), dtype=np.uint8)
    time = np.arange(64)
    steps = jxr.Transition(frames[:-1], time, 1.0 * time, frames[1:], time < 0, time % 32 == 31)
    offload = jxr.Offload(tmp_path if folder else None)
    example = jax.tree.map(lambda x: x[0], steps)
    replay = jxr.Stateful(jxr.Buffer(64, view=CHUNKS), example, offload=offload, check=False)
    replay.extend(steps)
    decoded, compressed = [], runs.Compressed.__new__
    monkeypatch.setattr(
        runs.Compressed, "__new__", lambda *x: decoded.append(x) or compressed(*x), raising=False
    )
    monkeypatch.setattr(runs, "_BYTES_A_THREAD", 40_000)

    batch = jax.device_get(replay.sample(8))
    now = batch.data["chunk"].action[:, 0]
    shown = np.stack([now - (now % 32 > 0), now], 1)
    assert np.array_equal(batch.data["seen"].obs, frames[shown])
    assert len(decoded) == len(np.unique(shown))

    decoded.clear()
    episodes = list(replay.episodes(["action", "reward"]))
    assert [x.action.tolist() for x in episodes] == time.reshape(2, 32).tolist() and not decoded
    assert episodes[0].obs is None and episodes[0].truncated is None
    with pytest.raises(ValueError, match="episodes' fields names 'image'"):
        replay.episodes("image")
