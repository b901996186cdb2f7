"""`save` and `load`. They move one block of rows at a time, so the state is never held twice."""

import contextlib
import math
import os
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay._buffer.buffer import Buffer
from jaxreplay._buffer.methods import spec_of
from jaxreplay._buffer.sharded import Sharded
from jaxreplay._checkpoint import blocks, folder, logical, manifest
from jaxreplay._checkpoint.processes import to_host
from jaxreplay._checkpoint.runner import Runner
from jaxreplay._ops.compat import require_recent
from jaxreplay._ops.extras import require
from jaxreplay._ring import checks
from jaxreplay._ring.state import State
from jaxreplay._ring.types import PyTree

BLOCK_BYTES = 2**26  # per device


def save(path: str | os.PathLike[str], buffer: Buffer | Sharded, state: State) -> None:
    """Write a checkpoint to the folder `path`, and return nothing. Needs the `checkpoint` extra.

    If it returns, the checkpoint loads: an existing one is replaced only once the new one has
    been read back and is on the disk. No other folder is ever replaced. A second save to the
    same folder waits for the first.

    Args:
        path: A folder. With several processes, all call this, with a path that they share.
        buffer: The `Buffer` or `Sharded` that made the state.
        state: Its state, or a stack of states from `vmap` or `pmap`.

    Examples:
        >>> buffer = jxr.Buffer(4)
        >>> jxr.save("replay", buffer, buffer.add(buffer.init(0), 7))
    """
    path = _prepare(path)
    run = Runner(buffer, _stack_of(state))
    about = manifest.describe(run.parts, state.layout.value.spec) | {"stack": run.stack}
    about |= manifest.from_counts(to_host(run(logical.counts)(state)))
    depths, version = {}, 1
    for name, (rows, kind) in to_host(run(logical.tables)(state)).items():
        if rows.any() or kind.value[1] == 1:  # empty newer tables are left out, for older readers
            depths[name], version = max(int(rows.max()), 1), max(version, kind.value[1])

    with folder.new_generation(path) as generation:
        try:
            with blocks.opened(generation) as disk:
                tables = [
                    _write(run, state, disk, number, *table)
                    for number, table in enumerate(depths.items())
                ]
                for table in tables:
                    like = run.block(state, table["name"], table["rows"])
                    for entry in table["blocks"]:
                        disk.read(entry, like)
        except (blocks.UnreadableError, OSError, ValueError) as error:  # ValueError: TensorStore's
            raise OSError(
                f"Could not save to {path}, which is left as it was. Is the disk full? {error}"
            ) from error
        folder.commit(generation, {"format": version} | about | {"tables": tables})


def load(path: str | os.PathLike[str], buffer: Buffer | Sharded, example: PyTree) -> State:
    """Read a checkpoint. The state continues bit for bit as the saved one would have.

    The capacity, the view, hindsight and the number of devices may differ from those saved.
    A smaller capacity keeps the newest steps, and warns of what it dropped. While another
    process saves there, it gives the old state or the new one.

    Args:
        path: A folder that `save` wrote.
        buffer: The `Buffer` or `Sharded` that will use the state.
        example: As for `init`. It must match the saved one exactly, also in dtypes.

    Returns:
        A state, or a stack of states if one was saved.

    Examples:
        >>> buffer, larger = jxr.Buffer(4), jxr.Buffer(8)
        >>> jxr.save("replay", buffer, buffer.add(buffer.init(0), 7))
        >>> print(larger.size(jxr.load("replay", larger, example=0)))
        1
    """
    path = _prepare(path)
    saved = folder.read_manifest(path)
    # Readers take no lock at first, so that many can read at once, and from a read-only folder.
    if jax.process_count() == 1:
        try:
            return _read(path, saved, buffer, example)
        except ValueError:
            if folder.read_manifest(path) == saved:
                raise
    with folder.locked(path) if os.access(path, os.W_OK) else contextlib.nullcontext():
        return _read(path, folder.read_manifest(path), buffer, example)


def _prepare(path: str | os.PathLike[str]) -> Path:
    require_recent("A checkpoint")
    require("orbax.checkpoint", "checkpoint")
    return folder.resolve(path)


def _stack_of(state: State) -> tuple[int, ...]:
    checks.instance("state", state, State, "this buffer's state")
    if isinstance(state.ring.head, jax.core.Tracer):
        raise TypeError(
            "save writes files, so call it outside jit and vmap. To save many seeds, pass it "
            "the whole stack of states that vmap returned."
        )
    return state.ring.head.shape[:-1]


def _write(
    run: Runner, state: State, disk: blocks.Blocks, number: int, name: str, depth: int
) -> dict[str, Any]:
    row_bytes = sum(x.size * x.dtype.itemsize for x in run.block(state, name, 1).values())
    count = math.ceil(depth / max(BLOCK_BYTES * run.devices // row_bytes, 1))
    read, rows = run(logical.read, table=name), math.ceil(depth / count)
    entries = [disk.write(f"{number}-{i}", read(state, None, _ages(rows, i))) for i in range(count)]
    return {"name": name, "rows": rows, "blocks": entries}


def _read(path: Path, saved: dict[str, Any], buffer: Buffer | Sharded, example: PyTree) -> State:
    run = Runner(buffer, tuple(saved["stack"]))
    spec = spec_of(buffer, example)
    manifest.compare(path, saved, manifest.describe(run.parts, spec))
    state = run(logical.begin, donate=True)(run.init(example), manifest.to_counts(saved, run.parts))
    kinds = jax.eval_shape(run(logical.tables), state)

    def fill(state: State, settled: bool) -> State:
        for table in (x for x in saved["tables"] if kinds[x["name"]][1].value[0] == settled):
            write = run(logical.write, donate=True, table=table["name"])
            like = run.block(state, table["name"], table["rows"])
            for number, entry in enumerate(table["blocks"]):
                block = disk.read(entry, like)
                state = jax.block_until_ready(write(state, block, _ages(table["rows"], number)))
        return state

    try:
        with blocks.opened(path / saved["data"]) as disk:
            # The sampler comes last, as only steps that found room get their priorities.
            state = fill(run(logical.settle, donate=True)(fill(state, False)), True)
    except blocks.UnreadableError as error:
        raise folder.damaged(path, f"{saved['data']}/{error}") from error

    had, kept = np.sum(saved["sizes"]), to_host(state.ring.size).sum()
    if kept < had:
        warnings.warn(
            f"Dropped the oldest {had - kept:,} of the {had:,} steps in {path}: they do not fit "
            f"this buffer, whose capacity is {run.parts.envs * run.parts.length:,}.",
            stacklevel=3,
        )
    return state


def _ages(rows: int, block: int) -> Any:
    return np.arange(block * rows, (block + 1) * rows, dtype=np.int32)
