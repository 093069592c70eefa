"""Builds a boolean column that is true for the rows on which an expression raises.

Two of Spark's `try_` functions catch any error of their argument. That is not documented, so it is
probed once for each session. Where it does not hold, the failing values are found by bisection.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from oop_engine.attached_state import StateKey
from pytest_oop.spark.internals.columns import quote_name
from pytest_oop.spark.internals.dataframes import collect_to_local_dataframe
from pytest_oop.spark.search.query_runner import QueryRunner, is_resolvable
from pytest_oop.spark.search.spark_errors import SparkFailure

_MAX_LISTED_HASHES = 4096
_MAX_LOCAL_VALUES = 100_000
MAX_ROW_COUNT = 2**31 - 1
_CAN_CATCH_KEY = StateKey[bool]("can_catch_errors")


def flag_by_hash(value: Column) -> Column:
    """About three times as fast as `flag_by_text`, but it rejects maps."""
    return F.try_add(F.lit("2000-01-01").cast("date"), F.hash(value).bitwiseAND(1)).isNull()


def flag_by_text(value: Column) -> Column:
    return F.try_to_binary(F.struct(value).cast("string"), F.lit("utf-8")).isNull()


def can_catch_errors(runner: QueryRunner) -> bool:
    def probe_flags() -> bool:
        value = F.when(F.col("id") == 1, F.raise_error("probe")).otherwise(0)
        flags = runner.session.range(2, numPartitions=1).select(
            flag_by_hash(value), flag_by_text(value)
        )
        rows: list[object] = []
        runner.find_failure(lambda: rows.extend(flags.collect()))
        return rows == [(False, False), (True, True)]

    return _CAN_CATCH_KEY.ensure(runner.session, probe_flags)


def select_rows(rows: DataFrame, condition: Column) -> DataFrame:
    """Filter `rows`. The limit keeps the optimizer from moving a later filter ahead of this one."""
    return rows.where(condition).limit(MAX_ROW_COUNT)


def collect_distinct_values(
    runner: QueryRunner, rows: DataFrame, names: Sequence[str], value: Column
) -> DataFrame:
    """Return the distinct values of `names` as local rows, so that a bisection reads no file.

    Return `rows` if there are too many, or if `value` cannot be computed from them alone.
    """
    with suppress(Exception):
        query = rows.select(*map(quote_name, names)).distinct().limit(_MAX_LOCAL_VALUES + 1)
        local_rows = runner.run_query(partial(collect_to_local_dataframe, query))
        if (
            is_resolvable(lambda: local_rows.select(value))
            and local_rows.count() <= _MAX_LOCAL_VALUES
        ):
            return local_rows
    return rows


class FailingKeys(NamedTuple):
    key_hash: Column
    failures_by_hash: dict[int, SparkFailure]
    is_complete: bool

    def create_flag(self) -> Column:
        return self.key_hash.isin(list(self.failures_by_hash))


def bisect_keys(
    runner: QueryRunner,
    rows: DataFrame,
    keys: Sequence[Column],
    evaluate: Callable[[DataFrame], object],
    max_count: int,
) -> FailingKeys:
    """Find up to `max_count` values of `keys` for whose `rows`, taken alone, `evaluate` raises."""
    # `xxhash64` skips a null and rejects a map, but it is far faster than JSON.
    key_hash = F.xxhash64(F.lit(0), *(part for key in keys for part in (key.isNull(), key)))
    if not is_resolvable(lambda: rows.select(key_hash)):
        key_hash = F.xxhash64(F.to_json(F.struct(F.lit(0), *keys)))
    failures: dict[int, SparkFailure] = {}
    # Each entry is a range of hashes, with the hashes in it once they are few enough to list.
    pending: list[tuple[int, int, list[int] | None]] = [(-(2**63), 2**63 - 1, None)]
    while pending and len(failures) < max_count:
        low, high, hashes = pending.pop()
        subset = select_rows(rows, key_hash.between(low, high))
        if (failure := runner.find_failure(partial(evaluate, subset))) is None:
            continue
        if hashes is None:
            query = subset.select(key_hash).distinct().limit(_MAX_LISTED_HASHES + 1)
            listed_hashes = sorted(row[0] for row in runner.run_query(query.collect))
            if len(listed_hashes) > _MAX_LISTED_HASHES:
                middle = (low + high) // 2
                pending += [(middle + 1, high, None), (low, middle, None)]
                continue
            hashes = listed_hashes
        if len(hashes) == 1:
            failures[hashes[0]] = failure
        elif hashes:
            halves = hashes[len(hashes) // 2 :], hashes[: len(hashes) // 2]
            pending += [(half[0], half[-1], half) for half in halves]
    return FailingKeys(key_hash, failures, is_complete=not pending)
