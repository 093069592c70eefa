"""A simulated pool of cores, which serves the oldest run first, as Spark's scheduler does."""

import heapq
import itertools
import math
import random
from functools import partial

from pytest_oop.forecast.errors import require_forecast_extra
from pytest_oop.forecast.scenario import Scenario

with require_forecast_extra():
    import simpy


class _SimulatedStage:
    """A queued stage. `pending_tasks` holds the durations of unlaunched tasks, next one last."""

    def __init__(
        self, priority: tuple[int, int], task_seconds: list[float], completion_event: simpy.Event
    ) -> None:
        self.priority = priority
        self.pending_tasks = task_seconds[::-1]
        self.unfinished_count = len(task_seconds)
        self.completion_event = completion_event


class SimulatedPool:
    """Runs each task as a SimPy timeout: a process and a `simpy.Resource` per task are too slow."""

    def __init__(self, env: simpy.Environment, scenario: Scenario, dispatch_seconds: float) -> None:
        self.busy_seconds = 0.0
        """Core-seconds spent on tasks, including failed attempts."""
        self._env = env
        self._mttf, self._mttr = scenario.mttf, scenario.mttr or 0.0
        self._rng = random.Random(int(scenario.seed))
        self._dispatch_seconds = dispatch_seconds
        self._next_dispatch_time = 0.0
        self._unused_core_count = scenario.workers
        self._idle_since: list[float] = []
        self._queue: list[tuple[tuple[int, int], _SimulatedStage]] = []
        self._sequence_numbers = itertools.count()

    def submit_stage(self, run_index: int, task_seconds: list[float]) -> simpy.Event:
        """Queue tasks that last `task_seconds`, and return an event that fires when all end."""
        priority = run_index, next(self._sequence_numbers)
        stage = _SimulatedStage(priority, task_seconds, self._env.event())
        heapq.heappush(self._queue, (stage.priority, stage))
        self._launch_tasks()
        return stage.completion_event

    def _launch_tasks(self) -> None:
        env, queue = self._env, self._queue
        now = env.now
        while queue and (self._idle_since or self._unused_core_count):
            if not self._acquire_core(now):
                self._schedule_repair()
                continue
            stage = queue[0][1]
            task_seconds = stage.pending_tasks.pop()
            if not stage.pending_tasks:
                heapq.heappop(queue)
            start_time = max(now, self._next_dispatch_time)
            self._next_dispatch_time = start_time + self._dispatch_seconds
            time_to_failure = self._rng.expovariate(1 / self._mttf) if self._mttf else math.inf
            if time_to_failure < task_seconds:
                busy_seconds = time_to_failure
                callback = partial(self._handle_core_failure, stage, task_seconds)
            else:
                busy_seconds, callback = task_seconds, partial(self._handle_task_end, stage)
            self.busy_seconds += busy_seconds
            env.timeout(start_time - now + busy_seconds).callbacks.append(callback)

    def _acquire_core(self, now: float) -> bool:
        """Take an idle core and return whether it is up. Idle cores' failures are drawn lazily."""
        if self._idle_since:
            idle_seconds = now - self._idle_since.pop()
        else:
            idle_seconds, self._unused_core_count = math.inf, self._unused_core_count - 1
        if not (self._mttf and self._mttr):
            return True
        steady_state_weight = -math.expm1(-idle_seconds * (1 / self._mttf + 1 / self._mttr))
        return self._rng.random() >= steady_state_weight * self._mttr / (self._mttf + self._mttr)

    def _handle_task_end(self, stage: _SimulatedStage, event: simpy.Event) -> None:
        stage.unfinished_count -= 1
        if not stage.unfinished_count:
            stage.completion_event.succeed()
        self._release_core(event)

    def _handle_core_failure(
        self, stage: _SimulatedStage, task_seconds: float, event: simpy.Event
    ) -> None:
        if not stage.pending_tasks:
            heapq.heappush(self._queue, (stage.priority, stage))
        stage.pending_tasks.append(task_seconds)
        self._schedule_repair()
        self._launch_tasks()

    def _schedule_repair(self) -> None:
        repair_seconds = self._mttr * self._rng.expovariate(1)
        self._env.timeout(repair_seconds).callbacks.append(self._release_core)

    def _release_core(self, event: simpy.Event) -> None:
        self._idle_since.append(self._env.now)
        self._launch_tasks()
