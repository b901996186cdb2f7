import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from history import (
    COMPACT,
    EXAMPLE,
    KEY,
    Source,
    assert_equal,
    check_batch,
    check_contents,
    hindsight,
    play,
    stack,
)
from jax.sharding import Mesh

import jaxreplay as jxr
from jaxreplay._checkpoint import io

pytest.importorskip("orbax.checkpoint")

BUFFERS = {
    "uniform": jxr.Buffer(24, 4),
    "prioritized": jxr.Buffer(
        24,
        4,
        sampler=jxr.Prioritized(normalize="buffer", initial="max_stored"),
        view=jxr.NStep(3, 0.5),
        storage=COMPACT,
        delay=1,
    ),
    "ranking": jxr.Buffer(24, 4, sampler=jxr.GoalRanking(3), hindsight=hindsight("future")),
}
each_buffer = pytest.mark.parametrize("buffer", BUFFERS.values(), ids=BUFFERS)


def future(buffer, state):
    """All that can be seen of a state now and during further use."""
    source, seen = Source(4, seed=9), []
    for t in range(8):
        batch = buffer.sample(state, jax.random.key(t), 12)
        seen.append((batch, buffer.stats(state), buffer.contents(state)))
        state = buffer.add(state, *jax.tree.map(lambda x: x[0], source.block(1)))
        state = buffer.update_priorities(state, batch.index, np.arange(12.0) + t)
    return jax.device_get(seen)


def used(buffer, seed=0):
    return list(play(buffer, seed, rounds=10))[-1]


def reloaded(path, buffer, state, into=None):
    jxr.save(path, buffer, state)
    return jxr.load(path, into or buffer, EXAMPLE)


@each_buffer
def test_it_continues_bit_for_bit(buffer, tmp_path):
    empty = buffer.init(EXAMPLE)
    full = buffer.extend(empty, *Source(4, end=0, skip=0, jump=0).block(6))
    assert buffer.stats(full).is_full
    for state in (empty, full, used(buffer)[0]):
        assert_equal(future(buffer, reloaded(tmp_path, buffer, state)), future(buffer, state))
    assert len(list(tmp_path.iterdir())) == 2  # older saves are gone


@pytest.mark.slow
def test_a_stack_of_seeds_in_several_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(io, "BLOCK_BYTES", 200)
    buffer = BUFFERS["prioritized"]
    states = [used(buffer, 1)[0], buffer.init(EXAMPLE), used(buffer, 2)[0]]
    loaded = reloaded(tmp_path, buffer, stack(states))
    assert len(json.loads((tmp_path / "jaxreplay.json").read_text())["tables"][-1]["blocks"]) > 1
    for seed, state in enumerate(states):
        one = jax.tree.map(lambda x, seed=seed: x[seed], loaded)
        assert_equal(future(buffer, one), future(buffer, state))


@each_buffer
@pytest.mark.parametrize("capacity", [12, 40])
def test_another_capacity_keeps_the_newest_steps_and_their_priorities(buffer, capacity, tmp_path):
    (state, model), other = used(buffer), dataclasses.replace(buffer, capacity=capacity)
    if capacity < 24:
        with pytest.warns(
            UserWarning, match=f"Dropped the oldest .* of the {len(model.held)} steps"
        ):
            state = reloaded(tmp_path, buffer, state, other)
    else:
        state = reloaded(tmp_path, buffer, state, other)
    model.length = capacity // 4
    model.rings = [ring[-model.length :] for ring in model.rings]
    check_contents(other, state, model, may_evict=buffer.storage is not None and capacity < 24)
    check_batch(other, state, model)


def test_another_view_finds_the_episodes(tmp_path):
    state, model = used(buffer := BUFFERS["uniform"])
    other = dataclasses.replace(buffer, view=jxr.Sequence(3, 2))
    check_batch(other, reloaded(tmp_path, buffer, state, other), model)


@pytest.mark.slow
def test_another_number_of_devices(tmp_path):
    buffer = BUFFERS["prioritized"]
    four, two = (jxr.Sharded(buffer, Mesh(jax.devices()[:n], "data")) for n in (4, 2))
    state, model = used(four)
    on_two = reloaded(tmp_path, four, state, two)
    assert all(len(x.sharding.device_set) == 2 for x in jax.tree.leaves(on_two))
    on_one = reloaded(tmp_path, two, on_two, buffer)
    check_batch(buffer, on_one, model)
    assert_equal(future(four, reloaded(tmp_path, buffer, on_one, four)), future(four, state))


def test_a_stack_of_sharded_states_on_an_explicit_mesh(tmp_path):
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,))
    sharded, steps = jxr.Sharded(jxr.Buffer(8, 4), mesh), np.arange(24).reshape(2, 3, 4)
    jxr.save(tmp_path, sharded, jax.vmap(lambda x: sharded.extend(sharded.init(0), x))(steps))
    held, _ = jax.vmap(sharded.contents)(jxr.load(tmp_path, sharded, 0))
    assert held.tolist() == steps[:, 1:].tolist()


