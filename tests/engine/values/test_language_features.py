"""Serialization, capture and replay of code that uses features of Python 3.12 to 3.15."""

import dataclasses
import functools
import sys
import textwrap
import threading
import traceback
import typing
from annotationlib import Format, get_annotations
from compression import zstd
from pathlib import Path

import pytest

from oop_engine.driver.manifest import build_manifest, restore_failures
from pytest_oop import SKIP, handle

if typing.TYPE_CHECKING:
    from decimal import Decimal

requires_python_315 = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")

type Json = int | list[Json]
type Tree[T] = T | list[Tree[T]]


def parse_cents(price: str) -> Decimal | int:
    return int(price) * 100


def parse_generic[T: Decimal, **P, *Ts](price: T, *rest: *Ts) -> typing.Callable[P, Tree[T]]:
    return int(price) * 100


def create_parser_with_local_alias():
    type Price = str | Decimal

    def parse(price: Price) -> Json:
        return int(price) * 100

    return parse


@dataclasses.dataclass
class Parser:
    factor: Decimal | int = 100

    def __call__(self, price: Decimal):
        return int(price) * self.factor


PARSERS = {
    "deferred": parse_cents,
    "generic": parse_generic,
    "local_alias": create_parser_with_local_alias(),
    "dataclass": Parser(),
    "partial": functools.partial(parse_generic, functools.Placeholder, None),
    "handled": handle(parse_cents, KeyError, lambda error, record: SKIP),
}


def get_failing_locals(error):
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return dict(frame.f_locals)


@pytest.mark.parametrize("parser", PARSERS.values(), ids=PARSERS)
def test_function_with_unevaluable_annotation_runs_and_replays(oop, any_sc, parser):
    with oop.ignore(max_count=1) as ignored:
        assert any_sc.parallelize(["1", "x"], 1).map(parser).collect() == [100]

    with pytest.raises(ValueError, match="'x'"):
        restore_failures(build_manifest(ignored.get_failure_set())).groups[0].replay()


def test_udf_with_unevaluable_annotation_runs(oop, captured_spark):
    from pyspark.sql.functions import udf

    prices = captured_spark.createDataFrame([("1",), ("x",)], "price string")
    parsers = (PARSERS["deferred"], PARSERS["handled"])
    columns = [udf(parser, "long", useArrow=False)("price") for parser in parsers]

    with oop.ignore(max_count=2):
        assert list(map(tuple, prices.select(columns).collect())) == [(100, 100), (None, None)]


class PlainSchema:
    amount: int


class DictSchema(typing.TypedDict):
    amount: int


class TupleSchema(typing.NamedTuple):
    amount: int


def test_class_annotations_reach_worker(any_sc):
    schemas = any_sc.parallelize([PlainSchema, DictSchema, TupleSchema], 1)

    assert schemas.map(typing.get_type_hints).collect() == [{"amount": int}] * 3


class Client:
    lock = threading.Lock()


class Converter:
    client: Client | None = None

    def convert(self, text, base):
        return int(text, base)

    parse = functools.partialmethod(convert, base=10)


class Node:
    parent: "Node" | None = None  # noqa: UP037


def test_class_with_unpicklable_or_invalid_annotation_is_serializable(any_sc):
    texts = any_sc.parallelize(["7"], 1)

    assert texts.map(lambda text: (Converter().parse(text), Node.parent)).first() == (7, None)


@requires_python_315
def test_sentinels_keep_their_identity(oop_sc):
    first, second = (eval("sentinel('UNSET')") for _ in range(2))

    assert oop_sc.parallelize([first, second]).filter(lambda s: s is first).collect() == [first]


class Document:
    body: Json
    total: Decimal


def test_type_alias_and_forward_reference_survive_round_trip(any_sc):
    def describe_annotations(_):
        hints = get_annotations(Document, format=Format.FORWARDREF)
        is_generic = Tree.__value__.__parameters__ == Tree.__type_params__
        return repr(hints["body"].__value__), hints["total"].__forward_arg__, is_generic, Document()

    *description, document = any_sc.parallelize([0], 1).map(describe_annotations).first()

    assert description == [repr(Json.__value__), "Decimal", True]
    assert type(document) is Document


@dataclasses.dataclass(slots=True, frozen=True)
class Address:
    city: str


def test_slots_dataclass_is_collected_and_captured(oop, any_sc):
    addresses = any_sc.parallelize(["Rome"], 1).map(Address)

    with oop.raises(TypeError) as failed:
        addresses.map(int).collect()

    assert addresses.collect() == failed.records == [Address("Rome")]


def sum_fields(line):
    field = "outer"
    return {field: [int(digit) for digit in field] for field in line.split(",")}, field


def test_failing_frame_has_comprehension_variables(oop, any_sc):
    with oop.raises(ValueError) as failed:
        any_sc.parallelize(["1,2x,3"], 1).map(sum_fields).collect()

    variables = get_failing_locals(failed.groups[0].error)

    assert variables == {"line": "1,2x,3", "field": "2x", "digit": "x"}


