"""Reads a block of formats 1 and 2, in which each was an Orbax checkpoint of its columns."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Sharding

from jaxreplay._checkpoint.files import Entry, UnreadableError, inside
from jaxreplay._ops.compat import require_recent
from jaxreplay._ops.dtypes import bits
from jaxreplay._ring.saved import Columns
from jaxreplay._ring.types import Array
from jaxreplay._util.messages import require


def read(
    path: Path, data: str, entry: Entry, names: list[str], sharding: Sharding | None
) -> Columns:
    """Without a sharding the columns come as NumPy, so that they tie the state to no device."""
    require_recent("A checkpoint of format 1 or 2")
    ocp, name = require("orbax.checkpoint", "old-checkpoints"), f"{data}/{entry['folder']}"
    how = ocp.RestoreArgs(restore_type=np.ndarray)
    how = ocp.ArrayRestoreArgs(sharding=sharding) if sharding else how
    wanted = {str(number): how for number in range(len(names))}
    with (
        _plainly_named(inside(path, name)) as folder,
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer,
    ):
        try:
            arrays = checkpointer.restore(folder, restore_args=wanted)
            block = {column: arrays[str(i)] for i, column in enumerate(sorted(names))}
        except MemoryError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds
            raise UnreadableError(f"{name} cannot be read ({error})") from error
    if int(checksum(block)) != entry["checksum"]:
        raise UnreadableError(f"{name} fails its checksum")
    return block


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """Orbax misreads paths with characters such as `*` or `?`, so for those it gets a link."""
    if re.fullmatch(r"[\w/. -]+", folder.as_posix(), re.ASCII):
        yield folder
        return
    with tempfile.TemporaryDirectory() as plain:
        (link := Path(plain, "blocks")).symlink_to(folder.parent, target_is_directory=True)
        yield link / folder.name


@jax.jit
def checksum(block: dict[str, Array]) -> Array:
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
