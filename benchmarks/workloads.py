"""Inputs and workloads for the benchmarks. Every engine calls the same per-record functions."""

import json
import random
import re
from operator import add, itemgetter

get_key, get_value = itemgetter(0), itemgetter(1)


def _write_lines(directory, name, lines):
    path = directory / name
    with path.open("w") as file:
        file.writelines(f"{line}\n" for line in lines)
    return str(path)


def write_log(directory, count):
    rng = random.Random(1)
    levels = ["INFO"] * 17 + ["WARN", "WARN", "ERROR"]
    lines = (
        f"2024-03-01T{n % 24:02}:{n % 60:02} {rng.choice(levels)} "
        f"10.0.{rng.randrange(40)}.{rng.randrange(250)} "
        f"GET /items/{rng.randrange(5000)} {rng.choice([200] * 8 + [404, 500])} "
        f"{rng.randrange(9000)}"
        for n in range(count)
    )
    return _write_lines(directory, f"log-{count}.txt", lines)


def write_text(directory, count):
    rng = random.Random(2)
    words = [f"w{n:x}" for n in range(50_000)]
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    sampled_words = iter(rng.choices(words, weights, k=10 * count))
    lines = map(" ".join, zip(*[sampled_words] * 10, strict=True))
    return _write_lines(directory, f"text-{count}.txt", lines)


def write_events(directory, count):
    rng = random.Random(3)
    events = (
        {
            "id": n,
            "user": f"u{rng.randrange(2000)}",
            "cents": rng.randrange(9999),
            "tags": ["a", "b"],
        }
        for n in range(count)
    )
    return _write_lines(directory, f"events-{count}.json", map(json.dumps, events))


def write_pairs(directory, count, seed=4):
    rng = random.Random(seed)
    lines = (f"{rng.randrange(count)},{rng.randrange(10**6)}" for _ in range(count))
    return _write_lines(directory, f"pairs-{count}-{seed}.csv", lines)


def is_error(line):
    return " ERROR " in line


def pair_with_one(word):
    return word, 1


def get_user_cents(event):
    return event["user"], event["cents"]


def parse_pair(line):
    key, value = line.split(",")
    return int(key), int(value)


def parse_point(line):
    x, y = parse_pair(line)
    return x % 1000, y % 1000


def create_assigner(centroids):
    def assign_point(coordinates):
        x, y = coordinates
        distances = [(x - a) ** 2 + (y - b) ** 2 for a, b in centroids]
        return distances.index(min(distances)), (x, y, 1)

    return assign_point


def add_triples(a, b):
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


def fit_k_means(run_iteration):
    centroids = [(100 * n, 900 - 170 * n) for n in range(5)]
    for _ in range(5):
        sums = sorted(run_iteration(create_assigner(centroids)))
        centroids = [(x / n, y / n) for _, (x, y, n) in sums]
    return centroids


_REQUEST_PATTERN = re.compile(r"(\S+) \w+ (\S+) GET (\S+) (\d+) (\d+)")


def parse_request(line):
    _, address, path, _, _ = _REQUEST_PATTERN.match(line).groups()
    return address, path


def count_distinct(paths):
    return len(set(paths))


def parse_path(line):
    return line.split()[4]


def key_by_size(line):
    return int(line.rpartition(" ")[2]), line


def split_bigrams(line):
    words = line.split()
    return zip(words, words[1:], strict=False)  # noqa: RUF007


class RddWorkloads:
    """The workloads on any context that implements PySpark's RDD API."""

    def __init__(self, sc):
        self.read_lines = lambda path: sc.textFile(path, 2)

    def run_filter(self, path):
        return self.read_lines(path).filter(is_error).count()

    def run_word_count(self, path):
        words = self.read_lines(path).flatMap(str.split)
        return words.map(pair_with_one).reduceByKey(add).collectAsMap()

    def run_json(self, path):
        events = self.read_lines(path).map(json.loads)
        return events.map(get_user_cents).reduceByKey(add).collectAsMap()

    def run_join(self, left, right):
        left_pairs = self.read_lines(left).map(parse_pair)
        return left_pairs.join(self.read_lines(right).map(parse_pair)).count()

    def run_sort(self, path):
        return self.read_lines(path).map(parse_pair).sortByKey().keys().collect()

    def run_k_means(self, path):
        points = self.read_lines(path).map(parse_point).cache()

        def run_iteration(assign_point):
            return points.map(assign_point).reduceByKey(add_triples).collect()

        centroids = fit_k_means(run_iteration)
        points.unpersist()
        return centroids

    def run_group(self, path):
        groups = self.read_lines(path).map(parse_request).groupByKey()
        return groups.mapValues(count_distinct).collectAsMap()

    def run_distinct(self, path):
        return self.read_lines(path).map(parse_path).distinct().count()

    def run_top(self, path):
        return self.read_lines(path).map(key_by_size).top(10)

    def run_bigrams(self, path):
        pairs = self.read_lines(path).flatMap(split_bigrams).map(pair_with_one)
        return pairs.reduceByKey(add).count()


