"""Measure how time and worker memory grow with the input size."""

import random
import threading
from contextlib import contextmanager
from functools import partial

import psutil

from benchmarks import workloads
from benchmarks.timing import print_table, time_call, time_interleaved, use_temporary_directory
from pytest_oop import Context


@contextmanager
def track_peak_memory():
    """Yield a list whose first item is updated with the peak RSS of any worker, in MB."""
    peak, done, workers = [0], threading.Event(), psutil.Process().children()

    def poll_memory():
        while not done.wait(0.02):
            peak[0] = max(peak[0], *(worker.memory_info().rss >> 20 for worker in workers))

    thread = threading.Thread(target=poll_memory)
    thread.start()
    try:
        yield peak
    finally:
        done.set()
        thread.join()


def measure_growth(sc, directory):
    runner = workloads.RddWorkloads(sc)
    for name, write_input, base_size in (
        ("filter", workloads.write_log, 400_000),
        ("json", workloads.write_events, 150_000),
        ("word_count", workloads.write_text, 150_000),
        ("sort", workloads.write_pairs, 200_000),
    ):
        workload = getattr(runner, f"run_{name}")
        sizes = base_size, 10 * base_size
        runs = [partial(workload, write_input(directory, size)) for size in sizes]
        peaks = []
        for run in runs:
            with track_peak_memory() as peak:
                run(), run()
            peaks += peak
        small_seconds, large_seconds = time_interleaved(dict(enumerate(runs)), 3).values()
        memory = f"{peaks[0]} MB, then {peaks[1]} MB"
        yield name.replace("_", " "), f"{large_seconds / small_seconds:.1f}x", memory


def measure_large_sort(sc, directory):
    generator, record_count = random.Random(6), 20_000_000
    with open(directory / "large.txt", "w") as file:
        for _ in range(record_count // 10_000):
            text = generator.randbytes(500_000).hex()
            file.writelines(f"{text[n : n + 99]}\n" for n in range(0, len(text), 100))

    def count_sorted_lines(lines):
        previous, line_count = "", 0
        for line_count, line in enumerate(lines, 1):  # noqa: B007
            assert line >= previous
            previous = line
        return [line_count]

    with track_peak_memory() as peak:
        sort_lines = partial(sc.textFile("large.txt").sortBy, lambda line: line[:16])

        def sort_and_check():
            line_counts = sort_lines(numPartitions=4).mapPartitions(count_sorted_lines)
            assert line_counts.sum() == record_count

        duration = time_call(sort_and_check)
    print(
        f"A 2 GB sort into four partitions: {duration:.0f} s, with at most {peak[0]} MB a worker.\n"
    )


def main():
    with use_temporary_directory() as directory, Context("local[2]") as sc:
        header = ["ten times the input", "time", "a worker's memory"]
        print_table(header, measure_growth(sc, directory))
        measure_large_sort(sc, directory)


if __name__ == "__main__":
    main()
