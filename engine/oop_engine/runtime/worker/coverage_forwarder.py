"""Measures code coverage on workers while coverage.py is measuring the driver."""

import sys
from typing import Any

_FORWARDED_OPTIONS = ("branch", "source", "source_pkgs", "include", "omit")

type CoverageByFile = dict[str, list[Any]]


def _get_current_coverage() -> Any:
    coverage = sys.modules.get("coverage")
    return coverage and coverage.Coverage.current()


def get_coverage_options() -> dict[str, Any] | None:
    """Return the driver's coverage.py options for workers, or `None` if it is not measuring."""
    driver_coverage = _get_current_coverage()
    return driver_coverage and {
        name: driver_coverage.get_option(f"run:{name}") or None for name in _FORWARDED_OPTIONS
    }


def merge_coverage(coverage_by_file: CoverageByFile) -> None:
    """Add a worker's `coverage_by_file` to the driver's coverage data."""
    if not (driver_coverage := _get_current_coverage()):
        return
    data = driver_coverage.get_data()
    from coverage.files import relative_filename

    if driver_coverage.get_option("run:relative_files"):
        coverage_by_file = {
            relative_filename(file): entries for file, entries in coverage_by_file.items()
        }
    add_entries = data.add_arcs if driver_coverage.get_option("run:branch") else data.add_lines
    add_entries(coverage_by_file)


class CoverageCollector:
    """Measures the code coverage of a worker's tasks."""

    def __init__(self, options: dict[str, object]) -> None:
        from coverage import Coverage

        self.options = options
        self._coverage = Coverage(data_file=None, config_file=False, **options)
        disabled_warnings = ["no-data-collected", "module-not-imported", "module-not-measured"]
        self._coverage.set_option("run:disable_warnings", disabled_warnings)
        self._sent_entries: dict[str, set[object]] = {}

    def start_measurement(self) -> None:
        self._coverage.start()

    def stop_measurement(self) -> CoverageByFile:
        """Stop measuring, and return the lines or arcs that no earlier call returned."""
        self._coverage.stop()
        data = self._coverage.get_data()
        get_entries = data.arcs if self.options["branch"] else data.lines
        new_coverage: CoverageByFile = {}
        for file in data.measured_files():
            sent_entries = self._sent_entries.setdefault(file, set())
            if new_entries := set(get_entries(file) or ()) - sent_entries:
                sent_entries |= new_entries
                new_coverage[file] = list(new_entries)
        return new_coverage
