"""The data files of a checkpoint. The manifest has an entry for each: its name, size and CRC-32."""

import importlib.util
import io
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.lib import format as npy

from jaxreplay._ops.dtypes import HostArray
from jaxreplay._util.messages import require

Manifest: TypeAlias = dict[str, Any]  # JSON, as docs/format.md describes it
Entry: TypeAlias = dict[str, Any]  # a part of a manifest

_NAME = re.compile(r"jaxreplay-data-\d+/\w[\w.-]*")
_PROBE = 2**17  # bytes that are compressed on trial
_WORTH = 4  # data that shrinks less than this is written faster as it is


class UnreadableError(Exception):
    """A file is not as it was written."""


def inside(path: Path, name: object) -> Path:
    """The file that a manifest names, which must lie in one of the checkpoint's own folders."""
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise UnreadableError(f"its manifest names {name!r}, which is no file of a checkpoint")
    return path / name


def named_in(manifest: object) -> Iterator[Entry]:
    if isinstance(manifest, dict) and "file" in manifest and "crc32" in manifest:
        yield manifest
    elif isinstance(manifest, dict | list):
        for value in manifest.values() if isinstance(manifest, dict) else manifest:
            yield from named_in(value)


def write(file: Path, pieces: Iterable[bytes | memoryview]) -> Entry:
    crc = size = 0
    with file.open("xb") as out:
        for piece in pieces:
            crc, size = zlib.crc32(piece, crc), size + out.write(piece)
    return {"file": f"{file.parent.name}/{file.name}", "bytes": size, "crc32": crc}


def opened(path: Path, entry: Entry) -> io.BufferedReader:
    try:
        if (size := (file := inside(path, entry["file"])).stat().st_size) != entry["bytes"]:
            raise UnreadableError(f"{entry['file']} has {size} bytes, not {entry['bytes']}")
        return file.open("rb")
    except FileNotFoundError as error:
        raise UnreadableError(f"{entry['file']} is missing") from error


def read(path: Path, entry: Entry) -> memoryview:
    """A file's bytes, once they have passed their checksum."""
    with opened(path, entry) as file:
        file.readinto(data := np.empty(entry["bytes"], np.uint8).data)
    if zlib.crc32(data) != entry["crc32"]:
        raise UnreadableError(f"{entry['file']} fails its checksum")
    return data


def write_arrays(folder: Path, stem: str, arrays: Sequence[HostArray]) -> Entry:
    """Write arrays as `.npy` files end to end, and compress the whole if that is worth it."""
    pieces: list[bytes | memoryview] = []
    for array in arrays:
        array, header = np.asarray(array, order="C"), io.BytesIO()
        npy.write_array_header_1_0(header, npy.header_data_from_array_1_0(array))
        pieces += [header.getvalue(), array.reshape(-1).view(np.uint8).data]
    if not importlib.util.find_spec("zstandard"):  # hours into a run, a save must not fail for this
        return write(folder / f"{stem}.npy", pieces)
    codec, largest = require("zstandard", "checkpoint").ZstdCompressor(1), max(pieces, key=len)
    probe = largest[max(len(largest) - _PROBE, 0) // 2 :][:_PROBE]
    if len(codec.compress(probe)) * _WORTH > len(probe):
        return write(folder / f"{stem}.npy", pieces)
    stream = codec.compressobj(sum(map(len, pieces)))
    return write(folder / f"{stem}.npy.zst", [*map(stream.compress, pieces), stream.flush()])


def read_arrays(path: Path, entry: Entry) -> list[HostArray]:
    """Views of the file's bytes. `np.load` would copy them again."""
    data, arrays = read(path, entry), []
    if entry["file"].endswith(".zst"):
        data = memoryview(require("zstandard", "checkpoint").decompress(data))
    while data:
        header = io.BytesIO(data[:4096])
        npy.read_magic(header)
        shape, _, dtype = npy.read_array_header_1_0(header)
        arrays.append(np.frombuffer(data, dtype, math.prod(shape), header.tell()).reshape(shape))
        data = data[header.tell() + arrays[-1].nbytes :]
    return arrays
