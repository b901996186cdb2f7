"""Real Atari steps, and what a process holds in memory and on disk."""

import functools
import os
from pathlib import Path

import jax
import numpy as np

import jaxreplay as jxr
from jaxreplay.gymnasium import Collector

GAMES = "breakout", "ms_pacman", "qbert", "battle_zone"


@functools.cache
def record(game: str, rows: int = 512, envs: int = 8) -> jxr.Transition:
    """Random play, `[rows, envs, ...]`. The last row is truncated, so the steps can be repeated."""
    from ale_py.vector_env import AtariVectorEnv

    games = AtariVectorEnv(game, envs, autoreset_mode="SameStep")
    collector, _ = Collector(games, seed=0), games.action_space.seed(0)
    played = [collector.step(games.action_space.sample())[0] for _ in range(rows)]
    steps = jax.tree.map(lambda *x: np.stack(x), *played)
    steps.truncated[-1] = True
    return steps._replace(action=steps.action.astype("i4"), reward=steps.reward.astype("f4"))


def resident(kind: str = "VmRSS") -> int:
    """Bytes of this process's memory, on Linux. `VmHWM` is the peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(kind))


def files_in(folder: str | Path) -> list[Path]:
    return [file for file in Path(folder).rglob("*") if file.is_file()]


def bytes_in(folder: str | Path) -> int:
    return sum(512 * file.stat().st_blocks for file in files_in(folder))


def make_cold(folder: str | Path) -> None:
    """Take a folder's files out of the system's cache."""
    for path in files_in(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
