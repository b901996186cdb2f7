"""Where two features of `Stateful` meet, no data is lost or wrong, and no call harms another."""

import collections
import json
import pickle
import signal
import zlib

import jax
import numpy as np
import pytest
from support.acting import step
from support.history import EXAMPLE, Source, assert_equal, hindsight
from support.pairs import first_quick
from support.waiting import (
    alarms,
    before_first,
    during_a_save,
    error_in_a_forked_child,
    fresh_process,
    held,
    went,
)

import jaxreplay as jxr
from jaxreplay._checkpoint import blocks
from jaxreplay._offload import frame_store

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")  # JAX warns, but no child uses a backend


def noise(count, seed=0, size=40_000):
    return np.random.default_rng(seed).integers(256, size=(count, size), dtype=np.uint8)


def on_disk(folder, capacity=512, **options):
    return jxr.Stateful(jxr.Buffer(capacity), noise(1)[0], offload=jxr.Offload(folder), **options)


def test_a_handler_that_saves_during_a_load_saves_what_was_loaded(tmp_path):
    first, second, third = (jxr.Stateful(jxr.Buffer(1000), 0) for _ in range(3))
    first.extend(np.arange(1000))
    first.save(tmp_path)
    with (
        alarms(lambda *_: second.save(tmp_path)),
        before_first(blocks, "read", lambda: signal.raise_signal(signal.SIGALRM)),
    ):
        second.load(tmp_path)
    third.load(tmp_path)
    assert held(third) == list(range(1000))


def test_a_forked_child_cannot_spoil_its_parents_frames(tmp_path):
    replay, frames = on_disk(tmp_path), noise(270)
    replay.extend(frames[:16])
    error = error_in_a_forked_child(lambda: [replay.add(x) for x in noise(20, seed=1)])
    assert error.startswith("RuntimeError") and "writer" in error
    assert error_in_a_forked_child(replay.close) is None
    replay.extend(frames[16:])
    assert np.array_equal(held(replay), frames)


def test_steps_that_a_forked_child_adds_do_not_vanish_in_silence():
    replay = jxr.Stateful(jxr.Buffer(8), 0)
    replay.add(0)
    assert "replay.writer" in error_in_a_forked_child(lambda: replay.add(1))


@pytest.mark.parametrize("damage", first_quick(["a frame", "the header", "a frame from memory"]))
def test_a_damaged_working_file_does_not_replace_a_checkpoint(damage, tmp_path):
    replay, frames = on_disk(tmp_path / "work"), noise(256)
    replay.extend(frames[:16])
    replay.save(tmp_path / "saved")
    if "memory" in damage:
        (other := on_disk(None)).extend(frames)
        other.save(tmp_path / "other")
        replay.load(tmp_path / "other")
    else:
        replay.extend(frames[16:])
    (file,) = (tmp_path / "work").iterdir()
    data = bytearray(file.read_bytes())
    start = data.index(frames[20, 20_000:20_016].tobytes())
    start -= start % 2**14 if damage == "the header" else 0  # of one of the file's pages
    data[start : start + 8] = bytes(8)
    with file.open("r+b") as out:
        out.write(data)
    with pytest.raises(OSError, match=r"left as it was.*damaged"):
        replay.save(tmp_path / "saved")
    with pytest.raises(OSError, match="damaged"):
        replay.contents()
    replay.load(tmp_path / "saved")
    assert np.array_equal(held(replay), frames[:16])


def as_the_third_release_wrote_it(path):
    manifest = json.loads((path / "jaxreplay.json").read_text())
    del manifest["crc32"]
    then = "key", "settings", "writers", "batch_size", "limit", "counts", "ahead"
    manifest["stateful"] = {k: v for k, v in manifest["stateful"].items() if k in then}
    manifest["crc32"] = zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
    (path / "jaxreplay.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize(
    ("offload", "is_old"), first_quick([(True, False), (False, True), (False, False), (True, True)])
)
def test_saved_leaves_are_matched_by_name(offload, is_old, tmp_path):
    ordered = collections.OrderedDict(velocity=np.ones(3000), position=np.full(5, 2.0))
    options = {"prefetch": 2, "offload": jxr.Offload(fields=ordered) if offload else None}
    first, second = (jxr.Stateful(jxr.Buffer(64), x, **options) for x in (ordered, dict(ordered)))
    for number in range(40):
        first.add({name: x + 10 * number for name, x in ordered.items()})
    first.sample(4)
    first.save(tmp_path)
    if is_old:
        as_the_third_release_wrote_it(tmp_path)
    second.load(tmp_path)
    for _ in range(4):
        assert_equal(second.sample(4).data, dict(first.sample(4).data))


def test_assigning_a_state_ends_the_writers_episodes():
    with jxr.Stateful(jxr.Buffer(64, view=jxr.NStep(3, 1.0)), step(0), check=False) as replay:
        (writer := replay.writer(0)).add(step(0))
        writer.flush()
        snapshot = jax.tree.map(jax.numpy.copy, replay.state)
        for number in range(1, 53):
            if number == 50:
                writer.flush()
                replay.state = snapshot
            writer.add(step(number))
        writer.flush()
        assert replay.read(replay.locate([0, 1])).data.steps.tolist() == [1, 3]


