"""The methods that `Buffer` and `Sharded` share. Each checks its arguments and picks a function."""

import dataclasses
import functools
from types import EllipsisType
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxreplay._core import checks, reading, stats, writing
from jaxreplay._core.checks import Numbers, detached
from jaxreplay._core.engine import Engine, Split, engine_of
from jaxreplay._core.index import Index
from jaxreplay._core.settings import check_part, whole
from jaxreplay._core.state import State
from jaxreplay._core.types import Array, Batch, PyTree, Scalar, Stats
from jaxreplay._samplers.uniform import Uniform
from jaxreplay._views.base import View

BatchSize = float | tuple[int, ...]
ViewChoice = View | EllipsisType | None


class Methods:
    def init(self, example: PyTree) -> State:
        """Return an empty state for steps like `example`: one step, with no leading axes."""
        return _init(self, checks.numeric(example, "example"))

    def add(
        self,
        state: State,
        step: PyTree,
        where: Numbers | None = None,
        *,
        priority: Numbers | None = None,
    ) -> State:
        """Add one step per environment. NumPy arrays may be reused as soon as it returns.

        Args:
            state: Stays valid. To write in place, call this inside a `jit` that donates it.
            step: Leaves `[num_envs, ...]`.
            where: `[num_envs]`; steps where it is false are skipped.
            priority: `[num_envs]`, for actors that compute their own. A non-finite one is
                counted and replaced by the largest accepted so far.
        """
        return _add(self, state, _own(state, step), detached(where), detached(priority), False)

    def extend(
        self,
        state: State,
        steps: PyTree,
        where: Numbers | None = None,
        *,
        priority: Numbers | None = None,
    ) -> State:
        """Like repeated `add`, but vectorised. Every argument starts with a time axis."""
        return _add(self, state, _own(state, steps), detached(where), detached(priority), True)

    def sample(
        self,
        state: State,
        key: Array,
        batch_size: BatchSize,
        beta: Scalar | None = None,
        *,
        view: ViewChoice = ...,
        sampler: Uniform | None = None,
    ) -> Batch:
        """Draw a batch. From an empty buffer it has finite data, a false mask and zero weights.

        Args:
            state: The state to read.
            key: A JAX random key.
            batch_size: A Python int, or a shape such as `(updates, batch)`. Each minibatch along
                the last axis is stratified and normalized on its own.
            beta: Overrides the sampler's `beta`, so that it can follow a schedule.
            view: Another view for this call; `None` is the step as stored.
            sampler: A `Uniform`, to draw by in this call. The index can still be updated.
        """
        key = checks.key(key, "sample(state, key, batch_size)")
        shape = checks.batch_shape(batch_size, beta)
        return _sample(self, state, key, detached(beta), sample_options(view, sampler), shape)

    def update_priorities(
        self, state: State, index: Index, priority: Numbers, where: Numbers | None = None
    ) -> State:
        """Give steps the magnitudes of `priority`, except where `where` is false.

        Both are shaped like the index, which may have any shape; `priority` may have a last axis
        of 1 more. Among duplicates the largest wins. Non-finite values, and updates for steps
        that are no longer held, are dropped and counted in `stats`.
        """
        rows = detached(priority), detached(where)
        return _at(self, state, checks.index(index), rows, writing.update)

    def end_episodes(self, state: State, where: Numbers | None = None) -> State:
        """Mark open episodes as truncated. Call it after resetting environments yourself."""
        return _end_episodes(self, state, detached(where))

    def size(self, state: State) -> Array:
        """How many steps are held."""
        return _run(self, state, (), stats.size)

    def can_sample(self, state: State, min_size: ArrayLike = 1) -> Array:
        """Whether at least `min_size` steps can be drawn."""
        return _run(self, state, (detached(min_size),), stats.can_sample)

    def contents(self, state: State) -> tuple[PyTree, Array]:
        """All that is held, as `(steps, mask)`: `[time, num_envs, ...]`, oldest first.

        Each environment's steps start at time 0; what follows them is masked and zero.
        """
        return _contents(self, state)

    def stats(self, state: State) -> Stats:
        """Figures for logging. It reads every reward and priority, so do not call it each step."""
        return _run(self, state, (), stats.stats)

    def locate(self, state: State, position: Numbers, env: Numbers | None = None) -> Index:
        """An index of the steps at these positions, shaped like the broadcast arguments.

        Args:
            state: The state to read.
            position: Counts held steps from the oldest, or from the newest if negative. One that
                is out of range gives a row without a step.
            env: Whose ring to count in. Without it, all held steps count, ring after ring, so a
                permutation of `size` is an epoch.
        """
        return _run(self, state, (detached(position), detached(env)), reading.locate)

    def extent(self, state: State, index: Index) -> tuple[Array, Array]:
        """`(before, after)`: how many held steps of each step's episode lie on either side.

        Both are 0 for a step that is not held.
        """
        return _at(self, state, checks.index(index), (), reading.extent)

    def read(
        self, state: State, index: Index, *, view: ViewChoice = ..., key: Array | None = None
    ) -> Batch:
        """A batch of these steps, without hindsight. Those not held are masked and zero.

        Args:
            state: The state to read.
            index: Of any shape, with which all leaves then start.
            view: By default the buffer's; `None` is the step as stored.
            key: For `NStep(random=True)`.

        Returns:
            A `Batch` whose `weight` and `probability` are 1 on every real row.
        """
        key = None if key is None else checks.key(key, "read(..., key=)")
        return _read(self, state, checks.index(index), key, sample_options(view, None))

    def rewrite(
        self, state: State, index: Index, values: PyTree, where: Numbers | None = None
    ) -> State:
        """Replace some fields of these steps, skipping those that are not held.

        Args:
            state: As in `add`.
            index: Of any shape. Among duplicates, the last row wins whole.
            values: A dict of field names or keys, nested to name a part, such as
                `{"extras": {"latent": z}}`. Leaves are `[*index.shape, ...]`. The two flags
                cannot be rewritten, nor can observations under `Compact`.
            where: Shaped like the index; rows where it is false are skipped.
        """
        rows = _own(state, values, "values"), detached(where)
        return _at(self, state, checks.index(index), rows, writing.rewrite)

    def pop(self, state: State, length: int) -> tuple[State, PyTree, Array]:
        """Remove each ring's oldest `length` steps, which are then never drawn again.

        Returns:
            `(state, steps, mask)`, the last two as `contents` gives them, `[length, ...]`.
        """
        return _pop(self, state, whole("length", length, 1))

    def can_add(self, state: State, time: ArrayLike = 1) -> Array:
        """Whether `time` more steps fit in every ring without any leaving.

        Under `Compact` it assumes the worst: that none of their frames repeats.
        """
        return _run(self, state, (detached(time),), stats.can_add)


