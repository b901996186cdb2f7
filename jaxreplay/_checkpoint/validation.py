"""The one check of a manifest, which every reader makes before it takes any memory.

A manifest may come from anyone, so its sizes are held against the files.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxreplay._checkpoint import files, manifest, old_blocks
from jaxreplay._checkpoint.files import Entry, Manifest
from jaxreplay._checkpoint.packs import Packs
from jaxreplay._offload import runs
from jaxreplay._ring.names import keys_of
from jaxreplay._util.messages import require

_NONSENSE = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    SyntaxError,
    TypeError,
    ValueError,
)
_TABLES = {  # those that each sampler must have, and those that it may have
    "Uniform": ({"steps"}, {"places"}),
    "Prioritized": ({"steps", "priorities"}, {"places"}),
    "GoalRanking": ({"steps", "priorities"}, {"pieces"}),
}


def check(path: Path, saved: Manifest) -> None:
    with as_damage():
        expect(saved["format"] in (1, 2, 3), "its format")
        _check_counts(saved)
        _check_table_list(saved)
        for entry in files.named_in(saved):
            files.opened(path, entry).close()
        for table in saved["tables"]:
            _check_first_block(path, saved, table)
        if "offloaded" in saved:
            _check_frames(path, saved)
        if "stateful" in saved:
            _check_stateful(path, saved["stateful"], saved["settings"]["num_envs"] or 1)


@contextlib.contextmanager
def as_damage() -> Iterator[None]:
    """Within it, a manifest that is not as `save` writes one counts as damaged."""
    try:
        yield
    except _NONSENSE as error:
        raise files.UnreadableError(f"its manifest makes no sense ({error!r})") from error


def expect(holds: object, what: str) -> None:
    if not holds:
        raise files.UnreadableError(f"its manifest cannot be right about {what}")


def _are_counts(numbers: object, below: int = 2**64) -> bool:
    return all(type(x) is int and 0 <= x < below for x in np.array(numbers, object).flat)


def _check_counts(saved: Manifest) -> None:
    stack, envs = tuple(saved["stack"]), saved["settings"]["num_envs"] or 1
    expect(_are_counts([*stack, envs, saved["settings"]["delay"]], 2**31), "its settings")
    for name in manifest.COUNTS:
        shape = (*stack, envs) if name in ("sizes", "clocks") else stack
        expect(np.shape(saved[name]) == shape, f"the shape of {name}")
        expect(name == "max_priority" or _are_counts(saved[name]), name)
    largest = np.array(saved["max_priority"], float)
    expect(((largest > 0) & (largest <= np.finfo(np.float32).max)).all(), "max_priority")
    sizes, clocks = (np.array(saved[name], np.uint64) for name in ("sizes", "clocks"))
    expect((sizes <= clocks).all(), "the number of steps")


def _check_table_list(saved: Manifest) -> None:
    settings, found = saved["settings"], {table["name"] for table in saved["tables"]}
    needed, optional = _TABLES.get(settings["sampler"], ({"steps"}, found))
    if settings["storage"] == "Compact":
        needed = needed | {name for name in saved["example"] if keys_of(name)[0] == "obs"}
    expect(needed <= found <= needed | optional, "its tables")
    for table in saved["tables"]:
        name, blocks = table["name"], table["blocks"]
        firsts = {block["folder"] if saved["format"] < 3 else block[0]["file"] for block in blocks}
        expect(0 < len(firsts) == len(blocks), f"the blocks of {name!r}")
        if name in ("steps", "priorities", "places"):
            expect(np.max(saved["sizes"]) <= table["rows"] * len(blocks), "the number of steps")
        for block in blocks if saved["format"] >= 3 else ():
            edges = [0, *(entry["envs"][1] for entry in block)]
            ranges = [[low, high] for low, high in itertools.pairwise(edges) if low < high]
            is_whole = edges[-1] == (settings["num_envs"] or 1)
            expect(is_whole and ranges == [x["envs"] for x in block], f"the rings of {name!r}")


def _check_first_block(path: Path, saved: Manifest, table: Entry) -> None:
    """The other blocks are held against the same shape as they are read."""
    name, block, example = table["name"], table["blocks"][0], saved["example"]
    is_compact, offloaded = saved["settings"]["storage"] == "Compact", manifest.offloaded(saved)
    columns = ["frame"] if name in example else []
    if name == "steps":
        columns = sorted(x for x in example if not (is_compact and keys_of(x)[0] == "next_obs"))
    if saved["format"] >= 3:
        arrays, envs = files.read_arrays(path, block[0]), block[0]["envs"][1]
    elif columns:  # these formats do not list the columns of other tables
        found = old_blocks.read(path, saved["data"], block, columns, None)
        arrays, envs = [np.asarray(found[x]) for x in columns], saved["settings"]["num_envs"] or 1
    else:
        return
    lead = (*saved["stack"], envs, table["rows"])
    expect(all(x.shape[: len(lead)] == lead for x in arrays), f"the rows of {name!r}")
    expect(not columns or len(columns) == len(arrays), f"the columns of {name!r}")

    for column, array in zip(columns, arrays, strict=False):
        leaf = name if name in example else column
        dtype, shape = manifest.parsed_leaf(example[leaf])
        held = array.shape[len(lead) : array.ndim - dtype.startswith("key")]
        if is_compact and name == "steps" and keys_of(leaf)[0] == "obs":
            continue  # its column only says where its frames lie
        if leaf not in offloaded:
            is_frame = name in example
            fits = _is_stack(saved, leaf, held) if is_frame else held == shape
            expect(fits, f"the shape of {leaf}")
    if is_compact and name == "steps":
        observed = {keys_of(x): text for x, text in example.items()}
        for (field, *rest), text in observed.items():
            expect(field != "next_obs" or observed["obs", *rest] == text, "the shape of next_obs")


def _is_stack(saved: Manifest, leaf: str, frame: tuple[int, ...]) -> bool:
    """Whether that leaf of an observation is as large as its stack of such frames."""
    stack = manifest.setting_for(saved, "frame_stack", keys_of(leaf)[1:])
    return math.prod(frame) * stack == math.prod(manifest.parsed_leaf(saved["example"][leaf])[1])


def _check_frames(path: Path, saved: Manifest) -> None:
    """An offloaded leaf is a stack of frames, and a run on disk holds a whole number of those."""
    packs = Packs.open(path, saved["offloaded"])
    firsts = packs.keys[np.unique(packs.keys >> runs.STREAM_BITS, return_index=True)[1]]
    size_of, run_of = require("zstandard", "checkpoint").frame_content_size, packs.reader()
    run_bytes = {size_of(run_of(key).blob) for key in firsts}
    for table, columns in saved["offloaded"]["columns"].items():
        for column, entry in columns.items():
            frame = runs.Frame.of(entry["dtype"], tuple(entry["shape"]))
            if table == "steps":
                leaf, shape = column, manifest.parsed_leaf(saved["example"][column])[1]
                fits = math.prod(frame.shape) == math.prod(shape)
            else:
                leaf, fits = table, _is_stack(saved, table, frame.shape)
            is_stored = not run_bytes or any(size % frame.bytes == 0 for size in run_bytes)
            expect(fits and is_stored and frame.run == entry["run"], f"the shape of {leaf}")


def _check_stateful(path: Path, notes: Entry, envs: int) -> None:
    expect(_are_counts([notes["key"], *notes.get("keys_ahead", [])]), "its key")
    expect(_are_counts(notes.get("writers", []), envs), "its writers")
    if "limit" in notes:
        counts = [notes["counts"][name] for name in manifest.LIMIT_COUNTS]
        expect(_are_counts(counts), "its rate limit's counts")
    ahead: list[Entry] = notes["ahead"]
    if ahead:
        expect(len(notes.get("keys_ahead", ahead)) >= len(ahead), "its key")
        shape, leaves = tuple(notes["batch_size"]), files.read_arrays(path, ahead[0])
        is_drawn = _are_counts(shape) and all(x.shape[: len(shape)] == shape for x in leaves)
        expect(shape and leaves and is_drawn, "the size of its batches")
