"""Pickles name a class by its module, so the modules of earlier releases keep their names."""

import sys
import types

_MOVED = {
    "_buffer": ["_core.buffer"],
    "_hindsight": ["_goals.hindsight", "_goals.sparse"],
    "_sharded": ["_wrappers.sharded"],
    "_types": ["_core.types"],
}


def keep_old_names() -> None:
    for old, homes in _MOVED.items():
        module = sys.modules[f"jaxreplay.{old}"] = types.ModuleType(f"jaxreplay.{old}")
        for home in homes:
            vars(module).update(vars(sys.modules[f"jaxreplay.{home}"]) | vars(module))
