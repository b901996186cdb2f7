"""With `Offload`, the same seed and calls give the same results as without it."""

import copy
import dataclasses
import gc
import pickle
import tracemalloc

import jax
import numpy as np
import pytest
from support.history import COMPACT, EXAMPLE, Source, assert_equal, hindsight, pad, reward_fn
from support.pairs import first_quick, slow
from support.parts import SAMPLERS, SETTINGS, STORAGES, VIEWS, allowed

import jaxreplay as jxr
from jaxreplay._buffer import reader
from jaxreplay._checkpoint import tables
from jaxreplay._diagnose.monitor import Monitor
from jaxreplay._offload import frame_store, runs
from jaxreplay._stateful import bulk

MOVES = ["extend", "pickle", *["pop", "save", "extend", "swap", "env", "assign", "end"] * 2]


@pytest.fixture(autouse=True)
def no_advice(monkeypatch):
    """These steps have gaps, and `Compact` is meant to evict. Only `diagnose` says so here."""
    monkeypatch.setattr(Monitor, "check", lambda *_: None)


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    """So that tiny rings fill runs and free them."""
    monkeypatch.setattr(runs, "_RUN_BYTES", 16)


def real_rows(batch):
    batch = jax.device_get(batch)
    return batch._replace(data=jax.tree.map(lambda x: x[batch.mask], batch.data))


def assert_same_batch(plain, offloaded, size=16):
    assert plain.can_sample() == offloaded.can_sample()
    if plain.can_sample():
        batches = plain.sample(size), offloaded.sample(size)
        assert_equal(*map(real_rows, batches))
        return batches[0].index


def live_together(buffer, path, offload, moves=MOVES, seed=0, **options):
    """Makes the same random calls on a `Stateful` with `offload` and one without."""
    settings = getattr(buffer, "buffer", buffer)
    envs, rng = settings.num_envs, np.random.default_rng(seed)
    source, drawn = Source(envs, seed), 0
    pair = [jxr.Stateful(buffer, EXAMPLE, offload=x, **options) for x in (None, offload)]
    for move in moves:
        for row in (source.row() for _ in range(rng.integers(1, 4))):
            for replay in pair:
                replay.add(*jax.tree.map(lambda x: x[0], pad([row])))
        block = None
        if move == "pop":
            assert_equal(*(replay.pop(4) for replay in pair))
        elif move == "pickle":
            pair[1] = pickle.loads(pickle.dumps(pair[1]))
        elif move in ("save", "swap"):
            for replay, name in zip(pair, "ab", strict=True):
                replay.save(path / name)
            for replay, name in zip(pair, "ab" if move == "save" else "ba", strict=True):
                replay.load(path / name)
        elif move == "assign":
            pair[1].state = pair[0].state
            pair[0].state = pair[0].state
        elif move == "end":
            for replay in pair:
                replay.end_episodes()
        else:
            block = source.block(16)
        for replay in pair if block else ():
            if move == "env":
                replay.extend(*jax.tree.map(lambda x: x[:, -1], block), env=envs - 1)
            else:
                replay.extend(*block)
        assert_equal(*(replay.contents() for replay in pair))
        if (index := assert_same_batch(*pair)) is not None:
            drawn, errors = drawn + 1, rng.random(16)
            for replay in pair:
                replay.update_priorities(index, errors)
    assert drawn > len(moves) / 3 and pair[0].summary() == pair[1].summary()
    return pair


@pytest.mark.slow
def test_the_same_batches_through_wraps_evictions_and_pops(tmp_path):
    buffer = jxr.Buffer(20, 3, view=VIEWS["n_step"], storage=COMPACT)
    live_together(buffer, tmp_path, jxr.Offload(tmp_path, ["frames"]), ["pop", "extend"] * 6)


@pytest.mark.parametrize(
    ("sampler", "storage"),
    slow(
        zip(
            ["prioritized", "uniform", "ranking", "distinct"], ["compact", "dense"] * 2, strict=True
        )
    ),
)
@pytest.mark.exhaustive
def test_combinations_of_parts(sampler, storage, tmp_path):
    """The frames do not depend on the sampler, so each view needs only one for each storage."""
    parts = {"sampler": SAMPLERS[sampler], "storage": STORAGES[storage], "hindsight": hindsight()}
    offload = jxr.Offload(tmp_path / "work" if len(sampler) % 2 else None, ["frames"])
    pair = live_together(buffer := jxr.Buffer(20, 3, **parts), tmp_path, offload, prefetch=2)
    for view in list(VIEWS)[sampler in ("prioritized", "uniform") :: 2]:
        relabel = hindsight() if allowed(sampler, storage, view, True) else None
        for replay in pair if relabel or sampler != "ranking" else ():
            replay.buffer = dataclasses.replace(buffer, view=VIEWS[view], hindsight=relabel)
        assert assert_same_batch(*pair, size=64) is not None


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", slow(["whole steps", "one slot", "delay, ranking, compact", "starts, newest"])
)
def test_other_settings(name, tmp_path):
    live_together(SETTINGS[name], tmp_path, jxr.Offload(fields="frames"))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.recent
