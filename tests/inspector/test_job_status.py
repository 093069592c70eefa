"""Tests of the counts, samples and failures that the inspector API returns for a job."""

import json
import os
import threading
import time
from operator import add

import pytest

from pytest_oop import JobFailed


def double(number):
    return number * 2


def is_even(number):
    return number % 2 == 0


def test_running_task_reports_progress_and_exact_final_counts(any_env):
    any_env.start_job(any_env.create_endless_rdd().filter(is_even).map(double).collect)
    first = any_env.api.wait_for_step("map(double)", nonempty_key="rate")
    any_env.api.wait_until(lambda job: job["steps"][-1]["received"] > first["received"])
    running = any_env.api.get_latest_job()
    assert (running["state"], running["tasks_ended"]) == ("running", 0)
    assert not any(step["samples"] for step in running["steps"])

    result, job = any_env.finish_job(), any_env.api.get_latest_job()
    *_, filter_step, map_step = job["steps"]
    assert job["state"] == "done"
    assert (map_step["rate"], map_step["parents"]) == (None, [filter_step["id"]])
    assert filter_step["emitted"] == map_step["received"] == len(result)


@pytest.mark.slow
def test_sampling_starts_and_stops_within_one_task(any_env):
    api = any_env.api
    any_env.start_job(any_env.create_endless_rdd().map(double).collect)
    api.wait_for_step("map(double)", nonempty_key="received")
    api.set_sampling("map(double)")
    sample = api.wait_for_step("map(double)", nonempty_key="samples")["samples"][0]
    assert int(sample["record"]) == sample["position"] > 0
    assert int(sample["result"]) == 2 * sample["position"]

    def get_samples_after_reports(report_count):
        for _ in range(report_count):
            received_count = api.wait_for_step("map(double)")["received"]
            api.wait_until(lambda job, n=received_count: job["steps"][-1]["received"] > n)
        return api.wait_for_step("map(double)")["samples"]

    api.set_sampling("map(double)", "DELETE")
    assert get_samples_after_reports(3) == get_samples_after_reports(2)
    result = any_env.finish_job()
    assert result == [2 * n for n in range(len(result))]


def test_sampling_each_operator_kind_preserves_result(any_env):
    def sum_partition(numbers):
        yield sum(numbers)

    pairs = any_env.sc.range(60, numSlices=1).flatMap(lambda n: [n, n]).keyBy(is_even)
    rdd = pairs.mapValues(double).reduceByKey(add, 1).values().mapPartitions(sum_partition)
    assert rdd.collect() == [7080]
    steps = any_env.api.get_latest_job()["steps"]
    assert [step["can_sample"] for step in steps][:2] == [False, True]
    for step in steps:
        if step["can_sample"]:
            any_env.api.request_json(f"sampling/{step['id']}", "PUT")

    assert rdd.collect() == [7080]
    sample = any_env.api.wait_for_step("mapPartitions(sum_partition)")["samples"][0]
    assert sample["record"] == "3480"
    time.sleep(0.2)  # Sampling a task from its first record is rate-limited.
    assert pairs.collect()[:3] == [(True, 0), (True, 0), (False, 1)]
    steps = any_env.api.get_latest_job()["steps"]
    first_samples = {step["name"]: step["samples"][0] for step in steps if step["samples"]}
    assert first_samples["flatMap(<lambda>)"]["result"] == "[0, 0]"
    assert first_samples["keyBy(is_even)"]["result"] == "True"


def test_reduce_by_key_sample_contains_key_and_value(env):
    env.start_job(env.create_endless_rdd().keyBy(is_even).reduceByKey(add).collect)
    env.api.set_sampling("reduceByKey(add)")
    sample = env.api.wait_for_step("reduceByKey(add)", nonempty_key="samples")["samples"][0]
    assert sample["record"] == repr((is_even(sample["position"]), sample["position"]))


def test_sample_is_copied_before_mutation_by_task_thread(any_env):
    class ThreadOwnedRecord:
        def __init__(self, number):
            self.items, self.owner_thread_id = [], threading.get_ident()

        def __getstate__(self):
            return {"copied_by_owner": self.owner_thread_id == threading.get_ident(), **vars(self)}

        def __repr__(self):
            return f"{self.items} {self.copied_by_owner}"

    def append_item(record):
        record.items.append("item")
        return record

    any_env.start_job(any_env.create_endless_rdd().map(ThreadOwnedRecord).map(append_item).count)
    any_env.api.set_sampling("map(append_item)")
    sample = any_env.api.wait_for_step("map(append_item)", nonempty_key="samples")["samples"][0]
    assert (sample["record"], sample["result"]) == ("[] True", "['item'] True")


@pytest.mark.parametrize(
    ("create_record", "expected"),
    [
        (lambda n: threading.Lock(), "lock"),
        (lambda n: "x" * (1 << 20), "larger than 64 KiB"),
        (lambda n: (n for n in range(3)), "generator"),
    ],
)
def test_uncopyable_record_is_sampled_as_placeholder(env, create_record, expected):
    env.start_job(env.create_endless_rdd().map(create_record).map(bool).count)
    env.api.set_sampling("map(bool)")
    sample = env.api.wait_for_step("map(bool)", nonempty_key="samples")["samples"][0]
    assert expected in sample["record"]
    assert env.finish_job() == env.api.wait_for_step("map(bool)")["received"]


