"""Every combination of parts against the model, on tiny rings that wrap."""

import copy
import dataclasses
import functools
import re
from pathlib import Path

import jax
import pytest
from history import (
    COMPACT,
    EXAMPLE,
    KEY,
    Source,
    assert_close,
    check_batch,
    check_chances,
    check_counts,
    check_reads,
    check_rows,
    hindsight,
    pad,
    play,
)
from jax.sharding import Mesh
from model import Model
from pairs import first_quick, pairwise, slow

import jaxreplay as jxr

SAMPLERS = {
    "uniform": jxr.Uniform(),
    "distinct": jxr.Uniform(replace=False),
    "prioritized": jxr.Prioritized(),
    "ranking": jxr.GoalRanking(4, alpha=0.7, goal_alpha=0.4),
}
VIEWS = {
    "step": None,
    "n_step": jxr.NStep(5, 0.5, horizon=3),
    "random_n": jxr.NStep(4, 0.9, random=True),
    "return": jxr.NStep(100, 0.5, horizon=50),
    "sequence": jxr.Sequence(3, burn_in=2),
    "sequence_n": jxr.Sequence(3, burn_in=1, each=jxr.NStep(3, 0.5)),
    "crossing": jxr.Sequence(4, burn_in=2, cross_episodes=True),
    "crossing_n": jxr.Sequence(3, each=jxr.NStep(9, 0.5, True, 6), cross_episodes=True),
}
STORAGES = {"dense": None, "compact": COMPACT}


def allowed(sampler, storage, view, relabels):
    return "crossing" not in view if relabels else sampler != "ranking"


QUICK, REST = pairwise(SAMPLERS, STORAGES, VIEWS, [False, True], allowed=allowed)
REST = [case for case in REST if case[0] != "distinct"]  # views cannot tell it from "uniform"


@functools.cache
def history(sampler, storage):
    """States do not depend on the view, so one history serves them all."""
    parts = {"sampler": SAMPLERS[sampler], "storage": STORAGES[storage], "hindsight": hindsight()}
    buffer = jxr.Buffer(20, 3, **parts)
    if sampler == "distinct":  # its states are those of any Uniform
        return buffer, history("uniform", storage)[1]
    return buffer, [(buffer.init(EXAMPLE), Model(buffer)), *play(buffer, seed=len(sampler))]


@pytest.mark.parametrize(("sampler", "storage", "view", "relabels"), sorted(QUICK) + slow(REST))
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
ROOMY = dataclasses.replace(COMPACT, episode_length=3)
PRIORITIZED = jxr.Prioritized(normalize="none")
SETTINGS = {
    "starts, prioritized": jxr.Buffer(18, 2, sampler=STRICT, starts=jxr.Starts(2, 2), delay=2),
    "delay, ranking, compact": jxr.Buffer(20, 2, **RANKING, storage=COMPACT, delay=2),
    "starts, newest": jxr.Buffer(
        24, 2, sampler=jxr.Uniform(newest=3), starts=jxr.Starts(3, 3), storage=ROOMY
    ),
    "whole steps": jxr.Buffer(15, 3),
    "one slot": jxr.Buffer(2, 2, sampler=PRIORITIZED, view=VIEWS["n_step"]),
    "one environment": jxr.Buffer(9, 1, sampler=STRICT, view=VIEWS["sequence"]),
    "many environments": jxr.Buffer(140, 70, view=VIEWS["n_step"]),
    "delay": jxr.Buffer(14, 2, view=VIEWS["n_step"], hindsight=hindsight(), delay=2),
    "delay, prioritized": jxr.Buffer(70, 2, sampler=STRICT, delay=3),
    "delay, prioritized, compact": jxr.Buffer(16, 2, sampler=STRICT, storage=COMPACT, delay=2),
    "ranking beyond the ring": jxr.Buffer(8, 2, sampler=jxr.GoalRanking(9), hindsight=hindsight()),
    "first steps, distinct": jxr.Buffer(
        30, 3, sampler=SAMPLERS["distinct"], starts=jxr.Starts(None), view=VIEWS["sequence"]
    ),
    "full slices, compact": jxr.Buffer(
        20, 2, sampler=PRIORITIZED, starts=jxr.Starts(1, 4), storage=COMPACT, hindsight=hindsight()
    ),
}


@pytest.mark.parametrize("name", first_quick(SETTINGS, 2))
def test_settings_with_pops_and_rewrites(name):
    buffer, drawn = SETTINGS[name], 0
    for state, model in play(buffer, seed=1, rounds=12 if "many" in name else 40, edits=True):
        check_batch(buffer, state, model)
        check_counts(buffer, state, model)
        drawn += len(model.drawable())
    assert drawn > 10


@pytest.mark.parametrize("view", first_quick(sorted(VIEWS, key="sequence_n".__ne__)))
def test_steps_by_position_and_views_per_call(view):
    buffer, states = history("prioritized", "compact")
    plain = dataclasses.replace(buffer, hindsight=None)
    uniform = dataclasses.replace(plain, sampler=jxr.Uniform(newest=7), view=VIEWS[view])
    for state, model in states[::2]:
        check_reads(buffer, state, model, VIEWS[view])
        model = copy.copy(model)
        model.sampler = uniform.sampler
        batch = plain.sample(state, KEY, 512, view=uniform.view, sampler=uniform.sampler)
        assert {step for step, _ in check_rows(uniform, batch, model)} == set(model.chances())
        check_chances(uniform, batch, model)


@pytest.mark.recent
@pytest.mark.devices
@pytest.mark.slow
def test_parts_written_as_the_manual_says(tmp_path):
    manual, parts = (Path(__file__).parent.parent / "docs/contributing.md").read_text(), {}
    for snippet in re.findall(r"(?ms)^```python\n(.*?)^(?:buffer =|```)", manual):
        exec(snippet, parts)
    plain = jxr.Buffer(12, 2, sampler=parts["Reweighted"](), view=parts["NextAction"](), delay=1)
    sharded, model, source = (
        jxr.Sharded(plain, Mesh(jax.devices()[:2], "data")),
        Model(plain),
        Source(2),
    )
    rows = [source.row() for _ in range(7)]
    for row in rows:
        model.add(row)
    state = sharded.extend(sharded.init(EXAMPLE), *pad(rows))
    batch = sharded.sample(state, KEY, 256)
    jxr.save(
        tmp_path,
        sharded,
        state := sharded.update_priorities(state, batch.index, batch.data[0].action),
    )

    held, drawable = model.held, [entry.id for entry in model.drawable()]
    for buffer, loaded in (sharded, state), (plain, jxr.load(tmp_path, plain, EXAMPLE)):
        batch = jax.device_get(buffer.sample(loaded, KEY, 256))
        ids, following = batch.data[0].action, batch.data[1]
        assert sorted(set(ids)) == sorted(drawable)
        assert_close(batch.probability * batch.weight, ids / len(drawable))
        for id, next_id, real in zip(ids, following, batch.mask, strict=True):
            later = [entry.id for entry in model.episode(held[id]) if entry.id > id]
            assert later[:1] == [next_id] * int(real)
