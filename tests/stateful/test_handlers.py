"""A signal's handler may use a `Stateful` at any moment, and the process's handlers stay intact."""

import contextlib
import itertools
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from support.pairs import first_quick, slow
from support.waiting import alarms, held

import jaxreplay as jxr
from jaxreplay._checkpoint import io

PACKAGE = str(Path(jxr.__file__).parent)


@contextlib.contextmanager
def alarm_at(point, every_opcode):
    """Send a real signal at that line, or opcode, of those that run anywhere in the package."""
    passed, previous = itertools.count(), sys.gettrace()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        frame.f_trace_opcodes = every_opcode
        if next(passed) == point:
            sys.settrace(None)
            signal.raise_signal(signal.SIGALRM)
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


class Script:
    """Numbers its steps, and knows which were stored and in which order."""

    def __init__(self, **options):
        self.replay = jxr.Stateful(jxr.Buffer(32, sampler=jxr.Prioritized()), 0, **options)
        self.numbers, self.own, self.handled = itertools.count(1), [], []
        self.add(self.own)
        self.index = self.replay.sample(2).index

    def add(self, log, **options):
        self.replay.add(number := next(self.numbers), **options)
        log.append(number)

    def update(self):
        self.replay.update_priorities(self.index, np.ones(2))

    def usual(self):
        self.add(self.own)
        self.replay.sample(2)
        self.update()
        self.add(self.own)
        self.update()  # sends what waits
        self.add(self.own)
        self.add(self.own, priority=2.0)  # another form, so it sends what waits too

    def rare(self):
        self.add(self.own)
        self.replay.extend(np.array([number := next(self.numbers)]))
        self.own.append(number)
        self.replay.read(self.index)
        self.add(self.own)
        self.replay.buffer = self.replay.buffer
        self.replay.save("nowhere")

    def check(self, steps):
        assert sorted(steps) == sorted(self.own + self.handled)
        assert [step for step in steps if step in self.own] == self.own

    def restart(self):
        """Keeps one step, so that there is always something to draw."""
        self.replay.pop(32)
        self.own, self.handled = [], []
        self.add(self.own)


ACTIONS = "add", "update and add", "sample", "save"
LIMITED = {"prefetch": 1, "limit": jxr.RateLimit(1, slack=1e9)}


@pytest.mark.parametrize(
    ("action", "calls", "every_opcode", "options"),
    first_quick((action, "usual", False, {}) for action in reversed(ACTIONS))
    + slow([(action, "usual", True, {}) for action in ACTIONS], most=1)
    + slow([(action, "usual", False, LIMITED) for action in (*ACTIONS, "replace")], most=1)
    + slow([(action, "rare", False, {}) for action in reversed(ACTIONS)], most=1),
)
def test_a_handler_at_every_point(action, calls, every_opcode, options, monkeypatch):
    script, runs = Script(**options), []

    def save(path, buffer, state, more):
        """Reads all, as the real one does, which is too slow to run at every point."""
        steps, mask = jax.device_get(buffer.contents(state))
        steps = steps[mask].tolist()
        assert len(set(steps)) == len(steps) and set(script.own) <= set(steps)

    def handler(*_):
        if action == "update and add":
            script.update()
        if "add" in action:
            script.add(script.handled)
        elif action == "sample":
            assert script.replay.sample(2).mask.all()
        elif action == "save":
            script.replay.save("nowhere")
        else:
            script.replay.buffer = script.replay.buffer
        runs.append(point)

    monkeypatch.setattr(io, "write", save)
    getattr(script, calls)()
    with alarms(handler):
        for point in itertools.count():
            script.restart()
            with alarm_at(point, every_opcode):
                getattr(script, calls)()
            script.check(held(script.replay))
            if runs[-1:] != [point]:  # the calls ended before this point
                break
    assert runs == list(range(point)) and point > 200


@pytest.mark.parametrize("is_connected", first_quick([True, False]))
def test_a_handler_that_closes_a_writer_at_every_point_of_its_add(is_connected):
    writers, returned = [], []
    with jxr.Stateful(jxr.Buffer(2048), 0) as replay, alarms(lambda *_: writers.pop().close()):
        for point in itertools.count():
            writers.append(writer := replay.writer(0))
            if is_connected:
                writer.add(-1)
            try:
                with alarm_at(point, every_opcode=False):
                    writer.add(point)
                returned.append(point)
            except RuntimeError as error:
                assert "writer is closed" in str(error)
            if writers:  # the call ended before this point
                break
        writer.close()
        assert [step for step in held(replay) if step >= 0] == returned
    assert 1 < len(returned) < point


def test_a_handler_while_the_users_function_is_traced(tmp_path):
    replay, seen = jxr.Stateful(jxr.Buffer(8), 0, output=jax.devices()[-1]), []

    def handler(number, frame):
        replay.add(7)
        replay.extend(np.array([8]))
        seen.extend([len(replay), replay.sample(1).data.item(), replay.pop(1)[0].item()])
        replay.save(tmp_path)

    def learner(x):
        signal.raise_signal(signal.SIGALRM)
        with pytest.raises(TypeError, match="inside jit"):
            replay.sample(1)
        return 2 * x

    with alarms(handler):
        assert jax.jit(jax.grad(learner))(1.0) == 2
    assert seen in ([2, 7, 7], [2, 8, 7]) and held(replay) == [8]
    replay.load(tmp_path)
    assert held(replay) == [8]


@pytest.mark.parametrize("handler", [signal.default_int_handler, lambda *_: sys.exit()])
def test_only_ctrl_c_interrupts_a_save(handler, monkeypatch):
    replay, finished = jxr.Stateful(jxr.Buffer(8), 0), []

    def save(*_):
        signal.raise_signal(signal.SIGALRM)
        finished.append(True)

    monkeypatch.setattr(io, "write", save)
    with alarms(handler), pytest.raises((KeyboardInterrupt, SystemExit)):
        replay.save("nowhere")
    assert bool(finished) == (handler is not signal.default_int_handler)


def child(code):
    prelude = "import jax, jaxreplay as jxr\n"
    return subprocess.run([sys.executable, "-c", prelude + code], capture_output=True, text=True)


@pytest.mark.slow
def test_handlers_in_c_and_their_flags_stay():
    result = child("""
import ctypes, faulthandler, os, signal, threading, time
signal.signal(signal.SIGTERM, lambda *_: print("Python's handler"))
faulthandler.register(signal.SIGTERM, chain=True)
signal.signal(signal.SIGUSR1, lambda *_: None)
signal.siginterrupt(signal.SIGUSR1, False)  # as asyncio does
replay = jxr.Stateful(jxr.Buffer(8), 0)
replay.add(1)
replay.sample(1)
signal.raise_signal(signal.SIGTERM)

source, sink = os.pipe()
def disturb():
    for _ in range(20):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        time.sleep(0.005)
    os.write(sink, b"x")
threading.Thread(target=disturb).start()
print("read gave", ctypes.CDLL(None).read(source, ctypes.create_string_buffer(1), 1))
""")
    assert result.stdout.splitlines() == ["Python's handler", "read gave 1"], result.stderr
    assert "most recent call first" in result.stderr


@pytest.mark.slow
def test_prefetching_goes_on_after_the_main_thread_has_ended():
    result = child("""
import threading
replay = jxr.Stateful(jxr.Buffer(8), 0, output=jax.devices()[0], prefetch=2)
replay.add(7)
replay.sample(1)
def learn():
    threading.main_thread().join()
    print(sum(replay.sample(1).data.item() for _ in range(5)))
threading.Thread(target=learn).start()
""")
    assert result.stdout == "35\n", result.stderr
