"""A replay does not modify the user's files or repeat downstream side effects."""

import bz2
import gc
import logging
import os
import shutil
import tarfile
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from shutil import rmtree

import pytest

from oop_engine.replay.sandbox import enter_sandbox
from pytest_oop import JobFailed


def remove_and_rewrite(path):
    os.remove(path)
    Path(path).write_text("new")
    return Path(path).read_text()


def replace_with_sibling_file(path):
    Path(f"{path}.tmp").write_text("new")
    os.replace(f"{path}.tmp", path)
    return Path(path).read_text()


def replace_with_temporary_file(path):
    with tempfile.NamedTemporaryFile(
        "w", dir=os.path.dirname(path), delete=False
    ) as temporary_file:
        temporary_file.write("new")
    shutil.move(temporary_file.name, path)
    return Path(path).read_text()


def rename_file(path):
    Path(path).rename(f"{path}.done")
    with pytest.raises(FileNotFoundError):
        Path(path).read_text()
    return Path(f"{path}.done").read_text().replace("old", "new")


def remove_parent_directory(path):
    rmtree(os.path.dirname(path))
    return "new"


def write_archives(path):
    tarfile.open(path, "w").close()
    with bz2.open(path, "wt") as file:
        file.write("new")
    return bz2.decompress(Path(path).read_bytes()).decode()


def copy_to_backup(path):
    shutil.copy2(path, f"{path}.bak")
    return Path(f"{path}.bak").read_text().replace("old", "new")


def write_in_thread(path):
    with ThreadPoolExecutor(1) as executor:
        executor.submit(Path(path).write_text, "new").result()
    return Path(path).read_text()


def write_with_openers(path):
    for opener in (None, os.open):
        with open(path, "w", opener=opener) as file:
            file.write("new")
    return Path(path).read_text()


def write_to_descriptor(path):
    with os.fdopen(os.open(path, os.O_WRONLY), "w") as file:
        file.write("new")
    return Path(path).read_text()


def write_in_new_directory(path):
    output_directory = Path(path).with_name("staging") / "day1"
    output_directory.mkdir(parents=True)
    (output_directory / "part").write_text("new")
    return (output_directory.parent.rename(f"{path}.d") / "day1" / "part").read_text()


def write_in_temporary_directory(path):
    with tempfile.TemporaryDirectory(dir=os.path.dirname(path)) as directory:
        Path(directory, "part").write_text("new")
        assert os.listdir(directory) == ["part"]
        return Path(directory, "part").read_text()


@pytest.mark.parametrize(
    "modify_file",
    [
        remove_and_rewrite,
        replace_with_sibling_file,
        replace_with_temporary_file,
        rename_file,
        remove_parent_directory,
        write_in_new_directory,
        write_archives,
        copy_to_backup,
        write_in_thread,
        write_with_openers,
        write_to_descriptor,
        write_in_temporary_directory,
    ],
)
def test_replay_leaves_original_files_unchanged(oop_sc, tmp_path, modify_file):
    file = tmp_path / "data" / "totals.txt"

    def process_file(path):
        Path(path).read_text()
        return modify_file(path)

    with pytest.raises(JobFailed) as caught:
        oop_sc.parallelize([str(file)]).map(process_file).count()
    file.parent.mkdir()
    file.write_text("old")
    assert caught.value.failures.groups[0].replay() == "new"
    assert {entry.name: entry.read_text() for entry in file.parent.iterdir()} == {
        "totals.txt": "old"
    }


@pytest.mark.parametrize(
    "action", ["foreach(send)", "foreachPartition(lambda r: list(map(send, r)))"]
)
def test_window_replay_does_not_call_downstream_foreach(project, terminal, action):
    project.makepyfile(
        f"""
        def send(number):
            print("sent", number * 111)

        def test_job(oop_sc):
            oop_sc.parallelize(["1", "x", "2"], 1).map(int).{action}
        """
    )
    debugger = terminal("pytest", "--oop-debug")
    debugger.wait_for_prompt()
    output = debugger.run_command("oop replay window")
    assert "Result (2 records): [1, 2]" in output and "sent" not in output


def test_window_replay_of_foreach_lists_records_instead_of_count(project, terminal):
    project.makepyfile("def test_job(oop_sc): oop_sc.parallelize('7x8', 1).foreach(int)")
    debugger = terminal("pytest", "--oop-debug")
    debugger.wait_for_prompt()
    assert "Result (2 records): [7, 8]" in debugger.run_command("oop replay window")


def test_overlay_supports_thread_and_log_handler_reused_across_replays(tmp_path):
    (file := tmp_path / "totals").write_text("old")
    handler = logging.FileHandler(tmp_path / "log", delay=True)
    with ThreadPoolExecutor(1) as executor, closing(handler):
        for text in "ab":
            with enter_sandbox(""):
                executor.submit(file.write_text, text).result()
                handler.emit(logging.makeLogRecord({"msg": file.read_text()}))
    assert (file.read_text(), (tmp_path / "log").read_text()) == ("old", "a\nb\n")


def test_overlay_reports_status_and_errors_of_real_file_system(tmp_path):
    (old_file := tmp_path / "old").write_text("old")
    with enter_sandbox(""):
        (new_file := tmp_path / "new").write_text("12345")
        old_file.unlink()
        assert (new_file.stat().st_size, old_file.exists()) == (5, False)
        with pytest.raises(FileNotFoundError):
            (tmp_path / "missing" / "part").write_text("new")
    assert list(tmp_path.iterdir()) == [old_file]


def test_step_command_skips_file_overlay_wrappers(project, terminal):
    project.makepyfile("""
        import os

        def load(name):
            open(os.devnull, "rb").close()
            return int(name)

        def test_job(oop_sc): oop_sc.parallelize("x").map(load).count()
    """)
    debugger = terminal("pytest", "--oop-debug")
    debugger.wait_for_prompt()
    debugger.run_command("oop replay")
    assert "-> return int(name)" in debugger.run_command("step")


def test_finalizer_of_older_garbage_is_not_refused(tmp_path):
    (path := tmp_path / "block").touch()

    def garbage():
        pass

    garbage.cycle = garbage
    weakref.finalize(garbage, os.remove, path)

    with enter_sandbox("allow it"):
        del garbage
        assert len([[] for _ in range(100_000)]) > gc.get_threshold()[0]
    gc.collect()

    assert not path.exists()


def test_file_that_replay_wrote_can_be_copied_and_opened_by_descriptor(tmp_path):
    with enter_sandbox("pass --flag"):
        (tmp_path / "first").write_text("new")
        shutil.copy2(tmp_path / "first", tmp_path / "second")
        with open(os.open(tmp_path / "second", os.O_RDONLY)) as file:
            assert file.read() == "new"
    assert os.listdir(tmp_path) == []
