"""A picture of what a buffer holds. Needs the `plot` extra."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxreplay._buffer.buffer import Buffer
from jaxreplay._buffer.reader import Reader
from jaxreplay._buffer.sharded import Sharded
from jaxreplay._buffer.stats import Timeline, timeline
from jaxreplay._diagnose.survey import Episodes, Range, Strip, Survey, short, strips
from jaxreplay._ops.dtypes import HostArray
from jaxreplay._ring import checks
from jaxreplay._ring.state import State
from jaxreplay._ring.types import FLAGS
from jaxreplay._stateful import Stateful, reader_of
from jaxreplay._util.messages import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["overview"]

_BINS, _MOST_RANGES = 50, 24
_SAMPLE_BYTES = 2**26
_WIDTH, _CHARTS, _LINE = 10, 6.5, 0.2  # inches
_BLUE, _ORANGE, _BAD = "#2a6fb0", "#e08a2e", "#c0392b"


def overview(buffer: Buffer | Sharded | Stateful, state: State | None = None) -> "Figure":
    """Draw each ring's fill, priority against age, episodes, each leaf's range, and frames.

    Leaves that never change are marked. Each image leaf gets a strip of frames from one episode.
    Where steps have no priority of their own, it draws their chance of being picked. It reads a
    few numbers of every step, and for the ranges a sample of at most 128 MB.

    Args:
        buffer: A `Buffer` or `Sharded`, or a `Stateful`.
        state: Its state, unless it is a `Stateful`.

    Returns:
        A Matplotlib figure. A notebook shows it, and its `savefig` writes a file.

    Examples:
        >>> from jaxreplay.plot import overview
        >>> replay = jxr.Stateful(jxr.Buffer(100, sampler=jxr.Prioritized()), 0)
        >>> replay.extend(np.arange(50), priority=np.arange(50))
        >>> overview(replay).savefig("replay.png")
    """
    figure: Figure = require("matplotlib.figure", "plot").Figure(layout="constrained")
    reader = _reader(buffer, state)
    steps, survey = reader.get(timeline), Survey(reader)
    episodes, ranges = Episodes.of(steps), survey.ranges(_SAMPLE_BYTES)
    frames = strips(survey, episodes, ranges)
    heights = [_CHARTS, _LINE * (min(len(ranges), _MOST_RANGES + 1) + 2)]
    heights += [0.8 + min(_WIDTH * len(x.pixels) / x.pixels.shape[1], 3.4) for x in frames.values()]
    figure.set_size_inches(_WIDTH, sum(heights))
    parts: Any = figure.subfigures(len(heights), height_ratios=heights)
    charts, table, *panels = parts

    fill, priorities, lengths, returns = charts.subplots(2, 2).flat
    _draw_fill(fill, steps)
    _draw_priorities(priorities, steps)
    _draw_episodes(lengths, returns, episodes, steps.ends is not None)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    _draw_ranges(table.subplots(), ranges, survey.held)
    for panel, (name, strip) in zip(panels, frames.items(), strict=True):
        _draw_strip(panel.subplots(), name, strip)
    figure.suptitle(f"{steps.held.sum():,} of {steps.held.size:,} steps held")
    return figure


def _reader(buffer: Buffer | Sharded | Stateful, state: State | None) -> Reader:
    if isinstance(buffer, Stateful) != (state is None):
        raise TypeError("Call overview(buffer, state), or overview(replay) for a Stateful.")
    if isinstance(buffer, Stateful):
        return reader_of(buffer)
    checks.instance("state", state, State, "this buffer's state")
    assert state is not None
    if state.ring.head.ndim > 1:
        raise ValueError(
            "overview draws one state, but this is a stack of them. Pick one, as with "
            "jax.tree.map(lambda x: x[0], state)."
        )
    return Reader.of(buffer, state)


def _draw_fill(axes: "Axes", steps: Timeline) -> None:
    envs, length = steps.held.shape
    held, drawable = steps.held.sum(1), (steps.held & (steps.probability > 0)).sum(1)
    label = "environment"
    if envs > 128:  # bars would be thinner than a pixel, but a sorted curve hides none of them
        order = np.lexsort((-drawable, -held))
        held, drawable, label = (
            held[order],
            drawable[order],
            f"{envs:,} environments, fullest first",
        )
    edges = np.arange(envs + 1) - 0.5
    axes.stairs(held, edges, fill=True, color=_ORANGE, label="held")
    axes.stairs(drawable, edges, fill=True, color=_BLUE, label="can be drawn")
    axes.axhline(length, color="black", linestyle="--", linewidth=1, label="capacity")
    axes.set(title="Fill of each ring", xlabel=label, ylabel="steps", ylim=(0, 1.2 * length))
    axes.locator_params(integer=True, min_n_ticks=1)
    axes.legend(ncols=3, frameon=False, loc="upper center")


def _draw_priorities(axes: "Axes", steps: Timeline) -> None:
    age = (steps.held.sum(1, keepdims=True) - 1 - np.arange(steps.held.shape[1]))[steps.held]
    if steps.priority is None:
        values = steps.probability[steps.held] * len(age)
        axes.set(title="Chance of a draw against age", ylabel="chance, where 1 is even")
    else:
        values = steps.priority[steps.held]
        axes.set(title="Priority against age", ylabel="priority")
    axes.set_xlabel("age, in steps of its environment")
    if not len(age):
        return _say(axes, "No steps are held.")
    group = age // (width := -(-(age.max() + 1) // _BINS))
    groups = np.split(values[np.argsort(group)], np.cumsum(np.bincount(group))[:-1])
    least, low, median, high, most = np.array(
        [np.quantile(x, [0, 0.1, 0.5, 0.9, 1]) for x in groups]
    ).T
    edges = np.minimum(np.arange(len(groups) + 1) * width, age.max() + 1)
    axes.stairs(most, edges, baseline=least, fill=True, color=_BLUE, alpha=0.15, label="all")
    axes.stairs(high, edges, baseline=low, fill=True, color=_BLUE, alpha=0.35, label="middle 80%")
    axes.stairs(median, edges, baseline=None, color=_BLUE, linewidth=2, label="median")
    top = max(float(most.max()), 1e-30)
    if (positive := values[values > 0]).size and top > 20 * np.quantile(positive, 0.1):
        bottom = float(np.quantile(positive, 0.01))
        axes.set(yscale="log", ylim=(bottom / 2, top * (top / bottom) ** 0.2))
    else:
        axes.set_ylim(0, 1.25 * top)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.legend(ncols=3, frameon=False, loc="upper center")


def _draw_episodes(
    lengths: "Axes", returns: "Axes", episodes: Episodes | None, has_flags: bool
) -> None:
    lengths.set(title="Episode lengths", xlabel="steps held", ylabel="episodes")
    returns.set(title="Episode returns", xlabel="sum of the rewards held", ylabel="episodes")
    if episodes is None:
        why = "No steps are held." if has_flags else "These steps mark no episodes."
        _say(lengths, why)
        return _say(returns, why)
    is_whole = episodes.is_whole
    for axes, values in (lengths, episodes.length), (returns, episodes.total):
        finite = np.isfinite(values)
        axes.hist(
            [values[finite & is_whole], values[finite & ~is_whole]],
            _bins(values[finite]),
            stacked=True,
            color=[_BLUE, _ORANGE],
            label=["whole", "open or partly overwritten"],
        )
        axes.set_ylim(0, 1.2 * axes.get_ylim()[1])
        axes.locator_params(axis="y", integer=True)
        axes.legend(ncols=2, frameon=False, loc="upper center")


def _draw_ranges(axes: "Axes", ranges: dict[str, Range], held: int) -> None:
    """If there are too many leaves, those that look wrong are the ones to keep."""
    odd = {name for name, x in ranges.items() if x.is_constant or x.has_nonfinite}
    odd -= set(FLAGS)  # many tasks use only one of the two
    kept = sorted(ranges, key=lambda name: name not in odd)[:_MOST_RANGES]
    rows = [
        (_BAD if name in odd else "black", _label(name), x.kind, x.values, x.remarks(held))
        for name, x in ranges.items()
        if name in kept
    ]
    if left := len(ranges) - len(kept):
        rows.append(("black", f"and {left:,} more leaves", "", "", ""))
    for row, (color, *cells) in enumerate(rows):
        for x, cell in zip((0, 0.33, 0.52, 0.72), cells, strict=True):
            axes.text(x, row, cell, color=color, size=9, va="top", parse_math=False, clip_on=True)
    axes.set(title="Range of each leaf", ylim=(len(rows), -0.2))
    axes.set_axis_off()


def _draw_strip(axes: "Axes", name: str, strip: Strip) -> None:
    height, width, _ = strip.pixels.shape
    axes.imshow(strip.pixels, extent=(0, width, height, 0))
    axes.set_title(f"{_label(name)}, through {strip.caption}", parse_math=False)
    middles = (np.arange(len(strip.times)) + 0.5) * width / len(strip.times)
    axes.set_xticks(middles, [f"step {time:,}" for time in strip.times], size=8)
    axes.set_yticks([])
    axes.spines[:].set_visible(False)


def _label(name: str) -> str:
    """Short enough for its column, and in characters that the font surely has."""
    label = short(name).encode("unicode_escape").decode()
    return label if len(label) <= 44 else f"{label[:16]}...{label[-25:]}"


def _bins(values: HostArray) -> list[float] | int:
    """Whole numbers get bins of a whole width, or some bins would hold more values than others."""
    if not len(values) or (values % 1).any():
        return _BINS
    width = -(-(np.ptp(values) + 1) // _BINS)
    return np.arange(values.min() - 1.5, values.max() + width + 1, width).tolist()


def _say(axes: "Axes", text: str) -> None:
    axes.text(0.5, 0.5, text, ha="center", transform=axes.transAxes)
    axes.set(xticks=[], yticks=[])
