"""`from_episodes` and `epoch`, against what plain lists say."""

import pickle

import jax
import numpy as np
import pytest
from support.episodes import LENGTHS, assert_holds, assert_same, joined, rows, true_episodes

import jaxreplay as jxr


def numbered(lengths, width=1):
    """Each step's action is its number."""
    episodes, start = [], 0
    for length in lengths:
        time, no = start + np.arange(length), np.zeros(length, bool)
        obs = np.uint8(time[:, None].repeat(width, 1))
        episodes.append(jxr.Transition(obs, time, np.float32(time), obs + 1, no, no))
        start += length
    return episodes


def seen(batches):
    return [x for batch in batches for x in np.asarray(batch.data.action)[np.asarray(batch.mask)]]


def test_from_episodes_has_just_room_and_keeps_it(tmp_path):
    replay = jxr.Stateful.from_episodes(truth := true_episodes())
    assert replay.buffer.capacity == sum(LENGTHS)
    for copy in replay, pickle.loads(pickle.dumps(replay)):
        with pytest.raises(ValueError, match=r"would overwrite.*buffer="):
            copy.add(rows(truth[0], 0))
    assert_holds(replay, truth)


def test_from_episodes_holds_more_than_ten_thousand_steps():
    assert len(jxr.Stateful.from_episodes(numbered([6000, 6000]), check=False)) == 12_000


@pytest.mark.parametrize("envs", [None, 3])
def test_from_episodes_names_the_capacity_that_is_needed(envs):
    episodes = numbered(LENGTHS)
    with pytest.raises(ValueError, match=r"68 steps, and need a capacity of \d+") as error:
        jxr.Stateful.from_episodes(episodes, jxr.Buffer(30, envs))
    needed = int(str(error.value).split("capacity of ")[1].split(",")[0])
    with pytest.raises(ValueError, match=f"capacity to at least {needed}"):
        jxr.Stateful.from_episodes(
            iter(episodes), jxr.Buffer(needed - (envs or 1), envs), check=False
        )
    replay = jxr.Stateful.from_episodes(episodes, jxr.Buffer(needed, envs), check=False)
    assert sorted(joined(replay.episodes()).action) == list(range(68))
    replay.add_episodes(episodes[:2])  # a buffer of one's own may overwrite


def test_a_rate_limit_begins_after_the_episodes():
    limit = jxr.RateLimit(1, min_size=10)
    replay = jxr.Stateful.from_episodes(true_episodes(), jxr.Buffer(100), limit=limit)
    replay.sample(4, timeout=0)
    with pytest.raises(TimeoutError):
        replay.sample(4, timeout=0)
    assert len(seen(replay.epoch(16))) == 68


@pytest.mark.parametrize(
    ("message", "episodes"),
    [
        ("no episodes", []),
        ("Give it a buffer=", iter(numbered([2]))),
        (r"write from_episodes\(\[episode\]\)", numbered([2])[0]),
        ("jaxreplay.datasets", "pick_cube"),
        ("an episode must be a jaxreplay.Transition", [{"obs": np.ones(2)}]),
    ],
)
def test_mistakes_in_from_episodes(message, episodes):
    with pytest.raises((TypeError, ValueError), match=message):
        jxr.Stateful.from_episodes(episodes)


