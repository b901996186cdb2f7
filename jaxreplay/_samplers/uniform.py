import dataclasses

import jax.numpy as jnp
from jax import lax

from jaxreplay._core.ring import Ring
from jaxreplay._core.settings import check_choice, traced
from jaxreplay._core.types import Array, Scalar
from jaxreplay._ops.arrays import NOWHERE, delayed, put, put_largest, take
from jaxreplay._ops.noise import Noise
from jaxreplay._samplers.base import Draw, Peers, Sampler, nonzero


@traced()
@dataclasses.dataclass(frozen=True)
class Uniform(Sampler):
    """Draws every drawable step equally often, also when rings differ in fill.

    Priorities are accepted and ignored, so one training loop serves every sampler.

    Attributes:
        replace: If false, a batch holds distinct steps, and surplus rows are masked.
    """

    replace: bool = True

    def __post_init__(self) -> None:
        check_choice("replace", self.replace, True, False)

    def draw(
        self, state: None, ring: Ring, noise: Noise, beta: Scalar | None, peers: Peers
    ) -> Draw:
        total = jnp.sum(ring.drawable, dtype=jnp.int32)
        mass, rows = total.astype(jnp.float32), len(noise.row)
        weight = peers.share(mass)
        if self.replace:
            rank, mask = noise.below(total), jnp.full(rows, total > 0)
        else:
            rank, mask = _distinct(total, noise), jnp.arange(rows, dtype=jnp.int32) < total
            if peers.count > 1:  # a peer that runs out of steps fills fewer rows
                filled = jnp.minimum(peers.sum(mass) / peers.count, rows)
                weight *= filled / nonzero(jnp.minimum(mass, rows))
        probability = jnp.full(rows, 1 / nonzero(mass))
        weight = jnp.full(rows, weight, jnp.float32)
        return Draw(ring.nth(rank, ring.drawable), mask, probability, weight)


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
