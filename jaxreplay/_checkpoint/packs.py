"""The offloaded frames of a checkpoint: files of compressed runs, and an index of where each lies.

A file never changes, so a later save can name those of the one before it, and write only new runs.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxreplay._checkpoint import files
from jaxreplay._offload import runs
from jaxreplay._ops.dtypes import HostArray
from jaxreplay._util.messages import shown

PACK_BYTES = 2**24
_LEAST_PACKS = 32  # so that rewriting the half-empty oldest one is a small share of the whole


class Packs(NamedTuple):
    """The four arrays have an entry for each run, in the order of their keys."""

    path: Path
    entries: list[files.Entry]
    keys: HostArray
    pack: HostArray
    offset: HostArray
    length: HostArray

    @classmethod
    def open(cls, path: Path, saved: files.Entry) -> "Packs":
        return cls(path, saved["packs"], *files.read_arrays(path, saved["index"]))

    def contents(self, label: str | None = None) -> Iterator[dict[int, bytes]]:
        """The runs of one file after another, by their keys."""
        order = np.argsort(self.pack, kind="stable")
        ends = np.searchsorted(self.pack[order], np.arange(1, len(self.entries)))
        for entry, rows in zip(shown(self.entries, label), np.split(order, ends), strict=False):
            data = files.read(self.path, entry)
            places = np.stack([self.keys[rows], self.offset[rows], self.length[rows]], 1).tolist()
            yield {key: bytes(data[start : start + length]) for key, start, length in places}

    def reader(self) -> Callable[[int], runs.Compressed]:
        """Returns a function that reads one run. It checks each file on its first use."""
        check = functools.cache(lambda pack: len(files.read(self.path, self.entries[pack])))

        def run_of(key: int) -> runs.Compressed:
            row = np.searchsorted(self.keys, key)
            if row == len(self.keys) or self.keys[row] != key:
                raise files.UnreadableError(f"its index lacks the run {key}")
            check(pack := int(self.pack[row]))
            with files.opened(self.path, self.entries[pack]) as file:
                file.seek(self.offset[row])
                return runs.Compressed(file.read(self.length[row]))

        return run_of


def write(
    generation: Path, keys: HostArray, blob_of: Callable[[int], bytes], earlier: files.Entry | None
) -> files.Entry:
    """Write the runs with these sorted keys, but for those that the `earlier` save can supply."""
    pack, offset, length = (np.full(len(keys), -1, np.int32) for _ in range(3))
    entries: list[files.Entry] = []
    with contextlib.suppress(files.UnreadableError):  # without its index, all is written again
        reusable = _reusable(Packs.open(generation.parent, earlier), keys) if earlier else ()
        for entry, rows, offsets, lengths in reusable:
            pack[rows], offset[rows], length[rows] = len(entries), offsets, lengths
            entries.append(entry)

    # Runs of the same age share a file, so that they also leave it together.
    newest = np.searchsorted(keys, ((keys >> runs.STREAM_BITS) + 1) << runs.STREAM_BITS) - 1
    order = np.argsort(keys - keys[newest], kind="stable")
    new, most = iter(order[pack[order] < 0]), -(-len(keys) // _LEAST_PACKS)

    def blobs() -> Iterator[bytes]:
        size = 0
        for count, row in enumerate(new, 1):
            yield (blob := blob_of(int(keys[row])))
            pack[row], offset[row], length[row] = len(entries), size, len(blob)
            if (size := size + len(blob)) >= PACK_BYTES or count == most:
                return

    while pieces := list(blobs()):
        entries.append(files.write(generation / f"frames-{len(entries)}.zst", pieces))
    index = files.write_arrays(generation, "frames-index", [keys, pack, offset, length])
    return {"index": index, "packs": entries}


def _reusable(
    old: Packs, keys: HostArray
) -> Iterator[tuple[files.Entry, HostArray, HostArray, HostArray]]:
    """The files that are sound and at least half in use, and their runs' rows, offsets, lengths."""
    streams = old.keys >> runs.STREAM_BITS
    whole = np.flatnonzero(streams[:-1] == streams[1:])  # a stream's newest run may have grown
    _, rows, found = np.intersect1d(keys, old.keys[whole], True, return_indices=True)
    order = np.argsort(old.pack[whole[found]], kind="stable")
    rows, old_rows = rows[order], whole[found[order]]
    ends = np.searchsorted(old.pack[old_rows], np.arange(1, len(old.entries)))
    for entry, mine, theirs in zip(
        old.entries, np.split(rows, ends), np.split(old_rows, ends), strict=False
    ):
        if 2 * old.length[theirs].sum() >= entry["bytes"]:
            with contextlib.suppress(files.UnreadableError):
                files.read(old.path, entry)
                yield entry, mine, old.offset[theirs], old.length[theirs]
