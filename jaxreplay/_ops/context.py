"""The settings under which a `Stateful` calls JAX, whatever its caller has set."""

import contextlib
import dataclasses
import operator
from typing import Any

import jax

from jaxreplay._ops.compat import enable_x64, has_mesh, has_x64

_GUARDS = [
    jax.transfer_guard_host_to_device,
    jax.transfer_guard_device_to_host,
    jax.transfer_guard_device_to_device,
]
_PLAIN: dict[Any, Any] = {
    # Steps and batches are meant to move between the host and devices.
    **dict.fromkeys(_GUARDS, "allow"),
    # Steps may hold NaN. These checks would raise only after the state has been donated.
    jax.debug_nans: False,
    jax.debug_infs: False,
    # A state that is not committed to its device would follow the default.
    jax.default_device: None,
    # A key travels as two plain words.
    jax.default_prng_impl: "threefry2x32",
    jax.legacy_prng_key: "allow",
}
_DEFAULTS = [*(_PLAIN | dict.fromkeys(_GUARDS)).values()]  # a guard that was never set is `None`
_VALUE = operator.attrgetter("value")
_UNCHANGED = contextlib.nullcontext()


@dataclasses.dataclass(frozen=True)
class JaxContext:
    """`with context():` sets aside the settings above and the caller's mesh, and applies `x64`."""

    x64: bool = dataclasses.field(default_factory=has_x64)

    def __call__(self) -> contextlib.AbstractContextManager[Any]:
        if [*map(_VALUE, _PLAIN)] == _DEFAULTS and has_x64() == self.x64 and not has_mesh():
            return _UNCHANGED
        with contextlib.ExitStack() as stack:
            for setting, value in _PLAIN.items():
                if (setting.value or value) != value:
                    stack.enter_context(setting(value))
            if has_x64() != self.x64:
                stack.enter_context(enable_x64(self.x64))
            if has_mesh():
                stack.enter_context(jax.set_mesh(None))
            return stack.pop_all()
