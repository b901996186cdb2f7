"""What an environment says of itself, and in its infos: a dict of batches, or a list of dicts.

Libraries that look like Gymnasium say it differently.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxreplay._ops.dtypes import HostArray

Env: TypeAlias = Any  # Gymnasium's, or anything that looks like one
Info: TypeAlias = Any  # a dict of batches, or a list of dicts


def batch_of(env: Env, gym: ModuleType) -> int | None:
    """How many environments it steps at once, or `None` if its observations have no such axis.

    Batched simulators such as Isaac Lab are a plain `Env`, with the attributes of a vector one.
    """
    if isinstance(env, gym.vector.VectorEnv):
        return int(env.num_envs)
    count = attribute(env, "num_envs")
    is_batched = count and (count > 1 or attribute(env, "single_observation_space") is not None)
    return int(count) if is_batched else None


def attribute(env: Env, name: str) -> Any:
    """Gymnasium's wrappers hide the attributes of what they wrap."""
    if hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr(name):
        return env.get_wrapper_attr(name)
    return getattr(env, name, None)


def single_space(env: Env, name: str, gym: ModuleType) -> tuple[Any, bool]:
    """The space of that name, and whether it still has an axis of environments."""
    if (count := batch_of(env, gym)) is None:
        return getattr(env, name), False
    if (space := attribute(env, f"single_{name}")) is not None:
        return space, False
    # SuperSuit's vector environments give the space of one under the name for all.
    space = getattr(env, name)
    is_plain = not isinstance(env, gym.vector.VectorEnv)
    return space, is_plain and (space.shape or ())[:1] == (count,)


def batch_size(env: Env) -> int | None:
    """How many environments a step returns, if it may be fewer than all. EnvPool has a `config`."""
    inner = env.unwrapped
    config = getattr(inner, "config", None)
    in_config = config.get("batch_size") if isinstance(config, dict) else None
    return getattr(inner, "batch_size", None) or in_config


def resets_in_next_step(env: Env) -> bool:
    """Whether it comes from a library whose vector environments do so, without declaring it."""
    packages = {kind.__module__.split(".")[0] for kind in type(env.unwrapped).__mro__}
    return not packages.isdisjoint({"envpool", "ale_py"})


def resets_again(env: Env, gym: ModuleType) -> bool:
    """Whether an environment whose episode has ended still spends a step on that, after `reset`.

    As of Gymnasium 1.4, the workers of an `AsyncVectorEnv` forget the end only with shared memory.
    """
    inner = env.unwrapped
    return isinstance(inner, gym.vector.AsyncVectorEnv) and not inner.shared_memory


def final_key(info: Info) -> str | None:
    """Where an environment that has reset itself keeps the final observation."""
    dicts = info if isinstance(info, list) else [info]
    keys = "final_obs", "final_observation", "terminal_observation"
    return next((key for key in keys if any(x.get(key) is not None for x in dicts)), None)


def entry(info: Info, key: str, env: int) -> Any:
    """One environment's value, or `None`."""
    if isinstance(info, list):
        return info[env].get(key)
    if key not in info or (f"_{key}" in info and not info[f"_{key}"][env]):
        return None
    if isinstance(info[key], list):
        return info[key][env]
    return jax.tree.map(lambda batch: batch[env], info[key])


def atari_start(info: Info, envs: int | None) -> Any:
    """From ale-py's vector environment, the frame at which each game began; else `None`."""
    first = info[0] if isinstance(info, list) else info
    if envs is None or not {"env_id", "frame_number", "episode_frame_number"} <= first.keys():
        return None
    if isinstance(info, list):
        return np.array([x["frame_number"] - x["episode_frame_number"] for x in info])
    return info["frame_number"] - info["episode_frame_number"]


def merge(mask: HostArray, new: Any, old: Any) -> Any:
    """The `new` info for the environments in `mask`, and the `old` for the others."""
    if isinstance(new, list):
        return [a if chosen else b for chosen, a, b in zip(mask, new, old, strict=True)]
    merged = {}
    for key in {**old, **new}:
        a, b = new.get(key), old.get(key)
        if isinstance(like := b if a is None else a, Mapping):
            merged[key] = merge(mask, a or {}, b or {})
        elif np.shape(like)[:1] == mask.shape:
            # A missing entry is zeros, and so is its mask, as in Gymnasium's own infos.
            a, b = (np.zeros_like(like) if x is None else np.asarray(x) for x in (a, b))
            merged[key] = np.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b)
        else:
            merged[key] = like
    return merged


def spread(mask: HostArray, rows: Any, others: Any = None) -> Any:
    """From `rows` for only the environments in `mask`, rows for all: the `others`', or zeros."""

    def leaf(new: Any, old: Any = None) -> Any:
        new = np.asarray(new)
        if new.shape[:1] != (mask.sum(),):
            return new
        full = np.zeros((len(mask), *new.shape[1:]), new.dtype) if old is None else old.copy()
        full[mask] = new
        return full

    return jax.tree.map(leaf, rows) if others is None else jax.tree.map(leaf, rows, others)
