"""Reads what a buffer holds a block at a time, for all that looks at many steps from the host."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._buffer import reading, stats
from jaxreplay._buffer.operation import Operation, engine_of
from jaxreplay._buffer.parts import Parts
from jaxreplay._buffer.sharded import AnyBuffer
from jaxreplay._ops.arrays import NOWHERE
from jaxreplay._ops.dtypes import HostArray
from jaxreplay._ring.index import Index
from jaxreplay._ring.names import Field, as_fields, only
from jaxreplay._ring.spec import Spec
from jaxreplay._ring.state import State
from jaxreplay._ring.types import Batch, Transition, ends, rows_of
from jaxreplay._util.messages import shown
from jaxreplay._views.base import View
from jaxreplay._views.select import Select, as_view

T = TypeVar("T")

BLOCK_BYTES, BLOCK_STEPS = 2**24, 4096  # the most that is read at a time, by default


class Spans(NamedTuple):
    """Consecutive steps of each ring. They are numbered ring after ring, oldest first."""

    first: HostArray  # [envs], the serial number at which each begins
    counts: HostArray  # [envs]

    @property
    def total(self) -> int:
        return int(self.counts.sum())

    def index_of(self, numbers: HostArray, rows: int) -> Index:
        """An index of these steps, padded to `rows` with rows that have none."""
        ends = np.cumsum(self.counts)
        ring = np.searchsorted(ends, numbers, "right")
        env, serial = np.full(rows, NOWHERE, np.int32), np.zeros(rows, np.uint32)
        env[: len(ring)] = ring
        serial[: len(ring)] = self.first[ring] + (numbers - (ends - self.counts)[ring]).astype("u4")
        return Index(env, serial)  # type: ignore[arg-type]


class _Runner(Protocol):
    def __call__(self, work: Callable[[], T], /) -> T: ...


@dataclasses.dataclass(frozen=True)
class Reader:
    """It is given the functions to read with, so a state and a `Stateful` are alike to it.

    A step that has left since it was counted comes back masked.
    """

    parts: Parts
    spec: Spec
    call: Callable[..., Any]  # runs an operation that returns no steps
    read: Callable[[Index, View | None], Batch]
    run: _Runner  # runs other work that calls JAX

    @classmethod
    def of(cls, buffer: AnyBuffer, state: State) -> "Reader":
        return cls(
            engine_of(buffer).parts,
            state.layout.value.spec,
            lambda operation, *arguments: operation(buffer, state, *arguments),
            lambda index, view: reading.read(buffer, state, index, None, changes={"view": view}),
            lambda work: work(),
        )

    def get(self, operation: Operation, *arguments: object) -> Any:
        """An operation's result, as NumPy."""
        return self._on_host(self.call(operation, *arguments))

    def held(self) -> Spans:
        return Spans(*self.get(stats.held))

    def rows_for(self, step_bytes: int, most_bytes: int, most_rows: int) -> int:
        """The steps in a block. It depends on no count, as each new number would compile anew."""
        capacity = self.parts.envs * self.parts.length
        return max(min(most_bytes // max(step_bytes, 1), most_rows, capacity), 1)

    def blocks(
        self,
        spans: Spans,
        rows: int,
        view: View | None,
        *,
        numbers: HostArray | None = None,
        most: float = math.inf,
        reduce: Callable[[Batch], Any] = lambda batch: batch,
        label: str | None = None,
    ) -> Iterator[Any]:
        """NumPy batches of the first `most` steps in the spans, or of those with these `numbers`.

        `reduce` runs on the device, so that less comes to the host. A `label` shows the progress.
        """
        total = int(min(spans.total if numbers is None else len(numbers), most))
        for start in shown(range(0, total, rows), label):
            places = np.arange(start, min(start + rows, total))
            index = spans.index_of(places if numbers is None else numbers[places], rows)
            yield self._on_host(self.read(index, view), reduce)

    def episodes(self, fields: Field | Iterable[Field] | None) -> Iterator[Transition]:
        """Those of the steps that are held now. What has left before it is read is left out."""
        selected, wanted = None if fields is None else Select(fields), self.spec.step
        if selected:
            wanted = only(wanted, as_fields(selected.fields), "episodes' fields")
        rows = self.rows_for(Spec.exactly(wanted).step_bytes, BLOCK_BYTES, BLOCK_STEPS)
        view = as_view({"steps": selected, "flags": Select(["terminated", "truncated"])})
        spans = self.held()
        return _episodes(self.blocks(spans, rows, view), np.cumsum(spans.counts) - 1)

    def _on_host(self, result: T, reduce: Callable[[T], Any] = lambda result: result) -> Any:
        # On CPU, fetching an array whose computation runs out of memory would abort the process.
        return self.run(lambda: jax.device_get(jax.block_until_ready(reduce(result))))


def _episodes(blocks: Iterable[Batch], ring_ends: HostArray) -> Iterator[Transition]:
    """`ring_ends` are the numbers of each ring's last step."""
    begun: list[Transition] = []  # the pieces of an episode that goes on in the next block
    for number, batch in enumerate(blocks):
        is_held = batch.mask["flags"]
        if begun and not is_held[0]:  # the rest of it has left
            yield _joined(begun)
        is_last = ends(batch.data["flags"], is_held.shape)
        is_last = is_last | np.isin(number * len(is_held) + np.arange(len(is_held)), ring_ends)
        steps, is_last = rows_of(batch.data["steps"], np.flatnonzero(is_held)), is_last[is_held]
        start = 0
        for stop in (np.flatnonzero(is_last) + 1).tolist():
            begun.append(rows_of(steps, slice(start, stop)))
            yield _joined(begun)
            start = stop
        if start < len(is_last):
            begun.append(rows_of(steps, slice(start, None)))


def _joined(pieces: list[Transition]) -> Transition:
    """It empties the list. Random keys stay JAX arrays, since NumPy has no type for them."""
    steps = jax.tree.map(
        lambda *x: (jnp if isinstance(x[0], jax.Array) else np).concatenate(x), *pieces
    )
    pieces.clear()
    return steps
