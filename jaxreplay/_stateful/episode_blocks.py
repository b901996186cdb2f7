"""Gathers whole episodes into checked blocks.

A check or a call into JAX costs as much as reading many short episodes, so those share one.
Without that, the 10,000 episodes of `benchmarks/opening.py` take over 50 times as long.
"""

import contextlib
import functools
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jaxreplay._buffer.checked import Steps
from jaxreplay._buffer.checker import Checker, Rules
from jaxreplay._ops.dtypes import DType, HostArray
from jaxreplay._ring import checks
from jaxreplay._ring.names import named_leaves
from jaxreplay._ring.spec import Spec, numeric
from jaxreplay._ring.types import FLAGS, Transition, has_episodes

_MOST_EPISODES = 2**14  # in a block, since Python needs more memory for each than a short one takes
_SHAPE, _DTYPE, _BYTES = (
    operator.attrgetter("shape"),
    operator.attrgetter("dtype"),
    np.ndarray.tobytes,
)


class EpisodeBlock(NamedTuple):
    """Episodes end to end, in their stored dtypes. The last step of each has a flag."""

    lengths: HostArray
    leaves: list[HostArray]  # each `[steps, ...]`

    def part(self, start: int, stop: int) -> "EpisodeBlock":
        rows = slice(self.lengths[:start].sum(), self.lengths[:stop].sum())
        return EpisodeBlock(self.lengths[start:stop], [leaf[rows] for leaf in self.leaves])

    def in_one_ring(self, rules: Rules, ring: object) -> Steps:
        env = None if rules.num_envs is None else np.array(ring, np.int32)
        where = np.ones(self.lengths.sum(), bool)
        return Steps(rules.spec, None, len(where), [*self.leaves, where, None, env])

    def in_all_rings(self, rules: Rules, rings: HostArray) -> Steps:
        """As leaves `[time, envs, ...]`, in which each ring's episodes follow one another."""
        envs, lengths, order = rules.num_envs or 1, self.lengths, np.argsort(rings, kind="stable")
        starts = np.cumsum(lengths[order]) - lengths[order]
        first_row = np.empty_like(starts)  # of each episode, in its ring
        first_row[order] = starts - starts[np.searchsorted(rings[order], rings[order])]
        step = np.arange(lengths.sum())
        row = step + np.repeat(first_row - np.cumsum(lengths) + lengths, lengths)
        source = np.full((row.max() + 1, envs), -1)
        source[row, np.repeat(rings, lengths)] = step
        leaves = [leaf.take(source, 0) for leaf in self.leaves]
        return Steps(rules.spec, None, len(source), [*leaves, source >= 0, None, None])


