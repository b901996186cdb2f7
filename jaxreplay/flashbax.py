"""flashbax 0.1.3's buffers on top of jaxreplay's. Write `import jaxreplay.flashbax as fbx`.

All of them are one thing: a ring for each row of an add, from which items are drawn, an item being
a run of consecutive steps. They differ only in the axes of what goes in and what comes out.
"""

import dataclasses
import functools
import numbers
import sys
from collections.abc import Callable
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp

import jaxreplay as jxr

__all__ = [
    "make_flat_buffer",
    "make_item_buffer",
    "make_prioritised_flat_buffer",
    "make_prioritised_item_buffer",
    "make_prioritised_trajectory_buffer",
    "make_trajectory_buffer",
    "make_trajectory_queue",
]

Experience = TypeVar("Experience")
BufferState = TypeVar("BufferState")
BufferSample = TypeVar("BufferSample")

# Programs also reach the types through flashbax's modules, as `fbx.trajectory_buffer.Experience`.
buffers = flat_buffer = item_buffer = trajectory_buffer = trajectory_queue = sys.modules[__name__]
prioritised_flat_buffer = prioritised_item_buffer = prioritised_trajectory_buffer = buffers


class _Replaceable:
    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


class ExperiencePair(NamedTuple, Generic[Experience]):
    first: Experience
    second: Experience


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrajectoryBufferSample(_Replaceable, Generic[Experience]):
    experience: Experience


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PrioritisedTrajectoryBufferSample(TrajectoryBufferSample[Experience]):
    indices: jxr.Index
    probabilities: jax.Array


TransitionSample = TrajectoryQueueSample = TrajectoryBufferSample
PrioritisedTransitionSample = PrioritisedTrajectoryBufferSample


