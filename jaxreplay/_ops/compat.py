"""What differs between the releases of JAX that are supported."""

from collections.abc import Callable
from typing import Any

import jax
import jax.experimental
import jax.extend.core
from jax.sharding import PartitionSpec as P

from jaxreplay._ops.devices import Device

_VERSION = jax.__version_info__[:3]
_FULL = 0, 10, 2  # from here on, Sharded and the checkpoints of Orbax work too
_FOR_ONE_THREAD = 2**18  # bytes; on CPU, a second thread pays off only for a larger batch


def require_recent(feature: str) -> None:
    if _VERSION < _FULL:
        needed = ".".join(map(str, _FULL))
        raise ImportError(
            f"{feature} needs JAX {needed} or later, but {jax.__version__} is installed. Run: "
            f'pip install "jax>={needed}". The rest of jaxreplay works with this JAX.'
        )


# Its results are equal within one level of tracing, and unequal inside a loop's body.
current_trace: Callable[[], Any] = getattr(jax.extend.core, "get_opaque_trace_state", None) or (
    lambda: jax.core.get_opaque_trace_state("flax")  # type: ignore[attr-defined,unused-ignore]
)


enable_x64: Any = getattr(jax if hasattr(jax, "enable_x64") else jax.experimental, "enable_x64")  # noqa: B009


def has_x64() -> bool:
    return jax.config.jax_enable_x64  # type: ignore[attr-defined,unused-ignore]


def has_mesh() -> bool:
    """Whether the caller is under `jax.set_mesh`. Older releases cannot set a mesh aside."""
    return _VERSION >= _FULL and not jax.sharding.get_abstract_mesh().empty


def without_explicit_axes(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`, leaving it to XLA to shard what is inside. Results are replicated."""
    if _VERSION >= _FULL:
        for leaf in jax.tree.leaves(arguments):
            if (mesh := jax.typeof(leaf).sharding.mesh).explicit_axes:
                with jax.sharding.use_abstract_mesh(mesh):
                    automatic = jax.sharding.auto_axes(
                        function, axes=mesh.explicit_axes, out_sharding=P()
                    )
                    return automatic(*arguments)
    return function(*arguments)


def program_options(device: Device, batch_bytes: int) -> dict[str, Any] | None:
    """On CPU, XLA hands every read of a large array to several threads, however little it reads.

    For a small batch, waking them takes longer than the reads. Older releases lack this option.
    """
    if device.platform != "cpu" or batch_bytes > _FOR_ONE_THREAD or _VERSION < _FULL:
        return None
    options: dict[str, Any] = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    if _VERSION < (0, 11):
        # XLA's older code generator takes a third less time, and such small kernels run as fast.
        options["xla_cpu_use_fusion_emitters"] = False
    return options
