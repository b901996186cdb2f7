import warnings

import jax
import numpy as np
import pytest

import jaxreplay as jxr

minari = pytest.importorskip("minari")
import gymnasium as gym  # noqa: E402

from jaxreplay import minari as adapter  # noqa: E402


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        patch.setenv("MINARI_DATASETS_PATH", str(tmp_path_factory.mktemp("minari")))
        warnings.simplefilter("ignore")  # Minari asks for an author, a link and more
        env = minari.DataCollector(gym.make("CartPole-v1", max_episode_steps=25))
        env.action_space.seed(0)
        for seed in range(9):
            env.reset(seed=seed)
            while not any(env.step(env.action_space.sample())[2:4]):
                pass
        dataset = env.create_dataset("cartpole/random-v0")
        env.close()
        del env
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", str(dataset.storage.data_path.parents[2]))
        yield dataset


def recorded(dataset):
    return [
        np.column_stack(
            [
                e.observations[:-1],
                e.actions,
                e.rewards,
                e.observations[1:],
                e.terminations,
                e.truncations,
            ]
        ).tolist()
        for e in dataset.iterate_episodes()
    ]


def held(buffer, state):
    steps, mask = jax.device_get(buffer.contents(state))
    rows = np.column_stack([np.moveaxis(x, 0, mask.ndim - 1)[mask.T] for x in steps[:6]])
    return [part.tolist() for part in np.split(rows, np.flatnonzero(rows[:, -2:].any(1))[:-1] + 1)]


@pytest.mark.parametrize("num_envs", [None, 3])
def test_every_episode_arrives_whole_after_one_compilation(
    dataset, num_envs, monkeypatch, caplog, capsys
):
    monkeypatch.setattr(adapter, "_CHUNK_BYTES", 1000)
    buffer = jxr.Buffer(300, num_envs, view=jxr.NStep(3, 0.9))
    with jax.log_compiles():
        state = adapter.from_dataset(buffer, "cartpole/random-v0")
    assert len({len(episode) for episode in recorded(dataset)}) > 3
    assert sorted(held(buffer, state)) == sorted(recorded(dataset))
    assert sum("Compiling jit(extend)" in record.getMessage() for record in caplog.records) == 1
    assert f"{dataset.total_steps}/{dataset.total_steps}" in capsys.readouterr().err


def test_a_dataset_beyond_the_capacity(dataset):
    buffer = jxr.Buffer(60)
    with pytest.warns(UserWarning, match=f"of the dataset's {dataset.total_steps} steps fit"):
        episodes = held(buffer, adapter.from_dataset(buffer, dataset, progress=False))
    assert len(episodes) >= 2 and episodes == recorded(dataset)[-len(episodes) :]
    with pytest.raises(ValueError, match="ring holds 5"):
        adapter.from_dataset(jxr.Buffer(5), dataset)


def test_a_filtered_dataset(dataset):
    buffer, part = jxr.Buffer(300), dataset.filter_episodes(lambda episode: episode.id % 2 == 1)
    assert (
        held(buffer, adapter.from_dataset(buffer, part, progress=False)) == recorded(dataset)[1::2]
    )
