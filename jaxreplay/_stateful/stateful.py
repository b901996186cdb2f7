"""`Stateful`'s public methods. Each passes its arguments through the gateway to the coordinator."""

import dataclasses
import functools
import multiprocessing
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing import context, reduction
from pathlib import Path
from typing import Any, Self

import jax

from jaxreplay._buffer import reading, stats
from jaxreplay._buffer.checked import EpisodeEnds, Steps
from jaxreplay._buffer.methods import BatchSize, Overrides, ViewChoice, overrides
from jaxreplay._buffer.operation import Operation, engine_of
from jaxreplay._buffer.reader import Reader
from jaxreplay._buffer.sharded import AnyBuffer
from jaxreplay._checkpoint import io
from jaxreplay._checkpoint.files import Manifest
from jaxreplay._diagnose.diagnosis import Examiner
from jaxreplay._offload.placeholders import Offload
from jaxreplay._ops.context import JaxContext
from jaxreplay._ops.devices import Device
from jaxreplay._ops.dtypes import MOST
from jaxreplay._ring import checks
from jaxreplay._ring.checks import Numbers
from jaxreplay._ring.index import Index
from jaxreplay._ring.names import Field
from jaxreplay._ring.settings import check_choice, whole_number
from jaxreplay._ring.state import State
from jaxreplay._ring.types import Array, Batch, PyTree, Scalar, Stats, Transition, check_episodic
from jaxreplay._samplers.uniform import Uniform
from jaxreplay._stateful import bulk, pickling, saving, snapshot
from jaxreplay._stateful.coordinator import Coordinator
from jaxreplay._stateful.epoch import Epoch
from jaxreplay._stateful.gateway import AbsentGateway, Gateway
from jaxreplay._stateful.mixing import Mix
from jaxreplay._stateful.placement import Output, Placement
from jaxreplay._stateful.rate_limit import RateLimit
from jaxreplay._stateful.snapshot import Options, Snapshot
from jaxreplay._util.waiting import let_others_in
from jaxreplay._views.base import check_suits
from jaxreplay._writers.server import Server
from jaxreplay._writers.writer import Writer

_OPTIONS = "seed", "device", "output", "prefetch", "limit", "offload", "check"


