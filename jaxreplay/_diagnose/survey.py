"""What a buffer holds, for people to look at: its episodes, each leaf's range, and some frames."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._buffer.reader import BLOCK_BYTES, Reader
from jaxreplay._buffer.stats import Timeline
from jaxreplay._ops.dtypes import HostArray, is_key
from jaxreplay._ring.names import named_leaves
from jaxreplay._views.select import Leaves

_BLOCK_STEPS = 2**16  # the most that is read at a time
_LEAST = 8  # steps in a sample, however large they are


class Episodes(NamedTuple):
    """Every field has an entry for each episode, ring after ring."""

    first: HostArray  # the number of its first step, among all that are held
    length: HostArray
    total: HostArray  # of its rewards
    is_whole: HostArray

    @classmethod
    def of(cls, steps: Timeline) -> "Episodes | None":
        """It is `None` if no step is held, or steps mark no episodes."""
        if steps.ends is None or not steps.held.any():
            return None
        env, position = np.nonzero(steps.held)
        ends = steps.ends[steps.held]
        first = np.flatnonzero((position == 0) | np.roll(ends, 1))
        length = np.diff(first, append=len(ends))
        with np.errstate(invalid="ignore"):
            total = np.add.reduceat(steps.reward[steps.held].astype(float), first)
        # A ring's oldest episode may have lost its first steps, and its newest may be open.
        is_whole = ends[first + length - 1] & ((position[first] > 0) | ~steps.has_lost[env[first]])
        return cls(first, length, total, is_whole)


@dataclasses.dataclass
class Range:
    """Of one leaf. `low` and `high` leave out what is not finite."""

    leaf: jax.ShapeDtypeStruct
    read: int = 0  # steps
    low: float | None = None
    high: float | None = None
    changes: bool = False
    has_nonfinite: bool = False
    first: HostArray | None = None

    def include(self, rows: HostArray) -> None:
        if self.first is None:
            self.first = rows[:1].copy()
        self.read += len(rows)
        self.changes = self.changes or rows.tobytes() != self.first.tobytes() * len(rows)
        numbers = as_numbers(rows)
        if numbers.dtype.kind == "f" and not (finite := np.isfinite(numbers)).all():
            self.has_nonfinite, numbers = True, numbers[finite]
        if numbers.size:
            seen = () if self.low is None else (self.low, self.high)
            values = numbers.min().item(), numbers.max().item(), *seen
            self.low, self.high = min(values), max(values)

    @property
    def is_constant(self) -> bool:
        return self.read > 1 and not self.changes

    @property
    def kind(self) -> str:
        return f"{self.leaf.dtype}{list(self.leaf.shape)}"

    @property
    def values(self) -> str:
        ends = dict.fromkeys(figure(x) for x in (self.low, self.high) if x is not None)
        return " to ".join(ends)

    def remarks(self, held: int) -> str:
        remarks = {
            "never changes": self.is_constant,
            "not all finite": self.has_nonfinite,
            "magnitudes": self.read and jnp.issubdtype(self.leaf.dtype, jnp.complexfloating),
            f"in {self.read:,} steps read": 0 < self.read < held,
        }
        return ", ".join(remark for remark, holds in remarks.items() if holds)


def figure(number: float) -> str:
    return f"{number + 0.0:.4g}" if isinstance(number, float) else str(number)


def as_numbers(array: HostArray) -> HostArray:
    """In a dtype that all of NumPy takes, which bfloat16 and int4 are not."""
    if array.dtype.kind == "c":
        return np.abs(array)
    if array.dtype.isbuiltin == 1:
        return array
    return array.astype(np.float32 if jnp.issubdtype(array.dtype, jnp.floating) else np.int32)


def short(name: str) -> str:
    """A leaf's name without the `step.` that all begin with."""
    return name.removeprefix("step.")


