"""What the library tells a user beside its results: warnings, progress, and missing packages."""

import importlib
import inspect
import sys
import time
import traceback
import warnings
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

_NOT_THE_USER = "jaxreplay", "jax", "dataclasses", "contextlib"


def warn(message: str) -> None:
    frames = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    outside = (n for n, name in enumerate(modules, 1) if name.split(".")[0] not in _NOT_THE_USER)
    warnings.warn(message, stacklevel=next(outside, 1))


T = TypeVar("T")

PATIENCE = 2.0  # seconds until progress is shown


def shown(work: Collection[T], label: str | None) -> Iterator[T]:
    """The package needs only JAX and NumPy, so this stands in for a progress bar.

    Without a `label` it shows nothing.
    """
    due, is_shown = time.monotonic() + PATIENCE, False
    for done, item in enumerate(work):
        if label and time.monotonic() > due:
            due, is_shown = time.monotonic() + 0.5, True
            print(f"\r{label}: {done / len(work):.0%}", end="", file=sys.stderr, flush=True)
        yield item
    if is_shown:
        print(f"\r{label}: 100%", file=sys.stderr)


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}, which comes with jaxreplay's {extra!r} extra ({error}). "
            f'In a clone of jaxreplay, run: pip install ".[{extra}]"'
        ) from error
