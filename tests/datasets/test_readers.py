"""Each test makes up true episodes, writes them as the format would, and reads them back."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from support.episodes import (
    assert_holds,
    assert_same,
    cut_off,
    d4rl_arrays,
    images,
    joined,
    observations,
    rows,
    succeeding,
    true_episodes,
    vectors,
    without_final_obs,
    write_drq,
    write_hdf5,
    write_ogbench,
    write_robomimic,
)

import jaxreplay as jxr
from jaxreplay import datasets

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture(autouse=True)
def in_a_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_reads(episodes, expected):
    assert_same(list(episodes), expected)
    assert episodes.lengths.tolist() == [len(x.reward) for x in expected]
    assert episodes.tasks == []


def two_sensors(rng, count):
    return {"agentview_image": images(rng, count), "robot0_eef_pos": vectors(rng, count)}


def test_the_package_imports_no_library_of_a_format():
    libraries = {"av", "h5py", "pyarrow", "PIL", "minari"}
    code = f"import sys, jaxreplay.datasets; assert not {libraries} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("has_next_obs", [True, False])
def test_d4rl(has_next_obs):
    truth = true_episodes()
    truth[0] = cut_off(truth[0], 1)  # without next_obs, nothing is left of it
    steps = rows(joined(truth), slice(-2))  # the file stops in the middle of an episode
    truth[-1] = cut_off(truth[-1], -2)
    arrays = d4rl_arrays(steps) | {"infos/qpos": steps.obs}
    if not has_next_obs:
        del arrays["next_observations"]
        arrays |= {"rewards": steps.reward[:, None], "terminals": steps.terminated[:, None] * 1.0}
    episodes = datasets.d4rl(write_hdf5("hopper.hdf5", arrays, compression="gzip"))
    os.chdir("..")
    for leaf in jax.tree.leaves(episodes[1]):
        leaf[:] = 0  # which must not reach the arrays that the reader keeps
    assert_reads(episodes, truth if has_next_obs else without_final_obs(truth))


def test_ogbench():
    truth = [cut_off(x)._replace(reward=0 * x.reward) for x in true_episodes()]
    assert_reads(datasets.ogbench(write_ogbench(Path("antmaze.npz"), truth)), truth)


def test_drq_and_exorl():
    assert_reads(datasets.drq(write_drq("buffer", truth := true_episodes(images))), truth)


@pytest.mark.parametrize("has_next_obs", [True, False])
def test_robomimic(has_next_obs):
    truth = [  # each goes on after its success
        cut_off(x)._replace(extras={"dones": np.int64(np.arange(len(x.reward)) >= 4)})
        for x in true_episodes(two_sensors)
    ]
    truth[2].reward[:] = 0
    path = write_robomimic("lift.hdf5", truth, without=() if has_next_obs else ["next_obs"])
    known = list if has_next_obs else without_final_obs
    assert_reads(datasets.robomimic(path), [x._replace(next_obs=None) for x in truth])
    assert_reads(datasets.robomimic(path, next_obs=True), known(truth))
    train = datasets.robomimic(path, next_obs=True, mask="train")
    assert_reads(train, known(truth[number] for number in (1, 2, 4, 10, 11)))
    assert list(datasets.robomimic(path, "robot0_eef_pos")[0].obs) == ["robot0_eef_pos"]


def test_libero_keeps_the_reward_of_its_last_row():
    truth = [succeeding(x)._replace(extras={}) for x in true_episodes(two_sensors)]
    path = write_robomimic("libero.hdf5", truth, without=["next_obs"])
    assert_reads(datasets.robomimic(path, next_obs=True), without_final_obs(truth))


@pytest.mark.parametrize(
    "observe", [vectors, lambda *x: {"policy": two_sensors(*x), "t": vectors(*x)}]
)
def test_isaac_lab_has_no_rewards_and_nests_its_groups(observe):
    truth = [cut_off(x)._replace(reward=0 * x.reward, extras={}) for x in true_episodes(observe)]
    path = write_robomimic("isaac.hdf5", truth, without=["rewards", "next_obs"])
    with pytest.importorskip("h5py").File(path, "a") as file:
        file.create_group("data/demo_12").attrs["num_samples"] = 0
    assert_reads(datasets.robomimic(path, next_obs=True), without_final_obs(truth))
    if observe is not vectors:
        nested = {"policy": {"robot0_eef_pos": truth[0].obs["policy"]["robot0_eef_pos"]}}
        assert_same(datasets.robomimic(path, ["policy.robot0_eef_pos"])[0].obs, nested)


def as_rlds(obs, action, reward, is_terminal, sets_is_last=True):
    """As `tfds.as_numpy` gives it: the steps can only be iterated over, and text is bytes."""
    last = len(reward) - 1
    steps = (
        {
            "observation": rows(obs, time) | {"instruction": b"pick"},
            "action": rows(action, time),
            "reward": reward[time],
            "is_first": np.bool_(time == 0),
            "is_last": np.bool_(time == last and sets_is_last),
            "is_terminal": is_terminal & (time == last),
        }
        for time in range(last + 1)
    )
    return {"steps": steps, "episode_metadata": {"file_path": b"a"}}


@pytest.mark.parametrize("sets_is_last", [True, False])
def test_rlds_by_its_specification(sets_is_last):
    truth = [x._replace(action={"arm": x.action}) for x in true_episodes(two_sensors)]

    def recorded(x):
        action, reward = joined([x[1:3], rows(x[1:3], [0])])  # a meaningless last row
        return as_rlds(observations(x), action, reward, x.terminated[-1], sets_is_last)

    assert_same(list(datasets.rlds([{"steps": []}, *map(recorded, truth)])), truth)
    assert list(next(datasets.rlds(map(recorded, truth), "robot0_eef_pos")).obs) == [
        "robot0_eef_pos"
    ]


def test_rlds_whose_last_step_is_real():
    def read(episodes, says_terminal=True, **options):
        dataset = (as_rlds(*x[:3], x.terminated[-1] & says_terminal) for x in episodes)
        return list(datasets.rlds(dataset, **options))

    truth = true_episodes(two_sensors)
    assert_same(read(truth, last_is_step=True), without_final_obs(truth))
    sparse = list(map(succeeding, truth))
    assert_same(read(sparse, says_terminal=False), without_final_obs(sparse))
    assert not joined(read(sparse, last_is_step=False)).reward.any()


def test_rlds_from_json_and_with_a_penalty_at_the_end():
    steps = [
        {"observation": {"x": [t, t]}, "action": {"arm": [0.5, t]}, "reward": [-float(t == 2)]}
        for t in range(3)
    ]
    (episode,) = datasets.rlds([{"steps": steps}])
    assert episode.next_obs["x"].tolist() == [[1, 1], [2, 2]] and episode.truncated[-1]
    assert episode.action["arm"].tolist() == [[0.5, 0], [0.5, 1]] and episode.reward.shape == (2,)


def test_robomimic_with_several_actions_and_rewards():
    truth = [
        cut_off(x)._replace(action={"arm": x.action, "grip": x.reward}, reward=x.action, extras={})
        for x in true_episodes()
    ]
    assert_reads(datasets.robomimic(write_robomimic("a.hdf5", truth), next_obs=True), truth)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:minari", "ignore::ResourceWarning")
def test_minari(tmp_path, monkeypatch):
    minari, gym = pytest.importorskip("minari"), pytest.importorskip("gymnasium")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = minari.DataCollector(gym.make("CartPole-v1", max_episode_steps=18))
    rng, truth = np.random.default_rng(0), []
    for seed in range(6):
        obs, steps = env.reset(seed=seed)[0], []
        while not (steps and (steps[-1].terminated or steps[-1].truncated)):
            next_obs, reward, terminated, truncated, _ = env.step(action := rng.integers(2))
            steps.append(jxr.Transition(obs, action, reward, next_obs, terminated, truncated))
            obs = next_obs
        truth.append(jax.tree.map(lambda *x: np.stack(x), *steps))
    dataset = env.create_dataset("cartpole/random-v0")
    env.close()
    assert {bool(episode.terminated[-1]) for episode in truth} == {True, False}

    assert_holds(jxr.Stateful.from_episodes(datasets.minari("cartpole/random-v0")), truth)
    assert_reads(datasets.minari(dataset.filter_episodes(lambda x: x.id % 2 == 1)), truth[1::2])
    del env
    gc.collect()  # or what Minari left open would warn during a later test


FORMATS = {
    "d4rl": lambda: write_hdf5("a.hdf5", d4rl_arrays(joined(true_episodes()))),
    "ogbench": lambda: write_ogbench("a.npz", true_episodes()),
    "robomimic": lambda: write_robomimic("a.hdf5", true_episodes(two_sensors)),
    "drq": lambda: write_drq("buffer", true_episodes()),
}
DAMAGES = {
    "is missing": Path.unlink,
    "is only a Git LFS pointer": lambda path: path.write_text(POINTER),
    "cannot be read: it is cut short": lambda path: path.write_bytes(path.read_bytes()[:-100]),
}


@pytest.mark.parametrize("reader", FORMATS)
@pytest.mark.parametrize("cause", DAMAGES)
def test_a_damaged_file_is_named_with_the_cause(reader, cause):
    read, file = getattr(datasets, reader), (path := Path(FORMATS[reader]()))
    if reader == "drq":
        episodes, file = read(path), min(path.iterdir())
    DAMAGES[cause](file)
    kind = FileNotFoundError if cause == "is missing" else ValueError
    with pytest.raises(kind, match=f"{file.name} {cause}"):
        list(episodes if reader == "drq" else read(path))


def d4rl_with(**changes):
    arrays = d4rl_arrays(joined(true_episodes())) | changes
    return datasets.d4rl(write_hdf5("a.hdf5", {k: x for k, x in arrays.items() if x is not None}))


MISTAKES = {
    "has no 'timeouts'.*time limit": lambda: d4rl_with(timeouts=None),
    r"actions has the shape \(3,\), but there are 68 rows": lambda: d4rl_with(actions=np.ones(3)),
    "has no 'observations', only data, mask": lambda: datasets.d4rl(FORMATS["robomimic"]()),
    "has no 'data'": lambda: datasets.robomimic(FORMATS["d4rl"]()),
    "has no 'test', only train": lambda: datasets.robomimic(FORMATS["robomimic"](), mask="test"),
    "names 'eye', but there is only agentview_image, robot0_eef_pos": lambda: datasets.robomimic(
        FORMATS["robomimic"](), ["eye"]
    ),
    "has no 'obs'.*dataset_states_to_obs": lambda: datasets.robomimic(
        write_robomimic("a.hdf5", true_episodes(), without=["obs"])
    ),
    "demo_1 of .* has no 'rewards'": lambda: datasets.robomimic(
        write_robomimic("a.hdf5", [x := true_episodes()[0], x._replace(reward=None)])
    ),
    "what OGBench's loader returned": lambda: datasets.ogbench(
        np.savez("a", observations=[0], actions=[0], terminals=[1], valids=[0]) or "a.npz"
    ),
    "is a folder": lambda: datasets.ogbench("."),
    "has no .npz files": lambda: datasets.drq("."),
    "is not named as an episode is": lambda: datasets.drq(Path(FORMATS["ogbench"]()).parent),
    "takes one split's episodes, got a dict": lambda: datasets.rlds({"train": []}),
    "episode 0 differ in their keys or shapes": lambda: list(
        datasets.rlds([{"steps": [{"observation": np.ones(n), "action": 0} for n in (1, 2)]}])
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=message):
        MISTAKES[message]()


def test_episodes_are_a_sequence():
    episodes = datasets.drq(write_drq("buffer", truth := true_episodes()))
    assert (len(episodes), episodes.num_steps) == (12, 68)
    assert_same([episodes[-1], episodes[np.int64(2)]], [truth[-1], truth[2]])
    assert_reads(episodes[::-2][1:], truth[::-2][1:])
    assert_reads(episodes[np.array([3, 3, -1])], [truth[3], truth[3], truth[-1]])
    assert_reads(episodes[episodes.lengths < 3], [truth[2], truth[7]])
    assert_reads(episodes[[]], [])
    with pytest.raises(IndexError, match="no episode 12, as there are 12"):
        episodes[12]


@pytest.mark.parametrize(("share", "count"), [(0, 1), (0.01, 1), (0.25, 3), (1, 11)])
def test_split(share, count):
    episodes = datasets.drq(write_drq("buffer", true_episodes()))

    def names(part):
        return [episode.reward[0] for episode in part]

    rest, part = map(names, episodes.split(share))
    assert len(part) == count and sorted(rest + part) == sorted(names(episodes))
    parts = [tuple(names(episodes.split(share, seed)[1])) for seed in range(4)]
    assert parts[0] == tuple(part) and len(set(parts)) > 1
    with pytest.raises(ValueError, match="two episodes or more"):
        episodes[:1].split(share)


def test_map_is_lazy_and_must_keep_the_length():
    episodes, calls = datasets.drq(write_drq("buffer", truth := true_episodes())), []
    doubled = episodes.map(lambda x: calls.append(1) or x._replace(reward=2 * x.reward))[3:5]
    assert not calls
    assert_reads(doubled, [x._replace(reward=2 * x.reward) for x in truth[3:5]])
    with pytest.raises(ValueError, match="must keep the length, but episode 0 has 5"):
        episodes.map(lambda x: rows(x, slice(1, None)))[0]


def test_statistics_are_numpys():
    truth = [x._replace(action=1e6 + x.action.astype(float)) for x in true_episodes(two_sensors)]
    truth.insert(3, rows(truth[0], slice(0)))
    found = datasets.statistics(iter(truth), ["action", "obs.agentview_image"], [0.01, 0.5])
    steps = joined(truth)
    expected = np.mean, np.std, np.min, np.max, lambda x, axis: np.quantile(x, [0.01, 0.5], axis)
    for got, reduce in zip(found, expected, strict=True):
        assert got.next_obs is got.reward is got.obs["robot0_eef_pos"] is None
        for leaf, true in zip(
            jax.tree.leaves(got), (steps.obs["agentview_image"], steps.action), strict=True
        ):
            assert leaf.dtype == np.float64
            np.testing.assert_allclose(leaf, reduce(true.astype(float), axis=0), 1e-9)
    assert datasets.statistics(truth, "reward").quantiles.reward.shape == (0,)
    truth[5].reward[1] = np.nan
    with pytest.warns(UserWarning, match=r"step\.reward is not finite in episode 5"):
        assert np.isnan(datasets.statistics(truth, "reward").mean.reward)
    with pytest.raises(ValueError, match="at least one step"):
        datasets.statistics([], "action")
