"""Generation of a regression test from an artifact."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import operator
import pathlib
import shutil
import sys
import types
import uuid

import pytest

from pytest_oop.artifacts import archive
from pytest_oop.testgen.expression_writer import ExpressionWriter, UnrepresentableValueError
from pytest_oop.testgen.regression_test import generate_regression_test

PARSER = """
print("output at import time")

def parse(line):
    return int(line.split()[1])
"""

JOBS = """
import dataclasses, functools, operator
from pytest_oop import MapReduce, SKIP, handle

@dataclasses.dataclass
class Vote:
    name: str

def parse_int(text, base=10): return int(text, base)
def parse_ints(text): yield int(text)
def parse_partition(texts): yield from map(int, texts)
def parse_with_index(index, texts): return map(int, texts)
def sum_partition(texts): sum(map(int, texts))
def add_values(a, b): return a + b
def parse_vote(vote): return int(vote.name)
def test_value(text): return int(text)

class Parser:
    def __init__(self, base): self.base = base
    def parse(self, text): return int(text, self.base)
    def __private(self, text): return int(text)

def attach_note(text):
    vote = Vote("1")
    vote.note = text
    return vote

def parse_note(vote): return int(getattr(vote, "note", 0))
def look_up_text(text, table): return table.value[text]
def make_rows():
    return list(__import__("pandas").DataFrame({"a b": [1], "name": ["x"]}).itertuples())

class Sum(MapReduce):
    def map(self, record): yield "all", record
    def reduce(self, key, values): return sum(values)

def make_parser(base):
    def inner(text): return int(text, base)
    return inner
