"""An example and a `Buffer` for a checkpoint, from its manifest alone."""

import ast
import collections
import contextlib
import math
from collections.abc import Hashable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._buffer.buffer import Buffer
from jaxreplay._checkpoint import manifest
from jaxreplay._checkpoint.files import Manifest
from jaxreplay._checkpoint.validation import as_damage, expect
from jaxreplay._ops.dtypes import needs_x64
from jaxreplay._ring.names import is_field, keys_of, name_of, named_leaves
from jaxreplay._ring.spec import Spec
from jaxreplay._ring.starts import Starts
from jaxreplay._ring.types import PyTree, Transition, has_episodes
from jaxreplay._samplers.base import Sampler
from jaxreplay._samplers.goal_ranking import GoalRanking
from jaxreplay._samplers.prioritized import Prioritized
from jaxreplay._samplers.uniform import Uniform
from jaxreplay._storage.compact import Compact
from jaxreplay._storage.frames import stackings

_KEYS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}
# No file vouches for these, so a few bytes of manifest could otherwise ask for any memory.
_MOST_STEP_BYTES, _MOST_SPARE_BYTES, _MOST_SPARE_SLOTS = 2**30, 2**30, 2**20
_RANKINGS_TABLES = "priorities", "pieces"


def spec_in(path: Path, saved: Manifest) -> Spec:
    """What a step looks like. It holds only `Transition`s, tuples and dicts."""
    with as_damage():
        spec = Spec.exactly(_nested({name: _leaf(x) for name, x in saved["example"].items()}))
        expect(0 < spec.step_bytes <= _MOST_STEP_BYTES, "the size of a step")
    for name, leaf in spec.by_name.items():
        if needs_x64(leaf.dtype):
            raise ValueError(
                f"The checkpoint at {path} holds {name} as {leaf.dtype}, which JAX keeps only with "
                'x64. Call jax.config.update("jax_enable_x64", True) before you open it.'
            )
    return spec


def buffer_for(saved: Manifest, spec: Spec) -> Buffer:
    """One with the saved settings and room for every step."""
    settings, step = saved["settings"], spec.step
    with as_damage():
        stride = None if settings.get("stride") == "None" else settings.get("stride", 1)
        starts = Starts(stride, saved.get("starts_length", 1))
        envs, held = settings["num_envs"] or 1, max(int(np.max(saved["sizes"])), 1)
        length = max(held, max(settings["delay"], starts.length - 1) + (stride or 1))
        spare = (length - held) * envs
    if spare > _MOST_SPARE_SLOTS or spare * spec.step_bytes > _MOST_SPARE_BYTES:
        raise ValueError(
            f"This checkpoint's delay and starts need rings of {length:,} steps, although none "
            f"holds more than {held:,}. If that is right, give open a buffer of that size."
        )
    with as_damage():
        storage = None
        if settings["storage"] != "Dense":
            expect(settings["storage"] == "Compact", "its storage")
            storage, length = _compact(saved, step.obs, length)
        return Buffer(
            envs * length,
            settings["num_envs"],
            sampler=_sampler(saved),
            storage=storage,
            delay=settings["delay"],
            starts=None if starts == Starts() else starts,
            track_episodes=has_episodes(step),
        )


def as_uniform(saved: Manifest) -> Manifest:
    """A checkpoint of `GoalRanking` without its ranks, whose callbacks are not saved."""
    if saved["settings"]["sampler"] != "GoalRanking":
        return saved
    settings = {n: x for n, x in saved["settings"].items() if n not in GoalRanking.saved_settings}
    tables = [x for x in saved["tables"] if x["name"] not in _RANKINGS_TABLES]
    return saved | {"settings": settings | {"sampler": "Uniform"}, "tables": tables}


