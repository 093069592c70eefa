"""A replay refuses connections, subprocesses, databases and writes that it cannot redirect."""

import asyncio
import http.client
import os
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from types import ModuleType

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.csv
import pyarrow.dataset
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet
import pytest

from oop_engine.replay.sandbox import enter_sandbox
from pytest_oop import SideEffectRefused

TABLE = pyarrow.table({"quantity": [1]})


def run_isolated(function, *args):
    with enter_sandbox("pass --flag"):
        return function(*args)


@pytest.fixture
def database(tmp_path):
    """A connection to `stock.db`, whose table has one row."""
    with closing(sqlite3.connect(tmp_path / "stock.db", autocommit=True)) as connection:
        connection.executescript("create table stock(n); insert into stock values (1)")
        yield connection


def count_rows(database):
    return database.execute("select count(*) from stock").fetchone()[0]


@pytest.mark.parametrize(
    ("modify_file", "call_name"),
    [
        # These references are bound before the replay, so the overlay cannot patch them.
        (os.unlink, "os.remove"),
        (partial(open, mode="w"), "open"),
        (partial(os.truncate, length=0), "os.truncate"),
        (partial(np.savetxt, X=[1]), "open"),
        (lambda path: os.symlink(path, f"{path}.link"), "os.symlink"),
        (lambda path: os.rename(os.path.dirname(path), f"{path}.d"), "os.rename"),
        (sqlite3.connect, "sqlite3.connect"),
        (lambda path: subprocess.run([sys.executable, "-c", ""]), "subprocess.Popen"),
        (lambda path: os.system("exit 0"), r"os.system\('exit'\)"),
        (lambda path: pyarrow.parquet.write_table(TABLE, path), "open_output_stream"),
        (lambda path: pd.DataFrame({"quantity": [1]}).to_parquet(path), "pyarrow"),
        (lambda path: pyarrow.OSFile(path, "wb"), "pyarrow.OSFile"),
        (lambda path: pyarrow.create_memory_map(path, 1), "pyarrow.create_memory_map"),
        (lambda path: pyarrow.ipc.new_stream(path, TABLE.schema), "RecordBatchStreamWriter"),
        (lambda path: pyarrow.ipc.new_file(schema=TABLE.schema, sink=path), "BatchFileWriter"),
        (lambda path: pyarrow.csv.CSVWriter(path, TABLE.schema), "pyarrow.CSVWriter"),
        (lambda path: pyarrow.orc.write_table(TABLE, path), "pyarrow.ORCWriter"),
        (lambda path: pyarrow.parquet.ParquetWriter(path, TABLE.schema), "open_output_stream"),
        (lambda path: pyarrow.csv.write_csv(TABLE, path), "pyarrow.write_csv"),
        (lambda path: pyarrow.feather.write_feather(TABLE, path), "pyarrow.write_feather"),
        (lambda path: pyarrow.dataset.write_dataset(TABLE, path, format="csv"), "write_dataset"),
    ],
)
def test_refusal_names_call_location_and_remedy(tmp_path, modify_file, call_name):
    (file := tmp_path / "totals").write_text("old")
    with pytest.raises(SideEffectRefused, match=rf"{call_name}.*test_side_effects.py:\d+.*--flag"):
        run_isolated(modify_file, str(file))
    assert {entry.name: entry.read_text() for entry in tmp_path.iterdir()} == {"totals": "old"}


def test_arrow_writes_to_memory_are_allowed():
    def serialize_table():
        with pyarrow.ipc.new_stream(sink := pyarrow.BufferOutputStream(), TABLE.schema) as writer:
            writer.write_table(TABLE)
        return sink.getvalue(), TABLE.to_pandas().to_parquet()

    assert run_isolated(serialize_table) == serialize_table()


def test_connection_that_predates_replay_is_refused(database):
    cursor = database.cursor()
    for delete_rows in (database.execute, cursor.execute, lambda sql: cursor.executescript(sql)):
        with pytest.raises(SideEffectRefused, match=r"sqlite3\.\w+\.execute"):
            run_isolated(delete_rows, "delete from stock")
    assert count_rows(database) == 1


