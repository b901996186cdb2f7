"""Each held step's mass: in trees once it is drawable, and in a waiting room before."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxreplay._core.drawable import Drawable
from jaxreplay._core.types import Array
from jaxreplay._ops.arrays import put, put_largest, take
from jaxreplay._ops.segment_tree import SegmentTree


class Masses(NamedTuple):
    sums: SegmentTree  # of drawable steps
    mins: SegmentTree | None  # of drawable steps
    maxes: SegmentTree | None  # of held steps
    waiting: Array | None  # [slots], valid for steps that are held but not drawable

    @classmethod
    def empty(cls, steps: Drawable, mins: bool, maxes: bool) -> "Masses":
        slots = steps.ring.num_slots
        return cls(
            SegmentTree.empty("sum", slots),
            SegmentTree.empty("min", slots) if mins else None,
            SegmentTree.empty("max", slots) if maxes else None,
            jnp.zeros(slots, jnp.float32) if steps.withholds else None,
        )

    def get(self, steps: Drawable, slot: Array) -> Array:
        if self.waiting is None:
            return self.sums.get(slot)
        return jnp.where(steps.among(slot) < 0, take(self.waiting, slot), self.sums.get(slot))

    def add(self, slot: Array, mass: Array, entered: Array, evicted: Array | None) -> "Masses":
        """Give new steps their mass. The sums get it only for those that have `entered`."""
        gone: list[tuple[Array, Array | float]] = [] if evicted is None else [(evicted, 0.0)]
        held = drawable = [(slot, mass), *gone]
        waiting = self.waiting
        if waiting is not None:
            waiting = put(waiting, slot, mass)
            drawable = [(slot, 0.0), *gone, (entered, take(waiting, entered))]
        return Masses(
            self.sums.set(*drawable),
            self.mins and self.mins.set(*drawable),
            self.maxes and self.maxes.set(*held),
            waiting,
        )

    def update(self, steps: Drawable, slot: Array, mass: Array) -> "Masses":
        """Among equal slots the largest mass wins."""
        drawable = steps.among(slot), mass
        return Masses(
            self.sums.set(drawable, largest=True),
            self.mins and self.mins.set(drawable, largest=True),
            self.maxes and self.maxes.set((slot, mass), largest=True),
            None if self.waiting is None else put_largest(self.waiting, slot, mass),
        )
