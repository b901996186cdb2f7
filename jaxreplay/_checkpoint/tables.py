"""A state as its tables, a block of rows at a time, and a state from those."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from jaxreplay._checkpoint import logical, manifest
from jaxreplay._checkpoint.files import Manifest
from jaxreplay._checkpoint.logical import PerShard
from jaxreplay._offload import runs
from jaxreplay._ops.devices import to_host
from jaxreplay._ops.dtypes import MOST, HostArray
from jaxreplay._ring.state import State
from jaxreplay._ring.types import PyTree
from jaxreplay._util.messages import warn

BLOCK_BYTES = 2**24  # per device. A larger block would be fresh memory each time, which is slow.
PADDING = MOST - 1  # an age that no row has

Block = tuple[HostArray, dict[str, Any]]  # the ages of some rows, and their columns
# From a table's column names and a sharding, or `None` for NumPy, to its blocks, oldest first.
Table = Callable[[list[str], Sharding | None], Iterator[Block]]


class Cut(NamedTuple):
    """How a table is divided into blocks."""

    rows: int  # in a block
    blocks: int
    gathered: int  # rows that the device reads for one; each new number would compile anew


class Source(NamedTuple):
    """All that a state is made from."""

    name: str  # for a warning
    counts: Manifest  # as in the manifest
    tables: Mapping[str, Table]

    @classmethod
    def of(cls, run: PerShard, state: State) -> "Source":
        def blocks(table: str, cut: Cut, *_: object) -> Iterator[Block]:
            for mine in (ages(cut.rows, number) for number in reversed(range(cut.blocks))):
                yield mine, jax.device_get(run(logical.read, table=table)(state, None, mine))

        cut = {name: functools.partial(blocks, name, x) for name, x in cuts(run, state).items()}
        return cls("this state", counts(run, state), cut)

    def restore(self, run: PerShard, example: PyTree) -> State:
        saved = manifest.to_counts(self.counts, run.parts)
        state = run(logical.begin, donate=True)(run.init(example), saved)
        kinds = jax.eval_shape(run(logical.tables), state)

        def fill(state: State, settled: bool) -> State:
            for table in (name for name in self.tables if kinds[name][1].value[0] == settled):
                write = run(logical.write, donate=True, table=table)
                for mine, block in self.tables[table]([*run.columns(state, table)], run.sharding):
                    # The next block is read while this one is written, but no further one.
                    state = write(jax.block_until_ready(state), block, mine)
            return state

        # The sampler comes last, as only steps that found room get their priorities.
        state = fill(run(logical.settle, donate=True)(fill(state, False)), True)
        had, kept = np.sum(self.counts["sizes"]), to_host(state.ring.size).sum()
        if kept < had:
            warn(
                f"Dropped the oldest {had - kept:,} of the {had:,} steps in {self.name}: they do "
                f"not fit this buffer, whose capacity is {run.parts.envs * run.parts.length:,}."
            )
        return jax.block_until_ready(state)


def counts(run: PerShard, state: State) -> Manifest:
    return manifest.from_counts(to_host(run(logical.counts)(state)))


def cuts(run: PerShard, state: State) -> dict[str, Cut]:
    found = {}
    for name, (rows, kind) in to_host(run(logical.tables)(state)).items():
        if rows.any() or not kind.value[1]:
            row_bytes = sum(x.size * x.dtype.itemsize for x in run.columns(state, name).values())
            found[name] = _cut(max(int(rows.max()), 1), row_bytes // run.devices)
    return found


def ages(rows: int, block: int) -> HostArray:
    return np.arange(block * rows, (block + 1) * rows, dtype=np.int32)


def with_frames(
    table: Table, columns: dict[str, runs.Frame], run_of: Callable[[int], runs.Run]
) -> Table:
    """A table whose `columns` hold the numbers of frames, as one that holds the frames."""

    def blocks(names: list[str], _: object) -> Iterator[Block]:
        for all_ages, block in table(names, None):
            envs = len(block[names[0]])
            rows, count, _ = _cut(len(all_ages), envs * sum(x.bytes for x in columns.values()))
            spare = rows * count - len(all_ages)
            all_ages = np.pad(all_ages, (0, spare), constant_values=PADDING)
            block = {
                name: np.pad(x, [(0, spare * (axis == 1)) for axis in range(x.ndim)])
                for name, x in block.items()
            }
            for start in reversed(range(0, len(all_ages), rows)):
                piece = {name: x[:, start : start + rows] for name, x in block.items()}
                for name, frame in columns.items():
                    (piece[name],) = runs.frames(frame, [runs.as_numbers(piece[name])], run_of)
                yield all_ages[start : start + rows], piece

    return blocks


def _cut(depth: int, row_bytes: int) -> Cut:
    most = max(BLOCK_BYTES // max(row_bytes, 1), 1)
    rows = math.ceil(depth / (count := math.ceil(depth / most)))
    return Cut(rows, count, min(2 ** (rows - 1).bit_length(), most))
