"""Judges fingerprints. Each function returns sentences, by the kind of fault that they name.

In sound data, a step *joins* the next one, whose `obs` is its `next_obs`, unless an episode ends
between them. But an end that joins proves nothing alone: a game goes on after a lost life, a task
may be cut into episodes with no reset, and an agent may stand where episodes start. So there must
also be a sign of a reset inside a step: in the episode's last one, or in the one after it.
"""

import numpy as np

from jaxreplay._diagnose.fingerprints import Fingerprints
from jaxreplay._diagnose.loops import Neighbours, loop_mistake
from jaxreplay._ops.dtypes import HostArray

_ENOUGH = 3  # ends that show a mistake; fewer may do so by chance
_LIVES = 6  # a ring with this many terminations and no clean end is not just losing lives

_RESET, _FILLER = CERTAIN = "reset", "filler"
_STALE, UNCERTAIN = "stale", "reset or filler"
_CAUSES = {
    _RESET: "next_obs is probably the observation after the reset: store the final observation "
    'instead, which many environments give as info["final_obs"]',
    _FILLER: "the steps after them are probably the filler of next-step autoreset: skip those "
    "with add(step, where=~ended), where ended is from the step before. If they are real steps, "
    "start each episode from the obs that reset returned",
    _STALE: "the next episode probably starts from the old observation: keep the one that reset "
    "returns, as with obs, _ = env.reset()",
}


def nonfinite(steps: Fingerprints) -> dict[str, str]:
    return {
        f"not finite: {name}": (
            f"{name} holds values that are not finite, as {_where(steps, bad.argmax())}. One NaN "
            "or infinity in a batch spoils the whole update. Find where it arises, and skip such "
            "steps with where= or repair them with rewrite."
        )
        for name, bad in steps.nonfinite.items()
        if bad.any()
    }


def boundaries(steps: Fingerprints, reads_across: bool) -> dict[str, str]:
    """`steps` are in order: ring after ring, oldest first."""
    if steps.links is None:
        return {}
    near = Neighbours(steps, steps.links)
    if found := loop_mistake(near, reads_across):
        return found
    is_end, joins = near.is_end, near.joins
    # A gap lies between steps that fit. A running normaliser parts many in a row, ever less.
    fits = np.pad(joins | is_end, 1, constant_values=True)
    gaps = near.rows[~is_end & near.breaks & fits[:-2] & fits[2:]]
    for shift, how in (1, "late, as flags at episode starts are"), (-1, "early"):
        beside = np.isin(gaps + shift, near.rows[is_end & joins])
        if beside.sum() >= max(0.8 * len(gaps), 0.8 * is_end.sum(), _ENOUGH):
            return {
                "shifted": "Episodes keep going on after their flag, and break off one step "
                f"beside it, as {_where(steps, gaps[beside][0])}. So the flags are probably one "
                f"row {how}. Flag the step whose next_obs is the episode's final observation."
            }
    if reads_across and len(gaps) and joins[~is_end].mean() > 0.5:
        found["gap"] = (
            f"There is a gap after the step {_where(steps, gaps[0])}: its next_obs is not the next "
            "step's obs, although no flag ends the episode. Returns, sequences and goals run on "
            "across it. If rows were dropped or the environment was reset there, set truncated on "
            "the step before, or call end_episodes."
        )
    if causes := _resets(steps, near):
        cause = "; or ".join(_CAUSES[name] for name in causes)
        found[UNCERTAIN if len(causes) > 1 else causes[0]] = (
            "Episodes keep ending with a next_obs equal to the following step's obs, so "
            f"{cause}. jaxreplay.gymnasium.Collector gets this right, if add gets its where too."
        )
    return found


