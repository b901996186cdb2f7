"""`find_copies`: names the parts of a state that a compiled program does not write in place."""

import math
import re
from collections.abc import Iterator
from typing import Any

import jax

from jaxreplay._ops.copies import Copy, arrays_in, copies, xla_name
from jaxreplay._ring.state import State
from jaxreplay._ring.types import Array, PyTree

EXPERIENCE_SCOPE = "jaxreplay_experience"  # it marks the flashbax adapter's read of all steps
_LARGE = 2**16  # bytes; a smaller copy costs no more than a few launches
_PARTS = {
    "ring": "the episodes",
    "places": "the starts",
    "queue": "the starts",
    "storage": "the stored steps",
    "sampler": "the priorities",
}


def find_copies(compiled: jax.stages.Compiled, state: PyTree) -> list[str]:
    """Say which large parts of a state a compiled program copies, and the likely cause.

    It knows a part by its dtype and shape, so it may take an argument just like it for that part.

    Args:
        compiled: What `jax.jit(function).lower(...).compile()` returns.
        state: The state as the program holds it, or its shapes; under `vmap`, the whole stack.
            It may be any pytree that holds states.

    Returns:
        A sentence for each copied array of 64 KiB or more. It is empty if all is in place, and
        says so if it cannot tell.

    Examples:
        >>> buffer = jxr.Buffer(100_000)
        >>> state = buffer.init(0.0)
        >>> jxr.find_copies(jax.jit(buffer.add).lower(state, 1.0).compile(), state)
        ['An array of the stored steps (0.4 MB) is copied at every call, because ...']
        >>> donating = jax.jit(buffer.add, donate_argnums=0)
        >>> jxr.find_copies(donating.lower(state, 1.0).compile(), state)
        []
    """
    if not isinstance(compiled, jax.stages.Compiled):
        raise TypeError(
            "find_copies needs a compiled program, as from jax.jit(function, donate_argnums=0)"
            f".lower(*arguments).compile(); got a {type(compiled).__name__}."
        )
    states = [x for x in jax.tree.leaves(state, _is_state) if _is_state(x)]
    if not states:
        raise TypeError(f"state must be a buffer's state, got a {type(state).__name__}.")
    if not (text := compiled.as_text()):
        return [
            "find_copies cannot tell what is copied, because this backend does not show the "
            "compiled program's text. Compile the same function for the CPU, and check that."
        ]
    arrays: dict[tuple[str, int], dict[str, int]] = {}
    last_axes: set[int | None] = {None}
    for part, leaf, shards in (array for x in states for array in _large_arrays(x)):
        size = leaf.size // shards
        arrays.setdefault((xla_name(leaf.dtype), size), {})[part] = size * leaf.dtype.itemsize
        last_axes |= {leaf.shape[-1], leaf.shape[-1] // shards}
    if arrays and arrays.keys().isdisjoint(arrays_in(text)):
        return [
            "find_copies cannot tell what is copied, because the program holds none of this "
            "state's large arrays. Under vmap, pass the whole stack of states. For one that is "
            "made inside, pass its shapes, as from jax.eval_shape."
        ]
    possible = (copy for copy in copies(text) if copy.last_axis in last_axes)
    # A copy in a loop is the one that costs, so it comes last and wins.
    found = {x[:2]: x for x in sorted(possible, key=lambda x: x[2:-1])}
    memory: Any = compiled.memory_analysis()
    sentences = [
        f"An array of {' or of '.join(parts)} ({max(parts.values()) / 1e6:,.1f} MB) is copied "
        + _cause(found[kind], list(parts), memory.alias_size_in_bytes >= max(parts.values()))
        for kind, parts in arrays.items()
        if kind in found
    ]
    if _makes_experience(text, min(x.ring.head.shape[-1] * x.ring.length for x in states)):
        sentences.append(
            "state.experience is built for every slot, which is a copy of the stored steps. To "
            "read only some, use buffer.buffer.read(state, buffer.buffer.locate(state, position, "
            "env))."
        )
    return sentences


def _makes_experience(text: str, slots: int) -> bool:
    """Whether a kernel writes out a large array of it. Within a fusion, it takes no memory."""
    fused = set(re.findall(r" fusion\(.*calls=%?([\w.-]+)", text))
    for name, body in re.findall(r"(?m)^(?:ENTRY )?%?(\S+) \(.*\{\n((?:.+\n)*?)\}", text):
        made = rf"= [a-z]+(\d*)\[([\d,]+)\]\S* (?!bitcast\().*{EXPERIENCE_SCOPE}"
        for bits, shape in [] if name in fused else re.findall(made, body):
            size = math.prod(map(int, shape.split(",")))
            if size >= slots and size * int(bits or 8) // 8 >= _LARGE:
                return True
    return False


def _is_state(node: object) -> bool:
    return isinstance(node, State)


def _large_arrays(state: State) -> Iterator[tuple[str, Array, int]]:
    """Those that grow with the capacity, each with the number of devices that may share it."""
    for field, part in _PARTS.items():
        for leaf in jax.tree.leaves(getattr(state, field)):
            sharding = getattr(leaf, "sharding", None)
            devices = getattr(sharding, "num_devices", 1) if sharding else 1
            for shards in {state.layout.value.devices or 1, devices}:
                size = leaf.size // shards
                if size * leaf.dtype.itemsize >= _LARGE and leaf.size > state.ring.head.size:
                    yield part, leaf, shards


def _cause(copy: Copy, parts: list[str], is_donated: bool) -> str:
    if copy.selects:
        return (
            "to choose between two states, as lax.cond does under vmap. Skip steps with where= "
            "in its place."
        )
    if copy.skips:
        return (
            "around a lax.cond, as XLA does on a GPU when one branch writes to it. Write outside "
            "the cond and skip rows with where=, or pass jax.jit the compiler_options "
            '{"xla_gpu_copy_insertion_use_region_analysis": True}.'
        )
    if copy.is_argument and not (copy.in_loop or is_donated):
        return "at every call, because the state is not donated. Pass donate_argnums to jax.jit."
    when = "at every turn of a loop" if copy.in_loop else "at every call"
    if "the priorities" in parts:
        return (
            f"{when}, probably because priorities are written while a draw may still read them, "
            "as when two samples come before their updates. Update after each draw, draw both "
            "batches in one call, or make the first update's priorities depend on the second batch."
        )
    return (
        f"{when}, probably because steps are written while a read may still need the old ones. "
        "Add before you sample, or let what you write depend on the batch, and keep no older state."
    )
