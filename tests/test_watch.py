"""`Stateful` warns of mistakes at episode ends. Any other warning is an error in these tests."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jxr

gym = pytest.importorskip("gymnasium")
from jaxreplay.gymnasium import Collector, example_step  # noqa: E402


def run(task, mode, change, policy=None, **options):
    envs = gym.make_vec(task, 2, "sync", {"autoreset_mode": mode}, **options)
    collector, replay = (
        Collector(envs, seed=0),
        jxr.Stateful(jxr.Buffer(999, 2), example_step(envs)),
    )
    envs.action_space.seed(0)
    for _ in range(120):
        step, where = collector.step(envs.action_space.sample() if policy is None else policy)
        replay.add(*change(step, where, collector))


TASKS = "CartPole-v1", "Pendulum-v1", "CliffWalking-v1", "FrozenLake-v1"


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("task", TASKS)
def test_a_right_loop(task, mode):
    run(task, mode, lambda step, where, _: (step, where), max_episode_steps=12)


@pytest.mark.parametrize("action", [1, 2])
def test_an_agent_that_stays_at_its_start(action):
    run("CliffWalking-v1", "SameStep", lambda step, *_: [step], [action] * 2, max_episode_steps=5)


@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
def test_a_loop_that_forgets_where(task):
    with pytest.warns(UserWarning, match="filler.*where=") as warned:
        run(task, "NextStep", lambda step, *_: [step], max_episode_steps=20)
    assert len(warned) == 1 and warned[0].filename == __file__
    assert task == "FrozenLake-v1" or "after the reset" not in str(warned[0].message)


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_the_reset_observation_as_next_obs(array):
    def change(step, _, collector):
        return [step._replace(action=array(step.action), next_obs=collector.obs)]

    with pytest.warns(UserWarning, match="observation after the reset") as warned:
        run("Pendulum-v1", "SameStep", change, max_episode_steps=12)
    assert len(warned) == 1 and "where" not in str(warned[0].message)
