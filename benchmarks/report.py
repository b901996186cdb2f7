"""Check JAX's first device against the CPU, time jaxreplay and its peers, and write a report.

It needs only JAX and NumPy, and uses flashbax, cpprb and Brax if they are installed. It writes
DIR/report.md, with the raw figures in DIR/report.json. It exits with 1 if a check failed, or if a
job crashed or stalled. What only did not fit into the budget is named, and is no failure.
"""

import argparse
import contextlib
import dataclasses
import json
import math
import re
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

# This process never imports JAX, so it takes none of the device's memory and cannot hang with it.
WORKER = sys.executable, str(Path(__file__).parent / "harness" / "report_jobs.py")
CHECKS, OURS = "Checks", "jaxreplay"
ROWS = {  # of compare.py, the most important first, each with its peer
    "Prioritized cycle": "flashbax",
    "Uniform cycle": "flashbax",
    "To a learner: prioritized cycle": "cpprb",
    "Prioritized, 8 seeds, guarded by can_sample": "flashbax",
    "FastTD3": "flashbax",
    "Brax's SAC": "brax",
    "Dreamer": "flashbax",
    "QMIX": "flashbax",
    "Prioritized, 1,024 envs, batch 4,096": "flashbax",
    "A DQN from Python: 4 adds, 8 updates of 32": "cpprb",
    "To a learner: Atari frames, 8 envs, batch 32": "cpprb",
    "Prioritized, 64 seeds": "flashbax",
    "Prioritized sequences of 80, batch 32": "flashbax",
    "Atari frames, compact, batch 32": "flashbax",
    "A whole DQN step, prioritized": "flashbax",
    "Rainbow": "flashbax",
    "R2D2": "flashbax",
    "SAC": "flashbax",
}
SHARE = 1 / 3  # of the budget that one job may take, so that a hang leaves time for the others
PATIENCE = 120  # seconds that a job may take however small that share is, if they are left
PEER_SHARE = 1 / 2  # of a job's time that a peer gets, as several may stall for one reason
GRACE = 2  # seconds in which a job that is being stopped may print where it was
RESULT = re.compile(r'(?m)^\{".*\}\r?\n')
EXCERPT = 6000  # characters that the report shows from each end of what a job printed


@dataclasses.dataclass
class Job:
    """The checks, or one library's side of a row."""

    arguments: list[str]  # for the worker: none, or a row and a library
    status: str = "not reached"  # or "done", "crashed", "stopped", "did not fit", "not installed"
    seconds: float = 0
    results: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    errors: str = ""  # all else that it printed, unless it is done

    @property
    def is_peer(self) -> bool:
        return self.arguments[1:] not in ([], [OURS])


def title(row: str, library: str) -> str:
    return f"{row} ({library})"


def planned(rows: dict[str, str]) -> dict[str, Job]:
    """All of our own figures come first, so that no peer can cost one of them, even by its time."""
    sides = [*((row, OURS) for row in rows), *rows.items()]
    return {CHECKS: Job([])} | {title(*side): Job(list(side)) for side in sides}


def run(arguments: list[str], seconds: float, is_last_chance: bool) -> Job:
    """Run one job in a process of its own, and keep what it reports before it ends."""
    job, start = Job(arguments, "done"), time.monotonic()
    # Unlike a pipe, a file can be read although a process that is stuck in a driver holds it open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = subprocess.Popen([*WORKER, *arguments], stdout=output, stderr=errors)
        try:
            if process.wait(seconds):
                job.status = "crashed"
        except subprocess.TimeoutExpired:
            job.status = "did not fit" if is_last_chance else "stopped"
        finally:
            stop(process)
        printed, complaints = map(text_in, (output, errors))
    job.results = [json.loads(line) for line in re.findall(RESULT, printed)]
    if job.status != "done":
        job.errors = re.sub(RESULT, "", printed) + complaints
    if job.status == "crashed":
        job.errors += cause_of_exit(process.returncode)
    job.seconds = time.monotonic() - start
    return job


def stop(process: subprocess.Popen[bytes]) -> None:
    """On the first signal, a worker prints the stack of each of its threads."""
    for send in process.terminate, process.kill:
        send()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)


