"""The data that every contender gets, and the loops that drive them."""

import dataclasses
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as jxr

ALPHA, BETA, GAMMA = 0.6, 0.4, 0.99
EPISODE = 50
THRESHOLD = 0.05  # of the sparse reward

Run = Callable[[], float]  # seconds per cycle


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

    @property
    def length(self):
        return self.capacity // self.envs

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
        if self.kind in (
            "floats",
            "small",
        ):  # an episode's final observation does not start the next
            next_obs = np.where(truncated[..., None], -next_obs, next_obs)
        action = (floats() > 0).astype(np.int32) if self.kind == "small" else floats(6)
        return jxr.Transition(obs, action, floats(), next_obs, truncated & False, truncated)

    def filling(self):
        """Blocks of steps that fill a buffer."""
        count = self.cycles if self.kind == "pixels" else 16 * EPISODE * max(16 // self.envs, 1)
        count = min(count, self.length // 2)
        return itertools.repeat(self.steps(count), self.length // count + 1)

    def turns(self) -> list[list[jxr.Transition]]:
        """For each cycle of a Python loop, the steps that it adds."""
        steps = rows(self.steps(self.cycles * self.adds))
        return [steps[start : start + self.adds] for start in range(0, len(steps), self.adds)]

    def example(self):
        return jax.tree.map(lambda x: x[0, 0], self.steps(1))


def compiled(work, state, cycle):
    """A run of `cycle(state, step, key) -> (state, batch)` as one donated scan.

    Every element of every batch flows into the result, so the compiler can drop nothing.
    """

    def absorb(total, leaf):
        return total ^ leaf if leaf.dtype == bool else total + leaf

    def scan(state, keys, steps):
        def body(carry, inputs):
            state, batch = cycle(carry[0], *inputs)
            return (state, jax.tree.map(absorb, carry[1], batch)), None

        batch = jax.eval_shape(cycle, state, *jax.tree.map(lambda x: x[0], (steps, keys)))[1]
        return jax.lax.scan(body, (state, jax.tree.map(jnp.zeros_like, batch)), (steps, keys))[0]

    steps = jax.device_put(work.steps())
    if work.seeds:
        state = jax.tree.map(lambda x: jnp.stack([x] * work.seeds), state)
        scan = jax.vmap(scan)
        steps = jax.tree.map(lambda x: jnp.stack([x] * work.seeds), steps)
    shape = (work.seeds, work.cycles) if work.seeds else work.cycles
    runs, keys, start = (
        itertools.count(),
        jax.random.split(jax.random.key(0), shape),
        time.perf_counter(),
    )
    scan = jax.jit(scan, donate_argnums=0).lower(state, keys, steps).compile()

    def run():
        nonlocal state
        keys = jax.random.split(jax.random.key(next(runs)), shape).block_until_ready()
        start = time.perf_counter()
        state, _ = jax.block_until_ready(scan(state, keys, steps))
        return (time.perf_counter() - start) / work.cycles

    # Batches and new steps need scratch memory; the smallest part of a buffer has 4 bytes a step.
    memory, run.compile_time = scan.memory_analysis(), time.perf_counter() - start
    rows = memory.output_size_in_bytes - memory.alias_size_in_bytes
    rows += sum(x.nbytes for x in jax.tree.leaves(steps)) // work.cycles
    run.copies = (
        memory.temp_size_in_bytes > 2 * work.capacity * (work.seeds or 1) + 4 * rows + 2**17
    )
    return run


@jax.jit
def learner(batch: Any) -> jax.Array:
    """Stands in for a network on JAX's first device: reads all, and gives an error for each row."""
    return sum(jnp.abs(x.reshape(len(x), -1).mean(1)) for x in jax.tree.leaves(batch))


def interpreted(cycle, inputs, finish=lambda: None):
    """A run of `cycle(input)` from a Python loop."""

    def run():
        start = time.perf_counter()
        for item in inputs:
            cycle(item)
        finish()
        return (time.perf_counter() - start) / len(inputs)

    return run


def rows(steps):
    """Split `[time, ...]` leaves into a list of steps."""
    count = len(jax.tree.leaves(steps)[0])
    return [jax.tree.map(lambda x, t=t: x[t], steps) for t in range(count)]


def fastest(runs):
    """The quickest of several ways to use one library, after a trial of each.

    One that works in place is preferred: that is how the library is meant to run.
    """
    return min(runs, key=lambda run: (run.copies, min(run() for _ in range(4))))
