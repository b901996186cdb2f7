"""Packs several leaves into one row, and unpacks them. A lane is one entry of such a row.

Floats stay floats, so that gradients pass. All else is cut into pieces, which fill 32-bit lanes.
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

_WIDEST = {1: 32, 2: 16, 3: 8, 4: 8}  # the bits of a piece, by how many pieces share a lane


def lane_dtype(dtype: Any) -> Any:
    """Leaves can share a row if this is equal. Those with uint32 lanes can also join float32."""
    return jnp.finfo(dtype).dtype if jnp.issubdtype(dtype, jnp.inexact) else np.dtype(np.uint32)


def _groups(leaves: Sequence[Any]) -> dict[int, list[int]]:
    """The leaves' positions in the list, grouped by how many of their pieces share a lane.

    In a row of floats, other leaves go as bytes, three to a lane, as a float32 holds 24 exact bits.
    """
    floats = [jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in leaves]
    groups: dict[int, list[int]] = {}
    for number, (leaf, is_float) in enumerate(zip(leaves, floats, strict=True)):
        share = 1 if is_float else 3 if any(floats) else max(4 // leaf.dtype.itemsize, 1)
        groups.setdefault(share, []).append(number)
    return groups


def _is_lane(leaves: Sequence[Any], count: int) -> bool:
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
