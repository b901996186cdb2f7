"""Transitions from Gymnasium environments. Needs the `gymnasium` extra."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxreplay._core.extras import require
from jaxreplay._core.types import PyTree, Transition

_gym = require("gymnasium", "gymnasium")

__all__ = ["Collector", "example_step"]


def example_step(env: Any) -> Transition:
    """One step of zeros, for `Buffer.init`, from the spaces of a single or a vector environment.

    `Box`, `Discrete`, `MultiDiscrete` and `MultiBinary` spaces work, also nested in `Dict` and
    `Tuple`. Anything with an `observation_space` and an `action_space` will do for `env`.
    """
    prefix = "single_" if isinstance(env, _gym.vector.VectorEnv) else ""
    obs = _zeros(getattr(env, prefix + "observation_space"), "observation_space")
    action = _zeros(getattr(env, prefix + "action_space"), "action_space")
    return Transition(obs, action, np.float32(0), obs, False, False)


class Collector:
    """Steps an environment, resets it when needed, and returns the transitions that it made.

    It takes single environments, and vector environments in any autoreset mode.

    Attributes:
        env: The environment.
        num_envs: For `Buffer`: `None` for a single environment.
        obs: What to choose the next action from.
        info: What the environment last returned from `step` or `reset`.
    """

    def __init__(self, env: Any, seed: int | None = None) -> None:
        self.env, self._example = env, example_step(env)
        self.num_envs: int | None = None
        self._mode = _single_mode(env)
        if isinstance(env, _gym.vector.VectorEnv):
            self.num_envs, self._mode = env.num_envs, _vector_mode(env)
        self.reset(seed=seed)

    def reset(self, **options: Any) -> PyTree:
        """Reset every environment. If steps were stored, also call the buffer's `end_episodes`."""
        obs, self.info = self.env.reset(**options)
        self.obs = _arrays(obs, self._example.obs)
        self._ended: Any = np.zeros(self.num_envs or (), bool)
        return self.obs

    def step(self, action: PyTree) -> tuple[Transition, Any]:
        """Take `action`, and return `(step, where)` for the buffer's `add`.

        `where` is false for the filler step that next-step autoreset makes after each episode.
        """
        action = _arrays(action, self._example.action)
        given = jax.tree.map(lambda x: x.copy()[()], action)  # the environment may change it
        result, reward, terminated, truncated, self.info = self.env.step(given)
        obs, where = self.obs, ~self._ended
        next_obs = self.obs = _arrays(result, self._example.obs)
        flags = np.array(terminated, bool), np.array(truncated, bool)
        ended = flags[0] | flags[1]

        if self._mode == "NextStep":
            self._ended = ended
        elif self._mode == "SameStep" and ended.any():
            next_obs = _arrays(result, self._example.obs)
            for env in np.flatnonzero(ended):
                final = _arrays(self.info["final_obs"][env], self._example.obs)
                for rows, row in zip(*map(jax.tree.leaves, (next_obs, final)), strict=True):
                    rows[env] = row
        elif ended.any():
            options = {} if self.num_envs is None else {"options": {"reset_mask": ended}}
            self.obs = _arrays(self.env.reset(**options)[0], self._example.obs)
        return Transition(obs, action, np.array(reward), next_obs, *flags), where


def _zeros(space: Any, name: str) -> PyTree:
    spaces = _gym.spaces
    if isinstance(space, spaces.Dict):
        return {key: _zeros(inner, f"{name}[{key!r}]") for key, inner in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_zeros(inner, f"{name}[{i}]") for i, inner in enumerate(space.spaces))
    if not isinstance(
        space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    ):
        raise TypeError(
            f"{name} is {space}, which has no fixed shape. Leave it out or pad it with a wrapper, "
            "such as gymnasium.wrappers.FilterObservation."
        )
    return np.zeros(space.shape, space.dtype)


def _arrays(value: Any, like: PyTree) -> PyTree:
    """Copies, in the example's containers: environments reuse arrays, and mix dict types."""
    if isinstance(like, Mapping):
        return {key: _arrays(value[key], inner) for key, inner in like.items()}
    if isinstance(like, tuple):
        return tuple(_arrays(*pair) for pair in zip(value, like, strict=True))
    return np.array(value)


def _single_mode(env: Any) -> str:
    while isinstance(env, _gym.Wrapper):
        if isinstance(env, _gym.wrappers.Autoreset):
            return "NextStep"
        env = env.env
    return "Disabled"


def _vector_mode(env: Any) -> str:
    # The attribute comes first: Gymnasium 1.3 shares one metadata dict between environments.
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return _gym.vector.AutoresetMode(mode or "NextStep").value
