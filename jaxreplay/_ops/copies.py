"""Reads from a compiled program's text which arrays it writes anew, and not in place."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxreplay._ops.dtypes import DType

_COMPUTATION = re.compile(r"^(ENTRY )?%?(\S+) \(.*\{\n((?:.+\n)*?)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?(\S+) = (.*?) ([a-z][a-z-]*)\((.*)", re.MULTILINE)
_ARRAY = re.compile(r"([a-z]+\d*)\[([\d,]*)\]")
_NAME = re.compile(r"[\w.-]+")
_WRITES = re.compile(r" (scatter|dynamic-update-slice|while)\(")
_ENTRIES = {"parameter", "get-tuple-element"}
_MOVES = {"copy", "copy-start", "convert", "transpose", "reshape", "select", "fusion"}


class Copy(NamedTuple):
    dtype: str  # of the source, as XLA names it
    size: int  # elements
    in_loop: bool  # or in anything else that the program calls
    skips: bool  # it lies in a branch of a `cond` that writes nothing
    selects: bool  # it chooses between two arrays
    is_argument: bool  # the program takes an array of this dtype and size
    last_axis: int | None  # as the source came into the program or the loop, if it did


def xla_name(dtype: DType) -> str:
    return "pred" if dtype.kind == "b" else f"{dtype.kind.replace('i', 's')}{8 * dtype.itemsize}"


def copies(text: str) -> Iterator[Copy]:
    """Operations whose result is as large as an operand that may be part of a state.

    Such an operand came into the program or its loop, or was written in place. What was gathered
    or computed, as a batch is, does not count.
    """
    computations = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in computations}
    fused = set(re.findall(r" fusion\(.*calls=%?([\w.-]+)", text))
    skipping = {x for x in branches(text) if not _WRITES.search(_with_callees(bodies[x], bodies))}
    taken = " ".join(re.findall(r"^ENTRY (.*) -> ", text, re.MULTILINE))
    for entry, name, body in computations:
        instructions = [] if name in fused else _INSTRUCTION.findall(body)
        types = {result: kind for result, kind, _, _ in instructions}
        held: dict[str, int | None] = {}  # each of those, with its `last_axis`
        for result, kind, operation, rest in instructions:
            work = _with_callees(f" {operation}({rest}", bodies)
            if operation in _ENTRIES:
                held[result] = int(([1, *re.findall(r"(\d+)\]", kind)])[-1])
            elif _WRITES.search(work):
                held[result] = None
            if result in held or operation not in {"bitcast", *_MOVES} or " gather(" in work:
                continue
            sizes = {size for _, size in arrays_in(kind)}
            operands = _NAME.findall(re.split(r"\)(?:, |$)", rest)[0])
            sources = [(x, a) for x in operands if x in held for a in arrays_in(types[x])]
            sources = [(operand, array) for operand, array in sources if array[1] in sizes]
            for operand, array in sources:
                held[result] = held[operand]
                # A TPU's compiler may keep an array in its fast memory, which is no fault.
                if operation != "bitcast" and "S(1)" not in kind + types[operand]:
                    selects = " select(" in work and [x for _, x in sources].count(array) > 1
                    where = not entry, name in skipping
                    yield Copy(*array, *where, selects, array in arrays_in(taken), held[operand])


def branches(text: str) -> list[str]:
    """The names of the computations that its conditionals choose between."""
    lists = re.findall(r"(?:branch_computations|(?:true|false)_computation)=(\{.*?\}|\S+)", text)
    return _NAME.findall(" ".join(lists))


def arrays_in(text: str) -> list[tuple[str, int]]:
    """The dtype and size of each."""
    found = _ARRAY.findall(text)
    return [(dtype, math.prod(map(int, filter(None, shape.split(","))))) for dtype, shape in found]


def _with_callees(text: str, bodies: dict[str, str]) -> str:
    callees = re.findall(r"calls=%?([\w.-]+)", text)
    return text + "".join(_with_callees(bodies[name], bodies) for name in callees)
