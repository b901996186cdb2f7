"""Experience replay for reinforcement learning in JAX."""

from jaxreplay._checkpoint.io import load, save
from jaxreplay._core import renamed as _renamed
from jaxreplay._core.buffer import Buffer
from jaxreplay._core.types import Batch, NStepTransition, Transition
from jaxreplay._goals.hindsight import Hindsight, sparse_reward
from jaxreplay._host.stateful import Stateful
from jaxreplay._samplers.goal_ranking import GoalRanking
from jaxreplay._samplers.prioritized import Prioritized
from jaxreplay._samplers.uniform import Uniform
from jaxreplay._storage.compact import Compact
from jaxreplay._views.nstep import NStep
from jaxreplay._views.sequence import Sequence, sequence_priority
from jaxreplay._wrappers.sharded import Sharded

__all__ = [
    "Batch",
    "Buffer",
    "Compact",
    "GoalRanking",
    "Hindsight",
    "NStep",
    "NStepTransition",
    "Prioritized",
    "Sequence",
    "Sharded",
    "Stateful",
    "Transition",
    "Uniform",
    "load",
    "save",
    "sequence_priority",
    "sparse_reward",
]

_renamed.keep_old_names()
