"""A replay buffer made of plain lists: the oracle for the tests. It shares no code with jaxreplay.

A step's `action` is its id, so a sampled row says which step it came from.
"""

import dataclasses
import itertools
import math

import numpy as np

import jaxreplay as jxr


@dataclasses.dataclass(eq=False)
class Entry:
    step: jxr.Transition
    env: int
    episode: int
    position: int  # in its episode, counting steps that have since been overwritten
    priority: float
    frames: dict  # under Compact, for each leaf: how many new frames obs and next_obs needed
    pair_priorities: dict = dataclasses.field(default_factory=dict)  # by the goal step's id
    initial: float | None = None  # of its pairs, once its piece is drawable

    @property
    def id(self):
        return int(self.step.action)

    @property
    def ends(self):
        return bool(self.step.terminated or self.step.truncated)


class Model:
    def __init__(self, buffer):
        self.sampler, self.delay = buffer.sampler, buffer.delay
        self.rings = [[] for _ in range(buffer.num_envs or 1)]
        self.length = math.ceil(buffer.capacity / len(self.rings))
        self.max_seen, self.added, self.nonfinite, self.stale = 1.0, 0, 0, 0
        self.ranks = isinstance(self.sampler, jxr.GoalRanking)
        self.starts, self.compact = buffer.starts or jxr.Starts(), buffer.storage
        self.last = [None] * len(self.rings)  # the newest entry, also once it has been popped
        self.lost = [False] * len(self.rings)  # whether any step has left

    @property
    def held(self):
        return {entry.id: entry for ring in self.rings for entry in ring}

    def add(self, steps, priorities=None):
        """One step per environment, or None to skip it."""
        default = self.max_seen
        if priorities is None and getattr(self.sampler, "initial", None) == "max_stored":
            default = max((entry.priority for entry in self.held.values()), default=1.0)
        elif priorities is not None and not isinstance(self.sampler, jxr.Uniform):
            given = [abs(p) for p, step in zip(priorities, steps, strict=True) if step]
            default = self.max_seen = max([self.max_seen, *filter(math.isfinite, given)])
            self.nonfinite += sum(not math.isfinite(p) for p in given)
        for env, (ring, step) in enumerate(zip(self.rings, steps, strict=True)):
            if step is None:
                continue
            episode = position = 0
            if last := self.last[env]:
                episode = last.episode + last.ends
                position = 0 if last.ends else last.position + 1
            known = priorities is not None and math.isfinite(priorities[env])
            priority = abs(priorities[env]) if known else default
            self.last[env] = Entry(step, env, episode, position, priority, self._cost(last, step))
            ring.append(self.last[env])
            self.added += 1
        self.evict()
        self._rank_new_pieces()

    def _cost(self, last, step):
        """Frames lie along the last axis. An obs repeats the next_obs before it, or is new."""
        costs = {}
        for name, stack in self.compact.frame_stack.items() if self.compact else ():
            obs, next_obs = step.obs[name], step.next_obs[name]
            repeats = last and np.array_equal(last.step.next_obs[name], obs)
            slides = stack == 1 or np.array_equal(obs[..., 1:], next_obs[..., :-1])
            costs[name] = 0 if repeats else stack, 1 if slides else stack
        return costs

    def _spare_frames(self, ring):
        """For each leaf: its stack, and the room that these steps leave, as the manual gives it."""
        for name, stack in self.compact.frame_stack.items() if self.compact else ():
            episode = self.compact.episode_length or min(100, 25 * stack)
            room = self.length + math.ceil(self.length * stack / episode) + 2 * stack
            costs = [cost for entry in ring for cost in entry.frames[name]]
            yield stack, room - (stack + sum(costs[1:]) if ring else 0)

    def evict(self):
        for env, ring in enumerate(self.rings):
            while len(ring) > self.length or any(n < 0 for _, n in self._spare_frames(ring)):
                del ring[0]
                self.lost[env] = True

    def room(self, ring):
        frames = [spare // (2 * stack) for stack, spare in self._spare_frames(ring)]
        return min([self.length - len(ring), *frames])

    @property
    def is_full(self):
        return all(
            len(ring) == self.length or (lost and not self.room(ring))
            for ring, lost in zip(self.rings, self.lost, strict=True)
        )

    def pop(self, length):
        popped = [ring[:length] for ring in self.rings]
        for env, ring in enumerate(self.rings):
            self.lost[env] |= bool(ring)
            del ring[:length]
        return popped

    def end_episodes(self, where):
        for last, chosen in zip(self.last, where, strict=True):
            if chosen and last and not last.ends:
                last.step = last.step._replace(truncated=True)
        self._rank_new_pieces()

    def update(self, rows):
        """`rows` are `(step id, goal step's id or None, priority)`."""
        if isinstance(self.sampler, jxr.Uniform):
            return
        drawable = {entry.id: entry for entry in self.drawable()} if self.ranks else self.held
        largest = {}
        for step, goal, priority in rows:
            if not math.isfinite(priority):
                self.nonfinite += 1
            elif step not in drawable:
                self.stale += 1
            elif goal is not None or not self.ranks:
                key = step, goal if self.ranks else None
                largest[key] = max(largest.get(key, 0), abs(priority))
        for (step, goal), priority in largest.items():
            drawable[step].priority = drawable[step].pair_priorities[goal] = priority
            self.max_seen = max(self.max_seen, priority)

    def released(self, ring):
        return ring[: max(len(ring) - self.delay, 0)]

    def is_start(self, entry):
        stride, episode = self.starts.stride, self.episode(entry)
        in_step = entry.position % stride == 0 if stride else entry.position == 0
        return in_step and len(episode) - episode.index(entry) >= self.starts.length

    def drawable(self):
        if self.ranks:
            return [entry for piece in self.pieces() for entry in piece]
        groups = [list(filter(self.is_start, self.released(ring))) for ring in self.rings]
        newest = getattr(self.sampler, "newest", None) or len(self.rings) * self.length
        return [entry for group in groups for entry in group[-math.ceil(newest / len(groups)) :]]

    def episode(self, entry):
        return [other for other in self.rings[entry.env] if other.episode == entry.episode]

    def pieces(self):
        most, pieces = self.sampler.max_episode_length, []
        for ring in map(self.released, self.rings):
            for _, group in itertools.groupby(ring, lambda e: (e.episode, e.position // most)):
                piece = list(group)
                if piece[0].position % most == 0 and (piece[-1].ends or len(piece) == most):
                    pieces.append(piece)
        return pieces

    def _rank_new_pieces(self):
        for entry in self.drawable() if self.ranks else ():
            if entry.initial is None:
                entry.initial = self.max_seen

    def chances(self, beta=None):
        """`(probability, unnormalized weight)` by step id or, when ranking, by (step, goal)."""
        sampler, drawable = self.sampler, self.drawable()
        if isinstance(sampler, jxr.Uniform):
            return {entry.id: (1 / len(drawable), 1.0) for entry in drawable}
        beta = sampler.beta if beta is None else beta
        if not self.ranks:
            chances = normalized(
                {e.id: (e.priority + sampler.epsilon) ** sampler.alpha for e in drawable}
            )
            return {id: (p, (len(drawable) * p) ** -beta) for id, p in chances.items()}

        goal_beta, result = beta if sampler.goal_beta is None else sampler.goal_beta, {}
        errors = [
            {
                (step.id, goal.id): step.pair_priorities.get(goal.id, step.initial)
                + sampler.epsilon
                for step, goal in itertools.combinations_with_replacement(piece, 2)
            }
            for piece in self.pieces()
        ]
        means = {i: (sum(e.values()) / len(e)) ** sampler.alpha for i, e in enumerate(errors)}
        for i, p in normalized(means).items():
            pairs = normalized({pair: e**sampler.goal_alpha for pair, e in errors[i].items()})
            for pair, q in pairs.items():
                result[pair] = p * q, (len(errors) * p) ** -beta * (len(pairs) * q) ** -goal_beta
        return result

    def inspect(self, entry):
        if entry is None:
            return {"priority": 0, "probability": 0, "age": -1, "env": -1}
        chances = self.chances().items()
        own = [p for key, (p, _) in chances if (key[0] if self.ranks else key) == entry.id]
        return {
            "priority": entry.priority if isinstance(self.sampler, jxr.Prioritized) else 1,
            "probability": sum(own),
            "age": self.rings[entry.env][::-1].index(entry),
            "env": entry.env,
        }

    def summary(self):
        """What it holds beyond `Stats`."""
        held = self.held.values()
        episodes = len({(entry.env, entry.episode) for entry in held})
        figures = {"drawable": len(self.drawable()), "episodes": episodes}
        figures["mean_episode_length"] = len(held) / max(episodes, 1)
        if isinstance(self.sampler, jxr.Prioritized):
            ordered = sorted(entry.priority for entry in held) or [0]
            percents = {"min": 0, "p10": 10, "median": 50, "p90": 90, "p99": 99, "max": 100}
            for name, percent in percents.items():
                rank = max(math.ceil(len(ordered) * percent / 100), 1)
                figures[f"priority_{name}"] = ordered[rank - 1]
        return figures

    def goals(self, entry, strategy):
        episode = self.episode(entry)
        if self.ranks:
            episode = next(piece for piece in self.pieces() if entry in piece)
        return {
            "future": episode[episode.index(entry) :],
            "final": episode[-1:],
            "episode": episode,
            "random": list(self.held.values()),
        }[strategy]

    def row(self, entry, view, hindsight=None, goal=None, n=None):
        """The data and the mask that a batch should hold for this step, goal and n."""
        if isinstance(view, jxr.Select):
            data, mask = self.row(entry, view.view, hindsight, goal, n)
            if type(data) is list:
                return [selected(step, view.fields) for step in data], mask
            return selected(data, view.fields), mask
        entries = (
            self.rings[entry.env] if getattr(view, "cross_episodes", 0) else self.episode(entry)
        )
        steps, at = [other.step for other in entries], entries.index(entry)
        if goal is not None:
            steps = [
                relabel(step, goal.step.next_obs["achieved_goal"], hindsight) for step in steps
            ]
            terminals = [i for i, step in enumerate(steps) if step.terminated]
            start = max([i + 1 for i in terminals if i < at], default=0)
            stop = min([i + 1 for i in terminals if i >= at], default=len(steps))
            steps, at = steps[start:stop], at - start
        if view is None:
            return steps[at], True
        if isinstance(view, jxr.NStep):
            return n_step(steps[at:], n or view.horizon or view.n, view.gamma), True
        wanted = range(at - view.burn_in, at + view.length)
        real = [min(max(i, 0), len(steps) - 1) for i in wanted]
        each = view.each
        data = [
            n_step(steps[i:], n or each.horizon or each.n, each.gamma) if each else steps[i]
            for i in real
        ]
        return data, [i == j for i, j in zip(wanted, real, strict=True)]


def selected(node, names, path=()):
    """Steps here are named tuples and dicts, and none of their keys holds a dot."""
    if path and (path[-1] in names or ".".join(path) in names):
        return node
    children = node._asdict() if isinstance(node, tuple) else node
    if not isinstance(children, dict):
        return None
    kept = {key: selected(child, names, (*path, key)) for key, child in children.items()}
    return None if all(child is None for child in kept.values()) else type(node)(**kept)


def normalized(masses):
    return {key: mass / sum(masses.values()) for key, mass in masses.items()}


def n_step(steps, n, gamma):
    reward = 0.0
    for count, step in enumerate(steps, 1):
        reward += gamma ** (count - 1) * step.reward
        if count == n or step.terminated or step.truncated:
            break
    discount, first = 0.0 if step.terminated else gamma**count, steps[0]
    return jxr.NStepTransition(
        first.obs, first.action, reward, step.next_obs, discount, count, first.extras
    )


def relabel(step, goal, hindsight):
    arguments = step.next_obs["achieved_goal"], goal, step.extras
    as_stored = step.next_obs["achieved_goal"], step.obs["desired_goal"], step.extras
    step = step._replace(
        obs=step.obs | {"desired_goal": goal},
        next_obs=step.next_obs | {"desired_goal": goal},
        reward=hindsight.reward_fn(*arguments),
    )
    if hindsight.terminated_fn is None:
        return step
    has_failed = bool(step.terminated and not hindsight.terminated_fn(*as_stored))
    terminated = bool(hindsight.terminated_fn(*arguments)) or has_failed
    truncated = bool(step.truncated or (step.terminated and not terminated))
    return step._replace(terminated=terminated, truncated=truncated)
