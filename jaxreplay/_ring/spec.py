"""What a step looks like: taken from the example, and enforced on all that is added."""

import dataclasses
import functools
from numbers import Number

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._ops.dtypes import Structure, from_plain, is_key, to_plain
from jaxreplay._ring import casts
from jaxreplay._ring.names import Keys, keys_of, named_leaves
from jaxreplay._ring.types import FLAGS, PER_AGENT, AnyArray, Array, PyTree, Transition


def numeric(tree: PyTree, root: str = "step") -> PyTree:
    """Refuse strings and objects before `jit` does, whose advice is to make them static."""
    for name, leaf in named_leaves(tree, root).items():
        dtype = getattr(leaf, "dtype", None)
        if getattr(dtype, "type", None) is np.void:
            raise TypeError(
                f"{name} is an array of records, {dtype}. Give each field as a leaf of its own, as "
                '{"x": records["x"]}.'
            )
        is_array = dtype is not None and getattr(dtype, "kind", "f") not in "OSU"
        if not (is_array or isinstance(leaf, Number)):
            got = type(leaf).__name__ if dtype is None else f"array of {dtype}"
            raise TypeError(
                f"{name} must be a number or an array of numbers, got {got}. Convert it, or leave "
                "it out."
            )
    return tree


def _with_stored_kinds(step: PyTree) -> PyTree:
    """Make a transition's reward a float and its flags booleans."""
    if not isinstance(step, Transition):
        return step
    terminated, truncated = jax.tree.map(
        lambda x: x.astype(bool), (step.terminated, step.truncated)
    )
    reward = jax.tree.map(
        lambda x: x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(jnp.float32), step.reward
    )
    return step._replace(reward=reward, terminated=terminated, truncated=truncated)


def _shape_fix(shape: tuple[int, ...], inner: tuple[int, ...], axes: dict[str, int]) -> str:
    """Guess which mistake gave `shape` in place of the leading `axes` and then `inner`."""
    lead, rule = tuple(axes.values()), f"Every leaf must start with the axes [{', '.join(axes)}]."
    spare = len(shape) - len(inner) - len(lead)
    if len(lead) == 2 and shape[1:2] != lead[1:] == shape[:1] and shape[2:] == inner:
        return f"{rule} This looks like [num_envs, time], so swap the two."
    if shape[max(len(shape) - len(inner), 0) :] != inner:
        return "Reshape it, or give init an example of this shape."
    if spare > 0 and shape[: len(lead)] == lead and shape[-1] == 1 and lead:
        return "Squeeze the last axis, or give init an example that has it."
    if spare > 0 and not axes.keys() - {"time"}:
        many = "" if "time" in axes else "; for several steps of one environment, use extend"
        return (
            f"For several environments, build the Buffer with num_envs, and make any env= a list"
            f"{many}."
        )
    if spare > 0 and "time" not in axes:
        return "To add several steps per environment, use extend."
    if spare < 0 and "time" in axes:
        return f"extend wants leaves [{', '.join(axes)}, ...]; for a single step, use add."
    if spare < 0 and "len(env)" in axes:
        return "Add the environment axis, or give env= as one number."
    if spare < 0:
        return "Add the environment axis, or build the Buffer with num_envs=None."
    return rule