class Survey:
    """It numbers the held steps ring after ring, oldest first."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.leaves, self.spans = reader, reader.spec.by_name, reader.held()
        self.sizes, self.held = self.spans.counts, self.spans.total

    def read(
        self, names: Iterable[str], numbers: HostArray, rows: int, label: str | None = None
    ) -> Iterator[dict[str, HostArray]]:
        """These leaves of these steps, `rows` at a time. Steps that have left are left out."""
        view = Leaves(frozenset(names))
        for batch in self.reader.blocks(self.spans, rows, view, numbers=numbers, label=label):
            yield {name: leaf[batch.mask] for name, leaf in named_leaves(batch.data).items()}

    def ranges(self, most_bytes: int, label: str | None = None) -> dict[str, Range]:
        """The smallest leaves are read whole, up to `most_bytes`. The rest get as much again."""
        ranges = {name: Range(leaf) for name, leaf in self.leaves.items()}
        sizes = {
            name: leaf.size * leaf.dtype.itemsize
            for name, leaf in self.leaves.items()
            if leaf.size and self.held and not is_key(leaf.dtype)
        }
        names = sorted(sizes, key=sizes.__getitem__)
        small = np.sum(np.cumsum([sizes[name] for name in names]) * self.held <= most_bytes)
        for group in filter(None, (names[:small], names[small:])):
            step_bytes = sum(sizes[name] for name in group)
            count = min(max(most_bytes // step_bytes, _LEAST), self.held)
            # One random step from each stretch, as even spacing could keep time with episodes.
            edges = np.arange(count + 1) * self.held // count
            numbers = np.random.default_rng(0).integers(edges[:-1], edges[1:])
            rows = self.reader.rows_for(step_bytes, BLOCK_BYTES, min(_BLOCK_STEPS, count))
            for block in self.read(group, numbers, rows, label):
                for name, leaf in block.items():
                    if len(leaf):
                        ranges[name].include(leaf)
        return ranges


_MOST_LEAVES, _MOST_PLANES = 8, 4
_MOST_PIXELS = 256  # along a frame's side; the figure could not show more
_CAMERA = 32  # pixels; smaller images are mostly grids of symbols, whose numbers are no brightness


class Strip(NamedTuple):
    """Time runs to the right. The frames of one step, as in a stack, lie above each other."""

    pixels: HostArray  # RGB, from 0 to 1
    times: HostArray  # of its columns, from the first step shown
    caption: str


def strips(survey: Survey, episodes: Episodes | None, ranges: dict[str, Range]) -> dict[str, Strip]:
    """Of the last whole episode, or else of the longest stretch of steps."""
    images = {name: leaf for name, leaf in survey.leaves.items() if _is_image(leaf)}
    twins = {name.replace("obs", "next_obs", 1) for name in images if "obs" in name}
    names = [name for name in images if name not in twins][:_MOST_LEAVES]
    if not names or not survey.held:
        return {}
    if episodes is None:
        ring = survey.sizes.argmax()
        first, length, caption = survey.sizes[:ring].sum(), survey.sizes[ring], "one ring"
    else:
        whole = np.flatnonzero(episodes.is_whole)
        which = whole[-1] if len(whole) else episodes.length.argmax()
        first, length = episodes.first[which], episodes.length[which]
        caption = "one episode" if len(whole) else "part of an episode"
    found = {}
    for name in names:
        columns = 8 if len(_planes(np.zeros((1, *images[name].shape), bool))[0]) == 1 else 12
        times = np.unique(np.linspace(0, length - 1, columns).round().astype(int))
        numbers = np.minimum(first + times, survey.held - 1)
        frames = next(survey.read([name], numbers, columns))[name]
        if len(frames) == len(times):  # another thread may have overwritten them
            found[name] = Strip(_side_by_side(_coloured(frames, ranges[name])), times, caption)
    return found


def _sides(shape: tuple[int, ...]) -> int:
    """The axis of the height. It and the width are the two neighbours that are both largest."""
    return max(range(len(shape) - 1), key=lambda axis: min(shape[axis : axis + 2]))


def _is_image(leaf: jax.ShapeDtypeStruct) -> bool:
    """A small matrix of floats is more likely a few vectors, such as a chunk of actions."""
    if leaf.ndim < 2 or not leaf.size or is_key(leaf.dtype):
        return False
    is_matrix = leaf.ndim == 2 and jnp.issubdtype(leaf.dtype, jnp.inexact)
    return min(leaf.shape[_sides(leaf.shape) :][:2]) >= (_CAMERA if is_matrix else 7)


def _planes(frames: HostArray) -> HostArray:
    """`[time, planes, height, width, 1 or 3]`. Channels that come in threes are RGB."""
    axis = _sides(frames.shape[1:]) + 1
    frames = np.moveaxis(frames, (axis, axis + 1), (-2, -1))
    channels = [size for size in frames.shape[1:-2] if size > 1]
    colours = 3 if channels and channels[-1] % 3 == 0 else 1
    every = math.ceil(max(frames.shape[-2:]) / _MOST_PIXELS)
    planes = frames.reshape(len(frames), -1, colours, *frames.shape[-2:])
    return np.moveaxis(planes[..., ::every, ::every], 2, -1)


def _coloured(frames: HostArray, held: Range) -> HostArray:
    """A camera keeps its own scale, so that one which is nearly black also looks it."""
    planes = _planes(as_numbers(frames)).astype(np.float32)
    low, high = float(held.low or 0), float(held.high or 0)
    if planes.shape[1] > 1 and high == 1 and np.isin(planes, (0, 1)).all():
        # A board has a plane for each kind of piece, and each kind gets a colour.
        kinds = np.moveaxis(planes, -1, 2).reshape(len(planes), -1, *planes.shape[2:4])
        palette = np.random.default_rng(2).uniform(0.25, 1, (kinds.shape[1], 3))
        return np.einsum("tkhw,kc->thwc", kinds, palette).clip(0, 1)[:, None]
    if low >= 0 and high <= 255 and min(planes.shape[2:4]) >= _CAMERA:
        low, high = 0, 255 if frames.dtype == np.uint8 else max(high, 1)
    scaled = (planes[:, -_MOST_PLANES:] - low) / (high - low or 1)
    return np.broadcast_to(np.nan_to_num(scaled).clip(0, 1), (*scaled.shape[:-1], 3))


def _side_by_side(planes: HostArray) -> HostArray:
    line = max(planes.shape[3] // 32, 1)
    framed = np.pad(planes, [(0, 0), (0, 0), (0, line), (0, line), (0, 0)], constant_values=1)
    time, count, height, width, _ = framed.shape
    return framed.transpose(1, 2, 0, 3, 4).reshape(count * height, time * width, 3)