class TrajectoryBufferState(jxr.State, Generic[Experience]):
    """A `jaxreplay.State` that can also be read as flashbax's is, even as a stack from `vmap`."""

    __slots__ = ()
    buffer: ClassVar[jxr.Buffer]  # each buffer has a subclass, so that a state needs no more fields

    @property
    def experience(self) -> Experience:
        """A copy of all steps, `[add_batch_size, max_length_time_axis, ...]`."""
        return self._each(_experience)

    @property
    def current_index(self) -> jax.Array:
        return self._each(lambda buffer, state: buffer.heads(state)[0])

    @property
    def is_full(self) -> jax.Array:
        return self._each(lambda buffer, state: ~buffer.can_add(state))

    @property
    def read_index(self) -> jax.Array:
        return self._each(_oldest)

    write_index = current_index

    def _each(self, read: Callable[[jxr.Buffer, jxr.State], Any]) -> Any:
        one = functools.partial(read, self.buffer)
        for _ in range(jax.tree.leaves(self)[0].ndim - _own_axes()):
            one = jax.vmap(one)
        return one(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, (self.buffer, jxr.State(*self))


PrioritisedTrajectoryBufferState = TrajectoryQueueState = TrajectoryBufferState


@dataclasses.dataclass(frozen=True)
class TrajectoryBuffer(_Replaceable, Generic[Experience, BufferState, BufferSample]):
    init: Callable[..., Any]
    add: Callable[..., Any]
    sample: Callable[..., Any]
    can_sample: Callable[..., jax.Array]
    buffer: jxr.Buffer

    def adopt(self, state: jxr.State) -> TrajectoryBufferState[Experience]:
        """Returns a plain state, as `jaxreplay.load` gives, with flashbax's attributes added."""
        return _adopt(self.buffer, state)


@dataclasses.dataclass(frozen=True)
class PrioritisedTrajectoryBuffer(TrajectoryBuffer[Experience, BufferState, BufferSample]):
    set_priorities: Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class TrajectoryQueue(TrajectoryBuffer[Experience, Any, Any]):
    can_add: Callable[..., jax.Array]


def make_trajectory_buffer(
    add_batch_size: int,
    sample_batch_size: int,
    sample_sequence_length: int,
    period: int,
    min_length_time_axis: int,
    max_size: int | None = None,
    max_length_time_axis: int | None = None,
) -> TrajectoryBuffer[Any, Any, Any]:
    """Returns a buffer that takes `[add_batch_size, time, ...]` and draws sequences uniformly.

    A sequence starts a multiple of `period` steps after its ring's oldest step.

    Examples:
        >>> import jaxreplay.flashbax as fbx
        >>> buffer = fbx.make_trajectory_buffer(1, 1, 3, 4, 3, max_length_time_axis=8)
        >>> state = buffer.add(buffer.init(0), np.arange(5)[None])
        >>> print(buffer.sample(state, jax.random.key(0)).experience)
        [[0 1 2]]
    """
    sizes = min_length_time_axis, max_size, max_length_time_axis
    items = _trajectories(add_batch_size, sample_batch_size, sample_sequence_length, period, *sizes)
    return items.uniform()


def make_prioritised_trajectory_buffer(
    add_batch_size: int,
    sample_batch_size: int,
    sample_sequence_length: int,
    period: int,
    min_length_time_axis: int,
    max_size: int | None = None,
    max_length_time_axis: int | None = None,
    priority_exponent: float = 0.6,
    device: str = "cpu",
) -> PrioritisedTrajectoryBuffer[Any, Any, Any]:
    """Returns a trajectory buffer that draws by priority. `device` is accepted and not needed.

    A sequence starts at every `period`-th step ever added, so a ring's length is rounded down to a
    multiple of that. It gets the largest priority so far when its last step arrives.

    Examples:
        >>> import jaxreplay.flashbax as fbx
        >>> buffer = fbx.make_prioritised_trajectory_buffer(1, 2, 2, 2, 2, max_length_time_axis=8)
        >>> state = buffer.add(buffer.init(0), np.arange(4)[None])
        >>> sample = buffer.sample(state, jax.random.key(0))
        >>> state = buffer.set_priorities(state, sample.indices, sample.experience[:, 0])
        >>> print(buffer.sample(state, jax.random.key(1)).experience[0])
        [2 3]
    """
    sizes = min_length_time_axis, max_size, max_length_time_axis
    items = _trajectories(add_batch_size, sample_batch_size, sample_sequence_length, period, *sizes)
    if (length := items.length - items.length % items.period) < items.span:
        raise ValueError(
            f"period={period} rounds the {items.length} steps of a ring down to {length}, fewer "
            f"than sample_sequence_length={items.span}. Raise max_length_time_axis or max_size."
        )
    return dataclasses.replace(items, length=length).prioritised(priority_exponent)


def make_flat_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batch_size: int | None = None,
) -> TrajectoryBuffer[Any, Any, Any]:
    """Returns a buffer that draws pairs of consecutive steps, as `first` and `second`.

    Examples:
        >>> import jaxreplay.flashbax as fbx
        >>> buffer = fbx.make_flat_buffer(max_length=8, min_length=1, sample_batch_size=1)
        >>> state = buffer.add(buffer.add(buffer.init(0), 7), 8)
        >>> print(*buffer.sample(state, jax.random.key(0)).experience)
        [7] [8]
    """
    return _pairs(
        max_length, min_length, sample_batch_size, add_sequences, add_batch_size
    ).uniform()


def make_prioritised_flat_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batch_size: int | None = None,
    priority_exponent: float = 0.6,
    device: str = "cpu",
) -> PrioritisedTrajectoryBuffer[Any, Any, Any]:
    """Returns a flat buffer that draws by priority. `device` is accepted and not needed.

    Examples:
        >>> import jaxreplay.flashbax as fbx
        >>> buffer = fbx.make_prioritised_flat_buffer(8, 1, 1, add_sequences=True)
        >>> state = buffer.add(buffer.init(0), np.arange(3))
        >>> print(buffer.sample(state, jax.random.key(0)).probabilities)
        [0.5]
    """
    items = _pairs(max_length, min_length, sample_batch_size, add_sequences, add_batch_size)
    return items.prioritised(priority_exponent)


def make_item_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batches: bool = False,
) -> TrajectoryBuffer[Any, Any, Any]:
    """Returns a buffer of independent items.

    Examples:
        >>> import jaxreplay.flashbax as fbx
        >>> buffer = fbx.make_item_buffer(max_length=8, min_length=1, sample_batch_size=2)
        >>> print(buffer.sample(buffer.add(buffer.init(0), 7), jax.random.key(0)).experience)
        [7 7]
    """
    return _singles(max_length, min_length, sample_batch_size, add_sequences, add_batches).uniform()