"""


def test_generated_test_needs_no_artifact_and_fails_until_bug_is_fixed(project):
    project.makepyfile(
        votes=PARSER,
        test_job="""
        from votes import parse

        def test_it(oop_sc):
            oop_sc.parallelize(["a 1", "b x", "short", "b x"]).map(parse).collect()
        """,
    )
    project.run_pytest()

    result = project.run_cli("make-test", "oop-artifacts/test_job-test_it.oop")

    assert result.ret == 0
    assert result.outlines[:18] == [
        "# The records that went wrong in test_job.py::test_it.",
        "",
        "import pytest",
        "",
        "from votes import parse",
        "",
        "",
        "# ValueError: invalid literal for int() with base 10: 'x'",
        "# at votes.py:4 in parse",
        "# These are 1 of 2 records.",
        "@pytest.mark.parametrize(",
        '    "record",',
        "    [",
        "        pytest.param('b x', id='index 1'),",
        "    ],",
        ")",
        "def test_parse_raises_no_value_error(record):",
        "    parse(record)",
    ]
    shutil.rmtree(project.path / "oop-artifacts")
    project.makepyfile(test_regression=result.stdout.str())
    project.run_pytest("test_regression.py").assert_outcomes(failed=2)
    project.makepyfile(votes="def parse(line): return None")
    project.run_pytest("test_regression.py").assert_outcomes(passed=2)


def test_make_test_prints_only_reason_for_lambda(project):
    project.makepyfile(test_job="def test_it(oop_sc): oop_sc.range(1).map(lambda n: 1 / n).sum()")
    project.run_pytest()

    result = project.run_cli("make-test", "oop-artifacts/test_job-test_it.oop")

    assert (result.ret, result.outlines) == (1, [])
    result.stderr.fnmatch_lines(
        ["pytest-oop: ?1? map(<lambda>): no test can be made: a lambda has*"]
    )


@pytest.fixture
def generate_test(run_and_read_entries, oop_sc, tmp_path, monkeypatch):
    """Return a function that runs `job` and returns the generated test's source and remarks.

    `job` is an expression over `sc`, `texts`, `pairs` and the names that `JOBS` defines.
    """
    (tmp_path / "sample_jobs.py").write_text(JOBS)
    monkeypatch.syspath_prepend(tmp_path)

    def run_and_generate(job, **options):
        import sample_jobs

        namespace = vars(sample_jobs) | {
            "sc": oop_sc,
            "texts": oop_sc.parallelize(["1", "x", "2"], 1),
            "pairs": oop_sc.parallelize([("a", 1), ("a", "x")], 1),
        }
        (entry,) = run_and_read_entries(lambda: eval(job, namespace), workers=0, **options)
        return generate_regression_test(archive.read_artifact(entry.artifact, with_pickles=True))

    yield run_and_generate
    sys.modules.pop("sample_jobs", None)


@pytest.mark.parametrize(
    ("job", "statement", "error"),
    [
        ("texts.map(int).count()", "int(record)", ValueError),
        ("texts.filter(parse_int).count()", "parse_int(record)", ValueError),
        ("texts.flatMap(parse_ints).count()", "list(parse_ints(record))", ValueError),
        ("texts.keyBy(len).mapValues(parse_int).count()", "parse_int(record)", ValueError),
        ("texts.sortBy(parse_int).collect()", "parse_int(record)", ValueError),
        ("texts.map(Vote).map(parse_vote).count()", "parse_vote(record)", ValueError),
        ("texts.map(attach_note).map(parse_note).count()", "parse_note(record)", ValueError),
        ("sc.parallelize(make_rows()).map(parse_vote).count()", "parse_vote(record)", ValueError),
        (
            "texts.map(Parser(8)._Parser__private).count()",
            "build_instance(Parser, base=8)._Parser__private(record)",
            ValueError,
        ),
        (
            "texts.map(functools.partial(look_up_text, table=sc.broadcast({}))).count()",
            "partial(look_up_text, table=SimpleNamespace(value={}))(record)",
            KeyError,
        ),
        ("texts.map(test_value).count()", "sample_jobs.test_value(record)", ValueError),
        (
            "texts.map(Parser(8).parse).count()",
            "build_instance(Parser, base=8).parse(record)",
            ValueError,
        ),
        (
            "texts.map(functools.partial(parse_int, base=8)).count()",
            "partial(parse_int, base=8)(record)",
            ValueError,
        ),
        (
            "texts.map(handle(parse_int, ValueError, lambda *_: SKIP)).count()",
            "parse_int(record)",
            ValueError,
        ),
        ("texts.map(operator.itemgetter(5)).count()", "itemgetter(5)(record)", IndexError),
        ("sc.range(1).map(str.upper).count()", "str.upper(record)", TypeError),
        ("pairs.reduceByKey(operator.add).count()", "add(a, b)", TypeError),
        ("pairs.foldByKey('', add_values).count()", "add_values(a, b)", TypeError),
        ("pairs.values().reduce(add_values)", "add_values(a, b)", TypeError),
        ("Sum().run(texts)", "Sum().reduce(key, values)", TypeError),
        (
            "texts.mapPartitions(parse_partition).count()",
            "list(parse_partition(iter(records)))",
            ValueError,
        ),
        ("texts.foreachPartition(sum_partition)", "sum_partition(iter(records))", ValueError),
        (
            "texts.mapPartitionsWithIndex(parse_with_index).count()",
            "list(parse_with_index(index, iter(texts)))",
            ValueError,
        ),
    ],
)
def test_generated_test_calls_function_with_job_calling_convention(
    generate_test, job, statement, error
):
    assert_generated_test_raises(generate_test(job), statement, error)


def assert_generated_test_raises(generated, statement, error):
    source, remarks = generated
    assert (source.splitlines()[-1].strip(), remarks) == (statement, [])
    exec(source, module := {})
    (test,) = (value for name, value in module.items() if name.startswith("test"))
    with pytest.raises(error):
        test(*test.pytestmark[0].args[1][0].values)


@pytest.mark.parametrize(
    ("job", "options", "reason"),
    [
        (
            "texts.map(make_parser(8)).count()",
            {},
            "inner is defined inside make_parser, so it cannot be",
        ),
        ("texts.map(parse_int).count()", {"records": "hide"}, "records are hidden"),
        ("sc.range(1).keys().count()", {}, "the engine's own step"),
        ("sc.range(1).mapValues(parse_int).count()", {}, "failed before it reached the function"),
        ("sc.range(1).map(lambda n: (n for n in ())).map(int).count()", {}, "is not available"),
    ],
)
def test_unsupported_job_returns_reason_and_no_source(generate_test, job, options, reason):
    source, (remark,) = generate_test(job, **options)

    assert source is None
    assert reason in remark


UDFS = """
import pandas
from pyspark.sql import functions as F

@F.udf(
    "int"
)
def parse_int(text, base=10): return int(text, base)

@F.pandas_udf("long")
def parse_ints(texts: pandas.Series) -> pandas.Series: return texts.map(int)

def parse_batches(batches):
    for batch in batches:
        yield batch.map(int)
