import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxreplay._ops.arrays import expand
from jaxreplay._ops.dtypes import MOST, rounded_up
from jaxreplay._ops.noise import Noise
from jaxreplay._ring.ring import Window
from jaxreplay._ring.settings import check_choice, check_range, settle_whole_numbers, traced
from jaxreplay._ring.types import Array, NStepTransition, PyTree, Scalar, is_one_number
from jaxreplay._views.base import BROADCASTS, View


@traced("gamma", "horizon")
@dataclasses.dataclass(frozen=True)
class NStep(View):
    """N-step returns, as an `NStepTransition`.

    With m the smaller of n and the steps that the episode has left:

        reward = sum(gamma**k * rewards[k] for k in range(m))
        discount = gamma**m * (1 - terminated)

    `discount` is shaped like `terminated`, and a single reward must be too. If steps have no
    `next_obs`, the result has none, and nothing can be bootstrapped.

    Attributes:
        n: With at least the episode's length, `reward` is the Monte Carlo return.
        gamma: The discount per step, from 0 to 1.
        random: Draw each row's n uniformly from 1..n.
        horizon: Takes the place of n where it is smaller. Unlike n it may be traced, so it can
            follow a schedule. A fraction is rounded down.

    Examples:
        >>> step = jxr.Transition(0.0, 0, 1.0, 0.0, False, False)
        >>> replay = jxr.Stateful(jxr.Buffer(4, view=jxr.NStep(3, gamma=0.5)), step)
        >>> for _ in range(3):
        ...     replay.add(step)
        >>> data = replay.read(replay.locate(0)).data
        >>> print(data.reward, data.discount)
        1.75 0.125
    """

    n: int
    gamma: Scalar
    random: bool = False
    horizon: Scalar | None = None

    def __post_init__(self) -> None:
        check_choice("random", self.random, True, False)
        settle_whole_numbers(self, MOST if self.random else math.inf, n=1)
        check_range("gamma", self.gamma, 1)
        if self.horizon is not None:
            check_range("horizon", self.horizon, low=1)

    def reach(self, ring_length: int) -> tuple[int, int]:
        return 0, min(self.n, ring_length) - 1

    def mistakes(self, example: PyTree) -> dict[str, str]:
        found, reward, flag = {}, example.reward, example.terminated
        if is_one_number(reward) and reward.shape != flag.shape:
            shapes = (", ".join(["batch", *map(str, x.shape)]) for x in (reward, flag))
            found[BROADCASTS] = (
                "NStep gives rewards [{}] and discounts [{}], so reward + discount * value can "
                "broadcast to [batch, batch] without an error. Squeeze the axis of length 1 in "
                "the example and in the steps, or give it to the reward and both flags. A "
                "checkpoint loads with either example."
            ).format(*shapes)
        if example.next_obs is None:
            found["no next_obs"] = (
                "The example's next_obs is None, so NStep returns none, and nothing can be "
                "bootstrapped from its returns. Store next_obs; under Compact it takes almost no "
                "room. If you want only the sum of rewards, ignore this."
            )
        return found

    def fold(self, window: Window, noise: Noise, ring_length: int) -> tuple[NStepTransition, Array]:
        return self.fold_at(0, window, self.limit(noise), ring_length), jnp.bool_(True)

    def limit(self, noise: Noise) -> Array | int:
        """The most steps that this row folds."""
        n: Array | int = min(self.n, MOST)
        if self.horizon is not None:
            n = jnp.clip(rounded_up(jnp.floor(self.horizon)), 1, n)
        return noise.below(n) + 1 if self.random else n

    def fold_at(
        self, start: Array | int, window: Window, limit: Array | int, ring_length: int
    ) -> NStepTransition:
        most = min(self.n, ring_length)
        steps = jnp.minimum(window.extent(start)[1] + 1, limit)
        ahead = jnp.arange(most, dtype=jnp.int32)
        first, last = window.read(start), window.read(start + steps - 1)
        rewards = jax.vmap(window.read)(start + ahead).reward

        wide = any(x.dtype == jnp.float64 for x in jax.tree.leaves(rewards))
        gamma = jnp.asarray(self.gamma, jnp.float64 if wide else jnp.float32)
        powers = gamma ** jnp.arange(most + 1, dtype=gamma.dtype)

        def discounted_sum(reward: Array) -> Array:
            terms = reward.astype(gamma.dtype) * expand(powers[:-1], reward)
            return jnp.where(expand(ahead < steps, reward), terms, 0).sum(0).astype(reward.dtype)

        return NStepTransition(
            obs=first.obs,
            action=first.action,
            reward=jax.tree.map(discounted_sum, rewards),
            next_obs=last.next_obs,
            discount=jnp.where(last.terminated, 0, powers[steps]),
            steps=steps,
            extras=first.extras,
        )
