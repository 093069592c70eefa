"""Defines the fixtures, and creates the backends that they run on."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_oop.backends import Backend, DirectoryProvider
from pytest_oop.options import Options

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from pytest_oop import Context, Harness

_FIXTURE_NAMES = frozenset({"oop", "oop_sc", "oop_spark"})


def create_builtin_backend(
    name: str, options: Options, directory_provider: DirectoryProvider
) -> Backend | None:
    if name == "sail":
        from pytest_oop.backends.sail import SailBackend

        return SailBackend(options)
    if name == "spark":
        from pytest_oop.backends.spark import SparkBackend

        return SparkBackend(options, directory_provider)
    return None


class FixturePlugin:
    """Provides the fixtures. Creates each backend on first use, and closes it after the run."""

    def __init__(self, config: pytest.Config, options: Options) -> None:
        self._config = config
        self._options = options
        self._backends: dict[str, Backend] = {}
        self._exit_stack = ExitStack()
        config.add_cleanup(self._exit_stack.close)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if self._options.backend == "both" and "oop_sc" in metafunc.fixturenames:
            metafunc.parametrize("oop_sc", ["local", "spark"], indirect=True)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Instrument PySpark now: a fixture of wider scope may build a test's RDD or DataFrame."""
        if any(
            _FIXTURE_NAMES.intersection(getattr(item, "fixturenames", ())) for item in session.items
        ):
            from pytest_oop.spark.instrumentation import instrument_pyspark

            self._exit_stack.enter_context(instrument_pyspark())

    @pytest.hookimpl(trylast=True)
    def pytest_oop_backend(self, name: str) -> Backend | None:
        return create_builtin_backend(name, self._options, self)

    def create_temporary_directory(self) -> Path:
        import tempfile

        directory = tempfile.TemporaryDirectory(prefix="pytest-oop-", ignore_cleanup_errors=True)
        return Path(self._exit_stack.enter_context(directory))

    def _get_backend(self, name: str) -> Backend:
        if name not in self._backends:
            backend = self._config.hook.pytest_oop_backend(name=name, config=self._config)
            if backend is None:
                pytest.exit(
                    f"--oop-backend: {name!r} is not local, spark, sail, both or from a plugin",
                    pytest.ExitCode.USAGE_ERROR,
                )
            self._exit_stack.callback(backend.close)
            self._backends[name] = backend
        return self._backends[name]

    @pytest.fixture
    def oop(self) -> Iterator[Harness]:
        """Expects, ignores and debugs the failing records of this test's jobs."""
        from pytest_oop import Harness

        with Harness() as harness:
            yield harness

    @pytest.fixture
    def oop_sc(self, request: pytest.FixtureRequest) -> Iterator[Context]:
        """A `SparkContext` look-alike on the embedded engine; see also `--oop-backend`."""
        from pytest_oop import Context

        name = getattr(request, "param", self._options.backend)
        context_manager: AbstractContextManager[Context]
        context_manager = (
            Context("local[2]") if name == "local" else self._get_backend(name).context()
        )
        with context_manager as context:
            yield context

    @pytest.fixture
    def oop_spark(self) -> Iterator[SparkSession]:
        """A real `SparkSession`, started once, and reset after each test."""
        name = self._options.backend
        if name in ("local", "both"):
            name = "sail" if self._options.no_jvm else "spark"
        with self._get_backend(name).session() as session:
            yield session
