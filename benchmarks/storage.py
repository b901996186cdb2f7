"""Bytes and time of each way to hold pixels, beside cpprb's and TorchRL's. It needs Linux."""

import argparse
import functools
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from games import GAMES, bytes_in, make_cold, record, resident
from workload import ALPHA, BETA, GAMMA, rows

import jaxreplay as jxr

CAPACITY, ENVS, BATCH = 2**16, 8, 32
Steps = jxr.Transition


class Contender(NamedTuple):
    fill: Callable[[], Any]  # adds all of the recorded steps once
    cycle: Callable[[], Any]  # adds 8 steps, draws 32 and updates their priorities
    save: Callable[[Path], Any] | None = None


def ours(steps: Steps, folder: Path, where: str | None) -> Contender:
    parts = {"sampler": jxr.Prioritized(ALPHA, BETA), "view": jxr.NStep(3, GAMMA)}
    buffer = jxr.Buffer(CAPACITY, ENVS, storage=jxr.Compact(4), **parts)
    offload = where and jxr.Offload(folder if where == "disk" else None)
    replay = jxr.Stateful(buffer, jax.tree.map(lambda x: x[0, 0], steps), offload=offload)
    each, blocks = itertools.cycle(rows(steps)), rows(_cut(steps, 16))

    def cycle() -> None:
        replay.add(next(each))
        batch = replay.sample(BATCH)
        replay.update_priorities(batch.index, np.asarray(batch.data.reward))

    return Contender(lambda: list(map(replay.extend, blocks)), cycle, replay.save)


def cpprb(steps: Steps, folder: Path, on_disk: bool) -> Contender:
    """One-step rows, as its n-step returns do not combine with sharing `next_obs`.

    Its frame sharing needs consecutive steps with the frames last, so it gets one game at a time.
    """
    import cpprb as library

    stream = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), steps)._asdict()
    del stream["extras"]
    for name in ("obs", "next_obs"):
        stream[name] = np.ascontiguousarray(np.moveaxis(stream[name], 1, -1))
    layout = {n: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for n, x in stream.items()}
    del layout["next_obs"]
    options = {"mmap_prefix": str(folder / "cpprb")} if on_disk else {}
    buffer = library.PrioritizedReplayBuffer(
        CAPACITY, layout, alpha=ALPHA, next_of="obs", stack_compress="obs", **options
    )
    groups = rows(_cut(stream, ENVS))
    each = itertools.cycle(groups)

    def add(group: dict[str, Any]) -> None:
        start = 0
        for end in np.flatnonzero(group["terminated"] | group["truncated"]) + 1:
            buffer.add(**{name: x[start:end] for name, x in group.items()})
            buffer.on_episode_end()
            start = end
        if start < ENVS:
            buffer.add(**({name: x[start:] for name, x in group.items()} if start else group))

    def cycle() -> None:
        add(next(each))
        batch = buffer.sample(BATCH, beta=BETA)
        buffer.update_priorities(batch["indexes"], np.abs(batch["reward"][:, 0]))

    return Contender(lambda: list(map(add, groups)), cycle)


def torchrl(steps: Steps, folder: Path) -> Contender:
    """It holds single frames, and reads the seven around a drawn one, whatever their episode."""
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyMemmapStorage, PrioritizedSampler, ReplayBuffer

    torch.set_num_threads(1)  # more are slower for so little work
    storage = LazyMemmapStorage(CAPACITY, scratch_dir=folder / "torchrl")
    sampler = PrioritizedSampler(CAPACITY, ALPHA, BETA)
    buffer = ReplayBuffer(storage=storage, sampler=sampler)
    fields = steps._replace(obs=steps.obs[:, :, -1].copy())._asdict()
    del fields["next_obs"], fields["extras"]
    whole = TensorDict({n: torch.from_numpy(x) for n, x in fields.items()}, steps.action.shape)
    each, around = itertools.cycle(whole.unbind(0)), ENVS * torch.arange(-3, 4)

    def cycle() -> None:
        buffer.extend(next(each))
        index = sampler.sample(storage, BATCH)[0]
        window = storage.get((index[:, None] + around) % CAPACITY)
        buffer.update_priority(index, window["reward"][:, 3].abs())

    return Contender(lambda: buffer.extend(whole.reshape(-1)), cycle)


CONTENDERS: dict[str, Callable[[Steps, Path], Contender]] = {
    "Compact": functools.partial(ours, where=None),
    "Offload, in memory": functools.partial(ours, where="memory"),
    "Offload, on disk": functools.partial(ours, where="disk"),
    "cpprb, stack_compress": functools.partial(cpprb, on_disk=False),
    "cpprb, also mmap_prefix": functools.partial(cpprb, on_disk=True),
    "TorchRL, memory map": torchrl,
}


