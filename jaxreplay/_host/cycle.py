"""The program that makes the waiting writes and then draws a batch, all in one call to JAX."""

import functools
import struct
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._buffer.buffer import Buffer
from jaxreplay._buffer.methods import draw
from jaxreplay._buffer.sharded import Sharded
from jaxreplay._host.records import Group
from jaxreplay._ops import inline
from jaxreplay._ops.compat import small_program_options
from jaxreplay._ring.state import State
from jaxreplay._ring.types import Array, Batch, PyTree

_TAIL = struct.Struct("=QfI")  # the last four words: a key, beta, and the 1 that `inline` needs
NO_DRAW = _TAIL.pack(0, 0, 1)


class Kind(NamedTuple):
    """What a draw's program is compiled for."""

    shape: tuple[int, ...]
    has_beta: bool
    overrides: Any  # their structure


_kind = functools.lru_cache(16)(Kind)


class Request(NamedTuple):
    """A draw, as it is passed to its program."""

    kind: Kind
    tail: bytes
    overrides: dict[str, Any]  # a view or a sampler, for this call

    @classmethod
    def of(
        cls, key: int, shape: tuple[int, ...], beta: Any, overrides: dict[str, Any]
    ) -> "Request":
        kind = _kind(shape, beta is not None, jax.tree.structure(overrides) if overrides else None)
        tail = _TAIL.pack(key, 0 if beta is None else beta, 1)
        return tuple.__new__(cls, (kind, tail, overrides))  # quicker than `cls(...)`


class Cycle(NamedTuple):
    """`structure` is the state's, which travels as a list of leaves because that is quicker."""

    buffer: Buffer | Sharded
    structure: Any
    groups: tuple[Group, ...]
    kind: Kind | None

    def program(self, platform: str, is_small: bool, may_block: bool) -> Any:
        """`(leaves, words, large, overrides) -> (leaves, batch)`. If it writes, it donates."""
        options = small_program_options(platform) if is_small else None
        is_inline = bool(options) and may_block and isinstance(self.buffer, Buffer)
        run, donated = functools.partial(self._cycle, is_inline), (0,) if self.groups else ()
        return jax.jit(run, donate_argnums=donated, compiler_options=options)

    def _cycle(
        self, is_inline: bool, leaves: list[Array], words: Array, large: Any, overrides: PyTree
    ) -> tuple[list[Array] | None, Batch | None]:
        state, write = (
            self.structure.unflatten(leaves),
            functools.partial(self._write, words, large),
        )

        def sample() -> Batch:
            assert self.kind
            beta = lax.bitcast_convert_type(words[-2], jnp.float32) if self.kind.has_beta else None
            return draw(self.buffer, state, words[-4:-2], self.kind.shape, beta, overrides)

        if is_inline:
            one = inline.undispatched(words[-1])
            state = inline.changed(one, write, state) if self.groups else state
            batch = inline.made(one, sample) if self.kind else None
        else:
            state = write(state)
            batch = sample() if self.kind else None
        return jax.tree.leaves(state) if self.groups else None, batch

    def _write(self, words: Array, large: Any, state: State) -> State:
        for (form, rows), arrays in zip(self.groups, large, strict=True):
            mine, words = words[: rows * form.width], words[rows * form.width :]
            arguments = form.unpack(mine.reshape(rows, form.width), arrays)
            if len(arguments) == 4:  # each add names its own rings
                state = lax.scan(self._add_to, state, arguments)[0]
            elif form.is_add:
                steps, priority, where = arguments
                state = self.buffer.extend(state, steps, where, priority=priority)
            else:
                arguments = jax.tree.map(lambda x: x[0], arguments)
                state = self.buffer.update_priorities(state, *arguments)
        return state

    def _add_to(self, state: State, arguments: Any) -> tuple[State, None]:
        step, priority, where, env = arguments
        return self.buffer.add(state, step, where, priority=priority, env=env), None
