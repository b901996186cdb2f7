"""Times reading a LeRobot dataset, and epochs over it, beside PyAV alone and LeRobot's DataLoader.

Without a path it writes a dataset first. LeRobot's own package is used if it is installed.
"""

import argparse
import collections
import functools
import importlib.util
import itertools
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import av
import jax
import numpy as np
from harness.lerobot_files import Columns, LeRobot
from harness.resources import resident
from harness.timing import seconds

import jaxreplay as jxr
from jaxreplay import datasets

CHUNK, BATCH_SIZE = 16, 64


def recorded(length: int, size: int, cameras: int) -> Columns:
    """A pattern that drifts across each camera."""
    rng, drift = np.random.default_rng(0), np.arange(length)
    scene = rng.integers(256, size=(size // 8, size // 8, 3), dtype="u1").repeat(8, 0).repeat(8, 1)
    columns = {name: rng.random((length, 7), "f4") for name in ("observation.state", "action")}
    for axis in range(cameras):
        columns[f"observation.images.{axis}"] = np.stack([np.roll(scene, x, axis) for x in drift])
    return columns


def used_up(items: Iterable[object]) -> None:
    collections.deque(map(jax.block_until_ready, items), 0)


def medians(repeats: int, *calls: Callable[[], object]) -> list[float]:
    """The calls take turns, and the first round is not counted."""
    times = [[seconds(call) for call in calls] for _ in range(1 + repeats)]
    return np.median(times[1:], 0).tolist()


def bare_pass(root: Path, threads: str) -> None:
    for path in sorted(root.glob("videos/**/*.mp4")):
        with av.open(path) as video:
            video.streams.video[0].thread_type = threads
            scaler = av.video.reformatter.VideoReformatter()
            for frame in video.decode(video=0):
                scaler.reformat(frame, format="rgb24").to_ndarray()


def read(root: Path) -> None:
    collections.deque(datasets.lerobot(root), 0)


def memory_to_read(root: Path) -> int:
    """In a process of its own, once the libraries are loaded."""
    datasets.lerobot(root, [])[0]
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident()
    read(root)
    return resident("VmHWM") - before


def reading(root: Path, repeats: int) -> None:
    bare = (functools.partial(bare_pass, root, threads) for threads in ("SLICE", "AUTO"))
    ours, *theirs = medians(repeats, lambda: read(root), *bare)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        peak = pool.submit(memory_to_read, root).result()
    demos = datasets.lerobot(root)
    largest = sum(x.nbytes for x in jax.tree.leaves(demos[demos.lengths.argmax()]))
    print(
        f"Reading {demos}: {ours:.2f} s; PyAV alone {min(theirs):.2f} s; {ours / min(theirs):.2f} "
        f"times as long. It took {peak / 1e6:.0f} MB, and an episode has {largest / 1e6:.0f} MB."
    )


def growth(folder: Path, few: int, repeats: int) -> None:
    """All episodes share one video, and one parquet file."""
    for groups, rows in ("one group of rows", None), ("a group for each episode", 10):
        roots = [
            LeRobot(rows_per_group=rows).write(
                folder / f"{count}-{rows}", [recorded(10, 64, 1)] * count
            )
            for count in (few, 10 * few)
        ]
        small, large = medians(repeats, *(functools.partial(read, root) for root in roots))
        print(
            f"{few:,} and {10 * few:,} episodes, in {groups}: {small:.2f} and {large:.2f} s; "
            f"{large / small:.1f} times as long"
        )


def epochs(root: Path, repeats: int) -> None:
    view = {"seen": jxr.Select("obs"), "chunk": jxr.Select("action", jxr.Sequence(CHUNK))}
    kinds: dict[str, Any] = {
        "states alone": (["observation.state"], None),
        "pictures": (None, None),
        "offloaded pictures": (None, jxr.Offload()),
    }
    for name, (fields, offload) in kinds.items():
        demos, made = datasets.lerobot(root, fields), list[jxr.Stateful]()
        load = functools.partial(jxr.Stateful.from_episodes, offload=offload)
        buffer = jxr.Buffer(demos.num_steps, view=view)
        loading = seconds(lambda: made.append(load(demos, buffer)) or len(made[0]))  # noqa: B023
        with made.pop() as replay:
            sizes = [BATCH_SIZE] * len(replay.epoch(BATCH_SIZE))
            epoch, sample = medians(
                repeats,
                lambda: used_up(replay.epoch(BATCH_SIZE)),
                lambda: used_up(map(replay.sample, sizes)),  # noqa: B023
            )
        print(
            f"An epoch of {name}: {demos.num_steps / epoch:,.0f} rows a second, after "
            f"{loading:.1f} s to load; {epoch / sample:.2f} times as long as with sample"
        )


def data_loader(root: Path, batches: int) -> None:
    """The same rows, in the forms that may be its best. Starting workers is not timed."""
    if not importlib.util.find_spec("lerobot"):
        return print("Skipped LeRobot's DataLoader: lerobot is not installed.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from torch.utils.data import DataLoader

    fps, cores = LeRobotDataset("local/data", root).fps, os.cpu_count() or 1
    chunk = {"action": [step / fps for step in range(CHUNK)]}
    for decoder, workers in ("torchcodec", cores), ("torchcodec", 2 * cores), ("pyav", cores):
        rows = LeRobotDataset(
            "local/data", root, delta_timestamps=chunk, video_backend=decoder, return_uint8=True
        )
        loader = iter(DataLoader(rows, BATCH_SIZE, shuffle=True, num_workers=workers))
        collections.deque(itertools.islice(loader, workers), 0)
        taken = seconds(collections.deque, itertools.islice(loader, batches), 0)
        speed = BATCH_SIZE * batches / taken
        print(f"LeRobot's DataLoader, {decoder}, {workers} workers: {speed:,.0f} rows a second")
        del loader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, help="a LeRobot dataset of your own")
    parser.add_argument("--only", choices=["reading", "growth", "epochs", "lerobot"])
    parser.add_argument("--tiny", action="store_true", help="only to show that every part runs")
    args = parser.parse_args()
    repeats = 1 if args.tiny else 3
    with tempfile.TemporaryDirectory() as folder:
        root = args.path or Path(folder, "dataset")
        if not args.path and args.only != "growth":
            episodes = [recorded(20, 64, 2)] * 4 if args.tiny else [recorded(150, 256, 2)] * 20
            LeRobot().write(root, episodes)
        parts = {
            "reading": lambda: reading(root, repeats),
            "growth": lambda: growth(Path(folder), 2 if args.tiny else 200, repeats),
            "lerobot": lambda: data_loader(
                root, 1 if args.tiny else 24
            ),  # forks, so before JAX runs
            "epochs": lambda: epochs(root, 1 if args.tiny else 7),
        }
        for name, part in parts.items():
            if args.only in (None, name):
                part()


if __name__ == "__main__":
    main()
