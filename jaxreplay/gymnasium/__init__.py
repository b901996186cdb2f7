"""Transitions from Gymnasium environments. Needs the `gymnasium` extra."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxreplay._ops.dtypes import HostArray
from jaxreplay._ring.types import PyTree, Transition
from jaxreplay._util.messages import require
from jaxreplay.gymnasium import _envs
from jaxreplay.gymnasium._envs import Env, Info

_gym = require("gymnasium", "gymnasium")

__all__ = ["Collector", "example_step"]

_TRANSFORMED = (
    "info[{!r}] is not like the observations, so a wrapper probably changes only those. Apply "
    "that wrapper to each environment, inside the one that resets by itself."
)
_UNKNOWN_MODE = (
    "An episode has ended, but this environment declares no autoreset mode, and its info has no "
    'final observation. Say what it does next, with Collector(autoreset=): "NextStep" if its next '
    'step only resets, or "Disabled" if it waits for a call of reset. If it has reset already, '
    'wrap it so that info["final_obs"] holds the observation from before that.'
)
_MASK_IGNORED = (
    "The environment ignored reset_mask, and reset the others too. Call the buffer's end_episodes "
    'for all of them. To reset only some, use make_vec(..., vectorization_mode="sync").'
)
# Wrappers around these may change every row of `obs`, so a change would prove nothing.
_HONOUR_MASKS = _gym.vector.SyncVectorEnv, _gym.vector.AsyncVectorEnv


def example_step(env: Env) -> Transition:
    """Returns one step of zeros, for `Buffer.init`, from a single or a vector environment.

    `Box`, `Discrete`, `MultiDiscrete` and `MultiBinary` spaces work, also nested in `Dict` and
    `Tuple`. Anything with an `observation_space` and an `action_space` will do for `env`.

    Examples:
        >>> import gymnasium
        >>> from jaxreplay.gymnasium import example_step
        >>> example_step(gymnasium.make("CartPole-v1")).obs.shape
        (4,)
    """

    def zeros(name: str) -> PyTree:
        space, is_batched = _envs.single_space(env, name, _gym)
        return jax.tree.map(lambda x: x[0, ...] if is_batched else x, _zeros(space, name))

    obs = zeros("observation_space")
    return Transition(obs, zeros("action_space"), np.float32(0), obs, False, False)


class Collector:
    """Steps an environment, resets it when needed, and returns the transitions that it made.

    It takes single environments, and vector environments in any autoreset mode. A plain `Env` with
    `num_envs`, as batched simulators are, counts as a vector environment.

    Args:
        env: The environment.
        seed: For its first reset.
        autoreset: What it does after an episode: `"NextStep"`, `"SameStep"`, `"Disabled"` or an
            `AutoresetMode`. By default what it declares. A vector environment that declares
            nothing resets in the same step if its info has the final observation, as those of
            gymnax and SuperSuit do. EnvPool's reset in the next. Any other needs this argument.

    Attributes:
        env: The environment.
        num_envs: For `Buffer`: `None` for a single environment.
        obs: What to choose the next action from.
        obs_info: The info that came with `obs`, such as its action mask.
        info: What the environment last returned from `step`, or from your call of `reset`.

    Examples:
        >>> import gymnasium
        >>> from jaxreplay.gymnasium import Collector, example_step
        >>> envs = gymnasium.make_vec("CartPole-v1", 2)
        >>> collector = Collector(envs, seed=0)
        >>> replay = jxr.Stateful(jxr.Buffer(100, collector.num_envs), example_step(envs))
        >>> replay.add(*collector.step(envs.action_space.sample()))
        >>> len(replay)
        2
    """

    obs: PyTree
    obs_info: Info
    info: Info
    _ended: HostArray  # for each environment, whether its next step is filler
    _began: Any  # under ale-py, the frame at which each game began

    def __init__(self, env: Env, seed: int | None = None, *, autoreset: object = None) -> None:
        self.env, self._example = env, example_step(env)
        self.num_envs: int | None = _envs.batch_of(env, _gym)
        batch_size = self.num_envs and _envs.batch_size(env)
        if batch_size and batch_size != self.num_envs:
            raise ValueError(
                f"With batch_size={batch_size}, each step returns only some of the "
                f"{self.num_envs} environments. Leave out batch_size, or make it num_envs."
            )
        self._is_told = autoreset is not None
        self._mode = _mode_name(autoreset) if self._is_told else _declared_mode(env)
        self._ended = np.zeros(self.num_envs or (), bool)
        self.reset(seed=seed)

    def reset(self, **options: Any) -> PyTree:
        """Reset every environment, or those of `options={"reset_mask": ...}`.

        Returns the new `obs`. If steps were stored before, also call the buffer's `end_episodes`.
        It raises if the environment ignores the mask, and so has reset all.

        Examples:
            >>> import gymnasium
            >>> from jaxreplay.gymnasium import Collector
            >>> Collector(gymnasium.make("CartPole-v1")).reset(seed=1).shape
            (4,)
        """
        mask = (options.get("options") or {}).get("reset_mask")
        if options.get("env_id") is not None:  # EnvPool's way to reset some
            mask = np.isin(np.arange(self.num_envs or 1), options["env_id"])
            options["env_id"] = np.flatnonzero(mask)
        elif mask is not None:
            mask = np.array(mask, bool)
            options["options"] = options["options"] | {"reset_mask": mask.copy()}
        self.info = self._reset(mask, options)
        return self.obs

    def step(self, action: PyTree) -> tuple[Transition, Any]:
        """Take `action`, and return `(step, where)` for the buffer's `add`.

        `where` is false for the filler step that next-step autoreset makes after each episode.

        Examples:
            >>> import gymnasium
            >>> from jaxreplay.gymnasium import Collector
            >>> step, where = Collector(gymnasium.make("CartPole-v1"), seed=0).step(1)
            >>> print(step.reward, where)
            1.0 True
        """
        action = _arrays(action, self._example.action)
        given = jax.tree.map(lambda x: x.copy()[()], action)  # the environment may change it
        result, reward, terminated, truncated, info = self.env.step(given)
        obs, self.obs = self.obs, _arrays(result, self._example.obs)
        flags = np.array(terminated, bool), np.array(truncated, bool)
        ended = flags[0] | flags[1]
        # ale-py can report a lost life as terminated, and play on.
        began, self._began = self._began, _envs.atari_start(info, self.num_envs)
        played_on = np.zeros_like(ended) if began is None else self._began == began
        where = ~self._ended | played_on
        self.info = self.obs_info = info
        key = _envs.final_key(info)
        mode = self._mode or self._mode_by_info(key, ended.any())
        if key == "final_observation" and not self._is_told:
            self._check_untransformed(~ended & where)
        next_obs = self.obs
        if (key or mode == "SameStep") and (restarted := ended & ~played_on).any():
            next_obs = self._with_finals(key, restarted)
        self._ended = ended & (mode == "NextStep")
        if mode == "Disabled" and ended.any():
            options = {} if self.num_envs is None else {"options": {"reset_mask": ended.copy()}}
            self._reset(None if self.num_envs is None else ended, options)
        return Transition(obs, action, np.array(reward), next_obs, *flags), where

    def _reset(self, mask: Any, options: dict[str, Any]) -> Any:
        obs, info = self.env.reset(**options)
        obs, is_ignored = _arrays(obs, self._example.obs), False
        if mask is not None and len(jax.tree.leaves(obs)[0]) < len(mask):  # as from EnvPool
            obs, info = _envs.spread(mask, obs, self.obs), _envs.spread(mask, info)
        elif mask is not None and not isinstance(self.env.unwrapped, _HONOUR_MASKS):
            kept = (jax.tree.map(lambda x: x[~mask], tree) for tree in (obs, self.obs))
            is_ignored = not _equal(*kept)
        self.obs, self._began = obs, _envs.atari_start(info, self.num_envs)
        is_partial = mask is not None and not is_ignored
        self.obs_info = _envs.merge(mask, info, self.obs_info) if is_partial else info
        if not _envs.resets_again(self.env, _gym):
            self._ended = self._ended & ~mask if is_partial else np.zeros_like(self._ended)
        if is_ignored:
            raise ValueError(_MASK_IGNORED)
        return info

    def _mode_by_info(self, key: str | None, has_ended: object) -> str:
        """For an environment that declares nothing. It matters only at an episode's end."""
        if self.num_envs is None:  # a wrapper such as TimeLimit needs a call of reset
            return "SameStep" if key and not isinstance(self.env, _gym.Wrapper) else "Disabled"
        if key:
            return "SameStep"
        if has_ended and not _envs.resets_in_next_step(self.env):
            raise ValueError(_UNKNOWN_MODE)
        return "NextStep"

    def _with_finals(self, key: str | None, rows: HostArray) -> PyTree:
        """A copy of `obs`, with the final observations of these environments."""
        if key is None:
            raise ValueError(
                'An episode ended under same-step autoreset, but info has no "final_obs" or '
                '"final_observation". If it resets at another time, pass Collector(autoreset=).'
            )
        if self.num_envs is None:
            return _arrays(self.info[key], self._example.obs)
        obs = _arrays(self.obs, self._example.obs)
        for env in np.flatnonzero(rows).tolist():
            if (final := _envs.entry(self.info, key, env)) is None:
                continue
            final = _arrays(final, self._example.obs)
            for batch, row in zip(*map(jax.tree.leaves, (obs, final)), strict=True):
                if row.shape != batch.shape[1:]:
                    raise ValueError(_TRANSFORMED.format(key))
                batch[env] = row
        return obs

    def _check_untransformed(self, running: HostArray) -> None:
        """gymnax gives a final observation at every step, equal to `obs` within an episode."""
        if running.any():
            first = running & (np.cumsum(running).reshape(running.shape) == 1)
            if not _equal(self._with_finals("final_observation", first), self.obs):
                raise ValueError(_TRANSFORMED.format("final_observation"))


