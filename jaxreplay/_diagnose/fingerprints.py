"""Reduces steps, on their device, to the few numbers that `diagnose` judges them by."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreplay._ops.dtypes import HostArray, bits, to_plain
from jaxreplay._ring.names import named_leaves
from jaxreplay._ring.spec import Spec
from jaxreplay._ring.types import Array, Batch, PyTree, Transition, has_links

_SKETCH = 16  # numbers that stand for an observation, when distances are measured


class Links(NamedTuple):
    """How each step fits its neighbours. Every field starts with an axis of steps."""

    terminated: Any
    truncated: Any
    unpaid: Any  # its reward is 0
    hashes: dict[str, tuple[Any, Any]]  # of each leaf, in `obs` and in `next_obs`
    sketch: Any  # of `obs`
    next_sketch: Any
    slides: Any  # `next_obs` is `obs` moved on by one frame, as in a stack of frames

    @property
    def obs(self) -> Any:
        """A hash of all its leaves."""
        return sum(before for before, _ in self.hashes.values())

    @property
    def next_obs(self) -> Any:
        return sum(after for _, after in self.hashes.values())


class Fingerprints(NamedTuple):
    env: Any  # negative in rows that only pad a block
    position: Any  # in its ring, from the oldest step; the host works it out
    serial: Any
    nonfinite: dict[str, Any]  # by leaf
    links: Links | None


def can_be_faulty(example: PyTree) -> bool:
    """Whether such steps could show any fault."""
    return bool(_float_leaves(example)) or has_links(example)


def _float_leaves(steps: PyTree) -> dict[str, Any]:
    return {n: x for n, x in named_leaves(steps).items() if jnp.issubdtype(x.dtype, jnp.inexact)}


@functools.partial(jax.jit, static_argnums=0)
def computed(spec: Spec, batch: Batch) -> Fingerprints:
    """Of a batch of steps as they are stored."""
    floats = _float_leaves(batch.data)
    return Fingerprints(
        env=jnp.where(batch.mask, batch.index.env, -1),
        position=None,
        serial=batch.index.serial,
        nonfinite={name: ~_flat(jnp.isfinite(x)).all(1) for name, x in floats.items()},
        links=_links(batch.data) if has_links(spec.step) else None,
    )


def _links(steps: Transition) -> Links:
    terminated, truncated = steps.terminated.ravel(), steps.truncated.ravel()
    before, after = ([*map(_numbers, jax.tree.leaves(x))] for x in (steps.obs, steps.next_obs))
    paid = [_flat(reward != 0).any(1) for reward in jax.tree.leaves(steps.reward)]
    slid = [x for pair in zip(before, after, strict=True) for x in _slid(*pair)]
    unpaid, slides = ~_any(paid, terminated), _any(slid, terminated)
    hashes = {
        name: (_hash(before[number], number), _hash(after[number], number))
        for number, name in enumerate(named_leaves(steps.obs, "obs"))
    }
    return Links(terminated, truncated, unpaid, hashes, _sketch(before), _sketch(after), slides)


def _flat(leaf: Array) -> Array:
    return leaf.reshape(len(leaf), -1)


def _any(flags: list[Array], like: Array) -> Array:
    return jnp.stack([jnp.zeros_like(like), *flags]).any(0)


def _numbers(leaf: Array) -> Array:
    """Integers as they are, and floats as float32 with one kind of zero."""
    if not jnp.issubdtype(leaf.dtype, jnp.inexact):
        return to_plain(leaf)
    leaf = leaf.real.astype(jnp.float32)
    return jnp.where(leaf == 0, 0, leaf)


def _words(leaf: Array) -> Array:
    if not _is_image(leaf):
        return _flat(bits(leaf)).astype(jnp.uint32)
    # Four pixels at a time are quicker. They come from the image's four quarters, because for
    # neighbours in an RGB image XLA's code on CPU is ten times slower.
    quarters = leaf.reshape(len(leaf), 4, -1).astype(jnp.uint32)
    return quarters[:, 0] | quarters[:, 1] << 8 | quarters[:, 2] << 16 | quarters[:, 3] << 24


def _is_image(leaf: Array) -> bool:
    size = math.prod(leaf.shape[1:])
    return leaf.dtype == jnp.uint8 and size > 4 * _SKETCH and not size % 4


def _random(like: Array, seed: int) -> HostArray:
    """`[1, columns]`: fixed random words."""
    return np.random.default_rng(seed).integers(2**32, size=(1, like.shape[1]), dtype=np.uint32)


def _hash(leaf: Array, seed: int) -> Array:
    words = _words(leaf)
    words += _random(words, seed)
    words = (words ^ words >> 16) * np.uint32(0x7FEB352D)
    words = (words ^ words >> 15) * np.uint32(0x846CA68B)
    return words.sum(1, jnp.uint32)


def _sketch(leaves: list[Array]) -> Array:
    """Sums of entries with random signs. They are about as far apart as the observations are."""
    total, offset = jnp.zeros((len(leaves[0]), _SKETCH), jnp.float32), 0
    for number, leaf in enumerate(leaves):
        if _is_image(leaf):  # flipping a byte's bits negates it, up to a constant
            words = (words := _words(leaf)) ^ (_random(words, number) & 0x01010101) * 255
            pairs = (words & 0x00FF00FF) + (words >> 8 & 0x00FF00FF)
            signed = ((pairs & 0xFFFF) + (pairs >> 16)).astype(jnp.int32) - 510
        else:
            flat = _flat(leaf).astype(jnp.float32)
            signed = jnp.where(_random(flat, number) >> 31, flat, -flat)
        width = signed.shape[1]
        signed = jnp.pad(signed, [(0, 0), (offset, -(offset + width) % _SKETCH)])
        total += signed.reshape(len(leaf), _SKETCH, -1).sum(2).astype(jnp.float32)
        offset = (offset + width) % _SKETCH
    return total


def _slid(before: Array, after: Array) -> list[Array]:
    """A flag for each way in which a leaf could be a stack, of grey or of RGB frames."""
    shape, found = before.shape[1:], []
    for axis in {1, len(shape)} if len(shape) > 1 else ():
        size = before.shape[axis]
        for width in (1, 3) if size <= 16 and size < math.prod(shape) else ():
            if size > width and not size % width:
                old = lax.slice_in_dim(before, width, size, axis=axis)
                new = lax.slice_in_dim(after, 0, size - width, axis=axis)
                changed = _flat(bits(old) ^ bits(new))
                found.append(changed.max(1) == 0)
    return found
