"""Prioritized experience replay.

A held step's mass enters the trees once the step is drawable, and waits until then.
"""

import dataclasses
from typing import Literal, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from jaxreplay._ops.arrays import NOWHERE, after, as_divisor, put, put_largest, take
from jaxreplay._ops.noise import Noise, fraction, scaled
from jaxreplay._ops.segment_tree import WIDTH, SegmentTree
from jaxreplay._ring.drawable import Change, Drawable
from jaxreplay._ring.saved import Saved
from jaxreplay._ring.settings import check_choice, check_range, traced
from jaxreplay._ring.types import Array, Scalar
from jaxreplay._samplers import base
from jaxreplay._samplers.base import Draw, Sampler, Update


class Masses(NamedTuple):
    sums: SegmentTree  # of drawable steps
    mins: SegmentTree | None  # of drawable steps
    maxes: SegmentTree | None  # of held steps
    waiting: Array | None  # [slots], valid for steps that are held but not drawable

    @classmethod
    def empty(cls, drawable: Drawable, mins: bool, maxes: bool) -> "Masses":
        slots = drawable.ring.num_slots
        return cls(
            SegmentTree.empty("sum", slots),
            SegmentTree.empty("min", slots) if mins else None,
            SegmentTree.empty("max", slots) if maxes else None,
            jnp.zeros(slots, jnp.float32) if drawable.withholds else None,
        )

    def get(self, drawable: Drawable, slot: Array) -> Array:
        if self.waiting is None:
            return self.sums.get(slot)
        return jnp.where(drawable.among(slot) < 0, take(self.waiting, slot), self.sums.get(slot))

    def add(
        self,
        slot: Array,
        mass: Array,
        entered: Array,
        evicted: Array | None = None,
        near: Array | None = None,
    ) -> "Masses":
        """Give new steps their mass. Only the steps that have `entered` count in the sums."""
        gone: list[tuple[Array, Array | float]] = [] if evicted is None else [(evicted, 0.0)]
        held = in_sums = [(slot, mass), *gone]
        waiting = self.waiting
        if waiting is not None:
            waiting = put(waiting, slot, mass)
            in_sums = [(slot, 0.0), *gone, (entered, take(waiting, entered))]
        return Masses(
            self.sums.set(*in_sums, near=near),
            self.mins and self.mins.set(*in_sums, near=near),
            self.maxes and self.maxes.set(*held, near=near),
            waiting,
        )

    def update(self, drawable: Drawable, slot: Array, mass: Array) -> "Masses":
        """Among equal slots the largest mass wins."""
        in_sums = drawable.among(slot), mass
        return Masses(
            self.sums.set(in_sums, largest=True),
            self.mins and self.mins.set(in_sums, largest=True),
            self.maxes and self.maxes.set((slot, mass), largest=True),
            None if self.waiting is None else put_largest(self.waiting, slot, mass),
        )