def text_in(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def cause_of_exit(status: int) -> str:
    if status > 0:
        return f"Exit status {status}."
    hint = " The system sends that when it runs out of memory." * (-status == signal.SIGKILL)
    return f"Ended by signal {-status} ({signal.strsignal(-status)}).{hint}"


def is_missing(package: str, checks: Job) -> bool:
    return bool(checks.results) and not checks.results[0]["versions"].get(package)


def describe_machine(checks: Job) -> Iterator[str]:
    if not checks.results:
        yield "JAX did not start, so the device and the versions are unknown."
        return
    machine = checks.results[0]
    versions = machine["versions"]
    yield f"- Device: {machine['device']} ({machine['platform']})"
    yield f"- Host: {machine['host']}"
    yield "- Versions: " + ", ".join(f"{x} {versions[x]}" for x in versions if versions[x])
    yield "- Missing: " + (", ".join(x for x in versions if not versions[x]) or "nothing")
    for name, value in machine["settings"].items():
        yield f"- `{name}={value}`"


def describe_checks(checks: Job) -> Iterator[str]:
    if not checks.results:
        return
    machine, *results = checks.results
    yield "\n## The device against the CPU\n"
    if machine["platform"] == "cpu":
        yield "The device is the CPU, so only the comparisons with NumPy can fail.\n"
    yield "| Check | Result |\n| --- | --- |"
    outcomes = {x["check"]: "**FAILED**" if x["error"] else "passed" for x in results}
    for name in machine["checks"]:
        yield f"| {name} | {outcomes.get(name, 'did not finish')} |"


def describe_rows(jobs: dict[str, Job]) -> Iterator[str]:
    yield "\n## Speed\n"
    yield (
        "Microseconds per cycle, as the median and quartiles. The ratio is that line's time over "
        "jaxreplay's. Peak memory is what a compiled loop holds on the device, with its buffer, "
        "its inputs and its scratch memory. docs/performance.md has the method.\n"
    )
    yield "| Work | Library | Time | Ratio | Compile | Peak memory |"
    yield "| --- | --- | --: | --: | --: | --: |"
    for row, peer in ROWS.items():
        if ours := jobs.get(title(row, OURS)):
            first = ours.results[0] if ours.results else None
            lines = [*describe_side(ours, first), *describe_side(jobs[title(row, peer)], first)]
            yield from (f"| {'' if n else row} | {line} |" for n, line in enumerate(lines))


def describe_side(job: Job, ours: dict[str, Any] | None) -> Iterator[str]:
    for result in job.results:
        low, median, high = statistics.quantiles(result["microseconds"], method="inclusive")
        ratio = cost = ""
        if ours and result is not ours:
            ratio = f"{median / statistics.median(ours['microseconds']):.2f}"
        if result["compile_seconds"] is not None:  # a loop in Python has no single program
            cost = f"{result['compile_seconds']:.1f} s | {result['peak_bytes'] / 1e6:,.0f} MB"
        name = result["contender"] + ", **copying**" * result["copies"]
        yield f"{name} | {median:,.0f} ({low:,.0f}-{high:,.0f}) | {ratio} | {cost or '|'}"
    if job.status != "done":
        yield f"{'the rest of ours' if job.results else job.arguments[1]} | {job.status} | | |"


def faults(jobs: dict[str, Job]) -> Iterator[tuple[str, Job, str]]:
    """What went wrong, in which job, and what that printed."""
    for name, job in jobs.items():
        yield from (
            (f"{x['check']} failed", job, x["error"]) for x in job.results if x.get("error")
        )
        if job.status in ("crashed", "stopped"):
            yield f"{name}: {job.status} after {job.seconds:.0f} s", job, job.errors


def describe_fault(heading: str, job: Job, text: str) -> str:
    """XLA's errors can be very long, and name their cause at the start."""
    if len(text) > 2 * EXCERPT:
        text = f"{text[:EXCERPT]}\n[... report.json has the rest ...]\n{text[-EXCERPT:]}"
    command = shlex.join(["python", "benchmarks/harness/report_jobs.py", *job.arguments])
    return f"\n## {heading}\n\nTo repeat it: `{command}`\n\n```\n{text.strip()}\n```"


def describe_copies(jobs: dict[str, Job]) -> Iterator[str]:
    for job in jobs.values():
        for result in job.results:
            if result.get("copied"):
                yield f"\n## {title(job.arguments[0], result['contender'])} copies its buffer\n"
                yield from (f"- {sentence}" for sentence in result["copied"])


def markdown(jobs: dict[str, Job], minutes: float) -> str:
    spent = sum(job.seconds for job in jobs.values()) / 60
    lines = ["# jaxreplay on this machine\n", *describe_machine(jobs[CHECKS])]
    lines.append(f"- Time: {spent:.1f} of {minutes:g} minutes")
    lines += describe_checks(jobs[CHECKS])
    lines += describe_rows(jobs)
    if late := [name for name, job in jobs.items() if job.status == "did not fit"]:
        lines.append(f"\nThese did not fit, and need more `--minutes`: {'; '.join(late)}.")
    lines += (describe_fault(*fault) for fault in faults(jobs))
    lines += describe_copies(jobs)
    return "\n".join(lines) + "\n"


def write(folder: Path, jobs: dict[str, Job], minutes: float) -> None:
    raw = json.dumps({name: dataclasses.asdict(job) for name, job in jobs.items()}, indent=1)
    for name, text in ("report.json", raw), ("report.md", markdown(jobs, minutes)):
        draft = folder / f"{name}.draft"  # a kill while writing leaves the last report whole
        draft.write_text(text, encoding="utf-8")
        draft.replace(folder / name)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=8, help="the budget; 8 by default")
    parser.add_argument("--out", type=Path, default="report", metavar="DIR")
    parser.add_argument("--only", default="", help="a regular expression that picks rows")
    args = parser.parse_args(arguments)
    if not 0 < args.minutes < math.inf:
        parser.error(f"--minutes must be a number above 0, got {args.minutes}.")
    if not (rows := {row: peer for row, peer in ROWS.items() if re.search(args.only, row)}):
        parser.error(f"--only {args.only!r} matches none of these rows: {'; '.join(ROWS)}.")
    jobs = planned(rows)

    budget = 60 * args.minutes
    deadline = time.monotonic() + 0.99 * budget  # the rest is for ending a job and for writing
    args.out.mkdir(parents=True, exist_ok=True)
    write(args.out, jobs, args.minutes)
    for name, job in jobs.items():
        left, most = deadline - time.monotonic(), max(SHARE * budget, PATIENCE)
        most *= PEER_SHARE if job.is_peer else 1
        if job.is_peer and is_missing(job.arguments[1], jobs[CHECKS]):
            job.status = "not installed"
        elif left <= 0:
            job.status = "did not fit"
        else:
            jobs[name] = run(job.arguments, min(left, most), left <= most)
        write(args.out, jobs, args.minutes)
        print(f"{name}: {jobs[name].status}, {jobs[name].seconds:.0f} s", flush=True)
    print(f"Wrote {args.out / 'report.md'}")
    return int(any(faults(jobs)))


if __name__ == "__main__":
    sys.exit(main())
