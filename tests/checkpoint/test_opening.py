"""`Stateful.open`: every checkpoint opens without an example, and a false one costs no memory."""

import collections
import dataclasses
import enum
import json
import shutil
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.history import COMPACT, EXAMPLE, assert_equal, hindsight
from support.manifests import edited
from support.pairs import first_quick, slow
from support.paths import FIXTURES, needs_orbax
from support.released import Joint, enum_step

import jaxreplay as jxr
from jaxreplay._checkpoint import tables

STEP = jxr.Transition(0.0, 0, 0.0, 0.0, False, False)
SAVED = sorted((x.parent for x in FIXTURES.glob("*/*/jaxreplay.json")), reverse=True)
PARTS = {
    "uniform": {},
    "prioritized": {"sampler": jxr.Prioritized(), "storage": COMPACT, "delay": 1},
    "offloaded": {"sampler": jxr.Prioritized(), "storage": COMPACT, "delay": 1},
    "ranking": {"sampler": jxr.GoalRanking(3), "hindsight": hindsight("future")},
    "starts": {"sampler": jxr.Prioritized(), "starts": jxr.Starts(2)},
}


def held(replay):
    """Every leaf of the steps that are held, as bytes, ring after ring."""
    steps, mask = replay.contents() if isinstance(replay, jxr.Stateful) else replay
    leaves = [
        jax.random.key_data(x) if "key" in str(x.dtype) else x for x in jax.tree.leaves(steps)
    ]
    rows = [np.asarray(x).swapaxes(0, mask.ndim - 1)[np.asarray(mask).T] for x in leaves]
    return [(str(x.dtype), x.shape, x.tobytes()) for x in rows]


@pytest.mark.parametrize(
    "path",
    [SAVED[0], *(pytest.param(x, marks=pytest.mark.slow) for x in SAVED[1:])],
    ids=lambda x: f"{x.parent.name}/{x.name}",
)
def test_every_saved_checkpoint(path):
    saved = json.loads((path / "jaxreplay.json").read_text())
    if saved["format"] < 3:
        needs_orbax()
    replay = jxr.Stateful.open(path, check=False)
    assert len(replay) == np.sum(saved["sizes"]) and replay.buffer.view is None
    if path.parent.name == "flashbax":  # its steps have no flags, and so no episodes
        assert set(replay.sample(2).data) == {"id", "x"}
    else:
        assert isinstance(replay.sample(2, view=jxr.NStep(2, 0.5)).data, jxr.NStepTransition)
    if path.name in PARTS and path.parent.name != "flashbax":
        buffer = jxr.Buffer(24, 4, **PARTS[path.name])
        state = jxr.load(path, buffer, EXAMPLE)
        assert held(replay) == held(buffer.contents(state))
        assert held(jxr.Stateful.open(path, buffer)) == held(replay)
        assert replay.buffer.sampler == (jxr.Uniform() if "rank" in path.name else buffer.sampler)
        if path.name != "ranking":
            places = np.arange(6)[:, None], np.arange(4)[None]
            theirs = buffer.inspect(state, buffer.locate(state, *places))
            assert np.allclose(
                replay.inspect(replay.locate(*places))["priority"], theirs["priority"]
            )
    if "offloaded" in saved:
        with pytest.raises(ValueError, match="With offload="):
            _ = replay.state


class Colour(enum.IntEnum):
    RED = 7


class Pair(NamedTuple):
    second: Any
    first: Any


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass
class Unnamed:
    parts: list

    def tree_flatten(self):
        return self.parts, None

    @classmethod
    def tree_unflatten(cls, _, parts):
        return cls(list(parts))


KEYS = ["a", "a.b", "it's", '"]["', "\\", "", "é\n\x1b[0m", "__import__('os')", "0", "$x$", "a\\'"]
DTYPES = [bool, "int8", "uint16", "int32", "uint32", "float16", "float32", "complex64", "bfloat16"]
DTYPES += ["int4", "uint4", "float8_e4m3fn", "float8_e5m2", "uint8", "threefry2x32", "rbg"]