@pytest.mark.devices
def test_on_a_sharded_buffer_and_in_small_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "BLOCK_BYTES", 50)
    buffer = jxr.Buffer(24, 4, sampler=jxr.Prioritized(), view=VIEWS["sequence"], storage=COMPACT)
    sharded = jxr.Sharded(buffer, jax.sharding.Mesh(jax.devices()[:2], "data"))
    pair = live_together(sharded, tmp_path, jxr.Offload(fields=["frames", "action"]), prefetch=1)
    ours, theirs = (replay.sample(16).data.obs["frames"].sharding for replay in pair)
    assert ours.is_equivalent_to(theirs, 4)
    assert pair[0].diagnose() == pair[1].diagnose()


def film(count, shape=(4, 32, 32), axis=0, episode=50, noise=256, seed=0):
    """Steps whose observations are sliding stacks of four frames."""
    frames = np.random.default_rng(seed).integers(noise, size=(count + 4, *shape[1:]), dtype="u1")
    stacks = np.stack([frames[i : i + count + 1] for i in range(4)], axis % len(shape) + 1)
    number = np.arange(count)
    ends = number % episode == episode - 1
    return jxr.Transition(stacks[:-1], number, 0.0 * number, stacks[1:], ends & False, ends)


def first(steps):
    return jax.tree.map(lambda x: x[0], steps)


def stateful(steps, capacity=64, axis=0, **options):
    buffer = jxr.Buffer(capacity, storage=jxr.Compact(4, axis, episode_length=5))
    return jxr.Stateful(buffer, first(steps), **{"offload": jxr.Offload()} | options)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [-1, 0])
