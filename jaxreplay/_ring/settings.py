"""Settings: how they are checked, and how they pass through `jit`."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxreplay._ops.dtypes import MOST

T = TypeVar("T")


class Traced:
    """Marks a callback whose own settings may be traced. Other callbacks are static under `jit`."""


def traced(*names: str) -> Callable[[type[T]], type[T]]:
    """Make a frozen dataclass a pytree in which the named fields may hold tracers."""

    def register(cls: Any) -> Any:
        fields = [field.name for field in dataclasses.fields(cls)]

        def flatten(self: Any) -> tuple[list[Any], tuple[Any, ...]]:
            children, fixed = [], []
            for name in fields:
                value = getattr(self, name)
                is_child = name in names or isinstance(value, Traced)
                fixed.append(Traced if is_child else value)
                children += [_for_jit(value)] if is_child else []
            return children, tuple(fixed)

        def unflatten(fixed: tuple[Any, ...], children: Any) -> Any:
            # Skips the checks in `__init__`: JAX also rebuilds pytrees around placeholders.
            self, children = object.__new__(cls), iter(children)
            for name, value in zip(fields, fixed, strict=True):
                vars(self)[name] = next(children) if value is Traced else value
            return self

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)
        return cls

    return register


def _for_jit(value: Any) -> Any:
    """`jit` would refuse or wrap a large integer, and misread an array in the other byte order."""
    if type(value) is np.ndarray and not value.ndim:
        value = value[()]
    return float(value) if isinstance(value, int | np.integer) and value > MOST else value


def whole_number(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """Return `value` as an int from `low` to `high`. Whole floats such as `1e6` pass."""
    if type(value) is int and low <= value <= high:
        return value
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} sets array shapes, so it must be a Python int, but it is traced. "
            "Close over it, or list it in jit's static_argnames."
        )
    if isinstance(value, float | np.floating):
        if not float(value).is_integer():
            raise ValueError(f"{name} must be a whole number, got {value!r}.")
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__") or np.ndim(value):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if value < low:
        raise ValueError(f"{name} must be at least {low}, got {value!r}.")
    if value > high:
        raise ValueError(f"{name} must be at most {high}, got {value!r}.")
    return operator.index(value)


def settle_whole_numbers(config: object, high: float = math.inf, /, **lows: int) -> None:
    """Check whole-number fields of a frozen dataclass and store them as ints."""
    for name, low in lows.items():
        object.__setattr__(config, name, whole_number(name, getattr(config, name), low, high))


def check_range(name: str, value: Any, high: float = math.inf, low: float = 0) -> None:
    """Check that a float setting is a scalar and, unless it is traced, within its bounds."""
    if not isinstance(value, int | float | np.number | np.ndarray | jax.Array):
        fix = " Call the schedule and pass its value to sample." if callable(value) else ""
        raise TypeError(f"{name} must be a number, got {value!r}.{fix}")
    if np.ndim(value):
        raise ValueError(
            f"{name} must be a scalar, got shape {np.shape(value)}. "
            "To sweep it, vmap a function that builds the buffer."
        )
    if isinstance(value, jax.core.Tracer):
        return
    if not (math.isfinite(value) and low <= float(value) <= high):
        bounds = f"finite and at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ValueError(f"{name} must be {bounds}, got {value}.")


def check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_part(name: str, value: object, interface: type, expected: str) -> None:
    if value is not None and not isinstance(value, interface):
        fix = f" Write {value.__name__}(...)." if isinstance(value, type) else ""
        raise TypeError(f"{name} must be {expected}, got {value!r}.{fix}")
