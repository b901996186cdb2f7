"""A pickle names each class by its module, so the modules of earlier releases keep their names."""

import sys
import types
from collections.abc import Mapping

_TO_RING = "ring", "starts", "index", "spec", "settings", "types", "state"
_MOVED = {
    "_buffer": "_buffer.buffer",
    "_core": None,
    "_core.buffer": "_buffer.buffer",
    **{f"_core.{name}": f"_ring.{name}" for name in _TO_RING},
    "_goals.sparse": "_goals.hindsight",
    "_hindsight": "_goals.hindsight",
    "_host": None,
    "_host.advisor": "_diagnose.monitor",
    "_host.placement": "_stateful.placement",
    "_host.rate_limit": "_stateful.rate_limit",
    "_host.stateful": "_stateful.stateful",
    "_host.watch": "_diagnose.monitor",
    "_ops.counter": "_ops.dtypes",
    "_samplers.masses": "_samplers.prioritized",
    "_sharded": "_buffer.sharded",
    "_storage.stacking": "_storage.frames",
    "_types": "_ring.types",
    "_views.several": "_views.select",
    "_wrappers": None,
    "_wrappers.mixture": "_buffer.mixture",
    "_wrappers.sharded": "_buffer.sharded",
    "_offload.settings": "_offload.placeholders",
}


def keep_old_names(moved: Mapping[str, str | None] = _MOVED) -> None:
    for old, home in moved.items():
        module = sys.modules.setdefault(f"jaxreplay.{old}", types.ModuleType(f"jaxreplay.{old}"))
        if home:
            vars(module).update(vars(sys.modules[f"jaxreplay.{home}"]) | vars(module))
