"""Failures of each shape that format 2 added. Each `fail_*` raises `JobFailed`, with no JVM."""

import datetime
import json
import os
import sys
from decimal import Decimal

from pyspark.errors import ArithmeticException

from oop_engine.capture.failure_details import GroupDetails, RowSchema, SqlPosition
from oop_engine.capture.operators import Operator, OperatorKind, allocate_step_id
from oop_engine.driver.action import Action
from oop_engine.driver.driver_failures import DriverFailure, build_failure_batch, report_failed_rows
from oop_engine.driver.explanation import ExplainedStep, Explanation, Finding
from oop_engine.introspection import Location
from oop_engine.lineage import Origin, Step
from oop_engine.values.arguments import Arguments
from oop_engine.values.rows import create_row

COLUMN_TYPES = {
    "order_id": "string",
    "customer_id": "string",
    "amount": "decimal(10,2)",
    "qty": "integer",
    "day": "date",
    "password": "string",
    "note": "string",
    "tags": {"type": "array", "elementType": "string", "containsNull": True},
}
FIELDS = [
    {"name": name, "type": data_type, "nullable": True, "metadata": {}}
    for name, data_type in COLUMN_TYPES.items()
]
SCHEMA = RowSchema.from_json(json.dumps({"type": "struct", "fields": FIELDS}), ["amount", "qty"])
QUERY = "SELECT order_id,\n       amount / qty\nFROM orders"


def create_order(order_id, customer_id="C01", amount="27.50"):
    planted = f"planted-{order_id}-value"
    values = order_id, customer_id, Decimal(amount), 0, datetime.date(2026, 3, 1), planted, None, []
    return dict(zip(COLUMN_TYPES, values, strict=True))


def derive(factor):
    return sys._getframe(), Location(__file__, sys._getframe().f_lineno, "derive")


def raise_for_rows(rows, name="withColumn(unit_price)", **options):
    step = Step(allocate_step_id(), name, (Step(allocate_step_id(), "read.csv(orders)"),))
    action, (frame, location) = Action(step, list), derive(factor=7)
    error = ArithmeticException("[DIVIDE_BY_ZERO] Division by zero.")
    options = {"schema": SCHEMA, "error_class": "DIVIDE_BY_ZERO", "frame": frame} | options
    report_failed_rows(action, step, location, error, rows, **options)
    action.enforce_policy()


def fail_expression():
    file = os.path.abspath("day2.csv")
    rows = [
        (create_order("O0317"), Origin(file, 119)),
        (create_order("O0338", "C22", "3.10"), Origin(file, 140)),
    ]
    raise_for_rows(rows, input_count=400)


def fail_origins():
    parquet_row = Origin(os.path.abspath("orders.parquet"), row=7)
    group_key = Origin.from_key({"segment": "retail", "year": 2026})
    origins = [parquet_row, group_key, Origin.from_sides(parquet_row, Origin(index=3))]
    rows = [(create_order(f"O{number}"), origin) for number, origin in enumerate(origins)]
    raise_for_rows(rows, total_count=5000, frame=None)


def fail_sql_stream():
    raise_for_rows(
        [(create_order("O1"), Origin(partition=1, position=40))],
        "SELECT",
        sql_position=SqlPosition.from_offsets(QUERY, 24, 36),
        batch_id=12,
        hints=["the file has quoted newlines: read it with multiLine=True"],
    )


def fail_without_row():
    raise_for_rows([], schema=None, hints=["the search timed out after 30 s"])


def get_label(qty):
    return "none" if qty == 0 else qty


def fail_return_value():
    location = Location(__file__, get_label.__code__.co_firstlineno + 1, "get_label")
    operator = Operator(
        OperatorKind.CALL, "udf(get_label)", get_label, allocate_step_id(), location
    )
    row = create_row(SCHEMA.column_names, create_order("O1").values())
    failure = DriverFailure(Arguments([0], ["qty"]), Origin(index=4), row=row, return_value="none")
    details = GroupDetails(SCHEMA._replace(read_columns=("qty",)), return_type="int")
    error = TypeError("expected an integer")
    action = Action(Step(operator.id, operator.name), list)
    action.add_failure_batch(
        build_failure_batch(operator, error, [failure], details=details, stack=[location])
    )
    action.enforce_policy()


def build_explanation():
    read, join = (Location(os.path.abspath("layers.py"), line, "build") for line in (11, 34))
    return Explanation(
        "row lineage",
        (Finding("order_id='O0317' (day2.csv:119) was dropped at layers.py:34 join", join),),
        (
            ExplainedStep("read.csv(orders)", read, 400),
            ExplainedStep("join(customer_id)", join, 3, "1 unmatched, 1 duplicated"),
        ),
    )
