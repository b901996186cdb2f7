"""The types of states, and their steps as flashbax keeps them: `[add_batch_size, time, ...]`.

A *plain* state is anything else with `experience`, `current_index` and `is_full`.
"""

import abc
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as jxr
from jaxreplay._diagnose.find_copies import EXPERIENCE_SCOPE
from jaxreplay._ops.compat import current_trace
from jaxreplay._ops.dtypes import Counter, Structure
from jaxreplay._ring.names import named_leaves
from jaxreplay._ring.ring import Ring
from jaxreplay._ring.types import Array, PyTree
from jaxreplay._storage.dense import Dense
from jaxreplay.flashbax._records import Experience, Record

FIELDS = "experience", "current_index", "is_full"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PlainState(Record):
    """Steps in arrays `[add_batch_size, time, ...]`, which stay as they were given."""

    experience: PyTree
    current_index: Any
    is_full: Any


class _Fields(Mapping[str, Any]):
    """What `vars(state)` gives. A value is read only when asked for, as `experience` is a copy."""

    def __init__(self, state: "TrajectoryBufferState[Any]") -> None:
        self._state = state

    def __getitem__(self, name: str) -> Any:
        if name not in self._state._shown:
            raise KeyError(name)
        return getattr(self._state, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._state._shown)

    def __len__(self) -> int:
        return len(self._state._shown)

    def __repr__(self) -> str:
        return repr(list(self))


class _Lent(NamedTuple):
    """The copy that `state.experience` gave, which is kept until the state's next call."""

    trace: object
    experience: PyTree
    leaves: list[Array]
    structure: Structure

    def check_unchanged(self) -> None:
        leaves, structure = jax.tree.flatten(self.experience)
        if structure != self.structure or any(map(operator.is_not, leaves, self.leaves)):
            raise TypeError(
                "state.experience was assigned into, but it is a copy, so the state has not "
                "changed. To keep the change, write state = state.replace(experience="
                "state.experience), or use buffer.buffer.rewrite for a prioritised state. To "
                "change only your own copy, first make one with jax.tree.map."
            )


class TrajectoryBufferState(jxr.State, Generic[Experience], metaclass=abc.ABCMeta):
    """A `jaxreplay.State` that can also be read as flashbax's is, even as a stack from `vmap`.

    Called with `experience=`, `current_index=` and `is_full=`, it returns a plain state.
    """

    _lent: "_Lent | None" = None
    buffer: ClassVar[jxr.Buffer]  # each buffer has a subclass, so that a state needs no more fields
    _shown: ClassVar[tuple[str, ...]] = FIELDS

    def __new__(cls, *parts: Any, **fields: Any) -> Any:
        # A named tuple is rebuilt by position, but Flax uses the names of its own fields.
        if len(parts) == len(cls._fields):
            return tuple.__new__(cls, parts)
        if fields.keys() == set(cls._fields):
            return super().__new__(cls, **fields)
        if parts or fields.keys() != set(FIELDS):
            raise TypeError(
                "Only a uniform buffer's state can be built from arrays, with the keywords "
                f"experience, current_index and is_full; got {list(fields) or 'no keywords'}. For "
                "a prioritised buffer or a queue, build such a state and pass it to its adopt."
            )
        return PlainState(**fields)

    @property
    def experience(self) -> Experience:
        """All steps, `[add_batch_size, max_length_time_axis, ...]`. Outside `jit` it is a copy."""
        if isinstance(self.ring.head, jax.ShapeDtypeStruct):
            return jax.eval_shape(read, self)
        if self._lent is None or self._lent.trace != current_trace():
            experience = read(self)
            self._lent = _Lent(current_trace(), experience, *jax.tree.flatten(experience))
        return self._lent.experience

    @property
    def current_index(self) -> Array:
        return self.ring.head[..., 0]

    @property
    def is_full(self) -> Array:
        return (self.ring.size == self.ring.length).any(-1)

    @property
    def read_index(self) -> Array:
        return (self.ring.head - self.ring.size)[..., 0] % self.ring.length

    write_index = current_index

    @property
    def __dict__(self) -> Any:  # type: ignore[override]
        return _Fields(self)

    def __getitem__(self, key: Any) -> Any:
        return _Fields(self)[key] if isinstance(key, str) else tuple.__getitem__(self, key)

    def replace(self, **fields: Any) -> Self:
        """Returns the state with another `experience`, `current_index` or `is_full`."""
        if others := [name for name in fields if name not in FIELDS]:
            raise TypeError(
                f"replace takes experience, current_index and is_full, got {', '.join(others)}. "
                "To empty a queue, call its init again."
            )
        if "experience" in fields:
            fields["experience"], self._lent = _fitting(self, fields["experience"]), None
        if "current_index" in fields:
            check_index(fields["current_index"], self.ring.length)
        for name, dtype in ("current_index", jnp.int32), ("is_full", bool):
            if name in fields:
                fields[name] = _for_each_state(self, name, jnp.asarray(fields[name], dtype))
        return replace(self.buffer, self, fields)

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, (self.buffer, jxr.State(*self._parts()))

    def _parts(self) -> tuple[Any, ...]:
        """Every call takes a state apart here, also under `jit`. So an assignment is noticed."""
        if self._lent is not None:
            self._lent.check_unchanged()
            self._lent = None
        return tuple(self)


