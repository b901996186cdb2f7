"""What samplers and storages share: they have a state, and say what a checkpoint keeps of it."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from jaxreplay._core.ring import Ring
from jaxreplay._core.types import Array
from jaxreplay._ops.arrays import zero_unless

Columns = dict[str, Array]


class Saved(NamedTuple):
    """One table of a checkpoint: for each environment, rows by age, newest first."""

    rows: Array  # [envs], how many
    read: Callable[[Array], Columns]  # ages [n] -> columns [envs, n, ...]
    write: Callable[[Array, Columns], Any]  # the same -> the part's state, which began empty
    format: int = 1  # the first checkpoint format that has it

    @classmethod
    def per_step(
        cls,
        ring: Ring,
        read: Callable[[Array], Columns],
        write: Callable[[Array, Columns], Any],
    ) -> "Saved":
        """A row for each held step. Both functions get slots, which may be NOWHERE."""

        def slots(ages: Array) -> Array:
            return ring.by_age(ages[:, None]).T

        return cls(ring.size, lambda ages: read(slots(ages)), lambda a, x: write(slots(a), x))

    def block(self, ages: Array) -> Columns:
        return zero_unless(ages[None] < self.rows[:, None], self.read(ages))


class Part:
    needs_episodes: ClassVar[bool] = False
    layout_settings: ClassVar[tuple[str, ...]] = ()  # those that shape its state
    saved_settings: ClassVar[tuple[str, ...]] = ()  # those that give a checkpoint its meaning


def describe(part: Part) -> str:
    values = ", ".join(f"{name}={getattr(part, name)!r}" for name in part.layout_settings)
    return f"{type(part).__name__}({values})"
