"""Writes episodes as a LeRobot dataset, without that package. The tests use it too."""

import dataclasses
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as arrow
from pyarrow import parquet

FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
CHUNK, EPISODE = "chunk-{episode_chunk:03d}", "episode_{episode_index:06d}"
Columns = dict[str, np.ndarray]  # an episode's features; those of four axes are pictures


@dataclasses.dataclass(frozen=True)
class Codec:
    """By default LeRobot's own, which has a key frame in every two."""

    name: str = "libsvtav1"
    pixels: str = "yuv420p"
    options: str = "g=2 crf=30 preset=12"

    def write(self, path: Path, frames: Iterable[np.ndarray | None], fps: int) -> None:
        """`None` is a frame that was dropped."""
        os.environ.setdefault("SVT_LOG", "1")  # that encoder then prints only its errors
        with av.open(made(path), "w") as video:
            options = dict(x.split("=", 1) for x in self.options.split())
            stream: Any = video.add_stream(self.name, fps, options=options)
            for number, pixels in enumerate(frames):
                if not number and pixels is not None:
                    stream.height, stream.width, stream.pix_fmt = *pixels.shape[:2], self.pixels
                if pixels is not None:
                    (frame := self.frame(pixels)).pts = number
                    video.mux(stream.encode(frame))
            video.mux(stream.encode())

    def image(self, pixels: np.ndarray) -> bytes:
        encoder: Any = av.CodecContext.create(self.name, "w")
        encoder.height, encoder.width, encoder.pix_fmt = *pixels.shape[:2], self.pixels
        return bytes([*encoder.encode(self.frame(pixels)), *encoder.encode()][0])

    def frame(self, pixels: np.ndarray) -> av.VideoFrame:
        if pixels.shape[-1] == 1:
            return av.VideoFrame.from_ndarray(pixels[..., 0], self.pixels)
        return av.VideoFrame.from_ndarray(pixels, "rgb24")


@dataclasses.dataclass(frozen=True)
class LeRobot:
    version: str = "v3.0"
    codec: Codec = dataclasses.field(default_factory=Codec)
    in_tables: bool = False  # whether pictures are images there, and no videos
    fps: int = 30
    rows_per_table: int = 10**6  # in 3.0; an episode may then go on in the next file
    rows_per_group: int | None = None
    episodes_per_video: int = 10**6  # in 3.0
    tasks: Sequence[str] = ("pick", "drop")
    about_pictures: dict[str, Any] = dataclasses.field(default_factory=dict)

    def write(self, root: Path, episodes: Sequence[Columns]) -> Path:
        lengths = [len(next(iter(episode.values()))) for episode in episodes]
        starts = np.cumsum([0, *lengths]).tolist()
        rows = [self._with_bookkeeping(x, n, starts[n], lengths[n]) for n, x in enumerate(episodes)]
        features = {name: self._feature(column) for name, column in rows[0].items()}
        videos = [name for name, feature in features.items() if feature["dtype"] == "video"]
        tables = [arrow.table({n: self._column(x[n]) for n in x if n not in videos}) for x in rows]
        info = {"codebase_version": self.version, "fps": self.fps, "features": features}
        info |= {"total_episodes": len(rows), "total_frames": starts[-1], "chunks_size": 3}
        info |= {"total_tasks": len(self.tasks), "robot_type": None}
        listed = [{"episode_index": number, "length": x} for number, x in enumerate(lengths)]
        write = self._shared_files if self.version == "v3.0" else self._own_files
        info |= write(root, listed, tables, {name: [x[name] for x in rows] for name in videos})
        (root / "meta/info.json").write_text(json.dumps(info))
        return root

    def _own_files(
        self, root: Path, listed: list[Any], tables: list[Any], videos: dict[str, list[Any]]
    ) -> dict[str, str]:
        data, video = (
            f"data/{CHUNK}/{EPISODE}.parquet",
            f"videos/{CHUNK}/{{video_key}}/{EPISODE}.mp4",
        )
        for number, table in enumerate(tables):
            names = {"episode_chunk": number // 3, "episode_index": number}
            parquet.write_table(table, made(root / data.format(**names)), self.rows_per_group)
            for name, clips in videos.items():
                self.codec.write(
                    root / video.format(**names, video_key=name), clips[number], self.fps
                )
        tasks = [{"task_index": number, "task": text} for number, text in enumerate(self.tasks)]
        for name, lines in ("episodes", listed), ("tasks", tasks):
            made(root / f"meta/{name}.jsonl").write_text(
                "".join(f"{json.dumps(x)}\n" for x in lines)
            )
        return {"data_path": data, "video_path": video}

    def _shared_files(
        self, root: Path, listed: list[Any], tables: list[Any], videos: dict[str, list[Any]]
    ) -> dict[str, str]:
        data, video = f"data/{FILE}.parquet", f"videos/{{video_key}}/{FILE}.mp4"
        whole, row, frame = arrow.concat_tables(tables), 0, 0
        for file, start in enumerate(range(0, len(whole), self.rows_per_table)):
            path = made(root / data.format(chunk_index=0, file_index=file))
            parquet.write_table(whole.slice(start, self.rows_per_table), path, self.rows_per_group)
        for number, about in enumerate(listed):
            file, place = divmod(number, self.episodes_per_video)
            frame, length = frame * bool(place), about["length"]
            about |= {"data/chunk_index": 0, "data/file_index": row // self.rows_per_table}
            about |= {"dataset_from_index": row, "dataset_to_index": row + length}
            clip = {"chunk_index": 0, "file_index": file}
            times = {
                "from_timestamp": frame / self.fps,
                "to_timestamp": (frame + length) / self.fps,
            }
            for name, clips in videos.items():
                about |= {f"videos/{name}/{key}": value for key, value in (clip | times).items()}
                if not place:
                    frames = (x for each in clips[number:][: self.episodes_per_video] for x in each)
                    self.codec.write(root / video.format(**clip, video_key=name), frames, self.fps)
            row, frame = row + length, frame + length
        for file, part in enumerate(filter(None, [listed[:3], listed[3:]])):
            path = root / f"meta/episodes/{FILE}.parquet".format(chunk_index=0, file_index=file)
            parquet.write_table(arrow.Table.from_pylist(part), made(path))
        tasks = {"task_index": range(len(self.tasks)), "__index_level_0__": self.tasks}
        parquet.write_table(arrow.table(tasks), root / "meta/tasks.parquet")
        return {"data_path": data, "video_path": video}

    def _with_bookkeeping(self, episode: Columns, number: int, start: int, length: int) -> Columns:
        time = np.arange(length)
        counts = {"frame_index": time, "index": start + time, "episode_index": 0 * time + number}
        task = {"task_index": 0 * time + number % len(self.tasks)}
        return {"timestamp": np.float32(time / self.fps)} | counts | task | episode

    def _feature(self, column: np.ndarray) -> dict[str, Any]:
        feature = {"dtype": column.dtype.name, "shape": column.shape[1:] or (1,), "names": None}
        if column.dtype.kind == "U":
            return feature | {"dtype": "string"}
        if column.ndim < 4:
            return feature
        feature |= {"names": ["height", "width", "channels"], "info": self.about_pictures}
        return feature | {"dtype": "image" if self.in_tables else "video"}

    def _column(self, column: np.ndarray) -> Any:
        if column.ndim == 4:
            return arrow.array([{"bytes": self.codec.image(x), "path": "a.png"} for x in column])
        array = arrow.array(column.ravel())
        for size in column.shape[:0:-1]:
            array = arrow.FixedSizeListArray.from_arrays(array, size)
        return array


def made(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
