"""Short, seeded learning runs, as a user would start them.

CI runs one in a compiled loop, and one from a dataset that resumes.
"""

import json
import re
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from support.paths import ROOT
from support.processes import child, pair

pytest.importorskip("gymnax", reason="the examples need the extra of that name")
pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"


def figures(line):
    return [float(x) for x in re.findall(r"-?\d+\.\d+", line)]


@pytest.fixture
def run(tmp_path):
    def run(name, flags=""):
        plot = tmp_path / "plot.png"
        script = EXAMPLES / f"{name}.py"
        if name in ("dqn", "ddpg"):  # people copy these, so they must run with no sibling
            script = shutil.copy(script, tmp_path)
        command = [sys.executable, script, "--plot", plot, *flags.split()]
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        assert plot.read_bytes().startswith(b"\x89PNG")
        return figures(output.splitlines()[-1])

    return run


@pytest.fixture
def compiles_once(monkeypatch, tmp_path_factory):
    """For a test that starts one example several times."""
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def test_dqn(run):
    assert run("dqn")[0] >= 475


@pytest.mark.exhaustive
def test_dqn_on_minatar_from_compact_storage(run):
    flags = "--env Breakout-MinAtar --storage compact --seeds 1 --epochs 10"
    assert run("dqn", flags)[0] > 2.5  # random play scores about 0.4


@pytest.mark.exhaustive
def test_a_resumed_dqn_ends_where_an_unbroken_one_does(run, tmp_path, compiles_once):
    flags, broken = "--seeds 2 --epochs 4 --checkpoint", tmp_path / "broken"
    with child("example", EXAMPLES / "dqn.py", *flags.split(), broken) as process:
        while process.poll() is None and not list(broken.glob("epoch-*2/replay")):
            time.sleep(0.01)
    assert not list(broken.glob("epoch-*4/log.json"))

    def ending(folder):
        run("dqn", f"{flags} {folder}")
        (epoch,) = folder.iterdir()
        log = json.loads((epoch / "log.json").read_text())["log"]
        tables = json.loads((epoch / "replay" / "jaxreplay.json").read_text())["tables"]
        return [scores for scores, _ in log], tables  # with checksums of all steps and priorities

    assert ending(broken) == ending(tmp_path / "unbroken")


@pytest.mark.exhaustive
def test_sharded_dqn_on_one_host(run):
    assert run("dqn_sharded", "--epochs 10")[0] > 200  # random play lasts about 23 steps


@pytest.mark.exhaustive
def test_sharded_dqn_in_two_processes(tmp_path):
    flags = "--epochs", 10, "--cpu-devices", 1, "--plot", tmp_path / "plot.png"
    first, second = pair("example", EXAMPLES / "dqn_sharded.py", *flags)
    assert first == second and figures(first)[0] > 200


@pytest.mark.exhaustive
def test_dqn_in_one_call_for_each_step(run):
    assert run("dqn_gymnasium", "--seeds 1 --epochs 10")[0] > 150  # random play lasts about 23


@pytest.mark.exhaustive
def test_blind_cliffwalk(run):
    assert run("blind_cliffwalk", "--states 8 --seeds 5")[0] > 2


@pytest.mark.exhaustive
def test_ddpg(run):
    assert run("ddpg", "--seeds 1 --epochs 10")[0] > -300  # random play scores about -1200


@pytest.mark.exhaustive
def test_bit_flip(run):
    plain, hindsight = run("bit_flip", "--epochs 5")
    assert plain <= 0.05 and hindsight >= 0.95


@pytest.mark.exhaustive
def test_ddpg_her(run):
    plain, *others = run("ddpg_her", "--replay plain hindsight ranking --epochs 25")
    assert plain < 0.3 and min(others) > 0.7


@pytest.mark.exhaustive
def test_r2d2(run):
    without_memory, with_memory = run("r2d2", "--seeds 1 --epochs 10")
    assert without_memory < 0.3 and with_memory > 0.9


@pytest.mark.exhaustive
def test_fetch(run):
    assert run("fetch", "--epochs 7")[0] >= 0.8


@pytest.mark.exhaustive
def test_offline_to_online(run):
    assert run("offline_to_online", "--seeds 1 --epochs 5")[1] > 50  # standing still scores 0


@pytest.mark.exhaustive
def test_chunks(run):
    single, chunks = run("chunks", "--seeds 1 --epochs 2 --play 4")
    assert min(single, chunks) > 0.7  # heading straight for the goal scores about 0.4


def test_imitation_resumes_in_the_middle_of_an_epoch(run, tmp_path, compiles_once):
    flags, saved = "--epochs 3 --save-every 5 --checkpoint", tmp_path / "broken/run.npz"
    with child("example", EXAMPLES / "imitate.py", *flags.split(), saved.parent) as process:
        while process.poll() is None and not saved.exists():
            time.sleep(0.01)
    with np.load(saved) as file:
        assert len(file["log"]) < 3
    errors = run("imitate", f"{flags} {saved.parent}")
    assert errors == run("imitate", "--epochs 3") and max(errors) < 0.7  # at the start it is 0.8


@pytest.mark.exhaustive
def test_contrastive(run):
    assert run("contrastive", "--seeds 1 --epochs 10")[0] > 0.7


@pytest.mark.exhaustive
def test_apex(run):
    assert run("apex", "--actors 2 --steps 3e4")[0] > 100  # random play lasts about 23 steps


@pytest.mark.exhaustive
def test_atari_resumes_after_ctrl_c_and_sigterm(tmp_path, compiles_once):
    flags = (
        "--warm-up",
        100,
        "--capacity",
        2000,
        "--checkpoint",
        tmp_path,
        "--plot",
        tmp_path / "a.png",
    )
    with child("example", EXAMPLES / "atari.py", *flags, "--save-every", 40) as process:
        while process.poll() is None and not (tmp_path / "agent.npz").exists():
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert "interrupted" in process.stdout.read() and process.wait() == 0
    manifest = tmp_path / "replay" / "jaxreplay.json"
    before = sum(json.loads(manifest.read_text())["sizes"])
    with child("example", EXAMPLES / "atari.py", *flags, "--game", "pong") as process:
        assert process.wait() == 1
    with child("example", EXAMPLES / "atari.py", *flags) as process:
        assert f"with {before} in the buffer" in process.stdout.readline()
        time.sleep(8)
        process.terminate()
        assert "interrupted" in (output := process.stdout.read()) and process.wait() == 0
    assert sum(json.loads(manifest.read_text())["sizes"]) > before
    assert min(figures(output.splitlines()[-1])) > 0