TrajectoryBufferState.register(PlainState)

# A pickle of a queue's state cannot be told from one of a buffer of items, so they share a type.
TrajectoryQueueState = TrajectoryBufferState


class PrioritisedTrajectoryBufferState(TrajectoryBufferState[Experience]):
    """The state of a buffer that draws by priority."""

    _shown = (*FIELDS, "running_index")

    @property
    def running_index(self) -> Array:
        """How many steps each ring has been given. Without x64 it overflows at 2**31."""
        low, high = (x[..., 0].astype(jnp.result_type(int)) for x in self.ring.clock)
        return low + (high << 32) if low.dtype.itemsize == 8 else low

    @property
    def sum_tree_state(self) -> NoReturn:
        raise AttributeError(f"This state has no sum_tree_state. {INSTEAD_OF_THE_TREE}")

    def replace(self, **fields: Any) -> NoReturn:
        raise TypeError(
            "A prioritised state has no replace, because its priorities would no longer match its "
            "steps. Use init to empty it, buffer.buffer.rewrite to change steps, or "
            "buffer.adopt(TrajectoryBufferState(experience=..., current_index=..., is_full=...)) "
            "to fill a new one."
        )


INSTEAD_OF_THE_TREE = (
    'Read priorities with buffer.buffer.inspect(state, sample.indices)["priority"], and the '
    "largest so far with buffer.buffer.stats(state).max_priority. Both are before the exponent."
)


def _adopt(buffer: jxr.Buffer, state: jxr.State) -> Any:
    """Pickles name this function, so its name and arguments must stay."""
    return _state_type(buffer)(*state)


with_attributes = _adopt


@functools.cache
def _state_type(buffer: jxr.Buffer) -> Any:
    base = PrioritisedTrajectoryBufferState if is_prioritised(buffer) else TrajectoryBufferState
    kind: Any = abc.ABCMeta(
        base.__name__, (base,), {"buffer": buffer, "__module__": base.__module__}
    )
    keys = tuple(map(jax.tree_util.GetAttrKey, kind._fields))
    jax.tree_util.register_pytree_with_keys(
        kind,
        lambda state: (zip(keys, state._parts(), strict=True), None),
        lambda _, parts: tuple.__new__(kind, parts),
        lambda state: (state._parts(), None),
    )
    return kind


def is_prioritised(buffer: jxr.Buffer) -> bool:
    return isinstance(buffer.sampler, jxr.Prioritized)


def is_plain(state: Any) -> bool:
    return not isinstance(state, jxr.State) and all(hasattr(state, name) for name in FIELDS)


def own(state: Any, call: str) -> jxr.State:
    """The state, if it is one that a buffer made."""
    if isinstance(state, jxr.State):
        return state
    if is_plain(state):
        raise TypeError(
            f"{call} cannot take a plain state, such as Vault.read returns; only a uniform "
            "buffer's sample and can_sample can. Copy it into a buffer that has room for its "
            "steps first: state = buffer.adopt(state)."
        )
    raise TypeError(f"state must be what init or add returned, got a {type(state).__name__}.")


def buffer_of(state: jxr.State, default: jxr.Buffer | None) -> jxr.Buffer:
    """The buffer that made a state, or `default` for one from `jaxreplay.load`."""
    buffer = getattr(state, "buffer", default)
    if buffer is None:
        raise TypeError(
            "This state does not say which buffer made it, as after jaxreplay.load. Pass "
            "buffer.adopt(state) in its place."
        )
    return buffer


def check_index(index: Any, length: int) -> None:
    """A traced `current_index` can only be checked for its dtype."""
    if not jnp.issubdtype(dtype := jnp.result_type(index), jnp.integer):
        raise TypeError(f"current_index must be a whole number, got {dtype}. Cast it to int.")
    if isinstance(index, jax.core.Tracer):
        return
    if np.min(index) < 0 or np.max(index) > length:
        raise ValueError(
            f"current_index must be from 0 to the length of the time axis, {length}; got {index}."
        )


def _for_each_state(state: jxr.State, name: str, value: Array) -> Array:
    stack = stack_of(state)
    if value.shape not in ((), stack):
        raise ValueError(f"The new {name} must have the shape {stack}, got {value.shape}.")
    return jnp.broadcast_to(value, stack)


