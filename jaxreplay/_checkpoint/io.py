"""`save` and `load`. They move one block of rows at a time, so the state is never held twice."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Sharding

from jaxreplay._buffer.buffer import Buffer
from jaxreplay._buffer.methods import spec_of
from jaxreplay._buffer.sharded import Sharded
from jaxreplay._checkpoint import (
    blocks,
    files,
    folder,
    logical,
    manifest,
    old_blocks,
    tables,
    validation,
)
from jaxreplay._checkpoint.files import Entry, Manifest
from jaxreplay._checkpoint.logical import PerShard
from jaxreplay._checkpoint.packs import Packs
from jaxreplay._checkpoint.processes import gathered, on_first, together
from jaxreplay._offload.runs import Frame
from jaxreplay._ring import checks
from jaxreplay._ring.state import State
from jaxreplay._ring.types import PyTree
from jaxreplay._util.messages import shown
from jaxreplay._util.signals import SignalsHeld

T = TypeVar("T")


def save(path: str | os.PathLike[str], buffer: Buffer | Sharded, state: State) -> None:
    """Write a checkpoint to the folder `path`, and return nothing.

    If it returns, the checkpoint loads: an existing one is replaced only once the new one has
    been read back and is on the disk. No other folder is ever replaced. A second save to the
    same folder waits for the first, and so do signal handlers, though Ctrl-C interrupts it.

    Args:
        path: A folder. With several processes, all call this, with a path that they share.
        buffer: The `Buffer` or `Sharded` that made the state.
        state: Its state, or a stack of states from `vmap` or `pmap`.

    Examples:
        >>> buffer = jxr.Buffer(4)
        >>> jxr.save("replay", buffer, buffer.add(buffer.init(0), 7))
    """
    with SignalsHeld(allow_ctrl_c=True):
        write(path, buffer, state)


def load(path: str | os.PathLike[str], buffer: Buffer | Sharded, example: PyTree) -> State:
    """Read a checkpoint. The state continues bit for bit as the saved one would have.

    The capacity, the view, hindsight and the number of devices may differ from those saved.
    A smaller capacity keeps the newest steps, and warns of what it dropped. While another
    process saves there, it gives the old state or the new one.

    Args:
        path: A folder that `save` or `Stateful.save` wrote.
        buffer: The `Buffer` or `Sharded` that will use the state.
        example: As for `init`. It must match the saved one, also in dtypes. Only a reward or a
            flag that was saved with the shape `[1]` may be a scalar, and the reverse.

    Returns:
        A state, or a stack of states if one was saved.

    Examples:
        >>> buffer, larger = jxr.Buffer(4), jxr.Buffer(8)
        >>> jxr.save("replay", buffer, buffer.add(buffer.init(0), 7))
        >>> print(larger.size(jxr.load("replay", larger, example=0)))
        1
    """

    def restore(path: Path, saved: Manifest) -> State:
        run = PerShard(buffer, tuple(saved["stack"]))
        about = manifest.describe(run.parts, spec_of(buffer, example))
        return source(path, manifest.matched(path, saved, about)).restore(run, example)

    return read(path, restore)


def write(
    path: str | os.PathLike[str],
    buffer: Buffer | Sharded,
    state: State,
    more: Callable[[Path, Manifest], Manifest] = lambda generation, written: {},
) -> None:
    """`more` may write further files into the new folder, and returns its part of the manifest."""
    path, run = folder.resolve(path), PerShard(buffer, _stack_of(state))
    about = manifest.describe(run.parts, state.layout.value.spec) | {"stack": run.stack}
    about |= tables.counts(run, state)
    cuts = tables.cuts(run, state)
    with folder.new_generation(path) as generation:
        try:
            about["tables"] = [
                _write_table(run, state, generation, number, name, cut)
                for number, (name, cut) in enumerate(cuts.items())
            ]
            about |= more(generation, about)
            new = [x for x in files.named_in(about) if (path / x["file"]).parent == generation]
            together(lambda: folder.sync(generation))
            on_first(lambda: [len(files.read(path, entry)) for entry in new])
        except (files.UnreadableError, OSError) as error:
            failure = OSError(f"Could not save to {path}, which is left as it was: {error}")
            failure.errno = getattr(error, "errno", None)
            raise failure from error
        folder.commit(generation, about)


def read(path: str | os.PathLike[str], restore: Callable[[Path, Manifest], T]) -> T:
    """Returns `restore(path, manifest)`, and tries it again if a save took its files away."""
    path = folder.resolve(path)

    def attempt(saved: Manifest) -> T:
        try:
            validation.check(path, saved)
            return restore(path, saved)
        except files.UnreadableError as error:
            raise folder.damaged(path, str(error)) from error

    saved = folder.read_manifest(path)
    # Readers take no lock at first, so that many can read at once, and from a read-only folder.
    if jax.process_count() == 1:
        try:
            return attempt(saved)
        except ValueError:
            if folder.read_manifest(path) == saved:
                raise
    with folder.locked(path) if os.access(path, os.W_OK) else contextlib.nullcontext():
        return attempt(folder.read_manifest(path))


def source(
    path: Path, saved: Manifest, with_frames: bool = True, label: str | None = None
) -> tables.Source:
    """A checkpoint's tables. Without `with_frames`, offloaded columns keep their numbers.

    With a `label`, reading a table shows its progress.
    """
    index, theirs = saved.get("stack_index", ()), saved.get("saved_names", {})
    axis = len(saved["stack"]) + len(index)  # of the environments, in the files
    read_block: Callable[..., Any] = functools.partial(blocks.read, path, axis)
    if saved["format"] < 3:
        read_block = functools.partial(old_blocks.read, path, saved["data"])

    def each_block(
        table: Entry, names: list[str], sharding: Sharding | None
    ) -> Iterator[tables.Block]:
        wanted = [theirs.get(name, name) for name in names]
        shape = (*np.shape(saved["sizes"]), table["rows"])
        for number, entry in shown(list(enumerate(table["blocks"]))[::-1], label):
            read = together(
                functools.partial(read_block, entry, wanted, None if index else sharding)
            )
            block = {
                name: read[x][index] if index else read[x]
                for name, x in zip(names, wanted, strict=True)
            }
            if any(column.shape[: len(shape)] != shape for column in block.values()):
                raise files.UnreadableError(f"the blocks of {table['name']!r} are not {shape}")
            for name, inner in saved.get("reshaped", {}).items():
                if name in block and block[name].shape != shape + inner:
                    block[name] = block[name].reshape(shape + inner)
            yield tables.ages(table["rows"], number), block

    found: dict[str, tables.Table] = {
        table["name"]: functools.partial(each_block, table) for table in saved["tables"]
    }
    if with_frames and (offloaded := saved.get("offloaded")):
        run_of = Packs.open(path, offloaded).reader()
        for name, columns in offloaded["columns"].items():
            frames = {n: Frame(x["dtype"], tuple(x["shape"]), x["run"]) for n, x in columns.items()}
            found[name] = tables.with_frames(found[name], frames, run_of)
    return tables.Source(str(path), saved, found)


def _stack_of(state: State) -> tuple[int, ...]:
    checks.instance("state", state, State, "this buffer's state")
    if isinstance(state.ring.head, jax.core.Tracer):
        raise TypeError(
            "save writes files, so call it outside jit and vmap. To save many seeds, pass it "
            "the whole stack of states that vmap returned."
        )
    return state.ring.head.shape[:-1]


def _write_table(
    run: PerShard, state: State, generation: Path, number: int, name: str, cut: tables.Cut
) -> Entry:
    def gather(block: int) -> PyTree:
        ages = block * cut.rows + tables.ages(cut.gathered, 0)
        return run(logical.read, table=name)(state, None, ages)

    coming, entries = gather(0), []
    for i in range(cut.blocks):
        # The device gathers the next block while this one is written.
        block, coming = coming, i + 1 < cut.blocks and gather(i + 1)
        where = len(run.stack), run.sharding
        write = functools.partial(
            blocks.write, generation, f"{number}-{i}", block, cut.rows, *where
        )
        entries.append(sorted(gathered(together(write)), key=lambda entry: entry["envs"]))
    return {"name": name, "rows": cut.rows, "columns": sorted(block), "blocks": entries}
