"""benchmarks/report.py loses only the figure that goes wrong. Most workers here are stand-ins."""

import importlib.util
import json
import os
import signal
import subprocess
import sys

import pytest
from support.paths import ROOT

SCRIPT = ROOT / "benchmarks" / "report.py"
WORKER = """
import json, os, signal, sys, time

def say(**result):
    print(json.dumps(result), flush=True)

row, library = sys.argv[1:] or (None, None)
if row is None:
    versions = {"jax": "1.2", "flashbax": "3.4", "cpprb": None}
    machine = dict(device="A card", platform="gpu", host="A host", versions=versions, settings={})
    say(**machine, checks=["Bits", "Updates"])
    say(check="Bits", error=None)
    say(check="Updates", error=os.environ.get("FAULT"))
elif row == "crashes":
    print("The cause", "." * 20000, "Out of memory", file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
elif row == "hangs" or (row, library) == ("its peer hangs", "flashbax"):
    time.sleep(600)
elif row == "kills the report":
    os.kill(os.getppid(), signal.SIGKILL)
else:
    print("A line from a driver")
    times = [9, 10, 11] if library == "jaxreplay" else [30, 40, 50]
    copied = ["The tree is copied."] * (row == "copies")
    cost = dict(compile_seconds=1.5, peak_bytes=2e6, copies=bool(copied), copied=copied)
    if row == "from Python":
        cost.update(compile_seconds=None, peak_bytes=None)
    say(contender=library, microseconds=times, **cost)
"""
# The real worker, with a small row. Its peer waits inside C, where no Python handler can run.
REAL_WORKER = f"""
import ctypes, sys
sys.path.insert(0, {str(SCRIPT.parent)!r})
from harness import report_jobs
import compare

def stalling_peer(work):
    ctypes.PyDLL(None).sleep(600)

contenders = dict(jaxreplay=compare.jaxreplay, flashbax=stalling_peer)
compare.ROWS["small"] = compare.Workload(2**10, cycles=2), contenders
report_jobs.main()
"""
# -S: a worker starts in milliseconds, also on a busy machine.
COMMAND = sys.executable, "-S", "-c", WORKER


