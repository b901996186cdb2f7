"""Every combination of parts against the model, on tiny rings that wrap."""

import copy
import dataclasses
import functools
import re

import jax
import pytest
from jax.sharding import Mesh
from support.history import (
    EXAMPLE,
    KEY,
    Source,
    assert_close,
    check_batch,
    check_chances,
    check_counts,
    check_reads,
    check_rows,
    check_views,
    hindsight,
    pad,
    play,
)
from support.model import Model
from support.pairs import first_quick, in_ci, pairwise, slow
from support.parts import (
    SAMPLERS,
    SETTINGS,
    SEVERAL,
    STORAGES,
    VIEWS,
    allowed,
)
from support.paths import ROOT

import jaxreplay as jxr

QUICK, REST = pairwise(SAMPLERS, STORAGES, VIEWS, [False, True], allowed=allowed)
# A view cannot tell which sampler drew its step, so only the other three must also meet at once.
REST = [x for x in REST if x[0] == "uniform" and x[1:] not in {case[1:] for case in QUICK}]


@functools.cache
def history(sampler, storage):
    """States do not depend on the view, so one history serves them all."""
    parts = {"sampler": SAMPLERS[sampler], "storage": STORAGES[storage], "hindsight": hindsight()}
    buffer = jxr.Buffer(20, 3, **parts)
    if sampler == "distinct":  # its states are those of any Uniform
        return buffer, history("uniform", storage)[1]
    return buffer, [(buffer.init(EXAMPLE), Model(buffer)), *play(buffer, seed=len(sampler))]


@pytest.mark.parametrize(("sampler", "storage", "view", "relabels"), in_ci(QUICK, 12) + slow(REST))
def test_batches(sampler, storage, view, relabels):
    buffer, states = history(sampler, storage)
    buffer = dataclasses.replace(
        buffer, view=VIEWS[view], hindsight=hindsight() if relabels else None
    )
    for number, (state, model) in enumerate(states[::3]):
        check_batch(buffer, state, model, jax.random.key(number))


@pytest.mark.parametrize(
    ("sampler", "storage", "relabels"),
    first_quick(
        [
            ("prioritized", "compact", True),
            ("uniform", "dense", False),
            ("ranking", "dense", True),
            ("ranking", "compact", True),
            ("distinct", "compact", False),
        ]
    ),
)
def test_a_dict_of_selections(sampler, storage, relabels):
    buffer, states = history(sampler, storage)
    views = SEVERAL if relabels else SEVERAL | {"crossing": jxr.Select("reward", VIEWS["crossing"])}
    buffer = dataclasses.replace(buffer, view=views, hindsight=hindsight() if relabels else None)
    rows = [
        check_views(buffer, buffer.sample(state, jax.random.key(number), 24), model)
        for number, (state, model) in enumerate(states[::6])
    ]
    assert sum(rows) > 40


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


@pytest.mark.varies
def test_the_parts_that_use_most_of_each_platforms_code():
    buffer, states = history("ranking", "compact")
    for state, model in states[::5]:
        check_batch(dataclasses.replace(buffer, view=VIEWS["n_step"]), state, model)


@pytest.mark.parametrize("name", first_quick(SETTINGS))
@pytest.mark.varies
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
    manual, parts = (ROOT / "docs/contributing.md").read_text(), {}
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
