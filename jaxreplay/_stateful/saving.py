"""A snapshot into a checkpoint, and out of one.

What is saved is matched to leaves by name, and to settings by value.
"""

import dataclasses
import functools
import json
import os
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay._buffer.buffer import Buffer
from jaxreplay._buffer.methods import draw, empty_state
from jaxreplay._buffer.operation import engine_of
from jaxreplay._buffer.sharded import AnyBuffer, Sharded
from jaxreplay._checkpoint import files, io, manifest, rebuilding
from jaxreplay._checkpoint.files import Entry, Manifest
from jaxreplay._checkpoint.processes import gathered, together
from jaxreplay._offload.placeholders import Offload
from jaxreplay._ops.devices import to_host
from jaxreplay._ops.dtypes import HostArray, from_plain, to_plain
from jaxreplay._ring.names import keys_of, named_leaves
from jaxreplay._ring.types import Batch, has_episodes
from jaxreplay._samplers.uniform import Uniform
from jaxreplay._stateful import saved_frames
from jaxreplay._stateful.rate_limit import Balance, RateLimit
from jaxreplay._stateful.resuming import OpenEpisodes, Timeline, open_episodes
from jaxreplay._stateful.snapshot import Held, Options, Snapshot, first_keys, restored
from jaxreplay._util.messages import warn


def begin_save(
    path: str | os.PathLike[str], snapshot: Snapshot, options: Options, writers: list[int]
) -> Callable[[], None]:
    """Notes what other threads may go on changing, and returns the work of writing."""
    held = snapshot.held
    about = manifest.describe(engine_of(held.buffer).parts, held.spec)
    notes = _notes(snapshot, options.prefetch) | {"writers": writers}
    write_frames = held.offloader and saved_frames.begin_save(held.offloader)

    def write_rest(generation: Path, written: Manifest) -> Manifest:
        snapshot.timeline.checkpoint = _checksum(written)
        frames = {"offloaded": write_frames(generation)} if write_frames else {}
        return about | {"stateful": notes | _write_ahead(snapshot.ahead, generation)} | frames

    return functools.partial(io.write, path, held.inner_buffer, held.state, write_rest)


def loaded(
    path: str | os.PathLike[str],
    old: Snapshot,
    options: Options,
    continued: bool | None,
    writers: Callable[[], list[int]],
) -> Snapshot:
    """For `load`. `writers` gives the rings in which one may be inside an episode."""
    buffer, spec = old.held.buffer, old.held.spec

    def read(path: Path, saved: Manifest) -> Snapshot:
        if saved["stack"]:
            raise ValueError(
                f"{path} holds a stack of states, but a Stateful has one. Pick one with "
                "Stateful.open(path, buffer, stack_index=0)."
            )
        checksum = _checksum(saved)
        saved = manifest.matched(path, saved, manifest.describe(engine_of(buffer).parts, spec))
        source = functools.partial(saved_frames.source, path, saved, None)
        held = restored(buffer, spec, options, source, old.held.inner_buffer)
        timeline = Timeline.at(held.state) if checksum == old.timeline.checkpoint else Timeline()
        timeline.checkpoint = checksum
        new = Snapshot.of(held, old.keys)._replace(watch=old.watch, timeline=timeline)
        return _resumed(new, path, saved, options, continued)

    new = io.read(path, read)
    return new._replace(rings_to_end=[*new.rings_to_end, *writers()])


def opened(
    path: Path,
    saved: Manifest,
    buffer: AnyBuffer | None,
    stack_index: object,
    continued: bool | None,
    options: Options,
    keys: list[int] | None,
) -> Snapshot:
    """For `open`, whose `keys` take the place of the saved ones. It makes no empty state first."""
    spec = rebuilding.spec_in(path, saved)
    timeline = Timeline(checkpoint=_checksum(saved))
    saved = manifest.picked(path, saved, stack_index)
    is_given, buffer = buffer is not None, buffer or rebuilding.buffer_for(saved, spec)
    parts = engine_of(buffer).parts
    if isinstance(parts.sampler, Uniform):
        saved = rebuilding.as_uniform(saved)
    about = manifest.describe(parts, spec)
    saved = manifest.matched(
        path, saved | ({} if is_given else {"settings": about["settings"]}), about
    )
    jax.eval_shape(empty_state, buffer, spec.step)  # refuses parts that do not suit these steps
    mistakes = parts.view.mistakes(spec.step) if parts.view and has_episodes(spec.step) else {}
    for sentence in mistakes.values():
        warn(sentence)
    held = restored(
        buffer, spec, options, functools.partial(saved_frames.source, path, saved, "open")
    )
    new = Snapshot.of(held, first_keys(0))._replace(timeline=timeline)
    new = _resumed(new, path, saved, options, continued)
    return new._replace(keys=keys, ahead=()) if keys else new


def offload_for(saved: Manifest, given: Mapping[str, Any]) -> Offload | None:
    """For `open`: leaves that were offloaded stay so, unless the `given` options say otherwise."""
    if not (leaves := manifest.offloaded(saved)):
        return given.get("offload")
    offload = given.get("offload", Offload())
    if isinstance(offload, Offload) and offload.fields is None:
        return dataclasses.replace(offload, fields=leaves)
    return offload


def _resumed(
    new: Snapshot, path: Path, saved: Manifest, options: Options, continued: bool | None
) -> Snapshot:
    """With what the checkpoint holds beside the steps."""
    notes = saved.get("stateful", {})
    return new._replace(
        keys=_saved_keys(notes) if notes else new.keys,
        ahead=_read_ahead(new.held, options.prefetch, path, saved),
        balance=_saved_balance(options.limit, notes) if options.limit else None,
        watch=new.watch.with_new_steps(),
        open_episodes=_open_episodes(new.held, continued),
        rings_to_end=notes.get("writers", []),
    )


