"""Decodes videos and images to `[time, height, width, channels]`."""

import io
import math
import os
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxreplay._ops.dtypes import HostArray
from jaxreplay._util.messages import require
from jaxreplay.datasets._files import Unreadable, reading

# FFmpeg also knows playlists, which could lead it to any other file.
_CONTAINERS = "mov,matroska,avi,nut"


class Look(NamedTuple):
    """What a camera's pictures should become."""

    size: tuple[int, int] | None  # height and width
    is_depth: bool
    is_grey: bool

    def depths(self, plane: HostArray) -> HostArray:
        """They are picked and never averaged, as the mean across an edge is a depth of nothing."""
        sizes = zip(plane.shape, self.size or plane.shape, strict=True)
        rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in sizes)
        return plane[rows][:, columns, None].astype(plane.dtype.newbyteorder("="))


def images(files: list[bytes], look: Look) -> HostArray:
    """By Pillow, as LeRobot reads them. FFmpeg cannot read its depths in floats."""
    pillow = require("PIL.Image", "datasets")

    def pixels(file: bytes) -> HostArray:
        with pillow.open(io.BytesIO(file)) as image:
            if image.mode.startswith(("I", "F")):  # one channel of 16 or 32 bits
                return look.depths(np.asarray(image))
            image = image.convert("L" if look.is_grey else "RGB")
        if look.size:
            image = image.resize(look.size[::-1], pillow.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(image))

    return _stacked(map(pixels, files), len(files))


class Camera:
    """It keeps its last video open, since the next episode usually follows in the same one."""

    def __init__(self, look: Look) -> None:
        self.av, self.look, self.lock = require("av", "datasets"), look, threading.Lock()
        self.videos: dict[int, _Video] = {}  # by process, as a forked one cannot use its parent's

    def frames(self, path: Path, times: HostArray, fps: float, end: float) -> HostArray:
        """The frame at each time. Those from the time `end` on belong to another episode."""
        with self.lock, reading(path):
            video = self.videos.pop(os.getpid(), None)  # it is put back only if nothing fails
            if video is None or video.path != path:
                video = _Video(self.av, path)
            frames = (video.at(x, 0.5 / fps, end, row) for row, x in enumerate(times.tolist()))
            stack = _stacked((self._pixels(frame, video.scaler) for frame in frames), len(times))
            self.videos[os.getpid()] = video
            return stack

    def _pixels(self, frame: Any, scaler: Any) -> HostArray:
        first, *others = frame.format.components
        if first.bits > 8 and not frame.format.is_rgb and (self.look.is_depth or not others):
            dtype = ">u2" if frame.format.is_big_endian else "<u2"  # a conversion would rescale it
            plane = np.frombuffer(frame.planes[0], dtype).reshape(frame.height, -1)
            return self.look.depths(plane[:, : frame.width])
        height, width = self.look.size or (frame.height, frame.width)
        frame = scaler.reformat(frame, width, height, "gray" if self.look.is_grey else "rgb24")
        return np.atleast_3d(frame.to_ndarray())


def _stacked(pictures: Iterable[HostArray], count: int) -> HostArray:
    """As `np.stack`, which would hold them all twice."""
    for row, pixels in enumerate(pictures):
        if not row:
            stack = np.empty((count, *pixels.shape), pixels.dtype)
        stack[row] = pixels
    return stack


class _Video:
    """An open video. `frame` is the one that was given last, and `following` comes after it."""

    frame: Any
    following: Any

    def __init__(self, av: Any, path: Path) -> None:
        self.path, self.scaler = path, av.video.reformatter.VideoReformatter()
        self.file = av.open(path, options={"format_whitelist": _CONTAINERS})
        self.stream = self.file.streams.video[0]
        self.stream.thread_type = "AUTO"
        self._go_on_from(self.file.decode(self.stream))

    def at(self, time: float, tolerance: float, end: float, row: int) -> Any:
        if self.frame is not None and not -tolerance <= time - self.frame.time <= 1:
            self._seek(time + tolerance)
        while _distance(self.following, time) < _distance(self.frame, time):
            self.frame, self.following = self.following, next(self.frames, None)
        if _distance(self.frame, time) > tolerance or self.frame.time > end - tolerance:
            raise Unreadable(
                f"{self.path} has no frame for row {row}, at {time:.3f} s. It is cut short, or "
                "frames were dropped. Download it again, or leave out this episode or this camera."
            )
        return self.frame

    def _seek(self, time: float) -> None:
        """Go to a key frame that is shown no later than `time`.

        A seek may find one that is stored before `time` but shown after it. The frames between
        them need the key frame before, so the decoder would skip them.
        """
        for back in 0, 1, 10, math.inf:
            self.file.seek(int(max(time - back, 0) / self.stream.time_base), stream=self.stream)
            self._go_on_from(self.file.decode(self.stream))
            if self.frame is not None and self.frame.key_frame and self.frame.time <= time:
                return

    def _go_on_from(self, frames: Iterator[Any]) -> None:
        self.frames, self.frame, self.following = frames, next(frames, None), next(frames, None)


def _distance(frame: Any, time: float) -> float:
    return math.inf if frame is None else abs(frame.time - time)