def _add_value(total, item):
    return total + item[1]


class DaskWorkloads:
    """The workloads on Dask bags, with a persistent pool of two processes."""

    def __init__(self, pool):
        import dask

        dask.config.set(scheduler="processes", pool=pool)

    def read_lines(self, path):
        import os

        import dask.bag

        return dask.bag.read_text(path, blocksize=os.path.getsize(path) // 2 + 1)

    def run_filter(self, path):
        return self.read_lines(path).filter(is_error).count().compute()

    def run_word_count(self, path):
        return dict(self.read_lines(path).map(str.split).flatten().frequencies().compute())

    def run_json(self, path):
        amounts = self.read_lines(path).map(json.loads).map(get_user_cents)
        return dict(amounts.foldby(get_key, _add_value, 0, add, 0).compute())

    def run_join(self, left, right):
        others = self.read_lines(right).map(parse_pair).repartition(npartitions=1)
        return self.read_lines(left).map(parse_pair).join(others, get_key).count().compute()

    def run_k_means(self, path):
        points = self.read_lines(path).map(parse_point).persist()

        def run_iteration(assign_point):
            zero = (0, 0, 0)
            folded = points.map(assign_point).foldby(
                get_key, lambda t, p: add_triples(t, p[1]), zero, add_triples, zero
            )
            return folded.compute()

        return fit_k_means(run_iteration)

    def run_group(self, path):
        groups = self.read_lines(path).map(parse_request).groupby(get_key, shuffle="tasks")
        counts = groups.map(lambda group: (group[0], count_distinct(map(get_value, group[1]))))
        return dict(counts.compute())

    def run_distinct(self, path):
        return self.read_lines(path).map(parse_path).distinct().count().compute()

    def run_top(self, path):
        return self.read_lines(path).map(str.rstrip).map(key_by_size).topk(10).compute()

    def run_bigrams(self, path):
        return self.read_lines(path).map(split_bigrams).flatten().frequencies().count().compute()


def _read_half(path, half):
    """Return the lines in the first (`half` is 0) or second (`half` is 1) half of `path`."""
    with open(path, "rb") as file:
        file.seek(file.seek(0, 2) // 2)
        file.readline()
        middle = file.tell()
        file.seek(middle * half)
        return file.read(-1 if half else middle).decode().splitlines()


def _count_errors(path, half):
    count = 0
    for line in _read_half(path, half):
        if is_error(line):
            count += 1
    return count


def _count_words(path, half):
    totals = {}
    for line in _read_half(path, half):
        for word in line.split():
            key, value = pair_with_one(word)
            totals[key] = add(totals[key], value) if key in totals else value
    return totals


def _sum_events(path, half):
    totals = {}
    for line in _read_half(path, half):
        key, value = get_user_cents(json.loads(line))
        totals[key] = add(totals[key], value) if key in totals else value
    return totals


class ProcessPoolWorkloads:
    """The baseline: one fused loop per half of the file on a process pool, merged in the driver."""

    def __init__(self, pool):
        self.map_halves = lambda loop, path: list(pool.map(loop, [path] * 2, [0, 1]))

    def run_filter(self, path):
        return sum(self.map_halves(_count_errors, path))

    def _merge_halves(self, loop, path):
        left, right = self.map_halves(loop, path)
        for key, value in right.items():
            left[key] = add(left[key], value) if key in left else value
        return left

    def run_word_count(self, path):
        return self._merge_halves(_count_words, path)

    def run_json(self, path):
        return self._merge_halves(_sum_events, path)