def make_prioritised_item_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batches: bool = False,
    priority_exponent: float = 0.6,
    device: str = "cpu",
) -> PrioritisedTrajectoryBuffer[Any, Any, Any]:
    """Returns an item buffer that draws by priority. `device` is accepted and not needed.

    Examples:
        >>> import jaxreplay.flashbax as fbx
        >>> buffer = fbx.make_prioritised_item_buffer(8, 1, 1, add_batches=True)
        >>> state = buffer.add(buffer.init(0), np.arange(4))
        >>> print(buffer.sample(state, jax.random.key(0)).probabilities)
        [0.25]
    """
    items = _singles(max_length, min_length, sample_batch_size, add_sequences, add_batches)
    return items.prioritised(priority_exponent)


def make_trajectory_queue(
    max_length_time_axis: int,
    add_batch_size: int,
    add_sequence_length: int,
    sample_sequence_length: int,
    max_size: int | None = None,
) -> TrajectoryQueue[Any]:
    """Returns a queue, whose `sample(state)` removes the oldest steps and returns a new state too.

    `max_size` takes the place of `max_length_time_axis`, if it is given.

    Examples:
        >>> import jaxreplay.flashbax as fbx
        >>> queue = fbx.make_trajectory_queue(8, 1, add_sequence_length=3, sample_sequence_length=2)
        >>> state, sample = queue.sample(queue.add(queue.init(0), np.arange(3)[None]))
        >>> print(sample.experience, queue.can_sample(state))
        [[0 1]] False
    """
    room = _whole("add_sequence_length", add_sequence_length)
    sizes = 0, max_size, max_length_time_axis if max_size is None else None
    items = _trajectories(add_batch_size, 1, sample_sequence_length, 1, *sizes)
    buffer = jxr.Buffer(items.envs * items.length, items.envs)

    @jax.jit
    def sample(state: jxr.State) -> tuple[jxr.State, Any]:
        new, steps, _ = buffer.pop(_own(state), items.span)
        return type(state)(*new), TrajectoryQueueSample(_swapped(steps))

    can_add = jax.jit(lambda state: buffer.can_add(_own(state), room))
    init, add, can_sample = items.writing(buffer, buffer.extend)
    return TrajectoryQueue(init, add, sample, can_sample, buffer, can_add)


