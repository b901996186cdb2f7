"""`python -m jaxreplay PATH` prints what a checkpoint holds."""

import argparse
import re
import shutil
import sys
import tempfile
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay._buffer.stats import timeline
from jaxreplay._checkpoint import files, folder
from jaxreplay._checkpoint.files import Manifest
from jaxreplay._diagnose.survey import Episodes, Survey, figure, short
from jaxreplay._offload.placeholders import Offload
from jaxreplay._stateful import Stateful, reader_of
from jaxreplay._util.messages import require
from jaxreplay.plot import overview

_IN_MEMORY = 2**27  # bytes of compressed frames; more go to a temporary folder
_RANGE_BYTES = 2**30


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m jaxreplay",
        description="Print what a checkpoint holds: its settings, steps and episodes, each leaf's "
        "range, and the mistakes that diagnose finds. It changes nothing. Large offloaded frames "
        "are copied to a temporary folder, which TMPDIR chooses.",
    )
    parser.add_argument("path", metavar="PATH", help="a folder that save wrote")
    parser.add_argument("--plot", metavar="FILE", help="also draw an overview, such as replay.png")
    parser.add_argument(
        "--stack-index",
        metavar="I",
        type=index,
        help="the state to show from a stack of seeds, such as 0, or 0,1 for two axes",
    )
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")  # a GPU may be busy with the run that saved this
    jax.config.update("jax_enable_x64", True)
    try:
        show(args.path, args.stack_index, args.plot)
    except (ImportError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        message = re.sub(r"stack_index=(\([\d, -]*\)|-?\d+)", _as_flag, str(error) or repr(error))
        sys.exit(_printable(message))
    except KeyboardInterrupt:
        sys.exit(130)


def index(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


def show(path: str, stack_index: tuple[int, ...] | None = None, plot: str | None = None) -> None:
    if plot:
        _check_plot(Path(plot))
    saved = folder.read_manifest(folder.resolve(path))
    sizes = [entry.get("bytes") for entry in files.named_in(saved.get("offloaded"))]
    with tempfile.TemporaryDirectory(prefix="jaxreplay-") as scratch:
        is_large = sum(size for size in sizes if isinstance(size, int)) > _IN_MEMORY
        options: dict[str, Any] = {"offload": Offload(scratch)} if is_large else {}
        with Stateful.open(path, stack_index=stack_index, check=False, **options) as replay:
            width = max(shutil.get_terminal_size((100, 24)).columns, 40)
            for number, (title, rows) in enumerate(_sections(replay, saved)):
                lines = ["\n" * bool(number) + title, *_aligned(rows, width)]
                text = "\n".join(lines).encode(sys.stdout.encoding, "backslashreplace")
                print(text.decode(sys.stdout.encoding), flush=True)
            if plot:
                overview(replay).savefig(plot)


def _check_plot(file: Path) -> None:
    """Before the long work, so that a slip costs no minutes."""
    kinds = require("matplotlib.figure", "plot").Figure().canvas.get_supported_filetypes()
    if file.suffix[1:].lower() not in kinds or not file.parent.is_dir():
        raise ValueError(f"Cannot write {file}. Name a .png, .pdf or .svg in a folder that exists.")


def _sections(
    replay: Stateful, saved: Manifest
) -> Iterator[tuple[str, Sequence[Sequence[object]]]]:
    """Each comes as soon as it is known, since the last two may take minutes."""
    version = saved.get("version", "0.1.0")  # the releases of that name did not record it
    origin = [("saved by", f"jaxreplay {version}"), ("format", saved["format"])]
    yield "Settings", [*origin, *saved["settings"].items()]
    survey = Survey(reader := reader_of(replay))
    summary, sizes = replay.summary(), survey.sizes
    rows = [("held", f"{survey.held:,}"), ("ever added", f"{summary['steps_added']:,.0f}")]
    if len(sizes) > 1:
        rows.append(("in a ring", " to ".join(f"{x:,}" for x in sorted({min(sizes), max(sizes)}))))
    if "priority_max" in summary and survey.held:
        ends = (figure(summary[f"priority_{name}"]) for name in ("min", "max", "median"))
        rows.append(("priorities", "{} to {}, with a median of {}".format(*ends)))
    yield "Steps", rows
    if episodes := Episodes.of(reader.get(timeline)):
        rewards = sum(x.size for x in jax.tree.leaves(reader.spec.step.reward))
        yield "Episodes", _episodes(episodes, "sum of all rewards" if rewards > 1 else "return")
    ranges = survey.ranges(_RANGE_BYTES, "ranges")
    yield (
        "Leaves",
        [(short(n), x.kind, x.values, x.remarks(survey.held)) for n, x in ranges.items()],
    )
    otherwise = "No mistake was found." if survey.held else "It holds no steps."
    yield "Diagnosis", [(sentence,) for sentence in replay.diagnose() or [otherwise]]


def _episodes(episodes: Episodes, total: str) -> list[Sequence[object]]:
    """A part of an episode would pull the figures down, so parts count only if none is whole."""
    whole = episodes.is_whole
    rows: list[Sequence[object]] = [
        ("whole", f"{whole.sum():,}"),
        ("open or cut", f"{(~whole).sum():,}"),
    ]
    rows.append(("of the whole" if whole.any() else "of those", "least", "median", "mean", "most"))
    for name, values in ("length", episodes.length), (total, episodes.total):
        values = values[whole] if whole.any() else values
        with np.errstate(invalid="ignore"):
            figures = (f(values).item() for f in (np.min, np.median, np.mean, np.max))
            rows.append((name, *map(figure, figures)))
    return rows


def _aligned(rows: Sequence[Sequence[object]], width: int) -> Iterator[str]:
    """Columns. A name that is too long gets its own line, and so does the end of a long row."""
    cells = [[_printable(str(cell)) for cell in row] for row in rows]
    widths = [
        max(len(row[column]) for row in cells if column < len(row))
        for column in range(max(map(len, cells)))
    ]
    if sum(widths) + 2 * len(widths) > width:
        widths[0] = min(widths[0], width // 3)
    for name, *rest in cells:
        if rest and len(name) > widths[0]:
            yield from textwrap.wrap(name, width, initial_indent="  ", subsequent_indent="    ")
            name = ""
        line = "  ".join(map(str.ljust, [name, *rest], widths)).rstrip()
        indent = " " * (4 + widths[0] * bool(rest))
        yield from textwrap.wrap("  " + line, width, subsequent_indent=indent)


def _as_flag(match: re.Match[str]) -> str:
    return "--stack-index " + ",".join(re.findall(r"-?\d+", match[1]))


def _printable(text: str) -> str:
    """A manifest may come from anyone, and a terminal would obey its control characters."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


if __name__ == "__main__":
    main()
