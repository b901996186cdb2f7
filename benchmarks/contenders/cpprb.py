"""cpprb, called from Python with NumPy arrays."""

import itertools
import math
from pathlib import Path
from typing import Any

import cpprb as library
import jax
import numpy as np
from harness import pixels, small_dqn
from harness.pixels import PixelBuffer
from harness.timing import Run, interpreted, learner
from harness.workload import ALPHA, BETA, EPISODE, THRESHOLD, Workload, blocks, rows

import jaxreplay as jxr


def _fields(step):
    return {name: value for name, value in step._asdict().items() if value is not None}


def _layout(example):
    return {name: {"shape": x.shape or 1, "dtype": x.dtype} for name, x in example.items()}


def cpprb(work, prioritized=True):
    layout = _layout(_fields(work.example()))

    def full():
        if prioritized:
            buffer = library.PrioritizedReplayBuffer(work.capacity, layout, alpha=ALPHA)
        else:
            buffer = library.ReplayBuffer(work.capacity, layout)
        for block in work.filling():
            buffer.add(**_fields(jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), block)))
        return buffer

    buffers = [full() for _ in range(work.seeds or 1)]

    def cycle(steps):
        for buffer in buffers:
            for step in steps:
                buffer.add(**step)
            if prioritized:
                batch = buffer.sample(work.batch, beta=BETA)
                index = batch.pop("indexes")
                errors = np.asarray(learner(batch)) if work.learns else np.abs(batch["reward"])
                buffer.update_priorities(index, errors)
            else:
                buffer.sample(work.draws * work.batch)

    return interpreted(cycle, [list(map(_fields, steps)) for steps in work.turns()])


def dqn(work: Workload, prioritized: bool, at_once: bool = False) -> Run:
    """It gets each cycle's steps in one add, as one field, which is its fastest form."""
    layout = {"row": {"shape": small_dqn.WIDTH}}
    if prioritized:
        buffer = library.PrioritizedReplayBuffer(work.capacity, layout, alpha=ALPHA)
    else:
        buffer = library.ReplayBuffer(work.capacity, layout)
    for block in work.filling():
        buffer.add(row=small_dqn.packed(block).reshape(-1, small_dqn.WIDTH))

    def draw(shape: tuple[int, ...]) -> small_dqn.Drawn:
        if not prioritized:
            return buffer.sample(math.prod(shape))["row"].reshape(*shape, -1), None, None
        batch = buffer.sample(math.prod(shape), beta=BETA)
        return batch["row"].reshape(*shape, -1), batch["weights"].reshape(shape), batch["indexes"]

    def update(index: Any, errors: jax.Array) -> None:
        buffer.update_priorities(index, np.abs(np.asarray(errors)).ravel())

    def add(steps: list[jxr.Transition]) -> None:
        buffer.add(row=small_dqn.rows_of(steps)[:, 0])

    return small_dqn.run_of(work, add, draw, update if prioritized else None, at_once)


def cpprb_frames(work):
    """Its frame compression needs consecutive steps, so it gets the episodes one by one."""
    layout = _layout(_fields(work.example()._replace(next_obs=None)))
    buffer = library.ReplayBuffer(work.capacity, layout, next_of="obs", stack_compress="obs")
    stream = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), work.steps())
    episodes = rows(jax.tree.map(lambda x: x.reshape(work.envs, -1, *x.shape[1:]), stream))
    while buffer.get_stored_size() < work.capacity:
        for episode in episodes:
            buffer.add(**_fields(episode))
            buffer.on_episode_end()

    def cycle(steps):
        buffer.add(**steps)
        if steps["truncated"][-1]:
            buffer.on_episode_end()
        batch = buffer.sample(work.batch)
        if work.learns:
            learner(batch).block_until_ready()

    assert work.cycles % work.envs == 0, "an episode must end where an add does"
    groups = rows(jax.tree.map(lambda x: x.reshape(-1, work.envs, *x.shape[1:]), stream))
    return interpreted(cycle, [_fields(steps) for steps in groups])


def cpprb_hindsight(work):
    """It relabels on add, and keeps five rows for each step."""

    def flat(obs):
        return np.concatenate([obs["observation"], obs["achieved_goal"]], axis=-1)

    def reward(next_obs, action, goal):
        return -(np.linalg.norm(next_obs[:, -3:] - goal, axis=1) > THRESHOLD).astype(np.float32)

    steps = work.steps(EPISODE)
    goals = steps.obs["desired_goal"][0]
    steps = _fields(steps._replace(obs=flat(steps.obs), next_obs=flat(steps.next_obs), reward=None))
    buffer = library.HindsightReplayBuffer(
        5 * work.capacity,
        _layout({name: x[0, 0] for name, x in steps.items()}),
        EPISODE,
        reward,
        goal_func=lambda obs: obs[:, -3:],
        goal_shape=(3,),
        action="action",
        prioritized=False,
    )
    while buffer.get_stored_size() < 5 * work.capacity:
        for env, goal in enumerate(goals):
            buffer.add(**{name: x[:, env] for name, x in steps.items()})
            buffer.on_episode_end(goal)
    return interpreted(buffer.sample, [work.batch] * work.cycles)


def pixel_buffer(steps: jxr.Transition, folder: Path, capacity: int, on_disk: bool) -> PixelBuffer:
    """One-step rows, as its n-step returns do not combine with sharing `next_obs`.

    Its frame sharing needs consecutive steps with the frames last, so it gets one game at a time.
    """
    stream = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), steps)._asdict()
    del stream["extras"]
    for name in ("obs", "next_obs"):
        stream[name] = np.ascontiguousarray(np.moveaxis(stream[name], 1, -1))
    layout = {n: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for n, x in stream.items()}
    del layout["next_obs"]
    options = {"mmap_prefix": str(folder / "cpprb")} if on_disk else {}
    buffer = library.PrioritizedReplayBuffer(
        capacity, layout, alpha=ALPHA, next_of="obs", stack_compress="obs", **options
    )
    groups = blocks(stream, pixels.ENVS)
    each = itertools.cycle(groups)

    def add(group: dict[str, Any]) -> None:
        start = 0
        for end in np.flatnonzero(group["terminated"] | group["truncated"]) + 1:
            buffer.add(**{name: x[start:end] for name, x in group.items()})
            buffer.on_episode_end()
            start = end
        if start < pixels.ENVS:
            buffer.add(**({name: x[start:] for name, x in group.items()} if start else group))

    def cycle() -> None:
        add(next(each))
        batch = buffer.sample(pixels.BATCH, beta=BETA)
        buffer.update_priorities(batch["indexes"], np.abs(batch["reward"][:, 0]))

    return PixelBuffer(lambda: list(map(add, groups)), cycle)
