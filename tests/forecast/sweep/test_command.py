"""Tests of `pytest-oop forecast` and the files that it reads and writes."""

import gzip
import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from pytest import approx

from pytest_oop.forecast.errors import CannotForecast
from pytest_oop.forecast.profile import Profile

FORMAT_1_PATH = Path(__file__).with_name("format-1.json")


@pytest.fixture
def profile_path(factory, tmp_path):
    """Return the path of a saved profile with 100 tasks of one second each."""
    factory.build_profile([1] * 100).save(tmp_path / "profile.json")
    return tmp_path / "profile.json"


def test_sweep_finds_minimum_worker_count_between_table_rows(run_forecast, profile_path):
    options = ["--workers", "1..64", "--scale", "100", "--sla", "6m"]
    status, output = run_forecast(profile_path, *options)
    assert status == 0
    assert output.splitlines()[-1] == "smallest pool to meet the limit of 6 min on p95: 34"
    rows = {line.split()[0]: line.split()[1:3] for line in output.split("\n\n")[0].splitlines()}
    assert (rows["33"], rows["34"]) == (["6.67", "min"], ["5", "min"])
    assert "linear growth is assumed" in output


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--workers 10 --scale 1..1000 --sla 10m", "largest scale to meet the limit of 10 min"),
        ("--workers 200 --partitions 50,100,200 --sla 1.5s", "on p95: 100"),
        ("--workers 50 --arrival-rate 1/h,1/m,1/s --sla 5s --runs 50", "on p95: 60/h"),
        ("--workers 50 --mttf 2s,1h --mttr 1m --sla 5 --runs 50", "shortest MTTF"),
        ("--workers 50 --mttf 1m --mttr 0,1h --sla 5 --runs 50", "longest MTTR"),
        ("--workers 50 --sla 1h30m", "the limit of 1.5 h on p95 is met"),
    ],
)
def test_sweep_supports_each_parameter(run_forecast, profile_path, options, expected):
    status, output = run_forecast(profile_path, *options.split())
    assert status == 0
    assert expected in output.splitlines()[-1]


def test_unmet_sla_exits_with_status_1(run_forecast, profile_path):
    status, output = run_forecast(profile_path, "--workers", "1..8", "--sla", "500ms")
    assert (status, output.splitlines()[-1]) == (1, "the limit of 500 ms on p95 is not met")


def test_overloaded_pool_prints_message_instead_of_time(run_forecast, profile_path):
    options = ["--workers", "1,8", "--arrival-rate", "1/m", "--runs", "20"]
    _, output = run_forecast(profile_path, *options)
    assert output.splitlines()[1].split(maxsplit=5) == [*"1----", "the pool cannot sustain this"]
    status, output = run_forecast(profile_path, "--workers", "1", "--arrival-rate", "1/m")
    assert status == 2
    assert "1 worker cannot sustain a run every 60 s" in output


def test_reliability_options_need_no_profile(run_forecast):
    status, output = run_forecast("--mttf", "3h", "--mission", "4h", "--reliability", "0.85")
    assert (status, output.splitlines()[-1][-3:]) == (0, ": 7")
    _, output = run_forecast("--mttf", "10h", "--mttr", "2.5h", "--workers", "3")
    assert output.splitlines()[1].split() == ["3", "0.8", "18.3", "h"]


def test_reliability_is_reported_with_run_time(run_forecast, profile_path):
    options = "--workers 3 --mttf 3h --mttr 1h --mission 4h --reliability 85% --runs 5"
    _, output = run_forecast(profile_path, *options.split())
    assert "availability of a worker: 0.75" in output
    assert "at least one of 3 lasts 4 h: 0.600657" in output
    assert "a chance of 0.85 needs 7 workers" in output


def test_multiple_profiles_determine_growth(run_forecast, factory, tmp_path):
    for size in (1, 4):
        factory.build_profile([size**2]).save(tmp_path / f"{size}.json")
    files = tmp_path / "1.json", tmp_path / "4.json"
    assert "quadratic" in run_forecast(*files, "--sizes", "10,40")[1]
    assert "--sizes" in run_forecast(*files)[1]


@pytest.mark.slow
def test_plot_marks_sla_limit(run_forecast, profile_path, tmp_path):
    for name in ("curve.svg", "curve.PNG"):
        run_forecast(profile_path, "--workers", "1..8", "--sla", "30s", "--plot", tmp_path / name)
    texts = set(ElementTree.parse(tmp_path / "curve.svg").getroot().itertext())
    assert {"limit: 30 s", "met at 4", "p95", "workers", "run time (s)"} <= texts
    assert (tmp_path / "curve.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_exported_petri_net_reaches_final_marking_in_snakes(
    run_forecast, factory, tmp_path, monkeypatch
):
    import snakes.nets
    import snakes.pnml

    # SNAKES lists its own modules through a class that Python 3.12 removed.
    modules = [(name, module) for name, module in sys.modules.items() if name.startswith("snakes")]
    monkeypatch.setattr(snakes.pnml, "_snk_modules", lambda: modules)
    factory.build_profile([1] * 5, [2] * 3).save(tmp_path / "profile.json")
    run_forecast(tmp_path / "profile.json", "--workers", "2", "--pnml", tmp_path / "net.pnml")
    net = snakes.pnml.loads((tmp_path / "net.pnml").read_text())
    graph = snakes.nets.StateGraph(net)
    graph.build()
    final_markings = []
    for _ in graph:
        marking = {place: len(tokens) for place, tokens in graph.net.get_marking().items()}
        assert marking.get("s0_running", 0) + marking.get("s1_running", 0) <= 2
        assert not ("s0_queued" in marking and "s1_queued" in marking)
        final_markings += [] if list(graph.successors()) else [marking]
    assert final_markings == [{"cores": 2, "end": 1}]


