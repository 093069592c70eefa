"""Worker crashes, interrupts, deleted block files and state in persistent workers."""

import ctypes
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from operator import add
from pathlib import Path

import pexpect
import psutil
import pytest

from pytest_oop import Context, Harness, JobFailed, OopError, TaskContext, WorkerDied


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_killed_worker_reruns_only_its_own_task(oop_sc):
    map_call_count = oop_sc.accumulator(0)

    def kill_first_attempt(pair):
        if pair[0] == 1 and TaskContext.get().attemptNumber() == 0:
            psutil.Process().kill()
        return pair

    pairs = oop_sc.range(100_000).map(lambda n: (map_call_count.add(1) or n % 50_000, 1))
    assert (
        pairs.reduceByKey(add).map(kill_first_attempt).values().sum()
        == map_call_count.value
        == 100_000
    )


def test_killed_idle_worker_is_replaced(oop_sc):
    pids = oop_sc.range(2).map(lambda _: os.getpid()).collect()
    for pid in set(pids):
        psutil.Process(pid).kill()
    assert oop_sc.range(10).sum() == 45


def test_only_deleted_shuffle_file_is_recomputed(oop_sc, tmp_path):
    def log_partition(partition_index, records):
        with open(tmp_path / "maps", "a") as log:
            log.write(str(partition_index))
        return ((n, n) for n in records)

    shuffled = (
        oop_sc.range(90_000, numSlices=3).mapPartitionsWithIndex(log_partition).partitionBy(2)
    )
    assert shuffled.count() == 90_000
    min(Path(oop_sc._state.directory).iterdir(), key=lambda path: int(path.name)).unlink()
    assert shuffled.count() == 90_000
    assert sorted((tmp_path / "maps").read_text()) == list("0012")


def segfault_on_bad_text(text):
    return ctypes.string_at(0) if text == "bad" else text


@pytest.mark.parametrize(
    ("crash", "expected_texts"),
    [
        (segfault_on_bad_text, ["SIGSEGV", "in segfault_on_bad_text", "Segmentation fault"]),
        (lambda text: text == "bad" and os._exit(7), ["exit code 7"]),
    ],
)
def test_interpreter_crash_report_names_record(oop, oop_sc, tmp_path, crash, expected_texts):
    (tmp_path / "in.txt").write_text("fine\n" * 500 + "bad\nfine\n")
    with oop.ignore(max_fraction=1), pytest.raises(JobFailed) as caught:
        oop_sc.textFile(f"{tmp_path}/in.txt").map(crash).count()
    assert isinstance(caught.value.__cause__, WorkerDied)
    assert all(text in str(caught.value) for text in [*expected_texts, "in.txt:501   'bad'"])
    assert "hint: not ignored: a dead worker always fails the job" in str(caught.value)
    assert oop_sc.range(3).count() == 3


def test_local_n_runs_n_tasks_concurrently(tmp_path):
    def wait_for_all_tasks(n):
        (tmp_path / str(n)).touch()
        wait_until(lambda: len(os.listdir(tmp_path)) == 5)
        return os.getpid()

    with Context("local[5]") as sc:
        assert len(set(sc.range(5).map(wait_for_all_tasks).collect())) == 5


def test_concurrent_jobs_return_their_own_results(oop_sc):
    def run_job(n):
        pairs = oop_sc.range(100, numSlices=3).map(lambda i: (i % 2, i * n))
        return pairs.reduceByKey(add).collectAsMap()

    with ThreadPoolExecutor(6) as executor:
        assert list(executor.map(run_job, range(30))) == [
            {0: 2450 * n, 1: 2500 * n} for n in range(30)
        ]


def test_job_group_can_be_cancelled_from_another_thread(oop_sc, tmp_path):
    def cancel_job_group():
        wait_until((tmp_path / "started").exists)
        oop_sc.cancelJobGroup("slow")

    threading.Thread(target=cancel_job_group).start()
    oop_sc.setJobGroup("slow", "")
    with pytest.raises(OopError, match="cancelled"):
        oop_sc.range(2).foreach(lambda _: ((tmp_path / "started").touch(), time.sleep(600)))


