"""Which values a leaf takes, and in which dtype. Every way into a buffer ends in `converted`."""

import functools
import math
from collections.abc import Callable
from numbers import Number

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._ops.dtypes import DType, HostArray, is_key
from jaxreplay._ring.types import AnyArray, Array

_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
_MISSING = (
    "holds NaN or another missing value, as pandas reads an empty cell. If those mean false or 0, "
    "fill them with np.nan_to_num or fillna."
)


def converted(name: str, value: object, dtype: DType) -> AnyArray:
    """A value from the host as a copy in `dtype`, and a JAX array as it is.

    It raises if the cast could change a value by more than rounding. A JAX array is judged by its
    dtype, as a look at its values would wait for its device.
    """
    if not isinstance(value, jax.Array):
        check_kind(name, (array := as_numpy(name, value)).dtype, dtype)
        return narrowed(name, array, dtype)
    check_kind(name, value.dtype, dtype)
    if is_key(dtype) or dtype.itemsize >= 4 or holds_all(dtype, value.dtype):
        return value
    if not value.weak_type:
        raise TypeError(
            f"{name} is stored as {dtype}, but got a JAX array of {value.dtype}, whose values may "
            f"not fit. If they do, cast it with .astype(jnp.{dtype}). If not, give init an example "
            f"in which it is {value.dtype}."
        )
    # It was made from a Python number, so its dtype says nothing.
    can_look = not isinstance(value, jax.core.Tracer) and value.is_fully_addressable
    return narrowed(name, jax.device_get(value), dtype) if can_look else value


def as_flags(name: str, value: object, where: AnyArray | None = None) -> AnyArray:
    """A value from the host as booleans. It refuses NaN, except in steps that `where` skips."""
    if isinstance(value, jax.Array):
        return value
    flags = as_numpy(name, value)
    may_be_nan = flags.dtype.kind not in "biu" and not (flags.size == 1 and flags.item() in (0, 1))
    if may_be_nan and (unknown := np.not_equal(flags, flags)).any():
        is_traced = isinstance(where, jax.core.Tracer)
        if where is not None and not is_traced and flags.shape[: where.ndim] == where.shape:
            unknown = unknown[np.asarray(where, bool)]
        if unknown.any():
            raise ValueError(f"{name} {_MISSING}")
    return flags.astype(bool, order="C")


def conversion(name: str, given: DType, stored: DType) -> Callable[[HostArray], AnyArray]:
    """What is left to do for an array like one that has passed: only its values can be wrong."""
    if given.kind == "O":
        raise TypeError("Objects may be anything, so they are checked in full each time.")
    if stored.kind == "b" and given.kind not in "iu":
        return functools.partial(as_flags, name)
    return functools.partial(narrowed, name, dtype=stored)


def as_numpy(name: str, value: object) -> HostArray:
    """pandas gives a column that has a gap as an array of objects."""
    array = np.asarray(value)
    if array.dtype == object and not all(isinstance(x, Number | np.bool_) for x in array.flat):
        raise ValueError(f"{name} {_MISSING}")
    return array


def native(array: HostArray) -> HostArray:
    """A copy in this machine's byte order. JAX would read any other order as if it were that."""
    return array.astype(array.dtype.newbyteorder("=")) if not array.dtype.isnative else array.copy()


def narrowed(name: str, array: HostArray, dtype: DType) -> HostArray:
    """A copy as `dtype`. It raises if that changes an integer, or makes a float infinite."""
    if (limits := _limits(array.dtype, dtype)) and array.size:
        numbers = array.astype(np.int64) if array.dtype.kind in "mM" else array
        if array.dtype.kind == "c":
            numbers = np.stack([array.real, array.imag])
        low, high = (numbers.item(),) * 2 if numbers.size == 1 else _range(numbers)
        if not limits[0] <= low <= high <= limits[1]:
            _refuse_what_changes(name, array, numbers, dtype)
    return array.astype(dtype, order="C")


def cast(name: str, leaf: Array, dtype: DType) -> Array:
    check_kind(name, leaf.dtype, dtype)
    return leaf if is_key(dtype) else leaf.astype(dtype)


def check_kind(name: str, given: DType, stored: DType) -> None:
    """A cast must keep the kind of number, or widen it."""
    if given != stored and (is_key(given) or is_key(stored) or kind(given) > kind(stored)):
        raise TypeError(
            f"{name} is stored as {stored}, got {given}; casting would lose values. "
            f"Cast it yourself, or give init an example in which it is {given}."
        )


@functools.cache
def kind(dtype: DType) -> int:
    """Its rank in `_KINDS`. A Python int beyond 64 bits comes as an object, and ranks as int."""
    return next((rank for rank, each in enumerate(_KINDS) if jnp.issubdtype(dtype, each)), 1)


@functools.cache
def holds_all(stored: DType, given: DType) -> bool:
    """Whether `stored` holds every value of `given` exactly."""
    if given in (stored, np.dtype(bool)):
        return True
    is_exact = kind(stored) == 1 or _digits(given) <= _digits(stored)
    return is_exact and _limits(given, stored) is None


def _range(numbers: HostArray) -> list[float]:
    """As Python's numbers, which compare exactly. With a NaN, no comparison holds."""
    return np.array([numbers.min(), numbers.max()], numbers.dtype).tolist()


def _extremes(dtype: DType) -> tuple[float, float]:
    if kind(dtype) > 1:
        return float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max)
    if dtype.kind in "OmM":  # Python's integers, durations and dates
        return -math.inf, math.inf
    return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)


def _digits(dtype: DType) -> int:
    """How many binary digits its numbers have."""
    return jnp.finfo(dtype).nmant + 1 if kind(dtype) > 1 else jnp.iinfo(dtype).max.bit_length()


@functools.cache
def _limits(given: DType, stored: DType) -> tuple[float, float] | None:
    """The range that `given` values must keep to, or `None` if all of them do."""
    if not (kind(given) and kind(stored)):
        return None
    (low, high), (least, most) = _extremes(given.newbyteorder("=")), _extremes(stored)
    return None if least <= low and high <= most else (least, most)


def _refuse_what_changes(name: str, array: HostArray, numbers: HostArray, dtype: DType) -> None:
    if kind(dtype) > 1:  # what is not finite may come, and so may what rounds to the largest float
        with np.errstate(over="ignore", invalid="ignore"):
            numbers = numbers.astype(np.float64)
            changed = numbers[np.isfinite(numbers) & ~np.isfinite(numbers.astype(dtype))]
        if not changed.size:
            return
        number = changed[0]
    else:
        low, high = _range(numbers)
        number = low if low < _extremes(dtype)[0] else high
    fix = "Give init an example with a wider dtype; 64 bits need jax_enable_x64."
    if array.dtype.kind in "mM":
        fix = f"That is a {array.dtype} as a count. Store the seconds since a start of your own."
    raise ValueError(f"{name} is stored as {dtype}, which cannot hold {number}. {fix}")
