"""The scripts in examples/recipes, most of which end with asserts of their own."""

import json
import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from support.episodes import (
    LENGTHS,
    assert_holds,
    assert_same,
    cut_off,
    images,
    joined,
    rows,
    true_episodes,
    vectors,
    without_final_obs,
    write_hdf5,
)
from support.paths import ROOT

import jaxreplay as jxr

FOLDER = ROOT / "examples" / "recipes"
NAMES = {path.stem for path in FOLDER.glob("*.py")} - {"toy", "toy_camera"}
NEEDS = {"sb3_buffer": ["stable_baselines3"], "turn_based": ["pettingzoo", "pygame"]}
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_a_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(FOLDER)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def run(name):
    """Returns the variables that the script leaves."""
    for package in NEEDS.get(name, ()):
        pytest.importorskip(package)
    return runpy.run_path(str(FOLDER / f"{name}.py"))


def test_the_manual_points_to_every_recipe():
    manual = "".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    assert set(re.findall(r"(\w+)\.py`", manual)) >= NAMES


@pytest.mark.parametrize("name", sorted(NAMES - {"own_data", "turn_based", "dreamer"}))
def test_a_recipe_meets_its_own_asserts(name):
    assert "\nassert " in (FOLDER / f"{name}.py").read_text().replace("    ", "")
    run(name)


@pytest.mark.recent
@pytest.mark.devices
def test_dreamer_on_a_sharded_buffer():
    """The first ring has lost a sequence, the second is used up, and the third is a step short."""
    fresh_first, rollout = map(run("dreamer").get, ("fresh_first", "rollout"))
    view = {
        "steps": jxr.Select("obs", jxr.Sequence(65, cross_episodes=True)),
        "first": jxr.Select("latent"),
    }
    plain = jxr.Buffer(400, 4, view=view, starts=jxr.Starts(length=65))
    buffer = jxr.Sharded(plain, jax.sharding.Mesh(jax.devices()[:4], "data"))
    added, taken = np.array([140, 70, 129, 100]), np.array([0, 1, 1, 0])
    state = buffer.init(jax.tree.map(lambda x: x[0, 0], rollout))
    state = buffer.extend(state, rollout, where=np.arange(140)[:, None] < added)
    batch, taken = fresh_first(buffer, state, jax.random.key(0), added, taken, ring_length=100)
    assert batch.data["steps"]["obs"][:2, 0].tolist() == [65, 3000]
    assert taken.tolist() == [2, 1, 1, 1] and batch.mask["steps"].all()
    assert batch.data["first"]["latent"].shape == (16, 8)


def test_flags_at_episode_starts():
    steps = joined(truth := true_episodes())
    starts = joined(np.arange(length) == 0 for length in LENGTHS)
    np.savez(
        "expert", obs=steps.obs, actions=steps.action, rewards=steps.reward, episode_starts=starts
    )
    episodes = list(run("own_data")["from_starts"]("expert.npz", time_limit=8))
    assert_holds(jxr.Stateful.from_episodes(episodes), without_final_obs(truth))


def test_language_instructions():
    texts, path = ["open the drawer", "lift", "lift", "push it"] * 3, Path("instructions.json")
    replay = run("own_data")["with_instructions"](zip(texts, true_episodes(), strict=True), path)
    assert len(table := json.loads(path.read_text())) == 3
    assert [{table[n] for n in x.extras} for x in replay.episodes()] == [{x} for x in texts]


def test_observations_of_varying_size():
    rng, truth = np.random.default_rng(0), true_episodes()
    clouds = [[vectors(rng, rng.integers(100, 400)) for _ in range(n + 1)] for n in LENGTHS]
    replay = run("own_data")["with_clouds"](zip(clouds, truth, strict=True), jxr.Buffer(10_000))
    for episode, true in zip(replay.episodes(), clouds, strict=True):
        for obs, expected in (episode.obs, true[:-1]), (episode.next_obs, true[1:]):
            assert_same([x[:n] for x, n in zip(obs["points"], obs["count"], strict=True)], expected)

    replay.save("replay")  # a checkpoint holds the frames as they are in memory
    saved = sum(path.stat().st_size for path in Path("replay").rglob("*") if path.is_file())
    assert saved < 1.1 * sum(cloud.nbytes for true in clouds for cloud in true)


