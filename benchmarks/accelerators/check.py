"""Compile each case for a GPU or a TPU, print the counts, and fail if a target is missed.

The counts come from the real compilers, but they are not times. Run it by `make accelerators`.
"""

import argparse
import functools
import json
import re
import subprocess
import sys
from typing import Any

import compilers
from cases import CASES, SCRATCH, TURNS, Case

import jaxreplay as jxr

PLATFORMS = "gpu", "tpu"
GROWTH = 2e6  # bytes of scratch that a fourfold capacity may add: its trees have larger tops


def measure(platform: str, target: Any, case: Case) -> dict[str, Any]:
    counts: dict[str, Any] = {"scratch": 0, "operations": [], "misses": []}
    compile_it = functools.partial(compilers.compiled_for, target)
    for name, (function, *shapes) in case.programs(case.capacity).items():
        compiled = compile_it(function, *shapes)
        memory: Any = compiled.memory_analysis()
        counts["held"] = memory.alias_size_in_bytes
        counts["scratch"] = max(counts["scratch"], memory.temp_size_in_bytes)
        counts["operations"].append(
            compilers.operations(compiled) // (TURNS if name == "scan" else 1)
        )
        counts["misses"] += jxr.find_copies(compiled, shapes[0])
    growth = 0
    if case.parts:  # the plain buffers differ in nothing that could grow
        small: Any = compile_it(*case.programs(case.capacity // 4)["scan"])
        growth = memory.temp_size_in_bytes - small.memory_analysis().temp_size_in_bytes
    limits = {
        "scratch": (counts["scratch"], SCRATCH),
        "growth of scratch": (growth, GROWTH),
        "held": (counts["held"], case.held),
        "operations": (max(counts["operations"]), case.launches if platform == "gpu" else None),
    }
    counts["misses"] += [
        f"{what} is {x:,}, over {most:,.0f}"
        for what, (x, most) in limits.items()
        if most and x > most
    ]
    return counts


def report(names: list[str], only: str, platforms: list[str]) -> int:
    command = ["unshare", "--map-root-user", "--net", sys.executable, __file__, "--only", only]
    workers = [
        subprocess.Popen(
            [*command, "--platforms", x, "--json"],
            stdout=subprocess.PIPE,
            env=compilers.environment(),
        )
        for x in platforms
    ]
    outputs = [worker.communicate()[0] for worker in workers]
    if any(worker.returncode for worker in workers):
        return 1
    results = dict(zip(platforms, map(json.loads, outputs), strict=True))

    def cells(name: str) -> dict[str, Any]:
        found = {"Case": name}
        if gpu := results.get("gpu", {}).get(name):
            found["GPU operations"], found["In a scan"] = gpu["operations"]
            found["Target"] = str(CASES[name].launches or "")
            found["GPU scratch"] = f"{gpu['scratch'] / 1e6:.1f} MB"
        if tpu := results.get("tpu", {}).get(name):
            found["TPU scratch"] = f"{tpu['scratch'] / 1e6:.1f} MB"
            found["TPU held"] = f"{tpu['held'] / 1e9:.2f} GB"
        return found

    for number, row in enumerate(map(cells, names)):
        if not number:
            print("| " + " | ".join(row) + " |\n| --- |" + " --: |" * (len(row) - 1))
        print("| " + " | ".join(map(str, row.values())) + " |")
    misses = [
        f"Missed on the {platform.upper()}, {name}: {miss}"
        for platform, counts in results.items()
        for name in names
        for miss in counts[name]["misses"]
    ]
    print(*misses, sep="\n")
    return bool(misses)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression that picks cases")
    parser.add_argument("--platforms", choices=PLATFORMS, nargs="+", default=["gpu"])
    parser.add_argument(
        "--json", action="store_true", help="count in this process, for one platform"
    )
    args = parser.parse_args()
    names = [name for name in CASES if re.search(args.only, name)]
    if not args.json:
        return report(names, args.only, args.platforms)
    (platform,) = args.platforms
    target = compilers.device(platform)
    print(json.dumps({name: measure(platform, target, CASES[name]) for name in names}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
