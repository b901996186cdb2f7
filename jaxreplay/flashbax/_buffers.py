"""What the factories return: the calls of one kind of buffer, bound to their settings.

Its `adopt` makes a state of its own from one that was loaded, or from a plain one.
"""

import dataclasses
import functools
from collections.abc import Callable
from functools import partial
from typing import Any, Generic

import jax
import jax.numpy as jnp

import jaxreplay as jxr
from jaxreplay._buffer.operation import engine_of
from jaxreplay._ring.saved import Saved
from jaxreplay._ring.types import Array
from jaxreplay.flashbax import _prioritised, _queue, _states, _uniform
from jaxreplay.flashbax._records import BufferSample, BufferState, Experience, Replaceable
from jaxreplay.flashbax._settings import Settings, buffer_for, checked_exponent
from jaxreplay.flashbax._states import TrajectoryBufferState, at_column, for_each_of_stack, swapped
from jaxreplay.flashbax._uniform import Axes


@dataclasses.dataclass(frozen=True)
class TrajectoryBuffer(Replaceable, Generic[Experience, BufferState, BufferSample]):
    init: Callable[..., Any]
    add: Callable[..., Any]
    sample: Callable[..., Any]
    can_sample: Callable[..., jax.Array]
    # A program may build one from four functions of its own, and then there is no `Buffer`.
    buffer: jxr.Buffer = None  # type: ignore[assignment]
    _period: int = dataclasses.field(default=1, repr=False, kw_only=True)

    def adopt(self, state: Any) -> TrajectoryBufferState[Experience]:
        """Returns a state of this buffer, from what `jaxreplay.load` gives or from a plain state.

        A plain state, such as `Vault.read` returns, is copied, and refused if it does not fit.
        One of flashbax's own prioritised states keeps its items' chances.
        """
        state = adopt(self.buffer, state, self._period)
        is_queue = isinstance(self, TrajectoryQueue)  # its read_index says where it begins
        return state if is_queue else from_first_column(self.buffer, state)


@dataclasses.dataclass(frozen=True)
class PrioritisedTrajectoryBuffer(TrajectoryBuffer[Experience, BufferState, BufferSample]):
    # It follows `buffer`, as when it was released, so it needs a default too.
    set_priorities: Callable[..., Any] = None  # type: ignore[assignment]


@dataclasses.dataclass(frozen=True)
class TrajectoryQueue(TrajectoryBuffer[Experience, Any, Any]):
    can_add: Callable[..., jax.Array] = None  # type: ignore[assignment]


# The calls are partial functions, so that they can be pickled and their keywords overridden.


def uniform(settings: Settings, axes: Axes) -> TrajectoryBuffer[Any, Any, Any]:
    envs, length, least, rows, span, period = settings
    buffer = buffer_for(envs, length, span)
    return TrajectoryBuffer(
        partial(_uniform.init, buffer),
        partial(_uniform.add, buffer, axes),
        partial(
            _uniform.sample, buffer, axes, batch_size=rows, sequence_length=span, period=period
        ),
        partial(_uniform.can_sample, min_length_time_axis=least),
        buffer=buffer,
    )


def prioritised(
    settings: Settings, axes: Axes, exponent: Any
) -> PrioritisedTrajectoryBuffer[Any, Any, Any]:
    (envs, length, least, rows, span, period), exponent = settings, checked_exponent(exponent)
    buffer = buffer_for(envs, length, span, exponent)
    return PrioritisedTrajectoryBuffer(
        partial(_uniform.init, buffer),
        partial(_prioritised.add, buffer, axes, sample_sequence_length=span, period=period),
        partial(_prioritised.sample, buffer, axes, batch_size=rows, sequence_length=span),
        partial(_prioritised.can_sample, min_length_time_axis=least),
        buffer=buffer,
        set_priorities=partial(_prioritised.set_priorities, buffer, priority_exponent=exponent),
        _period=period,
    )


def queue(settings: Settings, room: int) -> TrajectoryQueue[Any]:
    buffer = buffer_for(settings.envs, settings.length)
    return TrajectoryQueue(
        partial(_uniform.init, buffer),
        partial(_uniform.add, buffer, Axes()),
        partial(_queue.sample, buffer, sequence_length=settings.span),
        partial(_queue.can_sample, sample_sequence_length=settings.span),
        buffer=buffer,
        can_add=partial(_queue.can_add, add_sequence_length=room),
    )


def adopt(buffer: jxr.Buffer, state: Any, period: int) -> Any:
    parts = engine_of(buffer).parts
    if not _states.is_plain(state):
        if (
            description := _states.own(state, "adopt").layout.value.description
        ) != parts.description:
            raise ValueError(
                f"This state was made for {description}, but this buffer has {parts.description}. "
                "To copy its steps, adopt TrajectoryBufferState(experience=state.experience, "
                "current_index=state.current_index, is_full=state.is_full)."
            )
        return _states.with_attributes(buffer, state)
    plain, (envs, length) = _states.checked(state)
    if envs != parts.envs:
        raise ValueError(
            f"This state has add_batch_size={envs}, but this buffer has {parts.envs}. Make a "
            f"trajectory or flat buffer with add_batch_size={envs}."
        )
    is_traced = any(isinstance(x, jax.core.Tracer) for x in (plain.current_index, plain.is_full))
    held = length if is_traced or plain.is_full else int(plain.current_index)
    if held > parts.length:
        raise ValueError(
            f"This state {'may hold' if is_traced else 'holds'} {held} steps along its time axis, "
            f"but this buffer has room for {parts.length}. Make one with max_length_time_axis="
            f"{held}, or with a max_size or max_length of {envs * held}; a prioritised one rounds "
            "its time axis down to a multiple of period. A uniform buffer of any size can also "
            "sample this state as it is."
        )
    copy = _copy(buffer, plain, length, parts.length, period)
    if _states.is_prioritised(buffer) and hasattr(state, "sum_tree_state"):
        copy = _with_flashbaxs_priorities(buffer, copy, plain, state.sum_tree_state, period)
    return _states.with_attributes(buffer, copy)


