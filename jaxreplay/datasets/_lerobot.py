"""A folder of parquet tables and videos, with metadata that says where each episode lies.

It follows `dataset_reader.py`, `dataset_writer.py` and `depth_utils.py` in huggingface/lerobot. In
formats 2.0 and 2.1 each episode has files of its own. In 3.0, many share them.
"""

import contextlib
import functools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxreplay._ops.dtypes import HostArray
from jaxreplay._ring.settings import whole_number
from jaxreplay._ring.types import Transition
from jaxreplay.datasets._episodes import Episodes, episodes_of, lengths_by_reading
from jaxreplay.datasets._files import Location, Unreadable, absolute, check_holds, inside, reading
from jaxreplay.datasets._pictures import Camera, Look, images
from jaxreplay.datasets._steps import (
    Fields,
    Unread,
    as_rewards,
    chosen,
    episode,
    no_reward,
    with_next_obs,
)
from jaxreplay.datasets._tables import Span, Tables

_VERSIONS = "v2.0", "v2.1", "v3.0"
_BOOKKEEPING = "timestamp", "frame_index", "episode_index", "index", "task_index"
_PICTURES, _NUMBERS = ("video", "image"), ("float", "int", "uint", "bool")
_DEPTH_CODES = 2**12 - 1


def lerobot(
    root: Location,
    fields: Fields = None,
    *,
    next_obs: bool = False,
    image_size: tuple[int, int] | None = None,
) -> Episodes:
    """Returns the episodes of a LeRobot dataset, of format 2.0, 2.1 or 3.0.

    `obs` has every feature but the action, the bookkeeping and those that begin with `next.`.
    The reward is `next.reward`, or 0. `next.done` is also set at a time limit, so an episode's last
    row is truncated. `extras` has the `task_index`.

    Pictures are uint8 `[height, width, channels]`. Depth has one channel and all its bits; it
    comes in millimetres if LeRobot recorded its scale. A row gets the frame at its timestamp, and
    it raises if none lies within half a frame's time.

    Args:
        root: The folder that holds `meta/info.json`.
        fields: The observations to read, named as for `Select`; by default all that are numbers.
            The videos of the others are not opened, and need not be there.
        next_obs: Whether steps have one, which is the next row's `obs`.
        image_size: A height and a width, to which pictures are scaled as they are decoded.

    Examples:
        >>> demos = datasets.lerobot("pick_cube", "observation.images", image_size=(32, 48))
        >>> demos[0].obs["observation.images.top"].shape
        (5, 32, 48, 3)
    """
    if image_size is not None:
        if np.shape(image_size) != (2,):
            raise TypeError(f"image_size must be (height, width), got {image_size!r}.")
        height, width = (whole_number("image_size", x, 1) for x in image_size)
        image_size = height, width
    dataset = _Dataset(absolute(root), fields, image_size)
    if not next_obs:
        return episodes_of(dataset.read, (x.length for x in dataset.episodes), dataset.tasks())

    def read(number: int) -> Transition:
        return with_next_obs(dataset.read(number))

    return episodes_of(read, lengths_by_reading(read, len(dataset.episodes)), dataset.tasks())


class _Clip(NamedTuple):
    """An episode's part of a video, in seconds."""

    path: Path
    start: float = 0
    end: float = math.inf


class _Place(NamedTuple):
    """Where the metadata says that an episode lies."""

    number: int
    length: int
    table: Path
    clips: dict[str, _Clip]


