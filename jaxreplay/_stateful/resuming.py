"""What must not carry over to steps that were loaded: open episodes, and indices drawn before."""

import dataclasses
from typing import TypeAlias, TypeVar

import jax
import numpy as np

from jaxreplay._buffer.checked import as_bytes
from jaxreplay._ops.devices import to_host
from jaxreplay._ops.dtypes import HostArray, key_as_data
from jaxreplay._ring import checks
from jaxreplay._ring.index import Index
from jaxreplay._ring.spec import Spec
from jaxreplay._ring.state import State
from jaxreplay._ring.types import Batch, ends, has_links

T = TypeVar("T", Batch, Index)

# By ring: the `obs` with which its next step continues its episode, or `None` if none does.
OpenEpisodes: TypeAlias = dict[int, bytes | None]


def open_episodes(spec: Spec, newest: Batch, continued: bool | None) -> OpenEpisodes:
    """`newest` has a row for each ring, and its frames."""
    is_held, steps = to_host((newest.mask, jax.tree.map(key_as_data, newest.data)))
    rings = np.flatnonzero(is_held & ~ends(steps, is_held.shape)).tolist()
    if continued is False or not has_links(spec.step):
        return dict.fromkeys(rings)
    return {ring: as_bytes(jax.tree.leaves(steps.next_obs), ring) for ring in rings}


@dataclasses.dataclass(eq=False)
class Timeline:
    """A stretch of a `Stateful`'s life in which a serial number means one step.

    A load or an assignment sets the rings' clocks back, so later steps get numbers that earlier
    ones had. An index therefore carries its timeline, which leads to those that followed.
    """

    shared: HostArray | None = None  # by ring: the serials below this meant the same steps before
    checkpoint: int | None = None  # a checksum of the one that it saved last, or began with
    following: "Timeline | None" = None

    @classmethod
    def at(cls, state: State) -> "Timeline":
        """For a state that is taken to have the same past as the one before it."""
        return cls(np.array(to_host(state.ring.clock.low)))

    def lead_to(self, following: "Timeline") -> None:
        if following is not self:
            self.following = following

    def marked(self, result: T) -> T:
        vars(result if isinstance(result, Index) else result.index)["timeline"] = self
        return result

    def updated(self, index: Index) -> Index:
        """The index, in which a step that a load or an assignment took away is not held."""
        checks.instance("index", index, Index, "batch.index, or a slice of it")
        later: list[Timeline] = []
        timeline = index.timeline
        while timeline and timeline.following:
            later.append(timeline := timeline.following)
        if not later or timeline is not self:  # it is up to date, or from another `Stateful`
            return index
        index = to_host(index)
        env, serial = np.asarray(index.env), np.asarray(index.serial)
        is_gone = np.zeros(env.shape, bool)
        for each in later:
            is_gone |= each.shared is None or _is_from(serial, each.shared[env])
        # Half of the numbers' range away, no step is held. So an update counts as stale.
        return Index(env, serial ^ is_gone.astype(np.uint32) << np.uint32(31), index.goal)  # type: ignore[arg-type]


def _is_from(serial: HostArray, clock: HostArray) -> HostArray:
    return np.subtract(serial, clock).view(np.int32) >= 0
