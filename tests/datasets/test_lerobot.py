"""Datasets in LeRobot's formats, as they are published and as they go wrong."""

import json
import shutil

import numpy as np
import pytest
from support.episodes import CAMERA, STATE, assert_same, lerobot_columns, lerobot_files, rows

import jaxreplay as jxr
from jaxreplay import datasets

files = lerobot_files()
Codec, LeRobot = files.Codec, files.LeRobot
H264 = Codec("libx264", options="g=4")
QUIET_HEVC = "x265-params=log-level=none:"
VIDEO = f"videos/{CAMERA}/chunk-000/file-000.mp4"
TABLE = "data/chunk-000/file-000.parquet"


def assert_read(episodes, written, numbers=None):
    for number in range(len(written)) if numbers is None else numbers:
        episode, columns = episodes[number], written[number]
        frames, is_last = episode.obs.pop(CAMERA), np.arange(len(columns[STATE]))[::-1] == 0
        assert frames.shape == columns[CAMERA].shape and frames.dtype == np.uint8
        assert abs(np.int16(frames) - columns[CAMERA]).max() < 15
        steps = {STATE: columns[STATE]}, columns["action"], 0.0 * is_last, None
        task = {"task_index": np.full(len(is_last), number % 2)}
        assert_same(episode, jxr.Transition(*steps, is_last & False, is_last, task))


def edit_info(root, **changes):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "layout",
    [
        LeRobot("v2.0", H264),
        LeRobot("v2.1", rows_per_group=3),
        LeRobot(episodes_per_video=2, rows_per_table=10, rows_per_group=4),
        LeRobot(codec=Codec("png", "rgb24"), in_tables=True, rows_per_table=10),
        LeRobot("v2.1", Codec("mjpeg", "yuvj420p"), in_tables=True),
    ],
    ids=["2.0", "2.1", "3.0 with episodes that span files", "PNG", "JPEG"],
)
def test_every_row_in_any_order(layout, tmp_path):
    written = lerobot_columns((5, 8, 1, 3, 7))
    episodes = datasets.lerobot(str(layout.write(tmp_path, written)))
    assert episodes.lengths.tolist() == [5, 8, 1, 3, 7] and episodes.tasks == ["pick", "drop"]
    assert_read(episodes, written, [0, 1, 2, 3, 4, 1, 1, 4, 0, 3])
    small = datasets.lerobot(tmp_path, "observation.images", image_size=(8, 10))[1].obs
    assert list(small) == [CAMERA] and small[CAMERA].shape == (8, 8, 10, 3)
    assert abs(np.int16(small[CAMERA]) - written[1][CAMERA][:, :8, :10]).max() < 15


@pytest.mark.parametrize(
    "codec",
    [
        Codec(
            "libx265", options=f"{QUIET_HEVC}keyint=8:min-keyint=8:scenecut=0:open-gop=1:b-adapt=0"
        ),
        Codec("libx264", options="x264-params=keyint=8:scenecut=0:open-gop=1:bframes=3:b-adapt=0"),
    ],
    ids=["HEVC", "H.264"],
)
def test_an_episode_may_start_just_before_a_key_frame(codec, tmp_path):
    written = lerobot_columns([7] * 9)
    episodes = datasets.lerobot(LeRobot(codec=codec, fps=10).write(tmp_path, written))
    assert_read(episodes, written, [*range(8, -1, -1), 3, 6])


def test_other_names_and_kinds_of_features(tmp_path):
    written = [
        {
            "image": x[CAMERA],
            "state": x[STATE],
            "actions": x["action"],
            "grid": x[STATE][:, None].repeat(2, 1),
            "grip": x[STATE][:, 0] > 0,
            "note": np.array(["text"] * len(x[STATE])),
            "next.reward": np.float32(np.arange(len(x[STATE]))[::-1, None] < number),
            "next.done": np.arange(len(x[STATE]))[::-1] < 2,  # as in LeRobot's PushT
        }
        for number, x in enumerate(lerobot_columns((5, 8, 3)))
    ]
    LeRobot(codec=H264).write(tmp_path, written)
    plain, linked = datasets.lerobot(tmp_path), datasets.lerobot(tmp_path, next_obs=True)
    for episode, columns in zip(plain, written, strict=True):
        assert sorted(episode.obs) == ["grid", "grip", "image", "state"]
        names = "grid", "grip", "state"
        assert_same([episode.obs[name] for name in names], [columns[name] for name in names])
        assert_same(episode[1:3], (columns["actions"], columns["next.reward"][:, 0]))
        assert (
            episode.truncated.sum() == episode.truncated[-1] == 1 and not episode.terminated.any()
        )
    # Only the second holds its only reward in its last row.
    assert linked.lengths.tolist() == [4, 8, 2]
    assert [(x.terminated[-1], x.truncated[-1]) for x in linked] == [(0, 1), (1, 0), (0, 1)]
    assert_same(linked[0].next_obs, rows(plain[0].obs, slice(1, None)))
    assert_same(linked[1].next_obs, rows(plain[1].obs, np.minimum(np.arange(1, 9), 7)))