@dataclasses.dataclass(frozen=True)
class _Items:
    """Checked settings, and the functions that they make."""

    envs: int
    length: int  # of a ring
    least: int  # steps in a ring, for `can_sample`
    rows: int  # of a sample
    span: int  # steps in an item
    period: int = 1
    axes: tuple[bool, bool] = True, True  # whether an add has a batch axis, and a time axis
    joins: bool = False  # whether an add's batch goes into one ring
    shaped: Callable[[Any], Any] = lambda steps: steps  # a sample from `[rows, span, ...]`

    def uniform(self) -> TrajectoryBuffer[Any, Any, Any]:
        buffer = self._buffer(jxr.Uniform())

        @jax.jit
        def sample(state: jxr.State, rng_key: jax.Array) -> Any:
            held = buffer.size(_own(state)) // self.envs
            starts = jnp.maximum(held - self.span, 0) // self.period + 1
            item = jax.random.randint(rng_key, (self.rows,), 0, starts * self.envs, jnp.int32)
            index = buffer.locate(state, item // self.envs * self.period, item % self.envs)
            return TrajectoryBufferSample(self._experience(buffer.read(state, index)))

        init, add, can_sample = self.writing(buffer, buffer.extend)
        return TrajectoryBuffer(init, add, sample, can_sample, buffer)

    def prioritised(self, exponent: Any) -> PrioritisedTrajectoryBuffer[Any, Any, Any]:
        if not isinstance(exponent, numbers.Real | jax.Array) or not 0 <= exponent <= 1:  # type: ignore[operator]
            raise ValueError(f"priority_exponent must be between 0 and 1, got {exponent!r}.")
        # A priority of 0 must stay 0, which an exponent of 0 would turn into 1.
        buffer = self._buffer(jxr.Prioritized(float(exponent) or 1.0, epsilon=0.0))

        @jax.jit
        def sample(state: jxr.State, rng_key: jax.Array) -> Any:
            batch = buffer.sample(_own(state), rng_key, self.rows)
            # Agents divide by it, so a row that was drawn too early gets a harmless 1.
            chance = jnp.where(batch.probability > 0, batch.probability, 1)
            return PrioritisedTrajectoryBufferSample(self._experience(batch), batch.index, chance)

        @jax.jit
        def set_priorities(state: jxr.State, indices: jxr.Index, priorities: Any) -> jxr.State:
            if not isinstance(indices, jxr.Index):
                raise TypeError("indices must be a sample's indices, or a slice of them.")
            priorities = priorities if exponent else jnp.sign(priorities)
            if not jnp.ndim(priorities):
                priorities = jnp.broadcast_to(priorities, indices.shape)
            return type(state)(*buffer.update_priorities(_own(state), indices, priorities))

        init, add, can_sample = self.writing(buffer, functools.partial(self._complete, buffer))
        return PrioritisedTrajectoryBuffer(init, add, sample, can_sample, buffer, set_priorities)

    def writing(self, buffer: jxr.Buffer, extend: Callable[..., jxr.State]) -> tuple[Any, Any, Any]:
        """`init`, `add` and `can_sample`."""

        def init(experience: Any) -> jxr.State:
            return _adopt(buffer, buffer.init(experience))

        @jax.jit
        def add(state: jxr.State, batch: Any) -> jxr.State:
            return type(state)(*extend(_own(state), self._by_time(batch)))

        @jax.jit
        def can_sample(state: jxr.State) -> jax.Array:
            return buffer.size(_own(state)) >= self.envs * min(self.least, self.length)

        return init, add, can_sample

    def _buffer(self, sampler: jxr.Uniform | jxr.Prioritized) -> jxr.Buffer:
        """An item is known by its first step, which is withheld until its last has come."""
        view = jxr.Sequence(self.span, cross_episodes=True) if self.span > 1 else None
        capacity = self.envs * self.length
        return jxr.Buffer(capacity, self.envs, sampler=sampler, view=view, delay=self.span - 1)

    def _experience(self, batch: jxr.Batch) -> Any:
        """Steps that are not there yet are zeros."""
        steps, mask = batch.data, batch.mask
        if self.span == 1:
            steps, mask = jax.tree.map(lambda x: x[:, None], (steps, mask))
        choose = jax.vmap(jax.vmap(jnp.where))
        return self.shaped(jax.tree.map(lambda x: choose(mask, x, jnp.zeros_like(x)), steps))

    def _by_time(self, batch: Any) -> Any:
        """`[time, envs, ...]`, from what an add was given."""
        batched, timed = self.axes
        wanted = ["batch" if self.joins else f"add_batch_size={self.envs}"] * batched
        wanted += ["time"] * timed
        leads = {jnp.shape(leaf)[: len(wanted)] for leaf in jax.tree.leaves(batch)}
        lead = min(leads, key=len, default=())
        fits = len(lead) == len(wanted) and (self.joins or not batched or lead[0] == self.envs)
        if len(leads) > 1 or not fits:
            raise ValueError(
                f"add needs leaves that all start with the axes [{', '.join(wanted)}], but they "
                f"start with {' or '.join(map(str, sorted(leads)))}."
            )
        sizes = lead[0] if batched else 1, lead[-1] if timed else 1
        sizes = (1, sizes[0] * sizes[1]) if self.joins else sizes
        return _swapped(jax.tree.map(lambda x: jnp.reshape(x, sizes + x.shape[len(lead) :]), batch))

    def _complete(self, buffer: jxr.Buffer, state: jxr.State, steps: Any) -> jxr.State:
        """Add steps, and give the largest priority to each item that they complete."""
        time, largest = len(jax.tree.leaves(steps)[0]), buffer.stats(state).max_priority
        none = None if self.period == 1 else jnp.zeros((time, self.envs))  # for those in between
        state = buffer.extend(state, steps, priority=none)
        if self.span == self.period == 1 or not time:
            return state
        newest = (buffer.heads(state)[0] - self.span) % self.period
        earlier = newest + jnp.arange(0, min(time, self.length), self.period, jnp.int32)[:, None]
        env = jnp.where(earlier < time, jnp.arange(self.envs, dtype=jnp.int32)[None], -1)
        index = buffer.locate(state, -self.span - earlier, env)
        return buffer.update_priorities(state, index, jnp.full(index.shape, largest))


def _trajectories(
    envs: Any, rows: Any, span: Any, period: Any, least: Any, max_size: Any, length: Any
) -> _Items:
    envs, span = _whole("add_batch_size", envs), _whole("sample_sequence_length", span)
    if (max_size is None) == (length is None):
        raise ValueError("Give either max_size or max_length_time_axis, and not both.")
    if max_size is None:
        limit, length = "max_length_time_axis", _whole("max_length_time_axis", length)
    else:
        limit, length = "max_size // add_batch_size", _whole("max_size", max_size) // envs
    _at_most("sample_sequence_length", span, limit, length)
    _at_most(
        "min_length_time_axis", least := _whole("min_length_time_axis", least, 0), limit, length
    )
    rows, period = _whole("sample_batch_size", rows), _whole("period", period)
    return _Items(envs, length, max(least, span), rows, span, period)


def _pairs(size: Any, least: Any, rows: Any, timed: bool, batch: Any) -> _Items:
    envs, items = (
        1 if batch is None else _whole("add_batch_size", batch),
        _singles(size, least, rows),
    )
    length, least = items.length // envs, _whole("min_length", least, 0) // envs + 1
    _at_most("A pair of steps", 2, "max_length // add_batch_size", length)
    _at_most("min_length // add_batch_size + 1", least, "max_length // add_batch_size", length)

    def shaped(steps: Any) -> Any:
        return ExperiencePair(_step(0, steps), _step(1, steps))

    axes = batch is not None, bool(timed)
    return _Items(envs, length, max(least, 2), items.rows, 2, axes=axes, shaped=shaped)


def _singles(
    size: Any, least: Any, rows: Any, timed: bool = False, batched: bool = False
) -> _Items:
    size, least = _whole("max_length", size), _whole("min_length", least, 0)
    _at_most("sample_batch_size", rows := _whole("sample_batch_size", rows), "max_length", size)
    _at_most("min_length", least, "max_length", size)
    axes, shaped = (bool(batched), bool(timed)), functools.partial(_step, 0)
    return _Items(1, size, max(least, 1), rows, 1, axes=axes, joins=True, shaped=shaped)


def _whole(name: str, value: Any, least: int = 1) -> int:
    is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if not (is_number and least <= value < 2**31 and value == int(value)):
        raise ValueError(f"{name} must be a whole number from {least} to 2**31, got {value!r}.")
    return int(value)


def _at_most(name: str, value: int, limit: str, most: int) -> None:
    if value > most:
        raise ValueError(f"{name} ({value}) must be at most {limit} ({most}). Raise the latter.")


def _own(state: Any) -> jxr.State:
    if isinstance(state, jxr.State):
        return state
    if not hasattr(state, "experience"):
        raise TypeError(f"state must be what init or add returned, got a {type(state).__name__}.")
    raise TypeError(
        "This is a state of flashbax's own, as Vault.read returns. Add its steps to a trajectory "
        "buffer that has room for them: example = jax.tree.map(lambda x: x[0, 0], old.experience), "
        "and then state = buffer.add(buffer.init(example), old.experience)."
    )


def _adopt(buffer: jxr.Buffer, state: jxr.State) -> Any:
    return _state_type(buffer)(*_own(state))


@functools.cache
def _state_type(buffer: jxr.Buffer) -> Any:
    members = {"buffer": buffer, "__slots__": (), "__module__": __name__}
    return type(TrajectoryBufferState.__name__, (TrajectoryBufferState,), members)


@functools.cache
def _own_axes() -> int:
    """Of a state's first leaf. Any more belong to a stack of states."""
    return jax.tree.leaves(jax.eval_shape(jxr.Buffer(1).init, 0))[0].ndim


def _oldest(buffer: jxr.Buffer, state: jxr.State) -> jax.Array:
    envs = buffer.num_envs or 1
    return (buffer.heads(state)[0] - buffer.size(state) // envs) % (buffer.capacity // envs)


@jax.jit
def _experience(buffer: jxr.Buffer, state: jxr.State) -> Any:
    steps, shift = buffer.contents(state)[0], _oldest(buffer, state)
    return _swapped(jax.tree.map(lambda x: jnp.roll(x, shift, 0), steps))


def _swapped(steps: Any) -> Any:
    return jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), steps)


def _step(number: int, steps: Any) -> Any:
    return jax.tree.map(lambda x: x[:, number], steps)
