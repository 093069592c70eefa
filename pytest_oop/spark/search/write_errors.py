"""Finds the rows that the target of a write rejected.

A search never repeats a write, so it selects them by the rule that Spark's error names.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import sqlglot
from pyspark.sql import Column, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StructField
from sqlglot import exp

from oop_engine.driver.manifest import MAX_RECORDS_PER_GROUP
from oop_engine.introspection import get_call_site
from oop_engine.lineage import Origin
from pytest_oop.spark.dataframe.internal_query import can_run_again
from pytest_oop.spark.internals.columns import quote_name
from pytest_oop.spark.query.model import Query
from pytest_oop.spark.query.rebuilder import append_step
from pytest_oop.spark.query.sql_commands import find_source_query, find_write_keyword
from pytest_oop.spark.query.steps import QueryStep, get_step
from pytest_oop.spark.search.candidates import CandidateRows
from pytest_oop.spark.search.confirmation import ConfirmedRow
from pytest_oop.spark.search.findings import StepFinding
from pytest_oop.spark.search.query_runner import QueryRunner
from pytest_oop.spark.search.spark_errors import SparkFailure

_MERGE_PATTERN = re.compile(r"MERGE_CARDINALITY_VIOLATION|MULTIPLE_SOURCE_ROW_MATCHING_TARGET_ROW")
_NULL_PATTERN = re.compile(r"NOT_NULL_ASSERT_VIOLATION|NOT_NULL_CONSTRAINT_VIOLATED")
_MATCH_COUNT = "matching_source_rows"
_NOT_REPEATED_HINT = "these rows were selected by that rule, and not by repeating the write"


class _Rejection(NamedTuple):
    step: QueryStep
    flag: Column
    column_names: list[str]
    hint: str


def search_statement(
    runner: QueryRunner, outputs: Sequence[QueryStep], text: str, failure: SparkFailure
) -> list[StepFinding]:
    """Search the SQL statement `text`. If it stores a query's result, `outputs` is that query."""
    if _MERGE_PATTERN.search(failure.message):
        return _search_merge(runner, sqlglot.parse_one(text, dialect="spark"), failure)
    if not (find_write_keyword(text) == "INSERT" and find_source_query(text)):
        return []
    insert = sqlglot.parse_one(text, dialect="spark")
    table = insert.this  # With a column list, it is a `Schema`.
    if (
        not isinstance(table, exp.Table)
        or table.args.get("partition")
        or insert.args.get("by_name")
    ):
        return []
    return search_insert(runner, outputs[0], "INSERT", _format_table_name(table), failure)


def _format_table_name(table: exp.Table) -> str:
    return ".".join(part.sql("spark") for part in table.parts)


def _search_merge(runner: QueryRunner, merge: exp.Expr, failure: SparkFailure) -> list[StepFinding]:
    """Find the source rows of `merge` that match the same target row."""
    rejection = _create_merge_rejection(runner.session, merge)
    findings = _collect_findings(runner, rejection, "MERGE", failure)
    for finding in findings:
        finding.input_count = None  # The step has only the source rows that match.
        for index, row in enumerate(finding.rows):
            *sides, _ = row.candidate.origin.sides or (Origin(), Origin())  # Without the target's.
            origin = sides[0] if len(sides) == 1 else Origin.from_sides(*sides)
            finding.rows[index] = row._replace(candidate=row.candidate._replace(origin=origin))
    return findings


