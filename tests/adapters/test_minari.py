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
def test_every_episode_arrives_whole(dataset, num_envs, capsys):
    buffer = jxr.Buffer(300, num_envs, view=jxr.NStep(3, 0.9))
    state = adapter.from_dataset(buffer, "cartpole/random-v0")
    assert len({len(episode) for episode in recorded(dataset)}) > 3
    assert sorted(held(buffer, state)) == sorted(recorded(dataset))
    assert f"{dataset.total_steps}/{dataset.total_steps}" in capsys.readouterr().err


def test_a_dataset_beyond_the_capacity(dataset):
    buffer = jxr.Buffer(60)
    with pytest.raises(ValueError, match=r"does not fit.*Raise the capacity to at least"):
        adapter.from_dataset(buffer, dataset, progress=False)
    with pytest.raises(ValueError, match="ring holds 5"):
        adapter.from_dataset(jxr.Buffer(5), dataset)


def test_a_filtered_dataset(dataset):
    buffer, part = jxr.Buffer(300), dataset.filter_episodes(lambda episode: episode.id % 2 == 1)
    assert (
        held(buffer, adapter.from_dataset(buffer, part, progress=False)) == recorded(dataset)[1::2]
    )


def made(tmp_path, *episodes, space=None, data_format="hdf5"):
    """A dataset from `(observations, steps)` pairs."""
    space = space or gym.spaces.Box(0, 255, (3,), np.uint8)
    storage = minari.dataset.minari_storage.MinariStorage.new(
        tmp_path / "data", space, gym.spaces.Discrete(2), data_format=data_format
    )
    storage.update_metadata({"dataset_id": "made-v0", "minari_version": minari.__version__})
    storage.update_episodes(
        minari.data_collector.EpisodeBuffer(
            observations=obs,
            actions=np.zeros(time, int),
            rewards=np.ones(time),
            terminations=np.zeros(time, bool),
            truncations=np.zeros(time, bool),
            infos={"cost": np.arange(time + 1.0)[:, None]},
        )
        for obs, time in episodes
    )
    return minari.MinariDataset(storage)


GOOD = np.ones((3, 3), np.uint8), 2


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (
            np.ones((2, 3), np.uint8),
            r"Episode 1: step.obs has shape \(1, 3\).*one more observation",
        ),
        (np.full((3, 3), 0.5), "Episode 1: step.obs is stored as uint8, got float64"),
        (np.ones((3, 1), np.uint8), r"Episode 1: step.obs should have shape \(2, 3\)"),
        (np.full((3, 3), 300), "Episode 1: step.obs.*cannot hold 300"),
    ],
)
def test_data_that_does_not_fit_its_space(tmp_path, obs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        adapter.from_dataset(jxr.Buffer(9), made(tmp_path, GOOD, (obs, 2)), progress=False)


def test_a_function_leaves_out_text_and_keeps_infos(tmp_path):
    space = gym.spaces.Dict(mission=gym.spaces.Text(9), place=gym.spaces.Discrete(5))
    dataset = made(tmp_path, ({"mission": ["go"] * 3, "place": np.arange(3)}, 2), space=space)
    with pytest.raises(TypeError, match=r"mission.*Pass steps="):
        adapter.from_dataset(buffer := jxr.Buffer(2), dataset)

    def steps(episode):
        full, cost = adapter.episode_steps(episode), episode.infos["cost"][1:, 0]
        return full._replace(obs=full.obs["place"], next_obs=full.next_obs["place"], extras=cost)

    held, _ = buffer.contents(adapter.from_dataset(buffer, dataset, progress=False, steps=steps))
    assert [x.tolist() for x in held[3:]] == [[1, 2], [False, False], [False, True], [1, 2]]


def test_steps_need_not_be_transitions(tmp_path):
    buffer, dataset = jxr.Buffer(4), made(tmp_path, GOOD, GOOD)
    state = adapter.from_dataset(buffer, dataset, progress=False, steps=lambda x: {"r": x.rewards})
    assert buffer.contents(state)[0]["r"].tolist() == [1] * 4


def test_an_episode_that_arrow_splits(tmp_path):
    """Minari 0.5 reads only a piece of it, which must be refused. Later releases read it whole."""
    pytest.importorskip("pyarrow")
    long = np.ones((40_001, 3), np.uint8), 40_000
    dataset = made(tmp_path, long, GOOD, GOOD, data_format="arrow")
    buffer = jxr.Buffer(50_000)
    if len(dataset[0]) == 40_000:
        state = adapter.from_dataset(buffer, dataset, progress=False)
        assert buffer.size(state) == dataset.total_steps
        return
    with pytest.raises(ValueError, match=r"Episode 0 was recorded with 40,000 steps.*32,768"):
        adapter.from_dataset(buffer, dataset, progress=False)


def test_compact_storage_that_runs_out_of_room(tmp_path):
    episodes = [(np.full((3, 3), i, np.uint8), 2) for i in range(20)]
    buffer = jxr.Buffer(40, storage=jxr.Compact())
    with pytest.raises(ValueError, match="episodes last about 2 steps") as raised:
        adapter.from_dataset(buffer, made(tmp_path, *episodes), progress=False)
    assert "Raise the capacity" not in str(raised.value)
