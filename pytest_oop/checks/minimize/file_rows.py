"""Selects rows of a file scan by index, so that `input_file_name` and `_metadata` still work."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple, Self

from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from oop_engine.capture.policy import Policy
from pytest_oop.spark.dataframe.internal_query import run_unobserved
from pytest_oop.spark.search.query_runner import suppress_spark_logs

_PARTITION_SHIFT = 33
"""`monotonically_increasing_id` has the partition's index above this many bits."""


class FileRows(NamedTuple):
    dataframe: DataFrame
    id_ranges: Sequence[range]
    """The values of `monotonically_increasing_id` in each partition."""

    @classmethod
    def from_dataframe(cls, dataframe: DataFrame) -> Self | None:
        """Return None unless each row has a file name. It then has the same id in every query."""
        session = dataframe.sparkSession
        # Spark rejects `input_file_name` over several sources, and Sail does not implement it.
        with (
            suppress(PySparkException),
            suppress_spark_logs(session),
            run_unobserved(session, Policy()),
        ):
            if not dataframe.inputFiles():
                return None
            rows = dataframe.select(
                F.monotonically_increasing_id().alias("id"), F.input_file_name().alias("file")
            )
            partitions = rows.groupBy(F.shiftright("id", _PARTITION_SHIFT))
            bounds = sorted(partitions.agg(F.min("id"), F.max("id"), F.min("file")).collect())
            if all(file for *_, file in bounds):
                return cls(dataframe, [range(first, last + 1) for _, first, last, _ in bounds])
        return None

    @property
    def row_count(self) -> int:
        return sum(map(len, self.id_ranges))

    def select_rows(self, indices: Sequence[int]) -> DataFrame:
        """The filter is non-deterministic to Spark, which so moves no expression ahead of it."""
        conditions = [
            f"id BETWEEN {ids.start} AND {ids.stop - 1}"
            for run in _list_runs(indices)
            for ids in self._list_id_ranges(run)
        ]
        # Each evaluation of `monotonically_increasing_id` increments it, so it must occur once.
        condition = " OR ".join(conditions) or "false"
        return self.dataframe.where(
            f"exists(array(monotonically_increasing_id()), id -> {condition})"
        )

    def _list_id_ranges(self, indices: range) -> list[range]:
        id_ranges, offset = [], 0
        for ids in self.id_ranges:
            id_ranges.append(ids[max(indices.start - offset, 0) : max(indices.stop - offset, 0)])
            offset += len(ids)
        return list(filter(None, id_ranges))


def _list_runs(indices: Sequence[int]) -> list[range]:
    """Return the ascending `indices` as ranges of consecutive values."""
    if isinstance(indices, range):
        return [indices]
    groups = groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0])
    runs = ([index for _, index in pairs] for _, pairs in groups)
    return [range(run[0], run[-1] + 1) for run in runs]
