"""`python -m jaxreplay`: what it prints, against the steps that went in, and how it fails."""

import os
import re
import shutil
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.history import enable_x64
from support.manifests import edited
from support.pairs import slow
from support.paths import FIXTURES, needs_orbax

import jaxreplay as jxr
from jaxreplay import __main__ as command

TIME = np.arange(10)
OBS = {"camera": np.zeros((11, 32, 32, 3), np.uint8), "joint": np.arange(11) - 2.5}
STEPS = jxr.Transition(
    jax.tree.map(lambda x: x[:-1], OBS),
    TIME,
    np.where(TIME == 9, np.nan, TIME),
    jax.tree.map(lambda x: x[1:], OBS),
    TIME == 2,
    TIME == 6,
)


def saved(path, steps=STEPS, **options):
    example = jax.tree.map(lambda x: x[0], steps)
    replay = jxr.Stateful(jxr.Buffer(16, sampler=jxr.Prioritized()), example, **options)
    replay.extend(steps, priority=TIME + 1)
    replay.save(path)
    return str(path)


def rows(text):
    return [re.split(r"  +", line.strip()) for line in text.splitlines()]


def run(*arguments):
    """In a process of its own, with at most 4 GB of memory."""
    cap = "import resource as r, runpy; r.setrlimit(r.RLIMIT_DATA, (2**32,) * 2); "
    start = cap + "runpy.run_module('jaxreplay', run_name='__main__')"
    environment = os.environ | {"XLA_FLAGS": "", "COLUMNS": "80"}
    arguments = [sys.executable, "-c", start, *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, env=environment, timeout=600)


@pytest.mark.slow
def test_it_prints_what_went_in(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(command, "_IN_MEMORY", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    command.show(saved(tmp_path / "replay", offload=jxr.Offload(), check=False))
    found = rows(text := capsys.readouterr().out)
    for row in [
        ["saved by", f"jaxreplay {jxr.__version__}"],
        ["sampler", "Prioritized"],
        ["held", "10"],
        ["priorities", "1 to 10, with a median of 5"],
        ["whole", "2"],
        ["open or cut", "1"],
        ["length", "3", "3.5", "3.5", "4"],
        ["return", "3", "10.5", "10.5", "18"],
        ["obs['camera']", "uint8[32, 32, 3]", "0", "never changes"],
        ["next_obs['joint']", "float32[]", "-1.5 to 7.5"],
        ["reward", "float32[]", "0 to 8", "not all finite"],
    ]:
        assert row in found
    assert "step.reward holds values that are not finite" in text
    assert os.listdir(tmp_path) == ["replay"]  # the temporary folder is gone


@pytest.mark.slow
def test_odd_names_stay_text_and_fit(tmp_path, capsys, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setenv("COLUMNS", "60")
    path = saved(tmp_path / "replay", {"long" * 40: TIME, "$\\frac{\x1b[2J$\n": TIME, "名": TIME})
    edited(tmp_path / "replay", lambda x: x["settings"].update({"\x1b]0;x\x07": "\x9b2J"}))
    command.show(path, plot=str(tmp_path / "replay.png"))
    lines = capsys.readouterr().out.split("\n")
    assert all(line.isprintable() and len(line) <= 60 for line in lines)
    assert "Episodes" not in lines and (tmp_path / "replay.png").exists()


SAVED = sorted(FIXTURES.glob("*/*/jaxreplay.json"))


@pytest.mark.parametrize("path", slow(SAVED[::4], most=2), ids=lambda x: "/".join(x.parts[-3:-1]))
def test_every_saved_checkpoint(path, capsys):
    if path.parts[-3] in ("v1", "v2"):
        needs_orbax()
    is_stack = '"stack": []' not in re.sub(r"\s+", " ", path.read_text())
    command.show(str(path.parent), (0,) if is_stack else None)
    found = rows(capsys.readouterr().out)
    assert ["Leaves"] in found and ["saved by", "jaxreplay 0.1.0"] in found


@pytest.mark.slow
def test_a_stack_with_64_bits(tmp_path):
    with enable_x64(True):
        buffer = jxr.Buffer(4)
        states = jax.vmap(lambda x: buffer.add(buffer.init(x), x))(jnp.array([1, 2**40]))
        jxr.save(tmp_path, buffer, states)
    refused, shown = run(tmp_path), run(tmp_path, "--stack-index", 1)
    assert refused.returncode == 1 and refused.stderr.endswith("as with --stack-index 0.\n")
    assert shown.returncode == 0 and ["step", "int64[]", str(2**40)] in rows(shown.stdout)


@pytest.mark.slow
def test_what_is_wrong_gives_one_line_and_status_1(tmp_path):
    good = FIXTURES / "v3" / "offloaded"
    cut, absurd = (shutil.copytree(good, tmp_path / name) for name in ("cut", "absurd"))
    next(cut.glob("*/frames-0*")).write_bytes(b"")
    edited(absurd, lambda x: x.update(sizes=[10**11] * 4, clocks=[10**11] * 4))
    for arguments, cause in [
        ([tmp_path / "nothing"], "no such path"),
        ([cut], "is damaged"),
        ([absurd], "is damaged"),
        ([good, "--plot", tmp_path / "no" / "replay.png"], "folder that exists"),
    ]:
        result = run(*arguments)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
        assert cause in result.stderr
    assert "--stack-index" in run("--help").stdout
