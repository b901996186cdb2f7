"""Every call that changes something, in every circumstance, against the plain-list model.

In each cell the call works or raises with its cause, and the checkpoint on disk still loads. CI
runs every third cell, and so each call and each circumstance several times.
`make test-exhaustive` runs all the others.
"""

import contextlib
import copy
import dataclasses
import functools
import itertools
import random
import signal

import jax
import numpy as np
import pytest
from support.history import (
    COMPACT,
    EXAMPLE,
    Source,
    assert_close,
    check_rows,
    check_steps,
    enable_x64,
    pad,
    stack,
)
from support.model import Model
from support.waiting import (
    LONG,
    alarms,
    before_first,
    during_a_load,
    during_a_save,
    error_in_a_forked_child,
    until,
)

import jaxreplay as jxr
from jaxreplay._checkpoint import blocks
from jaxreplay._stateful import programs, store

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*fork",  # JAX warns, but no child uses a backend
    "ignore:There is a gap",  # `load` leaves one in the ring that has no writer
    "ignore:Episodes keep ending",  # the source goes on after its episode was ended
    "ignore:Compact holds only",  # so that steps also leave early
)

BUFFER = jxr.Buffer(
    24, 2, sampler=jxr.Prioritized(), view=jxr.NStep(3, 0.5), storage=COMPACT, track_episodes=True
)
OTHER_BUFFER = dataclasses.replace(BUFFER, view=jxr.NStep(2, 0.25))
_PROGRAMS = {}


@pytest.fixture(autouse=True)
def shared_programs(monkeypatch):
    """Or each cell would spend seconds compiling what the one before it had."""

    def shared(buffer, state):
        key = buffer, jax.tree.structure(state)
        return _PROGRAMS.setdefault(key, programs.Programs(buffer, state))

    monkeypatch.setattr(store, "Programs", shared)


