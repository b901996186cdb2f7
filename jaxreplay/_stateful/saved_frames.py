"""Offloaded frames on their way into a checkpoint, and out of one."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from jaxreplay._checkpoint import folder, io, packs
from jaxreplay._checkpoint.files import Entry, Manifest
from jaxreplay._checkpoint.tables import PADDING, Block, Source, Table
from jaxreplay._offload import runs
from jaxreplay._offload.offloader import Offloader
from jaxreplay._ops.dtypes import HostArray


def begin_save(offloader: Offloader) -> Callable[[Path], Entry]:
    """Returns the work of writing the frames of this moment. None may be freed until it is done.

    That builds on the checkpoint in the folder, if it is this offloader's own.
    """
    keys, blob_of = offloader.frames.snapshot()

    def write(generation: Path) -> Entry:
        earlier = None
        with contextlib.suppress(OSError, ValueError):
            theirs = folder.read_manifest(generation.parent).get("offloaded")
            earlier = theirs if _digest(theirs) in offloader.checkpoints else None
        entry = {"columns": offloader.placeholders.columns}
        entry |= packs.write(generation, keys, blob_of, earlier)
        offloader.checkpoints.add(_digest(entry))
        return entry

    return write


def source(
    path: Path, manifest: Manifest, label: str | None, offloader: Offloader | None
) -> Source:
    """A checkpoint's tables. An empty `offloader` gets the frames, and the tables their numbers."""
    theirs = manifest.get("offloaded")
    saved = packs.Packs.open(path, theirs) if theirs else None
    if not (offloader and saved and _numbers_hold(offloader, manifest, saved.keys)):
        return numbered(offloader, io.source(path, manifest, label=label))
    offloader.frames.adopt(saved.contents(label))
    offloader.checkpoints.add(_digest(theirs))
    return io.source(path, manifest, with_frames=False)


def _numbers_hold(offloader: Offloader, manifest: Manifest, keys: HostArray) -> bool:
    """A frame's number names its leaf by position, and twins in `obs` and `next_obs` share one."""
    placeholders = offloader.placeholders
    theirs, ours = (
        [name for name in names if name in placeholders.by_name]
        for names in (manifest["example"], offloader.names)
    )
    groups = np.unique(((keys >> runs.STREAM_BITS) - 1) // offloader.envs).tolist()
    has_groups = groups == list(range(len(placeholders.groups)))
    return (
        theirs == ours and has_groups and manifest["offloaded"]["columns"] == placeholders.columns
    )


def numbered(offloader: Offloader | None, source: Source) -> Source:
    """Tables that hold frames, as tables that hand those to `offloader` and hold their numbers."""
    if offloader is None:
        return source
    tables = dict(source.tables)
    for name in offloader.placeholders.columns:
        tables[name] = functools.partial(_numbered, offloader, name, tables[name])
    return source._replace(tables=tables)


def _numbered(
    offloader: Offloader, name: str, table: Table, names: list[str], _: object
) -> Iterator[Block]:
    frames = offloader.frames
    for ages, block in table(names, None):
        rows = np.flatnonzero(ages != PADDING)[::-1]  # the oldest first
        for position, group in enumerate(offloader.groups):
            if group.table != name:
                continue
            columns = [block[column] for column in group.columns]
            numbers = np.zeros((len(columns), offloader.envs, len(ages)), np.int64)
            for env in range(offloader.envs):
                stream = frames.stream(position, env)
                if name != "steps":  # a table of single frames
                    numbers[0, env, rows] = frames.append(stream, columns[0][env, rows].tobytes())
                    continue
                for row in rows:
                    stacks = [column[env, row].tobytes() for column in columns]
                    numbers[:, env, row] = np.ravel(frames.put(stream, stacks))
            block.update(zip(group.columns, runs.as_words(numbers), strict=True))
        frames.flush()
        yield ages, block


def _digest(entry: object) -> bytes:
    return hashlib.sha256(json.dumps(entry, sort_keys=True).encode()).digest()
