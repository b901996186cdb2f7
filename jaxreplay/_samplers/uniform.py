"""Uniform sampling, with or without replacement."""

import dataclasses

import jax.numpy as jnp
from jax import lax

from jaxreplay._ops.arrays import NOWHERE, as_divisor, delayed, put, put_largest, take
from jaxreplay._ops.dtypes import rounded_up
from jaxreplay._ops.noise import Noise
from jaxreplay._ring.drawable import Drawable
from jaxreplay._ring.settings import check_choice, check_range, traced
from jaxreplay._ring.types import Array, Scalar
from jaxreplay._samplers.base import Draw, Sampler


@traced("newest")
@dataclasses.dataclass(frozen=True)
class Uniform(Sampler):
    """Draws every drawable step equally often, also when rings differ in fill.

    Priorities are accepted and ignored, so one training loop serves every sampler.

    Attributes:
        replace: If false, a batch holds distinct steps, and surplus rows are masked.
        newest: Draw only from each ring's newest `ceil(newest / num_envs)` drawable steps.

    Examples:
        >>> replay = jxr.Stateful(jxr.Buffer(4, sampler=jxr.Uniform(replace=False)), 0)
        >>> replay.extend(np.arange(3))
        >>> print(np.sort(replay.sample(3).data))
        [0 1 2]
    """

    replace: bool = True
    newest: Scalar | None = None

    def __post_init__(self) -> None:
        check_choice("replace", self.replace, True, False)
        if self.newest is not None:
            check_range("newest", self.newest, low=1)

    def counts(self, state: None, drawable: Drawable) -> Array:
        if self.newest is None:
            return drawable.counts
        newest = jnp.maximum(rounded_up(self.newest), 1)
        return jnp.minimum(
            drawable.counts, (newest - 1) // (len(drawable.counts) * drawable.peers.count) + 1
        )

    def draw(self, state: None, drawable: Drawable, noise: Noise, beta: Scalar | None) -> Draw:
        counts, peers = self.counts(state, drawable), drawable.peers
        total = jnp.sum(counts, dtype=jnp.int32)
        mass, rows, weight = total.astype(jnp.float32), len(noise.row), jnp.float32(1)
        if self.replace:
            rank, mask = noise.below(total), jnp.full(rows, total > 0)
        else:
            rank, mask = _distinct(total, noise), jnp.arange(rows, dtype=jnp.int32) < total
            if peers.count > 1:  # a shard that runs out of steps fills fewer rows
                filled = jnp.minimum(peers.sum(mass) / peers.count, rows)
                weight = filled / as_divisor(jnp.minimum(mass, rows))
        return Draw(
            drawable.nth(rank, counts), mask, jnp.full(rows, 1 / as_divisor(mass)), weight, mass
        )


def _distinct(total: Array, noise: Noise) -> Array:
    """The start of a Fisher-Yates shuffle of range(total), without building that range.

    Turn i swaps places i and pick[i], and yields what lay at pick[i]: the number pick[i] itself,
    unless an earlier turn put another there.
    """
    turn = noise.row.astype(jnp.int32)
    pick = turn + noise.below(jnp.maximum(total - turn, 1))

    # What lies at place i as turn i begins: follow the chain of turns that moved it there.
    source = put_largest(turn, jnp.where(pick > turn, pick, NOWHERE), turn)
    source = lax.fori_loop(0, len(turn).bit_length(), lambda _, s: take(s, s), source)

    pick, turn = lax.sort((pick, turn), num_keys=2)
    repeated = pick == delayed(pick, -1)
    return put(pick, turn, jnp.where(repeated, take(source, delayed(turn, 0)), pick))
