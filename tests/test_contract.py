"""Every combination of parts against the model, on tiny rings that wrap."""

import dataclasses
import functools

import jax
import pytest
from history import COMPACT, EXAMPLE, check_batch, check_counts, hindsight, play
from model import Model

import jaxreplay as jxr

SAMPLERS = {
    "uniform": jxr.Uniform(),
    "distinct": jxr.Uniform(replace=False),
    "prioritized": jxr.Prioritized(),
    "ranking": jxr.GoalRanking(4, alpha=0.7, goal_alpha=0.4),
}
VIEWS = {
    "step": None,
    "n_step": jxr.NStep(3, 0.5),
    "random_n": jxr.NStep(4, 0.9, random=True),
    "return": jxr.NStep(100, 0.5),
    "sequence": jxr.Sequence(3, burn_in=2),
    "sequence_n": jxr.Sequence(3, burn_in=1, each=jxr.NStep(3, 0.5)),
    "crossing": jxr.Sequence(4, burn_in=2, cross_episodes=True),
    "crossing_n": jxr.Sequence(3, each=jxr.NStep(9, 0.5, random=True), cross_episodes=True),
}
STORAGES = {"dense": None, "compact": COMPACT}


def combinations():
    """Views never see the sampler, so beyond a spread of cases the rest run with the slow tests."""
    for i, sampler in enumerate(SAMPLERS):
        for j, storage in enumerate(STORAGES):
            for k, view in enumerate(VIEWS):
                for relabels in (False, True):
                    if "crossing" in view if relabels else sampler == "ranking":
                        continue
                    marks = (
                        ()
                        if (i + j + k + relabels) % 2 == 0 and sampler != "distinct"
                        else pytest.mark.slow
                    )
                    yield pytest.param(sampler, storage, view, relabels, marks=marks)


@functools.cache
def history(sampler, storage):
    """States do not depend on the view, so one history serves them all."""
    parts = {"sampler": SAMPLERS[sampler], "storage": STORAGES[storage], "hindsight": hindsight()}
    buffer = jxr.Buffer(20, 3, **parts)
    return buffer, [(buffer.init(EXAMPLE), Model(buffer)), *play(buffer, seed=len(sampler))]


@pytest.mark.parametrize(("sampler", "storage", "view", "relabels"), list(combinations()))
def test_batches(sampler, storage, view, relabels):
    buffer, states = history(sampler, storage)
    buffer = dataclasses.replace(
        buffer, view=VIEWS[view], hindsight=hindsight() if relabels else None
    )
    for number, (state, model) in enumerate(states[::3]):
        check_batch(buffer, state, model, jax.random.key(number))


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_counts(sampler, storage):
    buffer, states = history(sampler, storage)
    for state, model in states:
        check_counts(buffer, state, model)
    assert sampler in ("uniform", "distinct") or min(model.stale, model.nonfinite) > 0


@pytest.mark.parametrize("strategy", ["future", "final", "episode", "random"])
def test_strategies(strategy):
    buffer, states = history("uniform", "dense")
    relabel = hindsight(strategy, terminates=False)
    buffer = dataclasses.replace(buffer, view=VIEWS["n_step"], hindsight=relabel)
    for state, model in states[::2]:
        check_batch(buffer, state, model)


RANKING = {"sampler": jxr.GoalRanking(3, goal_beta=0.9), "hindsight": hindsight()}
STRICT = jxr.Prioritized(0.9, 0.7, 0.1, "buffer", stratified=False, initial="max_stored")
SETTINGS = {
    "whole steps": jxr.Buffer(15, 3),
    "one slot": jxr.Buffer(2, 2, sampler=jxr.Prioritized(normalize="none"), view=VIEWS["n_step"]),
    "one environment": jxr.Buffer(9, 1, sampler=STRICT, view=VIEWS["sequence"]),
    "many environments": jxr.Buffer(140, 70, view=VIEWS["n_step"]),
    "delay": jxr.Buffer(14, 2, view=VIEWS["n_step"], hindsight=hindsight(), delay=2),
    "delay, prioritized": jxr.Buffer(70, 2, sampler=STRICT, delay=3),
    "delay, prioritized, compact": jxr.Buffer(16, 2, sampler=STRICT, storage=COMPACT, delay=2),
    "delay, ranking, compact": jxr.Buffer(20, 2, **RANKING, storage=COMPACT, delay=2),
    "ranking beyond the ring": jxr.Buffer(8, 2, sampler=jxr.GoalRanking(9), hindsight=hindsight()),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings(name):
    buffer = SETTINGS[name]
    for state, model in play(buffer, seed=1, rounds=12 if "many" in name else 30):
        check_batch(buffer, state, model)
        check_counts(buffer, state, model)