def _open_episodes(held: Held, continued: bool | None) -> OpenEpisodes:
    if continued or not has_episodes(held.spec.step):
        return {}
    newest = held.newest()
    newest = held.offloader.batch_to_fill(newest).result() if held.offloader else newest
    return open_episodes(held.spec, newest, continued)


def _checksum(saved: Manifest) -> int:
    return zlib.crc32(json.dumps([saved["clocks"], saved["tables"]], sort_keys=True).encode())


def _notes(snapshot: Snapshot, prefetch: int) -> Entry:
    """The manifest's entry "stateful", which docs/format.md describes."""
    *drawn, unused = snapshot.keys
    settings = _settings(snapshot.held.buffer, prefetch)
    shape = snapshot.ahead[0].weight.shape if snapshot.ahead else None
    notes = {"key": unused, "keys_ahead": drawn, "batch_size": shape}
    notes |= {"settings": _as_text(settings), "settings_by_value": _by_value(settings)}
    if balance := snapshot.balance:
        notes |= {"limit": repr(balance.limit), "limit_by_value": _by_value(balance.limit)}
        notes["counts"] = balance.counts
    return notes


def _write_ahead(batches: Sequence[Batch], generation: Path) -> Entry:
    arrays = [to_host([*map(to_plain, jax.tree.leaves(batch))]) for batch in batches]
    mine = list(enumerate(arrays)) if jax.process_index() == 0 else []
    entries = together(lambda: [files.write_arrays(generation, f"ahead-{n}", x) for n, x in mine])
    names = list(named_leaves(batches[0], "batch")) if batches else []
    return {"ahead": gathered(entries), "ahead_leaves": names}


def _saved_keys(notes: Entry) -> list[int]:
    """An earlier release kept only the last key, from which those of its batches count back."""
    counted = [(notes["key"] - back) % 2**64 for back in range(len(notes["ahead"]), 0, -1)]
    return [*notes.get("keys_ahead", counted), notes["key"]]


def _saved_balance(limit: RateLimit, notes: Entry) -> Balance | None:
    if "limit_by_value" in notes:
        is_same = notes["limit_by_value"] == _by_value(limit)
    else:
        is_same = notes.get("limit") == repr(limit)
    return Balance(limit, *map(notes["counts"].get, manifest.LIMIT_COUNTS)) if is_same else None


def _read_ahead(held: Held, prefetch: int, path: Path, saved: Manifest) -> list[Batch]:
    """The batches that were drawn ahead, if this buffer would have drawn the same."""
    notes, settings = saved.get("stateful", {}), _settings(held.buffer, prefetch)
    if not notes.get("ahead"):
        return []
    if "settings_by_value" in notes:
        is_same = notes["settings_by_value"] == _by_value(settings)
    else:  # an earlier release saved the leaves without their names
        is_in_order = list(saved["example"]) == list(held.spec.by_name)
        is_same = is_in_order and notes["settings"] == _as_text(settings)
    if not is_same:
        return []

    def any_batch() -> Batch:
        state, key = empty_state(held.buffer, held.spec.example()), np.zeros(2, np.uint32)
        return draw(held.buffer, state, key, tuple(notes["batch_size"]), None, {})

    # A file has only the leaves. The shapes of any batch show how they nest.
    likes = named_leaves(like := jax.eval_shape(any_batch), "batch")
    names = list(map(keys_of, notes.get("ahead_leaves", likes)))
    batches = together(lambda: [files.read_arrays(path, entry) for entry in notes["ahead"]])
    if set(names) != set(map(keys_of, likes)) or len(batches[0]) != len(names):
        return []

    def batch(arrays: list[HostArray]) -> Batch:
        by_keys = dict(zip(names, arrays, strict=True))
        leaves = [
            from_plain(jax.numpy.asarray(by_keys[keys_of(name)]), x.dtype).reshape(x.shape)
            for name, x in likes.items()
        ]
        return jax.device_get(jax.tree.unflatten(jax.tree.structure(like), leaves))

    return list(map(batch, batches))


def _settings(buffer: AnyBuffer, prefetch: int) -> tuple[Buffer, int, int]:
    """All that shapes a batch: the buffer, its number of shards, and `prefetch`."""
    if isinstance(buffer, Sharded):
        return buffer.buffer, buffer.mesh.shape[buffer.axis], prefetch
    return buffer, 1, prefetch


def _as_text(settings: tuple[Buffer, int, int]) -> str:
    return _without_addresses("{!r}, shards={}, prefetch={}".format(*settings))


def _by_value(setting: object) -> object:
    """As JSON, in which equal numbers of any type are equal."""
    if dataclasses.is_dataclass(setting):
        # A field that is not in the repr came later, and counts only if it is set.
        fields = {x.name: getattr(setting, x.name) for x in dataclasses.fields(setting)}
        later = {x.name for x in dataclasses.fields(setting) if not x.repr}
        fields = {name: x for name, x in fields.items() if name not in later or x is not None}
        return {type(setting).__name__: _by_value(fields)}
    if isinstance(setting, Mapping):
        return {str(key): _by_value(value) for key, value in setting.items()}
    if isinstance(setting, Sequence) and not isinstance(setting, str):
        return list(map(_by_value, setting))
    is_number = isinstance(setting, int | float | np.number | np.ndarray | jax.Array)
    if is_number and not np.ndim(setting):  # type: ignore[arg-type]
        number = float(setting)  # type: ignore[arg-type]
        return number if number.is_integer() else float(np.float32(number))  # as it is computed
    return _without_addresses(repr(setting))


def _without_addresses(text: str) -> str:
    return re.sub(r" at 0x\w+", "", text)
