"""Gives the debugger the DataFrames of a failed step, and tries expressions on its rows."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import FrameType

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from oop_engine.capture.failure_details import RowSchema
from oop_engine.capture.policy import Policy
from oop_engine.errors import OopError
from oop_engine.replay.live_step import TrialResult
from pytest_oop.spark.dataframe.internal_query import run_unobserved
from pytest_oop.spark.internals.dataframes import collect_to_local_dataframe, copy_column_identity
from pytest_oop.spark.query.steps import QueryStep
from pytest_oop.spark.search.query_runner import QueryRunner, suppress_spark_logs
from pytest_oop.spark.search.spark_errors import SparkFailure


class LiveQueryStep:
    """The `LiveStep` of a step that read `input_step`, and that was built in `frame`."""

    def __init__(self, input_step: QueryStep, frame: FrameType) -> None:
        self.frame_globals: Mapping[str, object] = frame.f_globals
        self.frame_locals: Mapping[str, object] = dict(frame.f_locals)
        self._input_step = input_step
        self._session = input_step.handle.session

    def create_dataframes(self, rows: Sequence[object], schema: RowSchema) -> dict[str, DataFrame]:
        dataframes = {}
        with suppress(Exception):  # The job may have stopped its session.
            dataframes["input_df"] = self._input_step.dataframe
            dataframes["failing_df"] = self._create_dataframe(rows, schema)
        return dataframes

    def try_expression(
        self, expression: object, rows: Sequence[object], schema: RowSchema, ranges: Sequence[range]
    ) -> list[TrialResult]:
        if not isinstance(expression, Column | str):
            raise OopError(
                f"the expression must be a Column or SQL text, not {type(expression).__name__}"
            )
        try:
            with suppress_spark_logs(self._session), run_unobserved(self._session, Policy()):
                column = F.expr(expression) if isinstance(expression, str) else expression
                local_rows = collect_to_local_dataframe(self._create_dataframe(rows, schema))
                return list(map(partial(self._evaluate_column, column, local_rows), ranges))
        except Exception as error:
            message = SparkFailure.from_error(error).message.partition(" SQLSTATE:")[0]
            raise OopError(f"the expression cannot run: {message}") from None

    def _create_dataframe(self, rows: Sequence[object], schema: RowSchema) -> DataFrame:
        struct_type = StructType.fromJson(json.loads(schema.schema_json))
        return self._session.createDataFrame(rows, struct_type)

    def _evaluate_column(self, column: Column, rows: DataFrame, indices: range) -> TrialResult:
        subset = rows.offset(indices.start).limit(len(indices)).coalesce(1)
        if subset.columns == self._input_step.dataframe.columns:  # It is not a group's key.
            subset = copy_column_identity(self._input_step.dataframe, subset)
        output = subset.select(column)
        output.columns  # noqa: B018 (Connect analyzes only now)
        values: list[object] = []
        failure = QueryRunner(self._session).find_failure(
            lambda: values.extend(row[0] for row in output.collect())
        )
        return TrialResult(values, failure.summary if failure else "")
