"""A block of a table on disk: an Orbax checkpoint of its columns."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreplay._ops.dtypes import bits
from jaxreplay._ops.extras import require
from jaxreplay._ring.saved import Columns
from jaxreplay._ring.types import Array


class UnreadableError(Exception):
    """A block is not as it was written."""


class Blocks(NamedTuple):
    """The blocks in one generation's folder."""

    folder: Path
    checkpointer: Any

    def write(self, name: str, block: Columns) -> dict[str, Any]:
        """Returns the block's entry in the manifest."""
        self.checkpointer.save(self.folder / name, _numbered(block))
        return {"folder": name, "checksum": int(checksum(block))}

    def read(self, entry: dict[str, Any], like: dict[str, Any]) -> Columns:
        """A column without a sharding comes as NumPy, so that it ties the state to no device."""
        ocp, like = require("orbax.checkpoint", "checkpoint"), _numbered(names := like)
        wanted = {
            key: ocp.ArrayRestoreArgs(sharding=x.sharding)
            if x.sharding
            else ocp.RestoreArgs(restore_type=np.ndarray)
            for key, x in like.items()
        }
        try:
            arrays = self.checkpointer.restore(self.folder / entry["folder"], restore_args=wanted)
            block = {column: arrays[str(i)] for i, column in enumerate(sorted(names))}
        except MemoryError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds
            raise UnreadableError(f"{entry['folder']} cannot be read ({error})") from error
        if int(checksum(block)) != entry["checksum"]:
            raise UnreadableError(f"{entry['folder']} fails its checksum")
        return block


@contextlib.contextmanager
def opened(folder: Path) -> Iterator[Blocks]:
    """Orbax misreads paths with characters such as `*` or `?`, so it gets a plainly named link."""
    ocp = require("orbax.checkpoint", "checkpoint")
    handler = ocp.PyTreeCheckpointHandler()
    with tempfile.TemporaryDirectory() as plain, ocp.Checkpointer(handler) as checkpointer:
        (link := Path(plain, "blocks")).symlink_to(folder, target_is_directory=True)
        yield Blocks(link, checkpointer)


def _numbered(block: dict[str, Any]) -> dict[str, Any]:
    """Orbax makes file names of keys, and a leaf's name may hold anything."""
    return {str(number): block[name] for number, name in enumerate(sorted(block))}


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