class _Dataset:
    def __init__(self, root: Path, fields: Fields, size: tuple[int, int] | None) -> None:
        self.root, self.info = root, _info(root)
        self.features = self.info["features"]
        self.has_own_files = self.info["codebase_version"].startswith("v2")
        self.action = min(self.features.keys() & {"action", "actions"}, default="action")
        check_holds(root, self.features, [self.action], "Every step needs an action.")
        kinds = {name: feature["dtype"] for name, feature in self.features.items()}
        observations = {
            name: kind
            for name, kind in kinds.items()
            if name not in (self.action, *_BOOKKEEPING) and not name.startswith("next.")
            if kind.startswith(_PICTURES + _NUMBERS)
        }
        self.kinds: dict[str, str] = chosen(observations, fields)
        pictures = [name for name, kind in self.kinds.items() if kind in _PICTURES]
        self.looks = {name: _look(self.features[name], size) for name in pictures}
        self.cameras = {x: Camera(self.looks[x]) for x in pictures if self.kinds[x] == "video"}
        others = (self.action, "next.reward", "timestamp", "task_index")
        numbers = [name for name in self.kinds if name not in self.looks]
        self.columns = (*numbers, *(name for name in others if name in self.features))
        self.tables = Tables(readers=1 + len(self.looks))
        self.episodes = self._places()

    def tasks(self) -> list[str]:
        path = self.root / ("meta/tasks.jsonl" if self.has_own_files else "meta/tasks.parquet")
        if not (path.exists() or self.info.get("total_tasks")):
            return []
        with reading(path):
            texts = {row["task_index"]: _text_in(row) for row in self._records(path)}
        _check_count(path, len(texts), self.info, "tasks")
        return [texts.get(number, "") for number in range(max(texts, default=-1) + 1)]

    def read(self, number: int) -> Transition:
        place = self.episodes[number]
        with _naming(place):
            spans = self._spans(place)
            table = self.tables.columns(spans, self.columns)
            rows = {
                x: self.tables.as_numpy(table[x], f"{x} in {place.table}") for x in self.columns
            }
        times = rows.get("timestamp", np.arange(place.length) / self.info["fps"]).ravel()
        obs = {
            name: Unread(functools.partial(self._pictures, name, place, spans, times))
            if name in self.looks
            else rows[name]
            for name in self.kinds
        }
        reward = as_rewards(rows.get("next.reward", no_reward(place.length)))
        extras = {"task_index": rows["task_index"].ravel()} if "task_index" in rows else {}
        return episode(obs, rows[self.action], reward, extras=extras)

    def _records(self, path: Path) -> list[dict[str, Any]]:
        if path.suffix == ".parquet":
            return self.tables.records(path, without="stats/")
        with reading(path):
            return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]

    def _places(self) -> list[_Place]:
        listing = self.root / ("meta/episodes.jsonl" if self.has_own_files else "meta/episodes")
        places: list[_Place] = []
        for path in [listing] if self.has_own_files else sorted(listing.glob("*/[!.]*.parquet")):
            records = self._records(path)
            with reading(path):
                places += map(self._place, records)
        _check_count(listing, len(places), {"total_episodes": 1} | self.info, "episodes")
        return sorted((place for place in places if place.length), key=lambda place: place.number)

    def _place(self, record: dict[str, Any]) -> _Place:
        number = int(record["episode_index"])

        def path(template: str, prefix: str, **names: object) -> Path:
            if self.has_own_files:
                chunk = number // self.info.get("chunks_size", 1000)
                names |= {"episode_chunk": chunk, "episode_index": number}
            else:
                names |= {x: int(record[f"{prefix}/{x}"]) for x in ("chunk_index", "file_index")}
            return inside(self.root, self.info[template].format(**names))

        def clip(name: str) -> _Clip:
            start = record.get(f"videos/{name}/from_timestamp", 0)
            end = record.get(f"videos/{name}/to_timestamp", math.inf)
            return _Clip(path("video_path", f"videos/{name}", video_key=name), start, end)

        clips = {name: clip(name) for name in self.cameras}
        return _Place(number, int(record["length"]), path("data_path", "data"), clips)

    def _spans(self, place: _Place) -> list[Span]:
        def in_file(path: Path) -> list[Span]:
            return self.tables.episodes_in(path).get(place.number, [])

        if self.has_own_files:
            spans = self.tables.all_of(place.table)
        else:
            spans = in_file(place.table) if place.table.exists() else []
            if _rows(spans) < place.length:  # LeRobot itself joins all files, whichever is named
                spans = [span for path in self._table_files for span in in_file(path)]
                spans = spans or in_file(place.table)
        if _rows(spans) != place.length:
            raise Unreadable(
                f"{place.table} has {_rows(spans)} rows of it, but the metadata says "
                f"{place.length}. Download the dataset again, or leave out this episode."
            )
        return spans

    @functools.cached_property
    def _table_files(self) -> list[Path]:
        return sorted(self.root.glob("data/*/[!.]*.parquet"))

    def _pictures(self, name: str, place: _Place, spans: list[Span], times: HostArray) -> HostArray:
        with _naming(place):
            if clip := place.clips.get(name):
                times = clip.start + times.astype(np.float64)
                pixels = self.cameras[name].frames(clip.path, times, self.info["fps"], clip.end)
            else:
                cells = self.tables.columns(spans, (name,))[name].to_pylist()
                with reading(place.table):
                    pixels = images([self._image(cell) for cell in cells], self.looks[name])
        return _in_millimetres(pixels, self.features[name].get("info") or {})

    def _image(self, cell: dict[str, Any]) -> bytes:
        """A table holds an image's file, or else its path."""
        if cell["bytes"]:
            return cell["bytes"]
        with reading(path := inside(self.root, cell["path"])):
            return path.read_bytes()


