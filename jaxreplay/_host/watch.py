"""Spots the commonest mistakes in a host loop, which no check of shapes can.

Both show where an episode ends: its last `next_obs` is also the next step's `obs`. Either that is
the observation after the reset, or the next step is the filler of next-step autoreset.
"""

import zlib
from typing import Any

import jax
import numpy as np

from jaxreplay._ring.types import PyTree, Transition

_EVIDENCE = 3  # calls that show a mistake, with none that rule it out
_STUDIED = 4096  # steps from which it learns what is usual within an episode

_RESET = "next_obs is probably the observation after the reset: store the final observation instead"
_FILLER = (
    "the steps after them are probably the filler of next-step autoreset: skip those with "
    "add(step, where=~ended), where ended is from the step before"
)


class Watch:
    def __init__(self, example: PyTree, num_envs: int | None) -> None:
        self.envs = num_envs or 1
        self.evidence: dict[str, int] = {}  # for each mistake that is not ruled out
        if isinstance(example, Transition) and example.next_obs is not None:
            flags = [getattr(flag, "shape", None) for flag in example[4:6]]
            plain = all(isinstance(x.dtype, np.dtype) for x in jax.tree.leaves(example[:4]))
            if flags == [(), ()] and plain:
                self.evidence = {_RESET: 0, _FILLER: 0}
        self.studied, self.usual, self.pays_zero = 0, set[int](), False
        self.final: dict[int, tuple[int, bool]] = {}  # by environment: next_obs, and if truncated

    @property
    def studies(self) -> bool:
        return bool(self.evidence) and self.studied < _STUDIED

    def see(self, step: Transition, where: Any) -> str | None:
        """Take a step that has been checked. Returns a warning, at most once."""
        ends = np.count_nonzero(step.truncated) or (
            _FILLER in self.evidence and np.count_nonzero(step.terminated)
        )
        if not (ends or self.final or self.studies):
            return None
        obs, next_obs, reward = (self._rows(x) for x in (step.obs, step.next_obs, step.reward))
        terminated, truncated = (x.astype(bool).ravel() for x in self._rows(step[4:6]))
        taken = np.ones(self.envs, bool) if where is None else np.asarray(where, bool).ravel()
        verdicts: dict[str, list[bool]] = {_RESET: [], _FILLER: []}
        ended, followed = terminated | truncated, np.isin(np.arange(self.envs), list(self.final))
        for env in np.flatnonzero(taken & (ended | followed | self.studies)).tolist():
            before, after = _mark(obs, env), _mark(next_obs, env)
            unpaid = not any(x[env].any() for x in reward)
            if env in self.final:
                final, was_cut = self.final.pop(env)
                # An agent may really be where episodes start, if it has been there mid-episode.
                if final != before or final not in self.usual:
                    verdicts[_RESET] += [final == before] * was_cut
                    verdicts[_FILLER].append(final == before and unpaid and not ended[env])
            elif not ended[env] and self.studies:
                self.usual.add(after)
                self.pays_zero |= unpaid
            if ended[env] and after != before:
                self.final[env] = after, bool(truncated[env] and not terminated[env])
            self.studied += 1
        if where is not None and not taken.all():
            self.evidence.pop(_FILLER, None)
        return self._judge(verdicts)

    def _judge(self, verdicts: dict[str, list[bool]]) -> str | None:
        for mistake, shown in verdicts.items():
            if shown and mistake in self.evidence:
                self.evidence[mistake] += 1
                if not all(shown):
                    del self.evidence[mistake]
        if max(self.evidence.values(), default=0) < _EVIDENCE:
            return None
        # Filler has a reward of 0, which gives it away unless real steps have that too.
        is_filler = _FILLER in self.evidence and self.usual and not self.pays_zero
        causes, self.evidence = [_FILLER] if is_filler else list(self.evidence), {}
        return (
            "Episodes keep ending with a next_obs equal to the following step's obs, so "
            f"{'; or '.join(causes)}. jaxreplay.gymnasium.Collector gets this right."
        )

    def _rows(self, tree: PyTree) -> list[Any]:
        return [np.asarray(leaf).reshape(self.envs, -1) for leaf in jax.tree.leaves(tree)]


def _mark(leaves: list[Any], env: int) -> int:
    """A checksum of one environment's observation, the same for float64 as for float32."""
    rows = (x[env] if x.dtype == np.uint8 else x[env].astype(np.float32) for x in leaves)
    return zlib.crc32(b"".join(row.tobytes() for row in rows))