@functools.partial(jax.jit, static_argnums=(0, 2, 3, 4))
def _copy(
    buffer: jxr.Buffer, plain: _states.PlainState, length: int, room: int, period: int
) -> jxr.State:
    example = jax.tree.map(lambda x: jnp.zeros(x.shape[2:], x.dtype), plain.experience)
    state = buffer.init(example)
    if not length:
        return state
    oldest, held = _states.extent(plain, length)
    if length == room:  # Each step keeps its column, so a Vault can go on writing where it was.
        state = at_column(state, oldest % length, 0)
    row = jnp.arange(min(length, room), dtype=jnp.int32)
    steps = swapped(jax.tree.map(lambda x: x[:, (oldest + row) % length], plain.experience))
    where = jnp.broadcast_to(row[:, None] < held, (len(row), buffer.num_envs or 1))
    if _states.is_prioritised(buffer):
        return _prioritised.extend(buffer, state, steps, buffer.delay + 1, period, where)
    return buffer.extend(state, steps, where)


def _with_flashbaxs_priorities(
    buffer: jxr.Buffer, state: jxr.State, plain: _states.PlainState, tree: Any, period: int
) -> jxr.State:
    """Its tree has a leaf for every `period`-th column, which holds the item's mass."""
    envs, length = jax.tree.leaves(plain.experience)[0].shape[:2]
    if (items := tree.capacity // envs) != length // period or length % period:
        raise ValueError(
            f"This state has priorities for period={length // items}, but this buffer has "
            f"period={period}. Make it with that period. To leave the priorities behind, adopt "
            "TrajectoryBufferState(experience=state.experience, current_index=state.current_index, "
            "is_full=state.is_full)."
        )
    leaves = jnp.asarray(tree.nodes, jnp.float32)[2**tree.tree_depth - 1 :][: tree.capacity]
    age = jnp.arange(state.ring.length, dtype=jnp.int32)
    column = (jnp.asarray(plain.current_index, jnp.int32) - 1 - age) % length
    theirs = leaves.reshape(envs, items)[:, column // period]
    theirs = jnp.where((column % period == 0)[None], jnp.maximum(theirs, 0), 0)
    # An item that is not yet complete gets its mass when its last step comes.
    masses = jnp.where((age >= buffer.delay)[None], theirs, _masses(buffer, state))
    largest = jnp.float32(tree.max_recorded_priority) ** (1 / _prioritised.exponent_of(buffer))
    return _with_masses(buffer, state, masses)._replace(largest=largest)


def from_first_column(buffer: jxr.Buffer, state: jxr.State) -> Any:
    """To flashbax, a state that is not full holds the columns before `current_index`.

    One that was loaded into a larger buffer may begin at any column, so its steps are moved.
    """
    is_traced = isinstance(state.ring.head, jax.core.Tracer)
    if not is_traced and _begins_at_first_column(state).all():
        return state
    return for_each_of_stack(state, functools.partial(_moved, buffer))(state)


def _begins_at_first_column(state: jxr.State) -> Array:
    ring = state.ring
    return (ring.head == ring.size) | (ring.size == ring.length)


@functools.partial(jax.jit, static_argnums=0)
def _moved(buffer: jxr.Buffer, state: jxr.State) -> jxr.State:
    moved = buffer.extend(buffer.init(state.layout.value.spec.example()), *buffer.contents(state))
    if _states.is_prioritised(buffer):
        moved = _with_masses(buffer, moved, _masses(buffer, state))
    moved = type(state)(*moved._replace(dropped=state.dropped, largest=state.largest))
    stays = _begins_at_first_column(state).all()
    return jax.tree.map(lambda old, new: jnp.where(stays, old, new), state, moved)


def _masses(buffer: jxr.Buffer, state: jxr.State) -> Array:
    """`[envs, length]`, by age."""
    return _priorities(buffer, state).block(jnp.arange(state.ring.length, dtype=jnp.int32))["mass"]


def _with_masses(buffer: jxr.Buffer, state: jxr.State, masses: Array) -> jxr.State:
    ages = jnp.arange(state.ring.length, dtype=jnp.int32)
    return state._replace(sampler=_priorities(buffer, state).write(ages, {"mass": masses}))


def _priorities(buffer: jxr.Buffer, state: jxr.State) -> Saved:
    drawable = engine_of(buffer).parts.drawable(state)
    return buffer.sampler.saved(state.sampler, drawable)["priorities"]
