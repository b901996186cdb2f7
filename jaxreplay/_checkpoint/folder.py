"""A checkpoint's folder: a manifest, which names the one generation of data that counts.

A save writes a new generation and then replaces the manifest in one rename, so at every
moment the folder holds a whole checkpoint, or none yet.
"""

import json
import os
import re
import shutil
import zlib
from pathlib import Path
from typing import Any

import jax
from jax.experimental import multihost_utils

FORMAT = 1
_MANIFEST, _DRAFT = "jaxreplay.json", "jaxreplay.json.tmp"
_GENERATION = re.compile(r"jaxreplay-data-(\d+)")


def resolve(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path):
        raise ValueError(f"{path} is a URL, but checkpoints need a local or mounted folder.")
    return Path(path).expanduser().absolute()


def damaged(path: Path, cause: str) -> ValueError:
    return ValueError(f"The checkpoint at {path} is damaged: {cause}. Restore it from a copy.")


def begin(path: Path) -> str:
    """Check that `path` may be written, and name a generation that is not there yet."""
    names = [entry.name for entry in path.iterdir()] if path.is_dir() else []
    foreign = [name for name in names if name != _DRAFT and not _GENERATION.fullmatch(name)]
    if path.is_file() or (foreign and _MANIFEST not in names):
        raise FileExistsError(
            f"{path} exists and is not a jaxreplay checkpoint, so it was left alone. "
            "Save to a new or empty folder."
        )
    numbers = [int(match[1]) for name in names if (match := _GENERATION.fullmatch(name))]
    _barrier("begin")
    return f"jaxreplay-data-{max(numbers, default=0) + 1}"


def commit(path: Path, manifest: dict[str, Any]) -> None:
    _barrier("written")
    if jax.process_index() == 0:
        path.mkdir(parents=True, exist_ok=True)
        manifest = {"format": FORMAT} | manifest
        with open(path / _DRAFT, "w") as file:
            print(json.dumps(manifest | {"crc32": _crc(manifest)}), file=file, flush=True)
            os.fsync(file.fileno())
        os.replace(path / _DRAFT, path / _MANIFEST)
        for entry in path.iterdir():
            if _GENERATION.fullmatch(entry.name) and entry.name != manifest["data"]:
                shutil.rmtree(entry)
    _barrier("committed")


def read_manifest(path: Path) -> dict[str, Any]:
    if not (path / _MANIFEST).is_file():
        why = (
            f"it has no {_MANIFEST}, so no save there finished" if path.exists() else "no such path"
        )
        raise FileNotFoundError(f"There is no checkpoint at {path}: {why}.")
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
        newer = manifest["format"] > FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, f"{_MANIFEST} cannot be read") from error
    if newer:
        raise ValueError(
            f"The checkpoint at {path} has format {manifest['format']}, newer than the {FORMAT} "
            "that this release reads. Upgrade jaxreplay."
        )
    if manifest.pop("crc32", None) != _crc(manifest):
        raise damaged(path, f"{_MANIFEST} fails its checksum")
    return manifest


def _crc(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _barrier(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(f"jaxreplay-{name}")
