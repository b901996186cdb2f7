"""How a cycle's time grows with capacity, how long it takes to compile, and how fast extend is."""

import time

import jax
import numpy as np
from ours import HINDSIGHT, jaxreplay
from workload import EPISODE, GAMMA, Workload

import jaxreplay as jxr

PARTS = {
    "uniform": {},
    "without replacement": {"sampler": jxr.Uniform(replace=False)},
    "prioritized": {"sampler": jxr.Prioritized()},
    "prioritized, hindsight, 3-step, compact": {
        "sampler": jxr.Prioritized(),
        "hindsight": HINDSIGHT,
        "view": jxr.NStep(3, GAMMA),
        "storage": jxr.Compact(),
    },
    "goal ranking, sequences of 8": {
        "sampler": jxr.GoalRanking(EPISODE),
        "hindsight": HINDSIGHT,
        "view": jxr.Sequence(8),
    },
}
POWERS = 12, 18, 24


def seconds(function, *arguments):
    start = time.perf_counter()
    result = jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start, result


def load_time(parts, kind):
    work = Workload(kind=kind)
    buffer, steps = jxr.Buffer(work.capacity, work.envs, **parts), work.steps(10**6 // work.envs)
    extend, steps = jax.jit(buffer.extend, donate_argnums=0), jax.device_put(steps)
    _, state = seconds(extend, buffer.init(work.example()), steps)
    return seconds(extend, state, steps)[0]


def main():
    sizes = " | ".join(f"2^{power} steps" for power in POWERS)
    print(f"| Parts | {sizes} | Compile | Extend by 10^6 |\n| --- |" + " --: |" * 5)
    for name, parts in PARTS.items():
        kind, cycles, compiles = "goals" if "hindsight" in parts else "floats", [], []
        for power in POWERS:
            work = Workload(2**power, kind=kind)
            run = jaxreplay(work, **parts)
            jax.clear_caches()
            first, steady = run(), np.median([run() for _ in range(11)])
            compiles.append((first - steady) * work.cycles)  # with tracing
            cycles.append(f"{1e6 * steady:,.0f} µs")
            del run
        times = f"{np.median(compiles):.1f} s | {load_time(parts, kind):.2f} s"
        print(f"| {name} | {' | '.join(cycles)} | {times} |", flush=True)


if __name__ == "__main__":
    main()