"""


@pytest.mark.parametrize(
    ("query", "statement"),
    [
        ("select(parse_int('text', base=F.lit(8)))", "parse_int.func(text, base=base)"),
        ("select(parse_ints('text'))", "parse_ints.func(record)"),
        ("mapInPandas(parse_batches, 'text long')", "list(parse_batches(iter(records)))"),
    ],
)
def test_generated_test_calls_udf_without_spark(
    captured_spark, run_and_read_entries, tmp_path, monkeypatch, query, statement
):
    if "base=" in query and captured_spark.version < "4":
        pytest.skip("UDFs take keyword arguments from Spark 4 on")
    (tmp_path / "sample_udfs.py").write_text(UDFS)
    udfs = types.ModuleType("sample_udfs")
    exec(compile(UDFS, tmp_path / "sample_udfs.py", "exec"), vars(udfs))
    table = captured_spark.sql("select * from values ('1'), ('x') as t(text)")

    (entry,) = run_and_read_entries(eval(f"table.{query}", {**vars(udfs), "table": table}).collect)

    monkeypatch.setitem(sys.modules, "sample_udfs", udfs)
    manifest = archive.read_artifact(entry.artifact, with_pickles=True)
    assert_generated_test_raises(generate_regression_test(manifest), statement, ValueError)


def test_redacted_record_is_marked_in_generated_test(generate_test):
    job = "sc.parallelize([{'password': 'tira' + 'misu'}]).map(parse_int).count()"

    source, remarks = generate_test(job)

    assert "({'password': '<redacted>'}, id='index 0'),  # secrets were redacted" in source
    assert remarks[0].startswith("[1] map(parse_int), index 0: secrets were redacted")


Point = collections.namedtuple("Point", "x y")
Color = enum.Flag("Color", "RED BLUE")


@dataclasses.dataclass
class Doubled:
    value: int

    def __post_init__(self):
        self.value *= 2

    def __repr__(self):
        return "forged()"


def evaluate_written_expression(value):
    writer = ExpressionWriter()
    expression = writer.format_expression(value)
    source = "\n".join([*writer.imports, *writer.definitions, f"value = {expression}"])
    exec(source, namespace := {})
    return namespace["value"]


@pytest.mark.parametrize(
    "value",
    [
        [None, True, -0.0, float("-inf"), 1j, b"\xff##[", "\ud800", (), (1,), range(3)],
        [10**5000],
        {"a": {1, 2}, (1, 2): frozenset("b"), 3: set()},
        [datetime.date(2018, 3, 4), datetime.time(7), datetime.timedelta(1, 2)],
        datetime.datetime(2018, 3, 4, 7, tzinfo=datetime.UTC),
        [decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=7), pathlib.Path("a")],
        [collections.Counter("aab"), collections.OrderedDict(a=1), collections.deque([1], 3)],
        [Point(1, Point(2, 3)), Color.RED, Color.RED | Color.BLUE, bytearray(b"a")],
        [Doubled(2), types.SimpleNamespace(a=1), operator.add, functools.reduce],
    ],
    ids=lambda value: type(value).__name__,
)
def test_expression_evaluates_to_original_value(value):
    assert evaluate_written_expression(value) == value


def test_expression_rebuilds_rows_arrays_and_dataframes():
    import numpy
    import pandas
    from pyspark.sql import Row

    row = Row(**{"name": "Rossi", "not a name": numpy.float32(1.5)})
    frame = pandas.DataFrame({"name": ["Rossi", None], "votes": [1.5, None]})

    assert evaluate_written_expression(row).asDict() == row.asDict()
    assert evaluate_written_expression(frame).equals(frame)
    assert repr(evaluate_written_expression(numpy.eye(2, dtype="int8"))) == repr(
        numpy.eye(2, dtype="int8")
    )


def test_expression_rebuilds_missing_values_and_array_subclasses():
    import numpy
    import pandas

    for value in (
        [pandas.NA, pandas.NaT, numpy.ma.masked],
        pandas.Series([1, None], dtype="Int64"),
        numpy.ma.masked_array([1, 2], mask=[False, True], fill_value=7),
        numpy.rec.array([(1, "a")]),
        numpy.empty((0, 3)),
        numpy.longdouble(1) / 3,
    ):
        assert repr(evaluate_written_expression(value)) == repr(value)


def test_self_referential_value_is_rejected():
    cyclic_list = []
    cyclic_list.append(cyclic_list)

    with pytest.raises(UnrepresentableValueError, match="contains itself"):
        ExpressionWriter().format_expression(cyclic_list)
