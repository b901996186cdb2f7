"""Experience replay for reinforcement learning in JAX."""

from jaxreplay import _renamed
from jaxreplay._buffer.buffer import Buffer
from jaxreplay._buffer.mixture import Mixture
from jaxreplay._buffer.sharded import Sharded
from jaxreplay._checkpoint.io import load, save
from jaxreplay._diagnose.diagnosis import diagnose
from jaxreplay._diagnose.find_copies import find_copies
from jaxreplay._goals.hindsight import Hindsight, sparse_reward
from jaxreplay._offload.placeholders import Offload
from jaxreplay._ring.index import Index
from jaxreplay._ring.starts import Starts
from jaxreplay._ring.state import State
from jaxreplay._ring.types import Batch, NStepTransition, Stats, Transition
from jaxreplay._samplers.goal_ranking import GoalRanking
from jaxreplay._samplers.prioritized import Prioritized
from jaxreplay._samplers.uniform import Uniform
from jaxreplay._stateful import RateLimit, Stateful
from jaxreplay._storage.compact import Compact
from jaxreplay._util.version import __version__ as __version__
from jaxreplay._views.nstep import NStep
from jaxreplay._views.select import Select
from jaxreplay._views.sequence import Sequence, sequence_priority
from jaxreplay._writers.writer import Writer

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
    "Offload",
    "Prioritized",
    "RateLimit",
    "Select",
    "Sequence",
    "Sharded",
    "Starts",
    "State",
    "Stateful",
    "Stats",
    "Transition",
    "Uniform",
    "Writer",
    "diagnose",
    "find_copies",
    "load",
    "save",
    "sequence_priority",
    "sparse_reward",
]

for _name in __all__:  # so that errors and pickles name no private module
    globals()[_name].__module__ = __name__
_renamed.keep_old_names()