@pytest.mark.parametrize("in_tables", [False, True])
def test_depth_keeps_its_bits(in_tables, tmp_path):
    rng, written = np.random.default_rng(0), lerobot_columns((3, 2))
    for x in written:
        x[CAMERA] = rng.integers(
            2**16 if in_tables else 2**12, size=(len(x[STATE]), 64, 96, 1), dtype="u2"
        )
    codec = (
        Codec("png", "gray16be")
        if in_tables
        else Codec("libx265", "gray12le", f"{QUIET_HEVC}lossless=1")
    )
    LeRobot(codec=codec, in_tables=in_tables).write(tmp_path, written)
    depth = datasets.lerobot(tmp_path)[1].obs[CAMERA]
    assert depth.dtype == np.uint16
    assert_same(depth, codes := written[1][CAMERA])
    assert_same(
        datasets.lerobot(tmp_path, image_size=(32, 32))[1].obs[CAMERA], codes[:, 1::2, 1::3]
    )
    if not in_tables:
        about = {
            "video.depth_min": 0.01,
            "video.depth_max": 10,
            "video.shift": 3.5,
            "video.use_log": True,
        }
        LeRobot(codec=codec, about_pictures=about | {"is_depth_map": True}).write(tmp_path, written)
        metres = 3.51 * (13.5 / 3.51) ** (codes / 4095) - 3.5
        assert abs(datasets.lerobot(tmp_path)[1].obs[CAMERA] - 1000 * metres).max() <= 0.5


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return LeRobot(codec=H264).write(tmp_path_factory.mktemp("sound"), lerobot_columns())


@pytest.fixture
def root(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "dataset")


def test_only_what_is_named_is_opened(root):
    (root / VIDEO).unlink()
    episodes = datasets.lerobot(root, next_obs=True)
    assert datasets.statistics(episodes, ["action", STATE]).mean.obs[STATE].shape == (3,)
    assert list(datasets.lerobot(root, [STATE])[0].obs) == [STATE]
    with pytest.raises(ValueError, match=f"names 'eye', but there is only {CAMERA}, {STATE}"):
        datasets.lerobot(root, ["eye"])


@pytest.mark.parametrize(
    "name",
    [
        VIDEO,
        TABLE,
        "meta/info.json",
        "meta/tasks.parquet",
        "meta/episodes/chunk-000/file-001.parquet",
    ],
)
@pytest.mark.parametrize("cause", ["missing", "Git LFS pointer", "cut short"])
def test_a_damaged_file_is_named_with_the_cause(root, name, cause):
    data = (path := root / name).read_bytes()
    path.write_bytes(
        data[: len(data) // 2] if cause == "cut short" else b"version https://git-lfs.github.com"
    )
    if cause == "missing":
        path.unlink()
        name = name.partition("/chunk")[0]
    with pytest.raises((ValueError, FileNotFoundError), match=f"{name}.*{cause}"):
        list(datasets.lerobot(root))


@pytest.mark.parametrize(("kept", "episode"), [(range(16), 3), ({*range(17)} - {7}, 1)])
def test_a_missing_frame_names_its_episode_and_video(root, kept, episode):
    frames = np.concatenate([x[CAMERA] for x in lerobot_columns()])
    H264.write(root / VIDEO, (x if number in kept else None for number, x in enumerate(frames)), 30)
    episodes = datasets.lerobot(root)
    with pytest.raises(ValueError, match=f"Episode {episode}: .*{VIDEO} has no frame for row 2"):
        list(episodes)
    assert_read(episodes, lerobot_columns(), [0, 2])


def test_a_row_never_gets_the_next_episodes_frame(tmp_path):
    written = lerobot_columns()
    written[0]["timestamp"] = np.float32(np.arange(1, 6) / 30)
    with pytest.raises(ValueError, match=r"Episode 0: .* has no frame for row 4"):
        datasets.lerobot(LeRobot(codec=H264).write(tmp_path, written))[0]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_table_with_other_rows_names_its_episode(version, tmp_path):
    LeRobot(version, H264).write(tmp_path, lerobot_columns())
    path = max(tmp_path.glob("data/*/*"))
    files.parquet.write_table(files.parquet.read_table(path)[:-1], path)
    with pytest.raises(
        ValueError, match=f"Episode 3: .*{path.name} has 2 rows of it, but .* says 3"
    ):
        list(datasets.lerobot(tmp_path))


def test_an_unknown_version(root):
    edit_info(root, codebase_version="v1.6")
    with pytest.raises(ValueError, match=r"info.json is of the version v1.6, but only v2.0"):
        datasets.lerobot(root)


def test_files_may_be_links_but_no_path_may_lead_outside(root, tmp_path):
    for number, path in enumerate([x for x in root.rglob("*") if x.is_file()]):
        path.symlink_to(path.rename(tmp_path / f"blob-{number}"))
    assert_read(datasets.lerobot(root), lerobot_columns())
    for template in "../blob-0", str(tmp_path / "blob-0"), "videos/../../{video_key}":
        edit_info(root, video_path=template)
        with pytest.raises(ValueError, match="lies outside that folder"):
            datasets.lerobot(root)
