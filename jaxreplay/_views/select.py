"""Views that are made of others: some leaves of one, and a dict of several.

XLA drops the reads of the leaves that are not selected, so they cost nothing.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxreplay._ops.noise import Noise
from jaxreplay._ring.names import Field, as_fields, only, with_leaves
from jaxreplay._ring.ring import Window
from jaxreplay._ring.settings import check_part, traced
from jaxreplay._ring.types import Array, PyTree
from jaxreplay._views.base import AS_STORED, View


@traced("view")
@dataclasses.dataclass(frozen=True)
class Select(View):
    """What another view returns, with only the named leaves.

    Whatever holds no named leaf is `None`, and is neither read, decoded nor moved. In a dict of
    views, each leaf can so have a window of its own.

    Attributes:
        fields: A name or a list of names. A name is a field or a key at any depth, or else the
            start of a path joined by dots, such as `"obs.state"`. Keys may hold dots themselves.
            `"step.action"` is the step's own action, and no key of that name deeper down.
        view: An `NStep`, a `Sequence` or another `Select`; `None` is the step as stored.

    Examples:
        >>> step = jxr.Transition(np.zeros(3), 0, 1.0, np.zeros(3), False, False)
        >>> view = {
        ...     "seen": jxr.Select("obs", jxr.Sequence(1, burn_in=2)),  # a history of three
        ...     "chunk": jxr.Select("action", jxr.Sequence(4)),
        ... }
        >>> replay = jxr.Stateful(jxr.Buffer(8, view=view), step)
        >>> replay.add(step)
        >>> batch = replay.sample(1)
        >>> batch.data["seen"].obs.shape, batch.data["chunk"].action.shape, batch.data["chunk"].obs
        ((1, 3, 3), (1, 4), None)
        >>> print(batch.mask["chunk"])
        [[ True False False False]]
    """

    fields: Field | Iterable[Field]
    view: View | None = None

    def __post_init__(self) -> None:
        if not (names := as_fields(self.fields)):
            raise ValueError('fields needs at least one name, such as "obs".')
        object.__setattr__(self, "fields", tuple(sorted(set(names), key=repr)))
        if isinstance(self.view, Mapping):
            raise TypeError("Select takes one view. For a dict, put a Select into each entry.")
        expected = 'an NStep, a Sequence or None (several names go in a list: ["obs", "action"])'
        check_part("Select's view", self.view, View, expected)

    @property
    def name(self) -> str:
        return (self.view or AS_STORED).name

    @property
    def needs_episodes(self) -> bool:
        return (self.view or AS_STORED).needs_episodes

    @property
    def crosses_episodes(self) -> bool:
        return (self.view or AS_STORED).crosses_episodes

    def mistakes(self, example: PyTree) -> dict[str, str]:
        mistakes = (self.view or AS_STORED).mistakes(example)
        mistakes.pop("no next_obs", None)  # to select one that is missing raises
        return mistakes

    def reach(self, ring_length: int) -> tuple[int, int]:
        return (self.view or AS_STORED).reach(ring_length)

    def fold(self, window: Window, noise: Noise, ring_length: int) -> tuple[PyTree, Array]:
        data, mask = (self.view or AS_STORED).fold(window, noise, ring_length)
        user = f"Select of {self.view.name}" if self.view else "Select"
        return only(data, as_fields(self.fields), user), mask


@traced()
@dataclasses.dataclass(frozen=True)
class Leaves(View):
    """For the library's own reads: the step as stored, with the leaves of these full names."""

    names: frozenset[str]
    needs_episodes = False

    def reach(self, ring_length: int) -> tuple[int, int]:
        return 0, 0

    def fold(self, window: Window, noise: Noise, ring_length: int) -> tuple[PyTree, Array]:
        data, mask = AS_STORED.fold(window, noise, ring_length)
        return with_leaves(data, self.names), mask


Views = Mapping[Any, View | None]


@traced("members")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Several(View, Views):
    """It reads and compares as the dict that it was made from, but can be hashed."""

    names: tuple[Any, ...]
    members: tuple[View | None, ...]

    def __getitem__(self, name: Any) -> View | None:
        return dict(zip(self.names, self.members, strict=True))[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __hash__(self) -> int:
        return hash((self.names, self.members))

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)  # so that a pickle names nothing private

    @property
    def name(self) -> str:
        return max(self._views, key=lambda view: view.needs_episodes).name

    @property
    def needs_episodes(self) -> bool:
        return any(view.needs_episodes for view in self._views)

    @property
    def crosses_episodes(self) -> bool:
        return any(view.crosses_episodes for view in self._views)

    def mistakes(self, example: PyTree) -> dict[str, str]:
        return {kind: text for view in self._views for kind, text in view.mistakes(example).items()}

    def reach(self, ring_length: int) -> tuple[int, int]:
        before, after = zip(*(view.reach(ring_length) for view in self._views), strict=True)
        return max(before), max(after)

    def fold(self, window: Window, noise: Noise, ring_length: int) -> tuple[PyTree, PyTree]:
        data, masks = {}, {}
        # Each view gets the same random numbers, so that equal ones fold the same number of steps.
        copies = itertools.tee(noise.streams, len(self))
        for name, view, streams in zip(self.names, self._views, copies, strict=True):
            own = noise._replace(streams=streams)
            try:
                data[name], masks[name] = view.fold(window, own, ring_length)
            except ValueError as error:
                raise ValueError(f"In view[{name!r}]: {error}") from None
        return data, masks

    @property
    def _views(self) -> list[View]:
        return [member or AS_STORED for member in self.members]


def selects(view: View | None) -> bool:
    members = view.members if isinstance(view, Several) else [view]
    return any(isinstance(member, Select) for member in members)


def as_view(view: View | Views | None) -> View | None:
    """Check what a user gave as a view."""
    if not isinstance(view, Mapping):
        check_part("view", view, View, "an NStep, a Sequence, a Select, a dict of those, or None")
        return view
    if not view:
        raise ValueError("A dict of views needs an entry. For the step as stored, pass None.")
    for name, member in view.items():
        if isinstance(member, Mapping):
            raise TypeError(f"Dicts of views do not nest, but view[{name!r}] is one. Flatten it.")
        check_part(f"view[{name!r}]", member, View, "an NStep, a Sequence, a Select or None")
    try:
        names = tuple(sorted(view))
    except TypeError:
        raise TypeError(f"JAX must sort a dict's keys, and cannot sort {list(view)}.") from None
    return Several(names, tuple(view[name] for name in names))
