"""Time jaxreplay and its peers side by side, on whatever device JAX finds."""

import argparse
import importlib.metadata
import platform
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from contenders import ours_from_python as python_loops
from contenders import peer
from contenders.ours import HINDSIGHT, agent, jaxreplay, stateful
from contenders.plain_jax import bare_copies, bare_gather, cumsum
from contenders.plain_numpy import numpy_dqn, numpy_goal_ranking, numpy_ring
from harness.agents import Agent
from harness.timing import Run
from harness.workload import ALPHA, BETA, EPISODE, GAMMA, Workload

import jaxreplay as jxr


def feeding(other: Callable[[Workload], Run], **parts: Any) -> dict[str, Any]:
    contenders = {"jaxreplay": partial(stateful, **parts), "cpprb": other}
    if jax.default_backend() != "cpu":
        contenders[ON_HOST] = partial(stateful, on_host=True, **parts)
    return contenders


def learning(work: Workload, prioritized: bool) -> dict[str, Any]:
    """A Python loop in each of its forms. Those with one sample draw all of a cycle's batches."""
    forms = {
        "ours, by Stateful": partial(python_loops.stateful, prioritized=prioritized),
        "cpprb": peer("cpprb", "dqn", prioritized=prioritized),
    } | ({} if prioritized else {"NumPy ring": numpy_dqn})
    at_once = {f"{name}, one sample": partial(form, at_once=True) for name, form in forms.items()}
    one_call = partial(python_loops.one_call, prioritized=prioritized)
    return {"jaxreplay": one_call, **forms, **(at_once if work.draws > 1 else {})}


def switched(**options: Any) -> dict[str, Any]:
    """One flashbax program, with each of the two imports."""
    return {"jaxreplay": adapter(**options), "flashbax": flashbax(**options)}


ON_HOST, IN_COND = "ours, in host memory", "ours, in a cond"
flashbax, cpprb = partial(peer, "flashbax", "flashbax"), partial(peer, "cpprb", "cpprb")
adapter = partial(flashbax, module="jaxreplay.flashbax")
PRIORITIZED = jxr.Prioritized(ALPHA, BETA)
prioritized = partial(jaxreplay, sampler=PRIORITIZED)
BOTH = {"jaxreplay": prioritized, "flashbax": flashbax()}
TREES = BOTH | {"cpprb": cpprb()}
UNIFORM = {
    "jaxreplay": jaxreplay,
    "flashbax": flashbax(prioritized=False),
    "cpprb": cpprb(prioritized=False),
    "bare gather": bare_gather,
}
FROM_PYTHON = {"jaxreplay": partial(stateful, sampler=PRIORITIZED), "cpprb": cpprb()}
FRAMES = partial(Workload, 2**17, batch=32, cycles=208, episode=208, kind="pixels")
FILLING = partial(Workload, 2**18, held=800)
COMPACT = jxr.Compact(4, axis=-1)
# These need scratch memory in proportion to the capacity. Any other JAX contender must not.
COPYING = "flashbax, copying its tree", "cumsum over all priorities"
queue = peer("brax", "queue")  # So does this. Once it is full, it rolls its array at each add.
QUEUES = {"brax": queue, "brax, half full": lambda x: queue(replace(x, held=2**19))}

SMALL = partial(Workload, envs=1, kind="small")
UPDATES = {
    "4 adds, 1 update of 32": SMALL(batch=32, adds=4),
    "4 adds, 8 updates of 32": SMALL(batch=32, adds=4, draws=8, cycles=50),
    "1 add, 20 updates of 256": SMALL(draws=20, cycles=10),
}

SWITCHED = "ours, by flashbax's interface"
AGENT = {
    "jaxreplay": agent,
    SWITCHED: peer("flashbax", "agent", module="jaxreplay.flashbax"),
    "flashbax": peer("flashbax", "agent"),
}
FLAT = partial(Agent, form="flat", span=2, batch=32, observations=1, floats=2)


def floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.float32)


def pixels(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, np.uint8)


