"""Measure the debugger's response times through a pseudo-terminal."""

import os
import re
import sys
import time

import pexpect

from benchmarks.timing import print_table, use_temporary_directory

FAILING_TEST = """
import time

def parse(line):
    fields = line.split()
    if fields[2] == "late":
        with open("raised", "w") as file:
            file.write(str(time.time()))
    return fields[0], int(fields[2])

def test_benchmark(oop_sc):
    oop_sc.textFile("votes.txt").map(parse).mapValues(lambda when: when + 1).count()
"""
LIVE_DEBUG_TEST = """
import time

def divide_sum(n):
    return sum(range(3000)) // (n - 100)

def test_benchmark(oop_sc):
    oop_sc.range(64_000, numSlices=32).map(divide_sum).count()
    print("DONE")
    start = time.perf_counter()
    oop_sc.range(64_000, numSlices=32).map(divide_sum).count()
    print("FULL", time.perf_counter() - start)
"""
DEBUGGER_COMMANDS = [
    *("oop record", "oop pipeline", "oop failures", "oop select 2", "oop diff", "step", "next"),
    *("oop replay window", "oop next-op", "oop next-record", "oop result", "oop replay partition"),
]


def spawn_debugger(*options):
    """Spawn pytest with `options` and return the child process at its first pdb prompt."""
    command = ["-m", "pytest", "-qs", "-p", "no:cacheprovider", *options]
    child = pexpect.spawn(sys.executable, command, encoding="utf-8", timeout=120)
    child.delaybeforesend = None
    child.expect_exact("(Pdb) ")
    return child


def time_command(child, command, expected_output="(Pdb) "):
    start = time.perf_counter()
    child.sendline(command)
    child.expect_exact(expected_output)
    assert "***" not in child.before, child.before
    return time.perf_counter() - start


def measure_rows(directory):
    (directory / "test_job.py").write_text(FAILING_TEST)
    for record_count in (10_000, 10_000_000):
        # The last record to be read fails, so the job has no work left after the exception.
        valid_line = "Rossi Lazio 1519884000\n"
        text = valid_line * (record_count // 2 - 9) + "Neri Lazio bad\n"
        text += valid_line * (record_count // 2) + "Verdi Lazio late"
        (directory / "votes.txt").write_text(text)
        runs = []
        for _ in range(3):
            child = spawn_debugger("--oop-debug", "--oop-workers=1")
            prompt_latency = time.time() - float((directory / "raised").read_text())
            durations = [time_command(child, command) for command in DEBUGGER_COMMANDS]
            runs.append([prompt_latency, *durations])
            child.close(force=True)
        prompt_latency, *durations = map(min, zip(*runs, strict=True))
        slowest = max(durations)
        slowest_command = DEBUGGER_COMMANDS[durations.index(slowest)]
        artifact_bytes = os.path.getsize("oop-artifacts/test_job-test_benchmark.oop")
        slowest_cell = f"{slowest * 1e3:.0f} ms (`{slowest_command}`)"
        latency_cell = f"{prompt_latency * 1e3:.0f} ms"
        yield f"{record_count:,}", latency_cell, slowest_cell, f"{artifact_bytes:,} bytes"


def measure_commit(directory):
    results = []
    for _ in range(3):
        (directory / "test_job.py").write_text(LIVE_DEBUG_TEST)
        child = spawn_debugger("--oop-live")
        fixed_source = LIVE_DEBUG_TEST.replace("(n - 100)", "(n - 100 or 1)")
        (directory / "test_job.py").write_text(fixed_source)
        commit_seconds = time_command(child, "oop commit", "DONE")
        child.expect(pexpect.EOF)
        rerun_seconds = float(re.search(r"FULL (\S+)", child.before)[1])
        results.append((commit_seconds / rerun_seconds, commit_seconds, rerun_seconds))
    ratio, commit_seconds, rerun_seconds = min(results)
    print(
        f"From `oop commit` to the result: {ratio:.1%} of a full rerun "
        f"({commit_seconds:.2f} s of {rerun_seconds:.2f} s)."
    )


def main():
    with use_temporary_directory() as directory:
        header = ["records", "exception to prompt", "slowest command", "artifact"]
        print_table(header, measure_rows(directory))
        measure_commit(directory)


if __name__ == "__main__":
    main()