def test_sampling_does_not_change_failure_report(any_env):
    rdd = any_env.sc.parallelize(["a", "b", "1"], 1).map(lambda text: int(text))
    with pytest.raises(JobFailed) as unsampled:
        rdd.collect()
    any_env.api.set_sampling("map(<lambda>)")
    with pytest.raises(JobFailed) as sampled:
        rdd.collect()
    assert any_env.api.wait_for_step("map(<lambda>)")["samples"][0]["record"] == "'a'"
    assert str(sampled.value) == str(unsampled.value)
    (group,) = sampled.value.failures.groups
    assert [len(snapshot.stack) for snapshot in group.snapshots] == [1, 1]


def test_ignored_record_is_reported_while_task_is_blocked(any_env):
    stop_file = any_env.stop_file

    def parse(text):
        while text == "2" and not stop_file.exists():
            time.sleep(0.01)
        return int(text)

    with any_env.oop.ignore(max_fraction=0.9):
        rdd = any_env.sc.parallelize(["1", "x", "2", "y"], 1).map(parse).map(double)
        any_env.start_job(rdd.collect)
        (group,) = any_env.api.wait_until(lambda job: job["failures"])
        assert any_env.finish_job() == [2, 4]
    assert (group["outcome"], group["count"], group["source"]) == ("ignored", 1, "return int(text)")
    assert group["records"] == [{"origin": "index 1", "record": "'x'"}]
    job = any_env.api.get_latest_job()
    assert [(s["received"], s["lost"]) for s in job["steps"][1:]] == [(4, 2), (2, 0)]
    assert [group["count"] for group in job["failures"]] == [2]


def test_failure_is_reported_while_search_continues(env):
    env.start_job(env.create_endless_rdd().map(lambda n: 1 / n).collect)
    (group,) = env.api.wait_until(lambda job: job["failures"])
    assert (group["outcome"], group["error"]) == ("failed", "ZeroDivisionError: division by zero")
    with pytest.raises(JobFailed):
        env.finish_job()
    assert env.api.get_latest_job()["state"] == "failed"


def test_driver_failure_is_reported(env):
    with pytest.raises(JobFailed):
        env.sc.parallelize([1, "a"], 2).reduce(add)
    assert env.api.get_latest_job()["failures"][0]["error"].startswith("TypeError")


def test_retried_partition_is_counted_once(env):
    stop_file = env.stop_file

    def exit_once(number):
        if number == 5 and not stop_file.exists():
            time.sleep(0.5)
            stop_file.touch()
            os._exit(1)

    assert env.sc.range(10, numSlices=1).map(exit_once).count() == 10
    assert env.api.wait_for_step("map(exit_once)")["received"] == 10


def test_job_list_retains_only_latest_jobs(env):
    for _ in range(25):
        env.sc.range(2).count()
    assert [job["id"] for job in env.api.request_json("jobs")["jobs"]] == list(range(6, 26))


def run_job_with_secrets(env):
    """Run and sample a failing job whose records contain secrets, and return the secrets."""
    api_key = "closure-" + "5f2c91d7"
    values = "field-" + "8c1e77ab", "url-" + "93d0aa41", "custom-" + "7710cdef"

    def build_row(number):
        return {"password": values[0], "db": f"pg://ann:{values[1]}@db/x", "ssn": values[2]}

    def format_secrets(row):
        return f"{row['password']} {api_key} {os.environ['SHOP_TOKEN']} visible"

    def raise_error(text):
        raise ValueError(text)

    rdd = env.sc.parallelize([build_row(1)], 1).map(format_secrets).map(raise_error)
    for _ in range(2):
        with pytest.raises(JobFailed):
            rdd.collect()
        for name in ("map(format_secrets)", "map(raise_error)"):
            env.api.set_sampling(name)
    assert env.api.wait_for_step("map(raise_error)")["samples"]
    return (*values, api_key)


def test_secrets_are_redacted_in_samples_and_failures(create_env, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "environment-41d8e2")
    env = create_env(redact=["ssn"])
    secrets = run_job_with_secrets(env)
    text = json.dumps(env.api.get_latest_job())
    assert "visible" in text
    assert [secret for secret in (*secrets, "environment-41d8e2") if secret in text] == []


def test_unlabeled_secret_from_source_closure_or_environment_is_redacted(env, monkeypatch):
    api_key = "closure-" + "5f2c91d7"
    rows = env.sc.parallelize([{"password": "field-" + "8c1e77ab"}], 1)
    rdd = rows.map(lambda row: f"{row['password']} {api_key} {os.getenv('SHOP_TOKEN')}").map(len)
    rdd.collect()
    env.api.set_sampling("map(len)")
    with monkeypatch.context() as patch:
        patch.setenv("SHOP_TOKEN", "environment-41d8e2")
        rdd.collect()
    sample = env.api.wait_for_step("map(len)")["samples"][0]
    first, *others = sample["record"].strip("'").split()
    assert others == [first, first]


def test_hidden_records_are_omitted_from_api(create_env, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "environment-41d8e2")
    env = create_env(records="hide")
    run_job_with_secrets(env)
    job = env.api.get_latest_job()
    assert "visible" not in json.dumps(job)
    assert job["steps"][-1]["samples"][0]["record"] == "<hidden>"


def test_inspector_does_not_call_mocks_of_inline_test(project):
    """Run in a subprocess, because a Py4J thread calls `time.sleep` once Spark has started."""
    project.makepyfile("""
        import threading
        from unittest import mock

        def test_mocks_are_not_called(oop_sc):
            rdd = oop_sc.range(1, numSlices=1).map(lambda n: threading.Event().wait(0.5))
            with mock.patch("time.sleep") as sleep:
                with mock.patch("builtins.open", wraps=open) as opened:
                    assert rdd.collect() == [False]
            assert (sleep.mock_calls, opened.mock_calls) == ([], [])
    """)
    project.run_pytest("--oop-inspect", "--oop-workers=0").assert_outcomes(passed=1)
