"""Spots the commonest mistake in a host loop, which no check of shapes can."""

import warnings
from typing import Any

import jax
import numpy as np

from jaxreplay._types import PyTree, Transition


class ResetWatch:
    """Warns if the first truncated episodes all end on the observation that starts the next."""

    def __init__(self) -> None:
        self.left = 3
        self.last: tuple[PyTree, Any] | None = None

    def see(self, step: PyTree, where: Any) -> None:
        if not self.left or not isinstance(step, Transition):
            return
        if isinstance(step.truncated, jax.Array) or step.next_obs is None:
            self.left = 0  # looking would wait for the device
            return
        taken = np.asarray(True if where is None else where, bool)
        if self.last is not None and (rows := self.last[1] & taken).any():
            before, now = jax.tree.leaves(self.last[0]), jax.tree.leaves(step.obs)
            pairs = zip(before, now, strict=False)
            if not all(np.array_equal(np.asarray(a)[rows], np.asarray(b)[rows]) for a, b in pairs):
                self.left = 0
                return
            self.left -= 1
            if not self.left:
                warnings.warn(
                    "Truncated steps keep having a next_obs equal to the next episode's first obs, "
                    "so it is probably the observation after the reset. Store the final "
                    "observation instead, as jaxreplay.gymnasium.Collector does.",
                    stacklevel=3,
                )
        cut = np.logical_and(step.truncated, np.logical_not(step.terminated))
        self.last = (step.next_obs, cut & taken) if cut.shape == np.shape(cut & taken) else None
