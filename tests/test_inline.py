"""`_ops/inline.py` changes no result, so these tests ask JAX's profiler which threads ran."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxreplay as jxr
from jaxreplay._ops import inline

pytestmark = [
    pytest.mark.recent,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="it is about the CPU's threads"),
]


def kernels_by_thread(folder):
    """How many kernels a few cycles ran on the calling thread, and how many on others."""
    replay = jxr.Stateful(jxr.Buffer(2**18, 4, sampler=jxr.Prioritized()), np.zeros(20))

    def cycles():
        for _ in range(3):
            replay.add(np.ones((4, 20)))
            batch = jax.block_until_ready(replay.sample(64))
            replay.update_priorities(batch.index, np.ones(64))

    cycles()
    with jax.profiler.trace(folder), jax.profiler.TraceAnnotation("the caller"):
        cycles()
    (path,) = folder.rglob("*.xplane.pb")
    counts = {True: 0, False: 0}
    for plane in jax.profiler.ProfileData.from_file(str(path)).planes:
        for thread in plane.lines:
            events = list(thread.events)
            is_caller = any(event.name == "the caller" for event in events)
            counts[is_caller] += sum("hlo_op" in dict(event.stats) for event in events)
    return counts[True], counts[False]


def in_a_fresh_process(*arguments):
    """There, programs compile as they do for users, and nothing else runs."""
    root = os.pathsep.join([str(Path(jxr.__file__).parent.parent), os.getenv("PYTHONPATH", "")])
    command, settings = [sys.executable, __file__, *arguments], os.environ | {"PYTHONPATH": root}
    return map(int, subprocess.check_output(command, env=settings).split())


@pytest.mark.slow
def test_a_small_cycle_runs_on_the_callers_thread(tmp_path):
    own, others = in_a_fresh_process(tmp_path)
    assert own and not others


@pytest.mark.slow
def test_without_it_other_threads_are_woken(tmp_path):
    """If this fails, JAX no longer needs the trick, and `inline.py` can go."""
    _, others = in_a_fresh_process(tmp_path, "without")
    assert others


if __name__ == "__main__":
    if "without" in sys.argv[2:]:
        inline.undispatched = lambda one: one
        inline.changed = lambda one, function, value: function(value)
        inline.made = lambda one, function: function()
    print(*kernels_by_thread(Path(sys.argv[1])))
