"""Measure the overhead of capturing and ignoring failures on the embedded engine."""

import json
import pickle
import statistics
from functools import partial

from benchmarks import workloads
from benchmarks.timing import print_table, time_interleaved, use_temporary_directory
from oop_engine.capture.snapshot import compute_delta
from pytest_oop import Context, Harness


def measure_delta_sizes(sc, oop, directory):
    """Yield a row per sample job with the mean ratio of delta to snapshot size, as pickled."""
    from oop_samples import poll, reviews, tweets

    votes_path = poll.write_votes(directory / "votes.txt").path
    tweets_path = tweets.write_tweets(directory / "tweets.json")
    jobs = {
        "poll": partial(poll.count_votes, sc, votes_path),
        "tweets": partial(tweets.compute_cluster_sizes, sc, tweets_path),
        "reviews": partial(reviews.train_tree, sc, reviews.make_reviews()),
    }
    for name, job in jobs.items():
        with oop.raises() as failed:
            job()
        pairs = [(g.snapshots[0], other) for g in failed.groups for other in g.snapshots[1:]]
        ratios = [len(pickle.dumps(compute_delta(a, b))) / len(pickle.dumps(b)) for a, b in pairs]
        yield f"a delta, as a share of its snapshot: {name}", f"{statistics.mean(ratios):.0%}"


def parse_int(text):
    return int(text)


def parse_int_or_none(text):
    try:
        return parse_int(text)
    except ValueError:
        return None


def measure_rows(sc, oop, directory):
    yield from measure_delta_sizes(sc, oop, directory)

    job = sc.textFile(workloads.write_events(directory, 300_000)).map(json.loads).count

    def run_with_ignore_policy():
        with oop.ignore(max_fraction=0.01):
            job()

    jobs = {"strict": job, "ignoring": run_with_ignore_policy}
    strict_seconds, ignore_seconds = time_interleaved(jobs, 15).values()
    yield "`ignore` with no failures, on a JSON job", f"{ignore_seconds / strict_seconds - 1:+.1%}"

    record_count = 400_000
    (directory / "bad.txt").write_text("".join(f"bad {n}\n" for n in range(record_count)))
    lines = sc.textFile("bad.txt", 1)

    def catch_all_errors():
        lines.map(parse_int_or_none).count()

    def ignore_all_errors():
        with oop.ignore(max_fraction=1) as ignored:
            lines.map(parse_int).count()
        assert ignored.count == record_count

    jobs = {"policy": ignore_all_errors, "try/except": catch_all_errors}
    policy_seconds, baseline_seconds = time_interleaved(jobs, 7).values()
    overhead = (policy_seconds - baseline_seconds) / record_count
    yield "an ignored record, beyond raise and catch", f"{overhead * 1e6:.2f} µs"


def main():
    with use_temporary_directory() as directory, Context("local[2]") as sc:
        print_table(["", "measured"], measure_rows(sc, Harness(), directory))


if __name__ == "__main__":
    main()
