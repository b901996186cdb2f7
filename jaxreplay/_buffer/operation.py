"""An operation is declared once, and `Buffer`, `Sharded` and `Stateful` all run it from that.

A buffer's *engine* takes a call to the function that does its work for one shard.
"""

import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay._buffer.parts import Parts
from jaxreplay._ops.compat import without_explicit_axes
from jaxreplay._ring import checks
from jaxreplay._ring.spec import Spec
from jaxreplay._ring.state import State
from jaxreplay._ring.types import PyTree


class Split(enum.Enum):
    """How an argument or a result is divided among the shards. A `State` always is."""

    NOT = enum.auto()  # the same on every shard
    ENV = enum.auto()  # [num_envs, ...]
    TIME_ENV = enum.auto()  # [time, num_envs, ...]
    ROWS = enum.auto()  # an index, and arrays shaped like it; results are shaped like it too
    DRAWN = enum.auto()  # a key, with which each shard draws its share of a batch


class Call(NamedTuple):
    """What an engine needs to know of a function, to run it on any number of shards."""

    function: Callable[..., Any]  # (parts, state, *arguments, **static), for one shard
    takes: Split  # how the arguments are divided
    gives: Any  # how the results are joined: `State`, a `Split` or a tuple of those
    undivided: int  # how many of the last arguments every shard gets undivided
    static: dict[str, Any]
    drawn: tuple[int, ...] | None = None  # of the index, if it takes one


@dataclasses.dataclass(frozen=True)
class Engine:
    """Runs calls on a buffer of one shard."""

    parts: Parts

    def init(self, function: Callable[[Parts, PyTree], State], example: PyTree) -> State:
        return without_explicit_axes(function, self.parts, example)

    def run(self, call: Call, state: State, *arguments: Any) -> Any:
        self.parts.check(state)
        function = functools.partial(call.function, **call.static)
        return without_explicit_axes(function, self.parts, state, *arguments)


@functools.singledispatch
def engine_of(buffer: Any) -> Engine:
    fix = " Pass its .buffer." if hasattr(buffer, "buffer") else ""
    raise TypeError(
        f"buffer must be a jaxreplay.Buffer or Sharded, got a {type(buffer).__name__}.{fix}"
    )


# An argument is checked by its name. One that is not listed is only copied.
_STEPS = {"step": "step", "steps": "step", "values": "values"}  # and what an error calls it
_CHECKS: dict[str, Callable[[Any], Any]] = {
    "index": checks.index,
    "where": checks.flags,
    **dict.fromkeys(("priority", "min_size", "time"), checks.amounts),
    **dict.fromkeys(("position", "env"), checks.places),
}


@dataclasses.dataclass(eq=False)
class Operation:
    """Call it as `operation(buffer, state, *arguments, **static)`. It is compiled by `jit`.

    Attributes:
        function: `(parts, state, *arguments, **static)`, for one shard. Its keyword-only
            parameters are static. A `key` has no rows, so beside an index it comes last.
        takes: How the arguments are divided among the shards.
        gives: How the shards' results are joined: `State`, a `Split` or a tuple of those.
        changes: Parts that replace the buffer's own while it runs. A call may pass more.
        finish: `(result, *arguments) -> result`, for what needs all shards' results.
    """

    function: Callable[..., Any]
    takes: Split = Split.NOT
    gives: Any = Split.NOT
    changes: dict[str, Any] = dataclasses.field(default_factory=dict)
    finish: Callable[..., Any] = lambda result, *_: result

    def __post_init__(self) -> None:
        signature = inspect.getfullargspec(self.function)
        self.names = signature.args[2:]
        self.writes = State in jax.tree.leaves(self.gives)
        run: Any = functools.partial(self._run)
        run.__name__ = self.function.__name__  # for JAX's errors and profiles
        self._compiled = jax.jit(run, static_argnames=["drawn", *signature.kwonlyargs])

    def __call__(
        self, buffer: Any, state: State, *arguments: Any, changes: Any = None, **static: Any
    ) -> Any:
        checks.instance("state", state, State, "what init or add returned")
        if self.takes is Split.ROWS and (drawn := getattr(arguments[0], "drawn", None)):
            static["drawn"] = drawn  # it would be lost on the way into `jit`
        arguments = self.checked(state.layout.value.spec, arguments)
        return self._compiled(buffer, state, arguments, changes or {}, **static)

    def checked(self, spec: Spec, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """The arguments, checked and copied, so that the caller may reuse its own at once."""
        named = {
            name: value if name in _STEPS else _CHECKS.get(name, checks.detached)(value)
            for name, value in zip(self.names, arguments, strict=True)
        }
        for name in named.keys() & _STEPS:
            named[name] = spec.converted(named[name], named["where"], _STEPS[name])
        return tuple(named.values())

    def _run(self, buffer: Any, state: State, arguments: Any, changes: Any, **static: Any) -> Any:
        engine, drawn = engine_of(buffer), static.pop("drawn", None)
        parts = dataclasses.replace(engine.parts, **self.changes, **changes)
        parts.check_view()
        call = Call(self.function, self.takes, self.gives, self.names.count("key"), static, drawn)
        result = dataclasses.replace(engine, parts=parts).run(call, state, *as_arrays(arguments))
        return self.finish(result, *arguments)


def operation(**declaration: Any) -> Callable[[Callable[..., Any]], Operation]:
    return lambda function: Operation(function, **declaration)


def as_arrays(tree: Any) -> Any:
    """`jit` turns numbers into arrays, but not under `jax.disable_jit`."""
    return jax.tree.map(jnp.asarray, tree)
