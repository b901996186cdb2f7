"""Where the time goes when a cycle compiles, beside flashbax."""

from statistics import median

from compare import AGENT, AGENTS, BOTH, SWITCHED
from harness.workload import Workload

ROWS = {
    "Prioritized, 6 leaves": (Workload(), BOTH),
    "Prioritized, 200 leaves": (Workload(2**14, extras=194), BOTH),
    "VDN": (AGENTS["VDN"], {name: AGENT[name] for name in (SWITCHED, "flashbax")}),
}
REPEATS = 5


def main() -> None:
    print("| Cycle | Library | Tracing | XLA | Kernels |\n| --- | --- | --: | --: | --: |")
    for row, (work, contenders) in ROWS.items():
        figures: dict[str, list[tuple[float, ...]]] = {name: [] for name in contenders}
        for name in [*contenders] * REPEATS:  # they take turns
            run = contenders[name](work)
            figures[name].append((run.tracing_seconds, run.compile_seconds, run.kernels))
        for name, runs in figures.items():
            tracing, total, kernels = map(median, zip(*runs, strict=True))
            times = f"{tracing:.2f} s | {total - tracing:.2f} s"
            print(f"| {row} | {name} | {times} | {kernels} |", flush=True)


if __name__ == "__main__":
    main()
