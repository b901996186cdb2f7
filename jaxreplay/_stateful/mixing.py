"""One batch from several `Stateful`s. Each draws its own rows, and `Mixture`'s code joins them."""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxreplay._buffer import mixture
from jaxreplay._buffer.methods import BatchSize, Overrides
from jaxreplay._ops.arrays import NOWHERE
from jaxreplay._ops.devices import to_host
from jaxreplay._ring import checks
from jaxreplay._ring.checks import Numbers
from jaxreplay._ring.index import Index
from jaxreplay._ring.types import Array, Batch, Scalar
from jaxreplay._stateful.coordinator import Coordinator
from jaxreplay._stateful.placement import Output, Placement
from jaxreplay._stateful.prefetcher import as_words
from jaxreplay._stateful.resuming import Timeline
from jaxreplay._util.waiting import deadline_after

if TYPE_CHECKING:
    from jaxreplay._stateful.stateful import Stateful

_interleaved = jax.jit(mixture.interleaved, static_argnums=1)
_picked = jax.jit(mixture.picked)


@dataclasses.dataclass(eq=False)
class _Timelines(Timeline):
    """Those of a mixed index, by the name of their member."""

    members: dict[Hashable, Timeline] = dataclasses.field(default_factory=dict)


class Mix:
    """What `Stateful.mix` returns."""

    def __init__(
        self,
        members: Mapping[Any, "Stateful"],
        shares: Mapping[Any, float],
        seed: int,
        output: Output,
    ) -> None:
        self.shares = mixture.fixed_shares(members, shares)
        self.members = {name: members[name] for name in self.shares}
        self._placement = Placement.checked(None, None, output)
        # Members that were made with one seed would otherwise draw with the same random numbers.
        numbers = np.random.default_rng(seed).integers(2**63, size=1 + len(members)).tolist()
        self._keys = itertools.count(numbers[0])
        self._salts = dict(zip(self.shares, numbers[1:], strict=True))

    def sample(
        self,
        batch_size: BatchSize,
        beta: Scalar | None = None,
        *,
        shares: Mapping[Any, Scalar] | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Returns one `Batch` of the members' rows, as `Mixture.sample` does."""
        *lead, size = checks.batch_shape(batch_size, beta)
        checks.untraced(shares)
        counts = mixture.row_counts(self.shares, size) if shares is None else None
        shares = self.shares if shares is None else mixture.fixed_shares(self.members, shares)
        sizes = counts or [size * (share > 0) for share in shares.values()]
        deadline, drawn = deadline_after(timeout), dict[Hashable, Batch]()
        gateway = next(iter(self.members.values()))._gateway  # any sets aside the caller's settings
        try:
            for name, rows in zip(self.members, sizes, strict=True):
                if rows:
                    left = timeout and round(max(deadline - time.monotonic(), 0), 3)
                    drawn[name] = self._draw(name, (*lead, rows), beta, left)
            batch = gateway.unlocked(lambda: self._joined(drawn, counts, shares))
        except BaseException:
            self._give_back(drawn, None)
            raise
        if counts is None:
            self._give_back(drawn, batch)
        return _Timelines(members={n: x.index.timeline for n, x in drawn.items()}).marked(batch)

    def update_priorities(self, index: Index, priority: Numbers) -> None:
        """Update each row in the member that it came from."""
        self.source(index)
        checks.untraced((index, priority))
        timelines, rows = getattr(index.timeline, "members", {}), to_host(index)
        for number, (name, member) in enumerate(self.members.items()):
            if (where := rows.source == number).any():
                env: Any = np.where(where, rows.env, NOWHERE)
                own = Index(env, rows.serial, rows.goal, timeline=timelines.get(name))
                member.update_priorities(own, priority, where)

    def can_sample(self, min_size: float = 1) -> bool:
        """Returns whether every member has at least `min_size` steps that can be drawn."""
        return all(member.can_sample(min_size) for member in self.members.values())

    def source(self, index: Index) -> Array:
        """Returns each row's member, as its place among the sorted keys."""
        return mixture.source_of(index)

    def _draw(self, name: Hashable, shape: Any, beta: Scalar | None, left: float | None) -> Batch:
        try:
            return self.members[name]._sample(shape, beta, Overrides(), left, self._salts[name])
        except BaseException as error:
            error.add_note(f"That was the member {name!r} of the mix.")
            raise

    def _joined(
        self,
        drawn: dict[Hashable, Batch],
        counts: tuple[int, ...] | None,
        shares: Mapping[Any, float],
    ) -> Batch:
        placement, first = self._placement, next(iter(drawn.values()))
        bring = functools.partial(Placement().bring, home=first.weight.devices())
        move = bring if placement.output is None else placement.deliver
        # No row is taken for a member with a share of 0, so any batch can stand in for its own.
        batches = {name: move(drawn.get(name, first)) for name in self.members}
        if counts:
            return placement.deliver(_interleaved(batches, counts))
        return placement.deliver(_picked(batches, as_words(next(self._keys)), shares))

    def _give_back(self, drawn: dict[Hashable, Batch], mixed: Batch | None) -> None:
        """A rate limit counts only the rows that reach the learner."""
        for number, (name, member) in enumerate(self.members.items()):
            if name in drawn and member._gateway.coordinator.options.limit:
                used = np.sum(to_host(mixed.index.source) == number) if mixed else 0
                unused = math.prod(drawn[name].index.shape) - int(used)
                member._gateway.run(functools.partial(Coordinator.give_back, rows=unused))
