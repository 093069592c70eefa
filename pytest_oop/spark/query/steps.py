"""One recorded DataFrame call, linked to the steps that built its inputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import TYPE_CHECKING, NamedTuple

from oop_engine.attached_state import StateKey
from oop_engine.introspection import Location, get_call_site
from pytest_oop.spark.internals.dataframes import DataFrameHandle

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class QueryStepKind(StrEnum):
    FILE_SOURCE = auto()
    LOCAL_SOURCE = auto()
    """Rows that the driver holds or that Spark generates."""
    OPAQUE = auto()
    """The model has no rule for it, so its rows are treated as a source's."""
    SQL = auto()
    """A `sql()` call whose text has not been split into steps yet."""
    PROJECT = auto()
    """Computes all of its output columns."""
    UPDATE_COLUMNS = auto()
    """Adds, replaces, renames or drops some columns, and keeps the others."""
    FILTER = auto()
    SORT = auto()
    LIMIT = auto()
    SAMPLE = auto()
    REPARTITION = auto()
    ANNOTATE = auto()
    """Changes no row, as `alias` and `hint` do."""
    DISTINCT = auto()
    UNPIVOT = auto()
    AGGREGATE = auto()
    JOIN = auto()
    UNION = auto()
    SET_OPERATION = auto()
    MAP_TABLE = auto()
    """Passes batches or groups to a Python function, whose rows have no known input row."""


class ParentReference(NamedTuple):
    """Replaces a DataFrame among the arguments of a call."""

    parent_index: int


class MethodCall(NamedTuple):
    method: str
    args: tuple[object, ...] = ()
    kwargs: Mapping[str, object] = {}


class FileSource(NamedTuple):
    """The arguments of a `DataFrameReader`, as if they had all been given to `load`."""

    format: str | None = None
    paths: tuple[str, ...] = ()
    options: Mapping[str, object] = {}
    """By lowercase name, since Spark ignores their case."""
    schema: object = None


@dataclass(eq=False, repr=False)
class QueryStep:
    """Features attach what they know of a step to it with a `StateKey`."""

    kind: QueryStepKind
    calls: Sequence[MethodCall]
    """Applied in turn to the first parent: one call, or a chain such as `groupBy(...).agg(...)`."""
    parents: Sequence[QueryStep]
    location: Location
    """The user's line that made the call."""
    handle: DataFrameHandle
    label: str = ""
    """The name of a step whose `calls` do not give it: a source, or a clause of SQL text."""
    file_source: FileSource | None = None
    opaque_reason: str = ""
    output_index: int | None = None
    """Which of the DataFrames that its call returned it is, as for `randomSplit`."""
    views: Mapping[str, QueryStep] | None = None
    """Of a `SQL` step: the temporary views that existed at the call, by lowercase name."""
    sql_text: str = ""
    sql_line: int | None = None
    """Of a clause of `sql_text`: its line in that text."""
    sql_spans: Sequence[tuple[int, int] | None] = ()
    """Of a clause: the offsets in `sql_text` of the names and literals of each expression."""
    split_subqueries: Callable[[], Sequence[QueryStep]] = tuple
    """Of a `sql()` call: returns the uncorrelated subqueries in its expressions."""
    original: QueryStep | None = None
    """Of a step of a rewritten query: the user's step that it stands for."""

    @property
    def dataframe(self) -> DataFrame:
        return self.handle.dataframe

    def mark_opaque(self, reason: str, parents: Iterable[QueryStep | None]) -> None:
        self.kind, self.calls, self.opaque_reason = QueryStepKind.OPAQUE, (), reason
        self.parents = [*dict.fromkeys(filter(None, parents))]

    def __repr__(self) -> str:
        return f"<QueryStep {self.label or self.calls[0].method} at line {self.location.line}>"


STEP_KEY = StateKey[QueryStep]("step")


def get_step(dataframe: DataFrame) -> QueryStep:
    """Return the step that built `dataframe`, which is opaque if the call was not recorded."""
    step = STEP_KEY.get(dataframe)
    if step is None:
        step = create_opaque_step(dataframe, "DataFrame", "it was built without capture")
        STEP_KEY.set(dataframe, step)
    return step


def create_opaque_step(
    dataframe: DataFrame, label: str, reason: str, parents: Sequence[QueryStep] = ()
) -> QueryStep:
    handle = DataFrameHandle(dataframe)
    return QueryStep(
        QueryStepKind.OPAQUE, (), parents, get_call_site(), handle, label, opaque_reason=reason
    )


def map_arguments(call: MethodCall, convert: Callable[[object], object]) -> MethodCall:
    """Return `call` with `convert` applied to each argument, also inside lists and dicts.

    The containers are copies, so a later change of the user's list does not change the call.
    """

    def convert_nested(value: object) -> object:
        if type(value) is list or type(value) is tuple:
            return type(value)(map(convert_nested, value))
        if type(value) is dict:
            return {key: convert_nested(item) for key, item in value.items()}
        return convert(value)

    kwargs = {name: convert_nested(value) for name, value in call.kwargs.items()}
    return MethodCall(call.method, tuple(map(convert_nested, call.args)), kwargs)


def apply_calls(calls: Sequence[MethodCall], parents: Sequence[DataFrame]) -> DataFrame:
    """Make `calls` on the first of `parents`, with the others in place of their references."""

    def resolve_parent(value: object) -> object:
        return parents[value.parent_index] if type(value) is ParentReference else value

    result = parents[0]
    for call in calls:
        method, args, kwargs = map_arguments(call, resolve_parent)
        result = getattr(result, method)(*args, **kwargs)
    return result


def apply_step(step: QueryStep, parents: Sequence[DataFrame]) -> DataFrame:
    """Make the call of `step` again, on `parents` in place of its own."""
    result = apply_calls(step.calls, parents)
    return result if step.output_index is None else result[step.output_index]  # type: ignore[return-value]
