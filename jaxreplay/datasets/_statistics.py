"""What a policy's inputs and actions are normalised by."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxreplay._ops.dtypes import HostArray
from jaxreplay._ring.names import Field, as_fields, named_leaves, only
from jaxreplay._ring.types import PyTree, Transition
from jaxreplay._util.messages import warn
from jaxreplay.datasets._episodes import Episodes, unread
from jaxreplay.datasets._steps import in_memory

_BLOCK = 2**22  # numbers that are turned into float64 at a time


class Statistics(NamedTuple):
    """Each entry is a step with only the named leaves, as `Select` gives it, in float64.

    Attributes:
        mean: Over all steps.
        std: As NumPy's, which divides by the number of steps.
        min: The least value of each entry.
        max: The largest.
        quantiles: As `np.quantile` gives them, so their axis comes first.

    Examples:
        >>> datasets.statistics(datasets.lerobot("pick_cube"), "action").mean.obs is None
        True
    """

    mean: PyTree
    std: PyTree
    min: PyTree
    max: PyTree
    quantiles: PyTree


def statistics(
    episodes: Iterable[Transition], fields: Field | Iterable[Field], quantiles: Sequence[float] = ()
) -> Statistics:
    """Returns the `Statistics` of some leaves, over all steps.

    Args:
        episodes: Any iterable of them, such as `replay.episodes()`. Of `Episodes` it decodes no
            picture that is not named, unless a function was mapped over them, which gets them all.
        fields: The leaves, named as for `Select`.
        quantiles: Numbers from 0 to 1. For these it holds the named leaves of all episodes in
            memory, and otherwise only those of one.

    Examples:
        >>> demos = datasets.lerobot("pick_cube")
        >>> scale = datasets.statistics(demos, ["action", "observation.state"], [0.01, 0.99])
        >>> scale.std.obs["observation.state"].shape, scale.quantiles.action.shape
        ((3,), (2, 2))
    """
    fields, shares = as_fields(fields), np.asarray(quantiles, np.float64)
    if not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(f"quantiles must lie between 0 and 1, got {quantiles}.")
    if isinstance(episodes, Transition) or not isinstance(episodes, Iterable):
        raise TypeError(
            f"statistics takes several episodes, got a {type(episodes).__name__}. For one, pass "
            "[episode], and for a Stateful, replay.episodes(fields)."
        )
    totals: dict[str, _Totals] = {}
    for number, steps in enumerate(
        unread(episodes) if isinstance(episodes, Episodes) else episodes
    ):
        named = only(steps, fields, "statistics' fields")
        leaves = {name: np.asarray(x) for name, x in named_leaves(in_memory(named)).items()}
        if not number:
            structure = jax.tree.structure(named)
            totals = {name: _Totals(leaf.shape[1:], shares) for name, leaf in leaves.items()}
        shapes = {name: leaf.shape[1:] for name, leaf in leaves.items()}
        if shapes != (expected := {name: total.mean.shape for name, total in totals.items()}):
            raise ValueError(
                f"Episode {number} has steps of {shapes}, but the first has {expected}."
            )
        for name, leaf in leaves.items():
            if np.isfinite(totals[name].mean).all() and not np.isfinite(leaf).all():
                warn(f"{name} is not finite in episode {number}, so nor are its statistics.")
            totals[name].add(leaf)
    if not any(total.count for total in totals.values()):
        raise ValueError("statistics needs at least one step and one field, but there is none.")
    results = zip(*(total.result() for total in totals.values()), strict=True)
    return Statistics(*(jax.tree.unflatten(structure, leaves) for leaves in results))


class _Totals:
    """One leaf's, merged block by block as in Chan, Golub and LeVeque (1979)."""

    def __init__(self, shape: tuple[int, ...], shares: HostArray) -> None:
        self.count, self.mean, self.squares = 0, np.zeros(shape), np.zeros(shape)
        self.least, self.most = np.full(shape, np.inf), np.full(shape, -np.inf)
        self.shares, self.kept = shares, list[HostArray]()

    def add(self, leaf: HostArray) -> None:
        if self.shares.size:
            self.kept.append(leaf.copy())  # an iterable may reuse its arrays
        rows = max(_BLOCK // max(self.mean.size, 1), 1)
        for start in range(0, len(leaf), rows):
            block = leaf[start : start + rows].astype(np.float64)
            gap, count = block.mean(0) - self.mean, self.count + len(block)
            self.squares += len(block) * (block.var(0) + gap**2 * self.count / count)
            self.mean += gap * len(block) / count
            self.least = np.minimum(self.least, block.min(0))
            self.most = np.maximum(self.most, block.max(0))
            self.count = count

    def result(self) -> tuple[HostArray, ...]:
        quantiles = np.empty((0, *self.mean.shape))
        if self.kept:
            quantiles = np.quantile(np.concatenate(self.kept, dtype=np.float64), self.shares, 0)
        return self.mean, np.sqrt(self.squares / self.count), self.least, self.most, quantiles
