"""A snapshot is all that a coordinator must keep. These are its sources, other than saved data."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxreplay._buffer import reading, writing
from jaxreplay._buffer.methods import empty_state, spec_of, warn_of_view
from jaxreplay._buffer.operation import engine_of
from jaxreplay._buffer.sharded import AnyBuffer
from jaxreplay._checkpoint import manifest
from jaxreplay._checkpoint.logical import PerShard
from jaxreplay._checkpoint.tables import Source
from jaxreplay._diagnose.monitor import Watch
from jaxreplay._offload.offloader import Offloader
from jaxreplay._offload.placeholders import Offload
from jaxreplay._ops.context import JaxContext
from jaxreplay._ops.devices import to_host
from jaxreplay._ops.dtypes import needs_x64
from jaxreplay._ring import checks
from jaxreplay._ring.settings import check_choice, check_part, settle_whole_numbers, whole_number
from jaxreplay._ring.spec import Spec
from jaxreplay._ring.state import State
from jaxreplay._ring.types import Batch, PyTree
from jaxreplay._samplers.base import Sampler
from jaxreplay._stateful import saved_frames
from jaxreplay._stateful.placement import Placement
from jaxreplay._stateful.rate_limit import Balance, RateLimit
from jaxreplay._stateful.resuming import OpenEpisodes, Timeline
from jaxreplay._stateful.store import unshared
from jaxreplay._views.base import check_suits


@dataclasses.dataclass(frozen=True)
class Options:
    """What a load or an assignment leaves as it is."""

    placement: Placement
    prefetch: int = 0
    limit: RateLimit | None = None
    offload: Offload | None = None
    check: bool = True
    context: JaxContext = dataclasses.field(default_factory=JaxContext)
    may_overwrite: bool = True  # false for a buffer that was made with just room for its steps
    has_own_example: bool = True  # false if saved data gave it, which is then never refused

    def __post_init__(self) -> None:
        check_part("limit", self.limit, RateLimit, "a RateLimit or None")
        check_part("offload", self.offload, Offload, "an Offload or None")
        check_choice("check", self.check, True, False)
        settle_whole_numbers(self, prefetch=0)


class Held(NamedTuple):
    """The steps. `buffer` and `spec` are the user's, and `state` belongs to `inner_buffer`."""

    buffer: AnyBuffer
    spec: Spec
    inner_buffer: AnyBuffer
    state: State
    offloader: Offloader | None = None

    def newest(self) -> Batch:
        """Each ring's newest step, with numbers for its frames."""
        rings = np.arange(engine_of(self.buffer).parts.envs)
        index = reading.locate(self.inner_buffer, self.state, np.full_like(rings, -1), rings)
        return reading.read(self.inner_buffer, self.state, index, None, changes={"view": None})


class Snapshot(NamedTuple):
    """It borrows the state, the frames and the counts, and copies none of them."""

    held: Held
    keys: Sequence[int]  # of the coming batches: first those `ahead`, and last an unused one
    ahead: Sequence[Batch]
    balance: Balance | None  # `None` starts the rate limit's counts afresh
    watch: Watch
    timeline: Timeline
    open_episodes: OpenEpisodes
    rings_to_end: Sequence[int] = ()  # whose writers' next steps do not follow these

    @classmethod
    def of(cls, held: Held, keys: Sequence[int]) -> "Snapshot":
        return cls(held, keys, (), None, Watch(), Timeline(), {})


def first_keys(seed: int) -> list[int]:
    return [int(np.random.SeedSequence(whole_number("seed", seed, 0)).generate_state(1, "u8")[0])]


def empty(buffer: AnyBuffer, example: PyTree, options: Options, seed: int) -> Snapshot:
    keys, spec = first_keys(seed), spec_of(buffer, example)
    warn_of_view(engine_of(buffer).parts.view, spec)
    offloader, inner_buffer, inner_spec = _inner(buffer, spec, options)
    with options.placement.as_default():
        state = empty_state(inner_buffer, inner_spec.on_host())
    balance = Balance(options.limit) if options.limit else None
    held = Held(buffer, spec, inner_buffer, state, offloader)
    return Snapshot.of(held, keys)._replace(balance=balance)


def restored(
    buffer: AnyBuffer,
    spec: Spec,
    options: Options,
    source: Callable[[Offloader | None], Source],
    inner_buffer: AnyBuffer | None = None,
) -> Held:
    """Steps from tables. `source` gives those, and hands their frames to the offloader.

    An `inner_buffer` that has served for the same buffer and steps needs no compiling.
    """
    offloader, new_buffer, inner_spec = _inner(buffer, spec, options)
    inner_buffer = inner_buffer or new_buffer
    with options.placement.as_default():
        state = source(offloader).restore(PerShard(inner_buffer, ()), inner_spec.on_host())
    return with_frames_joined(Held(buffer, spec, inner_buffer, state, offloader), options)


