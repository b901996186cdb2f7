"""Mistakes that a loop or a loader makes at every step, and not only where episodes end.

They show when each step is compared with the one after it in its ring. Most are judged among only
the steps that do not join the next, so they are found even if just one actor or dataset has them.
"""

from collections.abc import Callable

import numpy as np

from jaxreplay._diagnose.fingerprints import Fingerprints, Links
from jaxreplay._ops.dtypes import HostArray

_ROUNDING = 2**-21  # a few of float32's last bits


class Neighbours:
    """`rows` are those that another row follows. The flags have an entry for each of them.

    A step *joins* the next one if its `next_obs` is that one's `obs`. XLA may compute one
    observation twice and round it differently, so being close is enough. A step *breaks* if the
    two are clearly apart. Noise may lie in between.
    """

    def __init__(self, steps: Fingerprints, links: Links) -> None:
        self.links = links = links._replace(
            sketch=_tame(links.sketch), next_sketch=_tame(links.next_sketch)
        )
        self.rows = rows = np.flatnonzero((np.diff(steps.env) == 0) & (np.diff(steps.serial) == 1))
        self.is_end = (links.terminated | links.truncated)[rows]
        # Each of a sketch's numbers has its own usual change, which no outlier can move. So one
        # large value, or a leaf in large units, does not make all else look close.
        change = np.abs(links.next_sketch - links.sketch)
        self.stride = np.array([np.median(x[x > 0]) if x.any() else 0 for x in change.T])
        self.joins = self.leads_to(rows, rows + 1)
        self.breaks = ~self.leads_to(rows, rows + 1, within=0.1)

    def leads_to(self, rows: HostArray, others: HostArray, within: float = 0.001) -> HostArray:
        """Whether the `next_obs` of `rows` is the `obs` of `others`, within a share of a stride."""
        links = self.links
        after, before = links.next_sketch[rows], links.sketch[others]
        off = np.abs(after - before)
        is_close = (off <= np.maximum(within * self.stride, _ROUNDING * np.abs(after))).all(1)
        return (links.next_obs[rows] == links.obs[others]) | (is_close & self.stride.any())

    def distance(self, rows: HostArray, others: HostArray) -> HostArray:
        """From the `next_obs` of `rows` to the `obs` of `others`, in strides."""
        off = np.abs(self.links.next_sketch[rows] - self.links.sketch[others])
        return (off[:, self.stride > 0] / self.stride[self.stride > 0]).sum(1)

    def by_chance(self, rows: HostArray) -> HostArray:
        """The `distance` from these rows to any rows."""
        return self.distance(rows, np.random.default_rng(0).permutation(rows))


def _tame(sketch: HostArray) -> HostArray:
    return np.nan_to_num(sketch, posinf=0, neginf=0).astype(float)


_ENOUGH = 12  # steps that show a mistake; fewer may do so by chance


def loop_mistake(near: Neighbours, reads_across: bool) -> dict[str, str]:
    """At most one sentence, since any of these mistakes would look like several others."""
    rows = near.rows[~near.is_end]
    if leaf := _leaf_that(_is_reused, near, rows):
        return {
            "reused": f"{leaf} equals next_{leaf} step after step, although it changes between "
            "steps. Unless one variable was given for both, the environment probably reuses its "
            "array, so its step overwrites the obs that you kept. Copy each observation as it "
            "arrives, as with np.array(obs)."
        }
    if leaf := _leaf_that(_is_stuck, near, rows):
        return {
            "stuck": f"{leaf} stays the same step after step, while next_{leaf} moves on. The "
            "loop probably lacks obs = next_obs after each step."
        }
    if _is_swapped(near, rows):
        return {
            "swapped": "Steps lead backwards: a step's obs is the following step's next_obs. So "
            "obs and next_obs are probably swapped, or the rows are in reverse order. A "
            "Transition's fields are obs, action, reward, next_obs, terminated and truncated."
        }
    if _is_doubled(near, rows):
        return {
            "doubled": "Step after step is followed by a copy of itself, so the loop probably adds "
            "each one twice. Add it once."
        }
    for flag in ("terminated", "truncated")[: 1 + reads_across]:
        if _is_inverted(near, getattr(near.links, flag)[near.rows]):
            return {
                "inverted": f"{flag} is true on most steps, although their episodes go on. It "
                "probably holds a mask or a discount, which is 1 until the end, so no value is "
                f"learned beyond one step. Store its opposite, as with {flag}=(mask == 0)."
            }
    if _lingers(near):
        return {
            "lingering": "terminated stays true over several steps that lead to each other, so "
            "each counts as an episode. If the loop goes on without a reset, add that. If the flag "
            "marks success, keep it in extras, and flag only an episode's last step."
        }
    if _is_rescaled(near, rows):
        return {
            "rescaled": "obs and next_obs have very different scales, so only one of them is "
            "probably divided or normalised. Treat both alike, best after they are drawn."
        }
    if reads_across and _is_shuffled(near, rows):
        return {
            "shuffled": "The steps are not in order: most have a next_obs that is not the "
            "following step's obs, although no flag ends the episode. Returns, sequences and goals "
            "so join unrelated steps. The rows were probably shuffled, or several environments "
            "share a ring. Add each episode in order, and give each environment its own ring."
        }
    return {}


