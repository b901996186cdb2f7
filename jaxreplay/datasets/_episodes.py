"""What a reader returns."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, overload

import numpy as np

from jaxreplay._ops.dtypes import HostArray
from jaxreplay._ring.names import named_leaves
from jaxreplay._ring.settings import check_range, whole_number
from jaxreplay._ring.types import Transition
from jaxreplay.datasets._steps import in_memory

Read = Callable[[int], Transition]  # from an episode's number; leaves may be `Unread`


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Episodes(Sequence[Transition]):
    """A sequence of episodes, each a `Transition` with NumPy leaves `[time, ...]`.

    A reader makes it, and an episode is read each time that it is asked for. A slice, or an array
    of numbers or of flags, gives `Episodes` again. An episode with no step is left out.

    Attributes:
        lengths: Each episode's number of steps.
        tasks: The instructions that `extras["task_index"]` indexes, or an empty list.

    Examples:
        >>> demos = datasets.lerobot("pick_cube")
        >>> len(demos), demos.lengths.tolist(), demos[:2].num_steps
        (4, [5, 8, 1, 3], 13)
        >>> demos.tasks[demos[0].extras["task_index"][0]]
        'pick'
    """

    lengths: HostArray
    tasks: list[str]
    _numbers: HostArray  # by which `_read` knows them
    _read: Read

    @property
    def num_steps(self) -> int:
        """Returns the number of steps in all episodes.

        Examples:
            >>> datasets.lerobot("pick_cube").num_steps
            17
        """
        return int(self.lengths.sum())

    def split(self, share: float, seed: int = 0) -> tuple["Episodes", "Episodes"]:
        """Returns `(rest, part)`, where `part` is a random `share` of the episodes.

        Each has at least one episode, and keeps their order.

        Examples:
            >>> train, held_out = datasets.lerobot("pick_cube").split(0.1)
            >>> len(train), len(held_out)
            (3, 1)
        """
        check_range("share", share, 1)
        if len(self) < 2:
            raise ValueError(f"split needs two episodes or more, but there are {len(self)}.")
        count = min(max(round(share * len(self)), 1), len(self) - 1)
        is_part = (
            np.random.default_rng(whole_number("seed", seed, 0)).permutation(len(self)) < count
        )
        return self[~is_part], self[is_part]

    def map(self, function: Callable[[Transition], Transition]) -> "Episodes":
        """Returns episodes that pass through `function` as they are read. It must keep the length.

        Examples:
            >>> demos = datasets.lerobot("pick_cube").map(lambda x: x._replace(reward=x.reward - 1))
            >>> print(demos[3].reward)
            [-1. -1. -1.]
        """

        def read(number: int) -> Transition:
            length = len((steps := in_memory(self._read(number))).reward)
            if not isinstance(steps := function(steps), Transition):
                raise TypeError(
                    f"map's function must return a Transition, but it returned a "
                    f"{type(steps).__name__}. Write episode._replace(...)."
                )
            for name, leaf in named_leaves(steps).items():
                if np.shape(leaf)[:1] != (length,):
                    raise ValueError(
                        f"map's function must keep the length, but episode {number} has {length} "
                        f"steps, and its {name} came back with the shape {np.shape(leaf)}. To "
                        "change lengths, use a generator."
                    )
            return steps

        return dataclasses.replace(self, _read=read)

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, which: int | np.integer[Any]) -> Transition: ...
    @overload
    def __getitem__(self, which: slice | Sequence[int] | HostArray) -> "Episodes": ...
    def __getitem__(self, which: Any) -> "Transition | Episodes":
        if isinstance(which, SupportsIndex) and not np.ndim(which):  # type: ignore[arg-type]
            if not -len(self) <= (place := operator.index(which)) < len(self):
                raise IndexError(f"There is no episode {place}, as there are {len(self)}.")
            return in_memory(self._read(int(self._numbers[place])))
        if not isinstance(which, slice):
            which = np.asarray(which, None if np.size(which) else int)
            if which.ndim != 1 or which.dtype.kind not in "biu":
                raise TypeError(
                    f"Episodes take a number, a slice, or a list of numbers or flags; got {which}."
                )
        return dataclasses.replace(self, lengths=self.lengths[which], _numbers=self._numbers[which])

    def __iter__(self) -> Iterator[Transition]:
        return map(in_memory, unread(self))

    def __repr__(self) -> str:
        return f"<{len(self):,} episodes of {self.num_steps:,} steps>"


def episodes_of(read: Read, lengths: Iterable[int], tasks: Iterable[str] = ()) -> Episodes:
    counts = np.fromiter(lengths, np.int64)
    return Episodes(counts[counts > 0], list(tasks), np.flatnonzero(counts), read)


def lengths_by_reading(read: Read, count: int) -> list[int]:
    """For episodes whose last row may be dropped. No `Unread` leaf is read."""
    return [len(read(number).reward) for number in range(count)]


def unread(episodes: Episodes) -> Iterator[Transition]:
    return map(episodes._read, episodes._numbers.tolist())
