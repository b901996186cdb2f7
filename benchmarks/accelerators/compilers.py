"""Compiles for an H100 or a TPU v5e that is not there, and counts what comes out."""

import os
import re
import socket
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies

from jaxreplay._ops import platform as platforms
from jaxreplay._ops.copies import branches

# These only name or regroup arrays, so nothing is launched for them.
_FREE = "parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|after-all|[a-z-]+-done"


def environment() -> dict[str, str]:
    """For a process that calls `device`."""
    cuda = Path(sysconfig.get_path("purelib"), "nvidia", "cu13")
    return os.environ | {
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={cuda} --xla_gpu_autotune_level=0",
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "TPU_LOG_DIR": "disabled",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


def device(platform: str) -> Any:
    """From now on, jaxreplay traces its code for accelerators, as if they were there."""
    platforms.present = lambda: ("cpu", "cuda", "tpu")
    if platform == "gpu":
        card = Path(__file__).with_name("h100.txtpb").read_text()
        found = topologies.get_topology_desc("h100", "cuda", target_config=card, topology="1x1x1")
        return found.devices[0]
    # On loading, the TPU's compiler may ask a cloud's metadata service about the machine.
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("The TPU's compiler is loaded only without a network: make accelerators")
    return topologies.get_topology_desc("v5e:2x2", "tpu").devices[0]


def compiled_for(target: Any, function: Callable[..., Any], *shapes: Any) -> jax.stages.Compiled:
    """With the first argument donated."""
    place = jax.sharding.SingleDeviceSharding(target)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), shapes)
    return jax.jit(function, donate_argnums=0).lower(*shapes).compile()


def operations(compiled: jax.stages.Compiled) -> int:
    """Fusions, copies and the like, with a loop's body counted once for each turn.

    Of a conditional's branches, the longest counts.
    """
    blocks = {}
    for block in (compiled.as_text() or "").split("\n\n"):
        if header := re.search(r"(?m)^(ENTRY )?%(\S+) \(", block):
            blocks["entry" if header[1] else header[2]] = block[header.end() :].splitlines()[1:-1]

    def cost(line: str) -> int:
        kind = re.search(r" = .*? ([a-z][a-z-]*)\(", line)
        if kind is None or re.fullmatch(_FREE, kind[1]):
            return 0
        if kind[1] == "conditional":
            return 1 + max(sum(map(cost, blocks[name])) for name in branches(line))
        if kind[1] not in ("while", "call"):
            return 1
        turns = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
        (inner,) = re.findall(r"(?:body|to_apply)=%([\w.-]+)", line)
        return sum(map(cost, blocks[inner])) * (int(turns[1]) if turns else 1)

    return sum(map(cost, blocks["entry"]))
