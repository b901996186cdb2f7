"""`diagnose`: reads a buffer a block at a time, and says what is wrong with its data."""

import functools
import math
import operator
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from jaxreplay._buffer import stats
from jaxreplay._buffer.buffer import Buffer
from jaxreplay._buffer.reader import Reader, Spans
from jaxreplay._buffer.sharded import Sharded
from jaxreplay._diagnose import faults, fingerprints
from jaxreplay._diagnose.fingerprints import Fingerprints
from jaxreplay._ops.dtypes import HostArray
from jaxreplay._ring import checks
from jaxreplay._ring.state import State
from jaxreplay._views.base import BROADCASTS

_BLOCK_STEPS, _BLOCK_BYTES = 4096, 2**22  # the most that is read at a time
_SPAN = 2**16  # steps that are judged together


def diagnose(buffer: Buffer | Sharded, state: State) -> list[str]:
    """Look for mistakes in what a buffer holds. Call it outside `jit`.

    It finds observations that are reused, stuck or swapped, shuffled steps, inverted flags, reset
    observations stored as `next_obs`, the filler steps of autoreset, gaps that no flag marks,
    values that are not finite, rewards shaped unlike their discounts, steps of which none can be
    drawn, and a storage that holds less than its capacity. It reads every step, a few megabytes
    at a time, and shows its progress on stderr if that takes long.

    Args:
        buffer: The `Buffer` or `Sharded` that made the state.
        state: Its state, or a stack of states from `vmap`.

    Returns:
        A sentence for each fault, with its cause and its fix. It is empty for sound data.

    Examples:
        >>> buffer = jxr.Buffer(4)
        >>> jxr.diagnose(buffer, buffer.extend(buffer.init(0.0), np.array([1.0, np.nan])))
        ['step holds values that are not finite, as at position 1 of environment 0. ...']
    """
    checks.instance("state", state, State, "this buffer's state")
    if isinstance(state.ring.head, jax.core.Tracer):
        raise TypeError(
            "diagnose returns sentences, so call it outside jit and vmap, on the state or the "
            "stack of states that they return. summary and inspect also work inside."
        )
    if state.ring.head.ndim > 1:
        return [
            f"State {number} of the stack: {sentence}"
            for number in range(len(state.ring.head))
            for sentence in diagnose(buffer, jax.tree.map(operator.itemgetter(number), state))
        ]
    return Examiner(Reader.of(buffer, state)).everything()


class Examiner:
    def __init__(self, reader: Reader) -> None:
        self.reader, self.parts = reader, (parts := reader.parts)
        looks_around = parts.view is not None and parts.view.reach(parts.length) != (0, 0)
        self.reads_across = looks_around or parts.hindsight is not None or parts.track_episodes

    def everything(self) -> list[str]:
        example, view = self.reader.spec.step, self.parts.view
        found = self.faults(self._stretches()) if fingerprints.can_be_faulty(example) else {}
        shapes = view.mistakes(example).get(BROADCASTS) if view else None
        return [*filter(None, [*found.values(), shapes, self.shortfall(), self.why_no_draw()])]

    def blocks(
        self, spans: Spans, most: float = math.inf, label: str | None = None
    ) -> Iterator[Fingerprints]:
        spec = self.reader.spec
        rows = self.reader.rows_for(spec.step_bytes, _BLOCK_BYTES, _BLOCK_STEPS)
        reduce = functools.partial(fingerprints.computed, spec)
        return self.reader.blocks(spans, rows, None, most=most, reduce=reduce, label=label)

    def faults(self, spans: Iterable[Fingerprints]) -> dict[str, str]:
        """A sentence for each kind of fault in these steps."""
        found: dict[str, str] = {}
        for span in (x for x in spans if len(x.env)):  # another thread may have popped them all
            new = faults.boundaries(span, self.reads_across) | faults.nonfinite(span)
            found |= {kind: sentence for kind, sentence in new.items() if kind not in found}
        if found.keys() & faults.CERTAIN:
            found.pop(faults.UNCERTAIN, None)
        return found

    def shortfall(self) -> str | None:
        """Why the buffer holds less than its capacity, if its storage has run out of room."""
        if not self.parts.storage.can_evict:
            return None
        figures = self.reader.get(stats.crowding)
        return self.parts.storage.explain(figures, self.parts.length)

    def why_no_draw(self) -> str | None:
        """Why nothing can be drawn, if steps are held."""
        parts, held = self.parts, self.reader.held().counts
        if not held.any() or self.reader.get(stats.has_mass):
            return None
        if held.max() <= parts.delay:
            cause = (
                f"delay={parts.delay} withholds each ring's newest {parts.delay} steps, and no "
                "ring holds more. Add more steps, or lower the delay."
            )
        elif self.reader.get(stats.can_sample, 1):
            cause = "every priority is 0. Give the sampler an epsilon above 0."
        else:
            cause = parts.sampler.waits_for(parts.starts, parts.length)
        return f"None of the {held.sum():,} steps held can be drawn, because {cause}"

    def _stretches(self) -> Iterator[Fingerprints]:
        """All steps, in stretches that are judged together. Each repeats the block before it."""
        oldest = (held := self.reader.held()).first
        blocks: list[Fingerprints] = []
        for block in self.blocks(held, label="diagnose"):
            if len(blocks) > 1 and (len(blocks) - 1) * len(block.env) >= _SPAN:
                yield in_order(blocks, oldest)
                del blocks[:-1]
            blocks.append(block)
        if blocks:
            yield in_order(blocks, oldest)


def in_order(blocks: list[Fingerprints], oldest: HostArray) -> Fingerprints:
    """Ring after ring, oldest first. Of a step that was read twice, the later reading counts."""
    unplaced = (block._replace(position=None) for block in reversed(blocks))
    steps = jax.tree.map(lambda *x: np.concatenate(x), *unplaced)
    steps = selected(steps, steps.env >= 0)
    steps = steps._replace(position=steps.serial - oldest[steps.env])
    _, order = np.unique(steps.env.astype(np.int64) << 32 | steps.position, return_index=True)
    return selected(steps, order)


def selected(steps: Fingerprints, rows: HostArray) -> Fingerprints:
    return jax.tree.map(operator.itemgetter(rows), steps)