# Brax draws all the batches of a step at once.
BRAX = Agent(2**20, 128, 64 * 512, cycles=5, obs=floats(27), floats=2, actions=8)
AGENTS = {
    "Rainbow": Agent(10**6, 1024, 512, cycles=5, adds=4, draws=16, span=5, prioritized=True),
    "R2D2": Agent(
        10**5,
        64,
        32,
        cycles=5,
        adds=40,
        draws=8,
        obs=floats(128),
        span=80,
        period=40,
        prioritized=True,
    ),
    "SAC": Agent(25_000, 1, 256, cycles=100, adds=1024, obs=floats(27), form="item"),
    "DQN, one environment": FLAT(10**5, 1, cycles=2000),
    "DQN, MinAtar frames": FLAT(10**5, 16, obs=floats(10, 10, 4)),
    "DQN, Atari frames": FLAT(2**15, 8, cycles=50, obs=pixels(84, 84, 4)),
    "VDN": FLAT(20_000, 512, seeds=3, cycles=50, guard="cond", obs=floats(18), team=3),
    "QMIX": Agent(5000, 8, 32, cycles=100, obs=floats(18), team=3, item=(26,)),
    "FastTD3": Agent(2**19, 1024, 32768, cycles=2, draws=2, obs=floats(128), floats=2, actions=24),
    "Brax's SAC": BRAX,
    "Dreamer": Agent(
        2**15, 16, 16, cycles=5, adds=2, obs=pixels(64, 64, 3), observations=1, floats=1, span=65
    ),
}
ROWS: dict[str, tuple[Workload, dict[str, Any]]] = {
    **{name: (work, AGENT) for name, work in AGENTS.items()},
    "R2D2": (AGENTS["R2D2"], AGENT | {"bare copies": bare_copies}),
    "Brax's SAC": (BRAX, AGENT | QUEUES),
    "Prioritized cycle": (
        Workload(),
        TREES
        | {SWITCHED: adapter()}
        | dict(zip(COPYING, (flashbax(ordered=False), cumsum), strict=True)),
    ),
    "Uniform cycle": (Workload(), UNIFORM | {SWITCHED: adapter(prioritized=False)}),
    "Prioritized, 8 seeds": (Workload(2**17, seeds=8, cycles=50), TREES),
    "Prioritized, 8 seeds, guarded by can_sample": (
        Workload(2**17, seeds=8, cycles=50, guard="cond"),
        {
            "jaxreplay": lambda work: prioritized(replace(work, guard="where")),
            "flashbax": flashbax(),
            IN_COND: prioritized,
        },
    ),
    "Prioritized, 64 seeds": (Workload(2**17, seeds=64, cycles=50), BOTH),
    "Prioritized, 1 env, batch 32": (Workload(envs=1, batch=32), TREES),
    "Prioritized, 1,024 envs, batch 4,096": (Workload(envs=1024, batch=4096, cycles=50), TREES),
    "Uniform, 1,024 envs, batch 32,768": (Workload(envs=1024, batch=32768, cycles=10), UNIFORM),
    "Uniform, 4,096 envs, 8 batches of 8,192": (
        Workload(envs=4096, batch=8192, draws=8, cycles=5),
        UNIFORM,
    ),
    "Prioritized 3-step": (
        Workload(),
        {
            "jaxreplay": partial(prioritized, view=jxr.NStep(3, GAMMA)),
            "flashbax": flashbax(n_step=3),
        },
    ),
    "Prioritized sequences of 80, batch 32": (
        Workload(batch=32, episode=200),
        {
            "jaxreplay": partial(prioritized, view=jxr.Sequence(80)),
            "flashbax": flashbax(sequence=80),
            "bare gather": partial(bare_gather, length=80),
        },
    ),
    "Hindsight sample": (
        Workload(kind="goals"),
        {
            "jaxreplay": partial(jaxreplay, add=False, hindsight=HINDSIGHT),
            "cpprb": peer("cpprb", "cpprb_hindsight"),
            "Stable-Baselines3": peer("stable_baselines3", "stable_baselines3"),
        },
    ),
    "Hindsight sample, discounted goals": (
        Workload(kind="goals"),
        {
            "jaxreplay": partial(
                jaxreplay, add=False, hindsight=replace(HINDSIGHT, discount=GAMMA)
            ),
            "our uniform goals": partial(jaxreplay, add=False, hindsight=HINDSIGHT),
        },
    ),
    "Goal ranking, sample and update": (
        Workload(kind="goals"),
        {
            "jaxreplay": partial(
                jaxreplay, add=False, hindsight=HINDSIGHT, sampler=jxr.GoalRanking(EPISODE)
            ),
            "NumPy": numpy_goal_ranking,
        },
    ),
    "Atari frames, compact, batch 32": (
        FRAMES(),
        {
            "jaxreplay": partial(jaxreplay, storage=COMPACT),
            "flashbax": flashbax(prioritized=False),
            "cpprb": peer("cpprb", "cpprb_frames"),
        },
    ),
    "A whole DQN step, prioritized": (Workload(kind="small", trains=True), BOTH),
    "flashbax's interface: prioritized, 8 seeds": (Workload(2**17, seeds=8, cycles=50), switched()),
    "flashbax's interface: prioritized 3-step": (Workload(), switched(n_step=3)),
    "flashbax's interface: prioritized sequences of 80, batch 32": (
        Workload(batch=32, episode=200),
        switched(sequence=80),
    ),
    "flashbax's interface: uniform sequences of 80, batch 32": (
        Workload(batch=32, episode=200),
        switched(prioritized=False, sequence=80),
    ),
    "From Python: prioritized cycle": (Workload(), FROM_PYTHON),
    "From Python: 1 small env, 4 adds, batch 32": (
        Workload(envs=1, batch=32, kind="small", adds=4),
        FROM_PYTHON,
    ),
    "From Python, still filling: prioritized cycle": (FILLING(), FROM_PYTHON),
    "From Python, still filling: 1 small env, 4 adds, batch 32": (
        FILLING(envs=1, batch=32, kind="small", adds=4),
        FROM_PYTHON,
    ),
    "From Python: an add alone, 1 small env": (
        Workload(envs=1, kind="small", cycles=5000),
        {"jaxreplay": partial(stateful, sample=False), "NumPy ring": numpy_ring},
    ),
    "From Python: Atari frames, 8 envs, batch 32": (
        FRAMES(envs=8),
        {
            "jaxreplay": partial(stateful, storage=COMPACT),
            "cpprb": peer("cpprb", "cpprb_frames"),
        },
    ),
    "To a learner: prioritized cycle": (
        Workload(learns=True),
        feeding(cpprb(), sampler=PRIORITIZED),
    ),
    "To a learner: 1 small env, 4 adds, batch 32": (
        Workload(envs=1, batch=32, kind="small", adds=4, learns=True),
        feeding(cpprb(), sampler=PRIORITIZED),
    ),
    "To a learner, still filling: prioritized cycle": (
        FILLING(learns=True),
        feeding(cpprb(), sampler=PRIORITIZED),
    ),
    "To a learner, still filling: 1 small env, 4 adds, batch 32": (
        FILLING(envs=1, batch=32, kind="small", adds=4, learns=True),
        feeding(cpprb(), sampler=PRIORITIZED),
    ),
    "To a learner: Atari frames, 8 envs, batch 32": (
        FRAMES(envs=8, learns=True),
        feeding(peer("cpprb", "cpprb_frames"), storage=COMPACT),
    ),
    **{
        f"A DQN from Python: {name}{', uniform' * (not prioritized)}": (
            work,
            learning(work, prioritized),
        )
        for prioritized in (True, False)
        for name, work in UPDATES.items()
    },
}
# The rows of the first table, each with the fastest peer that does the same work in the same way.
MAIN = {
    **dict.fromkeys((*AGENTS, "Prioritized cycle", "Uniform cycle"), "flashbax"),
    **{row: "cpprb" for row in ROWS if row.startswith("To a learner:")},
    **{f"A DQN from Python: {name}": "cpprb" for name in UPDATES},
}
Times = dict[str, Any]  # by contender: microseconds per cycle, `[repeats]`


