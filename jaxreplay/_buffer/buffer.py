"""The buffer: wires the parts together, and holds no algorithm of its own."""

import dataclasses
from typing import TYPE_CHECKING, Any

from jaxreplay._buffer.methods import Methods
from jaxreplay._buffer.operation import Engine, engine_of
from jaxreplay._buffer.parts import Parts
from jaxreplay._goals.hindsight import Hindsight
from jaxreplay._ring.settings import check_choice, check_part, settle_whole_numbers, traced
from jaxreplay._ring.starts import Starts
from jaxreplay._samplers.base import Sampler
from jaxreplay._samplers.uniform import Uniform
from jaxreplay._storage.base import Storage
from jaxreplay._storage.dense import Dense
from jaxreplay._views.base import View
from jaxreplay._views.select import Views, as_view

_MANY_RINGS = 256  # from here on, the adds cost more than reading pairs from two places


@traced("sampler", "hindsight", "view", "storage")
@dataclasses.dataclass(frozen=True)
class Buffer(Methods):
    """A replay buffer's settings. Every method is pure and jit-compiled.

    Attributes:
        capacity: Steps, over all environments. Each has its own ring of
            `ceil(capacity / num_envs)`.
        num_envs: The length of the inputs' environment axis; `None` if they have none.
        sampler: Which step is drawn: `Uniform`, `Prioritized` or `GoalRanking`.
        hindsight: Which goal it is given: `None` or a `Hindsight`.
        view: What is read around it: `None` (the step as stored), `NStep`, `Sequence` or `Select`.
            With a dict of those, a batch's `data` and `mask` are dicts with the same keys.
        storage: How steps are kept: `None` (dense) or `Compact`.
        delay: How many of each environment's newest steps are withheld from sampling.
        starts: Which places in an episode can be drawn: `None` (all) or a `Starts`.
        track_episodes: Keep track of episodes although no part needs them, for `extent` and for
            views given per call.

    Examples:
        >>> buffer = jxr.Buffer(1000, sampler=jxr.Prioritized())
        >>> state = buffer.add(buffer.init({"x": 0.0}), {"x": 1.5})
        >>> batch = buffer.sample(state, jax.random.key(0), 32)
        >>> state = buffer.update_priorities(state, batch.index, batch.data["x"])
        >>> batch.data["x"].shape
        (32,)
    """

    capacity: int
    num_envs: int | None = None
    _: dataclasses.KW_ONLY
    sampler: Sampler = Uniform()  # noqa: RUF009 (frozen)
    hindsight: Hindsight | None = None
    view: View | None = None
    storage: Storage | None = None
    delay: int = 0
    starts: Starts | None = None
    track_episodes: bool = False

    if TYPE_CHECKING:  # a capacity such as 1e6 is welcome, and is stored as an int

        def __init__(
            self,
            capacity: float,
            num_envs: int | None = None,
            *,
            sampler: Sampler | None = ...,
            hindsight: Hindsight | None = None,
            view: View | Views | None = None,
            storage: Storage | None = None,
            delay: int = 0,
            starts: Starts | None = None,
            track_episodes: bool = False,
        ) -> None: ...

    def __post_init__(self) -> None:
        settle_whole_numbers(self, capacity=1, delay=0)
        if self.num_envs is not None:
            settle_whole_numbers(self, num_envs=1)
        if self.sampler is None:
            object.__setattr__(self, "sampler", Uniform())
        check_part("sampler", self.sampler, Sampler, "a Uniform, Prioritized or GoalRanking")
        check_part("hindsight", self.hindsight, Hindsight, "a Hindsight or None")
        object.__setattr__(self, "view", as_view(self.view))
        check_part("storage", self.storage, Storage, "a Compact or None")
        check_part("starts", self.starts, Starts, "a Starts or None")
        check_choice("track_episodes", self.track_episodes, True, False)
        engine_of(self).parts.check_combination()

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields, view=as_view(fields["view"]))


@engine_of.register
def _(buffer: Buffer) -> Engine:
    whole_steps = buffer.view is None or buffer.view.reads_whole_steps
    whole_steps &= buffer.hindsight is None and not buffer.track_episodes
    length = -(-buffer.capacity // (envs := buffer.num_envs or 1))
    by_time = envs >= _MANY_RINGS and (buffer.view is None or sum(buffer.view.reach(length)) <= 1)
    parts = Parts(
        num_envs=buffer.num_envs,
        length=length,
        sampler=buffer.sampler,
        hindsight=buffer.hindsight,
        view=buffer.view,
        storage=buffer.storage or Dense(whole_steps, buffer.view is not None, by_time),
        delay=buffer.delay,
        starts=buffer.starts or Starts(),
        track_episodes=buffer.track_episodes,
    )
    return Engine(parts)
