"""Formats the body of a test that builds the rows on which Spark itself raised."""

import ast
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress

from oop_engine.capture.failure_details import RowSchema
from oop_engine.introspection import Location
from oop_engine.replay.call_site_frame import find_function_node
from pytest_oop.spark.query import methods
from pytest_oop.testgen.expression_writer import ExpressionWriter, ImportReference

_FIELD_DEFAULTS: Sequence[tuple[str, object]] = (("nullable", True), ("metadata", {}))


def format_dataframe_statements(
    writer: ExpressionWriter, schema: RowSchema, row_lines: Sequence[str]
) -> Iterator[str]:
    """Yield the lines that define `failing_df`. Each of `row_lines` is an item of a list."""
    yield "fields = ["
    for field in json.loads(schema.schema_json)["fields"]:
        attributes = dict(item for item in field.items() if item not in _FIELD_DEFAULTS)
        yield f"    {writer.format_expression(attributes)},"
    yield "]"
    yield from ("rows = [", *(f"    {line}" for line in row_lines), "]")
    struct_type = writer.format_expression(ImportReference("pyspark.sql.types", "StructType"))
    schema_expression = f"{struct_type}.fromJson({{'fields': fields}})"
    yield f"failing_df = oop_spark.createDataFrame(rows, {schema_expression})"


def is_dataframe_transformation(source: str, location: Location) -> bool:
    """Return whether the function at `location` can be called with a DataFrame, and returns one.

    It must be at the top level of `source`, and apply the step to its only required parameter.
    """
    function = None
    with suppress(SyntaxError, ValueError):  # Redaction may have changed the source.
        function = find_function_node(source, location)
    if function is None or function.col_offset or None in function.args.kw_defaults:
        return False
    parameters = [*function.args.posonlyargs, *function.args.args]
    has_result = any(isinstance(node, ast.Return) and node.value for node in ast.walk(function))
    if len(parameters) - len(function.args.defaults) != 1 or not has_result:
        return False
    return any(
        _get_receiver_name(node) == parameters[0].arg
        for node in ast.walk(function)
        if isinstance(node, ast.Call) and node.lineno <= location.line <= (node.end_lineno or 0)
    )


def _get_receiver_name(call: ast.Call) -> str | None:
    """Return the variable on which the chain of DataFrame methods that ends in `call` starts."""
    match call.func:
        case ast.Attribute(ast.Call() as previous_call):
            return _get_receiver_name(previous_call)
        case ast.Attribute(ast.Name(name), method):
            is_step = method in methods.DATAFRAME_RULES or method in methods.GROUPING_METHODS
            return name if is_step else None
    return None