def test_server_receives_nothing_on_new_or_open_connection():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with closing(http.client.HTTPConnection(*server.getsockname())) as client:
            with pytest.raises(SideEffectRefused, match=r"socket.connect\(\('127.0.0.1'"):
                run_isolated(client.request, "DELETE", "/stock")
            with pytest.raises(BlockingIOError):
                server.accept()
        server.setblocking(True)
        with closing(http.client.HTTPConnection(*server.getsockname())) as client:
            client.connect()
            with pytest.raises(SideEffectRefused, match=r"socket\.sendall"):
                run_isolated(client.request, "DELETE", "/stock")
        with server.accept()[0] as connection:
            assert connection.recv(1) == b""


def test_refusal_is_raised_if_caught_or_in_another_thread(tmp_path):
    def connect_ignoring_errors():
        with suppress(BaseException):
            sqlite3.connect(tmp_path / "new.db")

    def connect_in_thread():
        (thread := threading.Thread(target=connect_ignoring_errors)).start()
        thread.join()

    with ThreadPoolExecutor(1) as executor:
        executor.submit(int).result()  # The pool's thread predates the replay.
        for function in (
            connect_ignoring_errors,
            connect_in_thread,
            lambda: executor.submit(connect_ignoring_errors).result(),
        ):
            with pytest.raises(SideEffectRefused):
                run_isolated(function)
    assert list(tmp_path.iterdir()) == []


def test_private_databases_and_event_loop_are_allowed():
    def query_database(path):
        with closing(sqlite3.connect(path)) as connection:
            return connection.cursor().execute("select 7").fetchone()[0]

    with enter_sandbox(""), tempfile.TemporaryDirectory() as directory:
        assert asyncio.run(asyncio.to_thread(query_database, ":memory:")) == 7
        assert query_database(os.path.join(directory, "new.db")) == 7


def test_write_to_open_file_of_module_goes_to_memory(tmp_path, monkeypatch):
    module = ModuleType("audit_log")
    module.__file__ = str(tmp_path / "audit_log.py")
    monkeypatch.setitem(sys.modules, "audit_log", module)
    with open(tmp_path / "log", "a") as module.LOG:
        run_isolated(lambda: print("replayed", file=module.LOG))
        print("real", file=module.LOG)
    assert (tmp_path / "log").read_text() == "real\n"


def test_each_entry_point_refuses_until_allowed(project, database, tmp_path):
    project.makepyfile(
        test_job=f"""
        import contextlib, sqlite3

        def add_row(text):
            path = {str(tmp_path / "stock.db")!r}
            with contextlib.closing(sqlite3.connect(path, autocommit=True)) as database:
                database.execute("insert into stock values (1)")
            return text

        def test_job(oop_sc):
            oop_sc.parallelize("x").map(add_row).map(lambda text: int(add_row(text))).count()
        """
    )
    project.run_pytest()
    database.execute("delete from stock")
    artifact = "oop-artifacts/test_job-test_job.oop"
    result = project.run_cli("replay", "--current", artifact)
    result.stderr.fnmatch_lines(["*sqlite3.connect(*) at test_job.py:5*pass --allow-side-effects"])
    commands = b"oop pipeline\nnext\ncontinue\noop side-effects on\noop result\nquit\n"
    output = project.run_cli("debug", artifact, stdin=commands).stdout.str()
    assert (result.ret, output.count("run `oop side-effects on`")) == (2, 2)
    assert count_rows(database) == 1
    assert project.run_cli("replay", "--allow-side-effects", artifact).ret == 1
    assert count_rows(database) == 2


def test_group_replay_refuses_until_allowed(oop, oop_sc, tmp_path):
    path = tmp_path / "missing" / "new.db"
    with oop.raises(sqlite3.OperationalError) as failed:
        oop_sc.parallelize([path]).foreach(lambda path: sqlite3.connect(path).close())
    path.parent.mkdir()
    with pytest.raises(SideEffectRefused, match=r"replay\(allow_side_effects=True\)"):
        failed.groups[0].replay()
    assert not path.exists()
    failed.groups[0].replay(allow_side_effects=True)
    assert path.exists()
