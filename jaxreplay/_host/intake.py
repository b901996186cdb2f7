"""Checks the arguments of a write now, and copies them, so that the write cannot fail later."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreplay._core import checks
from jaxreplay._core.buffer import Buffer
from jaxreplay._core.engine import engine_of
from jaxreplay._core.spec import Spec, named_leaves
from jaxreplay._core.state import State
from jaxreplay._core.types import PyTree
from jaxreplay._host.signals import SignalsHeld
from jaxreplay._host.staging import Record, chunks, form_of, recorder
from jaxreplay._ops.dtypes import is_key
from jaxreplay._wrappers.sharded import Sharded

_LAYOUT = operator.attrgetter("shape", "dtype")
_EXACT_LENGTHS = 4  # of arrays on a device, that `extend` compiles for before it pads


class Intake:
    """Arguments that are on an accelerator with the state stay there. All others are staged."""

    def __init__(self, buffer: Buffer | Sharded, state: State, on_host: bool) -> None:
        self.buffer, self.on_host, self.parts = buffer, on_host, engine_of(buffer).parts
        self.spec = state.layout.value.spec
        self.shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state
        )
        self.is_sharded = isinstance(buffer, Sharded)
        self.recorders: dict[Any, Callable[[list[Any]], Record]] = {}
        self.latest: dict[Any, Callable[[Any], Record | None]] = {}
        self.lengths: set[int] = set()

    def record(self, method: str, arguments: tuple[Any, ...]) -> Record | None:
        """For `add` with `(step, priority, where)`, or `update_priorities` with its own."""
        call = method, arguments[1] is None, arguments[2] is None
        if (again := self.latest.get(call)) and (record := again(arguments)):
            return record
        leaves, structure = jax.tree.flatten(arguments)
        if self.is_sharded or (not self.on_host and _has_arrays(leaves)):
            return None
        try:
            arrays = list(map(np.asarray, leaves))
        except TypeError:  # keys, which NumPy cannot take, or tracers, which are refused later
            return None
        except jax.errors.JaxRuntimeError:  # JAX's transfer guard wants to be told, which is slower
            arrays = list(map(np.asarray, jax.device_get(leaves)))
        kind = method, structure, *map(_LAYOUT, arrays)
        if (write := self.recorders.get(kind)) is None:
            with SignalsHeld():  # a handler could not use the buffer while this traces
                write = self.recorders[kind] = self._recorder(method, arguments, arrays)
        self.latest[call] = _for_the_like(structure, leaves, arrays, write)
        return write(arrays)

    def blocks(self, steps: PyTree, where: Any, priority: Any) -> list[tuple[Any, ...]]:
        """The arguments of an `extend`, in blocks of a bounded number of lengths."""
        arguments = self.own(steps), where, priority
        leaves = jax.tree.leaves(arguments)
        time = next((len(x) for x in leaves if np.ndim(x)), 1)
        checks.untraced(leaves)
        if _has_arrays(leaves) and (
            self.is_sharded or not (self.on_host and self.can_read(leaves))
        ):
            if len(self.lengths) < _EXACT_LENGTHS:
                self.lengths.add(time)
            if time in self.lengths or not self.can_read(leaves):
                return [arguments]
        arguments = jax.tree.map(lambda x: x if type(x) is np.ndarray else np.array(x), arguments)
        with SignalsHeld():
            _check_block(self.spec, self.parts.num_envs, *_shapes(arguments))
        if where is None:
            arguments = arguments[0], np.ones((time, *self.parts.axes.values()), bool), arguments[2]
        return chunks(arguments)

    def own(self, steps: PyTree) -> PyTree:
        return self.spec.from_host(checks.numeric(steps))

    def can_read(self, tree: PyTree) -> bool:
        return all(map(_is_readable, jax.tree.leaves(tree)))

    def _recorder(self, method: str, arguments: tuple[Any, ...], arrays: list[Any]) -> Any:
        canonical = jax.dtypes.canonicalize_dtype
        if method == "update_priorities":
            index, priority, where = jax.tree.unflatten(jax.tree.structure(arguments), arrays)
            jax.eval_shape(self.buffer.update_priorities, self.shapes, index, priority, where)
            dtypes = [x.dtype for x in jax.tree.leaves(index)] + [canonical(float)]
            dtypes += [np.dtype(bool)] * (where is not None)
            names, filler = [""] * len(arrays), None
        else:
            step, priority, where = arguments
            checks.numeric(step)
            jax.eval_shape(
                lambda x: self.buffer.add(x, step, where, priority=priority), self.shapes
            )
            dtypes = [x.dtype for x in self.spec.leaves]
            dtypes += [canonical(float)] * (priority is not None) + [np.dtype(bool)]
            names = [*named_leaves(step), "priority", "where"]
            # Every record has a `where`, so that rows of zeros can pad a group.
            filler = np.ones(tuple(self.parts.axes.values()), bool) if where is None else None
            arguments = step, priority, True
        shapes = [x.shape for x in (*arrays, filler) if x is not None]
        form = form_of(
            method, jax.tree.structure(arguments), tuple(zip(shapes, dtypes, strict=True))
        )
        return recorder(form, names, arrays, filler)


def _for_the_like(
    structure: Any, leaves: list[Any], arrays: list[Any], write: Callable[[list[Any]], Record]
) -> Callable[[Any], Record | None]:
    """Records arguments that are just like these. Comparing is quicker than working out a kind."""
    types, layouts = [*map(type, leaves)], [*map(_LAYOUT, arrays)]
    is_plain = set(types) == {np.ndarray}

    def again(arguments: Any) -> Record | None:
        try:
            leaves = structure.flatten_up_to(arguments)
            if [*map(type, leaves)] != types:
                return None
            arrays = leaves if is_plain else [*map(np.asarray, leaves)]
        except (ValueError, TypeError, jax.errors.JaxRuntimeError):
            return None
        return write(arrays) if [*map(_LAYOUT, arrays)] == layouts else None

    return again


@functools.lru_cache(64)
def _check_block(spec: Spec, envs: int | None, structure: Any, leaves: tuple[Any, ...]) -> None:
    """Before it is padded, so that an error gives the caller's shapes."""
    axes = {} if envs is None else {"num_envs": envs}
    check = functools.partial(checks.added, spec, axes=axes, has_time=True)
    jax.eval_shape(lambda *arguments: check(*arguments)[0], *structure.unflatten(leaves))


def _has_arrays(leaves: list[Any]) -> bool:
    return any(isinstance(leaf, jax.Array) for leaf in leaves)


def _is_readable(leaf: Any) -> bool:
    """Whether NumPy can take it."""
    if not isinstance(leaf, jax.Array):
        return True
    return leaf.is_fully_addressable and (
        isinstance(leaf.dtype, np.dtype) or not is_key(leaf.dtype)
    )


def _shapes(tree: PyTree) -> tuple[Any, tuple[Any, ...]]:
    leaves, structure = jax.tree.flatten(tree)
    canonical = jax.dtypes.canonicalize_dtype
    return structure, tuple(jax.ShapeDtypeStruct(x.shape, canonical(x.dtype)) for x in leaves)
