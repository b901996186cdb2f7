import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._ops.arrays import NOWHERE
from jaxreplay._ops.dtypes import saturated

F = TypeVar("F", bound=Callable[..., Any])

_LEAVES = "env", "serial", "goal", "source"


def _unguarded(method: F) -> F:
    """Offsets and rows are usually Python numbers, which a transfer guard would refuse."""

    @functools.wraps(method)
    def allowed(*arguments: Any, **options: Any) -> Any:
        with jax.transfer_guard_host_to_device("allow"):
            return method(*arguments, **options)

    return cast(F, allowed)


# It is registered before it is a dataclass, because JAX 0.5.3 cannot leave out a dataclass's field.
@dataclasses.dataclass(frozen=True, eq=False)
@functools.partial(jax.tree_util.register_dataclass, data_fields=_LEAVES, meta_fields=())
class Index:
    """A handle on stored steps, from `sample` or `locate`. Its fields are private.

    It is a pytree, and `index[...]`, `index.shape` and `len(index)` act on its rows as for an
    array. `jax.tree.map` can select between indices, or join them. An index stays valid while
    more steps are added, and knows when its step has left.

    Examples:
        >>> buffer = jxr.Buffer(4)
        >>> index = buffer.sample(buffer.init(0), jax.random.key(0), 3).index
        >>> index.shape, index[:2].shape
        ((3,), (2,))
    """

    env: Array  # NOWHERE on rows without a step
    serial: Array  # the ring's clock when the step was added
    goal: Array | None = None  # steps ahead to a ranked goal; NOWHERE if the row kept its own
    source: Array | None = None  # which member of a Mixture
    # Under Sharded, the shape that was drawn, while each row is still on the device that drew it.
    # It is no part of the pytree, so whatever could move rows, as `jax.tree.map` can, drops it.
    drawn: tuple[int, ...] | None = None
    # Nor is this, by which a `Stateful` knows an index from before a load.
    timeline: Any = dataclasses.field(default=None, repr=False)

    def __reduce__(self) -> tuple[object, ...]:
        return Index, (self.env, self.serial, self.goal, self.source, self.drawn)

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape of its rows.

        Examples:
            >>> buffer = jxr.Buffer(4)
            >>> buffer.locate(buffer.init(0), [0, -1]).shape
            (2,)
        """
        return self.env.shape

    @_unguarded
    def shift(self, offset: ArrayLike) -> "Index":
        """Returns an index of the steps `offset` later in the same ring, in whatever episode.

        The index and the offset broadcast against each other.

        Examples:
            >>> buffer = jxr.Buffer(4)
            >>> state = buffer.extend(buffer.init(0), np.arange(6))
            >>> window = buffer.locate(state, 0).shift(np.arange(2))
            >>> print(buffer.read(state, window).data)
            [2 3]
        """
        on_device = any(isinstance(leaf, Array) for leaf in jax.tree.leaves(offset))
        offset = jnp.array(offset) if on_device else np.asarray(offset)
        if not (jnp.issubdtype(offset.dtype, jnp.integer) or offset.dtype == object):
            raise TypeError(f"offset must be whole numbers, got {offset.dtype}. Cast it to int.")
        offset = jnp.asarray(saturated(offset))
        shape = jnp.broadcast_shapes(self.shape, offset.shape)
        moved, offset = jax.tree.map(lambda x: jnp.broadcast_to(x, shape), (self, offset))
        return dataclasses.replace(
            moved,
            serial=moved.serial + offset.astype(jnp.uint32),
            goal=None if self.goal is None else jnp.full_like(moved.goal, NOWHERE),
            drawn=self.drawn if len(shape) == len(self.shape) else None,
            timeline=self.timeline,
        )

    def reshape(self, *shape: int | Sequence[int]) -> "Index":
        """Returns the same rows in another shape, as an array's `reshape` does.

        Examples:
            >>> buffer = jxr.Buffer(4)
            >>> buffer.sample(buffer.init(0), jax.random.key(0), (2, 3)).index.reshape(-1).shape
            (6,)
        """
        return dataclasses.replace(
            jax.tree.map(lambda x: x.reshape(*shape), self), timeline=self.timeline
        )

    @_unguarded
    def __getitem__(self, rows: Any) -> "Index":
        picked, lead = jax.tree.map(lambda x: x[rows], self), self.shape[: len(self.drawn or ())]
        stays = picked.shape[: len(lead)] == lead and all(
            x is None or x is ... or (isinstance(x, slice) and x == slice(None))
            for x in (rows if isinstance(rows, tuple) else (rows,))
        )
        return dataclasses.replace(
            picked, drawn=self.drawn if stays else None, timeline=self.timeline
        )

    def __len__(self) -> int:
        return len(self.env)

    def __iter__(self) -> Iterator["Index"]:
        return (self[row] for row in range(len(self)))

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError(
            "An Index is a handle on steps, and not an array of integers. For nearby steps, use "
            "index.shift(offset). To join or choose between indices, use jax.tree.map, as in "
            "jax.tree.map(lambda *x: jnp.concatenate(x), first, second). For numbers, "
            'Buffer.inspect(state, index) gives each step\'s "env" and "age".'
        )

    def __eq__(self, other: object) -> bool:
        if other is not self and isinstance(other, Index | Array | np.ndarray | int):
            self._refuse()  # one False would pass for an answer about every row
        return other is self

    __hash__ = object.__hash__

    # Without `__array__`, NumPy would take an index for a sequence, and make an array of objects.
    __array__ = __int__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __divmod__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __neg__ = _refuse
