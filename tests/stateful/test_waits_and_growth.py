"""No feature of `Stateful` makes another wait, and none makes memory grow without bound."""

import signal
import threading

import jax
import numpy as np
import pytest
from support.acting import step
from support.pairs import slow
from support.waiting import LONG, alarms, during_a_save, fresh_process, until, went

import jaxreplay as jxr
from jaxreplay._offload import runs


def frames_decoded(monkeypatch, blocks, check):
    """By each thread, while a writer sends blocks of 5 steps and the learner draws after each."""
    counts, frames = {}, runs.frames

    def counted(frame, numbers, *rest):
        thread = threading.current_thread()
        counts[thread] = counts.get(thread, 0) + sum(map(np.count_nonzero, numbers))
        return frames(frame, numbers, *rest)

    replay = jxr.Stateful(jxr.Buffer(4096), step(0, 256), offload=jxr.Offload(), check=check)
    with monkeypatch.context() as patch, replay, replay.writer(0) as writer:
        patch.setattr(runs, "frames", counted)
        for block in np.arange(5 * blocks).reshape(-1, 5):
            writer.extend(jax.tree.map(lambda *x: np.stack(x), *(step(n, 256) for n in block)))
            writer.flush()
            replay.sample(1)
    return counts


@pytest.mark.slow
def test_its_own_checks_read_each_step_about_once_and_in_the_callers_thread(monkeypatch):
    checked, unchecked = (frames_decoded(monkeypatch, 100, check) for check in (True, False))
    assert unchecked == {(me := threading.current_thread()): 2 * 100}
    assert list(checked) == [me] and 2 * 350 < checked[me] - unchecked[me] < 2 * 550


@pytest.mark.parametrize("is_connected", [True, False])
def test_a_writer_goes_on_during_a_save(is_connected, tmp_path):
    with jxr.Stateful(jxr.Buffer(8192), step(0)) as replay, replay.writer(0) as writer:
        (writer if is_connected else replay).add(step(0))
        writer.flush()
        with during_a_save(replay, tmp_path):
            if is_connected:
                writer.end_episodes()
            for number in range(1, 5000):
                writer.add(step(number), timeout=20)
            writer.flush(20)
        assert [len(episode.action) for episode in replay.episodes()] == [1, 4999]


@pytest.mark.parametrize("options", [{}, {"prefetch": 2, "limit": jxr.RateLimit(1, slack=99)}])
def test_a_timeout_also_holds_during_a_save(options, tmp_path):
    replay = jxr.Stateful(jxr.Buffer(8), 0, **options)
    replay.add(7)
    replay.sample(1)
    with during_a_save(replay, tmp_path) as pool:
        sample = pool.submit(replay.sample, 1, timeout=0)
        assert "save" in str(error := sample.exception(20)) and isinstance(error, TimeoutError)
    assert replay.sample(1, timeout=0).data == 7


@pytest.mark.slow
def test_offloaded_frames_count_towards_what_may_wait_for_a_save(tmp_path):
    frame = np.zeros((512, 512, 3), np.uint8)
    replay = jxr.Stateful(jxr.Buffer(64), frame, offload=jxr.Offload())
    with during_a_save(replay, tmp_path):
        added = sum(went(replay.add, frame) for _ in range(400))
    assert 250e6 < added * frame.nbytes < 260e6 and went(replay.add, frame)


def test_saves_of_a_filling_buffer_compile_for_few_shapes(tmp_path, caplog):
    replay = jxr.Stateful(jxr.Buffer(64), 0)
    with jax.log_compiles():
        for number in range(1, 41):
            replay.add(number)
            replay.save(tmp_path)
            if number == 1:
                caplog.clear()
    assert sum("Compiling" in record.getMessage() for record in caplog.records) <= 6


@pytest.mark.parametrize(
    "call", slow(["replay.pop(64) for _ in range(80)", "smaller.load(saved),"])
)
def test_shrinking_the_working_file_takes_little_memory(call, tmp_path):
    code = f"""
        def peak():
            return 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        frames = np.random.default_rng(0).integers(256, size=(64, 50_000), dtype=np.uint8)
        work, saved = sys.argv[1:]
        replay, smaller = (
            jxr.Stateful(jxr.Buffer(n), frames[0], offload=jxr.Offload(work)) for n in (8000, 3600)
        )
        for _ in range(126):
            replay.extend(frames)
        replay.pop(64)
        replay.save(saved)
        before = peak()
        all(x or True for x in ({call}))
        print(peak() - before)
    """
    assert int(fresh_process(code, tmp_path / "work", tmp_path / "saved").stdout) < 120e6


def test_close_in_a_handler_does_not_wait_for_its_own_thread(monkeypatch):
    replay, threads = jxr.Stateful(jxr.Buffer(8), step(0)), set(threading.enumerate())
    (writer := replay.writer(0)).add(step(0))
    writer.flush()
    left, draw = [], jax.jit

    def handler(*_):
        replay.close()
        left.extend(x for x in set(threading.enumerate()) - threads if "writer" not in x.name)

    def interrupted(*arguments, **options):  # the first sample compiles
        monkeypatch.undo()
        signal.raise_signal(signal.SIGALRM)
        return draw(*arguments, **options)

    monkeypatch.setattr(jax, "jit", interrupted)
    with alarms(handler):
        replay.sample(1)
    assert left == [] and not went_on(writer)


def went_on(writer):
    try:
        writer.add(step(1))
        writer.flush(LONG)
    except RuntimeError:
        return False
    return True


def test_a_robots_writer_goes_on_while_its_learner_stalls(monkeypatch):
    limit, jit = jxr.RateLimit(1, block_adds=False), jax.jit
    replay, stalled = jxr.Stateful(jxr.Buffer(512), step(0, 2**14), limit=limit), threading.Event()

    def stall(*arguments, **options):  # as a long compilation would
        stalled.wait(LONG)
        return jit(*arguments, **options)

    monkeypatch.setattr(jax, "jit", stall)
    with replay, replay.writer(0) as writer:
        try:
            assert all(went(writer.add, step(number, 2**14)) for number in range(400))
        finally:
            stalled.set()
        until(lambda: len(replay) == 400)