def _info(root: Path) -> dict[str, Any]:
    path = root / "meta/info.json"
    if not path.exists():
        raise FileNotFoundError(
            f"{path} is missing. Give the folder of a LeRobot dataset, which has meta and data in "
            "it. One from the Hugging Face Hub must be downloaded first."
        )
    with reading(path):
        info = json.loads(path.read_bytes())
        version = info.get("codebase_version")
    if version not in _VERSIONS:
        raise Unreadable(
            f"{path} is of the version {version}, but only {', '.join(_VERSIONS)} can be read. "
            "Convert the dataset with LeRobot, or upgrade jaxreplay."
        )
    check_holds(path, info, ["features", "fps", "data_path"], "It is damaged.")
    return info


def _check_count(path: Path, count: int, info: dict[str, Any], kind: str) -> None:
    if count < (total := info.get(f"total_{kind}", 0)):
        raise Unreadable(
            f"{path} lists {count} {kind}, but meta/info.json says {total}. It is cut short, or "
            f"files are missing. Download it again, or correct total_{kind}."
        )


def _text_in(task: dict[str, Any]) -> str:
    """In 3.0, its column has no fixed name."""
    return next(cell for cell in (task.get("task"), *task.values()) if type(cell) is str)


def _look(feature: dict[str, Any], size: tuple[int, int] | None) -> Look:
    about = (feature.get("info") or {}) | (feature.get("video_info") or {})
    shape = feature.get("shape") or [3]
    is_grey = len(shape) == 2 or (3 not in shape and 1 in shape)
    return Look(size, bool(about.get("is_depth_map") or about.get("video.is_depth_map")), is_grey)


def _in_millimetres(pixels: HostArray, about: dict[str, Any]) -> HostArray:
    """In a video, LeRobot's depths are 12-bit codes, on a linear or a logarithmic scale."""
    if pixels.dtype == np.float32 and about.get("depth_unit") == "m":
        return 1000 * pixels
    if "video.depth_min" not in about or pixels.dtype != np.uint16:
        return pixels
    least, most, shift = (about[f"video.{name}"] for name in ("depth_min", "depth_max", "shift"))
    metres = np.linspace(least, most, _DEPTH_CODES + 1)
    if about["video.use_log"]:
        metres = np.geomspace(least + shift, most + shift, _DEPTH_CODES + 1) - shift
    return np.rint(1000 * metres).clip(0, 2**16 - 1).astype(np.uint16).take(pixels, mode="clip")


def _rows(spans: list[Span]) -> int:
    return sum(span.length for span in spans)


@contextlib.contextmanager
def _naming(place: _Place) -> Iterator[None]:
    try:
        yield
    except (Unreadable, FileNotFoundError) as error:
        raise type(error)(f"Episode {place.number}: {error}") from None
