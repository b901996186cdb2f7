"""The samples that a buffer returns, and how each module finds the names of the others."""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax

import jaxreplay as jxr

Experience = TypeVar("Experience")
BufferState = TypeVar("BufferState")
BufferSample = TypeVar("BufferSample")


@dataclasses.dataclass(frozen=True)
class Replaceable:
    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True)
class Record(Replaceable, Mapping[str, Any]):
    """A dataclass that can also be read as a mapping of its fields, as flashbax's can."""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return (field.name for field in dataclasses.fields(self))

    def __len__(self) -> int:
        return len(dataclasses.fields(self))


class ExperiencePair(NamedTuple, Generic[Experience]):
    first: Experience
    second: Experience


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrajectoryBufferSample(Record, Generic[Experience]):
    experience: Experience


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PrioritisedTrajectoryBufferSample(TrajectoryBufferSample[Experience]):
    indices: jxr.Index
    probabilities: jax.Array


TransitionSample = TrajectoryBufferSample
TrajectoryQueueSample = TrajectoryBufferSample
PrioritisedTransitionSample = PrioritisedTrajectoryBufferSample


def finder(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a module.

    flashbax's modules import each other's types, and programs import them from wherever an editor
    found them, such as `TrajectoryBufferState` from `flat_buffer`.
    """

    def find(name: str) -> Any:
        names = vars(sys.modules["jaxreplay.flashbax"])
        if name.startswith("create_"):  # each takes the arguments of its factory
            return find(name.replace("create_", "make_"))
        if name.startswith("_") or name not in names:
            raise AttributeError(
                f"{module} has no {name}. It has flashbax's factories, types and the functions "
                "that a buffer is made of, but not their helpers. Use a make_* factory."
            )
        return names[name]

    return find