class Stateful:
    """Owns a buffer's state and a random key, and writes in place.

    It is for Python loops around environments on the host; inside `jit`, use the `Buffer`. Its
    methods are the buffer's, without the state and the key.

    If `add` returns, the step is stored exactly once, whatever is interrupted or raised later and
    however many threads and signal handlers call. Arguments may be reused or donated as soon as a
    call returns. Now and then it runs the checks of `diagnose` on its new steps, and warns once of
    each fault. It belongs to the process that made it; other processes add through `writer`.

    Args:
        buffer: The `Buffer` or `Sharded` to wrap.
        example: As for `init`.
        seed: For sampling.
        device: Holds the state; by default JAX's first device.
        output: The device or sharding that batches are delivered to. An array that a sharding
            cannot divide goes whole to each of its devices.
        prefetch: Keep this many batches drawn and on their way. They are that many calls old,
            in their steps, priorities and `beta`.
        limit: A `RateLimit`, to keep actor threads and a learner in step.
        offload: An `Offload`, to keep large leaves compressed, in host memory or on disk.
        check: Whether to run the checks of `diagnose` now and then.

    Examples:
        >>> replay = jxr.Stateful(jxr.Buffer(4), example=0)
        >>> replay.add(7)
        >>> print(len(replay), replay.sample(3).data)
        1 [7 7 7]
    """

    def __init__(
        self,
        buffer: AnyBuffer,
        example: PyTree,
        seed: int = 0,
        *,
        device: Device | None = None,
        output: Output = None,
        prefetch: int = 0,
        limit: RateLimit | None = None,
        offload: Offload | None = None,
        check: bool = True,
    ) -> None:
        engine_of(buffer)  # refuses what is no buffer
        options = Options(
            Placement.checked(buffer, device, output), prefetch, limit, offload, check
        )
        self._start(options, lambda: snapshot.empty(buffer, example, options, seed))

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        buffer: AnyBuffer | None = None,
        *,
        stack_index: int | tuple[int, ...] | None = None,
        continued: bool | None = None,
        **options: Any,
    ) -> Self:
        """Returns a `Stateful` that holds a checkpoint. It needs no example.

        A step is rebuilt from the names of its leaves, as a `Transition`, or as tuples and dicts.
        Frames that were offloaded stay so, in memory unless `offload` says otherwise. It shows its
        progress on stderr if it takes long.

        Args:
            path: A folder that any release's `save` or `Stateful.save` wrote.
            buffer: As for `jaxreplay.load`. By default one with the saved settings, no view, and
                just room for the steps, which refuses to overwrite them. `GoalRanking` becomes
                `Uniform`, as no callback is saved.
            stack_index: Which state to take, if a stack of them was saved.
            continued: As for `load`.
            **options: The constructor's. A `seed` takes the place of the saved key.

        Examples:
            >>> buffer = jxr.Buffer(1000)
            >>> jxr.save("replay", buffer, buffer.add(buffer.init({"x": 0}), {"x": 7}))
            >>> print(jxr.Stateful.open("replay").sample(2).data["x"])
            [7 7]
        """
        if unknown := options.keys() - _OPTIONS:
            raise TypeError(f"open has no option {min(unknown)!r}. It takes {', '.join(_OPTIONS)}.")
        check_choice("continued", continued, None, True, False)
        keys = snapshot.first_keys(options.pop("seed")) if "seed" in options else None
        placement = Placement.checked(
            buffer, options.pop("device", None), options.pop("output", None)
        )
        replay = cls.__new__(cls)

        def start(path: Path, saved: Manifest) -> None:
            given: dict[str, Any] = options | {"offload": saving.offload_for(saved, options)}
            chosen = Options(placement, may_overwrite=bool(buffer), has_own_example=False, **given)
            source = functools.partial(saving.opened, path, saved, buffer, stack_index, continued)
            replay._start(chosen, lambda: source(chosen, keys))

        with JaxContext()():
            io.read(path, start)
        return replay

    @classmethod
    def from_episodes(
        cls, episodes: Iterable[Transition], buffer: AnyBuffer | None = None, **options: Any
    ) -> Self:
        """Returns a `Stateful` that holds all these episodes, or raises and names the capacity.

        The first episode gives the example, and they are stored as by `add_episodes`. It shows its
        progress on stderr if it takes long, and their number is known.

        Args:
            episodes: What a reader of `jaxreplay.datasets` returns, a list, or any other iterable.
            buffer: By default one that tracks episodes, has just room for them, and refuses to
                overwrite them. An iterator's size is not known, so it needs one.
            **options: The constructor's. A rate limit begins once the episodes are stored.

        Examples:
            >>> time = np.arange(3)
            >>> episode = jxr.Transition(time, time, time, time + 1, time == 2, time < 0)
            >>> len(jxr.Stateful.from_episodes([episode, episode]))
            6
        """
        chosen = bulk.buffer_for(episodes, buffer)
        example, episodes = bulk.first_and_all(episodes)
        replay = cls(chosen, example, **options)
        given = replay._gateway.coordinator.options
        replay._change(dataclasses.replace(given, limit=None))  # no learner is there to let them in
        try:
            replay.add_episodes(episodes)
        except (TypeError, ValueError) as error:
            if "example" in str(error):
                error.add_note("The first episode is the example. Episodes.map can change leaves.")
            raise
        replay._change(dataclasses.replace(given, may_overwrite=buffer is not None))
        return replay

    @staticmethod
    def mix(
        members: Mapping[Any, "Stateful"],
        shares: Mapping[Any, float],
        *,
        seed: int = 0,
        output: Output = None,
    ) -> Mix:
        """Returns an object that draws one batch from several `Stateful`s, as a `Mixture` does.

        It has `sample(batch_size, beta=None, *, shares=None, timeout=None)`,
        `update_priorities(index, priority)`, `can_sample(min_size=1)` and `source(index)`.

        Each member is filled and saved by itself, and draws its rows with its own key, prefetching
        and rate limit. So `sample` raises or waits for an empty member as that member's would,
        unless its share is 0. A rate limit counts only the rows that reach the mixed batch.

        Args:
            members: A dict of `Stateful`s, whose views give the same structure.
            shares: As for `Mixture`.
            seed: It is mixed into the members' keys, and picks each row's member if that is random.
            output: As for the constructor. By default, where the first member's batches go.

        Examples:
            >>> demos, online = (jxr.Stateful(jxr.Buffer(4), 0) for _ in range(2))
            >>> demos.add(7)
            >>> online.add(1)
            >>> mix = jxr.Stateful.mix({"demos": demos, "own": online}, {"demos": 1, "own": 3})
            >>> print(mix.sample(4).data)
            [1 7 1 1]
        """
        checks.instance("members", members, Mapping, "a dict of Statefuls")
        for name, member in members.items():
            checks.instance(f"members[{name!r}]", member, Stateful, "a Stateful")
        return Mix(members, shares, whole_number("seed", seed, 0), output)

    @property
    def buffer(self) -> AnyBuffer:
        """Returns what it wraps. Another that fits the state may be assigned; that compiles anew.

        With another `alpha` or `epsilon`, the chances of all held steps are computed anew.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4, sampler=jxr.Prioritized()), 0)
            >>> replay.buffer = jxr.Buffer(4, sampler=jxr.Prioritized(beta=1.0))
            >>> replay.buffer.sampler.beta
            1.0
        """
        return self._gateway.coordinator.buffer

    @buffer.setter
    def buffer(self, buffer: AnyBuffer) -> None:
        engine_of(buffer)  # refuses what is no buffer
        self._swap(lambda old, options: snapshot.with_buffer(old, buffer, options))

    @property
    def state(self) -> State:
        """Returns the live state, for the pure methods. Assign to it to restore one.

        The next write reuses its memory, so copy it to keep it. That also holds for a state that
        you assign. Assigning ends the writers' open episodes. An earlier index names the step with
        the same number in the new state, if that holds one. With `offload`, a state can be
        assigned, which reads all of it, but not read.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> snapshot = jax.tree.map(jnp.copy, replay.state)
            >>> replay.add(7)
            >>> replay.state = snapshot
            >>> len(replay)
            0
        """
        return self._gateway.run(Coordinator.state)

    @state.setter
    def state(self, state: State) -> None:
        checks.instance("state", state, State, "what init, add or load returned")
        writers = self._server.open_rings
        self._swap(lambda old, options: snapshot.with_state(old, state, options, writers()))

    @property
    def key(self) -> Array:
        """Returns the key for the next `sample`, as two uint32. Assign one to draw from it.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> replay.key = jax.random.key(5)
            >>> print(replay.key)
            [0 5]
        """
        return self._gateway.run(Coordinator.key)

    @key.setter
    def key(self, key: Array) -> None:
        checks.untraced(key := checks.key(key, "Stateful.key"))
        self._gateway.run(lambda coordinator: coordinator.draw_from(key))

    def add(
        self,
        step: PyTree,
        where: Numbers | None = None,
        *,
        priority: Numbers | None = None,
        env: Numbers | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `Buffer.add`.

        Under a rate limit, or far behind a save, it may wait. It then raises `TimeoutError`
        after `timeout` seconds.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4, num_envs=2), 0)
            >>> replay.add(np.array([7, 8]), where=[True, False])
            >>> len(replay)
            1
        """
        gateway = self._gateway
        checker = gateway.coordinator.checker
        checked = checker.add(step, where, priority, None if env is None else checker.rings(env))
        gateway.run_small(Coordinator.try_write, Coordinator.write, checked, timeout)
        if gateway.coordinator.monitor.added(checked):
            bulk.check_data(gateway)

    def extend(
        self,
        steps: PyTree,
        where: Numbers | None = None,
        *,
        priority: Numbers | None = None,
        env: Numbers | None = None,
        timeout: float | None = None,
    ) -> None:
        """As `Buffer.extend`, and may wait as `add` does.

        The number of steps may differ from call to call: it compiles for only a few lengths.
        A leaf may be a memory map, or an HDF5 or Zarr array. Those are read 16 MB or one row of
        chunks at a time, and an error on the way says how many rows were stored.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> replay.extend(np.arange(3))
            >>> len(replay)
            3
        """
        bulk.extend(self._gateway, steps, where, priority, env, timeout)

    def add_episodes(
        self,
        episodes: Iterable[Transition],
        *,
        env: Numbers | None = None,
        timeout: float | None = None,
    ) -> None:
        """Add whole episodes, each with leaves `[time, ...]`. It is the reverse of `episodes`.

        It reads one at a time, so `tqdm` around them shows its progress. Each goes to the ring
        with the fewest steps, and ends there: as truncated, if its last step has no flag. An
        episode that was open in that ring ends first. It may overwrite older steps, but raises
        before it would overwrite one of its own. An error names the episode, and says how many
        were stored before it.

        Args:
            episodes: Any iterable of `Transition`s. None may be longer than a ring.
            env: The rings to choose from; by default all. Those with a writer are left out.
            timeout: As for `add`, for each wait.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(8, 2), jxr.Transition(0, 0, 0, 0, False, False))
            >>> times = np.arange(3), np.arange(2)
            >>> replay.add_episodes(jxr.Transition(t, t, t, t + 1, t < 0, t < 0) for t in times)
            >>> [episode.truncated.tolist() for episode in replay.episodes()]
            [[False, False, True], [False, True]]
        """
        check_episodic(self._gateway.coordinator.spec.step, "add_episodes")
        bulk.add_episodes(self._gateway, episodes, env, self._server.leased_rings, timeout)

    def sample(
        self,
        batch_size: BatchSize,
        beta: Scalar | None = None,
        *,
        view: ViewChoice = ...,
        sampler: Uniform | None = None,
        timeout: float | None = None,
    ) -> Batch:
        """Returns a `Batch`, as `Buffer.sample` does. If nothing can be drawn, it raises.

        Under a rate limit it waits instead, as it does for a save, and raises `TimeoutError` after
        `timeout` seconds. A call with its own `view` or `sampler` is not prefetched.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> replay.extend(np.arange(3))
            >>> replay.sample((2, 8)).data.shape
            (2, 8)
        """
        if checks.is_one_key(batch_size):
            raise TypeError("Stateful owns its key, so call sample(batch_size) without one.")
        if given := overrides(view, sampler):
            self._checked(given)
        return self._sample(batch_size, beta, given, timeout, 0)

    def epoch(self, batch_size: BatchSize, *, seed: int = 0, start: int = 0) -> Epoch:
        """Returns an iterator over `Batch`es, in which each step that can be drawn comes once.

        Rows pass through hindsight and the view, and have weight 1. The last batch is padded with
        masked rows of weight 0. The steps are fixed by this call, which reads the whole buffer;
        one that leaves before its turn is masked too. `len` counts the batches from `start` on.

        It obeys `Starts` and `delay`, ignores priorities and the rate limit, and leaves the key of
        `sample` alone. It works ahead if there is `prefetch`.

        Args:
            batch_size: As for `sample`.
            seed: The same steps and seed give the same batches, also after `load`. So pass each
                epoch's number.
            start: How many batches to skip, without reading them, as on resuming.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(8), 0)
            >>> replay.extend(np.arange(5))
            >>> [int(batch.weight.sum()) for batch in replay.epoch(2)]
            [2, 2, 1]
        """
        seed, start = whole_number("seed", seed, 0), whole_number("start", start, 0)
        return Epoch(self._gateway, checks.batch_shape(batch_size, None), seed, start)

    def update_priorities(
        self, index: Index, priority: Numbers, where: Numbers | None = None
    ) -> None:
        """As `Buffer.update_priorities`.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4, sampler=jxr.Prioritized()), 0)
            >>> replay.add(7)
            >>> replay.update_priorities(replay.sample(2).index, [-5.0, 2.0])
            >>> print(replay.stats().max_priority)
            5.0
        """
        checked = self._gateway.coordinator.checker.update_priorities(index, priority, where)
        self._gateway.run_small(Coordinator.try_write, Coordinator.write, checked)

    def end_episodes(self, where: Numbers | None = None, *, env: Numbers | None = None) -> None:
        """As `Buffer.end_episodes`.

        Examples:
            >>> step = jxr.Transition(0.0, 0, 1.0, 0.0, False, False)
            >>> replay = jxr.Stateful(jxr.Buffer(4), step)
            >>> replay.add(step)
            >>> replay.end_episodes()
            >>> print(replay.sample(1).data.truncated)
            [ True]
        """
        checker = self._gateway.coordinator.checker
        checked = checker.end_episodes(where, checker.rings(env))
        self._gateway.run(lambda coordinator: coordinator.write(checked))

    def rewrite(self, index: Index, values: PyTree, where: Numbers | None = None) -> None:
        """As `Buffer.rewrite`.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), {"x": 0, "y": 0})
            >>> replay.add({"x": 1, "y": 2})
            >>> replay.rewrite(replay.locate(-1), {"y": 9})
            >>> print(replay.sample(1).data["y"])
            [9]
        """
        self._gateway.run(lambda coordinator: coordinator.rewrite(index, values, where))

    def pop(self, length: int) -> tuple[PyTree, Array]:
        """As `Buffer.pop`, but it returns only `(steps, mask)`.

        Under a rate limit it does not wait, and each step that it removes counts as a sampled row.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> replay.extend(np.arange(3))
            >>> print(replay.pop(2)[0], len(replay))
            [0 1] 1
        """
        length = whole_number("length", length, 1, MOST)
        return self._gateway.run(lambda coordinator: coordinator.pop(length))

    def read(self, index: Index, *, view: ViewChoice = ...) -> Batch:
        """Returns a `Batch` of these steps, as `Buffer.read` does.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> replay.extend(np.arange(3))
            >>> print(replay.read(replay.locate([0, -1]).shift(1)).mask)
            [ True False]
        """
        given = self._checked(overrides(view))
        return self._gateway.run(lambda coordinator: coordinator.read(index, given))

    def locate(self, position: Numbers, env: Numbers | None = None) -> Index:
        """Returns an `Index` of the steps at these positions, as `Buffer.locate` does.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> replay.extend(np.arange(3))
            >>> print(replay.read(replay.locate([0, -1])).data)
            [0 2]
        """
        return self._gateway.run(lambda coordinator: coordinator.locate(position, env))

    def extent(self, index: Index) -> tuple[Array, Array]:
        """Returns `(before, after)`, as `Buffer.extent` does.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> replay.extend(np.arange(3))
            >>> print(*replay.extent(replay.locate([0, -1])))
            [0 2] [2 0]
        """
        return self._gateway.run(lambda coordinator: coordinator.look_up(reading.extent, index))

    def heads(self) -> Array:
        """Returns where each ring's next step goes, as `Buffer.heads` does.

        Examples:
            >>> print(jxr.Stateful(jxr.Buffer(4, num_envs=2), 0).heads())
            [0 0]
        """
        return self._call(stats.heads)

    def can_sample(self, min_size: float = 1) -> bool:
        """Returns whether at least `min_size` steps can be drawn.

        Examples:
            >>> jxr.Stateful(jxr.Buffer(4), 0).can_sample()
            False
        """
        return bool(self._get(stats.can_sample, min_size))

    def can_add(self, time: int = 1) -> bool:
        """Returns whether `time` more steps fit in every ring, as `Buffer.can_add` does.

        Examples:
            >>> jxr.Stateful(jxr.Buffer(4), 0).can_add(5)
            False
        """
        return bool(self._get(stats.can_add, time))

    def contents(self) -> tuple[PyTree, Array]:
        """Returns `(steps, mask)` of all that is held, as `Buffer.contents` does.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> replay.add(7)
            >>> print(*replay.contents())
            [7 0 0 0] [ True False False False]
        """
        return jax.block_until_ready(self._gateway.run(Coordinator.contents))

    def stats(self) -> Stats:
        """Returns `Stats`, as `Buffer.stats` does.

        Examples:
            >>> print(jxr.Stateful(jxr.Buffer(4), 0).stats().is_full)
            False
        """
        return self._call(stats.stats)

    def summary(self) -> dict[str, float]:
        """Returns the dict of `Buffer.summary`, as Python numbers.

        Examples:
            >>> jxr.Stateful(jxr.Buffer(4), 0).summary()["drawable"]
            0
        """
        return {name: x.item() for name, x in self._get(stats.summary).items()}

    def inspect(self, index: Index) -> dict[str, Array]:
        """Returns each step's `priority`, `probability`, `age` and `env`, as `Buffer.inspect` does.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> replay.extend(np.arange(3))
            >>> print(replay.inspect(replay.locate([0, -1]))["age"])
            [2 0]
        """
        return self._gateway.run(lambda coordinator: coordinator.look_up(stats.inspect, index))

    def diagnose(self) -> list[str]:
        """Returns a sentence for each fault in what is held, as `jaxreplay.diagnose` does.

        Other threads may go on adding while it reads.

        Examples:
            >>> jxr.Stateful(jxr.Buffer(4), 0).diagnose()
            []
        """
        return Examiner(reader_of(self)).everything()

    def __len__(self) -> int:
        return int(self._get(stats.size))

    def episodes(self, fields: Field | Iterable[Field] | None = None) -> Iterator[Transition]:
        """Returns an iterator over the held episodes, each as NumPy steps `[time, ...]`.

        They come ring after ring, oldest first, and are read a block at a time. A ring's first
        episode may have lost its start, and its last may still be open. Steps that are added
        later are left out, and so are those that are overwritten before their turn.

        `fields` names the leaves to read, as for `Select`. The others are `None`.

        Examples:
            >>> step = jxr.Transition(0.0, 0, 1.0, 0.0, False, False)
            >>> replay = jxr.Stateful(jxr.Buffer(4), step)
            >>> for terminated in (False, True, False):
            ...     replay.add(step._replace(terminated=terminated))
            >>> [len(episode.reward) for episode in replay.episodes("reward")]
            [2, 1]
        """
        check_episodic(self._gateway.coordinator.spec.step, "episodes")
        return reader_of(self).episodes(fields)

    def writer(self, env: Numbers) -> Writer:
        """Returns a `Writer`, with which a thread or another process adds to the rings `env`.

        A ring has one writer. Another is refused until that is closed, or has added steps from a
        process that has since died.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4, num_envs=2), 0)
            >>> with replay.writer(1) as writer:
            ...     writer.add(7)
            >>> print(replay.sample(1).data)
            [7]
        """
        gateway, server = self._gateway, self._server

        def lease(coordinator: Coordinator) -> Writer:
            coordinator.check_open()
            if not server.folder:  # its threads would keep a dropped buffer in memory
                weakref.finalize(self, _close, gateway, server, collects=False)
            rings, limit = checks.rings(env, coordinator.parts.envs), coordinator.options.limit
            return server.writer(coordinator.checker.rules, rings, not limit or limit.block_adds)

        checks.untraced(env)
        return gateway.run(lease)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint, as `jaxreplay.save` does. It is on disk once this returns.

        It also keeps the key, the batches drawn ahead and the rate limit's counts. With `offload`,
        it writes only the frames that this `Stateful`'s last checkpoint in that folder lacks.

        Meanwhile other threads may `add` and `extend`, up to 256 MB; those steps are not in this
        checkpoint. Calls that read wait, and so do signal handlers. But Python's own handler of
        Ctrl-C interrupts it.

        Examples:
            >>> replay = jxr.Stateful(jxr.Buffer(4), 0)
            >>> replay.add(7)
            >>> replay.save("replay")
            >>> print(replay.buffer.size(jxr.load("replay", replay.buffer, 0)))
            1
        """

        def begin(coordinator: Coordinator, saving_lock: threading.Lock) -> Callable[[], None]:
            still = coordinator.held_still(saving_lock)
            return saving.begin_save(path, still, coordinator.options, self._server.open_rings())

        self._gateway.run_long(begin)

    def load(self, path: str | os.PathLike[str], *, continued: bool | None = None) -> None:
        """Go on from a checkpoint, so that the same batches follow.

        What may differ from the saved buffer is as for `jaxreplay.load`, and so may `offload`.
        With other settings than were saved, the batches drawn ahead are dropped. A writer's next
        step always begins an episode. If loading fails, all is left as it was.

        Args:
            path: A folder that `save` or `jaxreplay.save` wrote.
            continued: Whether each ring's next step goes on with its open episode. By default it
                does only if its `obs` is exactly that episode's last `next_obs`. Otherwise the
                episode ends as truncated, when that step comes.

        Examples:
            >>> replay, later = (jxr.Stateful(jxr.Buffer(4), 0) for _ in range(2))
            >>> replay.extend(np.arange(3))
            >>> replay.save("replay")
            >>> later.load("replay")
            >>> later.sample(9).data.tolist() == replay.sample(9).data.tolist()
            True
        """
        check_choice("continued", continued, None, True, False)
        writers = self._server.open_rings
        self._swap(lambda old, options: saving.loaded(path, old, options, continued, writers))

    def close(self) -> None:
        """Make `add`, `extend`, `sample` and writers raise `RuntimeError`, also where they wait.

        It first collects the steps that writers have accepted, past any rate limit, and then ends
        its threads. If a writer stays silent for 10 s, it closes all the same, and then raises.
        What is stored can still be read and saved. Leaving a `with` block calls it.

        Examples:
            >>> with jxr.Stateful(jxr.Buffer(4), 0) as replay:
            ...     replay.add(7)
            >>> len(replay)
            1
        """
        if failed := _close(self._gateway, self._server, collects=True):
            raise RuntimeError(
                f"The Stateful is closed, but the last steps of {failed} of its writers could not "
                "be collected. Their processes do not answer, or the steps could not be stored; "
                "a writer's own flush() says why. All that is held can still be read and saved."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            return self.close()
        _close(self._gateway, self._server, collects=True)  # the first error is the one to show

    def __getstate__(self) -> pickling.Pickled:
        writers = self._server.open_rings
        return self._gateway.run(lambda x: pickling.pickled(x.snapshot(), x.options, writers()))

    def __setstate__(self, saved: pickling.Pickled) -> None:
        options = pickling.options_in(saved)
        self._start(options, lambda: pickling.unpickled(saved, options))

    def _start(self, options: Options, source: Callable[[], Snapshot]) -> None:
        self._gateway = Gateway(options.context, lambda wake: Coordinator(source(), options, wake))
        self._server = Server(_ForWriters(self._gateway))

    def _swap(self, source: Callable[[Snapshot, Options], Snapshot]) -> None:
        """Go on from the snapshot that `source` makes of the present one."""
        self._gateway.swap(
            lambda old: old.successor(source(old.snapshot(), old.options)), Coordinator.retire
        )

    def _change(self, options: Options) -> None:
        """Go on with other options. A rate limit's counts start afresh."""
        self._gateway.swap(
            lambda old: old.successor(old.snapshot()._replace(balance=None), options),
            Coordinator.retire,
        )

    def _sample(
        self,
        size: BatchSize,
        beta: Scalar | None,
        given: Overrides,
        timeout: float | None,
        salt: int,
    ) -> Batch:
        gateway = self._gateway
        batch: Batch | None = gateway.run(
            lambda coordinator: coordinator.sample(size, beta, given, salt), timeout
        )
        if gateway.coordinator.monitor.left <= 0:
            bulk.check_data(gateway)
        if batch is None:
            why = Examiner(reader_of(self)).why_no_draw() or "it is empty. Add steps first."
            raise ValueError(
                f"Cannot sample: {why[0].lower()}{why[1:]} can_sample() says when it is ready."
            )
        return batch

    def _call(self, operation: Operation, *arguments: object) -> Any:
        return self._gateway.run(lambda coordinator: coordinator.call(operation, *arguments))

    def _get(self, operation: Operation, *arguments: object) -> Any:
        """An operation's result, as NumPy."""
        result = self._call(operation, *arguments)
        return self._gateway.unlocked(lambda: jax.device_get(jax.block_until_ready(result)))

    def _checked(self, given: Overrides) -> Overrides:
        if view := given.get("view"):
            coordinator = self._gateway.coordinator
            if coordinator.options.has_own_example:
                check_suits(view, coordinator.spec.step)
            coordinator.monitor.look_at(view)
        return given


class _ForWriters:
    """The `Learner` of a server. It does not hold the `Stateful`, which must be free to go."""

    def __init__(self, gateway: Gateway[Coordinator]) -> None:
        self.gateway, self.wake = gateway, gateway.wake

    def write_some(self, steps: Steps, past_limit: Callable[[], bool]) -> int:
        return self.gateway.run(lambda coordinator: coordinator.write_some(steps, past_limit()))

    def end_episodes(self, ends: EpisodeEnds) -> None:
        self.gateway.run(lambda coordinator: coordinator.write(ends))

    def while_waiting(self) -> None:
        let_others_in(self.gateway.changed)


def reader_of(replay: Stateful) -> Reader:
    return bulk.reader(replay._gateway)


def state_with(buffer: AnyBuffer, example: PyTree, episodes: Iterable[PyTree]) -> State:
    """A new state that holds these episodes, whose steps need not be `Transition`s."""
    replay = Stateful(buffer, example, check=False)
    bulk.add_episodes(replay._gateway, episodes, None, list, None)
    return replay.state


def _close(gateway: Gateway[Coordinator], server: Server, collects: bool) -> int:
    """Returns how many writers may have lost steps."""
    if gateway.is_forked:
        return 0
    with gateway.lock:
        gateway.coordinator.close()
    failed = server.close(collects)
    if collects:  # a finalizer may run in that very thread
        gateway.coordinator.finish_prefetching()
    return failed


def _for_another_process(replay: Stateful) -> Any:
    """A child gets one that refuses every call, as after a fork. A child may return a copy."""
    if multiprocessing.parent_process() and not context.get_spawning_popen():
        return replay.__reduce_ex__(2)
    return _absent, ()


def _absent() -> Stateful:
    replay: Any = Stateful.__new__(Stateful)
    replay._gateway = replay._server = AbsentGateway()
    return replay


reduction.ForkingPickler.register(Stateful, _for_another_process)
