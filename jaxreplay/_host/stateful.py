"""A buffer for Python loops."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxreplay._core import checks
from jaxreplay._core.buffer import Buffer
from jaxreplay._core.settings import whole
from jaxreplay._core.types import Array, Batch, PyTree, Scalar, Stats
from jaxreplay._host.watch import ResetWatch
from jaxreplay._wrappers.sharded import Sharded


class _Writes(NamedTuple):
    """The arguments of writes that wait to run, in this order, with the next call that reads.

    A call into JAX costs more than such a write, so a cycle makes one call in place of three.
    """

    update: tuple[Any, ...] | None = None
    add: tuple[Any, ...] | None = None


class Stateful:
    """Owns a buffer's state and a random key, and writes in place.

    It is for Python loops around environments on the host. Inside `jit`, use the `Buffer`.

    Attributes:
        buffer: The `Buffer` or `Sharded` that it wraps.
        key: The key for the next `sample`, as two uint32. Save it with the state to resume.
    """

    def __init__(self, buffer: Buffer | Sharded, example: PyTree, seed: int = 0) -> None:
        if not isinstance(buffer, Sharded):
            checks.instance("buffer", buffer, Buffer, "a jaxreplay.Buffer")
        self.buffer: Any = buffer
        self.key = jax.random.PRNGKey(whole("seed", seed, 0))
        self.state = buffer.init(example)
        settings = buffer.buffer if isinstance(buffer, Sharded) else buffer
        self._resets = ResetWatch(settings.num_envs)
        # Asking whether it is empty waits for the device, so ask only while it still could be.
        self._may_run_dry = settings.sampler.picks_goals or bool(
            settings.storage and settings.delay
        )

        self._checked: set[Any] = set()  # the kinds of writes that are known to be good

        def advance(state: Any, writes: _Writes) -> Any:
            if writes.update is not None:
                state = buffer.update_priorities(state, *writes.update)
            if writes.add is not None:
                state = buffer.add(state, *writes.add[:2], priority=writes.add[2])
            return state

        def sample(state: Any, key: Array, size: int, beta: Scalar | None) -> tuple[Array, Batch]:
            # Sampling hashes the key, so counting gives fresh bits, and is cheaper than a split.
            return key.at[0].add(1), buffer.sample(state, key, size, beta)

        def cycle(state: Any, writes: _Writes, *arguments: Any) -> tuple[Any, Array, Batch]:
            state = advance(state, writes)
            return state, *sample(state, *arguments)

        self._sample = jax.jit(sample, static_argnums=2)
        self._cycle = jax.jit(cycle, static_argnums=3, donate_argnums=0)
        self._advance, self._extend, self._end = (
            jax.jit(method, donate_argnums=0)
            for method in (advance, buffer.extend, buffer.end_episodes)
        )

    @property
    def state(self) -> Any:
        """The live state, for `save` or the pure methods. Assign to it to restore one.

        The next write reuses its memory; `jax.tree.map(jnp.copy, replay.state)` keeps a snapshot.
        """
        self._flush()
        return self._state

    @state.setter
    def state(self, state: Any) -> None:
        self._has_steps = bool(self.buffer.can_sample(state))
        self._state = state
        self._waiting = _Writes()

    def add(
        self, step: PyTree, where: ArrayLike | None = None, *, priority: ArrayLike | None = None
    ) -> None:
        """As `Buffer.add`. The arrays may be reused as soon as it returns."""
        arguments = _snapshot(step, where, priority)
        on_device = self._check(_Writes(add=arguments))
        if self._waiting.add:
            self._flush()
        self._waiting = _Writes(self._waiting.update, arguments)
        if on_device:  # the caller may go on to donate them
            self._flush()
        else:
            self._resets.see(*arguments[:2])

    def extend(
        self, steps: PyTree, where: ArrayLike | None = None, *, priority: ArrayLike | None = None
    ) -> None:
        """As `Buffer.extend`. It compiles once for each length of the time axis."""
        steps, where, priority = _snapshot(checks.numeric(steps), where, priority)
        self._state = self._extend(self.state, steps, where, priority=priority)

    def sample(self, batch_size: int, beta: Scalar | None = None) -> Batch:
        """As `Buffer.sample`, but it raises `ValueError` if nothing can be drawn."""
        batch_size = checks.sample_arguments(self.key, batch_size, beta)
        if self._may_run_dry or not self._has_steps:
            self._has_steps = self.can_sample()
        if not self._has_steps:
            why = "it is empty"
            if len(self):
                why = f"its {len(self)} steps wait for the delay, or for an episode to finish"
            raise ValueError(f"Cannot sample: {why}. Add steps until can_sample() is true.")
        if any(self._waiting):
            result = self._cycle(self._state, self._waiting, self.key, batch_size, beta)
            (self._state, self.key, batch), self._waiting = result, _Writes()
        else:
            self.key, batch = self._sample(self._state, self.key, batch_size, beta)
        return batch

    def update_priorities(self, index: PyTree, priority: ArrayLike) -> None:
        """As `Buffer.update_priorities`."""
        writes = _Writes(update=_snapshot(index, priority))
        self._check(writes)
        self._flush()
        self._waiting = writes

    def end_episodes(self, where: ArrayLike | None = None) -> None:
        """As `Buffer.end_episodes`."""
        self._state = self._end(self.state, _snapshot(None, where)[1])

    def can_sample(self, min_size: int = 1) -> bool:
        """As `Buffer.can_sample`."""
        return bool(self.buffer.can_sample(self.state, min_size))

    def contents(self) -> tuple[PyTree, Array]:
        """As `Buffer.contents`."""
        return self.buffer.contents(self.state)

    def stats(self) -> Stats:
        """As `Buffer.stats`."""
        return self.buffer.stats(self.state)

    def __len__(self) -> int:
        return int(self.buffer.size(self.state))

    def _flush(self) -> None:
        if any(self._waiting):
            writes, self._waiting = self._waiting, _Writes()
            self._state = self._advance(self._state, writes)

    def _check(self, writes: _Writes) -> bool:
        """Raise now what the writes would raise later. Returns whether they hold JAX arrays."""
        leaves, structure = jax.tree.flatten(writes)
        kinds = [(getattr(x, "shape", None), getattr(x, "dtype", type(x))) for x in leaves]
        if (structure, *kinds) not in self._checked:
            checks.numeric(writes.add and writes.add[0])
            self._advance.eval_shape(self._state, writes)
            self._checked.add((structure, *kinds))
        return any(isinstance(x, jax.Array) for x in leaves)


def _snapshot(tree: PyTree, *arrays: Any) -> tuple[Any, ...]:
    """Copy NumPy inputs: JAX may read them after the call returns, when the caller reuses them."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, jax.core.Tracer):
            raise TypeError("Stateful cannot be used inside jit or scan. Use the Buffer's methods.")
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return jax.tree.map(copy, (tree, *map(checks.unlisted, arrays)))
