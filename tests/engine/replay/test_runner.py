"""Every replay runs in the state that the worker had."""

import importlib
import sys

import pytest

from pytest_oop import SKIP, Harness, TaskContext, handle, load

COUNTER_MODULE = """
SEEN = []

def reject_duplicate(record):
    if record in SEEN:
        raise KeyError(record)
    SEEN.append(record)
"""


def test_replay_restores_globals_of_imported_module(oop, oop_sc, tmp_path, monkeypatch, request):
    (tmp_path / "duplicate_filter.py").write_text(COUNTER_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("duplicate_filter")
    request.addfinalizer(lambda: sys.modules.pop("duplicate_filter"))
    with oop.raises(KeyError) as failed:
        oop_sc.parallelize("aa", 1).map(lambda record: module.reject_duplicate(record)).count()
    with pytest.raises(KeyError):
        failed.groups[0].replay()
    assert module.SEEN == []


def test_replay_has_task_context_of_failing_partition(oop, oop_sc):
    with oop.raises(ZeroDivisionError) as failed:
        oop_sc.parallelize("ab", 2).map(lambda _: 1 / (TaskContext.get().partitionId() - 1)).count()
    with pytest.raises(ZeroDivisionError):
        failed.groups[0].replay()
    assert TaskContext.get() is None


def test_replay_runs_captured_generator_and_coroutine(tmp_path):
    harness = Harness(dir=tmp_path)

    @harness.capture()
    def iter_numbers(text):
        yield int(text)

    @harness.capture()
    async def fetch_number(text):
        return int(text)

    for start_call in (lambda: next(iter_numbers("x")), lambda: fetch_number("y").send(None)):
        with pytest.raises(ValueError, match="invalid literal") as original:
            start_call()
        with pytest.raises(ValueError, match="invalid literal") as replayed:
            load(harness.artifacts[-1]).groups[0].replay()
        assert replayed.value.args == original.value.args


def test_replay_of_skipped_record_returns_skip(oop, oop_sc):
    importlib.import_module("pyspark")  # Its `TaskContext` is set in a replay, as on Spark.
    oop_sc.parallelize("x").map(handle(int, ValueError, lambda *_: SKIP)).count()
    assert oop.ignored.groups[0].replay() is SKIP
