"""Steps as bytes, on their way from a writer to its learner. Packing them starts no JAX backend."""

import operator
from typing import Any

import jax
import numpy as np

from jaxreplay._host.intake import Steps
from jaxreplay._ops.dtypes import from_plain, is_key
from jaxreplay._ring import checks
from jaxreplay._ring.spec import Spec, named_leaves, narrow
from jaxreplay._ring.types import PyTree

BLOCK_BYTES, BLOCK_ROWS = 2**22, 1024  # the most that travel together
_LAYOUT = operator.attrgetter("shape", "dtype")


class Rows:
    """A row is one step for each of the rings `env`, with its `where` and its priority."""

    def __init__(self, spec: Spec, env: Any) -> None:
        self.spec, self.env, self.axes = spec, env, checks.env_axes(None, env)
        plain = (jax.eval_shape(_plain, x) if is_key(x.dtype) else x for x in spec.leaves)
        leaves = zip(named_leaves(spec.step), plain, strict=True)
        fields = [(name, x.dtype, env.shape + x.shape) for name, x in leaves]
        self.names = [name for name, *_ in fields]
        self.dtype = np.dtype([*fields, ("where", bool, env.shape), ("priority", float, env.shape)])
        fit = min(max(BLOCK_BYTES // self.dtype.itemsize, 1), BLOCK_ROWS)
        self.most = 4 ** ((fit.bit_length() - 1) // 2)  # a length that `extend` need not pad
        self.defaults = np.ones(env.shape, bool), np.zeros(env.shape)
        self.casts: dict[Any, list[tuple[int, str, Any]]] = {}  # for each layout that has passed

    def one(self, step: PyTree, where: Any, priority: Any) -> bytes:
        """Check and copy the arguments of an `add`."""
        leaves, structure = jax.tree.flatten(step)
        try:
            arrays: list[Any] = [*map(np.asarray, leaves)]
            casts = self.casts.get(layout := (structure, *map(_LAYOUT, arrays)))
        except TypeError:  # keys, which NumPy cannot take, or tracers, which are refused below
            casts = layout = None
        if casts is None:
            row = self._packed(step, where, priority, has_time=False).tobytes()
            if layout and structure == self.spec.structure:
                each = enumerate(zip(self.names, arrays, self.spec.leaves, strict=True))
                self.casts[layout] = [
                    (i, n, to.dtype) for i, (n, x, to) in each if x.dtype != to.dtype
                ]
            return row
        for number, name, dtype in casts:
            arrays[number] = narrow(name, arrays[number], dtype)
        arrays += self.defaults
        if where is not None:
            arrays[-2] = checks.per_step("where", _as(where, bool), self.axes)
        if priority is not None:
            arrays[-1] = checks.per_step("priority", _as(priority, float), self.axes)
        try:
            return b"".join(arrays)
        except TypeError:  # an array that is not contiguous in memory
            return b"".join(x.tobytes() for x in arrays)

    def many(self, steps: PyTree, where: Any, priority: Any) -> list[bytes]:
        """Check and copy the arguments of an `extend`, as blocks."""
        rows = self._packed(steps, where, priority, has_time=True)
        return [rows[at : at + self.most].tobytes() for at in range(0, len(rows), self.most)]

    def unpacked(self, data: Any, has_priority: bool) -> Steps:
        rows: Any = np.frombuffer(data, self.dtype)
        leaves = (
            from_plain(rows[name], like.dtype)
            for name, like in zip(self.names, self.spec.leaves, strict=True)
        )
        priority = rows["priority"] if has_priority else None
        return Steps(self.spec.structure.unflatten(leaves), rows["where"], priority, self.env)

    def _packed(self, steps: PyTree, where: Any, priority: Any, has_time: bool) -> Any:
        checks.untraced((steps, where, priority))
        steps = self.spec.from_host(checks.numeric(steps))
        where = None if where is None else _as(where, bool)
        priority = None if priority is None else _as(priority, float)
        axes = checks.fitting(self.spec, steps, where, priority, self.axes, has_time)
        rows = np.empty((axes["time"],) if has_time else (), self.dtype)
        for name, leaf in zip(self.names, jax.tree.leaves(steps), strict=True):
            rows[name] = jax.device_get(_plain(leaf))
        rows["where"] = True if where is None else where
        rows["priority"] = 0 if priority is None else priority
        return rows


def _plain(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf.dtype) else leaf


def _as(value: Any, dtype: Any) -> Any:
    return np.asarray(value, dtype)
