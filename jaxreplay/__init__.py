"""Experience replay for reinforcement learning in JAX."""

from jaxreplay._checkpoint.io import load, save
from jaxreplay._core import renamed as _renamed
from jaxreplay._core.buffer import Buffer
from jaxreplay._core.find_copies import find_copies
from jaxreplay._core.index import Index
from jaxreplay._core.starts import Starts
from jaxreplay._core.state import State
from jaxreplay._core.types import Batch, NStepTransition, Stats, Transition
from jaxreplay._goals.hindsight import Hindsight
from jaxreplay._goals.sparse import sparse_reward
from jaxreplay._host.rate_limit import RateLimit
from jaxreplay._host.stateful import Stateful
from jaxreplay._samplers.goal_ranking import GoalRanking
from jaxreplay._samplers.prioritized import Prioritized
from jaxreplay._samplers.uniform import Uniform
from jaxreplay._storage.compact import Compact
from jaxreplay._views.nstep import NStep
from jaxreplay._views.sequence import Sequence, sequence_priority
from jaxreplay._wrappers.mixture import Mixture
from jaxreplay._wrappers.sharded import Sharded

__all__ = [
    "Batch",
    "Buffer",
    "Compact",
    "GoalRanking",
    "Hindsight",
    "Index",
    "Mixture",
    "NStep",
    "NStepTransition",
    "Prioritized",
    "RateLimit",
    "Sequence",
    "Sharded",
    "Starts",
    "State",
    "Stateful",
    "Stats",
    "Transition",
    "Uniform",
    "find_copies",
    "load",
    "save",
    "sequence_priority",
    "sparse_reward",
]

_renamed.keep_old_names()
