"""Time jaxreplay and its peers side by side, on whatever device JAX finds."""

import argparse
import importlib.metadata
import platform
import re
from functools import partial
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from ours import HINDSIGHT, floor, jaxreplay, stateful
from peer_cpprb import cpprb, cpprb_frames, cpprb_hindsight
from peer_flashbax import flashbax
from peer_numpy import numpy_goal_ranking
from peer_sb3 import stable_baselines3
from workload import ALPHA, BETA, EPISODE, GAMMA, Workload

import jaxreplay as jxr

PRIORITIZED = jxr.Prioritized(ALPHA, BETA)
prioritized = partial(jaxreplay, sampler=PRIORITIZED)
TREES = {"jaxreplay": prioritized, "flashbax": flashbax, "cpprb": cpprb}

ROWS = {
    "Prioritized cycle": (Workload(), TREES),
    "Uniform cycle": (
        Workload(),
        {
            "jaxreplay": jaxreplay,
            "flashbax": partial(flashbax, prioritized=False),
            "cpprb": partial(cpprb, prioritized=False),
            "floor": floor,
        },
    ),
    "Prioritized, 8 seeds": (
        Workload(2**17, seeds=8, cycles=50),
        {"jaxreplay": prioritized, "flashbax": flashbax},
    ),
    "Prioritized, 1 env, batch 32": (Workload(envs=1, batch=32), TREES),
    "Prioritized, 1,024 envs, batch 4,096": (Workload(envs=1024, batch=4096, cycles=50), TREES),
    "Prioritized 3-step": (
        Workload(),
        {
            "jaxreplay": partial(prioritized, view=jxr.NStep(3, GAMMA)),
            "flashbax": partial(flashbax, n_step=3),
        },
    ),
    "Prioritized sequences of 80, batch 32": (
        Workload(batch=32, episode=200),
        {
            "jaxreplay": partial(prioritized, view=jxr.Sequence(80)),
            "flashbax": partial(flashbax, sequence=80),
        },
    ),
    "Hindsight sample": (
        Workload(kind="goals"),
        {
            "jaxreplay": partial(jaxreplay, add=False, hindsight=HINDSIGHT),
            "Stable-Baselines3": stable_baselines3,
            "cpprb": cpprb_hindsight,
        },
    ),
    "Goal ranking, sample and update": (
        Workload(kind="goals"),
        {
            "jaxreplay": partial(
                jaxreplay, add=False, hindsight=HINDSIGHT, sampler=jxr.GoalRanking(EPISODE)
            ),
            "NumPy": numpy_goal_ranking,
            "our prioritized cycle": lambda _: prioritized(Workload()),
        },
    ),
    "Atari frames, compact, batch 32": (
        Workload(batch=32, cycles=208, episode=208, kind="pixels"),
        {"jaxreplay": partial(jaxreplay, storage=jxr.Compact(4, axis=-1)), "cpprb": cpprb_frames},
    ),
    "Prioritized cycle from Python": (
        Workload(),
        {"jaxreplay": partial(stateful, sampler=PRIORITIZED), "cpprb": cpprb},
    ),
}


def measure(work, contenders, repeats):
    """Microseconds per cycle, `[repeats]` for each contender. They take turns."""
    runs = {name: build(work) for name, build in contenders.items()}
    times = [[run() for run in runs.values()] for _ in range(repeats + 2)]
    return dict(zip(runs, 1e6 * np.array(times)[2:].T, strict=True))


def summary(times):
    low, median, high = np.percentile(times, [25, 50, 75])
    return f"{median:,.0f} ({low:,.0f}-{high:,.0f})"


def plot(results, path):
    ratios = {
        f"{row}: {name}": np.median(times) / np.median(contenders["jaxreplay"])
        for row, contenders in results.items()
        for name, times in contenders.items()
        if name not in ("jaxreplay", "floor", "our prioritized cycle")
    }
    figure, axes = plt.subplots(figsize=(9, 1 + 0.32 * len(ratios)), layout="constrained")
    bars = axes.barh(list(ratios), np.array(list(ratios.values())) - 1, left=1)
    axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios.values()], padding=3)
    axes.axvline(1, color="black")
    axes.set(xscale="log", xlabel="peer's time / jaxreplay's time")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression that picks rows")
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--plot", type=Path, default="benchmarks.png")
    args = parser.parse_args()

    packages = "jax", "flashbax", "cpprb", "stable-baselines3"
    print(jax.devices()[0].device_kind, platform.machine(), end=", ")
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages))
    print("\nMicroseconds per cycle: median (quartiles).\n")
    print("| Work | jaxreplay | Against | Its time | Ratio |\n| --- | --: | --- | --: | --: |")
    results = {}
    for row, (work, contenders) in ROWS.items():
        if re.search(args.only, row):
            results[row] = times = measure(work, contenders, args.repeats)
            ours = times["jaxreplay"]
            lead = f"{row} | {summary(ours)}"
            for name in list(times)[1:]:
                ratio = np.median(times[name]) / np.median(ours)
                print(f"| {lead} | {name} | {summary(times[name])} | {ratio:.2f} |", flush=True)
                lead = "|"
    plot(results, args.plot)


if __name__ == "__main__":
    main()
