"""Measure forecast accuracy: profile small runs, forecast a large run, then time it.

Some of the pipelines are held out: the model was not run on them while it was being built.
To keep them held out, tune the model with `--development`, which skips them.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from operator import add
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import cloudpickle

from pytest_oop import Context, Profile

CORE_COUNT = 2
LARGE_POOL_SIZE = 16
SAMPLE_FRACTIONS = (0.25, 0.5, 1, 0.25, 0.5, 1)
"""The input size of each profiled run, as a fraction of the largest."""
SPARK_SETTINGS = {
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "ERROR",
}
UNIX_SOCKETS_KEY = "spark.python.unix.domain.socket.enabled"
"""The setting that docs/forecast.md recommends for profiling. `--tcp` uses Spark's default."""


def run_word_count(sc: Any, path: str) -> object:
    words = sc.textFile(path, 4).flatMap(str.split)
    return words.map(lambda word: (word, 1)).reduceByKey(add, 2).collect()


def run_join(sc: Any, size: int) -> object:
    orders = sc.range(size, numSlices=2).map(lambda n: (n * 7919 % (size // 4), n))
    customers = sc.range(size // 4, numSlices=2).map(lambda n: (n, f"customer {n}"))
    return orders.join(customers, 4).count()


def run_close_pairs(sc: Any, size: int) -> object:
    def count_close(numbers: Iterator[int]) -> Iterator[int]:
        points = [n * 7919 % 1000 for n in numbers]
        yield sum(abs(a - b) < 5 for a in points for b in points)

    return sc.range(size, numSlices=2).mapPartitions(count_close).sum()


def run_skewed_lookups(sc: Any, size: int) -> object:
    def look_up(partition: int, keys: Iterator[int]) -> Iterator[int]:
        count = sum(1 for _ in keys)
        time.sleep(count * (0.003 if partition == 20 else 0.001))
        yield count

    return sc.range(size, numSlices=24).mapPartitionsWithIndex(look_up).sum()


def run_sessions(sc: Any, path: str) -> object:
    clicks = sc.textFile(path, 4).map(json.loads).filter(lambda click: click["status"] == 200)
    by_user = clicks.map(lambda click: (click["user"], click["time"])).groupByKey(2)
    return by_user.map(lambda pair: max(pair[1]) - min(pair[1])).sum()


def run_sort(sc: Any, size: int) -> object:
    pairs = sc.range(size, numSlices=2).map(lambda n: (n * 2654435761 % 2**32, n))
    return pairs.sortByKey(numPartitions=2).values().sum()


def run_k_means(sc: Any, size: int) -> object:
    points = sc.range(size, numSlices=2).map(lambda n: n * 7919 % 10007 / 100).cache()
    centroids = [10.0, 20.0, 60.0]
    for _ in range(3):
        nearest = points.map(lambda x, old=centroids: (min(old, key=lambda c: abs(c - x)), (x, 1)))
        totals = nearest.reduceByKey(lambda a, b: (a[0] + b[0], a[1] + b[1]), 2).values().collect()
        centroids = [total / count for total, count in totals]
    points.unpersist()
    return centroids


def run_fetch_and_store(sc: Any, size: int) -> object:
    def simulate_io(records: Iterator[Any]) -> list[Any]:
        batch = list(records)
        time.sleep(len(batch) * 0.0005)
        return batch

    fetched = sc.range(size, numSlices=20).mapPartitions(simulate_io)
    keyed = fetched.map(lambda n: (0 if n % 20 == 0 else n, n))
    return keyed.partitionBy(12).mapPartitions(simulate_io).count()


def generate_text_line(generator: random.Random) -> str:
    return " ".join(f"w{int(generator.paretovariate(0.5)) % 2000}" for _ in range(10))


def generate_click_line(generator: random.Random) -> str:
    status = generator.choice([200, 200, 200, 404])
    user, timestamp = generator.randrange(5000), generator.randrange(10**6)
    return json.dumps(
        {"user": user, "time": timestamp, "status": status, "page": f"/{timestamp % 97}"}
    )


class Pipeline(NamedTuple):
    run: Callable[[Any, Any], object]
    size: int
    scale: int
    held_out: bool
    workers: int = CORE_COUNT
    """Exceeds the core count only for pipelines whose tasks sleep."""
    generate_line: Callable[[random.Random], str] | None = None
    """If set, `run` takes the path of a file of generated lines instead of a record count."""


PIPELINES = (
    Pipeline(run_word_count, 100_000, 30, False, generate_line=generate_text_line),
    Pipeline(run_join, 200_000, 10, False),
    Pipeline(run_close_pairs, 3_000, 10, False),
    Pipeline(run_skewed_lookups, 2_400, 10, False, LARGE_POOL_SIZE),
    Pipeline(run_sessions, 100_000, 20, True, generate_line=generate_click_line),
    Pipeline(run_sort, 200_000, 10, False),
    Pipeline(run_k_means, 100_000, 15, True),
    Pipeline(run_fetch_and_store, 4_000, 10, True, LARGE_POOL_SIZE),
)


class AccuracyResult(NamedTuple):
    pipeline: Pipeline
    backend: str
    actual: float
    forecast: float
    from_one_size: float

    def compute_errors(self) -> tuple[float, float]:
        """Return the relative errors of the forecasts from all sizes and from one size."""
        return self.forecast / self.actual - 1, self.from_one_size / self.actual - 1


@contextmanager
def start_context(backend: str, workers: int, tcp: bool = False) -> Iterator[Any]:
    """Yield a context for `backend` whose workers are already started, as on a cluster."""
    if backend == "local":
        sc: Any = Context(f"local[{workers}]")
    else:
        from pyspark import SparkConf, SparkContext

        os.environ["PYSPARK_PYTHON"] = sys.executable
        conf = SparkConf().setAll([*SPARK_SETTINGS.items(), (UNIX_SOCKETS_KEY, str(not tcp))])
        sc = SparkContext(f"local[{workers}]", conf=conf)
    with sc:
        for _ in range(2):
            sc.range(workers, numSlices=workers).foreach(lambda _: time.sleep(0.3))
        yield sc


@cache
def create_input(pipeline: Pipeline, size: int, directory: str) -> object:
    """Return the argument for `pipeline.run`: `size`, or a file of `size` lines."""
    if pipeline.generate_line is None:
        return size
    generator, path = random.Random(1), Path(directory, f"{pipeline.run.__name__}-{size}")
    lines = [f"{pipeline.generate_line(generator)}\n" for _ in range(20_000)]
    with path.open("w") as file:
        file.writelines(generator.choices(lines, k=size))
    return str(path)


def profile_pipeline(sc: Any, pipeline: Pipeline, directory: str) -> Profile:
    profile = Profile()
    warmup_size = int(pipeline.size * SAMPLE_FRACTIONS[0])
    pipeline.run(sc, create_input(pipeline, warmup_size, directory))
    for size in (int(pipeline.size * fraction) for fraction in SAMPLE_FRACTIONS):
        data = create_input(pipeline, size, directory)
        with profile.measure(size):
            pipeline.run(sc, data)
    return profile


def measure_accuracy(
    sc: Any, backend: str, pipeline: Pipeline, profile: Profile, directory: str
) -> AccuracyResult:
    single_size_profile = Profile()
    single_size_profile.runs = profile.runs[-1:]
    profiles = profile, single_size_profile
    forecasts = [p.forecast(pipeline.workers, pipeline.scale).seconds for p in profiles]
    data = create_input(pipeline, pipeline.size * pipeline.scale, directory)
    start = time.perf_counter()
    pipeline.run(sc, data)
    return AccuracyResult(pipeline, backend, time.perf_counter() - start, *forecasts)


def measure_backend(
    backend: str, pipelines: Sequence[Pipeline], tcp: bool
) -> Iterator[AccuracyResult]:
    profiles = {}
    for workers in (CORE_COUNT, LARGE_POOL_SIZE):
        with start_context(backend, workers, tcp) as sc, tempfile.TemporaryDirectory() as directory:
            for pipeline in pipelines:
                if workers == CORE_COUNT:
                    profiles[pipeline] = profile_pipeline(sc, pipeline, directory)
                if workers == pipeline.workers:
                    yield measure_accuracy(sc, backend, pipeline, profiles[pipeline], directory)


def time_large_forecast() -> float:
    with start_context("local", CORE_COUNT) as sc, Profile() as profile:
        run_skewed_lookups(sc, 240)
    start = time.perf_counter()
    profile.forecast(workers=64, scale=500, partitions=100_000)
    return time.perf_counter() - start


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))


def main(argv: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--development", action="store_true", help="skip the held-out pipelines")
    parser.add_argument("--backend", choices=["local", "spark"], help="default: both")
    parser.add_argument("--tcp", action="store_true", help=f"leave {UNIX_SOCKETS_KEY} off")
    options = parser.parse_args(argv)
    backends = [options.backend] if options.backend else ["local", "spark"]
    pipelines = [p for p in PIPELINES if not (p.held_out and options.development)]
    cloudpickle.register_pickle_by_value(sys.modules[__name__])

    print_header(
        *("pipeline", "held out", "backend", "scale", "workers", "actual", "forecast", "error"),
        "error from one size",
    )
    results = []
    for backend in backends:
        for result in measure_backend(backend, pipelines, options.tcp):
            results.append(result)
            pipeline = result.pipeline
            print_row(
                pipeline.run.__name__.removeprefix("run_").replace("_", " "),
                "yes" if pipeline.held_out else "no",
                *(result.backend, pipeline.scale, pipeline.workers),
                *(f"{seconds:.2f} s" for seconds in (result.actual, result.forecast)),
                *(f"{error:+.1%}" for error in result.compute_errors()),
            )
    print()
    print_header("runs", "mean error", "worst error", "mean from one size", "worst from one size")
    groups = {"all": results, "held out": [r for r in results if r.pipeline.held_out]}
    groups |= {name: [r for r in results if r.backend == name] for name in backends}
    for name, group in groups.items():
        columns = zip(*(map(abs, result.compute_errors()) for result in group), strict=True)
        if group:
            print_row(name, *(f"{stat(errors):.1%}" for errors in columns for stat in (fmean, max)))
    print(f"\nSpark ran with {UNIX_SOCKETS_KEY}={str(not options.tcp).lower()}.")
    print(f"A forecast for 100,000 tasks takes {time_large_forecast():.2f} s.")


if __name__ == "__main__":
    main(sys.argv[1:])
