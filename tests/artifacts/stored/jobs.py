"""Failing jobs whose artifacts hold every kind of stored value. Each `run_*` writes one.

This file must run on Python 3.11 with the first release, and must not change: the stored
artifacts hold its text.
"""

import collections
import dataclasses
import enum
import functools
import operator
import threading
import typing

import helpers

from pytest_oop import SKIP, MapReduce, SparkConf, TaskContext, handle

RATE = 100


class Status(enum.Enum):
    OPEN = 1
    PAID = 2

    def describe(self):
        return self.name.lower()


class Customer(typing.NamedTuple):
    name: str
    region: str = "Lazio"

    def greet(self):
        return f"ciao {self.name}"


Position = collections.namedtuple("Position", "row column")


class Note:
    def __init__(self, text):
        self.text = text

    @property
    def length(self):
        return len(self.text)

    def __repr__(self):
        return f"Note({self.text!r})"


@dataclasses.dataclass(frozen=True, order=True)
class Order:
    number: int
    price: str
    customer: Customer = dataclasses.field(default=Customer("Rossi"), compare=False)
    status: Status = dataclasses.field(default=Status.OPEN, compare=False)
    tags: list[str] = dataclasses.field(default_factory=list, compare=False)

    def get_cents(self):
        return sum([int(part) for part in self.price.split(".")]) * RATE


class PriceError(Exception):
    def __init__(self, order):
        super().__init__(f"invalid price in order {order.number}")
        self.number = order.number


def parse_order(order):
    note, position = Note("urgent"), Position(1, 2)
    label = helpers.format_label(order.number)
    try:
        return label, order.get_cents(), note.length, position.row
    except ValueError as error:
        raise PriceError(order) from error


def run_classes(context):
    orders = [Order(1, "2.5"), Order(2, "x", Customer("Verdi"), Status.PAID, ["new"])]
    context.parallelize(orders, 1).map(parse_order).collect()


def run_closures(context):
    offset, convert = 1, functools.partial(helpers.convert, base=10)
    texts = context.parallelize(["1", "x", "3"], 1)
    texts.map(lambda x: x + "0").map(lambda x: convert(x) + offset).map(lambda x: -x).collect()


def run_imported_function(context):
    context.parallelize(["1", "x"], 1).map(helpers.format_label).map(int).collect()


def run_resources(context):
    rates, counter, lock = context.broadcast({"EUR": 2}), context.accumulator(0), threading.Lock

    def convert(currency):
        task, settings, mutex = TaskContext.get(), SparkConf().set("a", "b"), lock()  # noqa: F841
        with open("/dev/null") as closed:  # noqa: F841
            pass
        rate_file = open("rates.txt")  # noqa: SIM115
        rate_file.readline()
        counter.add(1)
        return rates.value[currency]

    skip = handle(convert, ZeroDivisionError, lambda error, record: SKIP)
    context.parallelize(["USD"], 1).map(skip).collect()


def run_builtin_operators(context):
    numbers = context.parallelize(range(4), 1).sample(False, 1.0, 1).zipWithUniqueId().glom()
    numbers.map(lambda pairs: 1 / (len(pairs) - 4)).distinct().collect()


def run_grouped_values(context):
    groups = context.parallelize([("a", 1), ("a", 2)], 1).groupByKey()
    groups.mapValues(lambda values: values.missing).collect()


def run_combiner(context):
    context.parallelize([("a", 1), ("a", "x")], 1).foldByKey(0, operator.add).collect()


class WordLengths(MapReduce):
    def map(self, record):
        yield record, len(record)

    def reduce(self, key, values):
        return int(key)


def run_mapreduce(context):
    WordLengths().run(context.parallelize(["one"], 1))


def run_spark_rdd(spark):
    pairs = spark.sparkContext.parallelize([("a", "1"), ("a", "x")], 1)
    pairs.mapValues(int).reduceByKey(operator.add).collect()


def _create_texts(spark):
    return spark.createDataFrame([("a", "1"), ("a", "x")], "key string, text string").coalesce(1)


def run_spark_udf(spark):
    from pyspark.sql.functions import udf

    _create_texts(spark).select(udf(lambda text: int(text), "long")("text")).collect()


def run_spark_pandas_udf(spark):
    from pyspark.sql.functions import pandas_udf

    parse = pandas_udf(lambda texts: texts.map(int), "long")
    _create_texts(spark).select(parse("text")).collect()


def run_spark_iterator_udf(spark):
    def parse_batches(batches):
        for batch in batches:
            yield batch.assign(text=batch["text"].map(int))

    _create_texts(spark).mapInPandas(parse_batches, "key string, text long").collect()


def run_spark_group_udf(spark):
    def parse_group(group):
        return group.assign(text=group["text"].map(int))

    _create_texts(spark).groupBy("key").applyInPandas(
        parse_group, "key string, text long"
    ).collect()


def run_spark_udtf(spark):
    from pyspark.sql.functions import lit, udtf

    class ParseNumber:
        def eval(self, text):
            yield (int(text),)

    udtf(ParseNumber, returnType="number long")(lit("x")).collect()
