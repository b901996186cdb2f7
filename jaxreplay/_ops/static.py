"""Python values inside a state, which JAX passes through `jit` without tracing them."""

from typing import Any, Generic, TypeVar

T = TypeVar("T")

_KINDS: dict[Any, type] = {}


class Static(tuple[()], Generic[T]):
    """A named tuple without fields, whose type carries a hashable `value`.

    A state is thus named tuples of arrays throughout, which Flax, Orbax and pickle take as they
    are, and which JAX flattens without calling Python.
    """

    _fields = ()
    value: T

    def __repr__(self) -> str:
        return f"Static({self.value!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return static, (self.value,)


def static(value: T) -> Static[T]:
    if value not in _KINDS:
        _KINDS.setdefault(value, type("Static", (Static,), {"value": value}))
    return _KINDS[value]()
