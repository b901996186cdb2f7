"""Spots the commonest mistake in a host loop, which no check of shapes can."""

import warnings
from typing import Any

import jax
import numpy as np

from jaxreplay._core.types import PyTree, Transition


class ResetWatch:
    """Warns if the first truncated episodes all end on the observation that starts the next."""

    def __init__(self, num_envs: int | None) -> None:
        self.shape = () if num_envs is None else (num_envs,)
        self.left = 3  # matches until it warns; 0 once it has stopped looking
        self.final: PyTree = None
        self.cut: Any = np.zeros(self.shape, bool)

    def see(self, step: PyTree, where: Any) -> None:
        """Take a checked step of NumPy arrays."""
        if not self.left or not isinstance(step, Transition) or step.next_obs is None:
            return
        if any(getattr(flag, "shape", ()) != self.shape for flag in step[4:6]):
            return
        taken = np.asarray(True if where is None else where, bool)
        if (rows := self.cut & taken).any():
            pairs = zip(jax.tree.leaves(self.final), jax.tree.leaves(step.obs), strict=False)
            same = all(np.array_equal(np.asarray(a)[rows], np.asarray(b)[rows]) for a, b in pairs)
            self.left = self.left - 1 if same else 0
            if same and not self.left:
                warnings.warn(
                    "Truncated steps keep having a next_obs equal to the next episode's first obs, "
                    "so it is probably the observation after the reset. Store the final "
                    "observation instead, as jaxreplay.gymnasium.Collector does.",
                    stacklevel=3,
                )
        self.final = step.next_obs
        self.cut = taken & np.asarray(step.truncated, bool) & ~np.asarray(step.terminated, bool)