def test_worker_output_logs_and_warnings_are_forwarded_to_test(oop_sc, capsys, caplog):
    def emit_output(n):
        print("out", n)
        os.write(2, b"err\n")
        logging.getLogger("feed").info("saw %s", n)
        logging.getLogger("feed").debug("below the log level")
        warnings.warn("old format", DeprecationWarning, stacklevel=1)

    caplog.set_level(logging.INFO, "feed")
    with pytest.warns(DeprecationWarning, match="old format"):
        oop_sc.parallelize([7], 1).foreach(emit_output)
    assert capsys.readouterr() == ("out 7\n", "err\n")
    assert caplog.record_tuples == [("feed", logging.INFO, "saw 7")]


SLOW_JOB_SOURCE = """
import os, signal, sys, time
from pytest_oop import Context

def sleep_long(record):
    print("started", os.getpid(), flush=True)
    time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background run inherits SIG_IGN.
sc = Context("local[2]")
sc.broadcast("makes a file")
print("directory", sc._state.pool.directory, flush=True)
try:
    sc.parallelize(["left", "right"]).map(sleep_long).count()
except KeyboardInterrupt as interrupt:
    print(*interrupt.__notes__, sep="\\n")
print("afterwards", sc.range(4).sum())
"""


def test_keyboard_interrupt_reports_records_and_leaves_pool_usable(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_JOB_SOURCE)
    child = pexpect.spawn(sys.executable, ["slow.py"], cwd=tmp_path, encoding="utf-8", timeout=60)
    child.expect("started")
    child.expect("started")
    child.expect("0/2")  # The progress bar.
    child.sendintr()
    child.expect(r"stopped in sleep_long \(slow.py:7\) on index 0: 'left'")
    child.expect("on index 1: 'right'")
    child.expect("afterwards 6")
    child.close()


@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGTERM", "SIGINT"])
def test_signalled_driver_leaves_no_processes_or_files(tmp_path, signal_name):
    (tmp_path / "slow.py").write_text(SLOW_JOB_SOURCE)
    with subprocess.Popen(
        [sys.executable, "slow.py"], cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ) as driver:
        directory = driver.stdout.readline().split()[1]
        assert [driver.stdout.readline()[:7] for _ in range(2)] == ["started"] * 2
        children = psutil.Process(driver.pid).children(recursive=True)
        assert len(children) == 3 and os.stat(directory).st_mode & 0o077 == 0
        driver.send_signal(signal.Signals[signal_name])
        driver.communicate()

    def has_exited(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_exited, children)) and not os.path.exists(directory))


def test_block_files_are_deleted_with_last_rdd_reference(oop_sc):
    import gc

    gc.disable()
    try:
        for _ in range(3):
            oop_sc.parallelize(list(range(100_000))).map(lambda n: (n, n)).groupByKey().count()
        assert os.listdir(oop_sc._state.directory) == []
    finally:
        gc.enable()


def test_replacement_worker_uses_same_hash_seed(oop_sc, monkeypatch):
    oop_sc._state.pool.discard_idle_workers()  # Otherwise an idle worker is the replacement.
    _, killed_pid = oop_sc.range(2).map(lambda _: time.sleep(0.2) or os.getpid()).collect()
    monkeypatch.setenv("PYTHONHASHSEED", "42")
    psutil.Process(killed_pid).kill()
    results = oop_sc.range(2).map(lambda _: time.sleep(0.5) or (os.getpid(), hash("a"))).collect()
    assert (
        len({pid for pid, _ in results}) == 2
        and len({hash_value for _, hash_value in results}) == 1
    )


@pytest.mark.filterwarnings("error::UserWarning")
def test_warning_raised_as_error_does_not_hide_job_failure(oop_sc):
    def invert_numbers(numbers):
        warnings.warn("old format", stacklevel=1)
        return [1 / n for n in numbers]

    with pytest.raises(JobFailed, match="ZeroDivisionError"):
        oop_sc.parallelize([0], 1).mapPartitions(invert_numbers).count()
    with pytest.raises(UserWarning, match="on a worker, at"):
        oop_sc.parallelize([1], 1).mapPartitions(invert_numbers).count()


