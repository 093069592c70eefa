"""Finds the columns of a query that hold secrets, and the UDF arguments that come from them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

from oop_engine.capture.task_messages import FailureBatch
from oop_engine.executor import column_batch
from oop_engine.executor.rpc_messages import UdfKey
from oop_engine.redaction.object_scanner import register_nested_secrets
from oop_engine.redaction.redactor import create_redactor
from oop_engine.redaction.secret_masker import SecretMasker
from oop_engine.values.record_serializer import deserialize_record, unpack_records
from oop_engine.values.saved_value import restore_value
from pytest_oop.spark.dataframe.udf_calls import UdfCallIndex
from pytest_oop.spark.dataframe.udfs import takes_named_columns
from pytest_oop.spark.internals.columns import Expression, ExpressionKind
from pytest_oop.spark.query import expressions
from pytest_oop.spark.query.model import Query
from pytest_oop.spark.query.steps import QueryStep, QueryStepKind


class SecretColumns:
    """A column is secret if its name is a secret's, or if it is computed from one that is."""

    def __init__(self, query: Query, masker: SecretMasker) -> None:
        self._masker = masker
        self._derived_names: set[str] = set()
        for step in query.steps:
            with suppress(Exception):  # The failed job may have stopped the context.
                self._derived_names |= set(map(str.lower, self._find_derived_names(step)))

    def is_secret_name(self, name: str) -> bool:
        return name.lower() in self._derived_names or self._masker.is_secret_name(name)

    def is_secret_expression(self, expression: Expression, step: QueryStep) -> bool:
        return any(
            self.has_secret_input(step)
            if node.kind in (ExpressionKind.STAR, ExpressionKind.UNKNOWN)
            else any(map(self.is_secret_name, _list_names(node)))
            for node in expressions.iter_nodes(expression)
            if node.kind is not ExpressionKind.KEYWORD
        )

    def has_secret_input(self, step: QueryStep) -> bool:
        return any(map(self.has_secret_output, step.parents))

    def has_secret_output(self, step: QueryStep) -> bool:
        with suppress(Exception):  # A schema that cannot be read may have any column.
            return any(map(self.is_secret_name, step.dataframe.columns))
        return True

    def _find_derived_names(self, step: QueryStep) -> Iterable[str]:
        if step.kind in (
            QueryStepKind.UNION,
            QueryStepKind.SET_OPERATION,
        ):  # These match by position.
            names = zip(*(parent.dataframe.columns for parent in step.parents), strict=False)
            is_by_name = step.calls[0].method == "unionByName"
            return [left for left, right in names if not is_by_name and self.is_secret_name(right)]
        if step.kind in (QueryStepKind.UNPIVOT, QueryStepKind.OPAQUE) and self.has_secret_input(
            step
        ):
            input_names = {name for parent in step.parents for name in parent.dataframe.columns}
            return set(step.dataframe.columns) - input_names
        produced_columns = expressions.get_produced_columns(step).items()
        return [name for name, value in produced_columns if self.is_secret_expression(value, step)]


def has_secret_column(query: Query) -> bool:
    """If so, the driver's variables are not saved: one may hold a source's rows, with no names."""
    return query.has_step(SecretColumns(query, create_redactor().masker).has_secret_output)


def reads_secret_column(expression: Expression, step: QueryStep) -> bool:
    secret_columns = SecretColumns(Query(*step.parents), create_redactor().masker)
    return secret_columns.is_secret_expression(expression, step)


def find_secret_arguments(
    call_index: UdfCallIndex, key: UdfKey, batches: Iterable[FailureBatch]
) -> set[str]:
    """Return the secret values among the arguments in `batches`, the failures of one UDF.

    Where the query does not show every call, all arguments are secret if any column is.
    """
    masker = create_redactor().masker
    secret_columns = SecretColumns(call_index.query, masker)
    calls = call_index.calls_by_key.get(key, [])
    is_unknown = (call_index.has_hidden_calls or not calls) and not takes_named_columns(key)
    are_all_secret = is_unknown and call_index.query.has_step(secret_columns.has_secret_output)
    secret_masks = [
        (call, [secret_columns.is_secret_expression(each, call.step) for each in call.arguments])
        for call in calls
    ]
    secret_masks = [(call, mask) for call, mask in secret_masks if any(mask)]
    for record in _iter_batch_records(batches) if secret_masks or are_all_secret else ():
        all_values = record if isinstance(record, tuple) else ()
        secret_values = [*all_values] if are_all_secret else []
        for call, mask in secret_masks:
            values = call.bind_record(record)  # None if a `*` stands for several arguments.
            secret_values += all_values if values is None else compress(values, mask)
        for value in secret_values:
            register_nested_secrets(masker, _convert_to_python_values(value))
    return masker.known_secrets


def find_secret_cells(
    step: QueryStep, column_names: Sequence[str], rows: Sequence[Sequence[object]]
) -> set[str]:
    """Return the values that `rows`, the input of `step`, have in secret columns."""
    masker = create_redactor().masker
    secret_columns = SecretColumns(Query(*step.parents), masker)
    for index, name in enumerate(column_names):
        for row in rows if secret_columns.is_secret_name(name) else ():
            register_nested_secrets(masker, row[index])
    return masker.known_secrets


def _list_names(node: Expression) -> tuple[str, ...]:
    return (node.name,) if node.kind is ExpressionKind.FIELD else node.path


def _iter_batch_records(batches: Iterable[FailureBatch]) -> Iterator[object]:
    for batch in batches:
        for serialized_record, _ in unpack_records(bytes(batch.packed_records)):
            yield deserialize_record(serialized_record)
        for snapshot in batch.snapshots.values():
            window = restore_value(snapshot.window)
            yield from window if isinstance(window, list) else ()


def _convert_to_python_values(value: Any) -> object:
    if not column_batch.is_columnar(value):
        return value
    return value.values.tolist() if column_batch.is_pandas(value) else value.to_pylist()
