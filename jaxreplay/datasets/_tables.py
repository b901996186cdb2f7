"""Finds an episode's rows in parquet files, and reads its columns.

Parquet is read a group of rows at a time, and one group may hold thousands of episodes. So each
file is indexed once, and the groups that were read last are kept.
"""

import collections
import functools
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxreplay._ops.dtypes import HostArray
from jaxreplay._util.messages import require
from jaxreplay.datasets._files import Unreadable, check_holds, reading


class Span(NamedTuple):
    """Consecutive rows of one group."""

    path: Path
    group: int
    start: int
    length: int


class Tables:
    def __init__(self, readers: int) -> None:
        """`readers` is how many different lists of columns are read for each episode."""
        self.arrow, self.parquet = (require(x, "datasets") for x in ("pyarrow", "pyarrow.parquet"))
        self.episodes_in = functools.cache(self._episodes_in)
        self.metadata = functools.lru_cache(4)(self.parquet.read_metadata)
        self.group = functools.lru_cache(readers)(self._group)

    def records(self, path: Path, without: str) -> list[dict[str, Any]]:
        """The rows of a small table. Columns whose names begin so are not read."""
        with reading(path), self.parquet.ParquetFile(path) as file:
            names = [name for name in file.schema_arrow.names if not name.startswith(without)]
            return file.read(names).to_pylist()

    def all_of(self, path: Path) -> list[Span]:
        with reading(path):
            metadata = self.metadata(path)
        groups = range(metadata.num_row_groups)
        return [Span(path, group, 0, metadata.row_group(group).num_rows) for group in groups]

    def columns(self, spans: Iterable[Span], names: tuple[str, ...]) -> Any:
        """As an Arrow table."""
        parts = [self.group(x.path, x.group, names).slice(x.start, x.length) for x in spans]
        return self.arrow.concat_tables(parts, promote_options="permissive")

    def as_numpy(self, column: Any, where: str) -> HostArray:
        """A column of numbers, or of lists of them to any depth."""
        array, shape = column.combine_chunks(), [len(column)]
        while not array.null_count:
            array = getattr(array, "storage", array)  # Hugging Face has types of its own for lists
            if not hasattr(array, "value_lengths"):
                return np.array(array.to_numpy(zero_copy_only=False)).reshape(shape)
            if (lengths := array.value_lengths().to_numpy()).min() != lengths.max():
                break
            array, shape = array.flatten(), [*shape, int(lengths[0])]
        raise Unreadable(
            f"{where} has empty cells, or lists of varying length. If it is an observation, leave "
            "it out with fields=."
        )

    def _episodes_in(self, path: Path) -> dict[int, list[Span]]:
        found = collections.defaultdict(list)
        with reading(path), self._opened(path) as file:
            check_holds(path, file.schema_arrow.names, ["episode_index"], "Is it one of LeRobot?")
            numbers = file.read(["episode_index"]).column(0).to_numpy()
        firsts = np.cumsum([0, *(span.length for span in self.all_of(path))])
        bounds = np.union1d(firsts, np.flatnonzero(np.diff(numbers)) + 1).tolist()
        for start, stop in itertools.pairwise(bounds):
            group = int(np.searchsorted(firsts, start, "right")) - 1
            span = Span(path, group, start - int(firsts[group]), stop - start)
            found[int(numbers[start])].append(span)
        return dict(found)

    def _group(self, path: Path, group: int, names: tuple[str, ...]) -> Any:
        with reading(path), self._opened(path) as file:
            fix = "meta/info.json lists it. If it is an observation, leave it out with fields=."
            check_holds(path, file.schema_arrow.names, names, fix)
            return file.read_row_group(group, names, use_threads=False)

    def _opened(self, path: Path) -> Any:
        return self.parquet.ParquetFile(path, metadata=self.metadata(path))
