"""Times `env=`, and steps a second from actor processes, beside cpprb's shared buffer.

Actors do nothing but add, so these are the most that one learner can take in. It needs Linux.
"""

import argparse
import functools
import itertools
import multiprocessing
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from games import record, resident
from workload import ALPHA, BETA, Workload, rows

import jaxreplay as jxr

BATCH, PACE = 32, 100  # the learner draws this many batches a second, if it can
WARM_UP = 70_000  # steps
CAPACITY = {"small": 2**18, "frames": 2**14}
FORK = multiprocessing.get_context("fork")  # the actors use no JAX backend, so this is safe


def steps_of(kind: str) -> jxr.Transition:
    """`[time, ...]`, of one environment."""
    steps = record("breakout") if kind == "frames" else Workload(envs=1, kind="small").steps(1000)
    return jax.tree.map(lambda x: np.ascontiguousarray(x[:, 0]), steps)


def learner(
    kind: str, envs: int, capacity: int | None = None, compact: bool = True, **options: Any
) -> jxr.Stateful:
    storage = jxr.Compact(4, episode_length=50) if compact and kind == "frames" else None
    buffer = jxr.Buffer(
        capacity or CAPACITY[kind], envs, sampler=jxr.Prioritized(ALPHA, BETA), storage=storage
    )
    return jxr.Stateful(buffer, rows(steps_of(kind))[0], **options)


def learn(replay: jxr.Stateful) -> None:
    batch = replay.sample(BATCH)
    replay.update_priorities(batch.index, np.asarray(batch.data.reward))


def rates(update: Callable[[], Any], added: Callable[[], float], seconds: float) -> list[float]:
    """Steps and updates a second, as medians of five spells that follow one to warm up."""
    found = []
    while added() < 4 * BATCH:
        time.sleep(0.05)
    while added() < WARM_UP:  # past compiling, and the first checks of the data
        update()
        time.sleep(1 / PACE)
    for spell in [seconds] * 6:
        before, start, updates = added(), time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < spell:
            time.sleep(max(updates / PACE - elapsed, 0))
            update()
            updates += 1
        found.append(np.array([added() - before, updates]) / (time.perf_counter() - start))
    return np.median(found[1:], 0).tolist()


def running(targets: list[Callable[[], Any]], measure: Callable[[], list[float]]) -> list[float]:
    actors = [FORK.Process(target=target) for target in targets]
    for actor in actors:
        actor.start()
    try:
        return measure()
    finally:
        for actor in actors:
            actor.kill()
            actor.join()


def ours(kind: str, actors: int, seconds: float, **options: Any) -> list[float]:
    each = rows(steps_of(kind))

    def act(writer: jxr.Writer) -> None:
        for step in itertools.cycle(each):
            writer.add(step)

    with learner(kind, actors, **options) as replay:
        targets = [functools.partial(act, replay.writer(env)) for env in range(actors)]
        added = lambda: float(replay.stats().steps_added)  # noqa: E731
        return running(targets, lambda: rates(lambda: learn(replay), added, seconds))


def cpprb(kind: str, actors: int, seconds: float, block: int = 1) -> list[float]:
    """With a `block`, actors gather steps in a buffer of their own first, as its manual advises."""
    import cpprb as library

    each = [
        {n: x for n, x in row._asdict().items() if x is not None} for row in rows(steps_of(kind))
    ]
    layout = {name: {"shape": x.shape or 1, "dtype": x.dtype} for name, x in each[0].items()}
    shared = library.MPPrioritizedReplayBuffer(CAPACITY[kind], layout, alpha=ALPHA, ctx=FORK)
    counts = FORK.RawArray("q", actors)

    def act(number: int) -> None:
        own = library.ReplayBuffer(block, layout) if block > 1 else shared
        for count, step in enumerate(itertools.cycle(each), 1):
            own.add(**step)
            if count % block == 0:
                if block > 1:
                    shared.add(**own.get_all_transitions())
                    own.clear()
                counts[number] = count

    def update() -> None:
        batch = shared.sample(BATCH, beta=BETA)
        shared.update_priorities(batch["indexes"], np.abs(batch["reward"][:, 0]))

    targets = [functools.partial(act, number) for number in range(actors)]
    return running(targets, lambda: rates(update, lambda: sum(counts), seconds))


def processes(seconds: float) -> None:
    contenders = {
        "jaxreplay": functools.partial(ours, compact=False),  # whole steps, as cpprb's holds
        "jaxreplay, with Compact": ours,
        "jaxreplay, with Offload": functools.partial(ours, offload=jxr.Offload()),
        "cpprb, step by step": cpprb,
        "cpprb, in blocks of 64": functools.partial(cpprb, block=64),
    }
    print("| Steps | Actors | Buffer | Steps a second | Updates a second |")
    for kind, actors, name in itertools.product(CAPACITY, (2, 8), contenders):
        if kind == "frames" or "with" not in name:
            steps, updates = contenders[name](kind, actors, seconds)
            print(f"| {kind} | {actors} | {name} | {steps:,.0f} | {updates:.0f} |", flush=True)


def rings(_: float) -> None:
    """Sixteen rings take turns, each with the same steps, and then the next sixteen."""
    each, replays = rows(steps_of("frames")), {n: learner("frames", n, 2**17) for n in (1, 16, 256)}

    each = [*each[:63], each[63]._replace(truncated=np.True_)]

    def spell(envs: int, turn: int) -> float:
        start = time.perf_counter()
        for env in range(16 * turn, 16 * turn + 16):
            for step in each:
                replays[envs].add(step, env=env % envs)
        len(replays[envs])
        return (time.perf_counter() - start) / (16 * len(each))

    times = np.median([[spell(envs, turn) for envs in replays] for turn in range(32)][16:], 0)
    for envs, each_add in zip(replays, times, strict=True):
        print(f"One Atari add with env=, into {envs} rings: {1e6 * each_add:.0f} µs")


def stalled(seconds: float) -> None:
    each, growth = rows(steps_of("frames")), FORK.RawValue("q")

    def act(writer: jxr.Writer) -> None:
        writer.add(each[0])
        before = resident("RssAnon")
        for step in itertools.cycle(each[1:]):
            growth.value = max(growth.value, resident("RssAnon") - before)
            writer.add(step)

    with learner("frames", 1, limit=jxr.RateLimit(1, slack=200)) as replay:
        running([functools.partial(act, replay.writer(0))], lambda: time.sleep(5 * seconds))
    print(f"A writer of frames whose learner never samples grows by {growth.value / 1e6:.0f} MB")


def main() -> None:
    parts = {part.__name__: part for part in (rings, processes, stalled)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="by default all")
    parser.add_argument("--seconds", type=float, default=1.0, help="of each timed spell")
    args = parser.parse_args()
    for name in [args.part] if args.part else parts:
        parts[name](args.seconds)


if __name__ == "__main__":
    main()
