"""Measure the inspector's overhead with its page open, and with every operator sampled."""

import http.client
import json
import statistics
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from operator import add
from time import perf_counter
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from oop_engine import scope
from pytest_oop import Context, Harness
from pytest_oop.inspector import Inspector

SECONDS_PER_CASE = 11
POLL_INTERVAL_SECONDS = 0.5
"""The polling interval of the inspector page."""
OFF, ON, SAMPLING = MODES = "off", "on", "sampling"


def parse(line: str) -> tuple[str, int]:
    name, amount = line.split()
    return name, int(amount)


def build_totals_job(sc: Context, record_count: int) -> Callable[[], object]:
    lines = sc.range(record_count).map(lambda n: f"shop{n % 100} {n % 7}")
    pairs = lines.map(parse).filter(lambda pair: pair[1] > 0)
    return lambda: pairs.reduceByKey(add).collect()


def build_arithmetic_job(sc: Context, record_count: int) -> Callable[[], object]:
    return sc.range(record_count).map(lambda n: n + 1).filter(lambda n: n & 1).count


class Case(NamedTuple):
    name: str
    build_job: Callable[[Context, int], Callable[[], object]]
    record_count: int
    workers: int | None = None
    run_count: int = 1


CASES = (
    Case("parse and reduceByKey", build_totals_job, 1_200_000),
    Case("the same, inline", build_totals_job, 600_000, workers=0),
    Case("two one-step lambdas", build_arithmetic_job, 6_000_000),
    Case("parse and reduceByKey", build_totals_job, 20, run_count=200),
)


def request_json(url: str, path: str, method: str = "GET") -> Any:
    address = urlsplit(url)
    with closing(http.client.HTTPConnection(address.netloc)) as connection:
        connection.request(method, f"/api/{path}?{address.query}")
        return json.load(connection.getresponse())


def get_latest_steps(url: str) -> list[Any]:
    job_id = request_json(url, "jobs")["jobs"][-1]["id"]
    return request_json(url, f"jobs/{job_id}").get("steps", [])


@contextmanager
def simulate_page_polling(url: str) -> Iterator[None]:
    closed = threading.Event()

    def poll() -> None:
        timeout = POLL_INTERVAL_SECONDS / 2
        while not closed.wait(timeout):
            get_latest_steps(url)
            timeout = POLL_INTERVAL_SECONDS

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield
    finally:
        closed.set()
        thread.join()


def time_action(action: Callable[[], object], run_count: int) -> float:
    start = perf_counter()
    for _ in range(run_count):
        action()
    return (perf_counter() - start) / run_count


def measure_case(case: Case, sc: Context, inspector: Inspector) -> str:
    """Return the table row for `case`. Modes are compared within each round to cancel drift."""
    action, url = case.build_job(sc, case.record_count), inspector.url
    action()
    step_ids = [step["id"] for step in get_latest_steps(url) if step["can_sample"]]

    def time_mode(mode: str) -> float:
        for step_id in step_ids:
            request_json(url, f"sampling/{step_id}", "PUT" if mode == SAMPLING else "DELETE")
        if mode == OFF:
            # Deactivate the scope only: `Inspector.close` would also stop the server and registry.
            scope.Scope.close(inspector)
            seconds = time_action(action, case.run_count)
            inspector.open()
            return seconds
        with simulate_page_polling(url):
            return time_action(action, case.run_count)

    rounds, deadline = [], perf_counter() + SECONDS_PER_CASE
    while perf_counter() < deadline:
        offset = len(rounds) % len(MODES)
        rounds.append({mode: time_mode(mode) for mode in MODES[offset:] + MODES[:offset]})
    off = statistics.median(times[OFF] for times in rounds)
    on, sampling = (statistics.median(r[mode] / r[OFF] - 1 for r in rounds) for mode in MODES[1:])
    timings = f"{off * 1000:,.1f} | {on:+.1%} | {sampling:+.1%}"
    return f"| {case.name} | {case.record_count:,} | {timings} |"


def main() -> None:
    print("| job | records | off (ms) | on, nothing selected | sampling its operators |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for case in CASES:
        with Harness(workers=case.workers), Context("local[2]") as sc, Inspector(0) as inspector:
            print(measure_case(case, sc, inspector), flush=True)


if __name__ == "__main__":
    main()
