"""Made-up episodes, and files that hold them as each format would."""

from pathlib import Path

import jax
import numpy as np
import pytest

import jaxreplay as jxr

TIME_LIMIT = 8
LENGTHS = 5, 8, 1, 3, 8, 7, 8, 2, 4, 8, 6, 8  # over ten, as names with numbers sort wrongly as text
CAMERA, STATE = "observation.images.top", "observation.state"


def rows(tree, which):
    return jax.tree.map(lambda x: x[which], tree)


def joined(episodes):
    return jax.tree.map(lambda *x: np.concatenate(x), *episodes)


def vectors(rng, count):
    return (rng.normal(size=(count, 3)).cumsum(0) + 20 * rng.normal(size=3)).astype(np.float32)


def images(rng, count):
    return rng.integers(0, 256, (count, 20, 20, 3), np.uint8)


def true_episodes(observe=vectors, lengths=LENGTHS, seed=0):
    """Those that are shorter than the time limit terminate."""
    rng, episodes = np.random.default_rng(seed), []
    for length in lengths:
        obs, is_last = observe(rng, length + 1), np.arange(length) == length - 1
        action = rng.normal(size=(length, 2)).astype(np.float32)
        reward = rng.uniform(1, 2, length).astype(np.float32)
        flags = is_last & (length < TIME_LIMIT), is_last & (length >= TIME_LIMIT)
        before, after = rows(obs, slice(-1)), rows(obs, slice(1, None))
        episodes.append(jxr.Transition(before, action, reward, after, *flags))
    return episodes


def observations(episode):
    return joined([episode.obs, rows(episode.next_obs, slice(-1, None))])


def cut_off(episode, length=None):
    episode = rows(episode, slice(length))
    is_last = np.arange(len(episode.reward)) == len(episode.reward) - 1
    return episode._replace(terminated=is_last & False, truncated=is_last)


def succeeding(episode):
    """It pays only in its last step, which is terminal."""
    is_last = cut_off(episode).truncated
    return episode._replace(
        reward=np.float32(is_last), terminated=is_last, truncated=is_last & False
    )


def without_final_obs(episodes):
    """What can be known of episodes whose final observations were not recorded."""
    known = []
    for episode in episodes:
        if episode.terminated[-1]:
            stand_in = rows(episode.obs, slice(-1, None))
            next_obs = joined([rows(episode.next_obs, slice(-1)), stand_in])
            known.append(episode._replace(next_obs=next_obs))
        elif len(episode.reward) > 1:
            known.append(cut_off(episode, -1))
    return known


def assert_same(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for leaf, true in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert leaf.shape == true.shape
        np.testing.assert_array_equal(leaf, true)


def assert_holds(replay, expected):
    assert_same(list(replay.episodes()), expected)
    assert replay.diagnose() == []


def write_hdf5(path, arrays, **options):
    with pytest.importorskip("h5py").File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **options)
    return path


def d4rl_arrays(steps):
    names = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    return dict(zip(names, steps, strict=False))


def write_ogbench(path, episodes):
    np.savez_compressed(
        path,
        observations=joined(map(observations, episodes)),
        actions=joined(np.pad(x.action, [(0, 1), (0, 0)], constant_values=99) for x in episodes),
        terminals=joined(np.append(x.terminated & False, True) for x in episodes),
    )
    return path


def write_drq(folder, episodes):
    Path(folder).mkdir()
    for number, episode in enumerate(episodes):
        np.savez_compressed(
            f"{folder}/20220101T000000_{number}_{len(episode.reward)}.npz",
            observation=observations(episode),
            action=np.pad(episode.action, [(1, 0), (0, 0)]),
            reward=np.pad(episode.reward, (1, 0))[:, None],
            discount=np.append(True, ~episode.terminated)[:, None].astype(np.float32),
        )
    return folder


def write_robomimic(path, episodes, without=(), train=(1, 2, 4, 10, 11)):
    arrays = {"mask/train": np.array(sorted(f"demo_{number}" for number in train), "S")}
    for number, x in enumerate(episodes):
        demo = {"actions": x.action, "rewards": x.reward, "obs": x.obs, "next_obs": x.next_obs}
        for keys, leaf in jax.tree.leaves_with_path(demo | (x.extras or {})):
            if keys[0].key not in without:
                arrays["/".join(["data", f"demo_{number}", *(key.key for key in keys)])] = leaf
    return write_hdf5(path, arrays)


def lerobot_files():
    for name in "av", "pyarrow":
        pytest.importorskip(name)
    from harness import lerobot_files

    return lerobot_files


def lerobot_columns(lengths=(5, 8, 1, 3)):
    """A video loses detail, so each frame is one colour, far from those of its neighbours."""
    episodes, start = [], 0
    for episode in true_episodes(lengths=lengths):
        time = start + np.arange(len(episode.reward))
        colours = np.stack([30 + time % 5 * 45, 30 + time // 5 % 5 * 45, 30 + time // 25 * 45], 1)
        frames = np.broadcast_to(np.uint8(colours)[:, None, None], (len(time), 64, 96, 3)).copy()
        episodes.append({CAMERA: frames, STATE: episode.obs, "action": episode.action})
        start += len(time)
    return episodes


def write_examples():
    """The files that the manual and the docstrings name, in the working folder and Minari's."""
    lerobot_files().LeRobot().write(Path("pick_cube"), lerobot_columns())
    write_hdf5("hopper.hdf5", d4rl_arrays(joined(episodes := true_episodes())))
    write_ogbench("antmaze.npz", episodes)
    write_drq("buffer", episodes)
    write_robomimic("lift.hdf5", true_episodes(lambda *x: {"robot0_eef_pos": vectors(*x)}))
    env = pytest.importorskip("minari").DataCollector(
        pytest.importorskip("gymnasium").make("CartPole-v1")
    )
    env.reset(seed=0)
    while not any(env.step(0)[2:4]):
        pass
    env.create_dataset("cartpole/mine-v0")
    env.close()
