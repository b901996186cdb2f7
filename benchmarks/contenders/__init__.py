"""Each library's side of the benchmarks, in a file of its own."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

_LIBRARIES = "cpprb", "tensordict", "torch", "torchrl"


def peer(module: str, function: str, /, **options: Any) -> Callable[..., Any]:
    """A contender that is imported on use, as a machine may lack its library."""

    def contender(*arguments: Any, **more: Any) -> Any:
        imported = importlib.import_module(f"contenders.{module}")
        return getattr(imported, function)(*arguments, **options, **more)

    return contender


@contextlib.contextmanager
def skipped_if_missing(name: str) -> Iterator[None]:
    """Skips the rest of the block, and says so, if a peer's library is not installed."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _LIBRARIES:  # any other is a fault, which a tiny run must show
            raise
        print(f"Skipped {name}: {error.name} is not installed.", flush=True)
