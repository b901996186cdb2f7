"""Checks the arguments of a write now, and copies them, so that the write cannot fail later."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreplay._buffer.buffer import Buffer
from jaxreplay._buffer.engine import engine_of
from jaxreplay._buffer.operation import Operation
from jaxreplay._buffer.sharded import Sharded
from jaxreplay._host.guard import SignalsHeld
from jaxreplay._host.records import Record, chunks, form_of, recorder
from jaxreplay._ops.dtypes import is_key
from jaxreplay._ring import checks
from jaxreplay._ring.spec import Spec, named_leaves, native
from jaxreplay._ring.state import State
from jaxreplay._ring.types import PyTree

_LAYOUT = operator.attrgetter("shape", "dtype")
_EXACT_LENGTHS = 4  # of arrays on a device, that `extend` compiles for before it pads


class Intake:
    """Turns arguments into records. Those that are on an accelerator with the state stay there."""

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

    def checked(self, operation: Operation, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """For a call that does not wait in the queue."""
        return self._ready(operation.checked(self.spec, arguments))

    def record(self, is_add: bool, arguments: tuple[Any, ...]) -> Record | None:
        """From `(step, priority, where)` of an add, or `(index, priority, where)` of an update.

        Returns `None` if the arguments cannot be copied to the host, or should not be.
        """
        call = is_add, arguments[1] is None, arguments[2] is None
        if (again := self.latest.get(call)) and (record := again(arguments)):
            return record
        if is_add:
            arguments = self.spec.matched(arguments[0]), *arguments[1:]
        leaves, structure = jax.tree.flatten(arguments)
        if self.is_sharded or (not self.on_host and _has_arrays(leaves)):
            return None
        try:
            arrays = list(map(np.asarray, leaves))
        except TypeError:  # keys, which NumPy cannot take, or tracers, which are refused later
            return None
        except jax.errors.JaxRuntimeError:  # the transfer guard allows only this slower way
            arrays = list(map(np.asarray, jax.device_get(leaves)))
        arrays = [x if x.dtype.isnative else native(x) for x in arrays]
        kind = is_add, structure, *map(_LAYOUT, arrays)
        if (write := self.recorders.get(kind)) is None:
            with SignalsHeld():  # an interrupt could leave JAX in the middle of a trace
                write = self.recorders[kind] = self._recorder(is_add, arguments, arrays)
        self.latest[call] = _for_the_like(structure, leaves, arrays, write)
        return write(arrays)

    def blocks(self, steps: PyTree, where: Any, priority: Any) -> list[tuple[Any, ...]]:
        """The arguments of an `extend`, in blocks of a bounded number of lengths."""
        arguments = self.spec.from_host(checks.numeric(steps)), where, priority
        leaves = jax.tree.leaves(arguments)
        time = next((len(x) for x in leaves if np.ndim(x)), 1)
        self._ready(leaves)
        if _has_arrays(leaves) and (self.is_sharded or not (self.on_host and can_read(leaves))):
            if len(self.lengths) < _EXACT_LENGTHS:
                self.lengths.add(time)
            if time in self.lengths or not can_read(leaves):
                return [arguments]
        arguments = jax.tree.map(lambda x: x if type(x) is np.ndarray else np.array(x), arguments)
        with SignalsHeld():
            _check_block(self.spec, self.parts.num_envs, *_shapes(arguments))
        if where is None:
            arguments = arguments[0], np.ones((time, *self.parts.axes.values()), bool), arguments[2]
        return chunks(arguments)

    def _ready(self, tree: PyTree) -> Any:
        """On CPU, an argument whose computation failed raises here, before it can spoil a state."""
        checks.untraced(tree)
        return jax.block_until_ready(tree) if self.on_host else tree

    def _recorder(self, is_add: bool, arguments: tuple[Any, ...], arrays: list[Any]) -> Any:
        canonical = jax.dtypes.canonicalize_dtype
        if not is_add:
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
            is_add, jax.tree.structure(arguments), tuple(zip(shapes, dtypes, strict=True))
        )
        return recorder(form, names, arrays, filler)


def can_read(tree: PyTree) -> bool:
    return all(map(_is_readable, jax.tree.leaves(tree)))


def _for_the_like(
    structure: Any, leaves: list[Any], arrays: list[Any], write: Callable[[list[Any]], Record]
) -> Callable[[Any], Record | None]:
    """A shortcut for the usual case, in which the next call's arguments are just like these."""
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
    """Checks a block before it is padded, so that an error names the caller's own shapes."""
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
