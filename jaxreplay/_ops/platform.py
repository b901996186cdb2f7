"""Code that differs between platforms. Shapes never do, so a state can move between them."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

from jax import lax
from jax.extend.backend import backends

from jaxreplay._ops.devices import Device

T = TypeVar("T")

FORCED: str | None = None  # "gpu" or "tpu": lets the tests run that platform's code on a CPU


def shares_memory_with_host(device: Device) -> bool:
    """Whether its arrays become NumPy's at no cost."""
    return device.platform == "cpu"


def competes_with_host(device: Device) -> bool:
    """Whether work that is queued for it takes the cores on which Python runs."""
    return device.platform == "cpu"


def present() -> Collection[str]:
    """The platforms that this process can run on."""
    return backends().keys()


def choose(
    *arguments: Any,
    default: Callable[..., T],
    gpu: Callable[..., T] | None = None,
    tpu: Callable[..., T] | None = None,
) -> T:
    """Call the function for the platform that the program is compiled for.

    All give the same result, so those for absent platforms are left out, which halves the tracing.
    """
    if FORCED:
        return ({"gpu": gpu, "tpu": tpu}[FORCED] or default)(*arguments)
    special = {"cuda": gpu, "rocm": gpu, "tpu": tpu}
    if given := {name: x for name, x in special.items() if x and name in present()}:
        return lax.platform_dependent(*arguments, default=default, **given)
    return default(*arguments)
