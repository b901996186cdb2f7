"""How a file's rows become steps: which leaves are taken, and what happens at an episode's end.

A reader gives its observations as `Unread` leaves, so that only those which are asked for are read.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxreplay._ops.dtypes import HostArray
from jaxreplay._ring.names import Field, as_fields, only
from jaxreplay._ring.types import PyTree, Transition, rows_of

Fields: TypeAlias = Field | Iterable[Field] | None


class Unread:
    """A leaf that is read when it is first needed, and then kept."""

    def __init__(self, read: Callable[[], HostArray]) -> None:
        self._read = read
        self._array: HostArray | None = None

    def array(self) -> HostArray:
        if self._array is None:
            self._array = self._read()
        return self._array

    def __getitem__(self, rows: slice | HostArray) -> "Unread":
        return Unread(lambda: self.array()[rows])


def in_memory(steps: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.array() if isinstance(leaf, Unread) else leaf, steps)


def between_flags(is_last: HostArray) -> list[range]:
    """The rows of each episode, in arrays that hold many. The last episode needs no flag."""
    bounds = [0, *(np.flatnonzero(is_last[:-1]) + 1).tolist(), len(is_last)]
    return [range(start, stop) for start, stop in itertools.pairwise(bounds) if stop > start]


def episode(
    obs: PyTree,
    action: PyTree,
    reward: HostArray,
    next_obs: PyTree = None,
    *,
    is_terminal: object = False,
    extras: PyTree = None,
) -> Transition:
    """Steps of which only the last has a flag."""
    is_last = np.arange(len(reward)) == len(reward) - 1
    terminated = is_last & bool(is_terminal)
    return Transition(obs, action, reward, next_obs, terminated, is_last & ~terminated, extras)


def no_reward(length: int) -> HostArray:
    return np.zeros(length, np.float32)


def as_rewards(column: HostArray) -> HostArray:
    """Many files give them an axis of length 1."""
    return column.ravel() if column.size == len(column) else column


def pays_only_at_the_end(reward: HostArray) -> bool:
    """A penalty marks no success."""
    return bool((reward[-1:] > 0).any() and not reward[:-1].any())


def with_next_obs(steps: Transition) -> Transition:
    """For rows that hold no final observation. Each one's `next_obs` is the next row's `obs`.

    Nothing is bootstrapped from a terminal step, so its own `obs` can stand in. Any other last row
    is dropped, unless it holds the only reward. That marks a success, which is terminal.
    """
    length = len(steps.reward)
    is_terminal = steps.terminated[-1:].any() or pays_only_at_the_end(steps.reward)
    count = length if is_terminal else max(length - 1, 0)
    next_obs = rows_of(steps.obs, np.minimum(np.arange(count) + 1, length - 1))
    obs, action, reward, *_, extras = rows_of(steps, slice(count))
    return episode(obs, action, reward, next_obs, is_terminal=is_terminal, extras=extras)


def chosen(obs: PyTree, fields: Fields) -> PyTree:
    """The observations that `fields` names. A dict loses the keys that hold none of them."""
    return obs if fields is None else pruned(only(obs, as_fields(fields), "fields") or {})


def pruned(tree: PyTree) -> PyTree:
    """Without the entries of dicts that hold no leaf."""
    if not isinstance(tree, Mapping):
        return tree
    return {key: pruned(part) for key, part in tree.items() if jax.tree.leaves(part)}


def is_numbers(array: Any) -> bool:
    return array.dtype.kind in "biufc"


def without_text(tree: PyTree) -> PyTree:
    """Numbers as arrays. A list is one leaf, as JSON gives numbers so, and Minari text."""
    arrays = jax.tree.map(np.asarray, tree, is_leaf=lambda part: type(part) is list)
    return pruned(jax.tree.map(lambda leaf: leaf if is_numbers(leaf) else None, arrays))