def test_stage_name_is_escaped_in_output_and_pnml(run_forecast, factory, tmp_path):
    run = factory.build_run([1])
    name = "</text>&\x1b[2J\n::error::\x00\udc80 $x^$"
    stage = run.stages[0]._replace(name=name)
    factory.combine_runs(run._replace(stages=(stage,))).save(tmp_path / "p.json")
    options = ["--mttf", "1h", "--arrival-rate", "1/m", "--runs", "5", "--pnml", tmp_path / "net"]
    _, output = run_forecast(tmp_path / "p.json", *options)
    escaped_name = r"</text>&\x1b[2J\n::error::\x00\udc80 $x^$"
    assert escaped_name in output
    assert f"{escaped_name}: work" in ElementTree.parse(tmp_path / "net").getroot().itertext()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--workers 1..4 --scale 1..4", "sweep one of --workers and --scale at a time"),
        ("--workers 8..1", "the lower end goes first"),
        ("--workers 0..4", "workers must be a whole number from 1"),
        ("--workers 1..99999999", "workers must be a whole number from 1"),
        ("--workers many", "--workers takes a whole number"),
        ("--scale 1,000", "a comma separates values"),
        ("--scale nan", "--scale takes a number"),
        ("--sla soon", "--sla takes a time such as"),
        ("--sla 1:30", "--sla takes a time such as"),
        ("--arrival-rate 1/0s", "--arrival-rate takes a rate"),
        ("--mttr 1h", "mttr needs mttf"),
        ("--mission 1h", "--mission needs --mttf"),
        ("--mttf 1h --reliability 85", "above 0 and below 1"),
        ("--sizes 1,2", "one size for each run"),
        ("--plot curve.doc", "must end in .png, .svg or .pdf"),
        ("--pnml {profile}", "will not be overwritten"),
        ("--pnml {profile}/net.pnml", "cannot write"),
    ],
)
def test_invalid_option_exits_with_descriptive_error(run_forecast, profile_path, options, message):
    arguments = [word.format(profile=profile_path) for word in options.split()]
    status, output = run_forecast(profile_path, *arguments)
    assert status == 2
    assert message in output


def test_format_1_profile_loads():
    profile = Profile.load(FORMAT_1_PATH)
    assert [(run.input_size, run.input_count) for run in profile.runs] == [(100, 100), (400, 400)]
    assert profile.forecast(workers=4, scale=100).seconds == approx(10, rel=0.2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gzip"])
def test_profile_loads_when_reencoded_or_gzipped(tmp_path, encoding):
    text = json.dumps(json.loads(FORMAT_1_PATH.read_text()), indent=2).replace("\n", "\r\n")
    data = gzip.compress(text.encode()) if encoding == "gzip" else text.encode(encoding)
    (tmp_path / "edited").write_bytes(data)
    assert Profile.load(tmp_path / "edited").runs == Profile.load(FORMAT_1_PATH).runs


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b'{"pytest_oop_profile": 1, "runs": []}', "has no runs"),
        (lambda data: b"name,votes\nRossi,1\n", "neither a saved profile nor a Spark event log"),
        (lambda data: bytes(range(256)), "is no event log and no profile"),
        (lambda data: data[:200], "damaged"),
        (lambda data: gzip.compress(data)[:100], "damaged"),
        (lambda data: data.replace(b'profile": 1', b'profile": 2'), "format 2.*upgrade"),
        (lambda data: data.replace(b'"work": ', b'"work": -'), "negative"),
        (lambda data: data.replace(b'"work": ', b'"work": NaN, "was": '), "NaN or greater than"),
        (lambda data: data.replace(b'"tasks"', b'"unknown"'), "damaged"),
        (lambda data: data.replace(b'"parents": [0]', b'"parents": [7]'), "lacks tasks or a par"),
    ],
)
def test_corrupted_profile_raises_descriptive_error(tmp_path, corrupt, message):
    (tmp_path / "bad").write_bytes(corrupt(FORMAT_1_PATH.read_bytes()))
    with pytest.raises(CannotForecast, match=f"bad: .*{message}"):
        Profile.load(tmp_path / "bad")


def test_missing_file_error_names_path(run_forecast, tmp_path):
    assert run_forecast(tmp_path / "missing") == (
        2,
        f"pytest-oop: {tmp_path / 'missing'}: No such file or directory\n",
    )


def test_help_needs_no_dependency_and_missing_one_is_named(project, profile_path):
    script = project.makepyfile(
        """
        import sys
        from pytest_oop.cli import main

        sys.modules.update(dict.fromkeys(["simpy", "numpy", "matplotlib", "pytest", "pyspark"]))
        sys.exit(main(sys.argv[1:]))
        """
    )
    assert project.run(sys.executable, script, "forecast", "--help").ret == 0
    result = project.run(sys.executable, script, "forecast", profile_path)
    assert result.errlines == [
        "pytest-oop: forecasting needs numpy: pip install 'pytest-oop[forecast]'"
    ]