def test_clocks_past_2_to_the_32(tmp_path):
    buffer = jxr.Buffer(7, sampler=jxr.Prioritized())
    state, clock = buffer.init(0), 3 * 2**32 - 2
    counter = type(state.ring.clock)(np.uint32([clock % 2**32]), np.uint32([clock >> 32]))
    state = state._replace(
        ring=dataclasses.replace(state.ring, clock=counter, head=np.int32([clock % 7]))
    )
    jxr.save(tmp_path, buffer, state := buffer.extend(state, np.arange(5)))
    assert json.loads((tmp_path / "jaxreplay.json").read_text())["clocks"] == [clock + 5]
    assert_equal(buffer.sample(jxr.load(tmp_path, buffer, 0), KEY, 9), buffer.sample(state, KEY, 9))


def test_compact_stays_compact_on_disk(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (204, 4096), np.uint8)
    stacks, zeros = np.stack([frames[i : i + 201] for i in range(4)], 1), np.zeros(200)
    steps = jxr.Transition(stacks[:-1], zeros, zeros, stacks[1:], zeros, zeros)
    buffer = jxr.Buffer(200, storage=jxr.Compact(4))
    jxr.save(
        tmp_path, buffer, buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
    )
    assert sum(f.stat().st_size for f in tmp_path.rglob("*") if f.is_file()) < 1.1 * frames.nbytes


@pytest.mark.parametrize("name", BUFFERS)
def test_format_1_still_opens(name):
    """Each folder holds a saved state, and beside it the rows that the state gave when saved."""
    folder, buffer = Path(__file__).parent / "checkpoints" / "v1", BUFFERS[name]
    expected = json.loads((folder / f"{name}.json").read_text())
    assert observe(buffer, jxr.load(folder / name, buffer, EXAMPLE)) == expected


def observe(buffer, state):
    """What a state holds, in terms that depend on neither its layout nor the random stream."""
    steps, mask = jax.device_get(buffer.contents(state))
    batch = jax.device_get(buffer.sample(state, KEY, 20_000))
    rows = np.column_stack([batch.data.action, batch.data.obs["desired_goal"], batch.probability])
    rows = rows if batch.relabeled is None else rows[batch.relabeled]
    return {
        "steps": [leaf[mask].tolist() for leaf in jax.tree.leaves(steps)],
        "chances": sorted({f"{step:.0f} {goal:.0f} {p:.4f}" for step, goal, p in rows}),
        "stats": [f"{float(x):.3f}" for x in buffer.stats(state)],
    }


SMALL = jxr.Buffer(1000, sampler=jxr.Prioritized())
STEP = {"x": np.zeros(8, np.float32)}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")
    steps = {"x": np.random.default_rng(0).random((1000, 8))}
    jxr.save(path, SMALL, SMALL.extend(SMALL.init(STEP), steps))
    return path


@pytest.fixture
def saved(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "copy"))


@pytest.mark.parametrize(
    ("changes", "example", "message"),
    [
        (
            {},
            {"x": np.zeros(8, np.float16)},
            r"step\['x'\] was float32\[8\] and is now float16\[8\]",
        ),
        ({}, {"x": np.zeros(9)}, r"is now float32\[9\]"),
        ({}, STEP | {"y": 0}, r"step\['y'\] was absent"),
        ({"num_envs": 2}, STEP, "num_envs was None and is now 2"),
        ({"sampler": jxr.Uniform()}, STEP, "sampler was Prioritized and is now Uniform"),
        ({"sampler": jxr.Prioritized(0.7)}, STEP, "alpha was 0.6 and is now 0.7"),
    ],
)
def test_a_mismatch_is_named(saved, changes, example, message):
    with pytest.raises(ValueError, match=message):
        jxr.load(saved, dataclasses.replace(SMALL, **changes), example)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "format 2, newer.*Upgrade"),
        ('"sizes": [1000]', '"sizes": [100]', "damaged.*checksum"),
        ("}", "", "damaged.*cannot be read"),
    ],
)
def test_a_changed_manifest(saved, old, new, message):
    manifest = saved / "jaxreplay.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        jxr.load(saved, SMALL, STEP)


@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_damaged_data(saved, harm):
    file = max((f for f in saved.rglob("*") if f.is_file()), key=lambda f: f.stat().st_size)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data[:100] if harm == "cut" else data)
    if harm == "delete":
        file.unlink()
    with pytest.raises(ValueError, match="damaged: jaxreplay-data-1"):
        jxr.load(saved, SMALL, STEP)


def test_no_checkpoint(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such path"):
        jxr.load(tmp_path / "missing", SMALL, STEP)
    with pytest.raises(FileNotFoundError, match="no save there finished"):
        jxr.load(tmp_path, SMALL, STEP)


def test_save_leaves_other_files_alone(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, notes):
        with pytest.raises(FileExistsError, match="not a jaxreplay checkpoint"):
            jxr.save(path, SMALL, SMALL.init(STEP))
    assert list(tmp_path.iterdir()) == [notes] and notes.read_text() == "mine"
