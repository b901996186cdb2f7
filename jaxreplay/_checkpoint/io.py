"""`save` and `load`. They move one block of rows at a time, so the state is never held twice."""

import functools
import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreplay import _checks
from jaxreplay._arrays import bits
from jaxreplay._buffer import Buffer, State
from jaxreplay._checkpoint import folder, logical
from jaxreplay._counter import Counter
from jaxreplay._extras import require
from jaxreplay._sharded import Sharded, ShardedState
from jaxreplay._spec import named_leaves
from jaxreplay._types import Array, PyTree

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
    run = _Runner(buffer, _stack_of(buffer, state))
    sizes = _to_host(run(logical.sizes)(state))
    counters, largest = _to_host(run(logical.counts)(state))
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
    run = _Runner(buffer, tuple(manifest["stack"]))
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

    saved, kept = np.sum(manifest["sizes"]), _to_host(run(logical.sizes)(state))["steps"].sum()
    if kept < saved:
        warnings.warn(
            f"Dropped the oldest {saved - kept:,} of the {saved:,} steps in {path}: they do not "
            f"fit capacity={run.settings.capacity:,}.",
            stacklevel=2,
        )
    return state


class _Runner:
    """Runs a function of `logical` on every shard of every state in a stack."""

    def __init__(self, buffer: Buffer | Sharded, stack: tuple[int, ...]) -> None:
        self.buffer, self.stack = buffer, stack
        self.sharding: Any
        if isinstance(buffer, Sharded):
            self.settings, self.devices = buffer.buffer, buffer._peers.count
            self.sharding = NamedSharding(buffer.mesh, P(*(None for _ in stack), buffer.axis))
            return
        _checks.instance("buffer", buffer, Buffer, "a Buffer or a Sharded")
        if jax.process_count() > 1:
            raise ValueError("With several processes, checkpoints need a Sharded buffer.")
        self.settings, self.devices, self.sharding = buffer, 1, jnp.zeros(()).sharding

    def __call__(self, function: Callable[..., Any], donate: bool = False, **fixed: str) -> Any:
        """Returns `(state, per_env=None, ages=None) -> result`."""
        compiled = _donating if donate else _reading
        return functools.partial(compiled, function, tuple(fixed.items()), self.stack, self.buffer)

    def init(self, example: PyTree) -> Any:
        init: Any = self.buffer.init
        for size in reversed(self.stack):
            init = jax.vmap(init, in_axes=None, axis_size=size)
        placed = self.sharding if isinstance(self.buffer, Sharded) else None
        return jax.jit(init, out_shardings=placed)(example)

    def block(self, state: Any, table: str, rows: int) -> dict[str, jax.ShapeDtypeStruct]:
        ages = np.arange(rows, dtype=np.int32)
        block = jax.eval_shape(self(logical.read, table=table), state, None, ages)
        return {
            n: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.sharding)
            for n, x in block.items()
        }


def _run(
    function: Callable[..., Any],
    fixed: tuple[tuple[str, str], ...],
    stack: tuple[int, ...],
    buffer: Buffer | Sharded,
    state: Any,
    per_env: PyTree = None,
    ages: Array | None = None,
) -> Any:
    def local(buffer: Buffer, state: State, *arguments: PyTree) -> Any:
        buffer._check(state)
        return function(buffer, state, *(x for x in arguments if x is not None), **dict(fixed))

    def one(state: Any, per_env: PyTree) -> Any:
        if isinstance(buffer, Sharded):
            return buffer._map(local, state, (per_env, P(buffer.axis)), (ages, P()))
        return local(buffer, state, per_env, ages)

    return functools.reduce(lambda f, _: jax.vmap(f), stack, one)(state, per_env)


_reading = jax.jit(_run, static_argnums=(0, 1, 2))
_donating = jax.jit(_run, static_argnums=(0, 1, 2), donate_argnums=4)


def _stack_of(buffer: Buffer | Sharded, state: Any) -> tuple[int, ...]:
    sharded = isinstance(buffer, Sharded)
    _checks.instance("state", state, ShardedState if sharded else State, "this buffer's state")
    head = state.shards.ring.head if sharded else state.ring.head
    if isinstance(head, jax.core.Tracer):
        raise TypeError(
            "save writes files, so call it outside jit and vmap. It takes a stack whole."
        )
    return head.shape[: -2 if sharded else -1]


def _to_host(tree: PyTree) -> PyTree:
    if jax.process_count() > 1:
        return multihost_utils.process_allgather(tree, tiled=True)
    return jax.device_get(tree)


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
