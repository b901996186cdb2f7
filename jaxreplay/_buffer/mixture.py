"""One batch from several buffers."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreplay._buffer.buffer import Buffer
from jaxreplay._buffer.methods import BatchSize
from jaxreplay._buffer.operation import engine_of
from jaxreplay._buffer.sharded import Sharded, Spread
from jaxreplay._ops.arrays import NOWHERE, expand
from jaxreplay._ops.compat import without_explicit_axes
from jaxreplay._ring import checks
from jaxreplay._ring.checks import Numbers, detached
from jaxreplay._ring.index import Index
from jaxreplay._ring.names import named_leaves
from jaxreplay._ring.settings import check_range
from jaxreplay._ring.state import State
from jaxreplay._ring.types import Array, Batch, Scalar


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Mixture:
    """Draws one batch from several buffers, whose views give the same structure.

    `states` is a dict with the same keys; add to each through its own buffer. Rows are
    interleaved, so that any run of them has about the same mix. Weights and probabilities are
    the members' own, and an empty member's rows are masked.

    Attributes:
        buffers: A dict of `Buffer`s or `Sharded` buffers.
        shares: A dict of Python numbers with the same keys. Row counts follow their proportions,
            by largest remainder. If that leaves a member with no row, each row's member is random.

    Examples:
        >>> buffer = jxr.Buffer(4, sampler=jxr.Prioritized())
        >>> mixture = jxr.Mixture({"demo": buffer, "own": buffer}, {"demo": 1, "own": 3})
        >>> states = {"demo": buffer.add(buffer.init(0), 7), "own": buffer.init(0)}
        >>> states["own"] = buffer.add(states["own"], 1)
        >>> print(mixture.sample(states, jax.random.key(0), 4).data)
        [1 7 1 1]
    """

    buffers: Mapping[Any, Buffer | Sharded]
    shares: Mapping[Any, float]

    def __post_init__(self) -> None:
        checks.instance("buffers", self.buffers, Mapping, "a dict of buffers")
        for name, buffer in self.buffers.items():
            if hasattr(type(buffer), "state"):
                raise TypeError(
                    f"A Mixture's members are Buffers or Sharded buffers, but {name!r} is a "
                    "Stateful. Use Stateful.mix for those."
                )
            engine_of(buffer)
        object.__setattr__(self, "shares", fixed_shares(self.buffers, self.shares))
        object.__setattr__(self, "buffers", {name: self.buffers[name] for name in self.shares})

    def __hash__(self) -> int:
        return hash((*self.buffers.items(), *self.shares.values()))

    def sample(
        self,
        states: Mapping[Any, State],
        key: Array,
        batch_size: BatchSize,
        beta: Scalar | None = None,
        *,
        shares: Mapping[Any, Scalar] | None = None,
    ) -> Batch:
        """Returns one `Batch` of all members' rows, each through its member's view and sampler.

        `key`, `batch_size` and `beta` are as for `Buffer.sample`.

        `shares` replaces the mixture's own for this call, and may be traced. Each row's member is
        then random, with these chances, so a share may follow a schedule or be less than one row.
        That draws a whole batch from each member. If all traced shares are 0, all rows are masked.

        Examples:
            >>> buffer = jxr.Buffer(4, sampler=jxr.Prioritized())
            >>> mixture = jxr.Mixture({"demo": buffer, "own": buffer}, {"demo": 1, "own": 3})
            >>> states = {"demo": buffer.add(buffer.init(0), 7), "own": buffer.init(0)}
            >>> print(mixture.sample(states, jax.random.key(0), 4).mask)  # "own" is empty
            [False  True False False]
        """
        key = checks.key(key, "sample(states, key, batch_size)")
        shape = checks.batch_shape(batch_size, beta)
        states = _by_member("states", self.buffers, states)
        if shares is None and (counts := row_counts(self.shares, shape[-1])):
            return _sample(self, states, key, detached(beta), shape, counts)
        shares = _checked(self.buffers, self.shares if shares is None else shares)
        return _sample_by_chance(self, states, key, detached(beta), shares, shape)

    def update_priorities(
        self, states: Mapping[Any, State], index: Index, priority: Numbers
    ) -> dict[Any, State]:
        """Returns the new states, after updating each row in the member that it came from.

        Examples:
            >>> buffer = jxr.Buffer(4, sampler=jxr.Prioritized())
            >>> mixture = jxr.Mixture({"demo": buffer, "own": buffer}, {"demo": 1, "own": 3})
            >>> states = {"demo": buffer.add(buffer.init(0), 7), "own": buffer.init(0)}
            >>> batch = mixture.sample(states, jax.random.key(0), 4)
            >>> states = mixture.update_priorities(states, batch.index, batch.data)
            >>> print(buffer.stats(states["demo"]).max_priority)
            7.0
        """
        self.source(index)
        return _update(
            self, _by_member("states", self.buffers, states), index, checks.amounts(priority)
        )

    def can_sample(self, states: Mapping[Any, State], min_size: ArrayLike = 1) -> Array:
        """Returns whether every member has at least `min_size` steps that can be drawn.

        Examples:
            >>> buffer = jxr.Buffer(4, sampler=jxr.Prioritized())
            >>> mixture = jxr.Mixture({"demo": buffer, "own": buffer}, {"demo": 1, "own": 3})
            >>> states = {"demo": buffer.add(buffer.init(0), 7), "own": buffer.init(0)}
            >>> print(mixture.can_sample(states))
            False
        """
        states = _by_member("states", self.buffers, states)
        flags = (buffer.can_sample(states[name], min_size) for name, buffer in self.buffers.items())
        return functools.reduce(jnp.logical_and, flags)

    def source(self, index: Index) -> Array:
        """Returns each row's member, as its place among the sorted keys.

        Examples:
            >>> buffer = jxr.Buffer(4, sampler=jxr.Prioritized())
            >>> mixture = jxr.Mixture({"demo": buffer, "own": buffer}, {"demo": 1, "own": 3})
            >>> states = {"demo": buffer.add(buffer.init(0), 7), "own": buffer.init(0)}
            >>> print(mixture.source(mixture.sample(states, jax.random.key(0), 4).index))
            [1 0 1 1]
        """
        return source_of(index)

    def tree_flatten(self) -> tuple[Any, Any]:
        return list(self.buffers.values()), tuple(self.shares.items())

    @classmethod
    def tree_unflatten(cls, shares: Any, buffers: Any) -> "Mixture":
        self = object.__new__(cls)  # skips the checks, as JAX also rebuilds around placeholders
        vars(self).update(
            buffers=dict(zip(dict(shares), buffers, strict=True)), shares=dict(shares)
        )
        return self


def source_of(index: Index) -> Array:
    checks.instance("index", index, Index, "batch.index, or a slice of it")
    if index.source is None:
        raise TypeError("This index does not come from a Mixture. Pass it to its own buffer.")
    return index.source


def fixed_shares(members: Mapping[Any, object], shares: Mapping[Any, Any]) -> dict[Any, float]:
    """As Python's numbers, in the order of their sorted keys."""
    shares = _checked(members, shares)
    if any(isinstance(share, jax.core.Tracer) for share in shares.values()):
        raise TypeError(
            "shares decide how many rows a member draws, so they must be Python numbers, "
            "but they are traced. Pass traced ones to sample(..., shares=)."
        )
    return {name: float(shares[name]) for name in sorted(members)}


