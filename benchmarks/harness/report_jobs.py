"""One job of report.py, in a process of its own. It prints each result as a line of JSON."""

import faulthandler
import importlib.metadata
import json
import os
import platform
import signal
import sys
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

# It runs as a script, and must find the benchmarks and the clone, whether installed or not.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import compare
import jax

from harness.device_checks import CHECKS

PACKAGES = "jax", "jaxlib", "numpy", "flashbax", "cpprb", "brax"
FORMS = {"jaxreplay": "ours", "brax": "brax, "}  # how the names of a library's other forms begin
REPEATS = 11


def machine() -> Iterator[dict[str, Any]]:
    installed = {x.name.lower(): x.version for x in importlib.metadata.distributions()}
    yield {
        "device": jax.devices()[0].device_kind,
        "platform": jax.default_backend(),
        "host": f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores",
        "versions": {"Python": platform.python_version()} | {x: installed.get(x) for x in PACKAGES},
        "settings": {x: os.environ[x] for x in os.environ if x.startswith(("JAX_", "XLA_"))},
        "checks": list(CHECKS),
    }


def checks() -> Iterator[dict[str, Any]]:
    """Nothing is timed here, so the checks may compile side by side."""
    yield from machine()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        names = {pool.submit(check): name for name, check in CHECKS.items()}
        for future in as_completed(names):
            error = future.exception()
            yield {
                "check": names[future],
                "error": error and "".join(traceback.format_exception(error)),
            }


def side(row: str, library: str) -> Iterator[dict[str, Any]]:
    """One library's contenders in a row. Each is reported before the next is built."""
    work, contenders = compare.ROWS[row]
    others = [name for name in contenders if name.startswith(FORMS.get(library, ()))]
    for name in library, *others:
        print(f"Filling and compiling: {name}", file=sys.stderr, flush=True)
        run = contenders[name](work)
        print(f"Timing: {name}", file=sys.stderr, flush=True)
        yield {
            "contender": name,
            "microseconds": compare.measure({name: run}, REPEATS)[name].round(2).tolist(),
            "compile_seconds": run.compile_seconds,
            "peak_bytes": run.peak_bytes,
            "copies": run.copies,
            "copied": run.copied,
        }
        del run  # frees this buffer before the next is filled


def main() -> None:
    # A crash then prints each thread's stack, and so does the signal that stops a stalled job.
    faulthandler.enable()
    if os.name == "posix":
        faulthandler.register(signal.SIGTERM, chain=True)
    for result in side(*sys.argv[1:]) if sys.argv[1:] else checks():
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
