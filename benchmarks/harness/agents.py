"""Replay at the sizes of public agents, and the cycle that every contender runs at those sizes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from harness.timing import Run, absorbed, compiled
from harness.workload import Workload

Step = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Agent(Workload):
    """A cycle adds `adds` steps to each ring. Then, `draws` times, it samples and updates."""

    form: Literal["trajectory", "flat", "item"] = "trajectory"  # which buffer of flashbax it uses
    obs: jax.ShapeDtypeStruct = jax.ShapeDtypeStruct((4,), np.float32)  # noqa: RUF009 (frozen)
    observations: int = 2  # leaves of that shape, beside an integer action and a flag
    floats: int = 4  # more leaves, of one float each
    actions: int = 0  # floats in an action, in place of the integer
    team: int = 0  # agents; each has leaves of its own, as in JaxMARL, in place of those above
    item: tuple[int, ...] = ()  # axes before those of every leaf, for whole episodes as items
    span: int = 1  # steps in a row of a batch
    period: int = 1  # steps between the starts of such rows
    prioritized: bool = False

    def steps(self, count: int | None = None) -> Step:
        """NumPy leaves `[cycles, envs, adds, ...]`, in the order of axes that flashbax takes."""
        rng, lead = np.random.default_rng(0), (count or self.cycles, self.envs, self.adds)
        lead += self.item

        def observation() -> Any:
            if self.obs.dtype == np.uint8:
                return rng.integers(0, 256, lead + self.obs.shape, np.uint8)
            return rng.standard_normal(lead + self.obs.shape, np.float32)

        if self.team:
            return self._of_team(rng, lead)
        floats = ("reward", "discount", "value", "log_prob")[: self.floats]
        steps = {
            **{name: observation() for name in ("obs", "next_obs")[: self.observations]},
            **{name: rng.standard_normal(lead, np.float32) for name in floats},
            "action": rng.integers(0, 6, lead, np.int32),
            "done": rng.random(lead) < 1 / self.episode,
        }
        if self.actions:
            steps["action"] = rng.standard_normal((*lead, self.actions), np.float32)
        return steps

    def _of_team(self, rng: np.random.Generator, lead: tuple[int, ...]) -> Step:
        """Five leaves for each agent, and three for the whole team."""

        def member(width: int) -> Step:
            return {
                "obs": rng.standard_normal((*lead, width), np.float32),
                "reward": rng.standard_normal(lead, np.float32),
                "done": rng.random(lead) < 1 / self.episode,
            }

        def choice() -> Step:
            allowed = rng.integers(0, 2, (*lead, 5), np.int32)
            return {"action": rng.integers(0, 5, lead, np.int32), "allowed": allowed}

        (width,) = self.obs.shape
        members = [member(width + self.team) | choice() for _ in range(self.team)]
        return member(width * self.team) | {"agents": members}

    def example(self) -> Step:
        return jax.tree.map(lambda x: x[0, 0, 0], self.steps(1))


class Sample(NamedTuple):
    batch: Any  # all that the library returned, and the weights
    reward: jax.Array  # [batch, ...]
    index: Any = None
    weight: jax.Array | None = None


class AgentCalls(NamedTuple):
    """A library's calls."""

    add: Callable[[Any, Step], Any]  # of leaves `[envs, adds, ...]`
    sample: Callable[[Any, jax.Array], Sample]
    update: Callable[[Any, Any, jax.Array], Any] | None = None
    can_sample: Callable[[Any], jax.Array] | None = None


def run_of(work: Agent, state: Any, calls: AgentCalls) -> Run:
    """Fills an empty state through `add`, and compiles the agent's cycle on it."""

    def learn(state: Any, key: jax.Array) -> tuple[Any, Any]:
        drawn = calls.sample(state, key)
        if calls.update:
            errors = jnp.abs(drawn.reward).mean(1) * drawn.weight + 1e-6
            state = calls.update(state, drawn.index, errors)
        return state, drawn.batch

    def turn(carry: Any, key: jax.Array) -> tuple[Any, None]:
        state, batch = learn(carry[0], key)
        return (state, absorbed(carry[1], batch)), None

    def turns(carry: Any, key: jax.Array) -> Any:
        if work.draws == 1:
            return turn(carry, key)[0]
        return jax.lax.scan(turn, carry, jax.random.split(key, work.draws))[0]

    def cycle(carry: Any, steps: Step, key: jax.Array) -> tuple[Any, None]:
        state, total = calls.add(carry[0], steps), carry[1]
        if not work.guard:
            return turns((state, total), key), None
        assert calls.can_sample and not calls.update, "the guarded branch only reads the state"
        ready = calls.can_sample(state)
        total = jax.lax.cond(ready, lambda: turns((state, total), key)[1], lambda: total)
        return (state, total), None

    state = _filled(work, state, calls.add)
    total = jax.tree.map(jnp.zeros_like, jax.eval_shape(learn, state, jax.random.key(0))[1])
    return compiled(work, (state, total), cycle, sum(x.nbytes for x in jax.tree.leaves(total)))


def _filled(work: Agent, state: Any, add: Callable[[Any, Step], Any]) -> Any:
    @functools.partial(jax.jit, donate_argnums=0)
    def fill(state: Any, steps: Step) -> Any:
        return jax.lax.scan(lambda state, x: (add(state, x), None), state, steps)[0]

    steps = jax.device_put(work.steps())
    each = work.envs * work.cycles * work.adds
    for _ in range((work.held or work.capacity) // each + 1):
        state = fill(state, steps)
    return state
