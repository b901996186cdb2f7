"""Ray actors feed a learner. Run as a script, this is a cluster of two nodes that loses one."""

import argparse
import importlib.util
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import jaxreplay as jxr

ROOT = Path(__file__).parents[2]  # as a script, this file cannot import `support`
ISOLATED = ROOT / "benchmarks" / "isolated.sh"
pytestmark = pytest.mark.slow


def isolated(*command):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("ray is not installed")
    if subprocess.run([ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("Ray runs only in a network namespace of its own, and none can be made here")
    command = [ISOLATED, sys.executable, *command]
    return subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True, timeout=400
    ).stdout


@pytest.mark.exhaustive
def test_a_node_is_lost():
    assert isolated(__file__).splitlines()[-1] == "episodes: 1 and 2"


def test_the_example(tmp_path):
    pytest.importorskip("optax")
    flags = "--ray", "--actors", "2", "--steps", "3e4", "--plot", tmp_path / "plot.png"
    last = isolated(ROOT / "examples" / "apex.py", *flags).splitlines()[-1]
    assert float(last.split()[2]) > 100  # random play lasts about 23 steps


@pytest.mark.exhaustive
def test_an_actor_that_cannot_start_ends_the_example():
    pytest.importorskip("optax")
    program = f"""
import argparse, sys
sys.path.insert(0, {str(ROOT / "examples")!r})
import apex, ray

class Broken:
    def __init__(self, *_):
        raise ValueError("the simulator has no licence")

    def collect(self, weights):
        pass

class Replay:
    def end_episodes(self, env):
        sys.exit("It went on with an actor that will never start.")

apex.Actor = Broken
try:
    next(apex.on_ray(Replay(), bytes(4), argparse.Namespace(env="", actors=1)))
except ray.exceptions.RayActorError as error:
    print(error)
"""
    assert "ValueError: the simulator has no licence" in isolated("-c", program)


@pytest.fixture
def learn_from(monkeypatch):
    """Runs the example's loop on one actor whose calls have given outcomes. Ray is not started."""
    ray = pytest.importorskip("ray")
    pytest.importorskip("optax")
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    apex = importlib.import_module("apex")

    def run(*outcomes):
        fake = mock.Mock(exceptions=ray.exceptions, wait=lambda coming: (coming, []))
        fake.get.side_effect = [*outcomes, EOFError]
        monkeypatch.setitem(sys.modules, "ray", fake)
        replay = jxr.Stateful(jxr.Buffer(64, 1, sampler=jxr.Prioritized()), example_step())
        with pytest.raises(EOFError):
            next(apex.on_ray(replay, bytes(4), argparse.Namespace(env="", actors=1)))
        return [episode.obs.tolist() for episode in replay.episodes()]

    run.errors = ray.exceptions
    return run


@pytest.mark.parametrize(
    "loss",
    [
        lambda errors: errors.ActorDiedError(),
        lambda errors: errors.ObjectLostError("00", None, ""),
        lambda errors: errors.OutOfMemoryError("The node is low on memory."),
        lambda errors: MemoryError(),
    ],
    ids=["death", "lost object", "killed for memory", "failed allocation"],
)
def test_a_lost_block_ends_only_its_episode(learn_from, loss):
    actor = Actor()
    first, _, third = ((actor.collect(), np.ones(16), False) for _ in range(3))
    episodes = learn_from(first, loss(learn_from.errors), third)
    assert episodes == [list(range(16)), list(range(32, 48))]


def example_step():
    return jax.tree.map(lambda x: x[0], Actor().collect())


class Actor:
    def __init__(self):
        self.life, self.count = np.random.default_rng().integers(2**30), 0

    def collect(self):
        numbers, self.count = self.count + np.arange(16), self.count + 16
        flags = np.zeros(16, bool)
        return jxr.Transition(numbers, np.full(16, self.life), flags, numbers + 1, flags, flags)


def lose_a_node():
    import ray
    from ray.cluster_utils import Cluster

    small = {"num_cpus": 1, "object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
    head = small | {"resources": {"near": 1}, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    far = cluster.add_node(resources={"far": 1}, **small)
    ray.init(cluster.address, _node_ip_address="127.0.0.1")
    actors = [
        ray.remote(num_cpus=0, max_restarts=-1, resources={place: 1})(Actor).remote()
        for place in ("near", "far")
    ]
    replay, blocks = jxr.Stateful(jxr.Buffer(2**20, 2), example_step()), [0, 0]
    coming = {actor.collect.remote(): number for number, actor in enumerate(actors)}
    blocks_since_loss = 0
    while blocks_since_loss < 5:
        (block,), _ = ray.wait(list(coming))
        number = coming.pop(block)
        if far and blocks[1] == 10:
            far = cluster.remove_node(far, allow_graceful=False)
            cluster.add_node(resources={"far": 1}, **small)
        time.sleep(0.02)
        coming[actors[number].collect.remote()] = number
        try:
            steps = ray.get(block)
        except (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError):
            replay.end_episodes(env=number)
            continue
        if steps.obs[0] == 0:  # it has started anew, perhaps between two calls
            replay.end_episodes(env=number)
        replay.extend(steps, env=number)
        blocks[number] += 1
        blocks_since_loss += number == 1 and steps.obs[0] < 16 * (blocks[1] - 1)

    near, *rest = episodes = list(replay.episodes())
    for episode in episodes:  # each is one life of an actor, from its start, with no step missing
        assert episode.obs.tolist() == list(range(len(episode.obs)))
        assert len(set(episode.action.tolist())) == 1
    assert len(near.obs) == 16 * blocks[0] and len(rest[0].obs) >= 160 and rest[0].truncated[-1]
    ray.shutdown()
    cluster.shutdown()
    print(f"episodes: 1 and {len(rest)}")


if __name__ == "__main__":
    lose_a_node()
