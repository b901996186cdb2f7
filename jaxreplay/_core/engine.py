"""How a call reaches the function that does its work for one shard."""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any

from jaxreplay._core import writing
from jaxreplay._core.index import Index
from jaxreplay._core.parts import Parts
from jaxreplay._core.state import State
from jaxreplay._core.types import PyTree
from jaxreplay._ops.compat import without_explicit_axes


class Split(enum.Enum):
    """How an argument or a result is divided among the shards. A `State` always is."""

    NOT = enum.auto()  # the same on every shard
    ENV = enum.auto()  # [num_envs, ...]
    TIME_ENV = enum.auto()  # [time, num_envs, ...]


@dataclasses.dataclass(frozen=True)
class Engine:
    """Runs `function(parts, state, *arguments)` on a buffer of one shard."""

    parts: Parts

    def init(self, example: PyTree) -> State:
        return without_explicit_axes(writing.init, self.parts, example)

    def run(
        self,
        function: Callable[..., Any],
        state: State,
        *arguments: Any,
        split: Split = Split.NOT,
        out: Any = Split.NOT,
        shared: tuple[Any, ...] = (),
    ) -> Any:
        """Arguments are `split` alike, and `shared` ones follow them whole.

        `out` is `State`, a `Split` or a tuple of those.
        """
        self.parts.check(state)
        return without_explicit_axes(function, self.parts, state, *arguments, *shared)

    def draw(
        self, function: Callable[..., Any], state: State, *arguments: Any, shape: tuple[int, ...]
    ) -> Any:
        """For a function that takes a key first, and returns a batch of this shape."""
        return self.run(functools.partial(function, shape=shape), state, *arguments)

    def at(
        self,
        function: Callable[..., Any],
        state: State,
        index: Index,
        *rows: Any,
        writes: bool,
        shared: tuple[Any, ...] = (),
    ) -> Any:
        """For a function of an index and `rows` like it. It `writes` a state, or returns rows."""
        return self.run(function, state, index, *rows, *shared)


@functools.singledispatch
def engine_of(buffer: Any) -> Engine:
    raise TypeError(f"buffer must be a jaxreplay.Buffer or Sharded, got a {type(buffer).__name__}.")
