"""Tests of the cost model and the simulator against analytical results."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from pytest_oop.forecast.errors import CannotForecast
from pytest_oop.forecast.reliability import Reliability
from pytest_oop.forecast.run_metrics import MeasuredRun, MeasuredStage, MeasuredTask


@pytest.mark.parametrize(("workers", "waves"), [(1, 10), (3, 4), (4, 3), (10, 1), (500, 1)])
def test_tasks_run_in_waves_of_worker_count(factory, workers, waves):
    forecast = factory.build_profile([1] * 10).forecast(workers, scale=7)
    assert forecast.seconds == approx(7 * waves)
    assert forecast.throughput == approx(1 / (7 * waves))
    assert forecast.utilization == approx(10 / (workers * waves))
    assert forecast.seconds < forecast.p95 < 1.15 * forecast.seconds


def test_slowest_task_bounds_run_time(factory):
    forecast = factory.build_profile([2] * 8, [1] * 7 + [9]).forecast(64, scale=10)
    assert forecast.seconds == approx(20 + 90, rel=0.01)
    assert forecast.bottleneck == "stage 1"


def test_jitter_in_short_task_is_not_scaled_as_skew(factory):
    forecast = factory.build_profile([0.005] * 7 + [0.0055]).forecast(8, scale=1000)
    assert forecast.seconds == approx(5.06, rel=0.02)


def test_fixed_costs_do_not_scale_with_input(factory):
    forecast = factory.build_profile([1] * 4, setup=0.5, delay=0.04).forecast(2, scale=100)
    assert forecast.seconds == approx(0.04 + 2 * 100.5)


def test_serial_driver_time_scales_with_input_but_not_workers(factory):
    runs = [factory.build_run([0.1 * n] * 8, size=n, delay=1 + n) for n in (1, 2, 4)]
    forecast = factory.combine_runs(*runs).forecast(1000, scale=10)
    assert forecast.seconds == approx(41 + 4)
    assert forecast.bottleneck == "driver"


def test_driver_launches_tasks_serially(factory):
    tasks = (MeasuredTask(0, 0.01, 1), MeasuredTask(0.01, 0.01, 1))
    stage = MeasuredStage("map", 0, 0, tasks)
    profile = factory.combine_runs(MeasuredRun("local", 2, 1.02, (stage,)))
    assert profile.forecast(5000, partitions=5000).seconds == approx(50, rel=0.01)


def test_partitions_divide_work_and_each_adds_fixed_cost(factory):
    profile = factory.build_profile([1] * 4, [0.5], setup=0.25)
    forecast = profile.forecast(50, scale=100, partitions=100)
    assert forecast.seconds == approx(2 * 4.25 + 50.25)
    assert [stage.tasks for stage in forecast.stages] == [100, 1, 0]


def test_more_partitions_do_not_split_hot_key(factory):
    tasks = tuple(MeasuredTask(0, 0, work, 100 * work, 1000 * work) for work in (1, 1, 1, 9))
    stage = MeasuredStage("group", 0, 0, tasks)
    profile = factory.combine_runs(MeasuredRun("local", 4, 9, (stage,)))
    assert profile.forecast(400, partitions=400).seconds == approx(8.01)


def test_forecast_simulates_100_000_tasks(factory):
    forecast = factory.build_profile([1] * 4).forecast(64, scale=25_000, partitions=100_000)
    assert forecast.seconds == approx(math.ceil(100_000 / 64))


@pytest.mark.parametrize(("backend", "seconds"), [("spark", 3), ("local", 5)])
def test_independent_stages_overlap_only_on_spark(factory, backend, seconds):
    stages = (
        MeasuredStage("left", 0, 0, (MeasuredTask(0, 0, 2),)),
        MeasuredStage("right", 0, 0, (MeasuredTask(2, 0, 2),)),
        MeasuredStage("join", 0, 4, (MeasuredTask(4, 0, 1),), (0, 1)),
    )
    profile = factory.combine_runs(MeasuredRun(backend, 1, 5, stages))
    assert profile.forecast(2).seconds == approx(seconds)


def test_jobs_overlap_only_if_measured_jobs_overlapped(factory):
    stages = (
        MeasuredStage("first thread", 0, 0, (MeasuredTask(0, 0, 2),)),
        MeasuredStage("second thread", 1, 0, (MeasuredTask(2, 0, 3),)),
        MeasuredStage("after both", 2, 5, (MeasuredTask(5, 0, 1),)),
    )
    profile = factory.combine_runs(MeasuredRun("spark", 1, 6, stages))
    assert profile.forecast(3).seconds == approx(4)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(0.5, 20), min_size=1, max_size=30), st.integers(1, 40))
def test_stage_time_is_within_list_scheduling_bounds(factory, tasks, workers):
    seconds = factory.build_profile(tasks).forecast(workers).seconds
    assert 0.9 * max(*tasks, sum(tasks) / workers) <= seconds
    assert seconds <= 1.1 * (sum(tasks) / workers + max(tasks))


@pytest.mark.parametrize(("growth", "exponent"), [("linear", 1), ("quadratic", 2), ("cubic", 3)])
@pytest.mark.parametrize("sizes", [(1, 4), (1, 2, 4)])
def test_growth_is_identified_despite_noise(factory, growth, exponent, sizes):
    noise = random.Random(exponent)
    for _ in range(20):
        runs = [
            factory.build_run([0.1 * n**exponent * noise.gauss(1, 0.02)], size=n) for n in sizes
        ]
        forecast = factory.combine_runs(*runs).forecast(1, scale=20)
        assert forecast.stages[0].growth == growth
        assert forecast.seconds == approx(0.1 * 80**exponent, rel=0.1)
        assert not forecast.notes


@pytest.mark.parametrize(
    ("growth", "cost"), [("n log n", lambda n: n * math.log(n)), ("n^1.5", lambda n: n**1.5)]
)
def test_subquadratic_growth_is_identified_over_wide_size_range(factory, growth, cost):
    runs = [factory.build_run([cost(n) / 1e4], size=n) for n in (3000, 20_000, 100_000) * 8]
    forecast = factory.combine_runs(*runs).forecast(1, scale=10)
    assert forecast.stages[0].growth == growth
    assert forecast.seconds == approx(cost(1e6) / 1e4, rel=0.15)


def test_growth_is_fitted_per_stage(factory):
    runs = [factory.build_run([5 + n], [n * n / 10], [2], size=n) for n in (1, 2, 4)]
    stages = factory.combine_runs(*runs).forecast(1, scale=25).stages[:3]
    assert [stage.growth for stage in stages] == ["linear", "quadratic", "constant"]
    assert [stage.seconds for stage in stages] == approx([105, 1000, 2])


def test_noise_in_short_stage_is_not_fitted_as_superlinear(factory):
    timings = [(1, 2e-4), (2, 3e-4), (4, 2e-3)]
    runs = [factory.build_run([n], [work], size=n) for n, work in timings]
    assert factory.combine_runs(*runs).forecast(1, scale=500).seconds == approx(2000, rel=0.01)


def test_machine_load_is_not_fitted_as_superlinear(factory):
    timings = [(1, 0.7), (2, 0.95), (4, 3.3), (1, 0.45), (2, 0.75), (4, 2.0)]
    runs = [factory.build_run([work], size=n) for n, work in timings]
    forecast = factory.combine_runs(*runs).forecast()
    assert forecast.stages[0].growth == "linear"
    assert "was the machine busy?" in str(forecast)


@pytest.mark.parametrize(
    ("timings", "growth"), [((0.023, 0.06, 0.173), "n log n"), ((0.012, 0.045, 0.173), "quadratic")]
)
def test_cache_misses_after_shuffle_do_not_inflate_growth(factory, timings, growth):
    runs = []
    for size, work in zip((1, 2, 4), timings, strict=True):
        stage = MeasuredStage("sort", 0, 0, (MeasuredTask(0, 0, work, shuffle_read_bytes=size),))
        runs.append(MeasuredRun("local", 1, work, (stage,), input_size=size))
    assert factory.combine_runs(*runs * 2).forecast().stages[0].growth == growth


def test_ambiguous_growth_adds_note(factory):
    runs = [factory.build_run([work], size=n) for n, work in ((1, 0.22), (2, 0.28), (4, 0.56))]
    forecast = factory.combine_runs(*runs).forecast()
    assert forecast.stages[0].growth == "linear"
    assert forecast.notes == ("stage 0 may be quadratic; profile a larger sample to tell",)


def test_python_round_trip_on_spark_is_fixed_cost(factory):
    def compute_forecast(work):
        stage = MeasuredStage("count", 0, 0, (MeasuredTask(0, 0, work),), has_python_tasks=True)
        run = MeasuredRun("spark", 1, work, (stage,), python_round_trip_seconds=0.05)
        return factory.combine_runs(run).forecast(1, 100)

    assert compute_forecast(0.55).seconds == approx(50.05)
    assert "too short" not in str(compute_forecast(0.55))
    assert "too short" in str(compute_forecast(0.06))


def test_forecast_text_states_assumptions(factory):
    assert "linear growth is assumed" in str(factory.build_profile([1]).forecast())
    runs = factory.build_run([1], size=1), factory.build_run([2], [2], size=2)
    assert "1 stage seen at one size only" in str(factory.combine_runs(*runs).forecast())


def test_variance_between_runs_increases_p95(factory):
    low_variance, high_variance = (
        factory.combine_runs(*(factory.build_run([work], size=1) for work in durations)).forecast()
        for durations in ((10, 10, 10), (7, 10, 14))
    )
    assert low_variance.seconds == approx(high_variance.seconds)
    assert low_variance.p95 < 11 < 14 < high_variance.p95


def test_arrival_latency_matches_md1_queue(factory):
    forecast = factory.build_profile([2]).forecast(1, arrival_rate=0.3)
    assert forecast.seconds == approx(2 + 0.6 * 2 / (2 * (1 - 0.6)), rel=0.08)
    assert (forecast.throughput, forecast.utilization) == approx((0.3, 0.6))


def test_unsustainable_arrival_rate_raises(factory):
    with pytest.raises(CannotForecast, match=r"a run every 2 s: the most is one every 2\.5 s"):
        factory.build_profile([1] * 10).forecast(4, arrival_rate=0.5)


def test_worker_failures_reduce_sustainable_rate(factory):
    with pytest.raises(CannotForecast, match="cannot sustain"):
        factory.build_profile([1]).forecast(1, arrival_rate=0.6, mttf=100, mttr=100)


def test_worker_failure_restarts_task_after_repair(factory):
    forecast = factory.build_profile([10]).forecast(1, mttf=20, mttr=5)
    assert forecast.seconds == approx((20 + 5) * math.expm1(10 / 20), rel=0.04)


def test_pool_throughput_is_proportional_to_availability(factory):
    forecast = factory.build_profile([0.1] * 2000).forecast(20, mttf=30, mttr=10)
    assert forecast.seconds == approx(200 / (20 * 0.75), rel=0.05)


def test_task_much_longer_than_mttf_raises(factory):
    with pytest.raises(CannotForecast, match="would hardly ever end"):
        factory.build_profile([100]).forecast(8, mttf=10)


def test_seed_determines_forecast(factory):
    profile = factory.build_profile([1, 2, 3])
    first, repeated, other = (
        profile.forecast(2, arrival_rate=0.1, mttf=50, mttr=5, seed=seed, runs=200)
        for seed in (1, 1, 2)
    )
    assert first == repeated != other


def test_reliability_matches_analytical_values():
    assert Reliability(mttf=3).workers_for(0.85, mission=4) == 7
    assert Reliability(mttf=3).survival(1, mission=4) == approx(math.exp(-4 / 3))
    assert Reliability(mttf=10).pool_mttf(3) == approx(18.33, abs=0.01)
    assert Reliability(mttf=9, mttr=1).availability == 0.9
    with pytest.raises(CannotForecast, match="not even 1,000,000 workers"):
        Reliability(mttf=1).workers_for(0.5, mission=100)


@pytest.mark.parametrize(
    "arguments",
    [
        {"workers": 0},
        {"workers": 2.5},
        {"workers": "8"},
        {"scale": -1},
        {"scale": math.nan},
        {"scale": math.inf},
        {"partitions": 10**9},
        {"arrival_rate": 0},
        {"mttf": "3h"},
        {"mttr": 5},
        {"seed": -1},
        {"runs": 0},
    ],
    ids=str,
)
def test_invalid_argument_error_names_parameter(factory, arguments):
    with pytest.raises(CannotForecast, match=f"^{next(iter(arguments))} "):
        factory.build_profile([1]).forecast(**arguments)


def test_unusable_runs_raise_cannot_forecast(factory):
    run = factory.build_run([1], size=1)
    other = run._replace(stages=(run.stages[0]._replace(name="other"),), input_size=2)
    for runs, message in [
        ([], "empty until its `with` block has ended"),
        ([factory.build_run()], "no job ran"),
        ([factory.build_run([0.009, 0.01])], "19 ms of task time"),
        ([run, factory.build_run([2])], "size of some runs is unknown"),
        ([run, run._replace(backend="spark")], "all be on Spark"),
        ([run, other], "no stage in common"),
    ]:
        with pytest.raises(CannotForecast, match=message):
            factory.combine_runs(*runs).forecast()
