"""Calls to the user's functions of goals, with errors that name the function."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay._ring.flags import is_one_number
from jaxreplay._ring.spec import cast, named_leaves
from jaxreplay._ring.types import PyTree

GoalFn = Callable[[PyTree, PyTree, PyTree], Any]


def check_key(obs: PyTree, key: str, callback: str) -> None:
    if not isinstance(obs, Mapping) or key not in obs:
        raise ValueError(
            f"Hindsight looks for obs[{key!r}], but the observation holds "
            f"{', '.join(named_leaves(obs, 'obs'))}. Use that key, or pass {callback}=."
        )


def call(name: str, callback: Callable[..., Any], *arguments: Any) -> Any:
    try:
        result = callback(*arguments)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            f"{name} cannot be traced: it runs inside jit, so it must use jax.numpy, with "
            "jnp.where in place of `if`. An environment's compute_reward is NumPy code; for the "
            "usual distance reward, pass jaxreplay.sparse_reward(threshold)."
        ) from error
    if result is None:
        raise TypeError(f"{name} returned None. Make it return its result.")
    return result


def fit(name: str, result: PyTree, stored: PyTree) -> PyTree:
    """Check a callback's result against what it replaces, and give it that dtype."""
    if (
        is_one_number(stored)
        and isinstance(result, jax.Array | int | float)
        and not jnp.ndim(result)
    ):
        result = jnp.reshape(result, stored.shape)  # a reward or a flag may be stored as [1]
    shapes = [jax.tree.map(jnp.shape, x) for x in (result, stored)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"{name} gave shape {shapes[0]}, but what it replaces has shape {shapes[1]}. "
            "Write it for one step, without a batch axis, and make it match the example."
        )
    return jax.tree.map(
        lambda new, old: new if new is old else cast(name, jnp.asarray(new), old.dtype),
        result,
        stored,
    )
