"""An edit of code whose result the pipeline already holds is refused by name."""

import pytest

from oop_engine.hot_reload.source_diff import SourceEdit
from oop_engine.introspection import Location
from pytest_oop.debugger.executed_code import ExecutedCode
from pytest_oop.debugger.source_changes import SourceChanges

SOURCE = """\
from functools import partial
import pytest

OFFSET = 1
RATE = 2
EXPECTED = 3

def make_scaler(factor=4):
    return lambda n: n * factor

def load_table():
    return {"a": 5}

def get_limit():
    return 6

def convert(n):
    return n * RATE + TABLE["a"] + 7

def check_result(result):
    return result == EXPECTED + 8

class Base:
    precision = 9
    def __init__(self):
        self.digits = self.precision + 10

class Rounder(Base):
    def __call__(self, n):
        return round(n, self.digits + 11)

TABLE = load_table()
parse = partial(int, base=12)
triple = make_scaler(13)

@pytest.fixture
def limiter():
    return partial(min, get_limit())

def test_job(sc, limiter):
    rdd = sc.range(2).map(parse).map(triple).map(make_scaler(OFFSET)).map(make_scaler())
    result = rdd.map(Rounder()).map(limiter).map(convert).collect()
    assert check_result(result)
"""


def list_reasons(old, new):
    assert SOURCE.count(old) == 1
    edit = SourceEdit("job.py", "job", SOURCE, SOURCE.replace(old, new))
    changes = SourceChanges([])
    changes.read_edits = lambda: [edit]
    return list(changes.iter_ineffective_changes([edit], [Location("job.py", 42, "test_job")]))


@pytest.mark.parametrize(
    ("old", "reason"),
    [
        ("OFFSET = 1", "the old OFFSET has already been used at job.py:41"),
        ("factor=4", "make_scaler has already been called"),
        ('"a": 5', "load_table has already been called at job.py:32"),
        ("return 6", "get_limit has already been called at job.py:38"),
        ("precision = 9", "the old precision"),
        ("+ 10", "Base.__init__ has already been called at job.py:42"),
        ("base=12", "the old parse"),
        ("make_scaler(13", "the old triple"),
    ],
)
def test_edit_of_executed_code_is_refused(old, reason):
    (actual_reason,) = list_reasons(old, f"{old}0")
    assert actual_reason.startswith(reason)


@pytest.mark.parametrize("old", ["RATE = 2", "EXPECTED = 3", "n * factor", "+ 7", "+ 8", "+ 11"])
def test_edit_of_code_that_has_yet_to_run_is_accepted(old):
    assert list_reasons(old, f"{old} + 1") == []


def test_class_method_counts_as_call_of_constructor():
    source = "class Parser:\n @classmethod\n def create(cls): return cls()\np = Parser.create()"
    executed = ExecutedCode([SourceEdit("job.py", "job", source, source)], [])
    assert executed.call_sites["job.py", "Parser.__init__"] == "job.py:4"