def random_step(rng, lead, dtypes, depth=2):
    """A step, and the same in the containers that `open` should give it."""
    if not depth:
        shape, dtype = lead + tuple(rng.integers(1, 4, rng.integers(3))), next(dtypes)
        if dtype in ("threefry2x32", "rbg"):
            return (jax.random.split(jax.random.key(rng.integers(99), impl=dtype), shape),) * 2
        return (rng.integers(0, 4, shape).astype(jnp.dtype(dtype)),) * 2
    (a, x), (b, y) = (random_step(rng, lead, dtypes, depth - 1) for _ in range(2))
    one, two = (KEYS[n] for n in rng.permutation(len(KEYS))[:2])
    return [
        ({one: a, two: b}, {one: x, two: y}),
        ([a, b], (x, y)),
        (Pair(a, b), {"second": x, "first": y}),
        ({-1: a, np.int64(3): b}, {-1: x, 3: y}),
        ((a, None, b), {0: x, 2: y}),
        (Unnamed([a, b]), (x, y)),
        ({(1, "]"): a, (2, ""): b}, {(1, "]"): x, (2, ""): y}),
        (
            collections.OrderedDict([(2.5, a), (one, b)]),
            collections.OrderedDict([(2.5, x), (one, y)]),
        ),
        ({Colour.RED: (a, b)}, {7: (x, y)}),
    ][rng.integers(9)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", first_quick(range(16)))
def test_random_steps(seed, tmp_path):
    rng, stack = np.random.default_rng(seed), [(), (2,), (), (2, 3)][seed % 4]
    dtypes = iter(DTYPES[seed * 5 % 16 :] + DTYPES)
    steps, expected = random_step(rng, (*stack, 5, 2), dtypes, 2 + seed % 2)
    buffer = jxr.Buffer(8, 2, sampler=jxr.Prioritized() if seed % 3 else None)

    def filled(steps):
        return buffer.extend(buffer.init(jax.tree.map(lambda x: x[0, 0], steps)), steps)

    for _ in stack:
        filled = jax.vmap(filled)
    jxr.save(tmp_path, buffer, filled(steps))
    index = tuple(int(rng.integers(n)) for n in stack)
    replay = jxr.Stateful.open(tmp_path, stack_index=index or None)
    expected = jax.tree.map(lambda x: x[index][1:], expected)
    assert jax.tree.structure(replay.contents()[0]) == jax.tree.structure(expected)
    assert held(replay) == held((expected, np.ones((4, 2), bool)))

    replay.save(tmp_path / "again")  # which the program that made the steps can load
    example = jax.tree.map(lambda x: x[index][0, 0], steps)
    again = buffer.contents(jxr.load(tmp_path / "again", buffer, example))
    assert held(again) == held((jax.tree.map(lambda x: x[index][1:], steps), again[1]))


class Mine(NamedTuple):
    obs: Any
    reward: Any
    terminated: Any
    truncated: Any


@pytest.mark.parametrize(
    ("step", "kind"),
    first_quick(
        [
            (Mine(0.0, 0.0, 0.5, False), dict),
            (Mine(0.0, 0, False, False), dict),
            (Mine(0.0, 0.0, False, False), jxr.Transition),
            (STEP._asdict(), dict),
            (STEP._replace(next_obs=None, terminated=np.zeros(2)), jxr.Transition),
            (1.5, jax.Array),
        ]
    ),
)
def test_what_becomes_a_transition(step, kind, tmp_path):
    buffer = jxr.Buffer(4)
    jxr.save(tmp_path, buffer, state := buffer.add(buffer.init(step), step))
    replay = jxr.Stateful.open(tmp_path)
    assert isinstance(replay.sample(1).data, kind)
    assert sorted(held(replay)) == sorted(held(buffer.contents(state)))


def test_keys_that_are_enums_come_back_as_their_values():
    opened = jxr.Stateful.open(FIXTURES / "v4" / "enums")
    replay = jxr.Stateful(jxr.Buffer(32), enum_step(0))
    replay.add_episodes(opened.episodes())
    assert opened.sample(1).data.obs.keys() == {"wrist"}
    assert replay.contents()[0].extras[Joint.ELBOW].tolist() == [x / 4 for x in range(3, 35)]


def test_numpys_keys_are_pythons(tmp_path):
    buffer, step = jxr.Buffer(4), {np.int64(9): 1.0, np.int64(10): 2.0}
    jxr.save(tmp_path, buffer, buffer.add(buffer.init(step), step))
    steps, _ = buffer.contents(jxr.load(tmp_path, buffer, {9: 0.0, 10: 0.0}))
    assert (steps[9][0], steps[10][0]) == (1, 2)


@pytest.mark.slow
@pytest.mark.parametrize(("stack", "shared"), [(3, False), (1, False), (3, True)])
def test_compact_has_room_for_every_step(stack, shared, tmp_path):
    frames = np.arange(2 * 60 * stack).reshape(2, 60, stack)
    if shared:
        frames = np.arange(60)[:, None] // 4 * 99 + np.arange(60)[:, None] + np.arange(3)
        frames = np.stack([frames, frames + 1])
    time = np.arange(60)
    steps = jxr.Transition(frames[0], time, time * 0.0, frames[1], time % 4 == 3, time < 0)
    buffer = jxr.Buffer(400, storage=jxr.Compact(stack))
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
    jxr.save(tmp_path, buffer, state)
    replay = jxr.Stateful.open(tmp_path)
    assert len(replay) == 60 and held(replay) == held(buffer.contents(state))


class Cameras(NamedTuple):
    wrist: Any
    front: Any


class Lookalike(NamedTuple):
    obs: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any


@pytest.mark.parametrize("kind", slow(["fields in another order", "twins kept apart", "one array"]))
def test_frames_that_were_numbered_otherwise(kind, tmp_path):
    a, b = np.random.default_rng(0).integers(0, 256, (2, 40, 1024), np.uint8)
    flags = np.zeros(40, bool)
    steps = {"f": Cameras(a, b), "t": Lookalike(a, flags * 1.0, b, flags, flags), "o": a}[kind[0]]
    old = jxr.Stateful(jxr.Buffer(24), jax.tree.map(lambda x: x[0], steps), offload=jxr.Offload())
    old.extend(steps)
    old.save(tmp_path / "replay")
    for options in {}, {"offload": jxr.Offload(tmp_path / "frames")}, {"offload": None}:
        replay = jxr.Stateful.open(tmp_path / "replay", check=False, **options)
        for _ in range(2):  # the second time, after old frames were freed
            assert sorted(held(replay)) == sorted(held(old.contents()))
            replay.extend(replay.pop(24)[0])


@pytest.mark.slow
def test_it_goes_on_as_load_does(tmp_path):
    buffer = jxr.Buffer(16, sampler=jxr.Prioritized())
    replay = jxr.Stateful(buffer, 0, prefetch=2)
    replay.extend(np.arange(9), priority=np.arange(9))
    replay.sample(8)
    replay.save(tmp_path)
    opened = jxr.Stateful.open(tmp_path, buffer, prefetch=2)
    assert_equal(*([x.sample(8) for _ in range(3)] for x in (opened, replay)))
    assert_equal(jxr.Stateful.open(tmp_path, seed=5).key, jxr.Stateful(buffer, 0, seed=5).key)
    with pytest.raises(TypeError, match="no option 'example'"):
        jxr.Stateful.open(tmp_path, example=0)
    with pytest.raises(ValueError, match="one state, not a stack"):
        jxr.Stateful.open(tmp_path, stack_index=0)
    with pytest.raises(ValueError, match=r"sampler was Prioritized.*add_episodes"):
        jxr.Stateful.open(tmp_path, jxr.Buffer(16))


def test_a_stack_is_refused_with_its_shape(tmp_path):
    jxr.save(tmp_path, buffer := jxr.Buffer(4), jax.vmap(buffer.init)(jnp.zeros(3)))
    for index in None, 3, (0, 0), 0.5:
        with pytest.raises(ValueError, match=r"stack of states with shape \(3,\).*stack_index="):
            jxr.Stateful.open(tmp_path, stack_index=index)
    assert len(jxr.Stateful.open(tmp_path, stack_index=-1)) == 0


def more_rows(saved, name, rows):
    for table in saved["tables"]:
        table["rows"] = rows if table["name"] == name else table["rows"]


HUGE = 10**8
LIES = {
    "sizes": lambda x: x.update(sizes=[HUGE] * 4, clocks=[HUGE] * 4),
    "rows": lambda x: (more_rows(x, "steps", HUGE), LIES["sizes"](x)),
    "frames": lambda x: more_rows(x, "step.obs['frames']", HUGE),
    "blocks": lambda x: x["tables"][-1]["blocks"].extend(x["tables"][-1]["blocks"] * 9999),
    "envs": lambda x: x["settings"].update(num_envs=HUGE),
    "stack": lambda x: x.update(stack=[HUGE]),
    "delay": lambda x: x["settings"].update(delay=HUGE),
    "frame_stack": lambda x: x["settings"].update({"frame_stack['frames']": HUGE}),
    "shape": lambda x: x["example"].update({"step.action": f"int32[{HUGE}]"}),
    "frame shape": lambda x: x["example"].update(
        {f"step.{name}['frames']": f"int16[{HUGE}, 3]" for name in ("obs", "next_obs")}
    ),
    "dtype": lambda x: x["example"].update({"step.action": "object[]"}),
    "code": lambda x: x["example"].update({"step.action": "__import__('os').abort()[]"}),
    "a leaf within a leaf": lambda x: x["example"].update({"step.action.x": "int32[]"}),
    "sampler": lambda x: x["settings"].update(sampler="Stateful"),
    "no tables": lambda x: x.pop("tables"),
    "no priorities": lambda x: x["tables"].pop(0),
    "twice the steps": lambda x: x.update(sizes=[12] * 4, clocks=[99] * 4),
    "stale_updates": lambda x: x.update(stale_updates=10**30),
    "max_priority": lambda x: x.update(max_priority=-1),
    "a block's envs": lambda x: x["tables"][0]["blocks"][0][0].update(envs=[0, 10**9]),
    "next_obs": lambda x: x["example"].update({"step.next_obs['frames']": f"int16[{HUGE}, 3]"}),
}


@pytest.mark.parametrize("lie", LIES)
@pytest.mark.parametrize("name", ["prioritized", "offloaded"])
def test_a_false_manifest_is_refused_before_memory_is_taken(name, lie, tmp_path, monkeypatch):
    edited(folder := shutil.copytree(FIXTURES / "v3" / name, tmp_path / name), LIES[lie])
    buffer = jxr.Buffer(24, 4, **PARTS[name])
    replay = jxr.Stateful(buffer, EXAMPLE)
    monkeypatch.setattr(tables.Source, "restore", lambda *_: pytest.fail("It made a state."))
    with pytest.raises(ValueError, match=r"is damaged|If that is right"):
        jxr.Stateful.open(folder)
    for load in lambda: jxr.load(folder, buffer, EXAMPLE), lambda: replay.load(folder):
        with pytest.raises(
            ValueError,
            match="does not match" if lie in ("delay", "sampler", "dtype") else "is damaged",
        ):
            load()


def test_what_no_file_vouches_for_is_refused_at_once(tmp_path, monkeypatch):
    replay = jxr.Stateful(jxr.Buffer(8), np.uint8(0), prefetch=1)
    replay.add(1)
    replay.sample(2)
    monkeypatch.setattr(tables.Source, "restore", lambda *_: pytest.fail("It made a state."))
    for lie, message in [
        (lambda x: x["settings"].update(delay=HUGE), "give open a buffer"),
        (lambda x: x.update(starts_length=HUGE), "give open a buffer"),
        (lambda x: x["stateful"].update(batch_size=[10**9]), r"damaged.*size of its batches"),
        (lambda x: x["stateful"].update(key=10**30), r"damaged.*its key"),
        (lambda x: x["stateful"].update(writers=[5]), r"damaged.*its writers"),
    ]:
        replay.save(tmp_path)
        edited(tmp_path, lie)
        with pytest.raises(ValueError, match=message):
            jxr.Stateful.open(tmp_path, prefetch=1)


@pytest.mark.parametrize("size", [HUGE, 12])
def test_offloaded_frames_must_be_as_large_as_said(size, tmp_path, monkeypatch):
    replay = jxr.Stateful(jxr.Buffer(4), np.zeros(1024, np.uint8), offload=jxr.Offload())
    replay.add(np.ones(1024, np.uint8))
    replay.save(tmp_path)

    def lie(saved):
        saved["example"]["step"] = f"uint8[{size}]"
        saved["offloaded"]["columns"]["steps"]["step"] |= {"shape": [size], "run": 1}

    edited(tmp_path, lie)
    monkeypatch.setattr(tables.Source, "restore", lambda *_: pytest.fail("It made a state."))
    with pytest.raises(ValueError, match=r"is damaged.*the shape of step"):
        jxr.Stateful.open(tmp_path)


def test_64_bits_need_x64(tmp_path):
    folder = shutil.copytree(FIXTURES / "v3" / "starts", tmp_path / "starts")
    edited(folder, lambda x: x["example"].update({"step.action": "int64[]"}))
    with pytest.raises(ValueError, match=r"step.action as int64.*jax_enable_x64"):
        jxr.Stateful.open(folder)


@pytest.mark.slow
def test_a_ranking_opens_into_a_uniform_buffer_of_ones_own():
    first = jxr.Stateful.open(path := FIXTURES / "v3" / "ranking")
    larger = dataclasses.replace(first.buffer, capacity=4 * first.buffer.capacity)
    assert held(jxr.Stateful.open(path, larger)) == held(first)
