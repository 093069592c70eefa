import pytest

from pytest_oop.cli import main
from pytest_oop.forecast.profile import Profile
from pytest_oop.forecast.run_metrics import MeasuredRun, MeasuredStage, MeasuredTask


class ProfileFactory:
    """Builds synthetic profiles with exact timings and no measurement noise."""

    def build_run(self, *stages, size=None, setup=0.0, delay=0.0):
        """Return a run in which `stages`, each a list of task durations, ran on one core.

        `setup` is the fixed cost of each task and `delay` the driver time before each stage,
        both in seconds.
        """
        now, measured_stages = 0.0, []
        for index, durations in enumerate(stages):
            now = submission_time = now + delay
            tasks = []
            for work_seconds in durations:
                tasks.append(MeasuredTask(now, setup, work_seconds))
                now = tasks[-1].end_time
            parents = (index - 1,) if index else ()
            stage = MeasuredStage(f"stage {index}", 0, submission_time, tuple(tasks), parents)
            measured_stages.append(stage)
        return MeasuredRun("local", 1, now, tuple(measured_stages), input_size=size)

    def combine_runs(self, *runs):
        profile = Profile()
        profile.runs = runs
        return profile

    def build_profile(self, *stages, **options):
        return self.combine_runs(self.build_run(*stages, **options))


@pytest.fixture(scope="session")
def factory():
    return ProfileFactory()


@pytest.fixture
def run_forecast(capsys):
    """Return a function that runs `pytest-oop forecast` and returns (exit status, output)."""

    def run_command(*arguments):
        capsys.readouterr()
        status = main(["forecast", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run_command
