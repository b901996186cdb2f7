"""A checkpoint's folder: a manifest, which names the files that count.

A save writes a new generation of files and then replaces the manifest in one rename, so at every
moment the folder holds a whole checkpoint, or none yet.
"""

import contextlib
import errno
import json
import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

from jaxreplay._checkpoint import files
from jaxreplay._checkpoint.files import Manifest
from jaxreplay._checkpoint.processes import on_first, together
from jaxreplay._util.messages import require
from jaxreplay._util.version import __version__

FORMAT = 3
_MANIFEST, _DRAFT, _LOCK = "jaxreplay.json", "jaxreplay.json.tmp", "jaxreplay.lock"
_GENERATION = re.compile(r"jaxreplay-data-(\d+)")
_SYSTEM = re.compile(r"\..*|lost\+found|Thumbs\.db|desktop\.ini")  # files that systems leave
_UNSUPPORTED = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL


def resolve(path: str | os.PathLike[str]) -> Path:
    if re.match(r"\w[\w+.-]+://", os.fspath(path)):
        raise ValueError(f"{path} is a URL, but checkpoints need a local or mounted folder.")
    return Path(path).expanduser().resolve()


def damaged(path: Path, cause: str) -> ValueError:
    return ValueError(f"The checkpoint at {path} is damaged: {cause}. Restore it from a copy.")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait until no other save runs in `path`, and keep all others waiting."""

    def take() -> None:
        try:
            held.enter_context(_lock(path / _LOCK))
        except (NotImplementedError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in _UNSUPPORTED:
                raise
            raise OSError(
                f"The file system of {path} has no file locks, which keep two saves from ruining "
                "each other. Mount it with locks (Lustre's flock or localflock, NFS's "
                "local_lock=flock), or save to a local folder and copy that."
            ) from error

    with contextlib.ExitStack() as held:
        on_first(take)
        yield


@contextlib.contextmanager
def _lock(file: Path) -> Iterator[None]:
    """On POSIX it needs no package, which a first save would find missing hours into a run."""
    if sys.platform == "win32":
        # A soft lock is only a file, which a killed job would leave behind for ever.
        with require("filelock", "checkpoint").FileLock(file, fallback_to_soft=False):
            yield
        return
    import fcntl

    with file.open("ab") as opened:
        fcntl.flock(opened, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(opened, fcntl.LOCK_UN)  # closing is not enough after a fork


@contextlib.contextmanager
def new_generation(path: Path) -> Iterator[Path]:
    """A folder for the data of one save, which `commit` makes the one that counts."""
    on_first(lambda: _claim(path))
    with locked(path):
        names = [_GENERATION.fullmatch(entry.name) for entry in path.iterdir()]
        number = max((int(match[1]) for match in names if match), default=0) + 1
        generation = path / f"jaxreplay-data-{number}"
        together(lambda: None)  # waits until every process has chosen the same number
        on_first(lambda: _sweep(path))
        on_first(generation.mkdir)
        try:
            yield generation
        except Exception:
            _sweep(path)  # frees the disk if it is full
            raise


def sync(generation: Path) -> None:
    _sync(*generation.iterdir(), generation)


def commit(generation: Path, manifest: Manifest) -> None:
    """Once the data is synced: switch to the new manifest, and only then remove the old data."""
    path, manifest = generation.parent, {"format": FORMAT, "version": __version__} | manifest

    def switch() -> None:
        try:
            (path / _DRAFT).write_text(json.dumps(manifest | {"crc32": _crc(manifest)}) + "\n")
            _sync(path / _DRAFT, path)
            _rename_draft(path)
        except OSError:
            with contextlib.suppress(OSError):  # the first error is the one to show
                (path / _DRAFT).unlink()
            raise
        _sync(path)
        _sweep(path)

    on_first(switch)


def _rename_draft(path: Path) -> None:
    try:
        os.replace(path / _DRAFT, path / _MANIFEST)
    except OSError as error:
        # A mount that can rename, but may not overwrite, answers that the manifest exists.
        if error.errno not in (*_UNSUPPORTED, errno.EEXIST):
            raise
        raise OSError(
            error.errno,
            f"Could not save to {path}, which is left as it was: its file system cannot rename a "
            "file over another, which is how a save takes effect in one step. Use a mount that can "
            "(Mountpoint for S3 needs an S3 Express One Zone bucket, --allow-overwrite and "
            "--allow-delete), or save to a local folder and copy that.",
        ) from error


def _claim(path: Path) -> None:
    names = {entry.name for entry in path.iterdir()} if path.is_dir() else set()
    ours = _GENERATION, _SYSTEM
    foreign = [n for n in names - {_DRAFT, _LOCK} if not any(x.fullmatch(n) for x in ours)]
    if path.is_file() or (foreign and _MANIFEST not in names):
        raise FileExistsError(
            f"{path} exists and is not a jaxreplay checkpoint, so it was left alone. "
            "Save to a new or empty folder."
        )
    new = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    _sync(*(folder.parent for folder in new))


def _sweep(path: Path) -> None:
    """Remove the data that the manifest does not name. If it cannot be read, all is kept."""
    try:
        names = os.listdir(path)
        manifest = read_manifest(path) if _MANIFEST in names else {}
    except (OSError, ValueError):
        return
    live = {path / entry["file"] for entry in files.named_in(manifest)}
    in_use = {file.parent for file in live}
    for name in filter(_GENERATION.fullmatch, names):
        if path / name in in_use:
            with contextlib.suppress(OSError):
                for file in set((path / name).iterdir()) - live:
                    file.unlink()
        elif name != manifest.get("data"):  # formats 1 and 2 name a whole generation
            shutil.rmtree(path / name, ignore_errors=True)


def _sync(*paths: Path) -> None:
    for path in paths:
        if os.name == "posix":
            _sync_on_posix(path)
        elif not path.is_dir():
            # Windows cannot open a folder, and syncs a file only if it is open for writing.
            with path.open("r+b") as file:
                os.fsync(file.fileno())


def _sync_on_posix(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        # The system drops only what is synced. The check that follows then reads the disk.
        if hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    except OSError as error:  # some mounted buckets cannot sync a folder, and need not
        if error.errno not in _UNSUPPORTED or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def read_manifest(path: Path) -> Manifest:
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
        newer = manifest["format"] > FORMAT
    except (FileNotFoundError, NotADirectoryError):
        why = (
            f"it has no {_MANIFEST}, so no save there finished" if path.exists() else "no such path"
        )
        raise FileNotFoundError(f"There is no checkpoint at {path}: {why}.") from None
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


def _crc(manifest: Manifest) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
