"""Reads from a compiled program's text which arrays it writes anew, and not in place."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%?(\S+) \(.*\{\n((?:.+\n)*?)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?(\S+) = (.*?) ([a-z][a-z-]*)\((.*)", re.MULTILINE)
_ARRAY = re.compile(r"([a-z]+\d*)\[([\d,]*)\]")
_NAME = re.compile(r"[\w.-]+")
_WRITES = re.compile(r" (scatter|dynamic-update-slice|while)\(")
_MOVES = {"copy", "copy-start", "convert", "transpose", "reshape", "select", "fusion"}


class Copy(NamedTuple):
    dtype: str  # of the source, as XLA names it
    size: int  # elements
    in_loop: bool  # or in anything else that the program calls
    skips: bool  # it lies in a branch of a `cond` that writes nothing
    selects: bool  # it chooses between two arrays
    is_argument: bool  # the program takes an array of this dtype and size


def xla_name(dtype: Any) -> str:
    return "pred" if dtype.kind == "b" else f"{dtype.kind.replace('i', 's')}{8 * dtype.itemsize}"


def copies(text: str) -> Iterator[Copy]:
    """Operations whose result is as large as one of their operands."""
    computations = _COMPUTATION.findall(text)
    bodies = {name: body for _, name, body in computations}
    fused = set(re.findall(r" fusion\(.*calls=%?([\w.-]+)", text))
    skipping = {x for x in branches(text) if not _WRITES.search(_with_callees(bodies[x], bodies))}
    taken = " ".join(re.findall(r"^ENTRY (.*) -> ", text, re.MULTILINE))
    for entry, name, body in computations:
        instructions = [] if name in fused else _INSTRUCTION.findall(body)
        types = {result: kind for result, kind, _, _ in instructions}
        filled = set()  # arrays made of one number, as by `init`; XLA makes one and copies it
        for result, kind, operation, rest in instructions:
            names = [x for x in _NAME.findall(re.split(r"\)(?:, |$)", rest)[0]) if x in types]
            operands = [types[x] for x in names if x not in filled]
            if entry and names and all(size == 1 for _, size in _arrays(" ".join(operands))):
                filled.add(result)
            work = _with_callees(f" {operation}({rest}", bodies) if operation in _MOVES else ""
            if not work or _WRITES.search(work) or " gather(" in work:
                continue
            # A TPU's compiler may keep an array in its fast memory, which is no fault.
            if "S(1)" in "".join([kind, *operands]):
                continue
            sizes = {size for _, size in _arrays(kind)}
            sources = [x for operand in operands for x in _arrays(operand) if x[1] in sizes]
            for source in set(sources):
                where = not entry, name in skipping
                yield Copy(*source, *where, " select(" in work, source in _arrays(taken))


def branches(text: str) -> list[str]:
    """The names of the computations that its conditionals choose between."""
    lists = re.findall(r"(?:branch_computations|(?:true|false)_computation)=(\{.*?\}|\S+)", text)
    return _NAME.findall(" ".join(lists))


def _arrays(kind: str) -> list[tuple[str, int]]:
    found = _ARRAY.findall(kind)
    return [(dtype, math.prod(map(int, filter(None, shape.split(","))))) for dtype, shape in found]


def _with_callees(text: str, bodies: dict[str, str]) -> str:
    callees = re.findall(r"calls=%?([\w.-]+)", text)
    return text + "".join(_with_callees(bodies[name], bodies) for name in callees)
