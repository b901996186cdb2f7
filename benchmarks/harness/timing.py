"""Times a call, and turns a contender's cycle into a run that can be timed."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import jaxreplay as jxr
from harness.seeds import seed_axes, stacked
from harness.workload import Workload

Cycle = Callable[[Any, Any, jax.Array], tuple[Any, Any]]  # (state, step, key) -> (state, batch)


@dataclasses.dataclass(frozen=True)
class Run:
    """Calling it runs many cycles, and returns the seconds that each took."""

    time: Callable[[], float]
    compile_seconds: float | None = None  # with tracing
    peak_bytes: int | None = None  # the program's arguments, results and scratch memory
    tracing_seconds: float | None = None  # in Python, before XLA starts
    kernels: int | None = None  # fusions in the compiled program
    copies: bool = False  # its scratch memory is in proportion to the capacity
    copied: Sequence[str] = ()  # what `find_copies` then says

    def __call__(self) -> float:
        return self.time()


def seconds(call: Callable[..., Any], *arguments: Any) -> float:
    """How long one call takes, until its result is ready. Freeing that result is not timed."""
    start = time.perf_counter()
    result = jax.block_until_ready(call(*arguments))
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def absorbed(total: Any, batch: Any) -> Any:
    """`total` with every element of `batch` added, so that the compiler can drop none."""
    return jax.tree.map(lambda x, y: x ^ y if y.dtype == bool else x + y, total, batch)


def compiled(work: Workload, state: Any, cycle: Cycle, batch_bytes: int = 0) -> Run:
    """A run of `cycle` as one donated scan, whose result absorbs every batch.

    A cycle that absorbs its batches itself gives the `batch_bytes` of one.
    """

    def scan(state: Any, keys: jax.Array, steps: Any) -> Any:
        def body(carry: Any, inputs: Any) -> tuple[Any, None]:
            state, batch = cycle(carry[0], *inputs)
            return (state, absorbed(carry[1], batch)), None

        batch = jax.eval_shape(cycle, state, *jax.tree.map(lambda x: x[0], (steps, keys)))[1]
        return jax.lax.scan(body, (state, jax.tree.map(jnp.zeros_like, batch)), (steps, keys))[0]

    shape = (work.seeds, work.cycles) if work.seeds else work.cycles
    steps, keys = jax.device_put(work.steps()), jax.random.split(jax.random.key(0), shape)
    if work.seeds:
        steps = jax.tree.map(lambda x: jnp.stack([x] * work.seeds), steps)
        axes = seed_axes(scan, state, keys, steps) if work.guard else 0
        state = stacked(state, axes, work.seeds)
        # With time first, `scan` need not transpose all steps before it starts.
        steps = jax.tree.map(lambda x: x.swapaxes(0, 1), steps)
        scan = jax.vmap(scan, (axes, 0, 1), (axes, 0))
    jax.clear_caches()  # so that no contender's compile time gains from tracing done before
    runs, start = itertools.count(), time.perf_counter()
    lowered = jax.jit(scan, donate_argnums=0).lower(state, keys, steps)
    tracing_seconds = time.perf_counter() - start
    program = lowered.compile(work.compiler_options(jax.default_backend()))
    compile_seconds = time.perf_counter() - start

    def run() -> float:
        nonlocal state
        keys = jax.random.split(jax.random.key(next(runs)), shape).block_until_ready()
        start = time.perf_counter()
        state, _ = jax.block_until_ready(program(state, keys, steps))
        return (time.perf_counter() - start) / work.cycles

    # Batches and new steps need scratch memory; the smallest part of a buffer has 4 bytes a step.
    memory: Any = program.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    added = sum(x.nbytes for x in jax.tree.leaves(steps)) // work.cycles
    rows = max(results, batch_bytes * (work.seeds or 1)) + added
    allowed = 2 * work.capacity * (work.seeds or 1) + 4 * rows + 2**17
    peak = memory.argument_size_in_bytes + results + memory.temp_size_in_bytes
    kernels = (program.as_text() or "").count(" fusion(")
    copies = memory.temp_size_in_bytes > allowed
    copied = jxr.find_copies(program, state) if copies and _holds_ours(state) else ()
    return Run(run, compile_seconds, peak, tracing_seconds, kernels, copies, copied)


def _holds_ours(tree: Any) -> bool:
    def is_ours(node: Any) -> bool:
        return isinstance(node, jxr.State)

    return any(map(is_ours, jax.tree.leaves(tree, is_ours)))


@jax.jit
def learner(batch: Any) -> jax.Array:
    """Stands in for a network on JAX's first device: reads all, and gives an error for each row."""
    return sum(jnp.abs(x.reshape(len(x), -1).mean(1)) for x in jax.tree.leaves(batch))


def interpreted(
    cycle: Callable[[Any], Any], inputs: Sequence[Any], finish: Callable[[], Any] = lambda: None
) -> Run:
    """A run of `cycle(input)` from a Python loop."""

    def run() -> float:
        start = time.perf_counter()
        for item in inputs:
            cycle(item)
        finish()
        return (time.perf_counter() - start) / len(inputs)

    return Run(run)


def fastest(runs: Iterable[Run]) -> Run:
    """The quickest of several ways to use one library. It counts as copying if they all do."""
    best, least, copies = None, math.inf, True
    for run in runs:
        each, copies = run(), copies and run.copies
        if each < 10 * least:  # one that is this far behind is not worth more trials
            each = min(run() for _ in range(3))
        if each < least:
            best, least = run, each
    assert best is not None
    return dataclasses.replace(best, copies=copies)
