import dataclasses
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreplay._core.ring import Ring, Write
from jaxreplay._core.settings import check_choice, check_range, traced
from jaxreplay._core.types import Array, Index, Scalar
from jaxreplay._ops.arrays import NOWHERE, after, put, take
from jaxreplay._ops.noise import Noise
from jaxreplay._ops.segment_tree import SegmentTree
from jaxreplay._samplers.base import Draw, Peers, Sampler, nonzero, power


class _State(NamedTuple):
    sums: SegmentTree  # of drawable steps
    mins: SegmentTree | None  # of drawable steps, for normalize="buffer"
    maxes: SegmentTree | None  # of held steps, for initial="max_stored"
    waiting: Array | None  # [slots], the masses of steps that a delay withholds
    max_priority: Array


@traced("alpha", "beta", "epsilon")
@dataclasses.dataclass(frozen=True)
class Prioritized(Sampler):
    """Prioritized experience replay (Schaul et al. 2016).

    A step is drawn with `P ∝ (|priority| + epsilon)**alpha`, and its weight is `(N * P)**-beta`
    over `N` drawable steps.

    Attributes:
        alpha: 0 is uniform, 1 is proportional to priority.
        beta: How far weights undo the bias, from 0 to 1. `sample(..., beta=)` overrides it.
        epsilon: Keeps a step with priority 0 drawable.
        normalize: Divide weights by the largest in the `"batch"`, by the largest possible in
            the `"buffer"`, or by nothing (`"none"`).
        stratified: Draw one step from each of `batch_size` equal slices of the total mass.
            Rows come in scrambled order, so any part of a batch is unbiased.
        initial: A new step's priority: the largest accepted so far and at least 1
            (`"max_seen"`), or the largest now held (`"max_stored"`).
    """

    alpha: Scalar = 0.6
    beta: Scalar = 0.4
    epsilon: Scalar = 1e-6
    normalize: Literal["batch", "buffer", "none"] = "batch"
    stratified: bool = True
    initial: Literal["max_seen", "max_stored"] = "max_seen"

    prioritized = True
    layout_settings = ("normalize", "initial")
    saved_settings = ("alpha", "epsilon")

    def __post_init__(self) -> None:
        check_range("alpha", self.alpha)
        check_range("beta", self.beta, 1)
        check_range("epsilon", self.epsilon)
        check_choice("normalize", self.normalize, "batch", "buffer", "none")
        check_choice("stratified", self.stratified, True, False)
        check_choice("initial", self.initial, "max_seen", "max_stored")

    def init(self, ring: Ring) -> _State:
        slots = ring.num_slots
        return _State(
            sums=SegmentTree.empty("sum", slots),
            mins=SegmentTree.empty("min", slots) if self.normalize == "buffer" else None,
            maxes=SegmentTree.empty("max", slots) if self.initial == "max_stored" else None,
            waiting=jnp.zeros(slots, jnp.float32) if ring.delay else None,
            max_priority=jnp.float32(1),
        )

    def add(
        self,
        state: _State,
        ring: Ring,
        write: Write,
        evicted: Array | None,
        priority: Array | None,
        peers: Peers,
    ) -> _State:
        if priority is not None:
            accepted = write.taken & jnp.isfinite(priority)
            seen = peers.max(lax.cummax(jnp.max(jnp.where(accepted, priority, 0), axis=1)))
            seen = jnp.maximum(seen, state.max_priority)
            mass = self._mass(jnp.where(accepted, priority, seen[:, None]))
            state = state._replace(max_priority=seen[-1])
        elif state.maxes is not None:
            mass = peers.max(state.maxes.root)
            mass = jnp.where(mass > 0, mass, self._mass(jnp.float32(1)))
        else:
            mass = self._mass(state.max_priority)
        return _enter(state, write.slot, mass, ring.released(write), evicted)

    def draw(
        self, state: _State, ring: Ring, noise: Noise, beta: Scalar | None, peers: Peers
    ) -> Draw:
        total, rows = state.sums.root, len(noise.row)
        low, high = jnp.zeros(rows, jnp.float32), jnp.full(rows, total)
        if self.stratified:
            # The rotation makes each row unbiased; the scramble spreads out any part of a batch.
            scramble = np.random.RandomState(0).permutation(rows).astype(np.int32)
            rotation = after(noise._replace(row=noise.row[0]).below(rows))
            stratum = ((scramble + rotation) % rows).astype(jnp.float32)
            low, high = stratum / rows * total, (stratum + 1) / rows * total
        slot = state.sums.find(low, high, noise.uniform(state.sums.depth))
        mass = state.sums.get(slot)

        # A weight is (reference / mass)**beta: N and the total cancel when normalizing.
        if self.normalize == "none":
            steps = jnp.sum(ring.drawable).astype(jnp.float32)
            reference = peers.sum(total) / nonzero(peers.sum(steps))
        else:
            least = jnp.min(mass) if state.mins is None else state.mins.root
            reference = peers.min(jnp.where(total > 0, least, np.finfo(np.float32).max))
        weight = power(reference / nonzero(mass), self.beta if beta is None else beta)
        return Draw(slot, mass > 0, mass / nonzero(total), weight * peers.share(total))

    def update(
        self, state: _State, ring: Ring, index: Index, priority: Array, peers: Peers
    ) -> _State:
        change = index.slot, self._mass(priority)
        return state._replace(
            sums=state.sums.set(change, largest=True),
            mins=state.mins and state.mins.set(change, largest=True),
            maxes=state.maxes and state.maxes.set(change, largest=True),
            max_priority=jnp.maximum(state.max_priority, peers.max(jnp.max(priority))),
        )

    def masses(self, state: _State, ring: Ring) -> Array:
        return state.sums.leaves

    def max_priority(self, state: _State) -> Array:
        return state.max_priority

    def export(self, state: _State, ring: Ring, slot: Array) -> dict[str, Array]:
        mass = state.sums.get(slot)
        if state.waiting is not None:
            mass = jnp.where(ring.age(slot) < ring.delay, take(state.waiting, slot), mass)
        return {"mass": mass}

    def restore(self, state: _State, ring: Ring, slot: Array, columns: dict[str, Array]) -> _State:
        released = jnp.where(ring.age(slot) >= ring.delay, slot, NOWHERE)
        return _enter(state, slot, columns["mass"], released, None)

    def resume(self, state: _State, ring: Ring, max_priority: Array) -> _State:
        return state._replace(max_priority=max_priority)

    def _mass(self, priority: Array) -> Array:
        return power(priority + jnp.float32(self.epsilon), self.alpha)


def _enter(
    state: _State, slot: Array, mass: Array, released: Array, evicted: Array | None
) -> _State:
    """Give new steps their mass, which the sum tree gets only once they are `released`."""
    gone: list[tuple[Array, Array | float]] = [] if evicted is None else [(evicted, 0.0)]
    held = drawable = [(slot, mass), *gone]
    waiting = state.waiting
    if waiting is not None:
        waiting = put(waiting, slot, mass)
        drawable = [(slot, 0.0), *gone, (released, take(waiting, released))]
    return state._replace(
        sums=state.sums.set(*drawable),
        mins=state.mins and state.mins.set(*drawable),
        maxes=state.maxes and state.maxes.set(*held),
        waiting=waiting,
    )