def with_frames_joined(held: Held, options: Options) -> Held:
    """For steps that were restored. It lets new ones share frames with the newest."""
    held = held._replace(state=options.placement.hold(held.inner_buffer, held.state))
    if held.offloader:
        held.offloader.resume(held.newest().data)
        held.offloader.free(reading.oldest(held.inner_buffer, held.state, length=1)[0])
    return held


def with_state(old: Snapshot, state: State, options: Options, writers: list[int]) -> Snapshot:
    """`writers` are the rings in which one may be inside an episode."""
    _check_usable(old.held.buffer, state)
    buffer, spec = old.held.buffer, state.layout.value.spec
    is_alike = spec == old.held.spec
    held = Held(buffer, spec, buffer, state)
    if not options.offload and state.ring.head is not old.held.state.ring.head:
        held = held._replace(state=unshared(state))
    if options.offload:
        tables = Source.of(PerShard(buffer, ()), state)
        inner_buffer = old.held.inner_buffer if is_alike else None
        held = restored(
            buffer, spec, options, lambda x: saved_frames.numbered(x, tables), inner_buffer
        )
    watch = (old.watch if is_alike else Watch()).with_new_steps()
    timeline, undecided = Timeline.at(state), old.open_episodes if is_alike else {}
    if undecided:  # a state that was only edited since a load has the same open episodes
        is_same = np.equal(*to_host((state.ring.clock.low, old.held.state.ring.clock.low)))
        undecided = {ring: obs for ring, obs in undecided.items() if is_same[ring]}
    return Snapshot(held, old.keys, (), None, watch, timeline, undecided, writers)


def with_buffer(old: Snapshot, buffer: AnyBuffer, options: Options) -> Snapshot:
    held = old.held
    before, after = (engine_of(x).parts for x in (held.buffer, buffer))
    if before.description != after.description:
        raise ValueError(
            f"This state was made for {before.description}, but this Buffer has "
            f"{after.description}. Assign one that differs only in its view, hindsight or "
            "sampler's numbers."
        )
    if options.has_own_example:
        check_suits(after.view, held.spec.step)
    jax.eval_shape(empty_state, buffer, held.spec.step)  # tries hindsight's callbacks
    inner_buffer, state = buffer, held.state
    if held.offloader:
        inner_buffer, inner_spec = held.offloader.inner(buffer)
        jax.eval_shape(empty_state, inner_buffer, inner_spec.step)
    jax.eval_shape(inner_buffer.size, state)  # refuses a state that does not fit

    was, now = (manifest.describe(parts, held.spec)["settings"] for parts in (before, after))
    if was != now:  # the exponents, or epsilon
        before.sampler.check_retunable()
        sampler = _retuned(inner_buffer, state, before.sampler)
        state = state._replace(sampler=jax.block_until_ready(sampler))
    held = held._replace(buffer=buffer, inner_buffer=inner_buffer, state=state)
    return old._replace(held=held, ahead=())


def _inner(
    buffer: AnyBuffer, spec: Spec, options: Options
) -> tuple[Offloader | None, AnyBuffer, Spec]:
    """A new offloader, if there is to be one, and the buffer and steps that the store then has."""
    if options.offload is None:
        return None, buffer, spec
    return (offloader := Offloader(options.offload, buffer, spec)), *offloader.inner(buffer)


@jax.jit
def _retuned(buffer: AnyBuffer, state: State, old: Sampler) -> PyTree:
    """Only the sampler's state, since returning the steps would copy them."""
    return writing.retuned(buffer, state, old).sampler


def _check_usable(buffer: AnyBuffer, state: State) -> None:
    checks.untraced(state)
    if any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(state)):
        raise ValueError(
            "This state's memory was reused by a later write. To keep a Stateful's state, copy it "
            "first, with jax.tree.map(jnp.copy, replay.state)."
        )
    for name, leaf in state.layout.value.spec.by_name.items():
        if needs_x64(leaf.dtype):
            raise ValueError(
                f"This state holds {name} as {leaf.dtype}, but the Stateful was made without x64. "
                "Turn on jax_enable_x64 before you make it."
            )
    jax.eval_shape(buffer.size, state)  # refuses a state that does not fit
    jax.block_until_ready(state)  # a computation that failed raises here
