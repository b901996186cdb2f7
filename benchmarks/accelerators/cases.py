"""The buffers that are compiled for accelerators, and their targets."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness.seeds import seed_axes, stacked

import jaxreplay as jxr

SCRATCH = 16e6  # bytes, at most, for every case
TURNS = 1000  # of the scan


def step(obs: Any, action: Any = np.zeros(6, np.float32)) -> jxr.Transition:  # noqa: B008
    return jxr.Transition(obs, action, np.float32(0), obs, np.False_, np.False_)


def image(*shape: int) -> jxr.Transition:
    return step(np.zeros(shape, np.uint8), np.int32(0))


VECTOR = step(np.zeros(17, np.float32))
DISCRETE = step(np.zeros(4, np.float32), np.int32(0))
_GOAL = np.zeros(3, np.float32)
GOALS = step(
    {"observation": np.zeros(244, np.float32), "achieved_goal": _GOAL, "desired_goal": _GOAL}
)
MIXED = step(
    {
        "flags": np.zeros((10, 10, 7), bool),
        "half": np.zeros(64, jnp.bfloat16),
        "ids": np.zeros(2, np.int16),
    }
)
PRIORITIZED, HINDSIGHT = jxr.Prioritized(), jxr.Hindsight(jxr.sparse_reward(0.05))
THREE_TREES = jxr.Prioritized(normalize="buffer", initial="max_stored")
N_STEP = jxr.NStep(3, 0.99)
CHUNKS = {
    "seen": jxr.Select("obs", jxr.Sequence(1, burn_in=1)),
    "chunk": jxr.Select("action", jxr.Sequence(50)),
    "target": jxr.Select(["reward", "discount", "next_obs"], jxr.NStep(50, 0.99)),
}


def update(buffer: jxr.Buffer, state: jxr.State, batch: jxr.Batch) -> tuple[jxr.State, Any]:
    errors = batch.data.reward.reshape(len(batch.weight), -1)[:, 0] * batch.weight
    return buffer.update_priorities(state, batch.index, errors), batch


def when_ready(buffer: jxr.Buffer, state: jxr.State, batch: jxr.Batch) -> tuple[jxr.State, Any]:
    """The manual's guard: only the learner lies in the `cond`."""
    ready, weight = buffer.can_sample(state, 100), batch.weight
    errors = jax.lax.cond(ready, lambda: batch.data.reward * weight, lambda: jnp.zeros_like(weight))
    return buffer.update_priorities(state, batch.index, errors, jnp.full(len(weight), ready)), batch


def by_position(buffer: jxr.Buffer, state: jxr.State, batch: jxr.Batch) -> tuple[jxr.State, Any]:
    _, ahead = buffer.extent(state, batch.index)
    window = batch.index[:, None].shift(jnp.minimum(ahead[:, None], jnp.arange(4)))
    steps = buffer.read(state, window, view=None).data
    newest = buffer.read(state, buffer.locate(state, -1 - jnp.arange(8)), view=None).data
    reward = steps.reward * newest.reward.sum() + batch.data.reward[:, None]
    state = buffer.rewrite(state, window, {"reward": reward})
    return buffer.update_priorities(state, window, reward * batch.weight[:, None]), (batch, steps)


def queue(buffer: jxr.Buffer, state: jxr.State, batch: jxr.Batch) -> tuple[jxr.State, Any]:
    state, steps, _ = buffer.pop(update(buffer, state, batch)[0], 2)
    return state, (batch, steps, buffer.can_add(state))


