"""Readers of published datasets. Those of HDF5, parquet and videos need the `datasets` extra.

A reader returns `Episodes`, which `Stateful.from_episodes` and `add_episodes` take. A file that is
missing raises `FileNotFoundError`, and one that cannot be read `ValueError`, each with its name.
"""

from jaxreplay.datasets._d4rl import d4rl
from jaxreplay.datasets._drq import drq
from jaxreplay.datasets._episodes import Episodes
from jaxreplay.datasets._lerobot import lerobot
from jaxreplay.datasets._minari import minari
from jaxreplay.datasets._ogbench import ogbench
from jaxreplay.datasets._rlds import rlds
from jaxreplay.datasets._robomimic import robomimic
from jaxreplay.datasets._statistics import Statistics, statistics

__all__ = [
    "Episodes",
    "Statistics",
    "d4rl",
    "drq",
    "lerobot",
    "minari",
    "ogbench",
    "rlds",
    "robomimic",
    "statistics",
]

for _name in __all__:  # so that errors and pickles name no private module
    globals()[_name].__module__ = __name__