def _leaf_that(shows: Callable[..., bool], near: Neighbours, rows: HostArray) -> str:
    """The name of the first leaf that shows a mistake, or "obs" if all do. It is empty for none."""
    links = near.links
    # An episode's last observation often takes another way into the buffer.
    rows = rows[~(links.terminated | links.truncated)[rows + 1]]
    found = [
        name
        for name, (obs, next_obs) in links.hashes.items()
        if shows(obs[rows], next_obs[rows], obs[rows + 1], next_obs[rows + 1])
    ]
    return "obs" if len(found) == len(links.hashes) else next(iter(found), "")


def _is_reused(
    obs: HostArray, next_obs: HostArray, then_obs: HostArray, then_next_obs: HostArray
) -> bool:
    return _explains((obs == next_obs) & (then_obs == then_next_obs), next_obs != then_obs, 0.95)


def _is_stuck(
    obs: HostArray, next_obs: HostArray, then_obs: HostArray, then_next_obs: HostArray
) -> bool:
    return _explains(obs == then_obs, (next_obs != then_obs) & (next_obs != then_next_obs), 0.95)


def _is_swapped(near: Neighbours, rows: HostArray) -> bool:
    return _explains(near.leads_to(rows + 1, rows), ~near.joins[~near.is_end], 0.8)


def _explains(sign: HostArray, is_wrong: HostArray, share: float) -> bool:
    """The signs must come in runs. A reset without a flag, or a new goal, makes single ones."""
    shown = sign & is_wrong
    runs = np.sum(shown[1:] & shown[:-1])
    return bool(shown.sum() >= max(share * is_wrong.sum(), _ENOUGH) and runs >= shown.sum() / 5)


def _is_doubled(near: Neighbours, rows: HostArray) -> bool:
    obs, next_obs = near.links.obs, near.links.next_obs
    breaks = near.breaks[~near.is_end]
    is_copy = breaks & (obs[rows] == obs[rows + 1]) & (next_obs[rows] == next_obs[rows + 1])
    # Copies take turns with steps that join. A next_obs that is never set makes none that do.
    return bool(is_copy.sum() >= max(0.9 * breaks.sum(), _ENOUGH) and breaks.mean() < 0.75)


def _is_rescaled(near: Neighbours, rows: HostArray) -> bool:
    """These should be the very same observations, so noise widens both alike."""
    if near.breaks[~near.is_end].sum() < max(0.9 * len(rows), 2 * _ENOUGH):
        return False
    after, before = near.links.next_sketch[rows], near.links.sketch[rows + 1]
    spreads = np.stack([np.ptp(np.quantile(x, [0.25, 0.75], 0), 0) for x in (after, before)])
    least, most = np.sort(spreads[:, spreads.all(0)], 0)
    return bool(np.sum(most > 4 * least) > len(most) / 3)


def _lingers(near: Neighbours) -> bool:
    """Short episodes also end in a row, but a reset changes as much as chance does."""
    flag, links = near.links.terminated, near.links
    moves = (links.obs != links.next_obs)[near.rows]
    rows = near.rows[flag[near.rows] & flag[near.rows + 1] & near.joins & moves]
    if flag.mean() > 0.9:  # one step is all that these episodes have
        return False
    return _is_mostly_less(near.distance(rows, rows), near.by_chance(rows))


def _is_inverted(near: Neighbours, flag: HostArray) -> bool:
    """Episodes of one step also have a flag on most steps, but those lead to a fresh start."""
    rows, joins = near.rows[flag], near.joins[flag]
    goes_on = joins & (near.links.obs != near.links.next_obs)[rows]
    if goes_on.sum() < max(0.3 * len(rows), _ENOUGH) or flag.mean() < 0.6 or joins.mean() < 0.75:
        return False
    if flag.all():
        return bool(near.breaks.any())
    is_smooth = _is_mostly_less(near.distance(rows, rows), near.by_chance(rows))
    return is_smooth or bool(near.breaks[~flag].mean() > 0.5)


def _is_shuffled(near: Neighbours, rows: HostArray) -> bool:
    """Noise also parts a step from the next, but by no more than it parts the step's own ends."""
    breaks, links = near.breaks[~near.is_end], near.links
    if breaks.sum() < max(len(rows) / 2, 2 * _ENOUGH):
        return False
    off = near.distance(rows, rows + 1)
    if np.median(off) <= np.median(near.by_chance(rows)) / 2:
        return False
    # Where any step changes everything, only the very observations tell: they turn up elsewhere.
    obs, next_obs = links.obs, links.next_obs
    elsewhere = np.isin(next_obs[rows], obs) & breaks & (obs != next_obs)[rows]
    repeated = len(obs) - len(np.unique(obs))
    is_misplaced = bool(elsewhere.sum() > 8 * repeated + 2 * _ENOUGH)
    return is_misplaced or _is_mostly_less(near.distance(rows, rows), off)


def _is_mostly_less(these: HostArray, those: HostArray) -> bool:
    return bool(np.sum(these < those) > 1.5 * np.sum(these > those) + 2 * _ENOUGH)
