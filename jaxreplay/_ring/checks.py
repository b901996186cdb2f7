"""Checks on the arguments of a buffer's methods, other than steps."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreplay._ops.dtypes import MOST, is_key, saturated
from jaxreplay._ring.casts import as_flags, native
from jaxreplay._ring.index import Index
from jaxreplay._ring.settings import check_range, whole_number
from jaxreplay._ring.spec import Spec, numeric
from jaxreplay._ring.types import AnyArray, Array, PyTree, Scalar

A = TypeVar("A", bound=AnyArray)
Numbers = ArrayLike | Sequence[Any]
NOT_IN_JIT = "Stateful cannot be used inside jit or scan. Use the Buffer's methods."


def detached(value: Any) -> Any:
    """A list as one array, and an array of NumPy or another library as a copy.

    JAX may read a NumPy array after the call has returned, when the caller is reusing it.
    """
    if isinstance(value, list | tuple):
        on_device = any(isinstance(x, jax.Array) for x in jax.tree.leaves(value))
        return jnp.array(value) if on_device else native(np.array(value))
    if isinstance(value, jax.Array | np.generic) or not hasattr(value, "__array__"):
        return value
    return native(np.asarray(value))


# Without x64, JAX keeps only the low 32 bits of a NumPy integer, and refuses a large Python one.
# So these three take the place of `detached` where a number may be large.


def amounts(value: Any) -> Any:
    value = detached(value)
    return np.asarray(value, float) if _overflows(value) else value


def flags(value: Any, name: str = "where") -> Any:
    if isinstance(value, dict):
        raise TypeError(
            f"Flags must be one array, but these are a dict with the keys {list(value)}. With a "
            "dict of views, pass one view's mask, as batch.mask[name]."
        )
    if value is None or isinstance(value := detached(value), jax.Array):
        return value
    return as_flags(name, numeric(value, name) if isinstance(value, str) else value)


def places(value: Any) -> Any:
    value = detached(value)
    return saturated(value) if _overflows(value) else value


def _overflows(value: object) -> bool:
    if isinstance(value, np.ndarray | np.integer):
        is_wide = value.dtype.kind in "iuO" and value.dtype != np.int32
        return is_wide and bool(np.any((value < -MOST) | (value > MOST)))
    return isinstance(value, int) and abs(value) > MOST


def rings(env: Numbers, envs: int) -> Any:
    """Check the `env` of a write. One that is not traced comes back as NumPy's int32."""
    if type(env) is int and 0 <= env < envs:
        return np.array(env, np.int32)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(env)):
        return detached(env)
    env = np.asarray(jax.device_get(env))
    if env.dtype == bool:
        raise TypeError("env takes the numbers of rings. To choose rings by flags, use where=.")
    if env.size and env.dtype.kind not in "iuO":
        raise TypeError(f"env must be whole numbers, got {env.dtype}. Cast it to int.")
    env_axes(None, env)
    if (wrong := env[(env < 0) | (env >= envs)]).size:
        raise ValueError(
            f"env={wrong[0]} names no ring: this buffer's are numbered from 0 to {envs - 1}. "
            "Build it with a num_envs that counts every actor's environments."
        )
    if len(set(env.flat)) < env.size:
        raise ValueError(
            f"env={env.tolist()} names a ring twice. For several steps of one ring, use extend."
        )
    return env.astype(np.int32)


def env_axes(num_envs: int | None, env: AnyArray | None) -> dict[str, int]:
    """The axis of environments that the arguments of a write have, if any, with its name."""
    if env is None:
        return {} if num_envs is None else {"num_envs": num_envs}
    if env.ndim > 1:
        raise ValueError(f"env must be one number or a list of numbers, got shape {env.shape}.")
    return {"len(env)": env.shape[0]} if env.ndim else {}


