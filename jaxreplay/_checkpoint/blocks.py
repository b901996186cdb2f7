"""A block of a table on disk: a file for each device's environments, with an array per column."""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxreplay._checkpoint import files
from jaxreplay._ops.dtypes import HostArray
from jaxreplay._ring.saved import Columns
from jaxreplay._ring.types import AnyArray


def write(
    generation: Path, stem: str, block: Columns, rows: int, axis: int, sharding: Sharding | None
) -> list[files.Entry]:
    """Write the first `rows` of this process's shards. `axis` is that of the environments."""
    shards: dict[tuple[int, int], list[HostArray]] = {}
    for _, column in sorted(block.items()):
        if sharding is None:  # a stack from `pmap` lies on several devices, but is one shard
            shards.setdefault((0, column.shape[axis]), []).append(jax.device_get(column))
            continue
        for shard in jax.device_put(column, sharding).addressable_shards:
            if shard.replica_id == 0:
                envs = shard.index[axis].indices(column.shape[axis])[:2]
                shards.setdefault(envs, []).append(jax.device_get(shard.data))
    kept = (*(slice(None),) * (axis + 1), slice(rows))
    return [
        files.write_arrays(generation, f"{stem}-{envs[0]}", [x[kept] for x in arrays])
        | {"envs": list(envs)}
        for envs, arrays in shards.items()
    ]


def read(
    path: Path, axis: int, entries: list[files.Entry], names: list[str], sharding: Sharding | None
) -> dict[str, AnyArray]:
    """Without a sharding the columns come as NumPy, so that they tie the state to no device."""
    envs, before = entries[-1]["envs"][1], (slice(None),) * axis
    arrays = functools.cache(lambda number: files.read_arrays(path, entries[number]))

    def part(column: int, low: int, high: int) -> HostArray:
        pieces = [
            arrays(number)[column][(*before, slice(max(low - first, 0), high - first))]
            for number, (first, last) in enumerate(entry["envs"] for entry in entries)
            if first < high and low < last
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis)

    def column(number: int) -> AnyArray:
        if sharding is None:
            return part(number, 0, envs)
        places: Any = sharding.addressable_devices_indices_map((1,) * axis + (envs,))
        shards = [
            jax.device_put(part(number, *index[axis].indices(envs)[:2]), device)
            for device, index in places.items()
        ]
        shape = (*shards[0].shape[:axis], envs, *shards[0].shape[axis + 1 :])
        return jax.make_array_from_single_device_arrays(shape, sharding, shards)

    return {name: column(number) for number, name in enumerate(sorted(names))}