@dataclasses.dataclass(frozen=True)
class Spec:
    structure: Structure
    leaves: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, example: PyTree) -> "Spec":
        """What `init` makes of an example."""
        example = _with_stored_kinds(example)
        if not (leaves := jax.tree.leaves(example)):
            raise ValueError(f"The example holds no arrays: {example!r}. Give init one step.")
        if not any(leaf.size for leaf in leaves):
            shapes = ", ".join(str(leaf.shape) for leaf in leaves)
            raise ValueError(f"The example is empty, with shapes {shapes}. Give init one step.")
        return cls.exactly(example)

    @classmethod
    def exactly(cls, step: PyTree) -> "Spec":
        leaves, structure = jax.tree.flatten(step)
        return cls(structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    @property
    def step(self) -> PyTree:
        return jax.tree.unflatten(self.structure, self.leaves)

    @property
    def step_bytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in self.leaves)

    def zeros(self) -> PyTree:
        """One step as storage holds it."""
        return jax.tree.map(to_plain, self.example())

    def example(self) -> PyTree:
        """One step of zeros, as `init` takes it."""
        return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), self.step)

    def on_host(self) -> PyTree:
        """As `example`, but in NumPy where it can be, for which nothing is compiled."""
        zeros = lambda x: (jnp if is_key(x.dtype) else np).zeros(x.shape, x.dtype)  # noqa: E731
        return jax.tree.map(zeros, self.step)

    def converted(self, steps: PyTree, where: AnyArray | None = None, root: str = "step") -> PyTree:
        """What a user gave, in the example's containers and with each leaf as `casts` takes it.

        It may be some of a step's leaves, and have any leading axes. `check` judges those.
        """
        steps = self.matched(numeric(steps, root))

        def leaf(given: str, value: object) -> AnyArray:
            if (name := self._names.get(keys_of(given))) is None:
                return value if isinstance(value, jax.Array) else casts.native(np.asarray(value))
            if name in self.flags:
                return casts.as_flags(name, value, where)
            return casts.converted(name, value, self.by_name[name].dtype)

        leaves = [leaf(*pair) for pair in named_leaves(steps).items()]
        return jax.tree.unflatten(jax.tree.structure(steps), leaves)

    def matched(self, steps: PyTree) -> PyTree:
        """Steps in the example's containers, if their leaves have its names, as in another dict."""
        if jax.tree.structure(steps) == self.structure:
            return steps
        leaves = {keys_of(name): leaf for name, leaf in named_leaves(steps).items()}
        if leaves.keys() != self._names.keys():
            return steps
        return jax.tree.unflatten(self.structure, map(leaves.get, self._names))

    def check(self, steps: PyTree, axes: dict[str, int]) -> None:
        """Check the structure and the shapes of steps that start with the named `axes`."""
        if jax.tree.structure(steps) != self.structure:
            raise ValueError(self._structure_fault(steps))
        for (name, like), leaf in zip(self.by_name.items(), jax.tree.leaves(steps), strict=True):
            expected = (*axes.values(), *like.shape)
            if leaf.shape != expected:
                fix = _shape_fix(leaf.shape, like.shape, axes)
                if name in FLAGS and leaf.shape[:-1] == expected and leaf.shape[-1:] > (1,):
                    fix = PER_AGENT
                if all(x.shape[:1] == (axes.get("num_envs"),) for x in self.leaves):
                    fix += " Or did the example given to init have that axis? It must not."
                raise ValueError(f"{name} should have shape {expected}, got {leaf.shape}. {fix}")

    def pack(self, steps: PyTree) -> PyTree:
        """Cast checked steps for storage."""
        return jax.tree.map(_stored, self.step, steps)

    def pack_some(self, values: PyTree, lead: tuple[int, ...]) -> dict[str, Array]:
        """Check and cast the leaves that `values` names. Returns them by their full names."""
        packed = {}
        for given, leaf in named_leaves(values, "values").items():
            if (name := self._names.get(keys_of(given))) is None:
                raise ValueError(
                    f"{given} names no leaf of a step, which has {', '.join(self.by_name)}. Nest "
                    "dicts down to the leaves."
                )
            like = self.by_name[name]
            if leaf.shape != lead + like.shape:
                raise ValueError(
                    f"The new {name} should have shape {lead + like.shape}, the index's and then "
                    f"the example's; got {leaf.shape}."
                )
            packed[name] = _stored(like, leaf)
        return packed

    def unpack(self, steps: PyTree) -> PyTree:
        return jax.tree.map(lambda like, leaf: from_plain(leaf, like.dtype), self.step, steps)

    def names_in(self, values: PyTree) -> set[str]:
        """The full names of the step's leaves that `values` names."""
        given = map(keys_of, named_leaves(values))
        return {self._names[keys] for keys in given if keys in self._names}

    def __reduce__(self) -> tuple[object, ...]:
        return Spec, (self.structure, self.leaves)

    @functools.cached_property
    def by_name(self) -> dict[str, jax.ShapeDtypeStruct]:
        return named_leaves(self.step)

    @functools.cached_property
    def flags(self) -> set[str]:
        """The names of the leaves that say where episodes end."""
        is_transition = isinstance(self.step, Transition)
        return {name for name in self.by_name if is_transition and name.startswith(FLAGS)}

    @functools.cached_property
    def _names(self) -> dict[Keys, str]:
        return {keys_of(name): name for name in self.by_name}

    def _structure_fault(self, steps: PyTree) -> str:
        is_pair = type(steps) is tuple and len(steps) == 2 and isinstance(steps[0], Transition)
        if is_pair and isinstance(self.step, Transition):
            return "This is a pair of a step and its where. Write add(*collector.step(action))."
        expected, given = self.by_name, named_leaves(steps)
        faults = [f"{name} is missing" for name in expected if name not in given]
        faults += [f"{name} is not in the example" for name in given if name not in expected]
        return (
            f"The step's structure differs from the example's: {', '.join(faults[:3]) or 'in type'}"
            ". Build it like the example given to init, with arrays in place of lists of numbers. "
            f"Expected {self.structure}, got {jax.tree.structure(steps)}."
        )


def _stored(like: jax.ShapeDtypeStruct, leaf: Array) -> Array:
    return to_plain(leaf if leaf.dtype == like.dtype else leaf.astype(like.dtype))
