"""Devices: which is the default, how arrays leave them, and their names.

A device cannot be pickled, so a pickle holds its name and looks it up again.
"""

from typing import Any, TypeAlias

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, Sharding

Device: TypeAlias = Any  # `jax.Device`, which mypy does not take for a type
Named: TypeAlias = Any  # tuples of plain values


def first() -> Device:
    return jax.local_devices()[0]


def default() -> Device:
    """Where the caller's new arrays go."""
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str) else chosen or first()


def to_host(tree: Any) -> Any:
    """As NumPy. If an array spans several processes, all of them must call this."""

    def leaf(array: object) -> object:
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            return multihost_utils.process_allgather(array, tiled=True)
        return array

    return jax.device_get(jax.tree.map(leaf, tree))


def named(value: object) -> Named:
    """A device, mesh or sharding as a tuple that `found` turns back. Anything else is unchanged."""
    if isinstance(value, jax.Device):
        return value.platform, value.id
    if isinstance(value, Mesh):
        devices = [named(device) for device in value.devices.flat]
        return "mesh", devices, value.devices.shape, value.axis_names, value.axis_types
    if isinstance(value, NamedSharding):
        return "sharding", named(value.mesh), value.spec
    if isinstance(value, Sharding) and len(value.device_set) == 1:
        return named(*value.device_set)
    return value


def found(name: Named) -> Any:
    if not isinstance(name, tuple):
        return name
    if name[0] in ("mesh", _mesh):  # pickles of earlier releases name the functions
        return _mesh(*name[1:])
    if name[0] in ("sharding", _sharding):
        return _sharding(*name[1:])
    for device in jax.devices(name[0]):
        if device.id == name[1]:
            return device
    raise ValueError(
        f"This pickle needs {name[0]} device {name[1]}, which this process does not have. "
        "To move a buffer to other devices, use jaxreplay.save and load."
    )


def _mesh(devices: list[Any], shape: tuple[int, ...], names: Any, types: Any) -> Mesh:
    return Mesh(np.reshape(list(map(found, devices)), shape), names, axis_types=types)


def _sharding(mesh: Any, spec: Any) -> NamedSharding:
    return NamedSharding(found(mesh), spec)