def _cut(steps: Any, size: int) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), steps)


def seconds(call: Callable[[], Any], times: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(times):
        call()
    return (time.perf_counter() - start) / times


def atari(game: str, folder: Path) -> None:
    """Contenders take turns. A cold cycle follows the removal of the files from the cache."""
    steps, built = record(game), {}
    for name, make in CONTENDERS.items():
        (own := folder / str(len(built))).mkdir(exist_ok=True)
        try:
            contender = make(steps, own)
        except ModuleNotFoundError as error:
            print(f"Skipped {name}: {error.name} is not installed.")
            continue
        for _ in range(CAPACITY // steps.action.size + 1):
            contender.fill()
        built[name] = contender, own
    times = [[seconds(x.cycle, 64) for x, _ in built.values()] for _ in range(11)]
    for (name, (contender, own)), warm in zip(built.items(), np.median(times[2:], 0), strict=True):
        cold, saved, on_disk = "", "", bytes_in(own)
        if name == "Offload, on disk":  # the cache of a memory map cannot be dropped while in use
            colds = [make_cold(own) or seconds(contender.cycle) for _ in range(20)]
            cold = f"{1e3 * np.median(colds):.1f}"
        if contender.save:
            contender.save(own.with_suffix(".saved"))
            saved = f"{bytes_in(own.with_suffix('.saved')) / CAPACITY:,.0f}"
        print(
            f"| {game} | {name} | {on_disk / CAPACITY:,.0f} | {saved} | {1e3 * warm:.2f} | {cold} |"
        )


def memory(game: str, folder: Path, capacity: int = 2**18) -> None:
    """The state's bytes for a step, plus how the process grows while most of the buffer fills."""
    steps = record(game)
    parts = {"sampler": jxr.Prioritized(), "view": jxr.NStep(3, GAMMA), "storage": jxr.Compact(4)}
    example = jax.tree.map(lambda x: x[0, 0], steps)
    replay = jxr.Stateful(jxr.Buffer(capacity, ENVS, **parts), example, offload=jxr.Offload())
    marks, blocks = [], rows(_cut(steps, 16))
    while len(replay) < capacity:
        for block in blocks:
            replay.extend(block)
        marks.append((len(replay), resident()))
    slope = np.polyfit(*np.transpose(marks[len(marks) // 3 :]), 1)[0]
    state = sum(x.nbytes for x in replay._layers.queue.owner.leaves) / capacity
    print(f"{game}: {slope + state:.0f} bytes of memory a step, of which {state:.0f} in the state")


def cameras(_: str, folder: Path, capacity: int = 2**16) -> None:
    """Two 128x128 RGB cameras with a sensor's noise, which leaves little to compress."""
    rng, scene = np.random.default_rng(0), np.linspace(40, 200, 128)[:, None, None]
    frames = rng.normal(scene, 8, (2, 257, 128, 128, 3)).astype(np.uint8)
    obs, zeros = dict(zip(("wrist", "side"), frames, strict=True)), np.zeros(256)
    before, after = (jax.tree.map(lambda x, s=s: x[s : s + 256], obs) for s in (0, 1))
    each = rows(jxr.Transition(before, zeros, zeros, after, zeros, np.arange(256) == 255))
    replay = jxr.Stateful(jxr.Buffer(capacity), each[0], offload=jxr.Offload(folder))
    steps = itertools.cycle(each)
    for _quarter in range(5):
        add = seconds(lambda: replay.add(next(steps)), capacity // 4)
        replay.sample(256)
        print(
            f"{len(replay):,} steps: {bytes_in(folder) / 1e9:.1f} GB on disk, "
            f"{resident() / 1e9:.2f} GB resident, {1e3 * add:.2f} ms an add"
        )
    draw = functools.partial(replay.sample, 256)
    warm = np.median([seconds(draw) for _ in range(10)])
    cold = np.median([make_cold(folder) or seconds(draw) for _ in range(10)])
    print(f"A batch of 256: {1e3 * warm:.0f} ms from the cache, {1e3 * cold:.0f} ms cold")


def main() -> None:
    parts = {part.__name__: part for part in (atari, memory, cameras)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="by default all")
    parser.add_argument("game", nargs="?", help="by default four, each in a process of its own")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    args = parser.parse_args()
    if args.game:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            return parts[args.part](args.game, Path(folder))
    for part in [args.part] if args.part else parts:
        if part == "atari":
            print("| Game | Storage | Bytes on disk | Bytes saved | Cycle, ms | Cold |", flush=True)
        for game in GAMES[: 1 if part == "cameras" else None]:
            subprocess.run(
                [sys.executable, __file__, part, game, "--folder", args.folder], check=True
            )


if __name__ == "__main__":
    main()
