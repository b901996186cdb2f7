"""Writers in threads and in real processes: nothing is lost, and nothing hangs."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from support import acting
from support.acting import LIFE, act, step
from support.history import assert_equal
from support.pairs import slow
from support.waiting import LONG, exit_code, running, until, went

import jaxreplay as jxr
from jaxreplay._writers import channel, sender

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")  # JAX warns, but actors use no backend
METHODS = "fork", "spawn", "forkserver"


def learner(envs=2, length=2**12, size=8, **options):
    parts = {"sampler": jxr.Prioritized(1.0, epsilon=0.0), "storage": options.pop("storage", None)}
    return jxr.Stateful(jxr.Buffer(envs * length, envs, **parts), step(0, size), **options)


def episodes(replay):
    """`(first number, length, whether it has ended)` of each, once its steps are seen in order."""
    found = []
    for episode in replay.episodes():
        numbers = episode.action
        assert (np.diff(numbers) == 1).all()
        assert (episode.next_obs[:, -1, -1] == (numbers + 4) % 256).all()
        found.append((int(numbers[0]), len(numbers), bool(episode.truncated[-1])))
    return found


def test_a_writer_stores_what_the_stateful_would():
    example = {"x": np.zeros((2, 3), "bfloat16"), "key": jax.random.key(0), "n": np.int8(0)}
    buffer, rng = jxr.Buffer(48, 3, sampler=jxr.Prioritized()), np.random.default_rng(0)
    direct, fed = jxr.Stateful(buffer, example), jxr.Stateful(buffer, example)
    with fed, fed.writer([2, 0]) as writer:
        for number, lead in enumerate([(2,), (2,), (4, 2), (2,), (0, 2)]):
            steps = {"x": rng.random((*lead, 3, 2)).swapaxes(-1, -2), "n": np.full(lead, number)}
            steps["key"] = jax.random.split(jax.random.key(number), lead)
            where, priority = rng.integers(2, size=lead), rng.random(lead) if number % 2 else None
            method = "add" if len(lead) == 1 else "extend"
            getattr(direct, method)(steps, where, priority=priority, env=[2, 0])
            getattr(writer, method)(steps, where, priority=priority)
    views = [(x.contents(), x.inspect(x.locate(np.arange(9)))) for x in (direct, fed)]
    for (steps, _), _ in views:
        steps["key"] = jax.random.key_data(steps["key"])
    assert_equal(*views)


def test_a_bad_step_raises_in_its_actor_and_harms_nothing():
    with learner() as replay, replay.writer(0) as one, replay.writer(1) as other:
        for number in range(2):  # the second time, a step like the first has passed
            with pytest.raises(ValueError, match=r"step.obs should have shape \(4, 8\)"):
                one.add(step(number, 9))
            with pytest.raises(ValueError, match="cannot hold"):
                one.add(step(number)._replace(action=2**40))
            with pytest.raises(ValueError, match="priority needs one value per step"):
                one.add(step(number), priority=[1, 2])
            one.add(step(number))
            other.add(step(LIFE + number))
        until(lambda: len(replay) == 4)  # with no flush
        assert episodes(replay) == [(0, 2, False), (LIFE, 2, False)]
    assert episodes(replay) == [(0, 2, True), (LIFE, 2, True)]


def test_who_has_the_rings():
    replay = learner()
    first = replay.writer(0)
    second, unused = (pickle.loads(pickle.dumps(first)) for _ in range(2))
    first.add(step(0))
    first.flush()
    unused.close()
    with pytest.raises(ValueError, match="Ring 0 already has a writer"):
        replay.writer([1, 0])
    second.add(step(LIFE))
    for call in (first.flush, lambda: first.add(step(1))):
        with pytest.raises(RuntimeError, match="taken its rings over"):
            call()
    first.close()
    late = pickle.loads(pickle.dumps(second))
    second.close()
    with pytest.raises(RuntimeError, match="writer is closed"):
        second.add(step(0))
    third = replay.writer(0)
    with pytest.raises(RuntimeError, match="taken its rings over"):
        late.add(step(0))
    assert episodes(replay) == [(0, 1, True), (LIFE, 1, True)]

    folder = Path(third._ticket.address).parent
    assert folder.stat().st_mode & 0o777 == 0o700
    with pytest.raises(multiprocessing.AuthenticationError):
        jxr.Writer(third._ticket._replace(secret=b"a guess")).add(step(0))
    del replay
    assert not folder.exists()
    with pytest.raises(RuntimeError, match="learner has closed"):
        third.add(step(0))


def test_a_robots_writer_hears_of_a_refusal_later_and_holds_only_so_much(monkeypatch):
    monkeypatch.setattr(sender, "_ROBOTS_BYTES", 40 * step(0, 2**15).obs.nbytes * 2)
    with learner(length=64, size=2**15, limit=jxr.RateLimit(1, block_adds=False)) as replay:
        (old := replay.writer(0)).close()
        old, new = pickle.loads(pickle.dumps(old)), replay.writer(0)
        with pytest.raises(RuntimeError, match="taken its rings over"):
            old.add(step(0, 2**15))  # the refusal may be quick enough for this call
            old.flush(LONG)
        with replay._server.lock:  # so the learner cannot even answer
            assert sum(went(new.add, step(number, 2**15)) for number in range(64)) == 39
        new.close()
        assert episodes(replay) == [(0, 39, True)]


def test_the_rate_limit_holds_a_writer_back_and_closing_frees_it():
    replay = learner(limit=jxr.RateLimit(2, min_size=4, slack=8))
    writer, added = replay.writer(0), 0
    with pytest.raises(TimeoutError, match="learner still sampling"):
        for added in range(10**4):
            writer.add(step(added), timeout=0.2)
    assert added <= 2 * 1024
    for size in (8, 12, 16):  # a block is far more than the slack, so it goes in by turns
        until(lambda size=size: len(replay) >= size)
        assert len(replay) == size
        replay.sample(8)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(writer.flush)
        replay.close()
        with contextlib.suppress(RuntimeError):  # if the flush began too late
            waiting.result(LONG)
    assert episodes(replay) == [(0, added, True)]
    with pytest.raises(RuntimeError, match="learner has closed"):
        writer.add(step(added))


@pytest.mark.parametrize("method", slow(METHODS[::-1]))
def test_an_actor_is_killed_and_restarted(method):
    told = multiprocessing.get_context(method).Event()
    with learner(limit=jxr.RateLimit(1, slack=2000)) as replay:
        writers = [replay.writer(env) for env in range(2)]
        with running(method, act, writers[0], 0, told=told):
            assert told.wait(LONG)
            with pytest.raises(ValueError, match="already has a writer"):
                replay.writer(0)
            time.sleep(0.1)
        spare = replay.writer(0) if method == "spawn" else writers[0]
        with (
            running(method, act, spare, 1, 500) as again,
            running(method, act, writers[1], 2, 500) as other,
        ):
            while again.is_alive() or other.is_alive():
                with contextlib.suppress(TimeoutError):
                    replay.sample(64, timeout=0.1)
            assert again.exitcode == other.exitcode == 0
        first, *rest = episodes(replay)
    assert first[1] >= 10 and first[2] and rest == [(LIFE, 500, True), (2 * LIFE, 500, True)]


def test_a_block_that_is_cut_short_is_not_stored():
    with learner() as replay:
        (writer := replay.writer(0)).add(step(0))
        writer.flush()
        line, rows = writer._sender.channel, writer._ticket.encoding
        checked = [writer._checker.add(step(n), None, None, rows.env) for n in (1, 2)]
        data = b"".join(rows.block([rows.encoded(x) for x in checked]))
        line.send_bytes(channel.HEADER.pack(0, 2, len(data)))
        os.write(line.fileno(), data[:-1])
        channel.hang_up(line)  # as its death would
        until(lambda: episodes(replay) == [(0, 1, True)])


@pytest.mark.slow
def test_an_actor_starts_no_backend_and_its_last_steps_arrive():
    with learner() as replay, running("spawn", acting.act_without_jax, replay.writer(1)) as actor:
        assert exit_code(actor) == 0 and episodes(replay) == [(0, 2, True), (2, 1, True)]


@pytest.mark.parametrize(
    ("method", "how"), slow((method, how) for method in METHODS for how in ("kill", "ctrl-c"))
)
def test_actors_end_with_their_learner(method, how):
    command = [sys.executable, acting.__file__, method]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            assert process.stdout.readline() == "running\n"
            process.kill() if how == "kill" else os.killpg(process.pid, signal.SIGINT)
            lines = process.communicate(timeout=LONG)[0].splitlines()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert lines == (["actor 3"] * 2 if how == "kill" else ["actor 4"] * 2 + ["learner True"])


@pytest.mark.slow
def test_saving_and_loading_offloaded_frames_while_actors_run(tmp_path):
    options = {"storage": jxr.Compact(4), "offload": jxr.Offload(tmp_path / "work"), "size": 512}
    limit = jxr.RateLimit(1, slack=300)
    replay, later = learner(**options, limit=limit), learner(**options)

    def learn(batches):
        for _ in range(batches):
            batch = replay.sample(64, timeout=LONG)
            priority = replay.inspect(batch.index)["priority"]
            np.testing.assert_allclose(priority, 1 + batch.data.action % 7, rtol=1e-5)

    with contextlib.ExitStack() as stack:
        both = [
            stack.enter_context(running("fork", act, replay.writer(env), env, size=512))
            for env in range(2)
        ]
        while len(episodes(replay)) < 2:
            learn(1)
        replay.save(tmp_path / "saved")
        learn(5)
        replay.load(tmp_path / "saved")
        learn(10)
        replay.close()
        assert [exit_code(actor) for actor in both] == [3, 3]
    later.load(tmp_path / "saved")
    saved = episodes(later)
    assert [(first, ended) for first, _, ended in saved] == [(0, True), (LIFE, True)]
    assert set(saved) < set(episodes(replay))
