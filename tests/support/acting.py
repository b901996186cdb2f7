"""Actors for the tests of `Writer`. A step's action counts the steps of its actor's life."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import sys
import time

import numpy as np

import jaxreplay as jxr

LIFE = 10**6  # an actor's life numbers its steps from a multiple of this


def step(number, size=8):
    frames = (number + np.arange(5)[:, None] + np.zeros(size, int)).astype(np.uint8)
    return jxr.Transition(frames[:4], number, 1.0, frames[1:], False, False)


def act(writer, life, count=None, size=8, told=None):
    """Adds `count` steps, or goes on until it is stopped. It exits with 3 if the learner goes."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with writer:
            for number in itertools.islice(itertools.count(life * LIFE), count):
                writer.add(step(number, size), priority=1 + number % 7)
                if told and number == life * LIFE + 9:
                    writer.flush()
                    told.set()
    except RuntimeError:
        sys.exit(3)
    except KeyboardInterrupt:
        sys.exit(4)


def count(writer, steps):
    """Adds so many numbers, and neither flushes nor closes."""
    for number in range(steps):
        writer.add(number)


def try_to_add(replay, pipe):
    """To its parent's `Stateful`, twice, and then to one of its own, which it sends back."""
    for each in replay, pipe.recv():
        try:
            each.add(7)
            pipe.send("It was added.")
        except RuntimeError as error:
            pipe.send(str(error))
    (own := jxr.Stateful(jxr.Buffer(4), 0)).add(7)
    pipe.send(own)


def act_without_jax(writer):
    from jax._src import xla_bridge

    writer.add(step(0))
    writer.extend(jxr.Transition(*(np.stack([x]) for x in step(1)[:6])))
    writer.end_episodes()
    writer.add(step(2))  # and it ends without closing the writer
    assert not xla_bridge.backends_are_initialized()


def learn(method):
    """Run as a script: a learner whose two actors wait for a rate limit that never lets up."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    context = multiprocessing.get_context(method)
    replay = jxr.Stateful(jxr.Buffer(1000, 2), step(0), limit=jxr.RateLimit(1, min_size=200))
    actors = []
    for env in range(2):  # the second is started while the first is connected
        told = context.Event()
        actors.append(context.Process(target=_report, args=(replay.writer(env), env, told)))
        actors[-1].start()
        while not told.wait(0.01):
            if replay.can_sample(200):
                with contextlib.suppress(TimeoutError):
                    replay.sample(64, timeout=0)
    try:
        print("running", flush=True)
        time.sleep(600)
    except KeyboardInterrupt:
        for actor in actors:  # it has not closed the buffer, so they must give up by themselves
            actor.join()
        print("learner", len(replay) >= 20, flush=True)


def _report(writer, life, told):
    try:
        act(writer, life, told=told)
    except SystemExit as stop:
        os.write(1, b"actor %d\n" % stop.code)


if __name__ == "__main__":
    learn(sys.argv[1])
