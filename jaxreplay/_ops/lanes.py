"""Leaves as one row of lanes, and back.

Floats stay floats, so that gradients pass. All else is packed into 32-bit words.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._ops.dtypes import bits, from_bits, join

_PIECE_BITS = {2: 16, 3: 8, 4: 8}


def lane_dtype(dtype: Any) -> Any:
    """Leaves for which this is equal can share a row. Those of words can also join float32."""
    return jnp.finfo(dtype).dtype if jnp.issubdtype(dtype, jnp.inexact) else np.dtype(np.uint32)


def _groups(leaves: Sequence[Any]) -> dict[int, list[int]]:
    """The numbers of the leaves, by how many of their pieces share a lane.

    Among floats, other leaves go as bytes, three to a lane: a float32 counts exactly up to 2^24.
    """
    floats = [jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in leaves]
    groups: dict[int, list[int]] = {}
    for number, (leaf, is_float) in enumerate(zip(leaves, floats, strict=True)):
        share = 1 if is_float else 3 if any(floats) else max(4 // leaf.dtype.itemsize, 1)
        groups.setdefault(share, []).append(number)
    return groups


def _pieces(leaf: Array, share: int) -> Array:
    if jnp.iscomplexobj(leaf):
        return join([leaf.real[..., None], leaf.imag[..., None]])
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        return leaf
    return bits(leaf, 8 if share == 3 else 32)


def _whole(pieces: Array, dtype: Any) -> Array:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return lax.complex(pieces[..., 0], pieces[..., 1])
    return pieces if jnp.issubdtype(dtype, jnp.floating) else from_bits(pieces, dtype)


def _is_lane(leaves: Sequence[Any], count: int) -> bool:
    """A flat array of any dtype suits every platform."""
    (leaf, *rest) = leaves
    return not rest and leaf.size == count and leaf.dtype.kind != "c"


def encode(leaves: Sequence[Array], lead: tuple[int, ...]) -> Array:
    if _is_lane(leaves, math.prod(lead)):
        return leaves[0].reshape(*lead, 1)
    lanes = []
    for share, numbers in _groups(leaves).items():
        flat = join([_pieces(leaves[number], share).reshape(*lead, -1) for number in numbers])
        if share > 1:
            # A word takes one piece from each part of the row, so this works on long vectors.
            flat = jnp.pad(flat, [(0, 0)] * len(lead) + [(0, -flat.shape[-1] % share)])
            flat, *rest = (x.astype(jnp.uint32) for x in jnp.split(flat, share, -1))
            for place, part in enumerate(rest, 1):
                flat |= part << _PIECE_BITS[share] * place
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
            flat = flat.astype(jnp.uint32)[..., None, :] >> shift * _PIECE_BITS[share]
            flat = flat.astype(f"uint{_PIECE_BITS[share]}").reshape(*lead, share * lanes)
        for number, shape in zip(numbers, pieces, strict=True):
            part, flat = flat[..., : math.prod(shape)], flat[..., math.prod(shape) :]
            leaves[number] = _whole(part.reshape(lead + shape), likes[number].dtype)
    return [leaves[number] for number in range(len(likes))]


@functools.cache
def _piece_shape(like: jax.ShapeDtypeStruct, share: int) -> tuple[int, ...]:
    return jax.eval_shape(lambda leaf: _pieces(leaf, share), like).shape
