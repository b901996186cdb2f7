"""A snapshot as a dict for pickle, and back.

It holds the tables that a checkpoint would, so it names no private class and no layout of a state.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

import jax

from jaxreplay._checkpoint.logical import PerShard
from jaxreplay._checkpoint.tables import Block, Source, Table
from jaxreplay._diagnose.monitor import Watch
from jaxreplay._offload.offloader import Offloader
from jaxreplay._ops import devices
from jaxreplay._ops.context import JaxContext
from jaxreplay._ring.spec import Spec
from jaxreplay._stateful.placement import Placement
from jaxreplay._stateful.rate_limit import Balance
from jaxreplay._stateful.snapshot import Held, Options, Snapshot, restored, with_frames_joined

Pickled: TypeAlias = dict[str, Any]

_PLAIN_OPTIONS = "prefetch", "limit", "offload", "check", "may_overwrite"


def pickled(snapshot: Snapshot, options: Options, writers: list[int]) -> Pickled:
    """`writers` are the rings in which one may be inside an episode. A copy has no writers."""
    held, placement = snapshot.held, options.placement
    if not held.state.largest.is_fully_addressable:
        raise TypeError(
            "This buffer spans several processes, so no one of them can pickle it. Use save."
        )
    source, frames = Source.of(PerShard(held.inner_buffer, ()), held.state), {}
    if held.offloader:
        keys, blob_of = held.offloader.frames.snapshot()
        frames = {key: blob_of(key) for key in keys.tolist()}
    return {
        "options": {name: getattr(options, name) for name in _PLAIN_OPTIONS},
        "places": (devices.named(placement.device), devices.named(placement.output)),
        "x64": options.context.x64,
        "buffer": held.buffer,
        "step": held.spec.step,
        "counts": source.counts,
        "tables": {name: list(table([], None)) for name, table in source.tables.items()},
        "frames": frames,
        "keys": snapshot.keys,
        "batches": jax.device_get(snapshot.ahead),
        "limit_counts": snapshot.balance and snapshot.balance.counts,
        "watch": (snapshot.watch.told, snapshot.watch.rows),
        "open_episodes": dict(snapshot.open_episodes),
        "writers": writers,
    }


def options_in(saved: Pickled) -> Options:
    if "opening" in saved:  # an earlier release wrote it
        (placement, prefetch, _), (_, balance, _) = saved["opening"], saved["rest"]
        places = placement.device, placement.output
        plain = {"prefetch": prefetch, "limit": balance and balance.limit}
        plain |= {"offload": saved.get("offloaded", [None])[0], "check": saved.get("check", True)}
    else:
        places, plain = map(devices.found, saved["places"]), saved["options"]  # type: ignore[assignment]
    context = JaxContext(saved["x64"]) if "x64" in saved else JaxContext()
    placement = Placement.checked(saved["buffer"], *places)
    return Options(placement, context=context, has_own_example=False, **plain)


def unpickled(saved: Pickled, options: Options) -> Snapshot:
    if "opening" in saved:
        return _from_an_earlier_release(saved, options)

    def source(offloader: Offloader | None) -> Source:
        if offloader:
            offloader.frames.adopt([saved["frames"]])
        tables = {name: _table(blocks) for name, blocks in saved["tables"].items()}
        return Source("this pickle", saved["counts"], tables)

    held = restored(saved["buffer"], Spec.exactly(saved["step"]), options, source)
    return Snapshot.of(held, saved["keys"])._replace(
        ahead=saved["batches"],
        balance=Balance(options.limit, **saved["limit_counts"]) if options.limit else None,
        watch=Watch(*saved["watch"]),
        open_episodes=dict(saved["open_episodes"]),
        rings_to_end=saved["writers"],
    )


def _table(blocks: list[Block]) -> Table:
    def each(*_: object) -> Iterator[Block]:
        return iter(blocks)

    return each


def _from_an_earlier_release(saved: Pickled, options: Options) -> Snapshot:
    """Those pickled the state itself. The first of them kept only the last key."""
    (_, ahead), (key, balance, watch) = saved["ahead"], saved["rest"]
    keys = saved.get("keys") or [(key - back) % 2**64 for back in range(len(ahead), -1, -1)]
    buffer, state = saved["buffer"], saved["state"]
    held = Held(buffer, state.layout.value.spec, buffer, state)
    if "offloaded" in saved:
        settings, spec, frames = saved["offloaded"]
        offloader = Offloader(settings, buffer, spec)
        offloader.frames.adopt([frames])
        held = Held(buffer, spec, offloader.inner(buffer)[0], state, offloader)
    snapshot = Snapshot.of(with_frames_joined(held, options), keys)
    return snapshot._replace(ahead=ahead, balance=balance, watch=Watch(watch.told, watch.rows))
