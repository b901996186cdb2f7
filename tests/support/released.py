"""The buffers and steps of `tests/checkpoints/v4`. Its pickles name these functions."""

import enum

import numpy as np

import jaxreplay as jxr


class Camera(enum.StrEnum):
    WRIST = "wrist"


class Joint(enum.IntEnum):
    ELBOW = 7


def has_arrived(achieved, goal, extras):
    return achieved == goal


def get_achieved(obs):
    return obs[0]


def set_desired(obs, goal):
    return obs.at[1].set(goal)


def robot_step(number):
    def obs(time):
        goals = {"achieved_goal": np.float32(time), "desired_goal": np.float32(-1)}
        return goals | {"camera": np.full(1024, time, np.uint8)}

    return jxr.Transition(obs(number), number, -1.0, obs(number + 1), False, number % 10 == 9)


def flat_step(number):
    obs, next_obs = np.float32([[number, -1], [number + 1, -1]])
    return jxr.Transition(obs, number, -1.0, next_obs, False, number % 10 == 9)


def column_step(number):
    """Its reward has the shape `[1]`, and its flags are scalars."""
    return flat_step(number)._replace(reward=np.float32([number]))


def enum_step(number):
    obs, next_obs = ({Camera.WRIST: np.float32(time)} for time in (number, number + 1))
    half = np.array(number / 4, "bfloat16")
    return jxr.Transition(obs, number, 1.0, next_obs, False, number % 10 == 9, {Joint.ELBOW: half})


ROBOT = jxr.Buffer(
    32,
    sampler=jxr.Prioritized(beta=1.0),
    hindsight=jxr.Hindsight(jxr.sparse_reward(0.5), has_arrived),
    view=jxr.NStep(2, 0.5),
)
ROBOTS_OPTIONS = {
    "prefetch": 2,
    "limit": jxr.RateLimit(0.5, min_size=20, slack=10),
    "offload": jxr.Offload(),
}