def added(
    spec: Spec,
    steps: PyTree,
    where: Array | None,
    priority: Array | None,
    axes: dict[str, int],
    has_time: bool,
) -> tuple[PyTree, Array, dict[str, int]]:
    """Check what `add` or `extend` got. Returns the steps to store, a mask and the leading axes."""
    axes = fitting(spec, steps, where, priority, axes, has_time)
    return spec.pack(steps), mask(where, axes), axes


def fitting(
    spec: Spec,
    steps: PyTree,
    where: AnyArray | None,
    priority: AnyArray | None,
    axes: dict[str, int],
    has_time: bool,
) -> dict[str, int]:
    """Check the shapes of a write, and return its leading axes. It runs no JAX code."""
    if has_time:
        shapes = [leaf.shape for leaf in jax.tree.leaves(steps)]
        axes = {"time": next((shape[0] for shape in shapes if shape), 1)} | axes
    spec.check(steps, axes)
    for name, value in ("priority", priority), ("where", where):
        if value is not None:
            per_step(name, value, axes)
    return axes


def per_step(name: str, value: A, axes: dict[str, int]) -> A:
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
        fix = "Compute them from the batch that this index came with."
        if priority.shape[: len(shape)] == shape:
            fix = (
                f"Axis {len(shape)}, of length {priority.shape[len(shape)]}, is one too many, so "
                "reduce it. sequence_priority reduces only the last axis of its errors: if they "
                "are [batch, time, agents], reshape them and the mask to [batch, -1] first."
            )
        raise ValueError(
            f"update_priorities needs one priority per row of the index: shape {shape} or "
            f"{(*shape, 1)}; got {priority.shape}. {fix}"
        )
    return priority.reshape(shape)


def positions(name: str, value: Array) -> Array:
    if not jnp.issubdtype(value.dtype, jnp.integer):
        raise TypeError(f"{name} must be whole numbers, got {value.dtype}. Cast it to int.")
    return saturated(value)


def rows(where: Array | None, shape: tuple[int, ...]) -> Array:
    if where is not None and where.shape != shape:
        fix = "To repeat one flag, pass jnp.full(index.shape, flag)."
        raise ValueError(f"where needs the index's shape, {shape}; got {where.shape}. {fix}")
    return jnp.ones(shape, bool) if where is None else where.astype(bool)


def is_one_key(value: object) -> bool:
    dtype, shape = getattr(value, "dtype", None), getattr(value, "shape", ())
    return dtype is not None and (
        shape == () if is_key(dtype) else dtype == np.uint32 and len(shape) == 1
    )


def key(value: Any, call: str) -> Any:
    if not is_one_key(value):
        dtype = getattr(value, "dtype", None)
        got = type(value).__name__ if dtype is None else f"{dtype}{list(value.shape)}"
        raise TypeError(f"{call} needs one key from jax.random.key, got {got}.")
    return detached(value)


def batch_shape(batch_size: Any, beta: Scalar | None) -> tuple[int, ...]:
    """Check `sample`'s arguments, and return the batch size as a shape."""
    if beta is not None:
        check_range("beta", beta, 1)
    if type(batch_size) is int and 0 < batch_size < 2**31:
        return (batch_size,)
    sizes = batch_size if isinstance(batch_size, tuple | list) and batch_size else (batch_size,)
    shape = tuple(whole_number("batch_size", size, 1) for size in sizes)
    if math.prod(shape) >= 2**31:
        raise ValueError(f"batch_size must be below 2**31, got {batch_size}.")
    return shape


def index(value: Index) -> Index:
    instance("index", value, Index, "batch.index, or a slice of it")
    if value.source is not None:
        raise TypeError(
            "This index comes from a Mixture, whose update_priorities and source take it. To read "
            "or rewrite steps, draw them from their own buffer."
        )
    return jax.tree.map(detached, value)


def untraced(tree: PyTree) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
        raise TypeError(NOT_IN_JIT)


def instance(name: str, value: object, kind: type, source: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {source}, got a {type(value).__name__}.")
