"""Keeps the processes of one JAX job in step, also when one of them fails."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

T = TypeVar("T")


def together(action: Callable[[], T]) -> T:
    """Run `action` in every process, and return once all have. If one raises, all do."""
    if jax.process_count() == 1:
        return action()
    failed = True
    try:
        result = action()
        failed = False
    finally:
        failures = multihost_utils.process_allgather(np.bool_(failed))
    if failures.any():
        raise RuntimeError(f"The checkpoint failed in process {failures.argmax()}; see its error.")
    return result


def on_first(action: Callable[[], object]) -> None:
    together(action if jax.process_index() == 0 else lambda: None)


def gathered(items: list[Any]) -> list[Any]:
    """The lists of all processes, joined. Their items travel as JSON."""
    if jax.process_count() == 1:
        return items
    text = json.dumps(items).encode()
    longest = multihost_utils.process_allgather(np.int32(len(text))).max()
    texts = multihost_utils.process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
    return [item for row in texts for item in json.loads(row.tobytes())]