class World:
    """A `Stateful` in use, and its model. Ring 0 gets its steps directly, and ring 1 by a writer.

    A call does its work and returns its effect: a function that does the same to the model.
    """

    def __init__(self, path, offload, prefetch, limit):
        self.path, self.prefetch, self.is_closed = path / "saved", prefetch, False
        self.options = {
            "offload": jxr.Offload(path / "work", ["frames"]) if offload else None,
            "prefetch": prefetch,
            "limit": jxr.RateLimit(1, slack=10**6) if limit else None,
        }
        self.replay, self.model = jxr.Stateful(BUFFER, EXAMPLE, **self.options), Model(BUFFER)
        self.source, self.writer = Source(2, skip=0, jump=0, end=0.1), self.replay.writer(1)
        self.has_writer = True
        for call in self.extend, self.writer_extend, self.save, self.sample, self.writer_add:
            call()()
        self.index, self.id = self.replay.locate([-1], 0), self.model.rings[0][-1].id
        self.add()()  # it is still waiting to be written

        rows = [self.source.row() for _ in range(4)]
        self.other_state = BUFFER.extend(BUFFER.init(EXAMPLE), *pad(rows))
        self.other_model = Model(BUFFER)
        for row in rows:
            self.other_model.add(row)

    def _steps(self, env, count):
        steps = [self.source.step(env) for _ in range(count)]
        rows = [[None, step] if env else [step, None] for step in steps]
        return steps, lambda: [self.model.add(row) for row in rows]

    def _go_on_from(self, model):
        self.model = copy.deepcopy(model)
        self.model.end_episodes([False, True])

    def add(self):
        (step,), effect = self._steps(0, 1)
        self.replay.add(step, env=0)
        return effect

    def extend(self):
        steps, effect = self._steps(0, 4)
        self.replay.extend(stack(steps), env=0)
        return effect

    def add_episodes(self):
        steps, added = self._steps(0, 1)
        self.replay.add_episodes([stack(steps)], env=0)
        end = lambda: self.model.end_episodes([True, False])  # noqa: E731
        return lambda: (end(), added(), end())

    def update_priorities(self):
        self.replay.update_priorities(self.index, [7.0])
        return lambda: self.model.update([(self.id, None, 7.0)])

    def end_episodes(self):
        self.replay.end_episodes(env=0)
        return lambda: self.model.end_episodes([True, False])

    def rewrite(self):
        self.replay.rewrite(self.index, {"reward": np.array([9.0])})

        def effect():
            entry = self.model.held[self.id]
            entry.step = entry.step._replace(reward=np.float32(9))

        return effect

    def sample(self):
        self.replay.sample(8)
        return lambda: None

    def pop(self):
        popped = self.replay.pop(2)
        return lambda: check_steps(*jax.device_get(popped), self.model.pop(2), 2)

    def save(self):
        self.replay.save(self.path)
        return self.note_saved

    def note_saved(self):
        self.saved = copy.deepcopy(self.model)

    def load(self):
        self.replay.load(self.path, continued=True)
        return self.note_loaded

    def note_loaded(self):
        self._go_on_from(self.saved)

    def assign_state(self):
        self.replay.state = self.other_state
        return lambda: self._go_on_from(self.other_model)

    def assign_buffer(self):
        self.replay.buffer = OTHER_BUFFER
        return lambda: None

    def close(self):
        self.replay.close()

        def effect():
            self.is_closed = True
            self.model.end_episodes([False, True])

        return effect

    def writer_add(self):
        (step,), effect = self._steps(1, 1)
        self.writer.add(step)
        self.writer.flush(LONG)
        return effect

    def writer_extend(self):
        steps, effect = self._steps(1, 4)
        self.writer.extend(stack(steps))
        self.writer.flush(LONG)
        return effect

    def writer_end_episodes(self):
        self.writer.end_episodes()
        self.writer.flush(LONG)
        return lambda: self.model.end_episodes([False, True])

    def writer_close(self):
        self.writer.close()

        def effect():
            self.has_writer = False
            self.model.end_episodes([False, True])

        return effect

    def new_writer(self):
        self.writer.close()
        self.writer = self.replay.writer(1)
        added = self.writer_add()
        return lambda: (self.model.end_episodes([False, True]), added())

    def check(self):
        check_held(self.replay, self.model)
        with jxr.Stateful(BUFFER, EXAMPLE, **self.options) as later:
            later.load(self.path)
            self.saved.end_episodes([False, True])
            check_held(later, self.saved)
        if self.is_closed:
            for call in self.add, self.sample, self.writer_add:
                with pytest.raises(RuntimeError, match="closed"):
                    call()
            return
        for call in [self.add] + [self.writer_add] * self.has_writer:  # it can go on
            call()()
        check_held(self.replay, self.model)
        batches = [self.replay.sample(8) for _ in range(self.prefetch + 1)]
        check_rows(self.replay.buffer, batches[-1], self.model)


def check_held(replay, model):
    check_steps(*jax.device_get(replay.contents()), model.rings, model.length)
    for env, ring in enumerate(model.rings):
        found = replay.inspect(replay.locate(np.arange(model.length), env))["priority"]
        assert_close(np.asarray(found)[: len(ring)], np.array([x.priority for x in ring]), 1e-4)


WRITES = ["add", "extend", "update_priorities", "end_episodes"]
WRITERS_CALLS = ["writer_add", "writer_extend", "writer_end_episodes", "writer_close"]
CALLS = [*WRITES, "rewrite", "sample", "pop", "save", "load", "assign_state", "assign_buffer"]
CALLS += ["close", "new_writer", *WRITERS_CALLS, "add_episodes"]


def while_saving(world, name):
    with during_a_save(world.replay, world.path) as pool:
        job = pool.submit(getattr(world, name))
        if name in (*WRITES, *WRITERS_CALLS, "close", "new_writer"):  # these wait for no save
            job.result(LONG)
    world.note_saved()
    job.result(LONG)()


def while_loading(world, name):
    with during_a_load(world.replay, world.path) as pool:
        job = pool.submit(getattr(world, name))
        until(lambda: job.running() or job.done())
    world.note_loaded()
    job.result(LONG)()


