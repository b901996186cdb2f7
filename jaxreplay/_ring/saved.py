"""What samplers and storages share: they have a state, and say what a checkpoint keeps of it."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

from jaxreplay._ops.arrays import zero_unless
from jaxreplay._ring.ring import Ring
from jaxreplay._ring.types import Array, PyTree

Columns = dict[str, Array]


class Saved(NamedTuple):
    """One table of a checkpoint: for each environment, rows by age, newest first."""

    rows: Array  # [envs], how many
    read: Callable[[Array], Columns]  # ages [n] -> columns [envs, n, ...]
    write: Callable[[Array, Columns], PyTree]  # ages and columns -> the part's state, with them in
    optional: bool = False  # whether it is left out while it has no rows

    @classmethod
    def per_step(
        cls,
        ring: Ring,
        read: Callable[[Array], Columns],
        write: Callable[[Array, Columns], PyTree],
    ) -> "Saved":
        """A row for each held step. Both functions get slots, which may be NOWHERE."""

        def slots(ages: Array) -> Array:
            return ring.by_age(ages[:, None]).T

        return cls(ring.size, lambda ages: read(slots(ages)), lambda a, x: write(slots(a), x))

    def block(self, ages: Array) -> Columns:
        return zero_unless(ages[None] < self.rows[:, None], self.read(ages))


class Persistent:
    """A part that has a state of its own."""

    needs_episodes: ClassVar[bool] = False
    layout_settings: ClassVar[tuple[str, ...]] = ()  # the settings that shape its state
    saved_settings: ClassVar[tuple[str, ...]] = ()  # those that must match to load a checkpoint


def describe(part: Persistent) -> str:
    values = ", ".join(f"{name}={getattr(part, name)!r}" for name in part.layout_settings)
    return f"{type(part).__name__}({values})"
