"""The private state of DataFrames: their plans, and the identity of their columns."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from pytest_oop.spark.internals.jvm import (
    JavaObject,
    create_scala_sequence,
    get_java_class,
    iter_scala,
)
from pytest_oop.spark.internals.sessions import is_connect

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, GroupedData, SparkSession


class SqlClasses(NamedTuple):
    """The classes that implement the DataFrame API, on classic Spark or on Connect."""

    dataframe: type[DataFrame]
    grouped_data: type
    cogrouped_data: type
    reader: type
    writers: tuple[type, ...]
    stream_writer: type
    session: type
    catalog: type
    udf_registration: type

    @classmethod
    def import_classic(cls) -> SqlClasses:
        from pyspark import sql
        from pyspark.sql.classic.dataframe import DataFrame
        from pyspark.sql.streaming.readwriter import DataStreamWriter

        return cls(
            *(DataFrame, sql.GroupedData, sql.PandasCogroupedOps, sql.DataFrameReader),
            (sql.DataFrameWriter, sql.DataFrameWriterV2),
            *(DataStreamWriter, sql.SparkSession, sql.Catalog, sql.UDFRegistration),
        )

    @classmethod
    def import_connect(cls) -> SqlClasses:
        from pyspark.sql.connect import catalog, dataframe, group, readwriter, session, udf
        from pyspark.sql.connect.streaming.readwriter import DataStreamWriter

        return cls(
            *(dataframe.DataFrame, group.GroupedData, group.PandasCogroupedOps),
            readwriter.DataFrameReader,
            (readwriter.DataFrameWriter, readwriter.DataFrameWriterV2),
            *(DataStreamWriter, session.SparkSession, catalog.Catalog, udf.UDFRegistration),
        )


class DataFrameHandle:
    """The plan of a DataFrame. It does not keep the user's Python object alive."""

    def __init__(self, dataframe: DataFrame) -> None:
        self.session = dataframe.sparkSession
        self.is_connect = is_connect(dataframe)
        self._plan: Any = dataframe._plan if self.is_connect else dataframe._jdf
        self._is_logical_plan = False
        """Whether `_plan` is the logical plan of a JVM `Dataset`, and no longer the `Dataset`."""

    @cached_property
    def dataframe(self) -> DataFrame:
        """An equal DataFrame, which is kept because it caches its schema.

        It is of PySpark's class, because a user's subclass may have another constructor.
        """
        classes = SqlClasses.import_connect() if self.is_connect else SqlClasses.import_classic()
        plan = _create_dataset(self.session, self._plan) if self._is_logical_plan else self._plan
        dataframe: DataFrame = classes.dataframe(plan, self.session)
        return dataframe

    def release_execution(self, dataframe: DataFrame) -> None:
        """Stop sharing the executed plan of `dataframe`, which holds its shuffles and broadcasts.

        Spark releases those with `dataframe`, whereas a derived DataFrame keeps this handle.
        """
        if self._plan is vars(dataframe).get("_jdf"):
            self._plan, self._is_logical_plan = dataframe._jdf.logicalPlan(), True
            vars(self).pop("dataframe", None)


def reset_query_execution(dataframe: DataFrame) -> None:
    """Discard the executed plan of a classic `dataframe`, and with it the shuffled data."""
    if not is_connect(dataframe):
        dataframe._jdf = _copy_dataset(dataframe._jdf)
        vars(dataframe).pop("rdd", None)


def _create_dataset(session: SparkSession, logical_plan: JavaObject) -> JavaObject:
    dataset_class = get_java_class(session.sparkContext, "org.apache.spark.sql.classic.Dataset")
    return dataset_class.ofRows(session._jsparkSession, logical_plan)


def _copy_dataset(dataset: JavaObject) -> JavaObject:
    """The copy has the same logical plan, so Spark's cache lookup still matches it."""
    return getattr(dataset, "as")(dataset.encoder())


def get_grouped_dataframe(grouped_data: GroupedData) -> DataFrame:
    return grouped_data._df


def collect_to_local_dataframe(dataframe: DataFrame) -> DataFrame:
    """Run `dataframe`, and return its rows as a local relation. No value passes through Python."""
    session = dataframe.sparkSession
    if not is_connect(dataframe):
        rows, schema = dataframe._jdf.collectAsList(), dataframe._jdf.schema()
        return type(dataframe)(session._jsparkSession.createDataFrame(rows, schema), session)
    names = dataframe.columns  # Arrow needs unique ones.
    renamed = dataframe.toDF(*(f"column_{index}" for index in range(len(names))))
    return session.createDataFrame(renamed.toArrow(), renamed.schema).toDF(*names)


def copy_column_identity(original: DataFrame, rebuilt: DataFrame) -> DataFrame:
    """Return `rebuilt`, changed so that a column bound to `original` resolves against it.

    The first columns of `rebuilt` must be those of `original`. On Connect it is changed in place.
    """
    if is_connect(rebuilt):
        vars(rebuilt)["_plan"]._root_plan_id = vars(original)["_plan"]._plan_id
        return rebuilt
    plan = rebuilt._jdf.queryExecution().analyzed()
    expected, actual = original._jdf.queryExecution().analyzed().output(), plan.output()
    # The text of an attribute is its name and its id.
    if actual.take(expected.size()).mkString("\n") == expected.mkString("\n"):
        return rebuilt
    context, package = rebuilt.sparkSession.sparkContext, "org.apache.spark.sql"
    alias_class = get_java_class(context, f"{package}.catalyst.expressions.Alias")
    no_metadata = get_java_class(context, "scala.Option").empty()
    no_keys = create_scala_sequence(context, ())
    columns = list(iter_scala(actual))
    for index, attribute in enumerate(iter_scala(expected)):
        if not attribute.exprId().equals(columns[index].exprId()):
            identity = attribute.name(), attribute.exprId(), attribute.qualifier()
            columns[index] = alias_class(columns[index], *identity, no_metadata, no_keys)
    project_class = get_java_class(context, f"{package}.catalyst.plans.logical.Project")
    project = project_class(create_scala_sequence(context, columns), plan)
    dataset = _create_dataset(rebuilt.sparkSession, project)
    return type(rebuilt)(dataset, rebuilt.sparkSession)
