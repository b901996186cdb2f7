import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxreplay._ops.noise import Noise
from jaxreplay._ring.checks import amounts, flags
from jaxreplay._ring.ring import Window
from jaxreplay._ring.settings import (
    check_choice,
    check_part,
    check_range,
    settle_whole_numbers,
    traced,
)
from jaxreplay._ring.types import Array, PyTree, Scalar
from jaxreplay._views.base import View
from jaxreplay._views.nstep import NStep


@traced("each")
@dataclasses.dataclass(frozen=True)
class Sequence(View):
    """Consecutive steps: leaves and the mask are `[batch, burn_in + length, ...]`.

    The drawn step is at position `burn_in`. Positions outside its episode are masked and repeat
    the nearest real step, so position 0 always holds a usable stored recurrent state.

    Attributes:
        length: Steps from the drawn one on.
        burn_in: Steps before the drawn one.
        each: An `NStep` to apply at every position. It reads on past the sequence's end.
        cross_episodes: Run through episode ends, so that only what the ring does not hold is
            masked. Steps may then be any pytree, unless `each` is set.

    Examples:
        >>> step = jxr.Transition(0.0, 0, 1.0, 0.0, False, False)
        >>> replay = jxr.Stateful(jxr.Buffer(4, view=jxr.Sequence(3)), step)
        >>> replay.add(step)
        >>> replay.add(step._replace(action=1, terminated=True))
        >>> batch = replay.read(replay.locate(0))
        >>> print(batch.data.action, batch.mask)
        [0 1 1] [ True  True False]
    """

    length: int
    burn_in: int = 0
    each: NStep | None = None
    cross_episodes: bool = False

    def __post_init__(self) -> None:
        settle_whole_numbers(self, length=1, burn_in=0)
        check_part("each", self.each, NStep, "an NStep or None")
        check_choice("cross_episodes", self.cross_episodes, True, False)

    @property
    def needs_episodes(self) -> bool:
        return not self.cross_episodes or self.each is not None

    @property
    def crosses_episodes(self) -> bool:
        return self.cross_episodes

    @property
    def reads_whole_steps(self) -> bool:
        return self.each is None

    def reach(self, ring_length: int) -> tuple[int, int]:
        if self.burn_in + self.length > ring_length:
            raise ValueError(
                f"A window of burn_in + length = {self.burn_in + self.length} steps is longer "
                f"than each environment's ring of {ring_length}. Raise the capacity, which is "
                "shared by all environments, or shorten the sequence."
            )
        beyond = 0 if self.each is None else self.each.reach(ring_length)[1]
        return self.burn_in, self.length - 1 + beyond

    def mistakes(self, example: PyTree) -> dict[str, str]:
        return {} if self.each is None else self.each.mistakes(example)

    def fold(self, window: Window, noise: Noise, ring_length: int) -> tuple[PyTree, Array]:
        before, after = window.held if self.cross_episodes else window.extent(0)
        wanted = jnp.arange(-self.burn_in, self.length, dtype=jnp.int32)
        # Without a burn-in, `before` goes unused, which saves two reads of the episode tables.
        real = jnp.clip(wanted, -before if self.burn_in else 0, after)
        limit = 1 if self.each is None else self.each.limit(noise)

        def read(offset: Array) -> PyTree:
            if self.each is None:
                return window.read(offset)
            return self.each.fold_at(offset, window, limit, ring_length)

        return jax.vmap(read)(real), real == wanted


def sequence_priority(errors: ArrayLike, mask: ArrayLike, eta: Scalar = 0.9) -> Array:
    """R2D2's priority for a sequence (Kapturowski et al. 2019).

        eta * max(|errors|) + (1 - eta) * mean(|errors|)

    Args:
        errors: `[batch, time]`. Only the last axis is reduced, so more may come before it. With
            an axis of agents after time, reshape the errors and the mask to `[batch, -1]`.
        mask: `[batch, time]`, the positions that count. A row with none gets 0.
        eta: From 0 (the mean) to 1 (the largest).

    Returns:
        `[batch]`, for `update_priorities`.

    Examples:
        >>> print(jxr.sequence_priority([[1.0, -3.0, 9.0]], mask=[[1, 1, 0]], eta=0.5))
        [2.5]
    """
    check_range("eta", eta, 1)
    errors, mask = jnp.array(amounts(errors)), jnp.array(flags(mask, "mask")).astype(bool)
    if errors.shape != mask.shape or not errors.ndim:
        raise ValueError(
            f"errors and mask must both be [batch, time], got {errors.shape} and {mask.shape}. "
            "If the errors leave out the burn-in, pass batch.mask[:, burn_in:]."
        )
    errors = jnp.where(mask, jnp.abs(errors.astype(float)), 0)
    mean = errors.sum(-1) / jnp.maximum(mask.sum(-1, dtype=errors.dtype), 1)
    eta = jnp.asarray(eta, errors.dtype)
    return eta * errors.max(-1) + (1 - eta) * mean
