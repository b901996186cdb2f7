"""What a step looks like: taken from the example, and enforced on all that is added."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._core.types import Array, PyTree, Transition

_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def named_leaves(tree: PyTree, root: str = "step") -> dict[str, Any]:
    return {root + jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}


def _is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def _kind(dtype: Any) -> int:
    return next(rank for rank, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind))


def _with_stored_kinds(step: PyTree) -> PyTree:
    """Make a transition's reward a float and its flags booleans."""
    if not isinstance(step, Transition):
        return step
    terminated, truncated = jax.tree.map(
        lambda x: x.astype(bool), (step.terminated, step.truncated)
    )
    reward = jax.tree.map(lambda x: x if _kind(x.dtype) > 1 else x.astype(jnp.float32), step.reward)
    return step._replace(reward=reward, terminated=terminated, truncated=truncated)


def _pack(leaf: Array) -> Array:
    """Hold odd dtypes as integers: XLA widens a whole bfloat16 array to write one row of it."""
    if _is_key(leaf.dtype):
        return jax.random.key_data(leaf)
    if leaf.dtype.kind in "biuc" or leaf.dtype in (jnp.float16, jnp.float32, jnp.float64):
        return leaf
    bits = jax.dtypes.itemsize_bits(leaf.dtype)
    return lax.bitcast_convert_type(leaf, f"uint{bits}").astype(f"uint{max(bits, 8)}")


def _unpack(leaf: Array, like: jax.ShapeDtypeStruct) -> Array:
    if leaf.dtype == like.dtype:
        return leaf
    if _is_key(like.dtype):
        return jax.random.wrap_key_data(leaf, dtype=like.dtype)
    bits = jax.dtypes.itemsize_bits(like.dtype)
    return lax.bitcast_convert_type(leaf.astype(f"uint{bits}"), like.dtype)


def _shape_fix(shape: tuple[int, ...], inner: tuple[int, ...], axes: dict[str, int]) -> str:
    """Guess which mistake gave `shape` in place of the leading `axes` and then `inner`."""
    lead = tuple(axes.values())
    spare = len(shape) - len(inner) - len(lead)
    if shape[max(len(shape) - len(inner), 0) :] != inner:
        return "Reshape it, or give init an example of this shape."
    if spare > 0 and shape[: len(lead)] == lead and shape[-1] == 1 and lead:
        return "Squeeze the last axis, or give init an example that has it."
    if spare > 0 and "num_envs" not in axes:
        many = "" if "time" in axes else "; for several steps of one environment, use extend"
        return f"For several environments, build the Buffer with num_envs{many}."
    if spare > 0 and "time" not in axes:
        return "To add several steps per environment, use extend."
    if spare < 0 and "time" in axes:
        return f"extend wants leaves [{', '.join(axes)}, ...]; for a single step, use add."
    if spare < 0:
        return "Add the environment axis, or build the Buffer with num_envs=None."
    return f"Every leaf must start with the axes [{', '.join(axes)}]."


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Spec:
    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, example: PyTree) -> "Spec":
        example = _with_stored_kinds(example)
        leaves, structure = jax.tree.flatten(example)
        if not leaves:
            raise ValueError(f"The example holds no arrays: {example!r}. Give init one step.")
        for name, leaf in named_leaves(example, "example").items():
            if not leaf.size:
                raise ValueError(f"{name} is empty, with shape {leaf.shape}. Use None instead.")
        return cls(structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    @property
    def step(self) -> PyTree:
        return jax.tree.unflatten(self.structure, self.leaves)

    def zeros(self) -> PyTree:
        """One step as storage holds it."""
        return jax.tree.map(lambda x: _pack(jnp.zeros(x.shape, x.dtype)), self.step)

    def pack(self, steps: PyTree, axes: dict[str, int]) -> PyTree:
        """Check steps that start with the named `axes`, and cast them for storage."""
        if jax.tree.structure(steps) != self.structure:
            raise ValueError(self._structure_fault(steps))
        packed = []
        named = named_leaves(_with_stored_kinds(steps)).items()
        for (name, leaf), like in zip(named, self.leaves, strict=True):
            expected = (*axes.values(), *like.shape)
            if leaf.shape != expected:
                fix = _shape_fix(leaf.shape, like.shape, axes)
                if all(x.shape[:1] == (axes.get("num_envs"),) for x in self.leaves):
                    fix += " Or did the example given to init have that axis? It must not."
                raise ValueError(f"{name} should have shape {expected}, got {leaf.shape}. {fix}")
            packed.append(_pack(cast(name, leaf, like.dtype)))
        return jax.tree.unflatten(self.structure, packed)

    def unpack(self, steps: PyTree) -> PyTree:
        return jax.tree.map(_unpack, steps, self.step)

    def _structure_fault(self, steps: PyTree) -> str:
        expected, given = named_leaves(self.step), named_leaves(steps)
        faults = [f"{name} is missing" for name in expected if name not in given]
        faults += [f"{name} is not in the example" for name in given if name not in expected]
        return (
            f"The step's structure differs from the example's: {', '.join(faults[:3]) or 'in type'}"
            ". Build it like the example given to init, with arrays in place of lists of numbers. "
            f"Expected {self.structure}, got {jax.tree.structure(steps)}."
        )


def cast(name: str, leaf: Array, dtype: Any) -> Array:
    """Cast to `dtype`, unless that changes kind for the worse."""
    if leaf.dtype != dtype and (
        _is_key(leaf.dtype) or _is_key(dtype) or _kind(leaf.dtype) > _kind(dtype)
    ):
        raise TypeError(
            f"{name} is stored as {dtype}, got {leaf.dtype}; casting would lose values. "
            f"Cast it yourself, or give init an example in which it is {leaf.dtype}."
        )
    return leaf if _is_key(dtype) else leaf.astype(dtype)


def check_episodic(step: PyTree, user: str) -> None:
    if not isinstance(step, Transition):
        raise TypeError(
            f"{user} needs to know where episodes end, but the example is a "
            f"{type(step).__name__}. Store steps as jaxreplay.Transition."
        )
    for name in ("terminated", "truncated"):
        if (shape := getattr(getattr(step, name), "shape", None)) != ():
            raise ValueError(
                f"{user} needs example.{name} to be one flag, got shape {shape}. "
                "Give init one step of one environment, with no leading axes."
            )
