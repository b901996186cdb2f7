"""The public methods of `Buffer` and `Sharded`. Each gives one operation its signature and docs."""

import dataclasses
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxreplay._buffer import reading, stats, writing
from jaxreplay._buffer.operation import as_arrays, engine_of
from jaxreplay._buffer.parts import Parts
from jaxreplay._ops.dtypes import MOST
from jaxreplay._ring import checks
from jaxreplay._ring.checks import Numbers
from jaxreplay._ring.index import Index
from jaxreplay._ring.settings import check_part, whole_number
from jaxreplay._ring.spec import Spec, numeric
from jaxreplay._ring.state import State
from jaxreplay._ring.types import Array, Batch, PyTree, Scalar, Stats
from jaxreplay._samplers.uniform import Uniform
from jaxreplay._util.messages import warn
from jaxreplay._views.base import View, check_suits
from jaxreplay._views.select import Views, as_view, selects

BatchSize = float | tuple[int, ...]
Overrides = dict[str, Any]  # a view or a sampler for one call, by those names
ViewChoice = View | Views | EllipsisType | None


class Methods:
    def init(self, example: PyTree) -> State:
        """Returns an empty state for steps like `example`: one step, with no leading axes.

        Examples:
            >>> buffer = jxr.Buffer(4)
            >>> state = buffer.init({"obs": np.zeros(3), "action": 0})
            >>> print(buffer.size(state))
            0
        """
        state = empty_state(self, example)
        warn_of_view(engine_of(self).parts.view, state.layout.value.spec)
        return state

    def add(
        self,
        state: State,
        step: PyTree,
        where: Numbers | None = None,
        *,
        priority: Numbers | None = None,
        env: Numbers | None = None,
    ) -> State:
        """Add one step per environment. NumPy arrays may be reused as soon as it returns.

        Args:
            state: Stays valid. To write in place, call this inside a `jit` that donates it.
            step: Leaves `[num_envs, ...]`.
            where: `[num_envs]`; steps where it is false are skipped.
            priority: `[num_envs]`, for actors that compute their own. A non-finite one is
                counted and replaced by the largest accepted so far.
            env: Write only to these rings, at no cost for the others. With one number, the other
                arguments have no environment axis; with a list, that axis has its length. An entry
                that repeats an earlier one or names no ring raises or, if traced, is skipped.

        Returns:
            The new state. In a full ring, the new step has replaced the oldest.

        Examples:
            >>> buffer = jxr.Buffer(4, num_envs=2)
            >>> state = buffer.add(buffer.init(0), np.array([7, 8]), where=[True, False])
            >>> print(buffer.size(state))
            1
            >>> print(buffer.contents(buffer.add(state, 9, env=1))[0][0])
            [7 9]
        """
        if env is None:
            return writing.add(self, state, step, where, priority)
        return writing.add_to(self, state, step, where, priority, _rings(self, env))

    def extend(
        self,
        state: State,
        steps: PyTree,
        where: Numbers | None = None,
        *,
        priority: Numbers | None = None,
        env: Numbers | None = None,
    ) -> State:
        """Returns what repeated `add` would, but faster. All but `env` start with a time axis.

        Examples:
            >>> buffer = jxr.Buffer(4)
            >>> state = buffer.extend(buffer.init(0), np.arange(6))
            >>> print(buffer.contents(state)[0])
            [2 3 4 5]
        """
        if env is None:
            return writing.extend(self, state, steps, where, priority)
        return writing.extend_to(self, state, steps, where, priority, _rings(self, env))

    def sample(
        self,
        state: State,
        key: Array,
        batch_size: BatchSize,
        beta: Scalar | None = None,
        *,
        view: ViewChoice = ...,
        sampler: Uniform | None = None,
    ) -> Batch:
        """Draw a batch of steps.

        Args:
            state: The state to read.
            key: A JAX random key.
            batch_size: A Python int, or a shape such as `(updates, batch)`. Each minibatch along
                the last axis is stratified and normalized on its own.
            beta: Overrides the sampler's `beta`, so that it can follow a schedule.
            view: Another view, or a dict of views, for this call; `None` is the step as stored.
            sampler: A `Uniform` to use for this call. The batch's index can still be updated.

        Returns:
            A `Batch`. From an empty buffer it has finite data, a false mask and zero weights.

        Examples:
            >>> buffer = jxr.Buffer(4)
            >>> batch = buffer.sample(buffer.add(buffer.init(0), 7), jax.random.key(0), 3)
            >>> print(batch.data, batch.weight)
            [7 7 7] [1. 1. 1.]
        """
        key = checks.key(key, "sample(state, key, batch_size)")
        shape, changes = checks.batch_shape(batch_size, beta), overrides(view, sampler)
        batch = draw(self, state, key, shape, beta, changes)
        warn_of_view(changes.get("view"), state.layout.value.spec)
        if state.layout.value.devices is None:
            return batch
        return batch._replace(index=dataclasses.replace(batch.index, drawn=shape))

    def update_priorities(
        self, state: State, index: Index, priority: Numbers, where: Numbers | None = None
    ) -> State:
        """Set the priorities of steps to `abs(priority)`, except in rows where `where` is false.

        Both are shaped like the index, which may have any shape. `priority` may also have an
        extra last axis of length 1. If a step appears twice, the larger priority wins. Non-finite
        values, and updates for steps that are no longer held, are dropped and counted in `stats`.

        Returns:
            The new state.

        Examples:
            >>> buffer = jxr.Buffer(4, sampler=jxr.Prioritized())
            >>> state = buffer.add(buffer.init(0), 7)
            >>> batch = buffer.sample(state, jax.random.key(0), 2)
            >>> state = buffer.update_priorities(state, batch.index, [-5.0, 2.0])
            >>> print(buffer.stats(state).max_priority)
            5.0
        """
        return writing.update_priorities(self, state, index, priority, where)

    def end_episodes(
        self, state: State, where: Numbers | None = None, *, env: Numbers | None = None
    ) -> State:
        """Returns a state in which open episodes are truncated, in all rings or those of `where`.

        Call it after resetting environments yourself. `env` chooses rings as it does in `add`.

        Examples:
            >>> buffer, step = jxr.Buffer(4), jxr.Transition(0.0, 0, 1.0, 0.0, False, False)
            >>> state = buffer.end_episodes(buffer.add(buffer.init(step), step))
            >>> print(buffer.contents(state)[0].truncated[0])
            True
        """
        if env is None:
            return writing.end_episodes(self, state, where)
        return writing.end_episodes_of(self, state, where, _rings(self, env))

    def size(self, state: State) -> Array:
        """Returns how many steps are held, in all rings together.

        Examples:
            >>> buffer = jxr.Buffer(4)
            >>> print(buffer.size(buffer.extend(buffer.init(0), np.arange(6))))
            4
        """
        return stats.size(self, state)

    def heads(self, state: State) -> Array:
        """Returns, for each ring, how many steps were ever added to it, modulo its length.

        That is where its next step would go, if it were an array that is overwritten in turn.

        Examples:
            >>> buffer = jxr.Buffer(4)
            >>> print(buffer.heads(buffer.extend(buffer.init(0), np.arange(6))))
            [2]
        """
        return stats.heads(self, state)

    def can_sample(self, state: State, min_size: ArrayLike = 1) -> Array:
        """Returns whether at least `min_size` steps can be drawn.

        Examples:
            >>> buffer = jxr.Buffer(4)
            >>> state = buffer.add(buffer.init(0), 7)
            >>> print(buffer.can_sample(state), buffer.can_sample(state, 2))
            True False
        """
        return stats.can_sample(self, state, min_size)

    def contents(self, state: State) -> tuple[PyTree, Array]:
        """Returns all that is held, as `(steps, mask)`: `[time, num_envs, ...]`, oldest first.

        Each environment's steps start at time 0; what follows them is masked and zero.

        Examples:
            >>> buffer = jxr.Buffer(4)
            >>> print(*buffer.contents(buffer.add(buffer.init(0), 7)))
            [7 0 0 0] [ True False False False]
        """
        return reading.contents(self, state)

    def stats(self, state: State) -> Stats:
        """Returns `Stats`, for logging. It reads every reward and priority, so call it rarely.

        Examples:
            >>> buffer = jxr.Buffer(4)
            >>> stats = buffer.stats(buffer.extend(buffer.init(0), np.arange(6)))
            >>> print(stats.is_full, stats.steps_added)
            True 6.0
        """
        return stats.stats(self, state)

    def summary(self, state: State) -> dict[str, Array]:
        """Returns a flat dict of scalars, for any logger. It reads the whole buffer.

        It holds the fields of `Stats` that apply, and `drawable`, how many steps can be drawn.
        For `Transition`s, `episodes` and `mean_episode_length` count what is held of each episode,
        also of those that are still open or partly overwritten. Under `Prioritized`, the held
        steps' priorities are `priority_min`, `_p10`, `_median`, `_p90`, `_p99` and `_max`.

        Examples:
            >>> buffer = jxr.Buffer(4, delay=1)
            >>> summary = buffer.summary(buffer.extend(buffer.init(0), np.arange(3)))
            >>> print(summary["size"], summary["drawable"])
            3 2
        """
        return stats.summary(self, state)

    def inspect(self, state: State, index: Index) -> dict[str, Array]:
        """Returns what the buffer knows of these steps, as a dict of arrays shaped like the index.

        | Key | Holds | If the step is not held |
        | --- | --- | --- |
        | `priority` | The magnitude last set, up to rounding. It is 1 under `Uniform`, \
`GoalRanking` and `alpha=0`. | 0 |
        | `probability` | That one draw picks the step, so 0 while it cannot be drawn. | 0 |
        | `age` | How many steps its ring has been given since. | -1 |
        | `env` | Whose ring holds it. | -1 |

        Examples:
            >>> buffer = jxr.Buffer(4, sampler=jxr.Prioritized(alpha=1.0))
            >>> state = buffer.extend(buffer.init(0), np.arange(2), priority=[1.0, 3.0])
            >>> found = buffer.inspect(state, buffer.locate(state, [0, 1, 2]))
            >>> print(found["probability"].round(2), found["age"])
            [0.25 0.75 0.  ] [ 1  0 -1]
        """
        return stats.inspect(self, state, index)

    def locate(self, state: State, position: Numbers, env: Numbers | None = None) -> Index:
        """Find steps by their position.

        Args:
            state: The state to read.
            position: Counts held steps from the oldest, or from the newest if negative. One that
                is out of range gives a row without a step.
            env: Whose ring to count in. Without it, all held steps count, ring after ring, so a
                permutation of `size` is an epoch.

        Returns:
            An `Index`, shaped like `position` and `env` after broadcasting.

        Examples:
            >>> buffer = jxr.Buffer(4)
            >>> state = buffer.extend(buffer.init(0), np.arange(6))
            >>> print(buffer.read(state, buffer.locate(state, [0, -1])).data)
            [2 5]
        """
        return reading.locate(self, state, position, env)

    def extent(self, state: State, index: Index) -> tuple[Array, Array]:
        """Returns `(before, after)`: how many held steps of each step's episode lie on either side.

        Both are 0 for a step that is not held.

        Examples:
            >>> buffer = jxr.Buffer(4)  # steps without flags form one endless episode
            >>> state = buffer.extend(buffer.init(0), np.arange(6))
            >>> print(*buffer.extent(state, buffer.locate(state, [0, -1])))
            [0 3] [3 0]
        """
        return reading.extent(self, state, index)

    def read(
        self, state: State, index: Index, *, view: ViewChoice = ..., key: Array | None = None
    ) -> Batch:
        """Read the steps of an index, without hindsight. Those not held are masked and zero.

        Args:
            state: The state to read.
            index: Of any shape. All leaves of the result start with that shape.
            view: By default the buffer's; `None` is the step as stored.
            key: For `NStep(random=True)`.

        Returns:
            A `Batch` whose `weight` and `probability` are 1 on every real row.

        Examples:
            >>> buffer = jxr.Buffer(4)
            >>> state = buffer.extend(buffer.init(0), np.arange(6))
            >>> batch = buffer.read(state, buffer.locate(state, [1, 9]))
            >>> print(batch.data, batch.mask)
            [3 0] [ True False]
        """
        key = None if key is None else checks.key(key, "read(..., key=)")
        batch: Batch = reading.read(self, state, index, key, changes=(changes := overrides(view)))
        warn_of_view(changes.get("view"), state.layout.value.spec)
        return batch

    def rewrite(
        self, state: State, index: Index, values: PyTree, where: Numbers | None = None
    ) -> State:
        """Replace some fields of these steps, skipping those that are not held.

        Args:
            state: As in `add`.
            index: Of any shape. If a step appears twice, it gets all values from its last row.
            values: A dict of field names or keys, nested to name a part, such as
                `{"extras": {"latent": z}}`. Leaves are `[*index.shape, ...]`. The two flags
                cannot be rewritten, nor can observations under `Compact`.
            where: Shaped like the index; rows where it is false are skipped.

        Returns:
            The new state.

        Examples:
            >>> buffer = jxr.Buffer(4)
            >>> state = buffer.add(buffer.init({"x": 0, "y": 0}), {"x": 1, "y": 2})
            >>> state = buffer.rewrite(state, buffer.locate(state, -1), {"y": 9})
            >>> print(buffer.contents(state)[0]["y"])
            [9 0 0 0]
        """
        return writing.rewrite(self, state, index, values, where)

    def pop(self, state: State, length: int) -> tuple[State, PyTree, Array]:
        """Remove each ring's oldest `length` steps, which are then never drawn again.

        Returns:
            `(state, steps, mask)`. The last two are as from `contents`, but `[length, ...]`.

        Examples:
            >>> buffer = jxr.Buffer(4)
            >>> state, steps, mask = buffer.pop(buffer.extend(buffer.init(0), np.arange(6)), 3)
            >>> print(steps, buffer.size(state))
            [2 3 4] 1
        """
        return writing.pop(self, state, length=whole_number("length", length, 1, MOST))

    def can_add(self, state: State, time: ArrayLike = 1) -> Array:
        """Returns whether `time` more steps fit in every ring without any leaving.

        Under `Compact` it assumes the worst: that none of their frames repeats.

        Examples:
            >>> buffer = jxr.Buffer(4)
            >>> state = buffer.add(buffer.init(0), 7)
            >>> print(buffer.can_add(state, 3), buffer.can_add(state, 4))
            True False
        """
        return stats.can_add(self, state, time)