@pytest.mark.parametrize(
    ("stride", "length", "delay", "envs", "size"),
    [
        (1, 8, 0, None, 2),
        (2, 2, 3, 2, 7),
        pytest.param(None, 1, 0, 3, (2, 3), marks=pytest.mark.slow),
        pytest.param(
            1, 1, 2, 4, 5, marks=[pytest.mark.slow, pytest.mark.devices, pytest.mark.recent]
        ),
    ],
)
def test_each_step_that_can_be_drawn_comes_once(stride, length, delay, envs, size):
    rng, ring_length = np.random.default_rng(0), 23
    starts = jxr.Starts(stride, length)
    buffer = jxr.Buffer(
        ring_length * (envs or 1), envs, sampler=jxr.Prioritized(), starts=starts, delay=delay
    )
    if envs == 4:
        buffer = jxr.Sharded(buffer, jax.sharding.Mesh(jax.devices()[:4], "data"))
    episodes = numbered(rng.integers(1, 13, 12))
    replay, rings = jxr.Stateful(buffer, rows(episodes[0], 0), check=False), {}
    for episode in episodes:
        replay.add_episodes([episode], env=None if envs is None else (env := rng.integers(envs)))
        count = len(episode.action)
        rings.setdefault(envs and env, []).extend(
            (number, place % (stride or 99) == 0 and count - place >= length)
            for place, number in enumerate(episode.action)
        )
    held = (ring[-ring_length:] for ring in rings.values())
    expected = [
        number for ring in held for number, is_start in ring[: len(ring) - delay] if is_start
    ]

    batches = list(epoch := replay.epoch(size))
    assert expected and sorted(seen(batches)) == sorted(expected)
    assert len(batches) == len(epoch) == -(-len(expected) // np.prod(size))
    weights = np.ravel([batch.weight for batch in batches])
    assert weights.tolist() == [1] * len(expected) + [0] * (len(weights) - len(expected))
    replay.update_priorities(batches[-1].index, np.full(size, 5.0))
    assert np.max(replay.inspect(batches[-1].index)["priority"]) == pytest.approx(5, 1e-3)
    assert replay.stats().stale_updates == 0


def test_an_epoch_resumes_after_a_load_with_the_same_randomness(tmp_path):
    hindsight = jxr.Hindsight(
        lambda achieved, goal, _: (achieved == goal).all().astype(float),
        probability=0.5,
        get_achieved=lambda obs: obs[:1],
        set_desired=lambda obs, goal: obs.at[1:].set(goal),
    )
    parts = {"view": jxr.NStep(3, 0.9, random=True), "hindsight": hindsight}
    replay = jxr.Stateful(jxr.Buffer(40, 2, **parts), rows(numbered([1], 2)[0], 0), check=False)
    for episode in numbered(LENGTHS, 2):
        replay.add_episodes([episode])
    key = np.asarray(replay.key)
    whole = [batch[:1] + batch[2:] for batch in replay.epoch(8, seed=3)]
    assert (replay.key == key).all() and 0 < np.mean([x[-1] for x in whole]) < 1
    assert seen(replay.epoch(8, seed=4)) != seen(replay.epoch(8, seed=3))

    replay.save(tmp_path)
    later = jxr.Stateful.open(tmp_path, jxr.Buffer(100, 2, **parts), prefetch=2, check=False)
    rest = later.epoch(8, seed=3, start=2)
    assert len(rest) == 3 and len(later.epoch(8, start=5)) == 0
    with pytest.raises(ValueError, match="start=6, but this epoch has only 5 batches"):
        later.epoch(8, start=6)
    assert_same([batch[:1] + batch[2:] for batch in rest], whole[2:])


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_step_that_leaves_before_its_turn_is_masked(prefetch):
    old, new = numbered([20, 5], width=2000)
    options = {"offload": jxr.Offload(), "prefetch": prefetch, "check": False}
    with jxr.Stateful.from_episodes([old], jxr.Buffer(20), **options) as replay:
        order, epoch = seen(replay.epoch(4)), replay.epoch(4)
        batches = [next(epoch)]
        replay.add_episodes([new])
        batches += epoch
    early = 4 * (1 + prefetch)
    assert seen(batches) == order[:early] + [x for x in order[early:] if x >= 5]
    for batch in batches:
        assert (np.asarray(batch.data.obs) == np.asarray(batch.data.action)[:, None]).all()
        assert (np.asarray(batch.weight) == np.asarray(batch.mask)).all()


def test_an_epoch_reads_no_step_that_came_after_a_load(tmp_path):
    first, second, third = numbered([4, 4, 4])
    replay = jxr.Stateful.from_episodes([first], jxr.Buffer(20), check=False)
    replay.save(tmp_path)
    replay.add_episodes([second])
    epoch = replay.epoch(4)
    replay.load(tmp_path)
    replay.add_episodes([third])
    assert sorted(seen(epoch)) == [0, 1, 2, 3]
