"""Compare the embedded engine with other engines on two warm workers, checking every result."""

import multiprocessing
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from benchmarks import workloads
from benchmarks.timing import (
    create_spark_session,
    print_table,
    time_interleaved,
    use_temporary_directory,
)
from pytest_oop import Context

EMBEDDED, BASELINE = "pytest-oop", "by hand"
EXTRA_WORKLOADS = ("group", "distinct", "top", "bigrams")


def write_inputs(directory):
    log, pairs = workloads.write_log(directory, 600_000), workloads.write_pairs(directory, 400_000)
    return {
        "filter": [log],
        "word_count": [workloads.write_text(directory, 600_000)],
        "json": [workloads.write_events(directory, 300_000)],
        "join": [pairs, workloads.write_pairs(directory, 400_000, seed=5)],
        "sort": [pairs],
        "k_means": [workloads.write_pairs(directory, 300_000)],
        "group": [log],
        "distinct": [log],
        "top": [log],
        "bigrams": [workloads.write_text(directory, 200_000)],
    }


def create_engines(pool):
    import pysparkling

    return {
        EMBEDDED: workloads.RddWorkloads(Context("local[2]")),
        "PySpark": workloads.RddWorkloads(create_spark_session().sparkContext),
        "Dask bag": workloads.DaskWorkloads(pool),
        "pysparkling": workloads.RddWorkloads(pysparkling.Context()),
        BASELINE: workloads.ProcessPoolWorkloads(pool),
    }


def measure_rows(engines, directory, speedups):
    for name, paths in write_inputs(directory).items():
        if name not in (sys.argv[1:] or [name]):
            continue
        runs = {
            engine: partial(getattr(runner, f"run_{name}"), *paths)
            for engine, runner in engines.items()
            if hasattr(runner, f"run_{name}")
        }
        expected = runs["PySpark"]()
        incorrect = {
            engine for engine, run in runs.items() if engine != "PySpark" and run() != expected
        }
        assert not incorrect & {EMBEDDED, BASELINE}
        correct_runs = {engine: run for engine, run in runs.items() if engine not in incorrect}
        times = time_interleaved(correct_runs, 3)
        peer_times = [times[engine] for engine in times if engine not in (EMBEDDED, BASELINE)]
        speedups[name] = min(peer_times) / times[EMBEDDED]
        cells = [
            "wrong" if engine in incorrect else f"{times[engine]:.3f}" if engine in times else ""
            for engine in engines
        ]
        baseline_ratio = ""
        if BASELINE in runs:  # These two times are close, so they need more rounds.
            compared_runs = {engine: runs[engine] for engine in (EMBEDDED, BASELINE)}
            embedded_seconds, baseline_seconds = time_interleaved(compared_runs, 9).values()
            baseline_ratio = f"{embedded_seconds / baseline_seconds:.2f}x"
        yield name.replace("_", " "), *cells, f"{speedups[name]:.2f}x", baseline_ratio


def main():
    speedups = {}
    with (
        use_temporary_directory() as directory,
        ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool,
    ):
        engines = create_engines(pool)
        header = ["seconds", *engines, "ahead of the fastest peer", "of the time by hand"]
        print_table(header, measure_rows(engines, directory, speedups))
    for label, is_extra in (("first six", False), ("last four", True)):
        ratios = [speedups[name] for name in speedups if (name in EXTRA_WORKLOADS) == is_extra]
        if ratios:
            print(f"Geometric mean, {label}: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
