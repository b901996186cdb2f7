"""Swaps a step's large leaves for numbers on the way in, and swaps them back on the way out."""

import contextlib
import math
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxreplay._buffer.operation import engine_of
from jaxreplay._buffer.sharded import AnyBuffer
from jaxreplay._offload import runs
from jaxreplay._offload.frame_store import FrameStore
from jaxreplay._offload.placeholders import FrameGroup, Offload, Placeholders
from jaxreplay._ops.dtypes import HostArray
from jaxreplay._ring.names import named_leaves
from jaxreplay._ring.spec import Spec
from jaxreplay._ring.types import AnyArray, Array, Batch, PyTree
from jaxreplay._storage.frames import Stacking
from jaxreplay._util.waiting import Deferred

T = TypeVar("T")


class Offloader:
    """Any thread may finish what it defers. For the rest, the caller keeps other threads out."""

    def __init__(self, settings: Offload, buffer: AnyBuffer, spec: Spec) -> None:
        parts, self.placeholders = engine_of(buffer).parts, Placeholders(settings, buffer, spec)
        self.groups, self.envs, self.names = self.placeholders.groups, parts.envs, [*spec.by_name]
        kinds = [(group.frame, group.how.stack) for group in self.groups]
        self.frames = FrameStore(kinds, self.envs, settings.folder)
        self.checkpoints: set[bytes] = set()  # digests of those whose numbers mean what ours do
        self.undecoded: weakref.WeakSet[Deferred[Any]] = weakref.WeakSet()
        # Asking the state what has left makes the caller wait, so it is done once in so many steps.
        self.interval, self.unfreed = parts.envs * min(max(parts.length // 16, 1), 256), 0

    def inner(self, buffer: AnyBuffer) -> tuple[AnyBuffer, Spec]:
        """The buffer and the steps that hold numbers in place of the frames."""
        return self.placeholders.inner(buffer), self.placeholders.inner_spec

    @property
    def should_free(self) -> bool:
        return self.unfreed >= self.interval

    def numbered(
        self, leaves: list[HostArray], where: AnyArray, env: HostArray | None
    ) -> list[HostArray]:
        """Keep the frames of checked steps in NumPy. Returns the leaves with their numbers."""
        named = dict(zip(self.names, leaves, strict=True))
        rings = range(self.envs) if env is None else env.ravel().tolist()
        rows = np.flatnonzero(where).tolist()
        self.unfreed += len(rows)
        for position, group in enumerate(self.groups):
            stacks = [_split(group, named[name], where.size) for name in group.names]
            numbers = np.zeros((len(stacks), where.size, group.how.stack), np.int64)
            for row in rows:
                stream = self.frames.stream(position, rings[row % len(rings)])
                numbers[:, row] = self.frames.put(stream, [x[row].tobytes() for x in stacks])
            words = runs.as_words(numbers).reshape(len(stacks), *where.shape, *group.shape)
            named.update(zip(group.names, words, strict=True))
        return list(named.values())

    def to_fill(self, steps: PyTree) -> Deferred[PyTree]:
        """Steps from the state, or what a view made of them, with their frames."""
        return self._deferred(lambda: self._filled([steps])[0])

    def batch_to_fill(self, batch: Batch) -> Deferred[Batch]:
        def filled() -> Batch:
            if not isinstance(batch.mask, dict):
                return batch._replace(data=self._filled([batch.data])[0])
            views = self._filled(list(batch.data.values()))
            return batch._replace(data=dict(zip(batch.data, views, strict=True)))

        return self._deferred(filled)

    def _deferred(self, decode: Callable[[], T]) -> Deferred[T]:
        self.undecoded.add(result := Deferred(decode))
        return result

    def _filled(self, views: list[PyTree]) -> list[PyTree]:
        """All in one pass, so that a frame which several of them show is decoded once."""
        # On CPU, fetching an array whose computation runs out of memory would abort the process.
        named = [named_leaves(steps) for steps in jax.block_until_ready(views)]
        for group in self.groups:
            wanted = [(leaves, name) for leaves in named for name in group.names if name in leaves]
            if not wanted:
                continue
            held = [leaves[name] for leaves, name in wanted]
            found = self.frames.read(group.frame, list(map(runs.as_numbers, held)))
            for (leaves, name), leaf in zip(wanted, _joined(group, found, held), strict=True):
                leaves[name] = leaf
        return [
            jax.tree.unflatten(jax.tree.structure(steps), leaves.values())
            for steps, leaves in zip(views, named, strict=True)
        ]

    def check_rewrite(self, values: PyTree) -> None:
        if names := self.placeholders.spec.names_in(values) & self.placeholders.by_name.keys():
            raise ValueError(
                f"{min(names)} is offloaded, so it cannot be rewritten. Keep what changes in the "
                "state, by naming only other leaves in Offload(fields=...)."
            )

    def free(self, oldest: PyTree) -> None:
        """Let go of what came before each ring's `oldest` step, which is zeros in an empty ring."""
        for result in list(self.undecoded):  # they may still need those frames
            result.finish()
        named, bounds, self.unfreed = named_leaves(oldest), [np.zeros(0, np.int64)], 0
        for group in self.groups:
            numbers = np.concatenate([self._numbers(named[name]) for name in group.names], 1)
            bounds.append(np.where(numbers, numbers, numbers.max(1, keepdims=True)).min(1))
        with contextlib.suppress(OSError):  # the next add tells of a full disk
            self.frames.free(np.concatenate(bounds))

    def resume(self, newest: PyTree) -> None:
        """Let the coming steps share frames with each ring's `newest`, after a state was loaded."""
        named = named_leaves(newest)
        for number, group in enumerate(self.groups):
            for env, numbers in enumerate(self._numbers(named[group.names[-1]])):
                stream = self.frames.stream(number, env)
                stream.stack = self.frames.read(group.frame, [numbers])[0].tobytes()
                stream.numbers = numbers.tolist()

    def _numbers(self, placeholder: Array) -> HostArray:
        return runs.as_numbers(jax.device_get(placeholder)).reshape(self.envs, -1)


def _split(group: FrameGroup, leaf: HostArray, count: int) -> HostArray:
    """`[count, ...]`, whose rows' bytes are those of the frames, one after another."""
    shape, stack, axis = group.how
    return leaf.reshape(
        count, math.prod(shape[:axis]), stack, math.prod(shape[axis:]) // stack
    ).swapaxes(1, 2)


def _joined(group: FrameGroup, frames: list[HostArray], placeholders: list[Array]) -> list[Array]:
    """Leaves from their frames, each placed as its placeholder is."""
    arrays, places = [], []
    for stacks, placeholder in zip(frames, placeholders, strict=True):
        lead, place = placeholder.shape[: -len(group.shape)], placeholder.sharding
        if isinstance(place, NamedSharding):
            place = NamedSharding(place.mesh, PartitionSpec(*place.spec[: len(lead)]))
        stacks = stacks.view(group.dtype)
        arrays.append(stacks if group.how.axis else stacks.reshape(lead + group.how.shape))
        places.append(place if placeholder.committed else None)
    arrays = jax.device_put(arrays, places if any(places) else None)
    return [_join(group.how, x) for x in arrays] if group.how.axis else arrays


_join = jax.jit(Stacking.join, static_argnums=0)  # NumPy moves a last axis several times slower