def _own(state: State, steps: PyTree, name: str = "step") -> PyTree:
    checks.instance("state", state, State, "what init or add returned")
    return state.layout.value.spec.from_host(checks.numeric(steps, name))


def sample_options(view: ViewChoice, sampler: Uniform | None) -> dict[str, Any]:
    """Those that are given, checked."""
    options: dict[str, Any] = {}
    if not isinstance(view, EllipsisType):
        check_part("view", view, View, "an NStep, a Sequence or None")
        options["view"] = view
    if sampler is not None:
        expected = "a Uniform, because other samplers need a state of their own"
        check_part("sample's sampler", sampler, Uniform, expected)
        options["sampler"] = sampler
    return options


def shortfall(buffer: Methods, state: State) -> str | None:
    """Why the buffer holds less than its capacity, if its storage has run out of room."""
    parts = engine_of(buffer).parts
    figures = jax.device_get(_run(buffer, state, (), stats.shortfall))
    return parts.storage.explain(figures, parts.length)


def _engine(buffer: Methods, options: dict[str, Any], **changes: Any) -> Engine:
    engine = engine_of(buffer)
    view = options.get("view", engine.parts.view)
    parts = dataclasses.replace(engine.parts, view=view, **changes)
    parts.check_view()
    return dataclasses.replace(engine, parts=parts)


def _arrays(tree: PyTree) -> Any:
    """As `jit` passes them on, also under `jax.disable_jit`."""
    return jax.tree.map(jax.numpy.asarray, tree)


@jax.jit
def _init(buffer: Methods, example: PyTree) -> State:
    return engine_of(buffer).init(_arrays(example))


@functools.partial(jax.jit, static_argnums=3)
def _run(buffer: Methods, state: State, arguments: tuple[Any, ...], function: Any) -> Any:
    return engine_of(buffer).run(function, state, *_arrays(arguments))


@functools.partial(jax.jit, static_argnums=4)
def _at(buffer: Methods, state: State, index: Index, rows: tuple[Any, ...], function: Any) -> Any:
    writes = function is not reading.extent
    return engine_of(buffer).at(function, state, index, *_arrays(rows), writes=writes)


@functools.partial(jax.jit, static_argnums=5)
def _add(buffer: Methods, state: State, steps: Any, where: Any, priority: Any, time: bool) -> Any:
    function = functools.partial(writing.add, has_time=time)
    split = Split.TIME_ENV if time else Split.ENV
    steps, where, priority = _arrays((steps, where, priority))
    return engine_of(buffer).run(function, state, steps, where, priority, split=split, out=State)


@functools.partial(jax.jit, static_argnums=5)
def _sample(buffer: Methods, state: State, key: Array, beta: Any, options: Any, shape: Any) -> Any:
    engine = _engine(buffer, options)
    return engine.draw(reading.sample, state, key, beta, options.get("sampler"), shape=shape)


@jax.jit
def _read(buffer: Methods, state: State, index: Index, key: Array | None, options: Any) -> Any:
    engine = _engine(buffer, options, hindsight=None)
    batch = engine.at(reading.read, state, index, writes=False, shared=(key,))
    return batch._replace(index=index)


@jax.jit
def _end_episodes(buffer: Methods, state: State, where: Array | None) -> Any:
    where = _arrays(where)
    return engine_of(buffer).run(writing.end_episodes, state, where, split=Split.ENV, out=State)


@jax.jit
def _contents(buffer: Methods, state: State) -> Any:
    engine = engine_of(buffer)
    function = functools.partial(reading.contents, length=engine.parts.length)
    return engine.run(function, state, out=Split.TIME_ENV)


@functools.partial(jax.jit, static_argnums=2)
def _pop(buffer: Methods, state: State, length: int) -> Any:
    out = State, Split.TIME_ENV, Split.TIME_ENV
    return engine_of(buffer).run(functools.partial(writing.pop, length=length), state, out=out)