def test_pixels_by_default_and_along_any_axis(axis):
    steps = film(100, axis=axis)
    pair = [stateful(steps, axis=axis, offload=x) for x in (None, jxr.Offload())]
    for replay in pair:
        replay.extend(steps)
    assert_same_batch(*pair, size=(2, 3))
    assert_equal(*(replay.read(replay.locate(-1)) for replay in pair))
    assert list(pair[1]._gateway.coordinator.offloader.placeholders.by_name) == [
        "step.obs",
        "step.next_obs",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
def test_other_dtypes_in_steps_without_episodes(dtype, tmp_path):
    steps = {"a": [np.arange(24).reshape(8, 3).astype(dtype)], "b": np.arange(8)}
    replay = jxr.Stateful(jxr.Buffer(6), first(steps), offload=jxr.Offload(fields=["a", "b"]))
    replay.extend(steps)
    replay.save(tmp_path)
    other = jxr.Stateful(jxr.Buffer(6), first(steps), offload=jxr.Offload(fields=["a"]))
    other.load(tmp_path)
    for held in (replay.contents(), other.contents()):
        assert held[0]["a"][0].dtype == dtype
        assert jax.tree.map(lambda x: x.tolist(), held[0]) == jax.tree.map(
            lambda x: x[2:].tolist(), steps
        )


@pytest.mark.parametrize("mistake", first_quick(["reset", "none"]))
@pytest.mark.slow
def test_diagnose_judges_the_frames_and_not_their_numbers(mistake):
    steps = film(60, episode=10)
    if mistake == "reset":  # each episode's last next_obs is the next episode's first obs
        obs = steps.obs.copy()
        obs[10::10] = obs[10::10, :1] // 2
        steps = steps._replace(obs=obs, next_obs=np.concatenate([obs[1:], steps.next_obs[-1:]]))
    pair = [stateful(steps, offload=x) for x in (None, jxr.Offload())]
    for replay in pair:
        replay.extend(steps)
    assert pair[0].diagnose() == pair[1].diagnose()
    assert mistake == "none" or pair[1].diagnose()


def folder_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def test_memory_and_disk_follow_the_steps_held(tmp_path):
    steps = film(256, (4, 64, 64), episode=10**6)
    on_disk, in_memory = (stateful(steps, 256, offload=jxr.Offload(x)) for x in (tmp_path, None))
    held, sizes = 256 * 64 * 64, []
    for _ in range(4):
        for replay in (on_disk, in_memory):
            replay.extend(steps)
        blobs = in_memory._gateway.coordinator.offloader.frames.backend.blobs
        sizes.append((folder_bytes(tmp_path), sum(map(len, blobs.values()))))
    assert held < np.min(sizes) and np.max(sizes) < 3 * held
    for replay in (on_disk, in_memory):
        replay.pop(256)
    assert max(folder_bytes(tmp_path), sum(map(len, blobs.values()))) < held / 8


def test_a_batchs_memory_is_reused_only_once_nobody_holds_it(monkeypatch):
    monkeypatch.setattr(frame_store, "_LEAST", 0)
    replay = stateful(steps := film(64))
    replay.extend(steps)
    kept, addresses = [], set()
    for turn in range(40):
        data = replay.sample(8).data
        addresses.add(data.obs.unsafe_buffer_pointer())
        if turn % 8 == 0:
            kept.append((np.asarray(data.action), np.asarray(data.obs)[1:] if turn else data.obs))
    for actions, obs in kept:
        assert np.array_equal(obs, steps.obs[actions[-len(obs) :]])
    assert len(addresses) < 20


@pytest.mark.slow
def test_the_folder_is_shared_and_cleared(tmp_path):
    (notes := tmp_path / "jaxreplay-offload-notes.sqlite").write_text("mine")
    (tmp_path / f"jaxreplay-offload-{'0' * 16}.sqlite").write_text("left by a kill")
    steps = film(8)
    one = stateful(steps, offload=jxr.Offload(tmp_path))
    one.extend(steps)
    two = copy.deepcopy(one)
    assert len(list(tmp_path.iterdir())) == 3
    del one
    assert len(list(tmp_path.iterdir())) == 2
    assert np.array_equal(two.contents()[0].obs[:8], steps.obs)
    del two
    gc.collect()
    assert list(tmp_path.iterdir()) == [notes]


def packs_in(path):
    return {file: file.stat().st_size for file in path.glob("*/frames-[0-9]*")}


@pytest.mark.slow
def test_a_later_save_writes_only_what_is_new(tmp_path):
    steps = film(1100, (4, 16, 16), episode=10**6)
    replay, other = (stateful(steps, 1000) for _ in range(2))
    replay.extend(jax.tree.map(lambda x: x[:1000], steps))
    replay.save(tmp_path)
    for start in range(1000, 1100, 10):
        if start == 1050:  # one that has loaded the checkpoint goes on in the same way
            other.load(tmp_path)
            replay, other = other, replay
        before = packs_in(tmp_path)
        replay.extend(jax.tree.map(lambda x, at=start: x[at : at + 10], steps))
        replay.save(tmp_path)
        after = packs_in(tmp_path)
        assert sum(after[x] for x in after.keys() - before) < 0.05 * sum(after.values()) < 15_000

    before = packs_in(tmp_path)
    other.extend(film(64, (4, 16, 16), seed=1))  # its numbers now mean other frames
    other.save(tmp_path)
    assert not packs_in(tmp_path).keys() & before
    max(packs_in(tmp_path), key=packs_in(tmp_path).get).write_bytes(b"damaged")
    with pytest.raises(ValueError, match=r"damaged: jaxreplay-data-\d+/frames-\d+.zst has 7 bytes"):
        replay.load(tmp_path)
    assert np.array_equal(replay.contents()[0].next_obs, steps.next_obs[100:])
    other.save(tmp_path)  # it does not build on the damaged file
    replay.load(tmp_path)
    assert_equal(replay.contents(), other.contents())


def with_goals(hindsight, fields=("frames",)):
    return jxr.Stateful(
        jxr.Buffer(8, hindsight=hindsight), EXAMPLE, offload=jxr.Offload(None, fields)
    )


def pixels():
    return stateful(film(1))


REFUSED = {
    "reward_fn gets None for the offloaded leaves": lambda: with_goals(hindsight(), ["bonus"]),
    "get_achieved gets None": lambda: with_goals(
        jxr.Hindsight(reward_fn, get_achieved=lambda obs: obs["frames"].astype(float).mean())
    ),
    "get_achieved gets None.*returned one as the goal": lambda: with_goals(
        jxr.Hindsight(jxr.sparse_reward(1), get_achieved=dict, set_desired=lambda obs, _: obs)
    ),
    "set_desired gets None.*replaced one": lambda: with_goals(
        jxr.Hindsight(reward_fn, set_desired=lambda x, _: x | {"frames": np.ones((2, 3), "i2")})
    ),
    "'reward' cannot be offloaded": lambda: with_goals(None, ["reward"]),
    "'achieved_goal' cannot be offloaded": lambda: with_goals(None, ["achieved_goal"]),
    "names 'pixels', but there is only": lambda: with_goals(None, ["pixels"]),
    "holds numbers in place of the large leaves": lambda: pixels().state,
    "step.obs is offloaded, so it cannot be rewritten": lambda: (replay := pixels()).rewrite(
        replay.locate(0), {"obs": film(1).obs[0]}
    ),
    r"step.obs should have shape \(4, 32, 32\)": lambda: pixels().add(first(film(1, (4, 8, 8)))),
    "made for": lambda: setattr(pixels(), "buffer", jxr.Buffer(64, storage=jxr.Compact(4, 1, 5))),
    "must be an Offload": lambda: jxr.Stateful(jxr.Buffer(4), 0, offload="folder"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_refused(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message]()


@pytest.mark.slow
def test_callbacks_that_leave_offloaded_leaves_alone():
    relabel = dataclasses.replace(
        hindsight(),
        get_achieved=lambda obs: obs["achieved_goal"],
        set_desired=lambda obs, goal: obs | {"desired_goal": goal},
        get_desired=lambda obs: obs["desired_goal"],
    )
    pair = [jxr.Stateful(jxr.Buffer(8, hindsight=relabel), EXAMPLE), with_goals(relabel, ["obs"])]
    steps = jax.tree.map(lambda x: x[:, 0], Source(1, skip=0, jump=0).block(8)[0])
    for replay in pair:
        replay.extend(steps)
        replay.buffer = dataclasses.replace(replay.buffer, view=VIEWS["n_step"])
    assert_same_batch(*pair)


def test_nothing_to_offload_is_said(tmp_path):
    with pytest.warns(UserWarning, match="nothing to keep"):
        replay = jxr.Stateful(jxr.Buffer(4), np.zeros(2000), offload=jxr.Offload())
        replay.add(np.ones(2000))
        replay.save(tmp_path)
        replay.load(tmp_path)
    assert replay.sample(1).data.all()


def stored_as(kind, array, path):
    if kind == "memmap":
        np.save(path.with_suffix(".npy"), array)
        return np.load(path.with_suffix(".npy"), mmap_mode="r")
    if kind == "zarr":
        return pytest.importorskip("zarr").create_array(path, data=array)
    return pytest.importorskip("h5py").File(path, "w").create_dataset("x", data=array)


@pytest.mark.parametrize("kind", first_quick(["memmap", "hdf5", "zarr"]))
def test_extend_reads_a_piece_at_a_time(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(bulk, "BLOCK_BYTES", 2**18)
    steps = film(1024)
    lazy = steps._replace(
        **{n: stored_as(kind, getattr(steps, n), tmp_path / n) for n in ("obs", "next_obs")}
    )
    replay = stateful(steps, 1024, offload=jxr.Offload(tmp_path))
    replay.extend(lazy, np.arange(1024) < 32)  # it compiles
    replay.pop(32)
    tracemalloc.start()
    replay.extend(lazy)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(replay.contents()[0].next_obs, steps.next_obs)
    assert kind == "zarr" or peak < steps.obs.nbytes  # Zarr reads chunks of its own size
    with pytest.raises(ValueError, match=r"same time axis, but step.action has shape \(9,\)"):
        replay.extend(lazy._replace(action=np.arange(9)))
    with pytest.raises(
        ValueError, match=r"(?s)cannot hold.*first 48 rows of this extend were stored"
    ):
        replay.extend(lazy._replace(action=(np.arange(1024) == 50) * 2**40))


@pytest.mark.parametrize("offload", first_quick([jxr.Offload(fields="frames"), None]))
def test_episodes(offload, monkeypatch):
    monkeypatch.setattr(reader, "BLOCK_STEPS", 4)
    buffer = jxr.Buffer(90, 3, view=VIEWS["n_step"], hindsight=hindsight())
    replay, (steps, where) = jxr.Stateful(buffer, EXAMPLE, offload=offload), Source(3).block(64)
    assert list(replay.episodes()) == []
    replay.extend(steps, where := where & [True, False, True])
    right = []
    for env in (0, 2):
        ring = jax.tree.map(lambda x, env=env: x[where[:, env], env][-30:], steps)
        cuts = [0, *(np.flatnonzero((ring.terminated | ring.truncated)[:-1]) + 1), 30]
        right += [jax.tree.map(lambda x, s=slice(*x): x[s], ring) for x in zip(cuts, cuts[1:])]  # noqa: B905, RUF007
    key, episodes = replay.key, list(replay.episodes())
    assert_equal(episodes, right)
    assert type(episodes[0].obs["frames"]) is np.ndarray and (replay.key == key).all()

    each = replay.episodes()
    next(each)
    replay.extend(steps, where)  # it overwrites all that has yet to be read
    assert sum(len(episode.reward) for episode in each) < 4
    with pytest.raises(TypeError, match="episodes needs to know where episodes end"):
        jxr.Stateful(jxr.Buffer(4), 0).episodes()
