"""Measure how long `oop.minimize` takes to find one failing record among a million."""

from collections.abc import Callable
from contextlib import suppress
from operator import add
from time import perf_counter
from typing import Any

from pytest_oop import Context, Harness, JobFailed

RECORD_COUNT = 1_000_000
REPEAT_COUNT = 3


def parse(line: str) -> tuple[str, int]:
    name, amount = line.split()
    return name, int(amount)


def compute_totals(rdd: Any) -> dict[str, int]:
    return dict(rdd.map(parse).reduceByKey(add).collect())


def has_negative(result: dict[str, int]) -> bool:
    return any(total < 0 for total in result.values())


def measure_min_time(action: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEAT_COUNT):
        start = perf_counter()
        with suppress(JobFailed):
            action()
        times.append(perf_counter() - start)
    return min(times)


def measure_case(oop: Harness, sc: Context, failing_line: str, index: int, fails: Any) -> str:
    lines = [f"shop{n % 100} {n % 7}" for n in range(RECORD_COUNT)]
    lines[index] = failing_line
    run_count = 0

    def run_pipeline(rdd: Any) -> dict[str, int]:
        nonlocal run_count
        run_count += 1
        return compute_totals(rdd)

    def run_minimize() -> None:
        assert oop.minimize(run_pipeline, lines, fails) == [failing_line]

    full_seconds = measure_min_time(lambda: compute_totals(sc.parallelize(lines)))
    search_seconds = measure_min_time(run_minimize)
    timings = f"{full_seconds:.2f} | {search_seconds:.2f} | {search_seconds / full_seconds:.1f}"
    return f"{index:,} | {run_count // REPEAT_COUNT} | {timings}"


def main() -> None:
    print("| failure | record index | runs | one full run (s) | minimize (s) | ratio |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    cases = (("a wrong total", "shop1 -999999", has_negative), ("an error", "shop1 n/a", None))
    with Harness() as oop, Context("local[2]") as sc:
        for name, failing_line, fails in cases:
            for index in (0, RECORD_COUNT // 3, RECORD_COUNT - 1):
                print(f"| {name} | {measure_case(oop, sc, failing_line, index, fails)} |")


if __name__ == "__main__":
    main()