def build(work: Workload, contenders: dict[str, Any], notes: set[str]) -> dict[str, Run]:
    runs = {}
    for name, contender in contenders.items():
        try:
            runs[name] = contender(work)
        except ModuleNotFoundError as error:
            notes.add(f"Skipped {name}: {error.name} is not installed.")
    return runs


def refuse_copies(row: str, runs: dict[str, Run]) -> None:
    for name, run in runs.items():
        # On an accelerator, flashbax's tree counts duplicates in an array as long as its capacity.
        # For a TPU, no option is known that keeps a `cond` around an update in place.
        platform = jax.default_backend()
        is_excused = name == "flashbax" or (name == IN_COND and platform == "tpu")
        expected = name in COPYING or name in QUEUES or (is_excused and platform != "cpu")
        if run.copies and not expected:
            raise SystemExit(f'{name} copies its buffer in "{row}", so its time would mislead.')


def version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


def measure(runs: dict[str, Run], repeats: int) -> Times:
    """The contenders take turns."""
    times = [[run() for run in runs.values()] for _ in range(repeats + 2)]
    return dict(zip(runs, 1e6 * np.array(times)[2:].T, strict=True))


def summary(times: Any) -> str:
    low, median, high = np.percentile(times, [25, 50, 75])
    digits = int(median < 10)
    return f"{median:,.{digits}f} ({low:,.{digits}f}-{high:,.{digits}f})"


