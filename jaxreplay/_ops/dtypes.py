"""Any dtype as one that XLA moves in place and unchanged, and back; and counts beyond 32 bits."""

from typing import Any, NamedTuple, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

DType: TypeAlias = np.dtype[Any]  # or, for random keys, JAX's own kind of dtype
HostArray: TypeAlias = np.ndarray[Any, Any]
PyTree: TypeAlias = Any
Shaped: TypeAlias = Array | jax.ShapeDtypeStruct
Structure: TypeAlias = jax.tree_util.PyTreeDef

MOST = 2**31 - 1  # the largest int32


def saturated(integers: Any) -> Any:
    """As int32, where one that does not fit becomes the nearest that does, and never wraps."""
    if not isinstance(integers, Array):
        return np.asarray(np.clip(np.asarray(integers, float), -MOST, MOST), np.int32)
    if (limits := jnp.iinfo(integers.dtype)).max > MOST:
        integers = jnp.clip(integers, max(limits.min, -MOST), MOST)
    return integers.astype(jnp.int32)


def rounded_up(number: Any) -> Array:
    """Any number as int32. XLA's own conversion of a float already saturates."""
    number = jnp.asarray(number)
    if jnp.issubdtype(number.dtype, jnp.integer):
        return saturated(number)
    return jnp.ceil(number).astype(jnp.int32)


def is_key(dtype: DType) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def key_as_data(leaf: Any) -> Any:
    """A random key as its words. Any other leaf is unchanged."""
    return jax.random.key_data(leaf) if is_key(leaf.dtype) else leaf


def needs_x64(dtype: DType) -> bool:
    """Whether JAX would narrow it, as x64 is now set."""
    return not is_key(dtype) and jax.dtypes.canonicalize_dtype(dtype) != dtype


def _unsigned(dtype: DType) -> str:
    info = jnp.finfo(dtype) if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype)
    return f"uint{info.bits}"


def to_plain(leaf: Array) -> Array:
    """The leaf in a dtype that NumPy has.

    To write one row of any other dtype, XLA on CPU converts the whole array.
    """
    if is_key(leaf.dtype):
        return jax.random.key_data(leaf)
    if leaf.dtype.kind in "biuc" or leaf.dtype in (jnp.float16, jnp.float32, jnp.float64):
        return leaf
    return _as_plain_bits(leaf)


@jax.custom_jvp
def _as_plain_bits(leaf: Array) -> Array:
    if leaf.dtype == jnp.bfloat16:
        return lax.bitcast_convert_type(leaf, jnp.float16)
    return lax.bitcast_convert_type(leaf, _unsigned(leaf.dtype)).astype(jnp.uint8)


@_as_plain_bits.defjvp
def _(leaves: tuple[Array], dots: tuple[Array]) -> NoReturn:
    # A gradient has the dtype of what carries it, so it would overflow, or vanish.
    raise TypeError(
        f"Gradients cannot pass through a leaf that is stored as {leaves[0].dtype}. Give init an "
        "example in which it is float32, or add jax.lax.stop_gradient of it."
    )


def from_plain(leaf: Array, dtype: DType) -> Array:
    if leaf.dtype == dtype:
        return leaf
    if is_key(dtype):
        return jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(jnp.zeros((), dtype)))
    if dtype != jnp.bfloat16:
        leaf = leaf.astype(_unsigned(dtype))
    return lax.bitcast_convert_type(leaf, dtype)


def bits(array: Array, most: int = 32, keep_floats: bool = False) -> Array:
    """A plain array's bits as unsigned integers of up to `most` bits, on more axes if need be.

    Gradients do not pass through integers, so with `keep_floats` real floats stay as they are.
    """
    if array.dtype == bool:
        return array.astype(jnp.uint8)
    if jnp.iscomplexobj(array):
        array = join([array.real[..., None], array.imag[..., None]])
    if keep_floats and jnp.issubdtype(array.dtype, jnp.floating):
        return array
    return lax.bitcast_convert_type(array, f"uint{min(8 * array.dtype.itemsize, most)}")


def from_bits(words: Array, dtype: DType) -> Array:
    if dtype == jnp.bool_:
        return words != 0
    if jnp.issubdtype(dtype, jnp.complexfloating):
        parts = from_bits(words, jnp.finfo(dtype).dtype)
        return lax.complex(parts[..., 0], parts[..., 1])
    if (size := words.dtype.itemsize) < np.dtype(dtype).itemsize:
        # XLA would join the pieces by a reduction, which on CPU takes many times as long.
        pieces = jnp.unstack(words.astype(_unsigned(dtype)), axis=-1)
        words = sum((x << 8 * size * n for n, x in enumerate(pieces[1:], 1)), pieces[0])
    return words if words.dtype == dtype else lax.bitcast_convert_type(words, dtype)


@jax.custom_jvp
def join(parts: list[Array]) -> Array:
    """Concatenate floats or words along the last axis, keeping every bit.

    A TPU concatenates by taking maxima, which could alter floats, so this joins them as integers.
    """
    words = [lax.bitcast_convert_type(x, _unsigned(x.dtype)) for x in parts]
    return lax.bitcast_convert_type(jnp.concatenate(words, -1), parts[0].dtype)


join.defjvp(lambda parts, dots: (join(parts[0]), jnp.concatenate(dots[0], -1)))


class Counter(NamedTuple):
    low: Array
    high: Array

    @classmethod
    def zeros(cls, *shape: int) -> "Counter":
        return cls(jnp.zeros(shape, jnp.uint32), jnp.zeros(shape, jnp.uint32))

    def plus(self, amount: Array) -> "Counter":
        low = self.low + amount.astype(jnp.uint32)
        return Counter(low, self.high + (low < self.low).astype(jnp.uint32))

    def as_float(self) -> Array:
        return self.high.astype(float) * 2.0**32 + self.low.astype(float)
