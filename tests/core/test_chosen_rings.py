"""A write with `env=` does what the same write does when it is padded to all rings and masked."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from support.history import (
    EXAMPLE,
    Source,
    assert_equal,
    check_batch,
    check_contents,
    check_counts,
    pad,
)
from support.model import Model
from support.pairs import first_quick
from support.parts import SETTINGS

import jaxreplay as jxr

NAMES = ["delay, prioritized, compact", "starts, prioritized", "delay, ranking, compact"]
NAMES += ["starts, newest", "whole steps", "full slices, compact"]


def calls(settings, model, rounds):
    """Yields `(method, arguments, options)` for some rings, and does the same to the model."""
    envs, rng = settings.num_envs, np.random.default_rng(0)
    source, ranks = Source(envs), isinstance(settings.sampler, jxr.Prioritized)
    for number in range(rounds):
        env = rng.permutation(envs)[:2] if number % 2 else int(rng.integers(envs))
        chosen = np.isin(np.arange(envs), env)
        if number % 7 == 6:
            where = rng.random(envs) < 0.7
            model.end_episodes(where & chosen)
            yield "end_episodes", (where[env],), {"env": env}
            continue
        method, count = ("extend", 16) if number % 5 == 4 else ("add", 1)
        live = chosen & (rng.random((count, envs)) < 0.8)
        rows = [[source.step(e) if flag else None for e, flag in enumerate(row)] for row in live]
        priority = rng.uniform(0.5, 3, live.shape) if ranks else None
        for t, row in enumerate(rows):
            model.add(row, priority[t] if ranks else None)
        time = 0 if method == "add" else slice(None)
        *given, priority = jax.tree.map(lambda x, i=(time, env): x[i], (*pad(rows), priority))
        yield method, given, {"env": env, "priority": priority}


def follow(buffer, settings):
    state, model = buffer.init(EXAMPLE), Model(settings)
    for method, arguments, options in calls(settings, model, 30):
        state = getattr(buffer, method)(state, *arguments, **options)
        check_contents(buffer, state, model)
        check_counts(buffer, state, model)
    return state, model


@pytest.mark.parametrize("name", first_quick(NAMES))
@pytest.mark.slow
def test_against_the_model(name):
    check_batch(SETTINGS[name], *follow(SETTINGS[name], SETTINGS[name]))


@pytest.mark.slow
@pytest.mark.recent
@pytest.mark.devices
@pytest.mark.filterwarnings("ignore::UserWarning")  # these steps have gaps
@pytest.mark.exhaustive
def test_on_a_sharded_buffer():
    settings = jxr.Buffer(24, 4, sampler=jxr.Prioritized(), starts=jxr.Starts(2))
    sharded = jxr.Sharded(settings, Mesh(jax.devices()[:2], "data"))
    state, replay = follow(sharded, settings)[0], jxr.Stateful(sharded, EXAMPLE)
    for method, arguments, options in calls(settings, Model(settings), 30):
        getattr(replay, method)(*arguments, **options)
    assert_equal(replay.contents(), sharded.contents(state))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_on_a_stateful():
    buffer = SETTINGS[NAMES[0]]
    replay, model = jxr.Stateful(buffer, EXAMPLE), Model(buffer)
    for method, arguments, options in calls(buffer, model, 30):
        getattr(replay, method)(*arguments, **options)
    check_contents(buffer, replay.state, model)
    check_batch(buffer, replay.state, model)


def test_traced_entries_that_repeat_or_name_no_ring_are_skipped():
    buffer = jxr.Buffer(6, 3)
    state = jax.jit(buffer.add)(buffer.init(0), np.arange(1, 6), env=np.array([2, -1, 2, 3, 0]))
    assert buffer.contents(state)[0].tolist() == [[5, 0, 1], [0, 0, 0]] and buffer.size(state) == 2


@pytest.mark.parametrize(
    ("step", "env", "message"),
    [
        (0, 3, "names no ring"),
        (0, -1, "names no ring"),
        (np.zeros(2, int), [1, 1], "names a ring twice"),
        (np.zeros(3, int), [True, False, True], "use where="),
        (0, 1.0, "whole numbers"),
        (0, [0, 1], "give env= as one number"),
        (np.zeros(2, int), 1, "make any env= a list"),
    ],
)
def test_mistakes(step, env, message):
    buffer = jxr.Buffer(6, 3)
    replay = jxr.Stateful(buffer, 0)
    for add in (replay.add, lambda *x, **y: buffer.add(replay.state, *x, **y)):
        with pytest.raises((ValueError, TypeError), match=message):
            add(step, env=env)
    assert len(replay) == 0