def _create_merge_rejection(session: SparkSession, merge: exp.Expr) -> _Rejection:
    target, source, condition = merge.this, merge.args["using"], merge.args["on"]
    read_names = list(dict.fromkeys(each.name.lower() for each in condition.find_all(exp.Column)))
    table = session.table(_format_table_name(target))
    keys = [quote_name(name) for name in table.columns if name.lower() in read_names]
    target_alias, source_alias = quote_name(target.alias_or_name), source.alias_or_name or "source"
    query = exp.select("*").from_(source.copy())
    query.set("with_", merge.args.get("with_"))
    source_rows = session.sql(query.sql("spark"))
    for step in Query(get_step(source_rows)).steps:
        if step.sql_text == query.sql("spark"):
            step.sql_line = None  # It is not the user's text.
    target_keys = table.select(*keys).distinct().alias(target.alias_or_name)
    matches = source_rows.alias(source_alias).join(target_keys, F.expr(condition.sql("spark")))
    partition = ", ".join(f"{target_alias}.{key}" for key in keys)
    counted = matches.selectExpr(
        f"{quote_name(source_alias)}.*",
        f"count(*) OVER (PARTITION BY {partition}) AS {_MATCH_COUNT}",
    )
    names = [name for name in source_rows.columns if name.lower() in read_names]
    hint = "no single row fails: these source rows share a target row. Deduplicate the source"
    return _Rejection(get_step(counted), F.col(_MATCH_COUNT) > 1, names, hint)


def search_insert(
    runner: QueryRunner, output: QueryStep, method: str, table_name: str, failure: SparkFailure
) -> list[StepFinding]:
    """Find the rows of `output` that do not fit the columns of the table `table_name`."""
    if not failure.error_class:
        return []
    fields, names = runner.session.table(table_name).schema.fields, output.dataframe.columns
    if method == "saveAsTable":  # The others match columns by position.
        fields_by_name = {field.name.lower(): field for field in fields}
        fields = [fields_by_name[name.lower()] for name in names]
    flags = {
        name: flag
        for name, field in zip(names, fields, strict=True)
        if (flag := _create_column_flag(F.col(quote_name(name)), field, failure)) is not None
    }
    if not (flags and can_run_again(Query(output))):
        return []
    counts = output.dataframe.agg(*(F.count_if(flag) for flag in flags.values()))
    failing_names = [
        n for n, count in zip(flags, runner.run_query(counts.collect)[0], strict=True) if count
    ]
    if not failing_names:
        return []
    flag = F.array_contains(F.array(*(flags[name] for name in failing_names)), True)
    hint = f"the schema of {table_name} does not allow their values of {', '.join(failing_names)}"
    rejection = _Rejection(output, flag, failing_names, hint)
    return _collect_findings(runner, rejection, f"{method}({table_name})", failure)


def _create_column_flag(value: Column, field: StructField, failure: SparkFailure) -> Column | None:
    """Return a flag that is true if writing `value` to `field` raises the class of `failure`."""
    if _NULL_PATTERN.search(failure.error_class) and not field.nullable:
        return value.isNull()
    if failure.error_class == "CAST_OVERFLOW_IN_TABLE_INSERT":
        return value.isNotNull() & value.try_cast(field.dataType).isNull()
    declared_type = field.metadata.get("__CHAR_VARCHAR_TYPE_STRING", "")
    length_match = re.fullmatch(r"(?:var)?char\((\d+)\)", declared_type)
    if failure.error_class == "EXCEED_LIMIT_LENGTH" and length_match:
        return F.length(F.rtrim(value.cast("string"))) > int(length_match[1])
    return None


def _collect_findings(
    runner: QueryRunner, rejection: _Rejection, label: str, failure: SparkFailure
) -> list[StepFinding]:
    input_step, flag, column_names, hint = rejection
    if not can_run_again(Query(input_step)):
        return []
    counts = input_step.dataframe.agg(F.count("*"), F.count_if(flag))
    input_count, row_count = runner.run_query(counts.collect)[0]
    rows = CandidateRows(runner, input_step, flag, column_names, MAX_RECORDS_PER_GROUP)
    step = replace(append_step(input_step, "where", "true"), label=label, location=get_call_site())
    finding = StepFinding(step, rows.schema, column_names, input_count, is_complete=True)
    finding.rows = [ConfirmedRow(candidate, failure, True) for candidate in rows.candidates]
    finding.omitted_count, finding.hints = row_count - len(finding.rows), [hint, _NOT_REPEATED_HINT]
    return [finding]
