"""Each held step's mass. It enters the trees once the step is drawable, and waits until then."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxreplay._ops.arrays import put, put_largest, take
from jaxreplay._ops.segment_tree import SegmentTree
from jaxreplay._ring.drawable import Drawable
from jaxreplay._ring.types import Array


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

    def add(self, slot: Array, mass: Array, entered: Array, evicted: Array | None) -> "Masses":
        """Give new steps their mass. Only the steps that have `entered` count in the sums."""
        gone: list[tuple[Array, Array | float]] = [] if evicted is None else [(evicted, 0.0)]
        held = in_sums = [(slot, mass), *gone]
        waiting = self.waiting
        if waiting is not None:
            waiting = put(waiting, slot, mass)
            in_sums = [(slot, 0.0), *gone, (entered, take(waiting, entered))]
        return Masses(
            self.sums.set(*in_sums),
            self.mins and self.mins.set(*in_sums),
            self.maxes and self.maxes.set(*held),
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