def _fitting(state: jxr.State, experience: PyTree) -> PyTree:
    spec = state.layout.value.spec
    experience = spec.converted(experience, root="experience")
    lead = *stack_of(state), *rings_of(state)
    given, stored = named_leaves(experience, "experience"), named_leaves(spec.step, "experience")
    for name in [*stored, *given]:
        wanted = (*lead, *stored[name].shape) if name in stored else "no such leaf"
        got = given[name].shape if name in given else "no such leaf"
        if wanted != got:
            raise ValueError(
                f"replace keeps a state's leaves and their shapes, but for {name} it has {wanted} "
                f"and got {got}. For other steps, build TrajectoryBufferState(experience=..., "
                "current_index=..., is_full=...), which a uniform buffer can sample or adopt."
            )
    return experience


def checked(state: Any) -> tuple[PlainState, tuple[int, int]]:
    """The state as a pytree, with how many rings it has and their length."""
    state = PlainState(state.experience, state.current_index, state.is_full)
    if np.ndim(state.current_index) or np.ndim(state.is_full):
        raise ValueError(
            "This state's current_index and is_full are not both scalars. If it is a stack of "
            "states, make the call under jax.vmap or jax.pmap."
        )
    leads = {np.shape(leaf)[:2] for leaf in jax.tree.leaves(state.experience)}
    lead = min(leads, default=())
    if len(leads) != 1 or len(lead) != 2 or not lead[0]:
        raise ValueError(
            "A state's experience needs leaves that all start with the axes [add_batch_size, "
            f"time], but they start with {' or '.join(map(str, sorted(leads))) or 'none'}."
        )
    check_index(state.current_index, lead[1])
    return state, lead


def extent(state: PlainState, length: int) -> tuple[Array, Array]:
    """The column of each ring's oldest step, and how many steps a ring holds."""
    index = jnp.clip(jnp.asarray(state.current_index, jnp.int32), 0, length)
    is_full = jnp.asarray(state.is_full, bool)
    return jnp.where(is_full, index, 0), jnp.where(is_full, length, index)


def take(experience: PyTree, env: Array, column: Array) -> PyTree:
    """Outside `jit`, NumPy's arrays are read where they lie, so only these steps are copied."""

    def rows(leaf: Any) -> Array:
        if isinstance(leaf, jax.Array) or isinstance(column, jax.core.Tracer):
            return jnp.asarray(leaf)[env, column]
        return jnp.asarray(leaf[np.asarray(env), np.asarray(column)])

    return jax.tree.map(rows, experience)


def rings_of(state: jxr.State) -> tuple[int, int]:
    """How many rings a state has, and their length."""
    return state.ring.head.shape[-1], state.ring.length


def stack_of(state: jxr.State) -> tuple[int, ...]:
    """The leading axes that `vmap` or `pmap` gave a state."""
    return state.ring.head.shape[:-1]


def swapped(steps: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), steps)


def at_column(state: jxr.State, head: Array | int, size: Array | int) -> jxr.State:
    """The state, with every ring holding the `size` steps before the column `head`."""
    envs, length = rings_of(state)
    heads, sizes = (jnp.full(envs, x, jnp.int32) for x in (head, size))
    # A checkpoint derives the head from the clock, and no ring holds more than it was given.
    clock = Counter.zeros(envs).plus(jnp.where(heads < sizes, heads + length, heads))
    ring = Ring.empty(envs, length, False)._replace(head=heads, size=sizes, clock=clock)
    return state._replace(ring=ring)


@jax.jit
def read(state: jxr.State) -> PyTree:
    with jax.named_scope(EXPERIENCE_SCOPE):
        return for_each_of_stack(state, _read)(state)


@functools.partial(jax.jit, static_argnums=0)
def replace(buffer: jxr.Buffer, state: jxr.State, fields: dict[str, Any]) -> jxr.State:
    return for_each_of_stack(state, functools.partial(_replace, buffer))(state, fields)


def for_each_of_stack(state: jxr.State, function: Callable[..., Any]) -> Callable[..., Any]:
    for _ in stack_of(state):
        function = jax.vmap(function)
    return function


def _read(state: jxr.State) -> PyTree:
    return state.layout.value.spec.unpack(Dense().everything(state.storage, state.ring))


def _replace(buffer: jxr.Buffer, state: jxr.State, fields: dict[str, Any]) -> jxr.State:
    if "experience" in fields:
        written = buffer.extend(at_column(state, 0, 0), swapped(fields["experience"]))
        state = state._replace(storage=written.storage)
    if not fields.keys() - {"experience"}:
        return state
    ring = state.ring
    head = jnp.clip(fields.get("current_index", ring.head[0]), 0, ring.length)
    is_full = fields.get("is_full", ring.size[0] == ring.length)
    return at_column(state, head % ring.length, jnp.where(is_full, ring.length, head))
