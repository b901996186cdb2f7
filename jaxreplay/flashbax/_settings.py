"""Checks the arguments of the factories, and names them as flashbax does."""

import numbers
from typing import Any, NamedTuple

import jax

import jaxreplay as jxr


class Settings(NamedTuple):
    envs: int
    length: int  # of a ring
    least: int  # steps in a ring, for `can_sample`
    rows: int  # of a sample
    span: int  # steps in an item
    period: int = 1


def for_sequences(
    envs: Any, rows: Any, span: Any, period: Any, least: Any, max_size: Any, length: Any
) -> Settings:
    envs, span = whole_number("add_batch_size", envs), whole_number("sample_sequence_length", span)
    if (max_size is None) == (length is None):
        raise ValueError("Give either max_size or max_length_time_axis, and not both.")
    if max_size is None:
        limit, length = "max_length_time_axis", whole_number("max_length_time_axis", length)
    else:
        limit, length = "max_size // add_batch_size", whole_number("max_size", max_size) // envs
    least = whole_number("min_length_time_axis", least, 0)
    _at_most("sample_sequence_length", span, limit, length)
    _at_most("min_length_time_axis", least, limit, length)
    rows, period = whole_number("sample_batch_size", rows), whole_number("period", period)
    return Settings(envs, length, max(least, span), rows, span, period)


def for_pairs(size: Any, least: Any, rows: Any, batch: Any) -> Settings:
    envs = 1 if batch is None else whole_number("add_batch_size", batch)
    items = for_items(size, least, rows)
    length, least = items.length // envs, whole_number("min_length", least, 0) // envs + 1
    _at_most("A pair of steps", 2, "max_length // add_batch_size", length)
    _at_most("min_length // add_batch_size + 1", least, "max_length // add_batch_size", length)
    return Settings(envs, length, max(least, 2), items.rows, 2)


def for_items(size: Any, least: Any, rows: Any) -> Settings:
    size, least = whole_number("max_length", size), whole_number("min_length", least, 0)
    rows = whole_number("sample_batch_size", rows)
    _at_most("sample_batch_size", rows, "max_length", size)
    _at_most("min_length", least, "max_length", size)
    return Settings(1, size, max(least, 1), rows, 1)


def buffer_for(envs: Any, length: Any, span: int = 1, exponent: Any = None) -> jxr.Buffer:
    """An item is known by its first step, which is withheld until its last has come."""
    envs, length = (
        whole_number("add_batch_size", envs),
        whole_number("max_length_time_axis", length),
    )
    # A priority of 0 must stay 0, which an exponent of 0 would turn into 1.
    sampler = None if exponent is None else jxr.Prioritized(exponent or 1.0, epsilon=0.0)
    return jxr.Buffer(envs * length, envs, sampler=sampler, view=view_of(span), delay=span - 1)


def view_of(span: int) -> jxr.Sequence | None:
    return jxr.Sequence(span, cross_episodes=True) if span > 1 else None


def checked_exponent(value: Any) -> float:
    if not isinstance(value, numbers.Real | jax.Array) or not 0 <= value <= 1:  # type: ignore[operator]
        raise ValueError(f"priority_exponent must be between 0 and 1, got {value!r}.")
    return float(value)


def checked_span(value: Any, length: int) -> int:
    """The length of sequences that are read from rings of some `length`."""
    span = whole_number("sample_sequence_length", value)
    if span > length:
        raise ValueError(
            f"A sequence of {span} steps is longer than this state's time axis of {length}. Lower "
            "sample_sequence_length."
        )
    return span


def whole_number(name: str, value: Any, least: int = 1) -> int:
    is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if not (is_number and least <= value < 2**31 and value == int(value)):
        raise ValueError(f"{name} must be a whole number from {least} to 2**31, got {value!r}.")
    return int(value)


def _at_most(name: str, value: int, limit: str, most: int) -> None:
    if value > most:
        raise ValueError(f"{name} ({value}) must be at most {limit} ({most}). Raise the latter.")