def _sampler(saved: Manifest) -> Sampler:
    settings, options = saved["settings"], {}
    if (kind := settings["sampler"]) == "GoalRanking":
        return Uniform()
    expect(kind in ("Uniform", "Prioritized"), "its sampler")
    with contextlib.suppress(KeyError):  # an earlier release's `Stateful` saved them here
        earlier = saved["stateful"]["settings_by_value"][0]["Buffer"]["sampler"][kind]
        # That form has numbers as floats, and all else as its repr.
        options = {n: ast.literal_eval(x) if type(x) is str else x for n, x in earlier.items()}
    options = saved.get("sampler_options", options)
    if kind == "Uniform":
        return Uniform(**options)
    return Prioritized(**options | {name: settings[name] for name in Prioritized.saved_settings})


def _leaf(text: str) -> jax.ShapeDtypeStruct:
    name, shape = manifest.parsed_leaf(text)
    if name in _KEYS:
        dtype = jax.eval_shape(lambda: jax.random.key(0, impl=_KEYS[name])).dtype
    else:
        dtype = jnp.dtype(name)
        expect(dtype == jnp.bool_ or jnp.issubdtype(dtype, jnp.number), f"the dtype {name}")
    return jax.ShapeDtypeStruct(shape, dtype)


def _nested(leaves: dict[str, jax.ShapeDtypeStruct], depth: int = 0) -> PyTree:
    """The part of a step that holds these leaves, whose first `depth` keys are the same."""
    if any(len(keys_of(name)) == depth for name in leaves):
        (leaf,) = leaves.values()  # it raises if a leaf also has leaves below it
        return leaf
    groups: dict[Hashable, dict[str, jax.ShapeDtypeStruct]] = collections.defaultdict(dict)
    for name, leaf in leaves.items():
        groups[keys_of(name)[depth]][name] = leaf
    children = {key: _nested(group, depth + 1) for key, group in groups.items()}
    if all(is_field(name, depth) for name in leaves) and _fits_transition(children):
        return Transition(*map(children.get, Transition._fields))
    if {*map(type, children)} == {int} and children.keys() == {*range(len(children))}:
        return tuple(children[number] for number in range(len(children)))
    try:
        jax.tree.flatten(children)
    except (TypeError, ValueError):  # JAX sorts the keys of a plain dict
        return collections.OrderedDict(children)
    return children


def _fits_transition(fields: dict[Hashable, PyTree]) -> bool:
    """A `Transition` stores its flags as booleans and its reward as a float."""

    def holds(name: str, kind: type) -> bool:
        return all(jnp.issubdtype(x.dtype, kind) for x in jax.tree.leaves(fields.get(name)))

    has_fields = {"terminated", "truncated"} < fields.keys() <= {*Transition._fields}
    has_flags = holds("terminated", jnp.bool_) and holds("truncated", jnp.bool_)
    return has_fields and has_flags and holds("reward", jnp.inexact)


def _compact(saved: Manifest, obs: PyTree, length: int) -> tuple[Compact, int]:
    """Steps that share few frames need a short `episode_length`, or even longer rings."""

    def setting(name: str, node: PyTree = obs, place: str = "obs") -> PyTree:
        if (number := manifest.setting_for(saved, name, keys_of(place))) is not None:
            return number
        return jax.tree.map_with_path(
            lambda path, child: setting(name, child, name_of(path, place)),
            node,
            is_leaf=lambda child: child is not node,
        )

    frame_stack, axis = setting("frame_stack"), setting("axis")
    rows = {keys_of(x["name"]): x["rows"] * len(x["blocks"]) for x in saved["tables"]}
    frames = [rows[keys_of(name)] for name in named_leaves(obs, "step.obs")]
    stacks = [stacking.stack for stacking in stackings(obs, frame_stack, axis)]
    pools = list(zip(frames, stacks, strict=True))
    # A ring of n steps has room for n + n * stack / episode_length frames, and two stacks more.
    length = max(length, *(math.ceil((held - 2 * stack) / (1 + stack)) for held, stack in pools))
    longest = min(length * stack / max(held - 2 * stack - length, 1e-9) for held, stack in pools)
    is_default_enough = all(min(25 * stack, 100) <= longest for stack in stacks)
    episode_length = None if is_default_enough else max(math.floor(longest), 1)
    return Compact(frame_stack, axis, episode_length), length
