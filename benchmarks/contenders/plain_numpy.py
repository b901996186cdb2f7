"""What people write in plain NumPy."""

from typing import Any

import jax
import numpy as np
from harness import small_dqn
from harness.timing import Run, interpreted
from harness.workload import ALPHA, BETA, EPISODE, THRESHOLD, Workload


def numpy_ring(work: Workload) -> Run:
    """Only the adds, as one assignment per field."""
    columns = [np.ones((work.length, work.envs, *x.shape), x.dtype) for x in work.example()[:6]]
    obs, action, reward, next_obs, terminated, truncated = columns
    head = 0

    def add(step: Any) -> None:
        nonlocal head
        obs[head], action[head], reward[head] = step.obs, step.action, step.reward
        next_obs[head], terminated[head] = step.next_obs, step.terminated
        truncated[head] = step.truncated
        head = (head + 1) % len(obs)

    def cycle(steps: list[Any]) -> None:
        for step in steps:
            add(step)

    return interpreted(cycle, work.turns())


def numpy_dqn(work: Workload, at_once: bool = False) -> Run:
    """Uniform replay as one array of rows."""
    rng, head = np.random.default_rng(0), 0
    ring = np.resize(small_dqn.packed(work.steps()), (work.capacity, small_dqn.WIDTH))

    def add(steps: list[Any]) -> None:
        nonlocal head
        ring[head : head + len(steps)] = small_dqn.rows_of(steps)[:, 0]
        head = (head + len(steps)) % len(ring)

    def draw(shape: tuple[int, ...]) -> small_dqn.Drawn:
        return ring.take(rng.integers(len(ring), size=shape), 0), None, None

    return small_dqn.run_of(work, add, draw, None, at_once)


def numpy_goal_ranking(work):
    """Vectorised, for episodes of one fixed length."""
    rng = np.random.default_rng(0)
    episodes = work.capacity // EPISODE
    data = jax.tree.map(
        lambda x: np.resize(x.swapaxes(0, 1), (episodes, EPISODE, *x.shape[2:])),
        work.steps(EPISODE),
    )
    step_of, goal_of = np.triu_indices(EPISODE)
    errors = np.ones((episodes, len(step_of)), np.float32)
    masses, episode_masses = errors.copy(), np.ones(episodes)

    def cycle(_):
        ends = np.cumsum(episode_masses)
        episode = np.searchsorted(ends, rng.random(work.batch) * ends[-1])
        pair_ends = np.cumsum(masses[episode], axis=1)
        pair = (pair_ends < rng.random((work.batch, 1)) * pair_ends[:, -1:]).sum(1)
        chance = episode_masses[episode] / ends[-1] * masses[episode, pair] / pair_ends[:, -1]
        weight = (episodes * len(step_of) * chance) ** -BETA
        weight /= weight.max()

        batch = jax.tree.map(lambda x: x[episode, step_of[pair]], data)
        new = rng.random(work.batch) < 0.8
        episode, pair = episode[new], pair[new]
        goal = data.next_obs["achieved_goal"][episode, goal_of[pair]]
        batch.obs["desired_goal"][new] = batch.next_obs["desired_goal"][new] = goal
        distance = np.linalg.norm(batch.next_obs["achieved_goal"][new] - goal, axis=1)
        batch.reward[new] = -1.0 * (distance > THRESHOLD)

        errors[episode, pair] = np.abs(batch.reward[new]) + 1e-6
        masses[episode, pair] = errors[episode, pair] ** ALPHA
        episode_masses[episode] = errors[episode].mean(1) ** ALPHA

    return interpreted(cycle, range(20))
