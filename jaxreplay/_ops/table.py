"""Rows of leaves, in a layout that every platform reads and writes in place.

A TPU tiles an array's last axis by 128, and copies an array whose shape or dtype does not suit
that. So rows lie side by side in blocks, and each block fills whole lines of 128 lanes. An image
of bytes is instead four lines of its own, which a TPU packs into one of words. A CPU or a GPU sees
either as an array of blocks, at no cost.

Several leaves may share a row, of which a *lane* is one entry. Floats stay floats, so that
gradients pass. All else is cut into pieces, which fill 32-bit lanes.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._ops import platform
from jaxreplay._ops.arrays import after, on_one_thread, put, take
from jaxreplay._ops.dtypes import (
    MOST,
    DType,
    Shaped,
    bits,
    from_bits,
    join,
)
from jaxreplay._ops.static import Static, static

TILE = 128
_SLACK = 9 / 8  # the most that a block may take, over what its rows need
_IMAGE_SLACK = 1.24
_SHORT = range(28, 76)  # the widths that a CPU reads faster in pairs


class _Layout(NamedTuple):
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    width: int  # lanes per row
    block: int  # lanes per block


class Table(NamedTuple):
    """Indices may have any shape, and `NOWHERE` is never written."""

    lines: Array  # [lines, TILE]; [rows] if a row is one lane; [rows, 4, lanes] for images
    layout: Static[_Layout]

    @classmethod
    def empty(cls, rows: int, leaves: Sequence[Shaped]) -> "Table":
        """Zeros for `rows` of leaves with these shapes and dtypes."""
        likes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
        if not likes[0].size:  # such a leaf has a table of its own, which holds nothing
            return cls(jnp.zeros(0, jnp.uint8), static(_Layout(likes, 0, 0)))
        if len(likes) == 1 and likes[0].dtype.itemsize == 1:
            size, lanes = likes[0].size, -(-likes[0].size // (4 * TILE)) * TILE
            if 4 * lanes < _IMAGE_SLACK * size:
                layout = _Layout(likes, size, 4 * lanes)
                return cls(jnp.zeros((rows, 4, lanes), jnp.uint8), static(layout))
        row = jax.eval_shape(lambda *x: encode(x, ()), *likes)
        if (width := row.size) == 1:
            return cls(jnp.zeros(rows, row.dtype), static(_Layout(likes, 1, 1)))
        sizes = itertools.count(-(-width // TILE) * TILE, TILE)
        block = next(n for n in sizes if n <= n // width * width * _SLACK)
        lines = -(-rows // (block // width)) * block // TILE
        return cls(jnp.zeros((lines, TILE), row.dtype), static(_Layout(likes, width, block)))

    def read(self, index: Array) -> list[Array]:
        return self._decode(self.get(index))

    def first(self, *shape: int) -> list[Array]:
        """The first rows, in this shape. XLA merges these slices into a later choice of rows.

        `read` is a gather, and XLA would compute all of that before it picked the rows.
        """
        _, width, block = self.layout.value
        if not width:
            return self._decode(jnp.zeros((*shape, 0)))
        rows = self.lines.reshape(-1, block)[:, : block // width * width].reshape(-1, width)
        return self._decode(rows[: math.prod(shape)].reshape(*shape, width))

    def write(self, index: Array, leaves: Sequence[Array]) -> "Table":
        return self.set(index, self.encode(leaves))

    def encode(self, leaves: Sequence[Array]) -> Array:
        """`[..., width]`: leaves as the rows that hold them."""
        lead = leaves[0].shape[: leaves[0].ndim - self.layout.value.leaves[0].ndim]
        if not self.layout.value.width:
            return jnp.zeros((*lead, 0), jnp.uint8)
        return bits(leaves[0]).reshape(*lead, -1) if self.lines.ndim == 3 else encode(leaves, lead)

    def get(self, index: Array) -> Array:
        if not self.layout.value.width:
            return jnp.zeros((*index.shape, 0), jnp.uint8)
        if self.lines.ndim == 1:
            return take(self.lines, index)[..., None]
        leaves, width, block = self.layout.value
        return take_rows(self.lines, index, width, block, len(leaves) > 1)

    def set(self, index: Array, rows: Array) -> "Table":
        if not self.layout.value.width:
            return self
        if self.lines.ndim == 1:
            return self._replace(lines=put(self.lines, index, rows[..., 0]))
        _, width, block = self.layout.value
        variants = {"default": _put_on_cpu, "gpu": _put_windows, "tpu": _put_on_tpu}
        sized = {name: functools.partial(x, width, block) for name, x in variants.items()}
        return self._replace(lines=platform.choose(self.lines, index, rows, **sized))

    def cell(self, index: Array, lane: Array) -> tuple[Array, ...]:
        """Where in `lines` one lane of a row lies. Not for images."""
        if self.lines.ndim == 1:
            return (index,)
        _, width, block = self.layout.value
        return _cell(index, lane, width, block)

    def _decode(self, rows: Array) -> list[Array]:
        lead, likes = rows.shape[:-1], self.layout.value.leaves
        if not rows.shape[-1]:
            return [jnp.zeros(lead + likes[0].shape, likes[0].dtype)]
        if self.lines.ndim == 3:
            return [from_bits(rows.reshape(lead + likes[0].shape), likes[0].dtype)]
        return decode(rows, likes)


def _put_windows(width: int, block: int, lines: Array, index: Array, rows: Array) -> Array:
    """The plain way to write rows."""
    blocks = put(lines.reshape(-1, block), _place(index, width, block), rows, width)
    return blocks.reshape(lines.shape)


def _put_on_cpu(width: int, block: int, lines: Array, index: Array, rows: Array) -> Array:
    if lines.size > MOST or lines.ndim == 3:
        return _put_windows(width, block, lines, index, rows)
    return put(lines.ravel(), _start(index, width, block), rows, width).reshape(lines.shape)


def _put_on_tpu(width: int, block: int, lines: Array, index: Array, rows: Array) -> Array:
    """There, a scatter of windows is a loop, but one of lines or of single lanes is not."""
    if block < 2 * width:
        at = _lines_of(lines, index, block)
        rows = jnp.pad(rows, [(0, 0)] * index.ndim + [(0, block - width)])
        return put(lines, at, rows.reshape(at.shape + lines.shape[1:]))
    lane = lax.broadcasted_iota(jnp.int32, rows.shape, index.ndim)
    return put(lines, _cell(index[..., None], lane, width, block), rows)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))  # traced once for each shape
def take_rows(lines: Array, index: Array, width: int, block: int, is_shared: bool = False) -> Array:
    """`[..., width]`, from `lines` whose blocks hold such rows side by side.

    A row that `is_shared` by several leaves is copied out before it is taken apart. Any other is
    read by the kernel that uses it.
    """
    on_cpu = _take_shared_on_cpu if is_shared and lines.size <= MOST else _take_windows
    variants = {"default": on_cpu, "gpu": _take_windows, "tpu": _take_on_tpu}
    sized = {name: functools.partial(x, width, block) for name, x in variants.items()}
    return platform.choose(lines, index, **sized)


def _take_windows(width: int, block: int, lines: Array, index: Array) -> Array:
    """The plain way to read rows."""
    return take(lines.reshape(-1, block), _place(index, width, block), width)


def _take_shared_on_cpu(width: int, block: int, lines: Array, index: Array) -> Array:
    # Without `after`, XLA would work out a row's start again for each of its lanes.
    start = after(_start(jnp.maximum(index, 0), width, block))
    if width not in _SHORT:
        return on_one_thread(take(lines.ravel(), start, width))
    # XLA copies a short window one lane at a time, but a run of pairs as vectors. That gains
    # more than `on_one_thread`, which would undo it: two fifths of the row "Uniform cycle".
    pairs = take(lines.reshape(-1, 2), start >> 1, (width + 1) // 2)
    rows = pairs.reshape(*index.shape, width + width % 2)
    if width % 2:  # every other row starts in the middle of a pair
        return jnp.where((start & 1 == 1)[..., None], rows[..., 1:], rows[..., :-1])
    return rows


def _take_on_tpu(width: int, block: int, lines: Array, index: Array) -> Array:
    """Reads whole blocks, and moves each row to the front by shifts of powers of 2."""
    number, place = jnp.divmod(jnp.maximum(index, 0), block // width)
    rows = take(lines, _lines_of(lines, number, block)).reshape(*index.shape, block)
    for bit in range((block // width - 1).bit_length()):
        rest = jnp.pad(rows[..., width << bit :], [(0, 0)] * index.ndim + [(0, width << bit)])
        rows = jnp.where((place >> bit & 1 == 1)[..., None], rest, rows)
    return rows[..., :width]


def _cell(index: Array, lane: Array, width: int, block: int) -> tuple[Array, Array]:
    number, start = _place(index, width, block)
    line, lane = jnp.divmod(start + lane, TILE)
    return jnp.where(index < 0, index, number * (block // TILE) + line), lane


def _place(index: Array, width: int, block: int) -> tuple[Array, Array]:
    """A row's block and its first lane there. A negative index gives a negative block."""
    if block < 2 * width:
        return index, jnp.zeros_like(index)
    per_block = jnp.int32(block // width)
    return jnp.where(index < 0, index, lax.div(index, per_block)), lax.rem(index, per_block) * width


def _start(index: Array, width: int, block: int) -> Array:
    """A row's first lane, counted through all lines. A negative index gives a negative one."""
    if not block % width:
        return index * width
    number, lane = _place(index, width, block)
    return jnp.where(index < 0, index, number * block + lane)


def _lines_of(lines: Array, number: Array, block: int) -> Array:
    """The indices into `lines` of some blocks; negative for a negative one."""
    if (count := block // math.prod(lines.shape[1:])) == 1:
        return number
    within = lax.broadcasted_iota(jnp.int32, (*number.shape, count), number.ndim)
    return number[..., None] * count + within


_WIDEST = {1: 32, 2: 16, 3: 8, 4: 8}  # the bits of a piece, by how many pieces share a lane


def lane_dtype(dtype: DType) -> Any:
    """Leaves can share a row if this is equal. Those with uint32 lanes can also join float32."""
    return jnp.finfo(dtype).dtype if jnp.issubdtype(dtype, jnp.inexact) else np.dtype(np.uint32)


def _groups(leaves: Sequence[Shaped]) -> dict[int, list[int]]:
    """The leaves' positions in the list, grouped by how many of their pieces share a lane.

    In a row of floats, other leaves go as bytes, three to a lane, as a float32 holds 24 exact bits.
    """
    floats = [jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in leaves]
    groups: dict[int, list[int]] = {}
    for number, (leaf, is_float) in enumerate(zip(leaves, floats, strict=True)):
        share = 1 if is_float else 3 if any(floats) else max(4 // leaf.dtype.itemsize, 1)
        groups.setdefault(share, []).append(number)
    return groups


def _is_lane(leaves: Sequence[Shaped], count: int) -> bool:
    """Whether a row is a single number. Such rows need no packing, whatever their dtype."""
    (leaf, *rest) = leaves
    return not rest and leaf.size == count and leaf.dtype.kind != "c"


def encode(leaves: Sequence[Array], lead: tuple[int, ...]) -> Array:
    if _is_lane(leaves, math.prod(lead)):
        return leaves[0].reshape(*lead, 1)
    lanes = []
    for share, numbers in _groups(leaves).items():
        pieces = [bits(leaves[number], _WIDEST[share], keep_floats=True) for number in numbers]
        flat = join([x.reshape(*lead, -1) for x in pieces])
        if share > 1:
            # Each lane takes its pieces from far apart, so that packing is a few whole-vector ORs.
            flat = jnp.pad(flat, [(0, 0)] * len(lead) + [(0, -flat.shape[-1] % share)])
            flat, *rest = (x.astype(jnp.uint32) for x in jnp.split(flat, share, -1))
            for place, part in enumerate(rest, 1):
                flat |= part << _WIDEST[share] * place
        lanes.append(flat.astype(jnp.float32) if share == 3 else flat)
    return join(lanes)


def decode(rows: Array, likes: Sequence[jax.ShapeDtypeStruct]) -> list[Array]:
    lead, leaves = rows.shape[:-1], {}
    if _is_lane(likes, 1):
        return [rows.reshape(lead + likes[0].shape)]
    for share, numbers in _groups(likes).items():
        pieces = [_piece_shape(likes[number], share) for number in numbers]
        lanes = -(-sum(map(math.prod, pieces)) // share)
        flat, rows = rows[..., :lanes], rows[..., lanes:]
        if share > 1:
            shift = lax.broadcasted_iota(jnp.uint32, (*lead, share, lanes), len(lead))
            flat = flat.astype(jnp.uint32)[..., None, :] >> shift * _WIDEST[share]
            flat = flat.astype(f"uint{_WIDEST[share]}").reshape(*lead, share * lanes)
        for number, shape in zip(numbers, pieces, strict=True):
            part, flat = flat[..., : math.prod(shape)], flat[..., math.prod(shape) :]
            leaves[number] = from_bits(part.reshape(lead + shape), likes[number].dtype)
    return [leaves[number] for number in range(len(likes))]


@functools.cache
def _piece_shape(like: jax.ShapeDtypeStruct, share: int) -> tuple[int, ...]:
    return jax.eval_shape(lambda leaf: bits(leaf, _WIDEST[share], keep_floats=True), like).shape
