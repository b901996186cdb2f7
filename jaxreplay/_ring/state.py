import math
from typing import NamedTuple

import jax

from jaxreplay._ops.dtypes import Counter
from jaxreplay._ops.static import Static
from jaxreplay._ring.names import named_leaves
from jaxreplay._ring.ring import Ring
from jaxreplay._ring.spec import Spec
from jaxreplay._ring.starts import Places, Queue
from jaxreplay._ring.types import Array, PyTree


class Layout(NamedTuple):
    spec: Spec
    description: str  # the settings that shaped one shard, in words
    devices: int | None = None  # under Sharded, whose leaves are the shards' joined end to end
    scalars: tuple[int, ...] = ()  # under Sharded, the leaves that are scalars in a shard


class State(NamedTuple):
    """A buffer's state: an immutable pytree of arrays. Its fields are private.

    Its `repr` shows the settings that shaped it, the bytes that it takes, and a step's leaves.

    Examples:
        >>> jxr.Buffer(4).init(0)
        State(1 rings of 4 steps, ..., ... bytes; step: int32[])
    """

    layout: Static[Layout]
    ring: Ring
    places: Places | None
    queue: Queue | None
    storage: PyTree
    sampler: PyTree
    dropped: Counter  # [2], priorities that were not finite, and those that came too late
    largest: Array  # the largest priority accepted so far

    def __repr__(self) -> str:
        # A leaf may be anything, as in a tree of `vmap`'s axes.
        seeds = getattr(getattr(self.ring, "head", None), "shape", ())[:-1]
        stack = f"a stack of {' x '.join(map(str, seeds))}, each " if seeds else ""
        spec, description, devices, _ = self.layout.value
        shards = f"{devices} shards of " if devices else ""
        arrays = [leaf for leaf in jax.tree.leaves(self) if hasattr(leaf, "dtype")]
        size = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in arrays)
        fields = (
            f"{name}: {x.dtype}{list(x.shape)}" for name, x in named_leaves(spec.step).items()
        )
        return f"State({stack}{shards}{description}, {size:,} bytes; {', '.join(fields)})"
