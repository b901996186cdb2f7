"""Judges a write in full before a `Stateful` or a `Writer` accepts it, so it cannot fail later.

For NumPy arguments it runs no JAX program, so an actor's process starts no backend.
"""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._buffer.checked import EpisodeEnds, PriorityUpdate, Steps, is_on_device
from jaxreplay._buffer.parts import Parts
from jaxreplay._ops.context import JaxContext
from jaxreplay._ops.dtypes import DType, HostArray, is_key, key_as_data
from jaxreplay._ring import casts, checks
from jaxreplay._ring.checks import Numbers
from jaxreplay._ring.index import Index
from jaxreplay._ring.spec import Spec, numeric
from jaxreplay._ring.types import PyTree, check_episodic

_SHAPE_AND_DTYPE = operator.attrgetter("shape", "dtype")
_new = tuple.__new__  # makes a named tuple twice as quickly as its class does
_EXACT_LENGTHS = 4  # of steps on a device, that `extend` compiles for before it pads on the host
_NOT_NUMPYS = TypeError, ValueError, RuntimeError  # as for a tracer, or under a transfer guard


class Rules(NamedTuple):
    """All that a write is judged by. A writer takes it to its process."""

    spec: Spec
    leaves: dict[str, jax.ShapeDtypeStruct]  # by name, with random keys as their data
    num_envs: int | None
    priority_refusal: str | None
    context: JaxContext

    @classmethod
    def of(cls, spec: Spec, parts: Parts, context: JaxContext) -> "Rules":
        leaves = {
            name: jax.eval_shape(key_as_data, leaf) if is_key(leaf.dtype) else leaf
            for name, leaf in spec.by_name.items()
        }
        return cls(spec, leaves, parts.num_envs, parts.sampler.priority_refusal, context)

    @property
    def priority_dtype(self) -> DType:
        return np.dtype(np.float64 if self.context.x64 else np.float32)


@dataclasses.dataclass(slots=True)
class _Passed:
    """An `add` that has passed. Another just like it needs only the same casts.

    Without this, the benchmark's row "From Python: an add alone" takes over ten times as long.
    """

    types: list[object]  # of its arguments, and which were left out
    is_numpy: bool  # whether all were NumPy arrays
    layouts: list[tuple[tuple[int, ...], DType]]  # the shape and dtype of each
    casts: list[tuple[int, Callable[[HostArray], Any]]]  # a position, and what is done to it
    kind: Hashable
    everywhere: HostArray  # the `where` for a call without one


