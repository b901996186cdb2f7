"""What a writer has accepted is stored, however its process or its learner ends."""

import multiprocessing
import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import acting
from support.waiting import LONG, exit_code, held, running, until, went

import jaxreplay as jxr
from jaxreplay._writers import sender, server

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")  # JAX warns, but actors use no backend
STRICT = jxr.RateLimit(1, slack=4)


def learner(envs=None, **options):
    return jxr.Stateful(jxr.Buffer(4096, envs), 0, **options)


@pytest.mark.parametrize("drops_its_writer", [False, True])
def test_an_actor_that_returns_waits_for_a_busy_learner(drops_its_writer, monkeypatch):
    monkeypatch.setattr(sender, "PARTING", 0.01)
    go = multiprocessing.Event()

    def act(ticket):
        writer = pickle.loads(ticket) if drops_its_writer else ticket
        writer.add(0)
        writer.flush()
        go.set()
        time.sleep(0.1)
        for number in range(1, 600):
            writer.add(number)

    with learner() as replay:
        ticket = pickle.dumps(replay.writer(0)) if drops_its_writer else replay.writer(0)
        with running("fork", act, ticket) as actor:
            assert go.wait(LONG)
            with replay._gateway.lock:  # as while it compiles
                time.sleep(0.6)
            assert exit_code(actor) == 0 and held(replay) == list(range(600))


def test_an_exiting_actors_steps_pass_the_limit_and_still_count():
    with learner(2, limit=STRICT) as replay:
        waiting = replay.writer(1)  # it waits for the limit, and so keeps the turn
        waiting.extend(np.arange(20))
        until(lambda: len(replay) == 5)
        with running("fork", acting.count, replay.writer(0), 1000) as actor:
            assert exit_code(actor) == 0 and len(replay) == 1005
        assert not went(replay.add, np.zeros(2, int)) and went(replay.sample, 4)


def test_a_writers_own_close_obeys_the_limit():
    with ThreadPoolExecutor(1) as pool, learner(limit=STRICT) as replay:
        acting.count(writer := replay.writer(0), 9)
        closing = pool.submit(writer.close)
        until(lambda: len(replay) == 5)
        time.sleep(0.2)
        assert not closing.done()
        replay.sample(4)
        closing.result(LONG)
        assert len(replay) == 9


@pytest.mark.parametrize("limit", [None, STRICT, jxr.RateLimit(1, block_adds=False)])
def test_close_collects_what_writers_have_accepted(limit, tmp_path):
    replay = learner(limit=limit)
    acting.count(writer := replay.writer(0), 10)
    replay.close()
    replay.save(tmp_path)
    assert held(jxr.Stateful.open(tmp_path)) == list(range(10))
    with pytest.raises(RuntimeError, match="learner has closed"):
        writer.add(10)


def test_a_copy_that_takes_over_collects_the_earlier_ones_steps():
    with learner() as replay:
        acting.count(first := replay.writer(0), 10)
        with pickle.loads(pickle.dumps(first)) as second:
            second.add(10)
        assert held(replay) == list(range(11))


@pytest.mark.parametrize("has_failed", [False, True])
def test_close_gives_up_on_a_frozen_actor_and_says_so(has_failed, monkeypatch):
    monkeypatch.setattr(server, "PATIENCE", 0.3)

    def act(writer):
        writer.add(7)
        writer.flush()
        os.kill(os.getpid(), signal.SIGSTOP)

    replay = learner()
    raised = (
        pytest.raises(KeyError) if has_failed else pytest.raises(RuntimeError, match="1 of its")
    )
    with running("fork", act, replay.writer(0)) as actor, raised, replay:
        os.waitid(os.P_PID, actor.pid, os.WSTOPPED)
        if has_failed:
            raise KeyError
    with pytest.raises(RuntimeError, match="closed"):
        replay.add(8)
    assert held(replay) == [7]


@pytest.mark.slow
def test_a_stateful_that_is_sent_to_a_child_refuses_its_steps():
    replay, (ours, theirs) = learner(), multiprocessing.Pipe()
    with ours, theirs, running("spawn", acting.try_to_add, replay, theirs) as child:
        ours.send(replay)  # as a pool would
        assert ["replay.writer" in ours.recv() for _ in range(2)] == [True, True]
        assert held(ours.recv()) == [7] and exit_code(child) == 0