def row_counts(shares: Mapping[Any, float], rows: int) -> tuple[int, ...] | None:
    """Each member's rows, or `None` if one whose share rounds to no row would never be drawn."""
    # Rounded, so that float errors do not decide a tie.
    exact = [round(rows * share / sum(shares.values()), 9) for share in shares.values()]
    counts = [math.floor(x) for x in exact]
    by_remainder = sorted(range(len(shares)), key=lambda i: round(counts[i] - exact[i], 9))
    for member in by_remainder[: rows - sum(counts)]:
        counts[member] += 1
    return tuple(counts) if sum(map(bool, counts)) == sum(map(bool, shares.values())) else None


def interleaved(batches: dict[Any, Batch], counts: tuple[int, ...]) -> Batch:
    """So many of each member's rows."""
    return without_explicit_axes(functools.partial(_mixed, counts), _alike(batches))


def picked(batches: dict[Any, Batch], key: Array, shares: Mapping[Any, Scalar]) -> Batch:
    """Each row from a random member."""
    chances = jnp.stack([jnp.asarray(shares[name], jnp.float32) for name in batches])
    return without_explicit_axes(_picked, key, chances, _alike(batches))


def _by_member(name: str, members: Mapping[Any, object], given: Any) -> dict[Any, Any]:
    if not isinstance(given, Mapping) or set(given) != set(members):
        got = list(given) if isinstance(given, Mapping) else f"a {type(given).__name__}"
        raise ValueError(f"{name} must be a dict with the keys {list(members)}, got {got}.")
    return dict(given)


def _checked(members: Mapping[Any, object], shares: Mapping[Any, Any]) -> dict[Any, Any]:
    for name, share in _by_member("shares", members, shares).items():
        check_range(f"shares[{name!r}]", share)
    is_traced = any(isinstance(share, jax.core.Tracer) for share in shares.values())
    if not is_traced and not any(shares.values()):
        raise ValueError(f"At least one share must be above 0, got {shares}.")
    return {name: checks.amounts(share) for name, share in shares.items()}


