"""A buffer for Python loops."""

import warnings
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxreplay import _checks
from jaxreplay._buffer import Buffer
from jaxreplay._config import whole
from jaxreplay._sharded import Sharded
from jaxreplay._types import Array, Batch, PyTree, Scalar, Stats, Transition


class Stateful:
    """Owns a buffer's state and a random key, and writes in place.

    It is for Python loops around environments on the host. Inside `jit`, use the `Buffer`.

    Attributes:
        buffer: The `Buffer` or `Sharded` that it wraps.
        key: The key for the next `sample`. May be replaced.
    """

    def __init__(self, buffer: Buffer | Sharded, example: PyTree, seed: int = 0) -> None:
        if not isinstance(buffer, Sharded):
            _checks.instance("buffer", buffer, Buffer, "a jaxreplay.Buffer")
        self.buffer: Any = buffer
        self.key = jax.random.key(whole("seed", seed, 0))
        self.state = buffer.init(example)
        self._resets = _ResetWatch()
        settings = buffer.buffer if isinstance(buffer, Sharded) else buffer
        # Asking whether it is empty waits for the device, so ask only while it still could be.
        self._may_run_dry = settings.sampler.picks_goals or bool(
            settings.storage and settings.delay
        )

        def sample(state: Any, key: Array, size: int, beta: Scalar | None) -> tuple[Array, Batch]:
            key, now = jax.random.split(key)
            return key, buffer.sample(state, now, size, beta)

        self._sample = jax.jit(sample, static_argnums=2)
        self._add, self._extend, self._update, self._end = (
            jax.jit(method, donate_argnums=0)
            for method in (buffer.add, buffer.extend, buffer.update_priorities, buffer.end_episodes)
        )

    @property
    def state(self) -> Any:
        """The live state, for `save` or the pure methods. Assign to it to restore one.

        The next write reuses its memory; `jax.tree.map(jnp.copy, replay.state)` keeps a snapshot.
        """
        return self._state

    @state.setter
    def state(self, state: Any) -> None:
        self._has_steps = bool(self.buffer.can_sample(state))
        self._state = state

    def add(
        self, step: PyTree, where: ArrayLike | None = None, *, priority: ArrayLike | None = None
    ) -> None:
        """As `Buffer.add`. The arrays may be reused as soon as it returns."""
        step, where, priority = _snapshot(step, where, priority)
        self._state = self._add(self._state, step, where, priority=priority)
        self._resets.see(step, where)

    def extend(
        self, steps: PyTree, where: ArrayLike | None = None, *, priority: ArrayLike | None = None
    ) -> None:
        """As `Buffer.extend`. It compiles once for each length of the time axis."""
        steps, where, priority = _snapshot(steps, where, priority)
        self._state = self._extend(self._state, steps, where, priority=priority)

    def sample(self, batch_size: int, beta: Scalar | None = None) -> Batch:
        """As `Buffer.sample`, but it raises `ValueError` if nothing can be drawn."""
        batch_size = _checks.sample_arguments(self.key, batch_size, beta)
        if self._may_run_dry or not self._has_steps:
            self._has_steps = self.can_sample()
        if not self._has_steps:
            why = "it is empty"
            if len(self):
                why = f"its {len(self)} steps wait for the delay, or for an episode to finish"
            raise ValueError(f"Cannot sample: {why}. Add steps until can_sample() is true.")
        self.key, batch = self._sample(self._state, self.key, batch_size, beta)
        return batch

    def update_priorities(self, index: PyTree, priority: ArrayLike) -> None:
        """As `Buffer.update_priorities`."""
        self._state = self._update(self._state, *_snapshot(index, priority))

    def end_episodes(self, where: ArrayLike | None = None) -> None:
        """As `Buffer.end_episodes`."""
        self._state = self._end(self._state, *_snapshot(None, where)[1:])

    def can_sample(self, min_size: int = 1) -> bool:
        """As `Buffer.can_sample`."""
        return bool(self.buffer.can_sample(self._state, min_size))

    def contents(self) -> tuple[PyTree, Array]:
        """As `Buffer.contents`."""
        return self.buffer.contents(self._state)

    def stats(self) -> Stats:
        """As `Buffer.stats`."""
        return self.buffer.stats(self._state)

    def __len__(self) -> int:
        return int(self.buffer.size(self._state))


def _snapshot(tree: PyTree, *arrays: Any) -> tuple[Any, ...]:
    """Copy NumPy inputs: JAX may read them after the call returns, when the caller reuses them."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError("Stateful cannot be used inside jit or scan. Use the Buffer's methods.")
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return jax.tree.map(copy, (tree, *map(_checks.unlisted, arrays)))


class _ResetWatch:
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
