"""The resources of an active context: its directory, its worker slots and its running jobs."""

import os
import sys
import threading
import weakref
from typing import Any

from oop_engine import scope
from oop_engine.driver.action import SparkConfProvider
from oop_engine.errors import OopError
from oop_engine.runtime.scheduler.job_listener import JobListener
from oop_engine.runtime.task_context import ContextDirectoryScope
from oop_engine.runtime.worker import worker_pool


class ThreadLocalProperties(threading.local):
    """The local properties that a thread attaches to the jobs that it starts."""

    def __init__(self) -> None:
        self.properties: dict[str, str] = {}


class ActiveJob:
    """A job that another thread may cancel."""

    def __init__(self, properties: dict[str, str], listeners: list[JobListener]) -> None:
        self.properties = properties
        self.listeners = listeners
        self.is_cancelled = False


class ContextState(ContextDirectoryScope):
    """The runtime state of one `Context`, as a scope that is open until the context stops."""

    def __init__(
        self,
        parallelism: int,
        memory_limit: int,
        environment_variables: dict[str, str],
        context: object,
    ) -> None:
        self.parallelism = parallelism
        self.memory_limit = memory_limit
        self.environment_variables = environment_variables
        self.context = context
        self.config_providers: list[SparkConfProvider] = []
        """The providers of the context's configuration and of each of its sessions'."""
        self.thread_local = ThreadLocalProperties()
        self.accumulators: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.active_jobs: set[ActiveJob] = set()
        self.is_stopped = False
        self.pool = worker_pool.get_shared_pool()
        self.directory = os.path.join(self.pool.directory, f"context-{next(self.pool.id_counter)}")
        # Limit the count, since a job with few partitions would not use one worker per core.
        self.pool.prestart_workers(min(self.get_slot_count(scope.get_settings()), 4))
        self.open()

    def get_configuration(self) -> list[tuple[str, str]]:
        return [setting for provider in self.config_providers for setting in provider()]

    def get_slot_count(self, settings: scope.Settings) -> int:
        return self.parallelism if settings.worker_count is None else settings.worker_count

    def allocate_path(self) -> str:
        return f"{self.directory}{os.sep}{next(self.pool.id_counter)}"

    def add_to_sys_path(self, entry: str) -> None:
        """Add `entry` to `sys.path`, which workers inherit, until the context stops."""
        if entry not in sys.path:
            sys.path.insert(1, entry)

    def check_not_stopped(self) -> None:
        if self.is_stopped:
            raise OopError(
                "this Context has been stopped; create a new one and build the RDD on it"
            )

    def stop_context(self) -> None:
        self.is_stopped = True
        for job in list(self.active_jobs):
            job.is_cancelled = True
        self.close()
        if os.path.exists(self.directory):
            import shutil

            prefix = self.directory + os.sep
            sys.path[:] = [entry for entry in sys.path if not str(entry).startswith(prefix)]
            shutil.rmtree(self.directory, ignore_errors=True)


def list_active_contexts(context_type: type = object) -> list[Any]:
    """Return the active contexts that are instances of `context_type`, oldest first."""
    return [
        state.context
        for state in scope.list_scopes(ContextState)
        if isinstance(state.context, context_type)
    ]
