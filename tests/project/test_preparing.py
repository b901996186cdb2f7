"""The recipes of docs/preparing.md.

A test makes up true episodes, runs one section of the page, and compares what is stored with them.
"""

import json
import re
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

SECTIONS = {
    text.partition("\n")[0]: re.findall(r"(?ms)^```python\n(.*?)^```", text)
    for text in (ROOT / "docs/preparing.md").read_text().split("\n## ")
}
SHARED = "# Prepare your own data"


@pytest.fixture(autouse=True)
def in_a_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def run(section, **given):
    """Returns the variables that the section's snippets leave."""
    variables = {"__name__": "page", **given}
    for snippet in SECTIONS[SHARED] + SECTIONS[section]:
        exec(compile(snippet, f"preparing.md, {section}", "exec"), variables)
    return variables


def test_every_recipe_has_a_test():
    tested = set(re.findall(r'\brun\(\s*"(.*?)"', Path(__file__).read_text()))
    assert tested == {title for title, snippets in SECTIONS.items() if snippets} - {SHARED}


def test_flags_at_episode_starts():
    steps = joined(truth := true_episodes())
    starts = joined(np.arange(length) == 0 for length in LENGTHS)
    np.savez(
        "expert", obs=steps.obs, actions=steps.action, rewards=steps.reward, episode_starts=starts
    )
    assert_holds(run("Flags at episode starts")["replay"], without_final_obs(truth))


@pytest.mark.slow
def test_arrays_that_do_not_fit_in_memory():
    steps = rows(joined(truth := true_episodes(images)), slice(-2))
    arrays = {name: leaf for name, leaf in steps._asdict().items() if leaf is not None}
    write_hdf5("steps.hdf5", arrays, compression="gzip")
    replay = run("Arrays that do not fit in memory")["replay"]
    assert_holds(replay, [*truth[:-1], cut_off(truth[-1], -2)])


@pytest.mark.slow
def test_language_instructions():
    truth, texts = true_episodes(), ["open the drawer", "lift", "lift", "push it"] * 3
    recordings = zip(texts, truth, strict=True)
    page = run("Language instructions", recordings=recordings, embed=lambda x: np.full(4, len(x)))
    table = json.loads(Path("instructions.json").read_text())
    assert len(table) == 3
    assert [{table[n] for n in x.extras} for x in page["replay"].episodes()] == [{x} for x in texts]
    true_task = dict(zip(joined(truth).reward, np.repeat([*map(len, texts)], LENGTHS), strict=True))
    assert page["task"][:, 0].tolist() == [
        true_task[x] for x in np.array(page["batch"].data.reward)
    ]


@pytest.mark.slow
def test_observations_of_varying_size():
    rng, truth = np.random.default_rng(0), true_episodes()
    clouds = [[vectors(rng, rng.integers(100, 400)) for _ in range(n + 1)] for n in LENGTHS]
    page = run("Observations of varying size", recordings=zip(clouds, truth, strict=True))
    for episode, true in zip(page["replay"].episodes(), clouds, strict=True):
        for obs, expected in (episode.obs, true[:-1]), (episode.next_obs, true[1:]):
            assert_same([x[:n] for x, n in zip(obs["points"], obs["count"], strict=True)], expected)
    assert_same(page["is_point"], np.any(np.asarray(page["obs"]["points"]), -1))

    page["replay"].save("replay")  # a checkpoint holds the frames as they are in memory
    saved = sum(path.stat().st_size for path in Path("replay").rglob("*") if path.is_file())
    assert saved < 1.1 * sum(cloud.nbytes for true in clouds for cloud in true)


@pytest.mark.slow
def test_drop_bad_episodes():
    truth = true_episodes()
    truth[1].reward[:] = 0
    truth[4].obs[2] = np.nan
    old = jxr.Stateful(jxr.Buffer(sum(LENGTHS) - 4), rows(truth[0], 0), check=False)
    old.extend(rows(joined(truth), slice(-2)))  # it loses two steps, and its last episode is open
    old.save("run")
    run("Drop bad episodes")
    good = [rows(truth[0], slice(2, None)), *truth[2:4], *truth[5:-1], cut_off(truth[-1], -2)]
    assert_holds(jxr.Stateful.open("cleaned"), good)


@pytest.mark.slow
def test_merge_checkpoints():
    truth = true_episodes()
    for path, envs, episodes in ("monday", None, truth[:5]), ("tuesday", 2, truth[5:]):
        old = jxr.Stateful(jxr.Buffer(100, envs), rows(truth[0], 0), check=False)
        old.add_episodes(episodes)
        old.save(path)
    replay = run("Merge checkpoints")["replay"]
    assert_same(*(sorted(x, key=lambda x: x.reward[0]) for x in (replay.episodes(), truth)))
    assert set(replay.sample(256).index.env.tolist()) == {0, 1, 2, 3}


@pytest.mark.slow
def test_a_turn_based_game():
    """It plays each stored game again, and judges it by the rules of tic-tac-toe."""
    for name in "pettingzoo", "pygame":
        pytest.importorskip(name)
    replay = run("A turn-based game")["replay"]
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