def gathered(
    episodes: Iterable[Transition], rules: Rules, ring_length: int, block_bytes: int
) -> Iterator[EpisodeBlock]:
    """Before an error is raised, the episodes that came before it are yielded."""
    spec, checker = rules.spec, Checker(rules._replace(num_envs=None))
    most = max(block_bytes // spec.step_bytes, 1)
    longest, inner = min(most - 1, ring_length), [leaf.shape for leaf in spec.leaves]
    shapes_for = functools.cache(lambda length: [(length, *shape) for shape in inner])
    # Episodes of plain NumPy arrays wait unchecked. An iterable may reuse its arrays, so they are
    # copied, and bytes are the quickest copy.
    copies, lengths, dtypes = list[bytes](), list[int](), list[DType]()
    first = steps = 0  # the number of the first that waits, and the steps of all

    def flushed() -> Iterator[EpisodeBlock]:
        nonlocal first, steps
        leaves = [
            np.frombuffer(b"".join(copies[place :: len(inner)]), dtype).reshape(
                steps, *inner[place]
            )
            for place, dtype in enumerate(dtypes)
        ]
        block, first, steps = EpisodeBlock(np.array(lengths), leaves), first + len(lengths), 0
        copies.clear()
        lengths.clear()
        return _checked_together(checker, block, first - len(block.lengths), ring_length)

    try:
        for number, episode in enumerate(episodes):
            try:
                length = len((leaves := spec.structure.flatten_up_to(episode))[0])
                own, copy = [*map(_DTYPE, leaves)], length <= longest and [*map(_BYTES, leaves)]
                is_plain = [*map(_SHAPE, leaves)] == shapes_for(length)
            except (AttributeError, TypeError, ValueError):
                is_plain = False
            if is_plain and own != dtypes and (is_plain := not any(x.hasobject for x in own)):
                yield from flushed()
                dtypes = own
            if not (is_plain and copy):  # a long one goes alone too, and so is not padded
                yield from flushed()
                first += 1
                yield _checked_alone(checker, episode, number, ring_length)
                continue
            copies += copy
            lengths.append(length)
            if (steps := steps + length) >= most or len(lengths) == _MOST_EPISODES:
                yield from flushed()
    except Exception:
        yield from flushed()
        raise
    yield from flushed()


def _checked_together(
    checker: Checker, block: EpisodeBlock, first: int, ring_length: int
) -> Iterator[EpisodeBlock]:
    if not len(block.lengths):
        return
    nested = checker.spec.structure.unflatten
    try:
        block = _ended(checker, nested(block.leaves), block.lengths.tolist())
    except (TypeError, ValueError):  # one by one, they show which is at fault
        for place in range(len(block.lengths)):
            episode = nested(block.part(place, place + 1).leaves)
            yield _checked_alone(checker, episode, first + place, ring_length)
    else:
        yield block


def _checked_alone(
    checker: Checker, episode: object, number: int, ring_length: int
) -> EpisodeBlock:
    try:
        steps = _with_arrays(checker.spec, episode)
        return _ended(checker, steps, [_length(steps, ring_length)])
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"Episode {number}: {error}") from error


def _ended(checker: Checker, steps: Transition, lengths: list[int]) -> EpisodeBlock:
    """An episode whose last step has no flag becomes truncated."""
    block = EpisodeBlock(np.array(lengths), checker.extend(steps, None, None, None).leaves)
    if has_episodes(checker.spec.step):
        leaves = dict(zip(checker.spec.by_name, block.leaves, strict=True))
        terminated, truncated = (leaves[name].reshape(-1) for name in FLAGS)
        last = block.lengths.cumsum()[block.lengths > 0] - 1
        truncated[last] |= ~terminated[last]
    return block


def _with_arrays(spec: Spec, episode: object) -> Transition:
    """Lists of numbers are stacked."""
    steps = spec.matched(episode)
    if not isinstance(spec.step, Transition):  # the Minari adapter takes any steps
        return numeric(steps)
    checks.instance("an episode", steps, Transition, "a jaxreplay.Transition of arrays")
    with contextlib.suppress(ValueError):  # another structure is refused later, by name
        parts = spec.structure.flatten_up_to(steps)
        steps = spec.structure.unflatten(np.array(x) if type(x) is list else x for x in parts)
    for name, part in steps._asdict().items():
        if type(part) is list and type(getattr(spec.step, name)) is not list:
            raise TypeError(
                f"step.{name} is a list, but its leaves must be arrays [time, ...]. Stack it, as "
                "with jax.tree.map(lambda *rows: np.stack(rows), *the_list)."
            )
    return numeric(steps)


def _length(episode: Transition, ring_length: int) -> int:
    leaves = named_leaves(episode)
    if not np.shape(rows := leaves.get(FLAGS[0], next(iter(leaves.values())))):
        raise ValueError("step.terminated is one flag, but every leaf must start with a time axis.")
    if (time := len(rows)) > ring_length:
        raise ValueError(
            f"It has {time:,} steps, but each environment's ring holds {ring_length:,}. Raise the "
            "capacity, or lower num_envs."
        )
    for name, leaf in leaves.items():
        if (shape := np.shape(leaf))[:1] != (time,):
            fix = "Every leaf needs one row for each step."
            if shape[:1] == (time + 1,):
                fix = "Drop its last row to keep what came before each step, or else its first."
            if name.startswith(("step.obs", "step.next_obs")):
                fix = (
                    "An episode needs one more observation than it has actions and rewards: obs "
                    "takes all but the last, and next_obs all but the first."
                )
            raise ValueError(f"{name} has shape {shape}, but there are {time} steps. {fix}")
    return time