def from_a_handler(owner, function, interrupted, world, name):
    effects = []
    with (
        alarms(lambda *_: effects.append(getattr(world, name)())),
        before_first(owner, function, lambda: signal.raise_signal(signal.SIGALRM)),
    ):
        getattr(world, interrupted)()()
    effects[0]()


def after_failures(world, name):
    def fail():
        raise MemoryError

    with pytest.raises(TypeError, match="casting would lose"):
        world.replay.add(EXAMPLE._replace(action=0.5), env=0)
    with pytest.raises(ValueError, match="made for"):
        world.replay.buffer = jxr.Buffer(5)
    for owner, function, call in [
        (programs.Programs, "cycle", world.sample),
        (blocks, "write", world.save),
        (blocks, "read", world.load),
    ]:
        with before_first(owner, function, fail), pytest.raises(MemoryError):
            call()
    getattr(world, name)()()


def in_a_forked_child(world, name):
    error = error_in_a_forked_child(getattr(world, name))
    if name in ("close", "writer_close"):  # a copy that never wrote has nothing to close
        assert error is None
    elif name not in WRITERS_CALLS:
        assert error.startswith("RuntimeError") and "replay.writer" in error
    else:  # the child's copy has taken the ring over, and its episode has ended with it
        assert error is None
        _, added = world._steps(1, {"writer_add": 1, "writer_extend": 4}.get(name, 0))
        for effect in lambda: None, added:
            effect()
            world.model.end_episodes([False, True])
        with pytest.raises(RuntimeError, match="taken its rings over"):
            world.writer.flush(LONG)
        until(lambda: not world.replay._server.open_rings())
        world.has_writer = False


def under(setting, world, name):
    with setting():
        effect = getattr(world, name)()
    effect()


def a_mesh():
    if jax.__version_info__ < (0, 10, 2) or jax.device_count() < 4:
        pytest.skip("needs JAX 0.10.2 and 4 devices")
    return jax.set_mesh(jax.make_mesh((4,), ("x",)))


SETTINGS = {
    "the transfer guard": lambda: jax.transfer_guard("disallow_explicit"),
    "a mesh": a_mesh,
    "rbg keys": lambda: jax.default_prng_impl("rbg"),
    "no legacy keys": lambda: jax.legacy_prng_key("error"),
    "x64": lambda: enable_x64(True),
    "checks for NaN": jax.debug_nans,
}
CIRCUMSTANCES = {
    "during a save": while_saving,
    "during a load": while_loading,
    "handler in a sample": functools.partial(from_a_handler, programs.Programs, "cycle", "sample"),
    "handler in a save": functools.partial(from_a_handler, blocks, "write", "save"),
    "handler in a load": functools.partial(from_a_handler, blocks, "read", "load"),
    "after failures": after_failures,
    "in a forked child": in_a_forked_child,
    **{f"under {name}": functools.partial(under, setting) for name, setting in SETTINGS.items()},
}
OPTIONS = list(itertools.product([False, True], [0, 2], [False, True]))


def cells():
    """Each pair runs with a seeded set of options, and with the opposite of each option."""
    rng, weekly = random.Random(0), [pytest.mark.slow, pytest.mark.exhaustive]
    for row, call in enumerate(CALLS):
        for column, circumstance in enumerate(CIRCUMSTANCES):
            options = rng.randrange(len(OPTIONS)) if row else 0  # the quick ones compile least
            marks = weekly if (row + column) % 3 else [pytest.mark.slow] * bool(row)
            yield pytest.param(call, circumstance, *OPTIONS[options], marks=marks)
            yield pytest.param(call, circumstance, *OPTIONS[-1 - options], marks=weekly)


@pytest.mark.parametrize(("call", "circumstance", "offload", "prefetch", "limit"), list(cells()))
def test_a_call_in_a_circumstance(call, circumstance, offload, prefetch, limit, tmp_path):
    world = World(tmp_path, offload, prefetch, limit)
    with world.replay, contextlib.closing(world.writer):
        CIRCUMSTANCES[circumstance](world, call)
        world.check()
