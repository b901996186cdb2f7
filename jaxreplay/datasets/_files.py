"""One message for a file that cannot be read, whichever library tried."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from jaxreplay._util.messages import require
from jaxreplay.datasets._steps import Unread

Location: TypeAlias = str | os.PathLike[str]


class Unreadable(ValueError):
    """Its message names the file already."""


class Missing(FileNotFoundError):
    """So does this one's."""


def absolute(path: Location) -> Path:
    """Episodes are read later, when the working folder may be another."""
    return Path(path).expanduser().absolute()


def inside(root: Path, name: str) -> Path:
    """A path from a dataset's metadata. Only its text is judged, as files may be links."""
    if not (path := Path(os.path.normpath(root / name))).is_relative_to(os.path.normpath(root)):
        raise Unreadable(
            f"The metadata in {root} names the file {name}, which lies outside that folder. Move "
            "or link the file into it, and correct the metadata."
        )
    return root / path.relative_to(os.path.normpath(root))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (Unreadable, Missing, MemoryError, ImportError, PermissionError):
        raise
    except Exception as error:  # each library has its own kinds, and several for a damaged file
        raise _explained(path, error) from None


def _explained(path: Path, error: Exception) -> Exception:
    if not path.exists():
        return Missing(f"{path} is missing. Check the path, or download the file.")
    if path.is_dir():
        return Unreadable(f"{path} is a folder, but a file is needed here.")
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            return Unreadable(f"{path} is only a Git LFS pointer. Fetch it with `git lfs pull`.")
    return Unreadable(
        f"{path} cannot be read: it is cut short, damaged or of another format. Download it again. "
        f"The error was {type(error).__name__}: {error}"
    )


@contextlib.contextmanager
def hdf5(path: Path) -> Iterator[Any]:
    with reading(path), require("h5py", "datasets").File(path, "r") as file:
        yield file


def unread_array(path: Path, name: str) -> Unread:
    def read() -> Any:
        with hdf5(path) as file:
            return file[name][()]

    return Unread(read)


@contextlib.contextmanager
def npz(path: Path) -> Iterator[Any]:
    with reading(path), path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
        yield arrays


def check_holds(where: object, found: Collection[str], needed: Iterable[str], fix: str) -> None:
    for name in needed:
        if name not in found:
            raise Unreadable(
                f"{where} has no {name!r}, only {', '.join(found) or 'nothing'}. {fix}"
            )


def check_rows(where: object, shapes: dict[str, tuple[int, ...]], rows: int) -> None:
    for name, shape in shapes.items():
        if shape[:1] != (rows,):
            raise Unreadable(
                f"In {where}, {name} has the shape {shape}, but there are {rows:,} rows. Every "
                "array needs as many. If the file is sound, leave that one out, as with fields=."
            )
