"""`save` and `load`. They move one block of rows at a time, so the state is never held twice."""

import functools
import math
import os
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreplay._checkpoint import folder, logical
from jaxreplay._checkpoint.runner import Runner, stack_of, to_host
from jaxreplay._core.buffer import Buffer
from jaxreplay._core.extras import require
from jaxreplay._core.spec import named_leaves
from jaxreplay._core.types import Array, PyTree
from jaxreplay._ops.arrays import bits
from jaxreplay._ops.counter import Counter
from jaxreplay._wrappers.sharded import Sharded, ShardedState

BLOCK_BYTES = 2**26  # per device


def save(path: str | os.PathLike[str], buffer: Buffer | Sharded, state: Any) -> None:
    """Write a checkpoint to the folder `path`. Needs the `checkpoint` extra.

    An existing checkpoint is replaced only once the new one is whole, and no other folder ever is.

    Args:
        path: A folder. With several processes, all call this, with a path that they share.
        buffer: The `Buffer` or `Sharded` that made the state.
        state: Its state, or a stack of states from `vmap`.
    """
    ocp, path = require("orbax.checkpoint", "checkpoint"), folder.resolve(path)
    run = Runner(buffer, stack_of(buffer, state))
    sizes = to_host(run(logical.sizes)(state))
    counters, largest = to_host(run(logical.counts)(state))
    counts = {n: c.high.astype(np.uint64) << 32 | c.low for n, c in counters.items()}
    manifest: dict[str, Any] = {
        "data": folder.begin(path),
        "settings": _settings(run.settings),
        "example": _layout(state),
        "stack": run.stack,
        "clocks": counts.pop("clocks").tolist(),
        "sizes": sizes["steps"].tolist(),
        "max_priority": largest.max(-1).tolist(),
        **{name: count.sum(-1).tolist() for name, count in counts.items()},
        "tables": [],
    }
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
        for name, size in sizes.items():
            read, depth = run(logical.read, table=name), max(int(size.max()), 1)
            row_bytes = sum(x.size * x.dtype.itemsize for x in run.block(state, name, 1).values())
            blocks = math.ceil(depth / max(BLOCK_BYTES * run.devices // row_bytes, 1))
            table: dict[str, Any] = {"name": name, "rows": math.ceil(depth / blocks), "blocks": []}
            for number in range(blocks):
                block = read(state, None, _ages(table, number))
                where = f"{len(manifest['tables'])}-{number}"
                checkpointer.save(path / manifest["data"] / where, _numbered(block))
                table["blocks"].append({"folder": where, "checksum": int(_checksum(block))})
            manifest["tables"].append(table)
    folder.commit(path, manifest)


def load(path: str | os.PathLike[str], buffer: Buffer | Sharded, example: PyTree) -> Any:
    """Read a checkpoint. The state continues bit for bit as the saved one would have.

    The capacity, the view, hindsight and the number of devices may differ from those saved.
    A smaller capacity keeps the newest steps, and warns of what it dropped.

    Args:
        path: A folder that `save` wrote.
        buffer: The `Buffer` or `Sharded` that will use the state.
        example: As for `init`. It must match the saved one exactly, also in dtypes.

    Returns:
        A state, or a stack of states if one was saved.
    """
    ocp, path = require("orbax.checkpoint", "checkpoint"), folder.resolve(path)
    manifest = folder.read_manifest(path)
    run = Runner(buffer, tuple(manifest["stack"]))
    _compare(path, "Buffer", manifest["settings"], _settings(run.settings))
    _compare(path, "example", manifest["example"], _layout(jax.eval_shape(buffer.init, example)))

    def fill(state: Any, table: dict[str, Any]) -> Any:
        name, write = table["name"], run(logical.write, donate=True, table=table["name"])
        like = run.block(state, name, table["rows"])
        for number, entry in enumerate(table["blocks"]):
            where = f"{manifest['data']}/{entry['folder']}"
            try:
                arrays = checkpointer.restore(
                    path / where, ocp.args.StandardRestore(_numbered(like))
                )
            except Exception as error:  # Orbax and TensorStore raise many kinds
                raise folder.damaged(path, f"{where} cannot be read ({error})") from error
            block = {column: arrays[str(i)] for i, column in enumerate(sorted(like))}
            if int(_checksum(block)) != entry["checksum"]:
                raise folder.damaged(path, f"{where} fails its checksum")
            state = jax.block_until_ready(write(state, block, _ages(table, number)))
        return state

    state = run(logical.begin, donate=True)(
        run.init(example), _saved_counts(manifest, run.settings)
    )
    tables = {table["name"]: table for table in manifest["tables"]}
    priorities = tables.pop("priorities", None)
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as checkpointer:
        state = run(logical.settle, donate=True)(functools.reduce(fill, tables.values(), state))
        if priorities is not None:  # last, as only steps that found room get theirs
            state = fill(state, priorities)
    largest = np.array(manifest["max_priority"], np.float32)[..., None].repeat(
        run.settings._envs, -1
    )
    state = run(logical.finish, donate=True)(state, largest)

    saved, kept = np.sum(manifest["sizes"]), to_host(run(logical.sizes)(state))["steps"].sum()
    if kept < saved:
        warnings.warn(
            f"Dropped the oldest {saved - kept:,} of the {saved:,} steps in {path}: they do not "
            f"fit capacity={run.settings.capacity:,}.",
            stacklevel=2,
        )
    return state


def _ages(table: dict[str, Any], block: int) -> Any:
    return np.arange(block * table["rows"], (block + 1) * table["rows"], dtype=np.int32)


def _numbered(block: dict[str, Any]) -> dict[str, Any]:
    """Orbax makes file names of keys, and a leaf's name may hold anything."""
    return {str(number): block[name] for number, name in enumerate(sorted(block))}


@jax.jit
def _checksum(block: dict[str, Array]) -> Array:
    """A sum of words weighted by odd numbers that depend on their place, but not on sharding."""
    total = jnp.uint32(0)
    for name in sorted(block):
        words = bits(block[name]).astype(jnp.uint32)
        place = jnp.zeros_like(words)
        for axis, size in enumerate(words.shape):
            place = place * size + lax.broadcasted_iota(jnp.uint32, words.shape, axis)
        weights = place * np.uint32(0x9E3779B2) + 1
        total = total * 31 + jnp.sum((words ^ words >> 16) * weights, dtype=jnp.uint32)
    return total


def _settings(buffer: Buffer) -> dict[str, Any]:
    settings: dict[str, Any] = {"num_envs": buffer.num_envs, "delay": buffer.delay}
    for role, part in ("sampler", buffer.sampler), ("storage", buffer._storage):
        settings[role] = type(part).__name__
        for setting in part.saved_settings:
            for name, value in named_leaves(getattr(part, setting), setting).items():
                # Samplers compute in float32, so 0.6 and float32(0.6) are one setting.
                shortest = np.asarray(value, np.float32).astype(str).astype(float).tolist()
                settings[name] = value if type(value) is int else shortest
    return settings


def _layout(state: Any) -> dict[str, str]:
    spec = state.shards.spec if isinstance(state, ShardedState) else state.spec
    return {name: f"{x.dtype}{list(x.shape)}" for name, x in named_leaves(spec.step).items()}


def _compare(path: Path, what: str, saved: dict[str, Any], given: dict[str, Any]) -> None:
    faults = [
        f"{name} was {saved.get(name, 'absent')} and is now {given.get(name, 'absent')}"
        for name in saved | given
        if saved.get(name) != given.get(name)
    ]
    if faults:
        raise ValueError(
            f"The {what} does not match the checkpoint at {path}: {'; '.join(faults)}. "
            "Load it with what it was saved with."
        )


def _saved_counts(manifest: dict[str, Any], buffer: Buffer) -> dict[str, Any]:
    def counter(count: Any) -> Counter:
        return Counter(count.astype(np.uint32), (count >> 32).astype(np.uint32))

    clock, first = np.array(manifest["clocks"], np.uint64), np.arange(buffer._envs) == 0
    saved = {
        "head": (clock % buffer._length).astype(np.int32),
        "size": np.minimum(manifest["sizes"], buffer._length).astype(np.int32),
        "clock": counter(clock),
    }
    for name in ("nonfinite", "stale"):
        count = np.array(manifest[f"{name}_updates"], np.uint64)
        saved[name] = counter(count[..., None] * first)
    return saved