def ratio(times: Times, other: str, ours: str = "jaxreplay") -> float:
    return float(np.median(times[other]) / np.median(times[ours]))


def main_line(row: str, times: Times) -> str:
    lead, other = f"| {row} | {summary(times['jaxreplay'])}", MAIN[row]
    if other not in times:
        return f"{lead} | | | | |"
    switch = f"{ratio(times, other, SWITCHED):.2f} " if SWITCHED in times else ""
    return f"{lead} | {other} | {summary(times[other])} | {ratio(times, other):.2f} | {switch}|"


def other_lines(row: str, times: Times) -> Iterator[str]:
    """For the contenders that `main_line` leaves out."""
    shown = ["jaxreplay"] + ([MAIN[row], SWITCHED] if MAIN.get(row) in times else [])
    lead = f"{row} | {summary(times['jaxreplay'])}"
    for name in (name for name in times if name not in shown):
        yield f"| {lead} | {name} | {summary(times[name])} | {ratio(times, name):.2f} |"
        lead = "|"
    if len(times) == 1 and row not in MAIN:
        yield f"| {lead} | | | |"


def plot(results: dict[str, Times], path: Path) -> None:
    """The ratios of the first table or, if none of its rows was run, those of the second."""
    import matplotlib.pyplot as plt  # report.py uses this file where Matplotlib may be missing

    pairs = [(row, name) for row, times in results.items() for name in list(times)[1:]]
    pairs = [(row, name) for row, name in pairs if MAIN.get(row) == name] or pairs
    ratios = {f"{row} ({name})": ratio(results[row], name) for row, name in pairs}
    figure, axes = plt.subplots(figsize=(9, 1 + 0.32 * len(ratios)), layout="constrained")
    bars = axes.barh(list(ratios), np.array(list(ratios.values())) - 1, left=1)
    axes.bar_label(bars, [f"{x:.1f}x" for x in ratios.values()], padding=3)
    axes.axvline(1, color="black")
    axes.set(xscale="log", xlabel="peer's time / jaxreplay's time")
    axes.use_sticky_edges = False
    axes.margins(x=0.1, y=0.02)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("{x:g}")
    axes.invert_yaxis()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression that picks rows")
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--plot", type=Path, default="benchmarks.png", help="the file for a plot")
    args = parser.parse_args()
    if not (rows := [row for row in ROWS if re.search(args.only, row)]):
        parser.error(f"--only {args.only!r} matches none of these rows: {'; '.join(ROWS)}.")
    results, notes = dict[str, Times](), set[str]()

    def timed(row: str) -> Times:
        if row not in results:
            refuse_copies(row, runs := build(*ROWS[row], notes))
            results[row] = measure(runs, args.repeats)
        return results[row]

    packages = "jax", "flashbax", "cpprb", "stable-baselines3"
    print(jax.devices()[0].device_kind, platform.machine(), end=", ")
    print(", ".join(map(version, packages)))
    print("\nMicroseconds per cycle: median (quartiles).\n")
    head, rule = (
        "| Work | jaxreplay | Against | Its time | Ratio |",
        "| --- | --: | --- | --: | --: |",
    )
    print(f"{head} By flashbax's interface |\n{rule} --: |")
    for row in filter(MAIN.__contains__, rows):
        print(main_line(row, timed(row)), flush=True)
    lead = f"\n{head}\n{rule}\n"
    for row in rows:
        for line in other_lines(row, timed(row)):
            print(lead + line, flush=True)
            lead = ""
    print("", *sorted(notes), f"The plot goes to {args.plot}.", sep="\n")
    plot(results, args.plot)


if __name__ == "__main__":
    main()