@traced("alpha", "beta", "epsilon")
@dataclasses.dataclass(frozen=True)
class Prioritized(Sampler):
    """Prioritized experience replay (Schaul et al. 2016).

    A step is drawn with `P ∝ (|priority| + epsilon)**alpha`, and its weight is `(N * P)**-beta`
    over `N` drawable steps.

    Attributes:
        alpha: 0 is uniform, 1 is proportional to priority. Like `epsilon`, it applies when a
            priority is set. A `Stateful` that is assigned another value applies it to all.
        beta: How far weights undo the bias, from 0 to 1. `sample(..., beta=)` overrides it.
        epsilon: Keeps a step with priority 0 drawable.
        normalize: Divide weights by the largest in the `"batch"`, by the largest possible in
            the `"buffer"`, or by nothing (`"none"`).
        stratified: Draw one step from each of `batch_size` equal slices of the total mass.
            Rows come in scrambled order, so any part of a batch is unbiased.
        initial: A new step's priority: the largest accepted so far and at least 1
            (`"max_seen"`), or the largest now held (`"max_stored"`).

    Examples:
        >>> replay = jxr.Stateful(jxr.Buffer(4, sampler=jxr.Prioritized(alpha=1.0)), 0)
        >>> replay.extend(np.arange(2), priority=[1.0, 3.0])
        >>> print(np.unique(replay.sample(64).probability).round(2))
        [0.25 0.75]
    """

    alpha: Scalar = 0.6
    beta: Scalar = 0.4
    epsilon: Scalar = 1e-6
    normalize: Literal["batch", "buffer", "none"] = "batch"
    stratified: bool = True
    initial: Literal["max_seen", "max_stored"] = "max_seen"

    layout_settings = ("normalize", "initial")
    saved_settings = ("alpha", "epsilon")

    def __post_init__(self) -> None:
        check_range("alpha", self.alpha)
        check_range("beta", self.beta, 1)
        check_range("epsilon", self.epsilon)
        check_choice("normalize", self.normalize, "batch", "buffer", "none")
        check_choice("stratified", self.stratified, True, False)
        check_choice("initial", self.initial, "max_seen", "max_stored")

    def init(self, drawable: Drawable) -> Masses:
        return Masses.empty(drawable, self.normalize == "buffer", self.initial == "max_stored")

    def add(self, state: Masses, drawable: Drawable, change: Change) -> Masses:
        if change.priority is not None:
            mass = self._mass(change.priority)
        elif state.maxes is not None:
            mass = drawable.peers.max(state.maxes.root)
            mass = jnp.where(mass > 0, mass, self._mass(jnp.float32(1)))
        else:
            mass = self._mass(change.largest)
        near = drawable.along(change, WIDTH)
        return state.add(change.write.slot, mass, change.entered, change.evicted, near)

    def draw(self, state: Masses, drawable: Drawable, noise: Noise, beta: Scalar | None) -> Draw:
        total, rows = state.sums.root, len(noise.row)
        low, span = jnp.zeros(rows, jnp.float32), jnp.float32(jnp.inf)
        depth = state.sums.depth
        bits = after(noise.bits(depth + 2 if self.stratified else depth))  # all in one kernel
        if self.stratified:
            # Each row draws from its own slice of the mass. A random rotation gives every row the
            # same chance of every slice, and a fixed scramble keeps neighbouring rows far apart.
            scramble = np.random.RandomState(0).permutation(rows).astype(np.int32)
            rotation, span = scaled(bits[0, 0], bits[1, 0], rows), total / rows
            low = ((scramble + rotation) % rows).astype(jnp.float32) * span
        slot, mass = state.sums.find(low, span, fraction(bits[-depth:]))
        if self.normalize == "none":
            reference = base.mean_mass(total, drawable.counts.sum(), drawable.peers)
        else:
            least = jnp.min(mass) if state.mins is None else state.mins.root
            reference = base.least_mass(total, least, drawable.peers)
        weight = base.relative_to(reference, mass, self.beta if beta is None else beta)
        return Draw(slot, mass > 0, mass / as_divisor(total), weight, total)

    def update(self, state: Masses, drawable: Drawable, update: Update) -> Masses:
        return state.update(drawable, update.slot, self._mass(update.priority))

    def check_retunable(self) -> None:
        if not self.alpha:
            raise ValueError(
                "With alpha=0 no priorities were kept, so another alpha or epsilon cannot be "
                "applied to the steps that are held. Start from a small alpha above 0, or move the "
                "steps to a new Stateful."
            )

    def retuned(self, state: Masses, drawable: Drawable, old: Self) -> Masses:
        slots = drawable.ring.slots
        held = jnp.where(drawable.ring.older(slots) >= 0, slots, NOWHERE)
        mass = self._mass(old.priorities(state, drawable, slots))
        return state.add(held, mass, drawable.among(held))

    def masses(self, state: Masses) -> Array:
        return state.sums.leaves

    def chances(self, state: Masses, drawable: Drawable, slot: Array) -> Array:
        return state.sums.get(slot) / as_divisor(state.sums.root)

    def priorities(self, state: Masses, drawable: Drawable, slot: Array) -> Array:
        alpha = jnp.float32(self.alpha)
        priority = state.get(drawable, slot) ** (1 / as_divisor(alpha)) - jnp.float32(self.epsilon)
        return jnp.where(alpha > 0, jnp.clip(priority, 0, jnp.finfo(jnp.float32).max), 1)

    def saved(self, state: Masses, drawable: Drawable) -> dict[str, Saved]:
        table = Saved.per_step(
            drawable.ring,
            lambda slot: {"mass": state.get(drawable, slot)},
            lambda slot, columns: state.add(slot, columns["mass"], drawable.among(slot)),
        )
        return {"priorities": table}

    def _mass(self, priority: Array) -> Array:
        return base.power(priority + jnp.float32(self.epsilon), self.alpha)
