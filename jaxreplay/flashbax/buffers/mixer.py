"""Joins the samples of several buffers into one."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxreplay._ring.names import named_leaves
from jaxreplay._ring.types import Array
from jaxreplay.flashbax._records import Replaceable, finder
from jaxreplay.flashbax._settings import whole_number

__all__ = ["BufferTypes", "Mixer", "SampleTypes", "StateTypes", "make_mixer"]
__getattr__ = finder(__name__)

BufferTypes = TypeVar("BufferTypes")
SampleTypes = TypeVar("SampleTypes")
StateTypes = TypeVar("StateTypes")


@dataclasses.dataclass(frozen=True)
class Mixer(Replaceable):
    sample: Callable[..., Any]
    can_sample: Callable[..., Array]


def make_mixer(buffers: Sequence[Any], sample_batch_size: int, proportions: Sequence[Any]) -> Mixer:
    """Returns a mixer, whose `sample(states, key)` has rows of each buffer in turn.

    Each buffer's share of the rows is rounded down, and the first buffer gets those left over.

    Examples:
        >>> import jaxreplay.flashbax as fbx
        >>> buffer = fbx.make_item_buffer(max_length=8, min_length=1, sample_batch_size=4)
        >>> states = [buffer.add(buffer.init(0), item) for item in (7, 9)]
        >>> mixer = fbx.make_mixer([buffer, buffer], sample_batch_size=4, proportions=[1, 3])
        >>> print(mixer.sample(states, jax.random.key(0)).experience)
        [7 9 9 9]
    """
    rows, parts = whole_number("sample_batch_size", sample_batch_size), list(proportions)
    if len(parts) != len(buffers):
        raise ValueError(
            f"Give one proportion for each of {len(buffers)} buffers, not {len(parts)}."
        )
    if not all(0 <= part < math.inf for part in parts) or not sum(parts):
        raise ValueError(f"proportions must be finite, at least 0 and not all 0; got {parts}.")
    shares = [int(part / sum(parts) * rows) for part in parts]
    shares[0] += rows - sum(shares)
    return Mixer(
        functools.partial(_sample, [buffer.sample for buffer in buffers], shares),
        functools.partial(_can_sample, [buffer.can_sample for buffer in buffers]),
    )


def _sample(
    calls: list[Callable[..., Any]], shares: list[int], states: Sequence[Any], key: Array
) -> Any:
    _check(states, len(calls))
    keys = jax.random.split(key, len(calls))
    samples = list(map(_rows, calls, states, keys, shares))
    for number, sample in enumerate(samples):
        if _row_shapes(sample) != _row_shapes(samples[0]):
            raise ValueError(
                f"Buffers 0 and {number} cannot be mixed, because their rows differ: "
                f"{_row_shapes(samples[0])} and {_row_shapes(sample)}. Mix buffers of one kind, "
                "with the same steps and sample_sequence_length."
            )
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *samples)


def _rows(call: Callable[..., Any], state: Any, key: Array, share: int) -> Any:
    """A buffer whose batch is smaller than its share draws several."""
    samples = [call(state, key)]
    for number in range(1, math.ceil(share / len(jax.tree.leaves(samples[0])[0]))):
        samples.append(call(state, jax.random.fold_in(key, number)))
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves)[:share], *samples)


def _can_sample(calls: list[Callable[..., Array]], states: Sequence[Any]) -> Array:
    _check(states, len(calls))
    return jnp.stack([call(state) for call, state in zip(calls, states, strict=True)]).all()


def _check(states: Any, count: int) -> None:
    is_list = isinstance(states, Sequence) and not hasattr(states, "_fields")
    if not is_list or len(states) != count:
        got = len(states) if is_list else f"a {type(states).__name__}"
        raise ValueError(
            f"This mixer needs a list of {count} states, one for each buffer; got {got}."
        )


def _row_shapes(sample: Any) -> dict[str, tuple[int, ...]]:
    return {name: leaf.shape[1:] for name, leaf in named_leaves(sample, "").items()}
