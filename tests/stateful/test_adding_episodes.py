"""`add_episodes`, against lists of episodes."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.history import assert_equal
from support.pairs import first_quick

import jaxreplay as jxr
from jaxreplay._stateful import bulk

STEP = jxr.Transition(0, 0, 0.0, 0, False, False)


def episode(number, length, terminated=False):
    obs = 1000 * number + np.arange(length + 1)
    ends = (np.arange(length) == length - 1) & terminated
    return jxr.Transition(obs[:-1], obs[:-1] % 3, obs[1:] / 2, obs[1:], ends, np.zeros(length))


def numbers(replay):
    return [int(x.obs[0]) // 1000 for x in replay.episodes()]


CASES = [(3, 2**24), (None, 200), (40, 2**24), (3, 500), (1, 2**24), (None, 2**24)]


@pytest.mark.parametrize(("envs", "block_bytes"), first_quick(CASES))
def test_against_lists(envs, block_bytes, monkeypatch):
    monkeypatch.setattr(bulk, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(bulk, "_SMALL_WRITE", 0)
    rng, count = np.random.default_rng(block_bytes), envs or 1
    replay = jxr.Stateful(jxr.Buffer(600 * count, envs, view=jxr.NStep(2, 0.5)), STEP)
    rings, number = [[] for _ in range(count)], 0
    for call in range(2):
        replay.extend(begun := episode(number := number + 1, 2), env=0)  # it stays open
        rings[0].append(begun)
        env = rng.permutation(count)[: count // 2 + 1] if call else np.arange(count)
        lengths = rng.choice([0, 1, 2, 5, 60], 20, p=[0.1, 0.3, 0.3, 0.25, 0.05])
        given = [episode(number := number + 1, n, rng.random() < 0.5) for n in lengths]
        replay.add_episodes(iter(given), env=env if call else None)
        by_age = sorted(sorted(env), key=lambda n: sum(len(x.obs) for x in rings[n]))  # for ties
        for new in (x for x in given if len(x.obs)):
            ring = rings[min(by_age, key=lambda n: sum(len(x.obs) for x in rings[n]))]
            ring.append(new)
            for steps in ring[-2:]:
                steps.truncated[-1] = not steps.terminated[-1]
        replay.end_episodes()
        begun.truncated[-1] = True
    held, expected = list(replay.episodes()), [x for ring in rings for x in ring]
    assert [x.obs.tolist() for x in held] == [x.obs.tolist() for x in expected]
    for got, wanted in zip(held, expected, strict=True):
        assert all(np.array_equal(*pair) for pair in zip(got[:6], wanted[:6], strict=True))


def test_an_iterable_may_reuse_its_arrays_and_change_their_kind():
    def reusing():
        steps = episode(0, 3)
        for number in range(6):
            steps.obs[:] = 1000 * number
            kind = [np.asarray, np.asarray, jnp.asarray, lambda x: x.astype(np.int16)][number % 4]
            yield jax.tree.map(kind, steps)

    replay = jxr.Stateful(jxr.Buffer(32), STEP, check=False)
    replay.add_episodes(reusing())
    assert numbers(replay) == [0, 1, 2, 3, 4, 5]


FAULTS = {
    r"step.reward has shape \(4,\), but there are 3 steps.*Drop its last row": {
        "reward": np.ones(4)
    },
    r"step.obs has shape \(4,\).*one more observation": {"obs": np.arange(4)},
    "step.action is stored as int32, got float64": {"action": np.ones(3)},
    "step.action is stored as int32, which cannot hold": {"action": np.full(3, 2**40)},
    "step.truncated holds NaN": {"truncated": np.full(3, np.nan)},
    "step.extras must be a number": {"extras": np.array(["pick up the cup"] * 3)},
    "step.terminated is one flag": {"terminated": False},
    "It has 33 steps, but each environment's ring holds 32": episode(0, 33)._asdict(),
}


def test_an_error_names_the_episode_and_keeps_those_before_it():
    replay = jxr.Stateful(jxr.Buffer(32), STEP, check=False)
    for message, changes in FAULTS.items():
        given = [episode(number, 3) for number in range(7)]
        given[5] = given[5]._replace(**changes)
        with pytest.raises((TypeError, ValueError), match=f"(?s)Episode 5: {message}.*first 5 ep"):
            replay.add_episodes(given)
        assert numbers(replay) == [0, 1, 2, 3, 4]
        replay.pop(32)

    def failing():
        yield episode(7, 3)
        raise OSError("a file is missing")

    with pytest.raises(OSError, match=r"(?s)a file is missing.*first 1 ep"):
        replay.add_episodes(failing())
    assert numbers(replay) == [7]
    for given, message in (episode(0, 3), r"\[episode\]"), ([{"obs": 0}], "Transition"):
        with pytest.raises(TypeError, match=message):
            replay.add_episodes(given)
    with pytest.raises(TypeError, match="needs to know where episodes end"):
        jxr.Stateful(jxr.Buffer(4), 0).add_episodes([])


def test_it_never_overwrites_a_step_of_the_same_call():
    replay = jxr.Stateful(jxr.Buffer(100, 2), STEP)
    with pytest.raises(
        ValueError, match=r"(?s)Episode 4 does not fit.*least 120.*first 4 episodes"
    ):
        replay.add_episodes(episode(number, 20) for number in range(5))
    assert numbers(replay) == [0, 2, 1, 3] and len(replay) == 80
    replay.pop(50)
    replay.add_episodes([episode(5, 50)], env=0)
    replay.add_episodes([episode(6, 40), episode(7, 40)])  # the emptier ring has no room for both
    assert [len(x.obs) for x in replay.episodes()] == [10, 40, 40] and numbers(replay) == [5, 7, 6]


def test_compact_storage_that_runs_out_of_frames_raises():
    replay = jxr.Stateful(jxr.Buffer(40, storage=jxr.Compact()), STEP, check=False)
    with pytest.raises(ValueError, match=r"lost \d+ of its 40 steps.*episode_length="):
        replay.add_episodes(episode(number, 1) for number in range(40))


def test_with_compact_it_reads_no_more_than_it_wrote(monkeypatch):
    monkeypatch.setattr(jxr.Compact, "shortfall", lambda *_: pytest.fail("It read every slot."))
    replay = jxr.Stateful(jxr.Buffer(41, storage=jxr.Compact()), STEP, check=False)
    replay.add_episodes([episode(0, 10)])
    assert len(replay) == 10


def test_a_long_episode_is_not_padded_across_the_rings():
    def large(number, length):
        return episode(number, length)._replace(extras=np.ones((length, 2**14), np.float32))

    replay = jxr.Stateful(jxr.Buffer(4000, 4), STEP._replace(extras=np.ones(2**14)), check=False)
    given = [large(0, 2), large(1, 1000)]
    tracemalloc.start()
    replay.add_episodes(given)
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert most < 1.5 * given[1].extras.nbytes and len(replay) == 1002


def test_rings_with_a_writer_are_left_out():
    with jxr.Stateful(jxr.Buffer(32, 2), STEP) as replay:
        with replay.writer(0):
            replay.add_episodes(episode(number, 3) for number in range(2))
            assert replay.heads().tolist() == [0, 6]
            with pytest.raises(ValueError, match="has a writer"):
                replay.add_episodes([episode(2, 3)], env=0)
        replay.add_episodes([episode(2, 3)])
    assert numbers(replay) == [2, 0, 1]
    with pytest.raises(RuntimeError, match="closed"):
        replay.add_episodes([episode(3, 3)])


def test_under_a_rate_limit_it_waits_between_episodes():
    replay = jxr.Stateful(jxr.Buffer(64), STEP, limit=jxr.RateLimit(1, min_size=3, slack=6))
    with pytest.raises(TimeoutError, match="stored the first 3 episodes"):
        replay.add_episodes((episode(number, 3) for number in range(9)), timeout=0)
    assert numbers(replay) == [0, 1, 2]


@pytest.mark.slow
def test_it_moves_a_checkpoint_to_other_parts(tmp_path):
    def with_more(steps):
        frames = (steps.obs[:, None] + np.arange(1024)).astype(np.uint8)
        keys = jax.random.split(jax.random.key(int(steps.obs[0])), len(frames))
        extras = {"key": keys, "half": steps.reward.astype(jnp.bfloat16)}
        return steps._replace(obs=frames, next_obs=frames + 1, extras=extras)

    given = [with_more(episode(n, 4, True)._replace(truncated=np.zeros(4, bool))) for n in range(4)]
    example = jax.tree.map(lambda x: x[0], given[0])
    old = jxr.Stateful(jxr.Buffer(16, 2), example)
    old.add_episodes(given)
    old.save(tmp_path)
    parts = {"sampler": jxr.Prioritized(), "storage": jxr.Compact(episode_length=4)}
    new = jxr.Stateful(jxr.Buffer(16, 4, **parts), example, offload=jxr.Offload())
    with pytest.raises(ValueError, match=r"add_episodes\(Stateful.open\(path\).episodes\(\)\)"):
        new.load(tmp_path)
    new.add_episodes(jxr.Stateful.open(tmp_path).episodes())
    plain = [
        [x._replace(extras=x.extras | {"key": jax.random.key_data(x.extras["key"])}) for x in steps]
        for steps in (new.episodes(), old.episodes())
    ]
    assert_equal(*plain)


@pytest.mark.slow
def test_it_holds_one_block_and_compiles_few_lengths():
    def large(number):
        length = 1 + number % 37
        return episode(number, length)._replace(extras=np.ones((length, 4000), np.float32))

    replay = jxr.Stateful(jxr.Buffer(40_000), STEP._replace(extras=np.ones(4000)), check=False)
    tracemalloc.start()
    replay.add_episodes(map(large, range(2000)))  # 600 MB
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert most < 5 * bulk.BLOCK_BYTES and len(replay) == sum(1 + x % 37 for x in range(2000))
    programs = replay._gateway.coordinator.store.programs.compiled.values()
    assert sum(program._cache_size() for program in programs) <= 5


def of_lists(number, length=5):
    obs, no = [np.full(2, time, float) for time in range(length + 1)], [False] * length
    return jxr.Transition(obs[:-1], [number] * length, [0.0] * length, obs[1:], no, no)


def test_full_rings_take_turns_from_call_to_call_and_lists_are_stacked():
    example = jxr.Transition(np.zeros(2), 0, 0.0, np.zeros(2), False, False)
    replay = jxr.Stateful(jxr.Buffer(40, 4), example)
    for number in range(22):
        replay.add_episodes([of_lists(number)])
    assert sorted(x.action[0] for x in replay.episodes()) == list(range(14, 22))
    with pytest.raises(TypeError, match=r"Episode 0: step.obs is a list.*np.stack"):
        replay.add_episodes([of_lists(0)._replace(obs=[np.zeros(2), np.zeros(3)])])
