"""Devices cannot be pickled, so a pickle holds their names and looks them up again."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding


def named(value: Any) -> Any:
    """A device, mesh or sharding as a tuple that `found` turns back. Anything else is unchanged."""
    if isinstance(value, jax.Device):
        return value.platform, value.id
    if isinstance(value, Mesh):
        devices = [named(device) for device in value.devices.flat]
        return _mesh, devices, value.devices.shape, value.axis_names, value.axis_types
    if isinstance(value, NamedSharding):
        return _sharding, named(value.mesh), value.spec
    if isinstance(value, Sharding) and len(value.device_set) == 1:
        return named(*value.device_set)
    return value


def found(name: Any) -> Any:
    if not isinstance(name, tuple):
        return name
    if callable(name[0]):
        return name[0](*name[1:])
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