def _resets(steps: Fingerprints, near: Neighbours) -> list[str]:
    """The mistakes that would explain the ends that join."""
    links, ends, joins = near.links, near.rows[near.is_end], near.joins[near.is_end]
    if near.is_end.all():  # there is no usual step to tell a reset from
        return []
    usual = ~(links.terminated | links.truncated)
    usual[ends + 1] = False
    # A step that is also made within episodes, or that changes nothing, shows no reset.
    move = links.obs.astype(np.uint64) << np.uint64(32) | links.next_obs
    is_new = ~np.isin(move, move[usual]) & (links.obs != links.next_obs)
    shows = joins & (is_new[ends] | is_new[ends + 1])

    # Only `terminated` marks a lost life, and one clean end shows that the others were lives.
    # `end_episodes` makes clean truncations in any data, so there the majority decides.
    is_cut = links.truncated[ends] & ~links.terminated[ends]
    cut = ends[shows & is_cut]
    cut = cut if len(cut) > np.sum(~joins & is_cut) else cut[:0]
    died = ends[shows & ~is_cut] if joins[~is_cut].all() else ends[:0]
    if len(last := np.concatenate([cut, died])) < _ENOUGH:
        return []
    if usual.any() and links.slides[usual].mean() > 0.9:  # in a stack, only a reset does not slide
        return _by_jumps(~links.slides, links.unpaid, last, _ENOUGH)

    may_be_filler = bool(links.unpaid[last + 1].mean() > 0.9)
    jumps, is_smooth = _jumps(near, usual)
    causes = _by_jumps(jumps & is_new, links.unpaid & may_be_filler, last, len(last) / 3)
    if may_be_filler and usual.any() and links.unpaid[usual].mean() < 0.1 and causes != [_RESET]:
        return [_FILLER]  # real steps pay, and these do not
    if not may_be_filler and not causes and (jumps & is_new)[last + 1].mean() > 2 / 3:
        return [_STALE]
    if len(cut) < _ENOUGH and np.bincount(steps.env[died]).max(initial=0) < _LIVES:
        return []
    causes = causes or _by_starts(steps, near, usual, last, may_be_filler)
    if causes or is_smooth or len(cut) < _ENOUGH:
        return causes
    return [_RESET, _FILLER] if may_be_filler else [_RESET]


def _by_jumps(jumps: HostArray, unpaid: HostArray, last: HostArray, enough: float) -> list[str]:
    """A reset lies where observations jump: in an episode's `last` step, or in the one after."""
    in_last, in_next = jumps[last].sum(), (jumps & unpaid)[last + 1].sum()
    if max(in_last, in_next) < max(enough, _ENOUGH):
        return []
    return [_FILLER if in_next >= in_last else _RESET]


def _by_starts(
    steps: Fingerprints, near: Neighbours, usual: HostArray, last: HostArray, may_be_filler: bool
) -> list[str]:
    """Games have few first observations. A reset shows as one that keeps coming, and only there."""
    links = near.links
    size = near.distance(*[np.arange(len(usual))] * 2)
    gentle = np.median(size[usual]) / 2 if usual.any() else 0  # as when an arm glides back home

    def recurs(rows: HostArray) -> bool:
        seen, counts = np.unique(links.next_obs[rows], return_counts=True)
        is_start = (counts > 1) & ~np.isin(seen, links.next_obs[usual])
        return bool(counts[is_start].sum() > len(rows) / 2 and np.mean(size[rows]) >= gentle)

    places = {_RESET: last, _FILLER: last + 1} if may_be_filler else {_RESET: last}
    causes = [cause for cause, rows in places.items() if recurs(rows)]
    starts = links.obs[steps.serial == 0]  # a ring's very first, which surely follows a reset
    known = [cause for cause in causes if np.isin(links.next_obs[places[cause]], starts).any()]
    return known or causes


def _jumps(near: Neighbours, usual: HostArray) -> tuple[HostArray, bool]:
    """Which steps change the observation by far more than usual, and whether a reset would."""
    if not usual.any():
        return usual, False
    links = near.links
    change = np.square(links.next_sketch - links.sketch)
    scale = np.minimum(change[usual], np.square(100 * near.stride)).mean(0)  # without outliers
    scale = np.maximum(scale, 1e-6 * scale.max() + 1e-30)
    size = (change / scale).sum(1)
    far = np.quantile(size[usual], 0.98)
    apart = np.square(np.random.default_rng(0).permutation(links.sketch) - links.sketch) / scale
    return size > 1.2 * far, bool(np.mean(apart.sum(1) > far) > 0.4)


def _where(steps: Fingerprints, row: np.intp) -> str:
    return f"at position {steps.position[row]} of environment {steps.env[row]}"
