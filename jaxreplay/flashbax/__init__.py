"""flashbax 0.1.3's buffers on top of jaxreplay's. Write `import jaxreplay.flashbax as fbx`.

All of them are one thing: a ring for each row of an add, from which items are drawn, an item being
a run of consecutive steps. They differ only in the axes of what goes in and what comes out.
"""

from jaxreplay import _renamed
from jaxreplay.flashbax import buffers as buffers
from jaxreplay.flashbax import utils as utils
from jaxreplay.flashbax._buffers import PrioritisedTrajectoryBuffer as PrioritisedTrajectoryBuffer
from jaxreplay.flashbax._buffers import TrajectoryBuffer as TrajectoryBuffer
from jaxreplay.flashbax._buffers import TrajectoryQueue as TrajectoryQueue
from jaxreplay.flashbax._records import BufferSample as BufferSample
from jaxreplay.flashbax._records import BufferState as BufferState
from jaxreplay.flashbax._records import Experience as Experience
from jaxreplay.flashbax._records import ExperiencePair as ExperiencePair
from jaxreplay.flashbax._records import (
    PrioritisedTrajectoryBufferSample as PrioritisedTrajectoryBufferSample,
)
from jaxreplay.flashbax._records import PrioritisedTransitionSample as PrioritisedTransitionSample
from jaxreplay.flashbax._records import TrajectoryBufferSample as TrajectoryBufferSample
from jaxreplay.flashbax._records import TrajectoryQueueSample as TrajectoryQueueSample
from jaxreplay.flashbax._records import TransitionSample as TransitionSample
from jaxreplay.flashbax._states import (
    PrioritisedTrajectoryBufferState as PrioritisedTrajectoryBufferState,
)
from jaxreplay.flashbax._states import TrajectoryBufferState as TrajectoryBufferState
from jaxreplay.flashbax._states import TrajectoryQueueState as TrajectoryQueueState
from jaxreplay.flashbax._states import _adopt
from jaxreplay.flashbax.buffers import flat_buffer as flat_buffer
from jaxreplay.flashbax.buffers import item_buffer as item_buffer
from jaxreplay.flashbax.buffers import (
    make_flat_buffer,
    make_item_buffer,
    make_mixer,
    make_prioritised_flat_buffer,
    make_prioritised_item_buffer,
    make_prioritised_trajectory_buffer,
    make_trajectory_buffer,
    make_trajectory_queue,
)
from jaxreplay.flashbax.buffers import mixer as mixer
from jaxreplay.flashbax.buffers import prioritised_flat_buffer as prioritised_flat_buffer
from jaxreplay.flashbax.buffers import prioritised_item_buffer as prioritised_item_buffer
from jaxreplay.flashbax.buffers import (
    prioritised_trajectory_buffer as prioritised_trajectory_buffer,
)
from jaxreplay.flashbax.buffers import trajectory_buffer as trajectory_buffer
from jaxreplay.flashbax.buffers import trajectory_queue as trajectory_queue

__all__ = [
    "make_flat_buffer",
    "make_item_buffer",
    "make_mixer",
    "make_prioritised_flat_buffer",
    "make_prioritised_item_buffer",
    "make_prioritised_trajectory_buffer",
    "make_trajectory_buffer",
    "make_trajectory_queue",
]

for _public in (  # so that errors and pickles name no private module
    _adopt,
    ExperiencePair,
    PrioritisedTrajectoryBuffer,
    PrioritisedTrajectoryBufferSample,
    PrioritisedTrajectoryBufferState,
    TrajectoryBuffer,
    TrajectoryBufferSample,
    TrajectoryBufferState,
    TrajectoryQueue,
):
    _public.__module__ = __name__
_renamed.keep_old_names({"flashbax._items": "flashbax._uniform"})