def _rings(buffer: Methods, env: Numbers) -> Any:
    return checks.rings(env, engine_of(buffer).parts.envs)


def overrides(view: ViewChoice, sampler: Uniform | None = None) -> Overrides:
    """The parts that one call uses in place of the buffer's, checked."""
    given: Overrides = {}
    if not isinstance(view, EllipsisType):
        given["view"] = as_view(view)
    if sampler is not None:
        expected = "a Uniform, because other samplers need a state of their own"
        check_part("sample's sampler", sampler, Uniform, expected)
        given["sampler"] = sampler
    return given


def draw(
    buffer: Methods,
    state: State,
    key: Any,
    shape: tuple[int, ...],
    beta: Any,
    given: Overrides,
) -> Batch:
    """`sample`, for checked arguments and the `overrides` that were `given`."""
    changes = dict(given)
    sampler = changes.pop("sampler", None)  # the buffer's own sampler still shapes the state
    return reading.sample(buffer, state, key, beta, sampler, changes=changes, shape=shape)


def warn_of_view(view: View | None, spec: Spec) -> None:
    for sentence in check_suits(view, spec.step).values():
        warn(sentence)


def as_example(example: PyTree) -> PyTree:
    return jax.tree.map(checks.detached, numeric(example, "example"))


def spec_of(buffer: Methods, example: PyTree) -> Spec:
    """What `init` would make of an example. This takes no memory, and gives no warning."""
    spec: Spec = jax.eval_shape(_init, buffer, as_example(example)).layout.value.spec
    check_suits(engine_of(buffer).parts.view, spec.step)
    return spec


def empty_state(buffer: Methods, example: PyTree) -> State:
    """`init`, without asking whether the view suits the steps. What was saved must always open."""
    return _init(buffer, as_example(example))


@jax.jit
def _init(buffer: Methods, example: PyTree) -> State:
    return engine_of(buffer).init(_empty_shard, as_arrays(example))


def _empty_shard(parts: Parts, example: PyTree) -> State:
    state = writing.init(parts, example)
    if selects(parts.view):  # a misspelt name should not wait for the first draw, hours later
        index, key = Index(jnp.zeros(1, jnp.int32), jnp.zeros(1, jnp.uint32)), jax.random.key(0)
        jax.eval_shape(reading.read.function, parts, state, index, key)
    return state
