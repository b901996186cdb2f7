"""Rows of leaves, in a layout that every platform reads and writes in place.

A TPU tiles an array's last axis by 128, and copies an array whose shape or dtype does not suit
that. So rows lie side by side in lines of a multiple of 128 lanes. An image of bytes has four
lines to itself, which a TPU packs into one of words.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._ops import platform
from jaxreplay._ops.arrays import put, take
from jaxreplay._ops.dtypes import bits, from_bits
from jaxreplay._ops.lanes import decode, encode
from jaxreplay._ops.static import Static, static

TILE = 128
_SLACK = 9 / 8  # the most that a line may take, over what its rows need


class _Layout(NamedTuple):
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    width: int  # lanes per row


class Table(NamedTuple):
    """Indices may have any shape, and `NOWHERE` is never written."""

    lines: Array  # [lines, lanes]; [rows] if a row is one lane; [rows, 4, lanes] for images
    layout: Static[_Layout]

    @classmethod
    def empty(cls, rows: int, leaves: Sequence[Any]) -> "Table":
        """Zeros for `rows` of leaves with these shapes and dtypes."""
        likes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
        if len(likes) == 1 and likes[0].dtype.itemsize == 1:
            size, lanes = likes[0].size, -(-likes[0].size // (4 * TILE)) * TILE
            if 4 * lanes < 1.24 * size:
                return cls(jnp.zeros((rows, 4, lanes), jnp.uint8), static(_Layout(likes, size)))
        row = jax.eval_shape(lambda *x: encode(x, ()), *likes)
        (width,), shape = row.shape, (rows,)
        lengths = itertools.count(-(-width // TILE) * TILE, TILE)
        lanes = next(n for n in lengths if n <= n // width * width * _SLACK)
        lines = jnp.zeros(shape if width == 1 else (-(-rows // (lanes // width)), lanes), row.dtype)
        return cls(lines, static(_Layout(likes, width)))

    def read(self, index: Array) -> list[Array]:
        return self.decode(self.get(index))

    def write(self, index: Array, leaves: Sequence[Array]) -> "Table":
        return self.set(index, self.encode(leaves))

    def encode(self, leaves: Sequence[Array]) -> Array:
        """`[..., width]`: leaves as the rows that hold them."""
        lead = leaves[0].shape[: leaves[0].ndim - self.layout.value.leaves[0].ndim]
        return bits(leaves[0]).reshape(*lead, -1) if self.lines.ndim == 3 else encode(leaves, lead)

    def decode(self, rows: Array) -> list[Array]:
        likes = self.layout.value.leaves
        if self.lines.ndim == 3:
            return [from_bits(rows.reshape(rows.shape[:-1] + likes[0].shape), likes[0].dtype)]
        return decode(rows, likes)

    def get(self, index: Array) -> Array:
        return take_rows(self.lines, index, self.layout.value.width)

    def set(self, index: Array, rows: Array) -> "Table":
        lines, width = self.lines, self.layout.value.width
        if lines.ndim == 1:
            return self._replace(lines=put(lines, index, rows[..., 0]))

        def by_window(lines: Array, index: Array, rows: Array) -> Array:
            flat = lines.reshape(len(lines), -1)
            return put(flat, _place(flat, index, width), rows, width).reshape(lines.shape)

        def on_tpu(lines: Array, index: Array, rows: Array) -> Array:
            """There, a scatter of windows is a loop, but one of lines or of single lanes is not."""
            if (spare := math.prod(lines.shape[1:]) - width) < width:
                rows = jnp.pad(rows, [(0, 0)] * index.ndim + [(0, spare)])
                return put(lines, index, rows.reshape(index.shape + lines.shape[1:]))
            lane = lax.broadcasted_iota(jnp.int32, rows.shape, index.ndim)
            return put(lines, self.cell(index[..., None], lane), rows)

        lines = platform.choose(lines, index, rows, default=by_window, tpu=on_tpu)
        return self._replace(lines=lines)

    def cell(self, index: Array, lane: Array) -> tuple[Array, ...]:
        """Where in `lines` one lane of a row lies."""
        if self.lines.ndim == 1:
            return (index,)
        line, start = _place(self.lines, index, self.layout.value.width)
        return line, start + lane


def take_rows(lines: Array, index: Array, width: int) -> Array:
    """`[..., width]`, from `lines` that hold such rows side by side."""
    if lines.ndim == 1:
        return take(lines, index)[..., None]

    def by_window(lines: Array, index: Array) -> Array:
        flat = lines.reshape(len(lines), -1)
        return take(flat, _place(flat, index, width), width)

    def on_tpu(lines: Array, index: Array) -> Array:
        """Reads whole lines, and moves each row to the front by shifts of powers of 2."""
        per_line = math.prod(lines.shape[1:]) // width
        line, number = jnp.divmod(jnp.maximum(index, 0), per_line)
        rows = take(lines, line).reshape(*index.shape, -1)
        for bit in range((per_line - 1).bit_length()):
            moves = (number >> bit & 1 == 1)[..., None]
            rest = rows[..., width << bit :]
            rest = jnp.pad(rest, [(0, 0)] * index.ndim + [(0, width << bit)])
            rows = jnp.where(moves, rest, rows)
        return rows[..., :width]

    return platform.choose(lines, index, default=by_window, tpu=on_tpu)


def _place(lines: Array, index: Array, width: int) -> tuple[Array, Array]:
    """A row's line and first lane. A negative index gives one that is negative."""
    per_line = jnp.int32(lines.shape[1] // width)
    if lines.shape[1] < 2 * width:
        return index, jnp.zeros_like(index)
    line = jnp.where(index < 0, index, lax.div(index, per_line))
    return line, lax.rem(index, per_line) * width