def test_saved_settings_are_matched_by_value(tmp_path):
    first, second = (
        jxr.Stateful(
            jxr.Buffer(64, sampler=jxr.Prioritized(beta=kind(1))),
            0,
            prefetch=1,
            limit=jxr.RateLimit(kind(4), slack=kind(40)),
        )
        for kind in (int, np.float32)
    )
    first.extend(np.arange(9))
    first.sample(4)
    first.add(9)  # the batch that was drawn ahead differs from a new one
    first.save(tmp_path)
    second.load(tmp_path)
    assert_equal(second.sample(4), first.sample(4))
    counts = [sum(went(replay.sample, 4) for _ in range(30)) for replay in (first, second)]
    assert counts == [17, 17]


@pytest.mark.parametrize("then", first_quick(["nothing", "another size", "a pickle", "a save"], 2))
def test_the_key_is_that_of_the_next_batch_after_a_read(then, tmp_path):
    replay, size = jxr.Stateful(buffer := jxr.Buffer(999), 0, prefetch=2), 4
    replay.extend(np.arange(999))
    replay.read(replay.sample(size).index)
    if then == "another size":
        size = 5
    elif then == "a pickle":
        replay = pickle.loads(pickle.dumps(replay))
    elif then == "a save":
        replay.save(tmp_path)
        replay.load(tmp_path)
    keys = []
    for _ in range(4):
        keys.append(tuple(replay.key.tolist()))
        right = buffer.sample(replay.state, np.uint32(keys[-1]), size)
        assert_equal(replay.sample(size).data, right.data)
    assert len(set(keys)) == 4


def test_a_priority_that_the_sampler_refuses_is_refused_during_a_save(tmp_path):
    buffer = jxr.Buffer(16, 1, sampler=jxr.GoalRanking(4), hindsight=hindsight())
    replay, (steps, where) = jxr.Stateful(buffer, EXAMPLE), Source(1, skip=0, jump=0).block(4)
    with replay, replay.writer([0]) as writer, during_a_save(replay, tmp_path):
        for target in replay, writer:
            with pytest.raises(ValueError, match="Leave out priority="):
                target.extend(steps, priority=where)
        replay.extend(steps)
    assert len(replay) == 4


def test_a_batch_that_ran_out_of_memory_harms_no_other_call(tmp_path, monkeypatch):
    replay, later, frames = on_disk(None, prefetch=2), on_disk(None, prefetch=2), noise(4)
    replay.extend(frames)

    def fail(size):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(frame_store, "aligned_bytes", fail)
        with pytest.raises(MemoryError):
            replay.sample(8)
        replay.save(tmp_path)
    later.load(tmp_path)
    assert_equal(later.sample(8), replay.sample(8))


@pytest.mark.slow
def test_a_pop_too_large_for_memory_raises():
    result = fresh_process("""
        import resource
        frame = np.ones(2000, np.uint8)
        replay = jxr.Stateful(jxr.Buffer(8), frame, offload=jxr.Offload())
        replay.extend(np.stack([frame] * 3))
        replay.pop(1)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**31,) * 2)
        for call in replay.pop, replay.sample:
            try:
                call(10**9)
            except (MemoryError, jax.errors.JaxRuntimeError):
                print(len(replay), replay.sample(1).data.all())
    """)
    assert result.stdout == "2 True\n" * 2


@pytest.mark.slow
def test_a_limit_on_file_size_below_the_working_file(tmp_path):
    code = """
        import resource
        frames = np.random.default_rng(0).integers(256, size=(99, 200_000), dtype=np.uint8)
        replay = jxr.Stateful(jxr.Buffer(30), frames[0], offload=jxr.Offload(sys.argv[1]))
        for frame in frames[:30]:
            replay.add(frame)
        resource.setrlimit(resource.RLIMIT_FSIZE, (3 * 10**6, -1))
        for added in range(30, 99):
            try:
                replay.add(frames[added])
            except OSError as error:
                print(error)
                break
        replay.sample(64)
        replay.save(sys.argv[2])
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        replay.add(frames[added])
        assert np.array_equal(replay.contents()[0], frames[: added + 1][-30:])
        replay.load(sys.argv[2])
        assert np.array_equal(replay.contents()[0], frames[:added][-30:])
    """
    result = fresh_process(code, tmp_path / "work", tmp_path / "saved")
    assert "can still be drawn and saved" in result.stdout


def test_the_refusal_of_a_second_writer_says_how_to_go_on():
    with jxr.Stateful(jxr.Buffer(8), 0) as replay:
        first = replay.writer(0)  # its actor dies before it adds anything
        with pytest.raises(ValueError, match=r"same writer.*close"):
            replay.writer(0)
        first.close()
        replay.writer(0)