@pytest.fixture
def report(tmp_path):
    spec = importlib.util.spec_from_file_location("report", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    def run(*rows, minutes=8, peer="flashbax", **settings):
        vars(module).update(WORKER=COMMAND, ROWS=dict.fromkeys(rows, peer), **settings)
        status = module.main(["--minutes", str(minutes), "--out", str(tmp_path / "new")])
        raw = json.loads((tmp_path / "new/report.json").read_text())
        statuses = [raw[f"{row} (jaxreplay)"]["status"] for row in rows]
        return status, statuses, (tmp_path / "new/report.md").read_text()

    run.module = module
    return run


def test_it_names_the_machine_and_gives_ratios(report):
    status, statuses, text = report("first")
    assert (status, statuses) == (0, ["done"])
    for line in "Device: A card (gpu)", "Versions: jax 1.2", "Missing: cpprb", "| Bits | passed":
        assert line in text
    assert "| flashbax | 40 (35-45) | 4.00 | 1.5 s | 2 MB |" in text


def test_a_loop_in_python_is_timed_without_its_missing_peer(report):
    status, _, text = report("from Python", peer="cpprb")
    assert status == 0
    assert "| from Python | jaxreplay | 10 (10-10) |  | | |\n|  | cpprb | not installed |" in text


def test_a_copy_is_explained(report):
    _, _, text = report("copies")
    assert "| jaxreplay, **copying** |" in text and "- The tree is copied." in text


def test_a_crash_shows_both_ends_of_its_output_and_how_to_repeat_it(report):
    status, statuses, text = report("crashes", "last")
    assert (status, statuses) == (1, ["crashed", "done"])
    for part in "The cause", "Out of memory", "signal 9", "report_jobs.py crashes jaxreplay`":
        assert part in text
    assert "." * 20000 not in text


def test_a_peer_that_hangs_costs_only_its_own_figure(report):
    status, statuses, text = report("its peer hangs", "last", PEER_SHARE=0.015)
    assert (status, statuses) == (1, ["done", "done"])
    assert "| its peer hangs | jaxreplay | 10 " in text and "|  | flashbax | stopped |" in text
    assert "| flashbax | 40 (35-45) | 4.00 |" in text


@pytest.mark.slow
def test_a_peer_that_takes_the_whole_budget_leaves_all_our_figures(report):
    _, statuses, text = report("its peer hangs", "last", minutes=0.06)
    assert statuses == ["done", "done"]
    assert "`--minutes`: its peer hangs (flashbax); last (flashbax)." in text


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_the_real_worker_times_us_alone_and_says_where_a_peer_hangs(report):
    module = report.module
    module.WORKER = sys.executable, "-c", REAL_WORKER
    ours = module.run(["small", "jaxreplay"], 300, False)
    assert ours.status == "done", ours.errors
    assert [x["contender"] for x in ours.results] == ["jaxreplay"]
    peer = module.run(["small", "flashbax"], 2 * ours.seconds, False)
    assert peer.status == "stopped"
    assert "Filling and compiling: flashbax" in peer.errors and "in stalling_peer" in peer.errors


def test_a_failed_check_is_shown_with_its_error(report, monkeypatch):
    monkeypatch.setenv("FAULT", "3 priorities differ")
    status, statuses, text = report("first")
    assert (status, statuses) == (1, ["done"])
    assert "| Updates | **FAILED** |" in text and "3 priorities differ" in text


@pytest.mark.slow
def test_a_crash_and_a_hang_cost_only_their_rows(report):
    status, statuses, text = report("crashes", "hangs", "last", SHARE=0, PATIENCE=3)
    assert (status, statuses) == (1, ["crashed", "stopped", "done"])
    assert "Out of memory" in text and "| last | jaxreplay | 10 " in text


@pytest.mark.slow
def test_rows_beyond_the_budget_are_named(report):
    status, statuses, text = report("first", "hangs", "last", minutes=0.06)
    assert (status, statuses) == (0, ["done", "did not fit", "did not fit"])
    assert "need more `--minutes`: hangs (jaxreplay); last (jaxreplay); first (flashbax);" in text


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_kill_leaves_the_rows_before_it(tmp_path):
    rows = dict.fromkeys(("first", "kills the report", "last"), "flashbax")
    program = (
        f"import sys; sys.path.insert(0, {str(SCRIPT.parent)!r}); import report; "
        f"report.WORKER, report.ROWS = {COMMAND!r}, {rows!r}; report.main()"
    )
    process = subprocess.run([sys.executable, "-c", program, "--out", tmp_path], check=False)
    text = (tmp_path / "report.md").read_text()
    assert process.returncode == -signal.SIGKILL
    assert "| first | jaxreplay | 10 " in text and "| last | jaxreplay | not reached |" in text


@pytest.mark.parametrize("minutes", ["0", "nan"])
def test_a_budget_must_be_positive(report, minutes, capsys):
    with pytest.raises(SystemExit):
        report(minutes=minutes)
    assert "--minutes must be a number above 0" in capsys.readouterr().err


def test_a_choice_of_no_row_names_the_rows(report, capsys):
    with pytest.raises(SystemExit):
        report.module.main(["--only", "no such row"])
    assert "matches none of these rows: Prioritized cycle; " in capsys.readouterr().err


@pytest.mark.slow
def test_its_rows_are_those_of_compare(report):
    sides = "{(row, name) for row, (_, names) in compare.ROWS.items() for name in names}"
    missing = f"print(set({report.module.ROWS!r}.items()) - {sides})"
    command = [sys.executable, "-c", f"import harness.report_jobs, compare; {missing}"]
    assert subprocess.check_output(command, cwd=SCRIPT.parent, text=True).strip() == "set()"
