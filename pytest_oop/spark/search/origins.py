"""Follows the rows of a step back to where they came from."""

import json
from collections import defaultdict
from collections.abc import Sequence

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from oop_engine.lineage import Origin
from pytest_oop.spark.internals.columns import quote_name
from pytest_oop.spark.query import expressions
from pytest_oop.spark.query.row_ids import SOURCE_KINDS, RowIdQuery
from pytest_oop.spark.query.steps import QueryStep, QueryStepKind
from pytest_oop.spark.search.files.locator import FileRowLocator
from pytest_oop.spark.search.files.reader import FileReader

_STORED_KINDS = (QueryStepKind.FILE_SOURCE, QueryStepKind.OPAQUE)
"""A table of the catalog is opaque."""
_GROUPING_KINDS = (QueryStepKind.AGGREGATE, QueryStepKind.DISTINCT, QueryStepKind.SET_OPERATION)


class OriginTracer:
    """`rows` is the output of `step` with `ROW_IDS`. Raises `CannotRebuild` if there is no rule.

    Where many rows became one, their ids would not fit in a row, so the trace stops at the key.
    """

    def __init__(self, step: QueryStep) -> None:
        self._locators: dict[QueryStep, FileRowLocator] = {}
        self._query = RowIdQuery(step, self._add_source_id, (*SOURCE_KINDS, *_GROUPING_KINDS))
        self.rows = self._query.output

    def resolve_origins(self, row_ids: Sequence[Sequence[str]]) -> list[Origin]:
        """Return the origin of each row, given its `ROW_IDS`."""
        local_ids = defaultdict[str, set[str]](set)
        for source_index, _, local_id in (each.partition(":") for ids in row_ids for each in ids):
            local_ids[source_index].add(local_id)
        origins = {
            f"{source_index}:{local_id}": origin
            for source_index, ids in local_ids.items()
            for local_id, origin in self._resolve_source_ids(
                self._query.sources[int(source_index)], ids
            ).items()
        }
        return [_merge_origins([origins[row_id] for row_id in ids]) for ids in row_ids]

    def _add_source_id(self, source: QueryStep, name: str) -> DataFrame:
        if source.kind in _STORED_KINDS and not source.parents:
            locator = FileRowLocator(FileReader(source))
            if locator.can_locate_rows():
                self._locators[source] = locator
                return locator.add_row_id(name)
        return _add_row_id(source, name)

    def _resolve_source_ids(self, source: QueryStep, local_ids: set[str]) -> dict[str, Origin]:
        locator = self._locators.get(source)
        return locator.resolve_ids(local_ids) if locator else _resolve_ids(source, local_ids)


def _add_row_id(source: QueryStep, name: str) -> DataFrame:
    """Return the output of `source` with a last column `name`, which identifies each row."""
    rows = source.dataframe
    if source.kind is QueryStepKind.LOCAL_SOURCE:
        return rows.coalesce(1).withColumn(name, F.monotonically_increasing_id())
    if source.kind is QueryStepKind.AGGREGATE and (names := _list_key_names(source)):
        key = F.to_json(F.struct(*map(quote_name, names)), {"ignoreNullFields": "false"})
        return rows.withColumn(name, key)
    return rows.withColumn(name, F.lit(""))


def _list_key_names(aggregation: QueryStep) -> list[str]:
    """Return no names if one is repeated, since it then cannot be selected."""
    names = aggregation.dataframe.columns
    key_names = names[: expressions.count_grouping_keys(aggregation)]
    return key_names if all(names.count(name) == 1 for name in key_names) else []


def _resolve_ids(source: QueryStep, local_ids: set[str]) -> dict[str, Origin]:
    if source.kind is QueryStepKind.LOCAL_SOURCE:
        return {local_id: Origin(index=int(local_id)) for local_id in local_ids}
    return {each: Origin.from_key(json.loads(each)) if each else Origin() for each in local_ids}


def _merge_origins(origins: Sequence[Origin]) -> Origin:
    return origins[0] if len(origins) == 1 else Origin.from_sides(*origins)
