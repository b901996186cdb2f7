"""The data that every contender gets."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxreplay as jxr

ALPHA, BETA, GAMMA = 0.6, 0.4, 0.99
EPISODE = 50
THRESHOLD = 0.05  # of the sparse reward


@dataclasses.dataclass(frozen=True)
class Workload:
    capacity: int = 2**20
    envs: int = 16
    batch: int = 256
    seeds: int | None = None
    cycles: int = 200  # per timed run; a multiple of the episode, so that runs can repeat
    episode: int = EPISODE
    kind: str = "floats"  # or "small", "goals" or "pixels"
    adds: int = 1  # per cycle, from Python
    draws: int = 1  # batches per cycle
    learns: bool = False  # from Python: each batch goes through `learner`
    trains: bool = False  # compiled: a DQN chooses the actions and learns from each batch
    guard: str | None = None  # compiled: learning waits for `can_sample`, by "cond" or by "where"
    extras: int = 0  # more leaves, of 1 to 5 floats, integers or flags each
    held: int | None = None  # steps in the buffer when timing starts; by default it is full

    @property
    def length(self):
        return self.capacity // self.envs

    def compiler_options(self, platform: str) -> dict[str, bool] | None:
        """Without this option, a GPU copies whatever a `cond` writes to."""
        is_needed = self.guard == "cond" and platform == "gpu"
        return {"xla_gpu_copy_insertion_use_region_analysis": True} if is_needed else None

    def steps(self, count=None):
        """NumPy leaves `[count, envs, ...]` that may be added again and again."""
        count = count or self.cycles
        rng = np.random.default_rng(0)

        def floats(*shape, time=count):
            return rng.standard_normal((time, self.envs, *shape), np.float32)

        truncated = np.zeros((count, self.envs), bool)
        truncated[self.episode - 1 :: self.episode] = True
        if self.kind == "pixels":
            frames = rng.integers(0, 256, (count + 4, self.envs, 84, 84), np.uint8)
            seen = np.stack([frames[i : i + count + 1] for i in range(4)], axis=-1)
        elif self.kind == "goals":
            sizes = {"observation": 25, "achieved_goal": 3, "desired_goal": 3}
            seen = {name: floats(size, time=count + 1) for name, size in sizes.items()}
        else:
            seen = floats(4 if self.kind == "small" else 17, time=count + 1)
        obs, next_obs = jax.tree.map(lambda x: x[:-1], seen), jax.tree.map(lambda x: x[1:], seen)
        if self.kind in ("floats", "small"):  # a final observation does not start the next episode
            next_obs = np.where(truncated[..., None], -next_obs, next_obs)
        action = (floats() > 0).astype(np.int32) if self.kind == "small" else floats(6)
        step = jxr.Transition(obs, action, floats(), next_obs, truncated & False, truncated)
        dtypes = zip(range(self.extras), itertools.cycle((np.float32, np.int32, bool)))
        extras = [floats(1 + number % 5).astype(dtype) for number, dtype in dtypes]
        return step._replace(extras=extras) if extras else step

    def filling(self) -> Iterator[jxr.Transition]:
        """Blocks of steps that bring a buffer to where timing starts."""
        if self.held:
            return iter([self.steps(self.held // self.envs)])
        count = self.cycles if self.kind == "pixels" else 16 * EPISODE * max(16 // self.envs, 1)
        count = min(count, self.length // 2)
        return itertools.repeat(self.steps(count), self.length // count + 1)

    def turns(self) -> list[list[jxr.Transition]]:
        """For each cycle of a Python loop, the steps that it adds."""
        steps = rows(self.steps(self.cycles * self.adds))
        return [steps[start : start + self.adds] for start in range(0, len(steps), self.adds)]

    def example(self):
        return jax.tree.map(lambda x: x[0, 0], self.steps(1))


def rows(steps):
    """Split `[time, ...]` leaves into a list of steps."""
    count = len(jax.tree.leaves(steps)[0])
    return [jax.tree.map(lambda x, t=t: x[t], steps) for t in range(count)]


def blocks(steps: Any, size: int) -> list[Any]:
    """Split `[time, ...]` leaves into a list of blocks of `size` steps."""
    return rows(jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), steps))