class Checker:
    """With `keeps_on_device`, JAX arrays stay where they are. Otherwise all becomes NumPy."""

    def __init__(self, rules: Rules, keeps_on_device: bool = False) -> None:
        self.rules, self.spec, self.keeps_on_device = rules, rules.spec, keeps_on_device
        self.envs = rules.num_envs or 1
        self.passed: list[_Passed] = []
        self.lengths: set[int] = set()
        self.update_dtypes = [np.dtype(x) for x in ("i4", "u4", "i4", rules.priority_dtype, "?")]

    def rings(self, env: Numbers | None) -> HostArray | None:
        """The other methods take `env` as this returns it, so a writer checks its own only once."""
        if env is None:
            return None
        if type(env) is int:
            return checks.rings(env, self.envs)
        checks.untraced(env)
        with self.rules.context():
            return checks.rings(env, self.envs)

    def add(
        self, step: PyTree, where: Numbers | None, priority: Numbers | None, env: HostArray | None
    ) -> Steps:
        try:
            given = self.spec.structure.flatten_up_to(step)
        except ValueError:  # it may have the example's leaves in other containers
            if (matched := self.spec.matched(step)) is step:
                return self._steps(step, where, priority, env, has_time=False)
            return self.add(matched, where, priority, env)
        if where is not None:
            given.append(where)
        if priority is not None:
            given.append(priority)
        types = [*map(type, given), where is None, env is None or env.shape]

        for passed in self.passed:
            if passed.types != types:
                continue
            try:
                arrays: list[Any] = given if passed.is_numpy else [*map(np.asarray, given)]
                if [*map(_SHAPE_AND_DTYPE, arrays)] != passed.layouts:
                    continue
                for position, cast in passed.casts:
                    arrays[position] = cast(arrays[position])
            except _NOT_NUMPYS:  # the full check says what is wrong, if anything is
                return self._steps(step, where, priority, env, has_time=False)
            if where is None:
                arrays.insert(len(self.spec.leaves), passed.everywhere)
            arrays += [None, env] if priority is None else [env]
            return _new(Steps, (self.spec, passed.kind, None, arrays))

        steps = self._steps(step, where, priority, env, has_time=False)
        if steps.kind:
            with contextlib.suppress(*_NOT_NUMPYS):
                self.passed.insert(0, self._like(given, types, steps, where is not None))
        return steps

    def extend(
        self, steps: PyTree, where: Numbers | None, priority: Numbers | None, env: HostArray | None
    ) -> Steps:
        return self._steps(steps, where, priority, env, has_time=True)

    def update_priorities(
        self, index: Index, priority: Numbers, where: Numbers | None
    ) -> PriorityUpdate:
        if type(index) is not Index or index.source is not None:
            checks.index(index)
        is_array = type(priority) is np.ndarray or isinstance(priority, jax.Array)
        if where is None and is_array and not self.keeps_on_device:
            try:  # the usual case, which needs no context unless the transfer guard is on
                return self._update(index, priority, None)
            except _NOT_NUMPYS:
                pass
        checks.untraced((index, priority, where))
        with self.rules.context():
            return self._update(index, _amounts(priority), checks.flags(where))

    def end_episodes(self, where: Numbers | None, env: HostArray | None) -> EpisodeEnds:
        check_episodic(self.spec.step, "end_episodes")
        checks.untraced(where)
        axes = checks.env_axes(self.rules.num_envs, env)
        with self.rules.context():
            ended = np.ones(tuple(axes.values()), bool) if where is None else where
            ended = checks.per_step("where", checks.flags(_on_host(ended)), axes)
            if env is not None:  # one mask serves all, where `env=` would compile for each length
                ended = np.isin(np.arange(self.envs), env[np.asarray(ended, bool)])
                ended = ended.reshape(self.rules.num_envs or ())
        return EpisodeEnds(self.spec, ended)

    def _update(self, index: Index, priority: Any, where: Any) -> PriorityUpdate:
        arrays: list[Any] = [index.env, index.serial, index.goal, priority, where]
        if stays := self.keeps_on_device and is_on_device(arrays):
            jax.block_until_ready(arrays)  # a computation that failed raises here
        else:
            arrays = [*map(_as_numpy, arrays, self.update_dtypes)]
        env, serial, goal, priority, where = arrays
        if serial.shape != (shape := env.shape) or (goal is not None and goal.shape != shape):
            raise ValueError("This index's arrays differ in shape. Change all of them alike.")
        if priority.shape != shape:
            arrays[3] = checks.priorities(priority, shape)
        if where is not None:
            checks.rows(where, shape)
        kind = None if stays else (shape, goal is None, where is None)
        return _new(PriorityUpdate, (self.spec, kind, arrays, index.timeline))

    def _steps(
        self, steps: PyTree, where: Any, priority: Any, env: HostArray | None, has_time: bool
    ) -> Steps:
        checks.untraced((steps, where, priority))
        if priority is not None and self.rules.priority_refusal:
            raise ValueError(self.rules.priority_refusal)
        with self.rules.context():
            given = steps, checks.flags(where), None if priority is None else _amounts(priority)
            jax.block_until_ready(given)  # a computation that failed raises here
            if not (stays := self._stays_on_device(jax.tree.leaves(given), has_time)):
                given = jax.tree.map(_on_host, given)
            steps, where, priority = given[0], checks.flags(given[1]), given[2]
            steps = self.spec.converted(steps, where)
            axes = checks.env_axes(self.rules.num_envs, env)
            axes = checks.fitting(self.spec, steps, where, priority, axes, has_time)
            leaves = [*map(key_as_data, jax.tree.leaves(steps))]
            if not stays:
                leaves = [x if isinstance(x, np.ndarray) else np.array(x) for x in leaves]
        if where is None:
            where = np.ones(tuple(axes.values()), bool)
        if isinstance(priority, np.ndarray):
            priority = priority.astype(self.rules.priority_dtype)
        kind = None if stays or has_time else f"add {priority is None} {where.shape} {env is None}"
        return Steps(self.spec, kind, axes.get("time"), [*leaves, where, priority, env])

    def _stays_on_device(self, arrays: list[Any], has_time: bool) -> bool:
        if not (self.keeps_on_device and is_on_device(arrays)):
            return False
        if not (has_time and np.ndim(arrays[0]) and all(map(_can_come_to_host, arrays))):
            return True
        if len(self.lengths) < _EXACT_LENGTHS:
            self.lengths.add(len(arrays[0]))
        return len(arrays[0]) in self.lengths

    def _like(
        self, given: list[Any], types: list[object], steps: Steps, has_where: bool
    ) -> _Passed:
        arrays = [*map(np.asarray, given)]
        stored = [(name, leaf.dtype) for name, leaf in self.rules.leaves.items()]
        stored += [("where", np.dtype(bool))] * has_where + [
            ("priority", self.rules.priority_dtype)
        ]
        conversions = [
            (position, casts.conversion(name, array.dtype, dtype))
            for position, (array, (name, dtype)) in enumerate(zip(arrays, stored, strict=False))
            if array.dtype != dtype
        ]
        is_numpy = all(type(array) is np.ndarray for array in given)
        layouts, everywhere = [*map(_SHAPE_AND_DTYPE, arrays)], np.ones(steps.where.shape, bool)
        return _Passed(types, is_numpy, layouts, conversions, steps.kind, everywhere)


def _amounts(priority: Numbers) -> Any:
    amounts = checks.amounts(priority)
    return numeric(amounts if isinstance(amounts, jax.Array) else np.asarray(amounts), "priority")


def _as_numpy(array: Any, dtype: DType) -> Any:
    return None if array is None else np.asarray(array, dtype)


def _on_host(leaf: Any) -> Any:
    """Random keys stay as they are, since NumPy has no type for them."""
    is_movable = (
        isinstance(leaf, jax.Array) and leaf.is_fully_addressable and not is_key(leaf.dtype)
    )
    return np.asarray(leaf) if is_movable else leaf


def _can_come_to_host(array: object) -> bool:
    return not isinstance(array, jax.Array) or array.is_fully_addressable
