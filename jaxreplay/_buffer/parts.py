"""A buffer's settings as the other modules see them, and the rules for combining its parts."""

import dataclasses

from jaxreplay._goals.hindsight import Hindsight
from jaxreplay._ring import checks
from jaxreplay._ring.drawable import Drawable
from jaxreplay._ring.peers import Peers
from jaxreplay._ring.saved import describe
from jaxreplay._ring.settings import traced
from jaxreplay._ring.starts import Starts
from jaxreplay._ring.state import State
from jaxreplay._samplers.base import Sampler
from jaxreplay._storage.base import Storage
from jaxreplay._util.messages import warn
from jaxreplay._views.base import View


@traced("sampler", "hindsight", "view", "storage")
@dataclasses.dataclass(frozen=True)
class Parts:
    """The parts of a whole buffer or, with `peers`, of one of its shards."""

    num_envs: int | None
    length: int
    sampler: Sampler
    hindsight: Hindsight | None
    view: View | None
    storage: Storage
    delay: int
    starts: Starts
    track_episodes: bool
    peers: Peers = Peers()  # noqa: RUF009 (frozen)

    @property
    def envs(self) -> int:
        return self.num_envs or 1

    @property
    def axes(self) -> dict[str, int]:
        return checks.env_axes(self.num_envs, None)

    @property
    def episodic(self) -> list[str]:
        """The names of the parts that need the ring to track episodes."""
        parts = self.sampler, self.hindsight
        names = [type(part).__name__ for part in parts if part and part.needs_episodes]
        names += [self.view.name] if self.view and self.view.needs_episodes else []
        return names + ["track_episodes=True"] * self.track_episodes

    @property
    def description(self) -> str:
        """The settings that shape a state, in words. A state fits a buffer if theirs are equal."""
        rules = f"delay={self.delay}" + f", {self.starts}" * (self.starts != Starts())
        parts = f"{describe(self.sampler)}, {describe(self.storage)}"
        return f"{self.envs} rings of {self.length} steps, {rules}, {parts}"

    def drawable(self, state: State) -> Drawable:
        return Drawable(state.ring, state.places, state.queue, self.delay, self.starts, self.peers)

    def check_view(self) -> None:
        if self.view is not None:
            self.view.reach(self.length)
        if self.hindsight is not None and self.view is not None and self.view.crosses_episodes:
            raise ValueError(
                "Hindsight cannot relabel a Sequence with cross_episodes=True, because a goal "
                "belongs to one episode. Drop one of the two."
            )

    def check_combination(self) -> None:
        self.check_view()
        if self.delay >= self.length:
            raise ValueError(
                f"delay={self.delay} would withhold all {self.length} steps of each "
                "environment's ring. Lower it, or raise the capacity."
            )
        if self.starts.length > self.length:
            raise ValueError(
                f"{self.starts} needs more steps than each environment's ring of {self.length} "
                "holds. Lower its length, or raise the capacity."
            )
        self.sampler.check(self.hindsight, self.starts)
        lag, stride = max(self.delay, self.starts.length - 1), self.starts.stride or 1
        if self.length - lag < stride:
            warn(
                f"Each environment's ring holds {self.length} steps, of which {self.length - lag} "
                f"are old enough to be drawn, but {self.starts} allows only one in {stride}. So "
                "often nothing can be drawn. Raise the capacity until a ring holds at least "
                f"{lag + stride} steps, or lower the stride."
            )

    def check(self, state: State) -> None:
        checks.instance("state", state, State, "what init or add returned")
        layout = state.layout.value
        if layout.devices is not None:
            raise TypeError("This state belongs to a Sharded buffer. Call that one's methods.")
        if state.ring.head.ndim > 1:
            raise ValueError("This state is a stack of states. Call the method under jax.vmap.")
        if layout.description != self.description:
            raise ValueError(
                f"This state was made for {layout.description}, but this Buffer has "
                f"{self.description}. Use the Buffer that made it."
            )
        if self.episodic:
            check_tracked(state, self.episodic[0])


def check_tracked(state: State, user: str) -> None:
    if state.ring.episodes is None:
        raise ValueError(
            f"{user} needs episodes, which this state does not track. Make the state with "
            "Buffer(..., track_episodes=True), and store steps as jaxreplay.Transition."
        )