def test_an_hdf5_file_is_added_as_it_is():
    steps = rows(joined(truth := true_episodes(images)), slice(-2))
    arrays = {name: leaf for name, leaf in steps._asdict().items() if leaf is not None}
    write_hdf5("steps.hdf5", arrays, compression="gzip")
    replay = jxr.Stateful(jxr.Buffer(10_000), rows(steps, 0), offload=jxr.Offload("frames"))
    with pytest.importorskip("h5py").File("steps.hdf5") as file:
        replay.extend(jxr.Transition(**file))
    replay.end_episodes()
    assert_holds(replay, [*truth[:-1], cut_off(truth[-1], -2)])


def test_a_copy_drops_bad_episodes():
    truth = true_episodes()
    truth[1].reward[:] = 0
    truth[4].obs[2] = np.nan
    old = jxr.Stateful(jxr.Buffer(sum(LENGTHS) - 4), rows(truth[0], 0), check=False)
    old.extend(rows(joined(truth), slice(-2)))  # it loses two steps, and its last episode is open
    old.save("run")
    old = jxr.Stateful.open("run")
    kept = (x for x in old.episodes() if x.reward.any() and np.isfinite(x.obs).all())
    good = [rows(truth[0], slice(2, None)), *truth[2:4], *truth[5:-1], cut_off(truth[-1], -2)]
    assert_holds(jxr.Stateful.from_episodes(kept, old.buffer), good)


def test_a_copy_merges_checkpoints():
    truth = true_episodes()
    for path, envs, episodes in ("monday", None, truth[:5]), ("tuesday", 2, truth[5:]):
        old = jxr.Stateful(jxr.Buffer(100, envs), rows(truth[0], 0), check=False)
        old.add_episodes(episodes)
        old.save(path)
    both = (x for path in ("monday", "tuesday") for x in jxr.Stateful.open(path).episodes())
    buffer = jxr.Buffer(10_000, 4, sampler=jxr.Prioritized(), view=jxr.NStep(3, 0.99))
    replay = jxr.Stateful.from_episodes(both, buffer)
    assert_same(*(sorted(x, key=lambda x: x.reward[0]) for x in (replay.episodes(), truth)))
    assert set(replay.sample(256).index.env.tolist()) == {0, 1, 2, 3}


def test_a_turn_based_game():
    """It plays each stored game again, and judges it by the rules of tic-tac-toe."""
    replay = run("turn_based")["replay"]
    episodes, outcomes = list(replay.episodes()), set()
    assert len(episodes) == 40 and replay.diagnose() == []
    for players in zip(episodes[:20], episodes[20:], strict=True):
        board, moves = np.zeros((3, 3, 2), int), sum(len(x.action) for x in players)
        for turn, player in (divmod(move, 2) for move in range(moves)):
            seen = np.roll(board, player, -1)
            assert_same(players[player].obs["observation"][turn], seen)
            board[*divmod(players[player].action[turn], 3), player] = 1
        lines = [*board, *board.swapaxes(0, 1), board.diagonal().T, board[::-1].diagonal().T]
        has_won = np.all(lines, 1).any(0).astype(int)
        assert has_won.any() or moves == 9
        for player, episode in enumerate(players):
            outcome = has_won[player] - has_won[1 - player]
            assert episode.reward.tolist() == [0] * (len(episode.reward) - 1) + [outcome]
            assert episode.terminated[-1] and not episode.truncated.any()
            final = np.roll(board, player, -1)[None]
            later = np.concatenate([episode.obs["observation"][1:], final])
            assert_same(episode.next_obs["observation"], later)
            outcomes.add((player, outcome))
    assert outcomes >= {(0, -1), (1, -1)}