def test_task_can_configure_its_own_logging(oop_sc, tmp_path):
    def log_to_file(n):
        logging.basicConfig(filename=tmp_path / "log")
        logging.warning("saw %s", n)
        logging.root.handlers.pop().close()

    oop_sc.range(1).foreach(log_to_file)
    assert "saw 0" in (tmp_path / "log").read_text()


def test_module_is_reimported_for_context_with_different_environment(tmp_path, monkeypatch):
    (tmp_path / "mode.py").write_text("import os\nMODE = os.environ['MODE']")
    monkeypatch.syspath_prepend(tmp_path)
    for mode in "ab":
        with Context("local[2]", environment={"MODE": mode}) as sc:
            assert sc.range(2).map(lambda _: __import__("mode").MODE).collect() == [mode] * 2


def test_module_is_reimported_after_environment_variable_changes(oop_sc, tmp_path, monkeypatch):
    import_guard = (
        "import builtins, os\nassert not hasattr(builtins, 'loaded')\nbuiltins.loaded = True\n"
    )
    (tmp_path / "pricing.py").write_text(
        import_guard + "VAT = os.environ['VAT']\ndef get_vat(_): return VAT"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("VAT", "driver")
    monkeypatch.setitem(sys.modules, "pricing", pricing := __import__("pricing"))
    for rate in ("20%", "5%"):
        monkeypatch.setenv("VAT", rate)
        assert oop_sc.range(2).map(pricing.get_vat).collect() == [rate] * 2


def test_module_that_cannot_be_reimported_causes_no_ignored_record(oop, tmp_path, monkeypatch):
    (tmp_path / "metrics.py").write_text(
        "import codecs, os\nassert not hasattr(codecs, 'meter')\ncodecs.meter = os.environ['METER']"
    )
    monkeypatch.syspath_prepend(tmp_path)

    def get_meter(_):
        return __import__("metrics").codecs.meter

    # The number of stale workers exceeds the maximum number of attempts per task.
    with Context("local[5]") as sc, oop.ignore(max_fraction=1) as ignored:
        for name, task_count in (("first", 5), ("second", 1)):
            monkeypatch.setenv("METER", name)
            assert (
                sc.range(task_count, numSlices=task_count).map(get_meter).collect()
                == [name] * task_count
            )
        assert ignored.count == 0
        monkeypatch.delenv("METER")
        assert sc.range(1).map(get_meter).collect() == []
    assert type(ignored.groups[0].error) is KeyError


def test_module_is_reimported_only_if_it_read_changed_variable(oop_sc, tmp_path, monkeypatch):
    (tmp_path / "tags.py").write_text(
        "import enum, logging, os\nKind = enum.Enum('Kind', 'A')\nos.getenv('MODE')\n"
        "log, loaded = logging.getLogger('audit'), os.urandom(8)\n"
        "log.addHandler(logging.NullHandler())"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "tags", tags := __import__("tags"))
    names = oop_sc.broadcast({tags.Kind.A: "a"})
    results = []
    for name in ("FIRST", "UNRELATED", "MODE"):
        monkeypatch.setenv(name, "1")
        with Harness(workers=1):
            kinds = oop_sc.parallelize([tags.Kind.A], 1)
            rdd = kinds.map(lambda kind: (names.value[kind], len(tags.log.handlers), tags.loaded))
            results.append(rdd.first())
    assert [result[:2] for result in results] == [("a", 1)] * 3
    assert results[0] == results[1] != results[2]


@pytest.mark.parametrize(
    ("action", "expected_error_name"),
    [(lambda rdd: rdd.take(1), "SystemExit"), (lambda rdd: rdd.count(), "OopError")],
)
def test_reading_partition_after_task_end_raises_in_user_thread(
    oop_sc, tmp_path, action, expected_error_name
):
    def prefetch_records(records):
        def read_remaining():
            wait_until((tmp_path / "task_ended").exists)
            try:
                outcome = list(records)
            except BaseException as error:
                outcome = error
            (tmp_path / type(outcome).__name__).touch()

        first = next(records)
        threading.Thread(target=read_remaining).start()
        yield first

    action(oop_sc.range(99, numSlices=1).map(abs).mapPartitions(prefetch_records))
    (tmp_path / "task_ended").touch()
    wait_until((tmp_path / expected_error_name).exists)
