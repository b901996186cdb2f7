"""For tests with threads, signals and processes. Every wait has a limit, so nothing can hang."""

import contextlib
import multiprocessing
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from jaxreplay._checkpoint import blocks

LONG = 120  # seconds


def held(replay):
    steps, mask = jax.device_get(replay.contents())
    return steps[mask].tolist()


def went(call, *arguments):
    """Whether the call could be made without waiting."""
    with contextlib.suppress(TimeoutError):
        call(*arguments, timeout=0)
        return True
    return False


def until(condition):
    deadline = time.monotonic() + LONG
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def alarms(handler):
    previous = signal.signal(signal.SIGALRM, handler)
    try:
        yield
    finally:
        # A handler that is still due would start the timer again, and that alarm would kill us.
        last = signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        assert last is handler


@contextlib.contextmanager
def before_first(owner, name, action):
    """Within it, the first call of that function runs `action` before it does its work."""
    function, actions = getattr(owner, name), [action]

    def wrapped(*arguments, **options):
        if actions:
            actions.pop()()
        return function(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, wrapped)
        yield
    assert not actions


@contextlib.contextmanager
def _paused_in(name, call):
    began, may_end = threading.Event(), threading.Event()

    def pause():
        began.set()
        assert may_end.wait(LONG)

    with before_first(blocks, name, pause), ThreadPoolExecutor(3) as pool:
        job = pool.submit(call)
        until(lambda: began.is_set() or job.done())
        try:
            yield pool
        finally:
            may_end.set()
        job.result(LONG)


def during_a_save(replay, path):
    """Within it, another thread is in the middle of a save. It gives a pool of more threads."""
    return _paused_in("write", lambda: replay.save(path))


def during_a_load(replay, path):
    return _paused_in("read", lambda: replay.load(path, continued=True))


@contextlib.contextmanager
def running(method, target, *arguments, **options):
    process = multiprocessing.get_context(method).Process(
        target=target, args=arguments, kwargs=options
    )
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def exit_code(process):
    process.join(LONG)
    return process.exitcode


def error_in_a_forked_child(call):
    """The type and the message of what the call raises there, or `None`."""
    ours, theirs = multiprocessing.Pipe()

    def report():
        try:
            call()
            theirs.send(None)
        except Exception as error:
            theirs.send(f"{type(error).__name__}: {error}")

    with ours, theirs, running("fork", report) as child:
        assert exit_code(child) == 0
        return ours.recv()


def fresh_process(code, *arguments):
    """Runs code that changes its whole process. `jax`, `jxr`, `np` and `sys` are imported."""
    code = "import sys, jax, jaxreplay as jxr, numpy as np\n" + textwrap.dedent(code)
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=3 * LONG)
    assert result.returncode == 0, result.stderr
    return result
