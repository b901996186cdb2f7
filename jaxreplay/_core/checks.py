"""Checks on the arguments of a buffer's methods, other than steps."""

from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._core.settings import check_range, whole
from jaxreplay._core.spec import Spec
from jaxreplay._core.types import Array, PyTree, Scalar


def unlisted(value: Any) -> Any:
    """Turn a list into one array; `jit` would take it for a pytree of scalars."""
    return jnp.asarray(value) if isinstance(value, list | tuple) else value


def numeric(tree: PyTree, root: str = "step") -> PyTree:
    """Refuse strings and objects before `jit` does, whose advice is to make them static."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        dtype = getattr(leaf, "dtype", None)
        is_array = dtype is not None and getattr(dtype, "kind", "f") not in "OSU"
        if not (is_array or isinstance(leaf, Number)):
            got = type(leaf).__name__ if dtype is None else f"array of {dtype}"
            raise TypeError(
                f"{root}{jax.tree_util.keystr(path)} must be a number or an array of numbers, got "
                f"{got}. Convert it, or leave it out."
            )
    return tree


def add_arguments(steps: PyTree, where: Any, priority: Any) -> tuple[PyTree, Any, Any]:
    """Make the arguments of `add` or `extend` fit for `jit`. Inside it, `added` checks them."""
    where, priority = unlisted(where), unlisted(priority)
    return numeric(steps), where, priority


def added(
    spec: Spec,
    steps: PyTree,
    where: Array | None,
    priority: Array | None,
    axes: dict[str, int],
    has_time: bool,
) -> tuple[PyTree, Array, dict[str, int]]:
    """Check what `add` or `extend` got. Returns the steps to store, a mask and the leading axes."""
    if has_time:
        shapes = [leaf.shape for leaf in jax.tree.leaves(steps)]
        axes = {"time": next((shape[0] for shape in shapes if shape), 1)} | axes
    steps = spec.pack(steps, axes)
    if priority is not None:
        per_step("priority", priority, axes)
    return steps, mask(where, axes), axes


def per_step(name: str, value: Array, axes: dict[str, int]) -> Array:
    """Check that `value` is shaped like the leading `axes`."""
    if value.shape != tuple(axes.values()):
        layout = f"[{', '.join(axes)}]" if axes else "a scalar"
        raise ValueError(
            f"{name} needs one value per step: {layout}, that is shape {tuple(axes.values())}; "
            f"got {value.shape}."
        )
    return value


def mask(where: Array | None, axes: dict[str, int]) -> Array:
    if where is None:
        return jnp.ones(tuple(axes.values()), bool)
    return per_step("where", where, axes).astype(bool)


def priorities(priority: Array, shape: tuple[int, ...]) -> Array:
    if priority.shape not in (shape, (*shape, 1)):
        raise ValueError(
            f"update_priorities needs one priority per row of the index: shape {shape} or "
            f"{(*shape, 1)}; got {priority.shape}. Reduce errors to one per row, for sequences "
            "with jaxreplay.sequence_priority."
        )
    return priority.reshape(-1)


def _key(value: Any) -> None:
    dtype, shape = getattr(value, "dtype", None), getattr(value, "shape", None)
    typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if not (shape == () if typed else dtype == np.uint32 and np.ndim(value) == 1):
        got = type(value).__name__ if dtype is None else f"{dtype}{list(np.shape(value))}"
        raise TypeError(
            f"sample(state, key, batch_size) needs one key from jax.random.key, got {got}."
        )


def sample_arguments(key: Array, batch_size: int, beta: Scalar | None) -> int:
    """Returns the batch size as an int."""
    _key(key)
    if beta is not None:
        check_range("beta", beta, 1)
    return whole("batch_size", batch_size, 1)


def instance(name: str, value: Any, kind: type, source: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {source}, got a {type(value).__name__}.")