def test_caught_comprehension_error_preserves_outer_variable(oop, oop_sc):
    def parse(line):
        field = "outer"
        try:
            return [int(field) for field in line]
        except ValueError:
            raise KeyError(field) from None

    with oop.raises(KeyError) as failed:
        oop_sc.parallelize(["x"]).map(parse).collect()

    assert get_failing_locals(failed.groups[0].error)["field"] == "outer"


@pytest.mark.parametrize(
    "write_file",
    [
        lambda path: Path(__file__).copy(path),
        lambda path: Path(path).move(f"{path}.moved"),
        lambda path: zstd.open(path, "wb").close(),
    ],
)
def test_replay_redirects_path_copy_move_and_zstd_open(oop, oop_sc, tmp_path, write_file):
    path = tmp_path / "data"
    path.write_text("original")
    with oop.raises(ZeroDivisionError) as failed:
        oop_sc.parallelize([str(path)]).map(lambda name: (write_file(name), 1 / 0)).collect()
    path.write_text("restored")

    with pytest.raises(ZeroDivisionError):
        failed.groups[0].replay()

    assert path.read_text() == "restored"


def run_debugger(project, source, commands):
    """Fail `job.parse` on "x", and return the output of `commands` at the prompt."""
    (project.path / "job.py").write_text(textwrap.dedent(source))
    project.makepyfile(
        """
        import job

        def test_job(oop_sc):
            oop_sc.parallelize(["x", "1"], 1).map(job.parse).collect()
        """
    )
    stdin = "\n".join([*commands, "continue\n"]).encode()
    return project.run_pytest("-s", "--oop-debug", stdin=stdin).stdout


def test_debugger_navigates_exception_chain(project):
    source = """
        def convert(text):
            stripped = text.strip()
            return int(stripped)

        def parse(text):
            try:
                return convert(text)
            except ValueError as error:
                raise KeyError(text) from error
    """
    commands = ["p $_exception", "exceptions", "exceptions 0", "p stripped * 2"]

    run_debugger(project, source, commands).fnmatch_lines(
        ["(Pdb) KeyError('x')", "*0 ValueError(*", ">   1 KeyError('x')", "*convert()", "*'xx'"]
    )


def test_reload_accepts_annotation_edits_and_warns_once_about_stale_source(project):
    source = """
        def create_parser(result_type):
            def parse(text) -> int:
                return result_type(text)
            return parse

        parse = create_parser(int)
    """
    edited = (
        textwrap.dedent(source).replace("-> int", "-> result_type").replace("e(text)\n", "e(0)\n")
    )
    (project.path / "edited.txt").write_text(f"{edited}type Text = str\n")
    commands = [
        "!__import__('os').utime('job.py', (1, 1))",
        "list",
        "!__import__('shutil').copy('edited.txt', 'job.py')",
        "list",
        "list",
        "oop reload",
        "oop replay",
        "list",
        "oop result",
    ]

    output = run_debugger(project, source, commands)

    output.fnmatch_lines(["*job.py was edited: `oop reload`*", "*Reloaded*", "*Result*: ?0?"])
    assert output.str().count("was edited") == 1


LAZY_JOB = """
lazy import colorsys
lazy import uninstalled_module
lazy import xml.dom.minidom
lazy import xml.sax.saxutils
lazy from shlex import quote as token

UNSET = sentinel("UNSET")

def parse(text: uninstalled_module.Text, default=UNSET):
    red = int(text) if default is UNSET else uninstalled_module.parse(text)
    element = xml.dom.minidom.parseString("<a/>").firstChild
    return colorsys.rgb_to_hls(red, 0, 0)[1], element.tagName, xml.sax.saxutils.escape(token("<"))
"""


@requires_python_315
def test_lazy_import_stays_lazy_in_job_and_replay(project):
    script = project.makepyfile(
        script=f"""{LAZY_JOB}
import sys
from pytest_oop import Context

with Context("local[1]") as context:
    print(context.parallelize(["1"]).map(parse).first(), "xml.dom.minidom" in sys.modules)
"""
    )
    expected = "(0.5, 'a', \"'&lt;'\")"

    assert project.runpython(script).outlines == [f"{expected} False"]
    assert expected in run_debugger(project, LAZY_JOB, ["oop replay window", "oop result"]).str()


@requires_python_315
def test_make_test_redacts_secret_in_frozendict(project):
    project.makepyfile(
        job="def parse(record):\n    return int(record['age'])",
        test_job="""
        import job

        def test_job(oop_sc):
            record = frozendict(age="x", password="-".join(["tiramisu", "99"]))
            oop_sc.parallelize([record]).map(job.parse).collect()
        """,
    )
    project.run_pytest()

    source = project.run_cli("make-test", "oop-artifacts/test_job-test_job.oop").stdout.str()

    assert "frozendict({'age': 'x', 'password': '<redacted>'})" in source
