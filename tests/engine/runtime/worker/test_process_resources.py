"""Full disks, standard streams, forked children and the exit of a worker."""

import errno
import logging
import multiprocessing
import os
import subprocess
import sys

import pytest

from oop_engine.runtime.worker.worker_process import WorkerProcess
from pytest_oop import JobFailed, OopError, handle

FULL_DISK_SOURCE = """
import os, resource
from oop_engine.values.spill_buffer import MAX_IN_MEMORY_BYTES, SpillBuffer
from pytest_oop import Context, Harness, OopError

def print_outcome(job):
    try:
        job()
    except OopError as error:
        print("\\noutcome:", error)

resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
with Harness(ignore="100%") as oop, Context("local[1]") as sc:
    print_outcome(sc.range(1100).map(lambda n: print("x" * 100)).count)
    print_outcome(lambda: sc.parallelize([os.urandom(100) for _ in range(40_000)]).count())
    print_outcome(sc.range(100_000).pipe("cat").count)
    print_outcome(lambda: SpillBuffer().store_bytes(bytes(MAX_IN_MEMORY_BYTES + 1)))
    print("outcome:", sc.range(3).map(print).count(), oop.ignored.count)
"""

EXIT_SOURCE = """
import os, threading
from oop_engine.runtime.worker import worker_pool
from pytest_oop import Context

def write_record(number):
    import audit
    audit.LOG.write(str(number))
    if os.environ["HANG"]:
        threading.Thread(target=threading.Event().wait).start()

if os.environ["HANG"]:
    worker_pool.EXIT_TIMEOUT_SECONDS = 1
with Context("local[1]") as sc:
    sc.range(5).foreach(write_record)
"""


def run_script(directory, source, **variables):
    (directory / "job.py").write_text(source)
    environment = {**os.environ, "TMPDIR": str(directory), **variables}
    completed = subprocess.run(
        [sys.executable, "job.py"], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert (completed.returncode, completed.stderr) == (0, "")
    return completed.stdout


def test_full_disk_raises_oop_error_with_path_and_ignores_no_record(tmp_path):
    *errors, last_outcome = run_script(tmp_path, FULL_DISK_SOURCE).split("outcome: ")[1:]
    messages = [error.partition("\n")[0] for error in errors]
    assert len(messages) == 4
    assert all(f" {tmp_path}" in text and text.endswith(": File too large") for text in messages)
    assert last_outcome == "3 0\n"


def test_full_disk_in_user_code_is_not_ignored(oop, oop_sc):
    def raise_os_error(code):
        raise OSError(code, os.strerror(code))

    with oop.ignore(max_fraction=1), pytest.raises(JobFailed, match="No space left"):
        oop_sc.parallelize([errno.EINVAL, errno.ENOSPC], 1).map(raise_os_error).count()


def test_handler_does_not_receive_engine_error(oop_sc):
    rates = oop_sc.broadcast([1])
    os.unlink(rates._block.data)
    get_rate = handle(lambda index: rates.value[index], Exception, lambda error, index: 0)
    with pytest.raises(OopError, match="broadcast"):
        oop_sc.range(1).map(get_rate).collect()


@pytest.mark.parametrize(("hang", "expected_output"), [("", "exit handler\n"), ("thread", "")])
def test_worker_flushes_open_file_at_exit(tmp_path, hang, expected_output):
    (tmp_path / "audit.py").write_text(
        "import atexit\nLOG = open('audit.txt', 'a')\natexit.register(print, 'exit handler')"
    )
    assert run_script(tmp_path, EXIT_SOURCE, HANG=hang) == expected_output
    assert (tmp_path / "audit.txt").read_text() == "01234"


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_forked_children_log_to_stderr(oop_sc, capsys, caplog):
    def log_in_children(number):
        fork_context = multiprocessing.get_context("fork")
        logger = logging.Logger("child")
        children = [fork_context.Process(target=logger.error, args=[c * 10**6]) for c in "ab"]
        for child in children:
            child.start()
        for child in children:
            child.join()
        logging.getLogger("parent").error("joined")
        return number

    assert oop_sc.range(1).map(log_in_children).collect() == [0]
    stderr_text = capsys.readouterr().err
    assert stderr_text.count("a") >= 10**6 <= stderr_text.count("b")
    assert caplog.messages == ["joined"]


@pytest.mark.parametrize(
    "close_stdout",
    [
        lambda: sys.stdout.close(),
        lambda: sys.stdout.detach().close(),
        lambda: setattr(sys, "stdout", None),
        lambda: os.close(1),
    ],
)
def test_worker_prints_after_task_closed_stdout(oop_sc, capsys, close_stdout):
    rdd = oop_sc.range(1, numSlices=1)
    closing_pid = rdd.map(lambda _: close_stdout() or os.getpid()).first()
    assert rdd.map(lambda _: print("reopened") or os.getpid()).first() == closing_pid
    assert capsys.readouterr().out == "reopened\n"


def test_output_of_running_worker_excludes_partial_fault_report(tmp_path):
    worker = WorkerProcess(str(tmp_path / "worker"), "0")
    fault_report = 'Fatal Python error: Aborted\n\n  File "job.py", line 3 in parse\n'
    try:
        (tmp_path / "worker.stderr").write_text(f"progress\n{fault_report}")
        assert worker.read_new_output(1, is_idle=False) == "progress\n"
        assert worker.read_new_output(1, is_idle=False) == ""
        assert worker.read_new_output(1, is_idle=True) == fault_report
    finally:
        worker.kill_process()