@functools.partial(jax.jit, static_argnums=(4, 5))
def _sample(
    mixture: Mixture,
    states: Mapping[Any, State],
    key: Array,
    beta: Any,
    shape: tuple[int, ...],
    counts: tuple[int, ...],
) -> Batch:
    batches = {}
    for number, ((name, buffer), rows) in enumerate(
        zip(mixture.buffers.items(), counts, strict=True)
    ):
        if isinstance(engine := engine_of(buffer), Spread):
            engine.share(f"The number of rows for {name!r}", rows)
        # A member with no rows draws some anyway, so the batch's structure ignores the shares.
        drawn = rows or getattr(engine, "devices", 1)
        batch = buffer.sample(
            states[name], jax.random.fold_in(key, number), (*shape[:-1], drawn), beta
        )
        batches[name] = batch
    return interleaved(batches, counts)


@functools.partial(jax.jit, static_argnums=5)
def _sample_by_chance(
    mixture: Mixture,
    states: Mapping[Any, State],
    key: Array,
    beta: Any,
    shares: Any,
    shape: tuple[int, ...],
) -> Batch:
    batches = {
        name: buffer.sample(states[name], jax.random.fold_in(key, number), shape, beta)
        for number, (name, buffer) in enumerate(mixture.buffers.items())
    }
    return picked(batches, jax.random.fold_in(key, len(batches)), shares)


def _picked(key: Array, chances: Array, batches: list[Batch]) -> Batch:
    chances = jnp.where(chances > 0, chances, 0)
    member = jax.random.categorical(key, jnp.log(chances), shape=batches[0].weight.shape)

    def pick(first: Array, *others: Array) -> Array:
        for number, other in enumerate(others, 1):
            first = jnp.where(expand(member == number, other), other, first)
        return first

    batch, any_chance = jax.tree.map(pick, *_labelled(batches)), chances.max() > 0
    index = dataclasses.replace(batch.index, env=jnp.where(any_chance, batch.index.env, NOWHERE))
    probability, weight = (jnp.where(any_chance, x, 0) for x in (batch.probability, batch.weight))
    mask = jax.tree.map(lambda x: x & any_chance, batch.mask)
    return Batch(batch.data, index, probability, weight, mask, batch.relabeled)


def _labelled(batches: list[Batch]) -> list[Batch]:
    """The batches with one structure, and with their member's number in their index."""
    relabels = any(batch.relabeled is not None for batch in batches)
    ranks = any(batch.index.goal is not None for batch in batches)

    def uniform(number: int, batch: Batch) -> Batch:
        env, goal, relabeled = batch.index.env, batch.index.goal, batch.relabeled
        if ranks and goal is None:
            goal = jnp.full_like(env, NOWHERE)
        if relabels and relabeled is None:
            relabeled = jnp.zeros_like(env, bool)
        index = Index(env, batch.index.serial, goal, jnp.full_like(env, number))
        return batch._replace(index=index, relabeled=relabeled)

    return [uniform(*pair) for pair in enumerate(batches)]


def _mixed(counts: tuple[int, ...], batches: list[Batch]) -> Batch:
    before = (slice(None),) * (axis := batches[0].weight.ndim - 1)
    # Each member's rows lie evenly along the batch.
    order = np.argsort(
        np.concatenate([(np.arange(n) + 0.5) / max(n, 1) for n in counts]), kind="stable"
    )

    def mix(*leaves: Array) -> Array:
        own = [x[(*before, slice(rows))] for x, rows in zip(leaves, counts, strict=True)]
        return jnp.concatenate(own, axis)[(*before, order)]

    return jax.tree.map(mix, *_labelled(batches))


def _alike(batches: dict[Any, Batch]) -> list[Batch]:
    """The batches in the first one's structure. They may differ in what `Select` made `None`."""
    lead = next(iter(batches.values())).weight.ndim
    leaves = {
        name: named_leaves(batch.data, "data") | named_leaves(batch.mask, "mask")
        for name, batch in batches.items()
    }
    layouts = {
        name: {leaf: f"{x.dtype}{list(x.shape[lead:])}" for leaf, x in found.items()}
        for name, found in leaves.items()
    }
    (first, expected), *others = layouts.items()
    for name, layout in others:
        if differing := [x for x in expected | layout if expected.get(x) != layout.get(x)]:
            ours, theirs = (x.get(differing[0], "missing") for x in (expected, layout))
            raise ValueError(
                f"A Mixture's members must give batches alike, but {differing[0]} is {ours} in "
                f"{first!r} and {theirs} in {name!r}. Match their views and examples."
            )
    structure = jax.tree.structure((batches[first].data, batches[first].mask))
    found = []
    for name, batch in batches.items():
        data, mask = jax.tree.unflatten(structure, [leaves[name][leaf] for leaf in expected])
        found.append(batch._replace(data=data, mask=mask))
    return found


@jax.jit
def _update(
    mixture: Mixture, states: Mapping[Any, State], index: Index, priority: Array
) -> dict[Any, State]:
    own, source = dataclasses.replace(index, source=None), mixture.source(index)
    return {
        name: buffer.update_priorities(states[name], own, priority, where=source == number)
        for number, (name, buffer) in enumerate(mixture.buffers.items())
    }
