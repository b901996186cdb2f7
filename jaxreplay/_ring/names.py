"""A leaf is known by its name, such as `step.obs['pixels']`, in errors and checkpoints alike.

Two names mean the same leaf if their keys are equal, so a field matches a key of that name. A name
is only ever parsed, and never run as code.
"""

import ast
import enum
import functools
import re
from collections.abc import Hashable, Iterable, Mapping, Set
from dataclasses import is_dataclass
from typing import Any

import jax
import numpy as np

from jaxreplay._ring.types import PyTree

Field = str | int  # what a user names leaves by; a number is a place in a tuple, or a key
Keys = tuple[Hashable, ...]

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ENTRY = re.compile(rf"""\.(?P<field>[^.\[]+)|\[(?P<key>(?:{_QUOTED}|[^\]'"])+)\]|(?P<rest>.+)""")
# Earlier releases saved NumPy's numbers and members of enums as these print.
_WRAPPED = re.compile(r"np\.\w+\((.*)\)|<flat index (\d+)>|np\.(True|False)_|<[^:]+: (.+)>")


def named_leaves(tree: PyTree, root: str = "step") -> dict[str, Any]:
    return {name_of(path, root): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def name_of(path: Iterable[object], root: str = "step") -> str:
    """JAX takes two dicts with equal keys for one structure, so equal keys must give one name."""
    return root + "".join(
        f"[{_plain(entry.key)!r}]" if isinstance(entry, jax.tree_util.DictKey) else str(entry)
        for entry in path
    )


@functools.lru_cache(4096)
def keys_of(name: str) -> Keys:
    """The fields and keys that follow the root. A key that is no literal stays its text."""
    _, *entries = _ENTRY.finditer(f".{name}")
    return tuple(entry["field"] or entry["rest"] or _literal(entry["key"]) for entry in entries)


def is_field(name: str, depth: int) -> bool:
    """Whether that one of its keys is the field of a class."""
    return bool(list(_ENTRY.finditer(f".{name}"))[1 + depth]["field"])


def as_fields(fields: object) -> tuple[Field, ...]:
    is_one = isinstance(fields, str | Mapping) or not isinstance(fields, Iterable)
    given: tuple[Any, ...] = (fields,) if is_one else tuple(fields)  # type: ignore[arg-type]
    if any(x is None or not isinstance(x, Hashable) or is_dataclass(x) for x in given):
        raise TypeError(f'fields must be a name or a list of names, as ["obs"]; got {fields!r}.')
    return tuple(map(_plain, given))


def matching(tree: PyTree, field: Field, user: str) -> set[str]:
    """The names of the leaves that `field` means. It raises if there are none.

    That is a field or a key at any depth, or else the start of a path that is joined by dots.
    A path may begin with `step.`, which keeps it from being read as a key.
    """
    dotted = {name: ".".join(map(str, keys_of(name))) for name in named_leaves(tree)}
    found = {name for name in dotted if _literal(repr(field)) in keys_of(name)}
    for start in f"{field}.", f"{field}.".removeprefix("step.") or ".":
        found = found or {name for name, text in dotted.items() if f"{text}.".startswith(start)}
    if not found:
        held = ", ".join(dotted.values()) or "one array, which has no name"
        raise ValueError(
            f"{user} names {field!r}, but there is only {held}. Give a field or a key of those, "
            "or the start of such a path."
        )
    return found


def only(tree: PyTree, fields: Iterable[Field], user: str) -> PyTree:
    """The tree with `None` for every part that holds no leaf of these fields."""
    return with_leaves(tree, set().union(*(matching(tree, field, user) for field in fields)))


def with_leaves(tree: PyTree, names: Set[str], root: str = "step") -> PyTree:
    """As `only`, for the names of leaves."""
    leaves = named_leaves(tree, root)
    if names.isdisjoint(leaves):
        return None
    if root in leaves:
        return tree
    return jax.tree.map_with_path(
        lambda path, child: with_leaves(child, names, name_of(path, root)),
        tree,
        is_leaf=lambda child: child is not tree,
    )


def _plain(key: Any) -> Any:
    if isinstance(key, enum.Enum):
        return key.value
    return key.item() if isinstance(key, np.generic) else key


def _literal(text: str) -> Hashable:
    if wrapped := _WRAPPED.fullmatch(text):
        text = next(filter(None, wrapped.groups()), "")
    try:
        hash(key := ast.literal_eval(text))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text
    return key
