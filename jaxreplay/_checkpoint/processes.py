"""Keeps the processes of one JAX job in step, also when one of them fails."""

from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxreplay._ring.types import PyTree


def together(action: Callable[[], object]) -> None:
    """Run `action` in every process, and return once all have. If one raises, all do."""
    if jax.process_count() == 1:
        action()
        return
    failed = True
    try:
        action()
        failed = False
    finally:
        failures = multihost_utils.process_allgather(np.bool_(failed))
    if failures.any():
        raise RuntimeError(f"The checkpoint failed in process {failures.argmax()}; see its error.")


def on_first(action: Callable[[], object]) -> None:
    together(action if jax.process_index() == 0 else lambda: None)


def to_host(tree: PyTree) -> PyTree:
    if jax.process_count() > 1:
        return multihost_utils.process_allgather(tree, tiled=True)
    return jax.device_get(tree)
