"""One pass over the steps that can be drawn, in a shuffled order."""

import collections
import math
from collections.abc import Iterator

import numpy as np

from jaxreplay._ops.arrays import NOWHERE
from jaxreplay._ring.index import Index
from jaxreplay._ring.types import Batch
from jaxreplay._stateful.coordinator import Coordinator
from jaxreplay._stateful.gateway import Gateway
from jaxreplay._stateful.prefetcher import Coming


class Epoch(Iterator[Batch]):
    """Steps are shuffled by their ring and their place in it, which a checkpoint keeps."""

    def __init__(
        self, gateway: Gateway[Coordinator], shape: tuple[int, ...], seed: int, start: int
    ) -> None:
        steps, rng = gateway.run(Coordinator.drawable), np.random.default_rng(seed)
        self._first_key = int(
            rng.integers(2**63)
        )  # a key is hashed, so counting up gives fresh bits
        order, padding = rng.permutation(len(steps)), (0, -len(steps) % math.prod(shape))
        self._env = np.pad(steps.env[order], padding, constant_values=NOWHERE).reshape(-1, *shape)
        self._serial = np.pad(steps.serial[order], padding).reshape(-1, *shape)
        if start > len(self._env):
            raise ValueError(
                f"start={start}, but this epoch has only {len(self._env)} batches. Count them from "
                "the start of the epoch, and keep the batch size."
            )
        self._gateway, self._timeline = gateway, steps.timeline
        self._numbers = self._left = range(start, len(self._env))
        self._ahead = collections.deque[Coming]()  # the first of those that are left

    def __len__(self) -> int:
        return len(self._numbers)

    def __next__(self) -> Batch:
        if (batch := self._gateway.run(self._next)) is None:
            raise StopIteration
        return batch

    def _next(self, coordinator: Coordinator) -> Coming | None:
        for number in self._left[len(self._ahead) : coordinator.options.prefetch + 1]:
            index = Index(self._env[number], self._serial[number], timeline=self._timeline)
            self._ahead.append(coordinator.visit(index, self._first_key + number))
        self._left = self._left[1:]
        return self._ahead.popleft() if self._ahead else None
