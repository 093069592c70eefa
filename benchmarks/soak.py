"""Measure resource use over many jobs on one pool, with failures and killed workers."""

import contextlib
import os
import random
import signal
import threading
from collections import Counter
from operator import add

import psutil

from benchmarks.timing import print_table, use_temporary_directory
from pytest_oop import Context, Harness

JOB_COUNT = 20_000


def parse(text):
    return int(text) % 5, 1


def run_random_job(sc, oop, generator):
    size = 20_000 if generator.random() < 0.01 else 30  # Large jobs shuffle through files.
    numbers = [generator.randrange(100) for _ in range(size)]
    texts, kind = list(map(str, numbers)), generator.choice(["clean", "failing", "ignoring"])
    if kind != "clean":
        texts.insert(generator.randrange(size), "x")
    counts = sc.parallelize(texts, generator.randint(1, 4)).map(parse).cache().reduceByKey(add)
    if kind == "failing":
        with oop.raises(ValueError) as failed:
            counts.collect()
        assert failed.records == ["x"]
        return
    with oop.ignore(max_count=1) as ignored:
        assert counts.collectAsMap() == Counter(n % 5 for n in numbers)
    assert ignored.count == (kind == "ignoring")


def list_workers():
    workers = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):  # The child may have just been killed.
            workers += [child] if "-P" in child.cmdline() else []
    return workers


def kill_workers_randomly(done, kills):
    generator = random.Random(2)
    while not done.wait(generator.uniform(0.5, 3)):
        with contextlib.suppress(psutil.Error, IndexError, ProcessLookupError):
            os.kill(generator.choice(list_workers()).pid, signal.SIGKILL)
            kills.append(1)


def measure_rows(sc, kills, job_count):
    generator, oop, driver = random.Random(1), Harness(), psutil.Process()
    for number in range(1, job_count + 1):
        run_random_job(sc, oop, generator)
        if number in (1000, job_count // 2, job_count):
            file_count = sum(len(names) for _, _, names in os.walk(sc._state.pool.directory))
            usage = [(0, 0)]
            for worker in list_workers():
                with contextlib.suppress(psutil.Error):
                    usage.append((worker.memory_info().rss >> 20, worker.num_fds()))
            worker_memory, worker_fds = map(max, zip(*usage, strict=True))
            driver_memory = driver.memory_info().rss >> 20
            yield (
                *(f"{number:,}", len(kills), f"{driver_memory} MB", f"{worker_memory} MB"),
                *(f"{driver.num_fds()} and {worker_fds}", len(driver.children()), file_count),
            )


def main():
    done, kills = threading.Event(), []
    header = ["jobs", "workers killed", "driver", "a worker", "their open files", "processes"]
    header.append("temporary files")
    with use_temporary_directory(), Context("local[2]") as sc:
        # No worker is killed in the first pass, so that a leak can accumulate.
        print_table(header, measure_rows(sc, kills, JOB_COUNT))
        threading.Thread(target=kill_workers_randomly, args=[done, kills], daemon=True).start()
        print_table(header, measure_rows(sc, kills, JOB_COUNT))
        done.set()


if __name__ == "__main__":
    main()
