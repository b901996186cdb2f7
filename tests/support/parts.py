"""The parts and settings that the contract suite combines."""

import dataclasses

import jaxreplay as jxr
from support.history import COMPACT, hindsight

SAMPLERS = {
    "uniform": jxr.Uniform(),
    "distinct": jxr.Uniform(replace=False),
    "prioritized": jxr.Prioritized(),
    "ranking": jxr.GoalRanking(4, alpha=0.7, goal_alpha=0.4),
}
VIEWS = {
    "step": None,
    "n_step": jxr.NStep(5, 0.5, horizon=3),
    "random_n": jxr.NStep(4, 0.9, random=True),
    "return": jxr.NStep(100, 0.5, horizon=50),
    "sequence": jxr.Sequence(3, burn_in=2),
    "sequence_n": jxr.Sequence(3, burn_in=1, each=jxr.NStep(3, 0.5)),
    "crossing": jxr.Sequence(4, burn_in=2, cross_episodes=True),
    "crossing_n": jxr.Sequence(3, each=jxr.NStep(9, 0.5, True, 6), cross_episodes=True),
}
SEVERAL = {
    "step": None,
    "seen": jxr.Select("obs.frames", jxr.Sequence(1, burn_in=2)),
    "chunk": jxr.Select(["action", "desired_goal"], VIEWS["sequence_n"]),
    "target": jxr.Select(["reward", "discount", "next_obs"], VIEWS["n_step"]),
    "n": jxr.Select("steps", VIEWS["random_n"]),
    "random": jxr.Select(["reward", "next_obs.achieved_goal"], VIEWS["random_n"]),
    "bonus": jxr.Select("extras"),
}
STORAGES = {"dense": None, "compact": COMPACT}


def allowed(sampler, storage, view, relabels):
    return "crossing" not in view if relabels else sampler != "ranking"


RANKING = {"sampler": jxr.GoalRanking(3, goal_beta=0.9), "hindsight": hindsight()}
STRICT = jxr.Prioritized(0.9, 0.7, 0.1, "buffer", stratified=False, initial="max_stored")
ROOMY = dataclasses.replace(COMPACT, episode_length=3)
PRIORITIZED = jxr.Prioritized(normalize="none")
SETTINGS = {
    "starts, prioritized": jxr.Buffer(18, 2, sampler=STRICT, starts=jxr.Starts(2, 2), delay=2),
    "delay, ranking, compact": jxr.Buffer(20, 2, **RANKING, storage=COMPACT, delay=2),
    "starts, newest": jxr.Buffer(
        24, 2, sampler=jxr.Uniform(newest=3), starts=jxr.Starts(3, 3), storage=ROOMY
    ),
    "whole steps": jxr.Buffer(15, 3),
    "one slot": jxr.Buffer(2, 2, sampler=PRIORITIZED, view=VIEWS["n_step"]),
    "one environment": jxr.Buffer(9, 1, sampler=STRICT, view=VIEWS["sequence"]),
    "many environments": jxr.Buffer(140, 70, view=VIEWS["n_step"]),
    "many environments, stored by time": jxr.Buffer(512, 256, sampler=PRIORITIZED),
    "delay": jxr.Buffer(14, 2, view=VIEWS["n_step"], hindsight=hindsight(), delay=2),
    "delay, prioritized": jxr.Buffer(70, 2, sampler=STRICT, delay=3),
    "delay, prioritized, compact": jxr.Buffer(16, 2, sampler=STRICT, storage=COMPACT, delay=2),
    "ranking beyond the ring": jxr.Buffer(8, 2, sampler=jxr.GoalRanking(9), hindsight=hindsight()),
    "first steps, distinct": jxr.Buffer(
        30, 3, sampler=SAMPLERS["distinct"], starts=jxr.Starts(None), view=VIEWS["sequence"]
    ),
    "full slices, compact": jxr.Buffer(
        20, 2, sampler=PRIORITIZED, starts=jxr.Starts(1, 4), storage=COMPACT, hindsight=hindsight()
    ),
}