@dataclasses.dataclass(frozen=True)
class Case:
    example: jxr.Transition
    parts: dict[str, Any] = dataclasses.field(default_factory=dict)
    envs: int = 16
    capacity: int = 2**20
    batch: int = 256
    launches: int | None = None  # on the GPU, at most
    held: float | None = None  # bytes, at most
    learn: Callable[[jxr.Buffer, jxr.State, jxr.Batch], tuple[jxr.State, Any]] = update
    seeds: int | None = None  # under `vmap`

    def programs(self, capacity: int) -> dict[str, tuple[Any, ...]]:
        """One cycle alone and many in a scan, each with the shapes of its arguments."""
        buffer = jxr.Buffer(capacity, self.envs, **self.parts)

        def cycle(state: jxr.State, step: jxr.Transition, key: jax.Array) -> tuple[jxr.State, Any]:
            batch = buffer.sample(state := buffer.add(state, step), key, self.batch)
            return self.learn(buffer, state, batch)

        def scan(state: jxr.State, step: jxr.Transition, keys: jax.Array) -> Any:
            def turn(carry: Any, key: jax.Array) -> tuple[Any, None]:
                state, result = cycle(carry[0], step, key)
                # Every element of every batch flows into the result, so none can be dropped.
                return (state, jax.tree.map(jnp.maximum, carry[1], result)), None

            result = jax.eval_shape(cycle, state, step, keys[0])[1]
            return jax.lax.scan(turn, (state, jax.tree.map(jnp.zeros_like, result)), keys)[0]

        state = jax.eval_shape(buffer.init, self.example)
        steps = jax.tree.map(lambda x: np.broadcast_to(x, (self.envs, *x.shape)), self.example)
        keys = np.zeros((TURNS, 2), np.uint32)
        if self.seeds:
            steps, keys = jax.tree.map(lambda x: np.stack([x] * self.seeds), (steps, keys))
            axes = seed_axes(scan, state, steps, keys)
            state = jax.eval_shape(lambda one: stacked(one, axes, len(keys)), state)
            alone, many = (jax.vmap(f, (axes, 0, 0), (axes, 0)) for f in (cycle, scan))
            return {"alone": (alone, state, steps, keys[:, 0]), "scan": (many, state, steps, keys)}
        return {"alone": (cycle, state, steps, keys[0]), "scan": (scan, state, steps, keys)}


CASES = {
    "uniform, 1 env": Case(VECTOR, envs=1, launches=11),
    "uniform, 16 envs, discrete actions": Case(DISCRETE, launches=11),
    "uniform, 1,024 envs": Case(VECTOR, envs=1024, launches=11),
    "uniform, 4,096 envs": Case(VECTOR, envs=4096, launches=11),
    "prioritized": Case(VECTOR, {"sampler": PRIORITIZED}, launches=25),
    "prioritized, 8 seeds of 2^18": Case(
        VECTOR, {"sampler": PRIORITIZED}, capacity=2**18, seeds=8, launches=25
    ),
    "the same with 3-step and three trees, guarded": Case(
        VECTOR, {"sampler": THREE_TREES, "view": N_STEP}, capacity=2**18, seeds=8, learn=when_ready
    ),
    "10^6 Atari steps, prioritized, 3-step, compact": Case(
        image(84, 84, 4),
        {"sampler": PRIORITIZED, "view": N_STEP, "storage": jxr.Compact(4, axis=-1)},
        capacity=10**6,
        batch=32,
        launches=45,
        held=8e9,
    ),
    "2^18 images of 64x64x3, without replacement": Case(
        image(64, 64, 3), {"sampler": jxr.Uniform(replace=False)}, capacity=2**18, batch=32
    ),
    "images of 25x25x3, sequences, starts, compact": Case(
        image(25, 25, 3),
        {"view": jxr.Sequence(6, 2), "starts": jxr.Starts(4, 6), "storage": jxr.Compact()},
        batch=32,
    ),
    "images of 64x64x3, 2 seen and chunks of 50 actions": Case(
        step(np.zeros((64, 64, 3), np.uint8)),
        {"view": CHUNKS, "storage": jxr.Compact()},
        capacity=2**18,
        batch=64,
        learn=lambda buffer, state, batch: (state, batch),
    ),
    "flags and 16-bit leaves, three trees, pop": Case(
        MIXED, {"sampler": THREE_TREES, "delay": 2}, learn=queue
    ),
    "goal ranking, 244 floats, 3-step": Case(
        GOALS, {"sampler": jxr.GoalRanking(50), "hindsight": HINDSIGHT, "view": N_STEP}
    ),
    "discounted goals, read and rewrite": Case(
        GOALS,
        {"sampler": PRIORITIZED, "hindsight": dataclasses.replace(HINDSIGHT, discount=0.99)},
        learn=by_position,
    ),
}
