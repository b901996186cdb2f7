"""What takes real processes: kills, rival saves, and one buffer across two of them."""

import random
import signal
import time

import jax
import numpy as np
import pytest
from support.history import assert_equal
from support.pairs import slow
from support.processes import (
    BUFFER,
    COUNTING,
    STEP,
    child,
    filled,
    numbers_in,
    offloaded,
    pair,
    summary,
)

import jaxreplay as jxr

pytestmark = pytest.mark.slow


def kill_when(path, first, saves, pattern):
    """Let `saves` saves finish, then kill the next once a new path matches. Returns its value."""
    with child("keep_saving", path, first) as process:
        for _ in range(saves + 1):
            value = int(process.stdout.readline().split()[1])
        before = set(path.glob(pattern))
        while process.poll() is None and set(path.glob(pattern)) <= before:
            time.sleep(0.001)
        process.kill()
        rest = process.stdout.read().split()
    return int(rest[-1]) if rest else value


def test_a_kill_during_save_leaves_the_previous_checkpoint(tmp_path):
    kill_when(tmp_path, 0, saves=0, pattern="*")
    with pytest.raises(FileNotFoundError, match="no save there finished"):
        jxr.load(tmp_path, BUFFER, STEP)

    interrupted = 0
    for first, pattern in (100, "*"), (200, "*-data-*/*-4-*"), (300, "*-data-*/1-0-*"):
        value = kill_when(tmp_path, first, saves=1, pattern=pattern)
        state = jxr.load(tmp_path, BUFFER, STEP)
        loaded = int(np.asarray(BUFFER.contents(state)[0]).min())
        assert loaded in (value - 1, value)
        assert_equal(state, filled(BUFFER, loaded))
        assert len(list(tmp_path.glob("*data*"))) <= 2
        interrupted += loaded < value
    assert interrupted >= 2


@pytest.mark.devices
@pytest.mark.recent
def test_two_processes_share_a_buffer_and_its_checkpoint(tmp_path):
    sharded = jxr.Sharded(BUFFER, jax.sharding.Mesh(jax.devices(), "data"))
    assert pair("share", tmp_path) == [summary(sharded, filled(sharded, 0))] * 2
    assert_equal(jxr.load(tmp_path, BUFFER, STEP), filled(BUFFER, 0))


def test_two_writers_and_a_reader(tmp_path):
    with child("keep_saving", tmp_path, 0) as first, child("keep_saving", tmp_path, 500) as second:
        seen = set()
        while len(seen) < 4 or max(seen) < 500 or min(seen) >= 500:
            assert first.poll() is None and second.poll() is None
            if not (tmp_path / "jaxreplay.json").exists():
                time.sleep(0.1)
                continue
            state = jxr.load(tmp_path, BUFFER, STEP)
            seen.add(value := int(np.asarray(BUFFER.contents(state)[0]).min()))
            assert_equal(state, filled(BUFFER, value))


def test_a_disk_without_room(tmp_path):
    jxr.save(tmp_path, BUFFER, filled(BUFFER, 7))
    with child("save_without_room", tmp_path) as process:
        assert "left as it was" in process.stdout.read()
    assert_equal(jxr.load(tmp_path, BUFFER, STEP), filled(BUFFER, 7))
    assert len(list(tmp_path.glob("*data*"))) == 1


@pytest.mark.parametrize("kills", slow([2, 6]))
def test_kills_while_it_adds_frees_and_saves_over_earlier_files(kills, tmp_path):
    rng, replay = random.Random(0), offloaded(tmp_path / "mine")
    for _ in range(kills):
        with child("add_free_and_save", tmp_path) as process:
            returned = [process.stdout.readline() for _ in range(3)]
            time.sleep(rng.uniform(0, 0.3))
            process.kill()
            last = int([*returned, *process.stdout.readlines()][-1])
        replay.load(tmp_path / "saved")
        assert numbers_in(replay)[-1] in (last, last + 40)
        assert len(list((tmp_path / "work").iterdir())) == 1  # each run removes the last one's
    assert len(replay) == 256


def test_offloading_to_a_disk_without_room(tmp_path):
    with child("fill_the_disk", tmp_path) as process:
        added = int(process.stdout.read())
    (replay := offloaded(tmp_path)).load(tmp_path / "saved")
    assert numbers_in(replay) == list(range(added)) and 80 < added < 130


def test_a_save_at_exit(tmp_path):
    with child("save_at_exit", tmp_path) as process:
        assert process.wait() == 0 and not list((tmp_path / "work").iterdir())
    (replay := offloaded(tmp_path)).load(tmp_path / "saved")
    assert numbers_in(replay) == list(range(30))


def test_ctrl_c_and_then_save(tmp_path):
    with child("collect_until_interrupted", tmp_path) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        returned = int(process.stdout.readline())
    steps, mask = jax.device_get(COUNTING.contents(jxr.load(tmp_path, COUNTING, 0)))
    assert steps[mask].tolist() in (list(range(returned)), list(range(returned + 1)))