def _equal(a: PyTree, b: PyTree) -> bool:
    return jax.tree.all(jax.tree.map(lambda x, y: np.array_equal(x, y, equal_nan=True), a, b))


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


def _arrays(value: PyTree, like: PyTree) -> PyTree:
    """Copies, in the example's containers: environments reuse arrays, and mix dict types."""
    if isinstance(like, Mapping):
        return {key: _arrays(value[key], inner) for key, inner in like.items()}
    if isinstance(like, tuple):
        return tuple(_arrays(*pair) for pair in zip(value, like, strict=True))
    return np.array(value)


def _mode_name(mode: object) -> str:
    modes = {x.value.lower(): x.value for x in _gym.vector.AutoresetMode}
    if (name := str(getattr(mode, "value", mode)).replace("_", "").lower()) not in modes:
        raise ValueError(f"autoreset must be one of {list(modes.values())}, got {mode!r}.")
    return modes[name]


def _declared_mode(env: Env) -> str | None:
    if _envs.batch_of(env, _gym):
        shared = _gym.vector.VectorEnv.metadata, _gym.Env.metadata
        own = {} if any(env.metadata is x for x in shared) else env.metadata
        mode = getattr(env.unwrapped, "autoreset_mode", None) or own.get("autoreset_mode")
        return mode and _mode_name(mode)
    while isinstance(env, _gym.Wrapper):
        if isinstance(env, _gym.wrappers.Autoreset):
            return "NextStep"
        env = env.env
    return None
