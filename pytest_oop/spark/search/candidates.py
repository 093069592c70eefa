"""Collects the input rows that a flag selects, with their origins."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from oop_engine.lineage import Origin
from pytest_oop.spark.internals.dataframes import collect_to_local_dataframe
from pytest_oop.spark.query import expressions
from pytest_oop.spark.query.model import Query
from pytest_oop.spark.query.row_ids import ROW_IDS
from pytest_oop.spark.query.steps import QueryStep
from pytest_oop.spark.search.failure_flags import select_rows
from pytest_oop.spark.search.origins import OriginTracer
from pytest_oop.spark.search.query_runner import QueryRunner

_FLAG = "oop_is_failing"


class Candidate(NamedTuple):
    values: tuple[object, ...]
    origin: Origin
    row_ids: tuple[str, ...]
    local_index: int
    """Its position in the collected rows."""


class CandidateRows:
    """Up to `max_count` output rows of `step` for which `flag` is true, in the order of origin.

    Another column of a row may fail too, and the query may have pruned that one. The computed
    columns, except `read_columns`, are then null, and are listed in `omitted_columns`.
    """

    def __init__(
        self,
        runner: QueryRunner,
        step: QueryStep,
        flag: Column,
        read_columns: Sequence[str],
        max_count: int,
    ) -> None:
        self.step = step
        self.schema: StructType = step.dataframe.schema
        self.omitted_columns: list[str] = []
        self._runner = runner
        self._flag = flag
        self._max_count = max_count
        self._tracer: OriginTracer | None = None
        with suppress(Exception):  # The rows are worth showing without their origins.
            self._tracer = OriginTracer(step)
        if runner.find_failure(self._collect_rows):
            computed_names = _list_computed_columns(step) - set(read_columns)
            self.omitted_columns = [name for name in self.schema.names if name in computed_names]
            if not self.omitted_columns or runner.find_failure(self._collect_rows):
                self._tracer = None
                runner.run_query(self._collect_rows)

    def _collect_rows(self) -> None:
        rows = self.step.dataframe.withColumn(ROW_IDS, F.array().cast("array<string>"))
        rows = self._tracer.rows if self._tracer else rows
        # Not a plain filter, since the flag may contain a window function.
        rows = rows.withColumn(_FLAG, self._flag).where(_FLAG).drop(_FLAG).limit(self._max_count)
        rows = (
            rows.withColumns(
                {
                    name: F.lit(None).cast(self.schema[name].dataType)
                    for name in self.omitted_columns
                }
            )
            if self.omitted_columns
            else rows
        )
        self._local_rows = collect_to_local_dataframe(rows)

    @cached_property
    def candidates(self) -> list[Candidate]:
        rows = self._runner.run_query(self._local_rows.collect)
        row_ids = [tuple(row[-1]) for row in rows]
        origins = [Origin()] * len(rows)
        with suppress(Exception):  # A file may be gone, or out of the driver's reach.
            origins = self._tracer.resolve_origins(row_ids) if self._tracer else origins
        candidates = (
            Candidate(row[:-1], origin, ids, index)
            for index, (row, origin, ids) in enumerate(zip(rows, origins, row_ids, strict=True))
        )
        return sorted(candidates, key=lambda candidate: _get_sort_key(candidate.origin))

    def list_hints(self) -> list[str]:
        """Return what a report must say about these rows."""
        names = ", ".join(self.omitted_columns)
        hint = f"not computed, and shown as None, because one of them fails: {names}"
        return [hint] if names else []

    def create_local_subset(self, start: int, stop: int) -> DataFrame:
        """Return the collected rows in a range of `local_index`, with no need to read the input.

        `coalesce` keeps the optimizer from evaluating later steps on them before it has pruned.
        """
        return self._local_rows.drop(ROW_IDS).offset(start).limit(stop - start).coalesce(1)

    def create_traced_subset(self, start: int, stop: int) -> DataFrame | None:
        """Like `create_local_subset`, but read from the input, so that bound columns resolve."""
        chosen = [each for each in self.candidates if start <= each.local_index < stop]
        if self._tracer is None:
            return None
        is_chosen = F.concat_ws("\n", ROW_IDS).isin(["\n".join(each.row_ids) for each in chosen])
        return select_rows(self._tracer.rows, is_chosen).drop(ROW_IDS)


def _list_computed_columns(step: QueryStep) -> set[str]:
    """Return the names that an expression produces, in `step` or upstream."""
    computed_names: set[str] = set()
    for ancestor in Query(step).steps:
        for name, value in expressions.get_produced_columns(ancestor).items():
            inner = value.children[0] if value.name == name and value.children else value
            if inner.children or not computed_names.isdisjoint(inner.path):
                computed_names.add(name)
    return computed_names


def _get_sort_key(origin: Origin) -> tuple[object, ...]:
    first = origin.sides[0] if origin.sides else origin
    return first.file or "", first.line or first.row or first.index or 0, str(origin)
