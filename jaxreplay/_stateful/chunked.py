"""Reads an HDF5 or Zarr array so that each of its chunks is decompressed once.

To give any row, such an array must decompress every chunk that the row touches. A chunk may be
thousands of rows long, so reading a few rows at a time would repeat that work for each.
"""

import math
from typing import Any

import jax
import numpy as np

from jaxreplay._ring.names import named_leaves
from jaxreplay._ring.types import PyTree
from jaxreplay._util.messages import warn

MOST_BYTES = 2**29  # that are read ahead, over all leaves


def reading_ahead(steps: PyTree) -> PyTree:
    """The steps, with each chunked leaf as a `ReadAhead`."""
    leaves = named_leaves(steps)
    needs = {
        name: min(rows, leaf.shape[0]) * math.prod(leaf.shape[1:]) * leaf.dtype.itemsize
        for name, leaf in leaves.items()
        if (rows := _chunk_rows(leaf)) > 1
    }
    reads = math.ceil(sum(needs.values()) / MOST_BYTES)
    if reads > 1:
        leaf = leaves[name := max(needs, key=needs.__getitem__)]
        warn(
            f"{name} lies in chunks of {tuple(leaf.chunks)}, and {needs[name] / 1e6:,.0f} MB of "
            f"them share the same rows. So each is decompressed about {reads + 1} times, which is "
            f"slow. Write it in chunks of whole steps, as with chunks={(1, *leaf.shape[1:])}."
        )
    for name in needs:
        rows = min(_chunk_rows(leaves[name]), leaves[name].shape[0])
        leaves[name] = ReadAhead(leaves[name], -(-rows // max(reads, 1)))
    return jax.tree.unflatten(jax.tree.structure(steps), leaves.values())


class ReadAhead:
    """It reads `rows` at a time, and must be sliced from front to back."""

    def __init__(self, array: Any, rows: int) -> None:
        self.array, self.rows, self.shape, self.dtype = array, rows, array.shape, array.dtype
        self.start, self.held = 0, np.empty((0, *array.shape[1:]), array.dtype)

    def __getitem__(self, rows: slice) -> Any:
        start, stop, _ = rows.indices(self.shape[0])
        part = self.held[start - self.start : stop - self.start].copy()
        if len(part) < stop - start:
            self.start += len(self.held)
            del self.held  # before the next rows take its place
            self.held = np.asarray(self.array[self.start : -(-stop // self.rows) * self.rows])
            part = np.concatenate([part, self.held[: stop - self.start]])
        return part


def _chunk_rows(leaf: Any) -> int:
    chunks = getattr(leaf, "chunks", None)
    return chunks[0] if isinstance(chunks, tuple) and chunks and isinstance(chunks[0], int) else 1
