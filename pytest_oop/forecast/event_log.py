"""Parses Spark's events into a `MeasuredRun`, retaining only times, counts and stage names."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from pytest_oop.forecast.errors import CannotForecast
from pytest_oop.forecast.run_metrics import MAX_TASKS, MeasuredRun, MeasuredStage, MeasuredTask

type JsonObject = dict[str, Any]

_MALFORMED_EVENT_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)
_DIRECTORY_PATTERN = re.compile(r"(?<= at ).*[/\\](?=[^/\\]+:\d+$)")


def parse_event_log(
    lines: Iterable[str], time_range: tuple[float, float] | None = None
) -> MeasuredRun:
    """Return the run that the events in `lines` describe.

    It spans the first job to the last or, in a running application, the two Unix timestamps of
    `time_range`.
    """
    parser = _EventLogParser(time_range[0] if time_range else None)
    for line_number, line in enumerate(lines, 1):
        try:
            if line.strip():
                parser.handle_event(json.loads(line))
        except _MALFORMED_EVENT_ERRORS as error:
            # Do not quote the line: it may contain the environment, including secrets.
            reason = f"lacks {error}" if isinstance(error, KeyError) else "is not a whole event"
            message = f"the event log is damaged: line {line_number:,} {reason}"
            raise CannotForecast(message) from None
        if parser.task_count > MAX_TASKS:
            raise CannotForecast(f"the event log has more than {MAX_TASKS:,} tasks")
        if parser.application_count > 1:
            raise CannotForecast("the event log holds several applications; give each its own file")
    if time_range is None and not parser.has_application_ended:
        raise CannotForecast(
            "the event log is cut short: it is damaged, or the application has not stopped"
        )
    return parser.build_run(time_range[1] - time_range[0] if time_range else None)


class _EventLogParser:
    """Accumulates stages and tasks, timed from `start_time` or else from the first job."""

    def __init__(self, start_time: float | None) -> None:
        self.task_count = self.application_count = 0
        self.has_application_ended = False
        self._start_time = start_time
        self._last_event_time = 0.0
        self._cores_by_executor: dict[str, int] = {}
        self._max_core_count = 1
        self._job_ids_by_stage: dict[int, int] = {}
        self._stages: dict[int, MeasuredStage] = {}
        self._parent_ids: dict[int, list[int]] = {}
        self._expected_task_counts: dict[int, int] = {}
        self._succeeded_stage_ids: set[int] = set()
        self._tasks: defaultdict[int, dict[int, MeasuredTask]] = defaultdict(dict)
        self._cached_rdd_ids: set[int] = set()
        self._cache_reading_stage_ids: set[int] = set()
        self._input_count = 0

    def handle_event(self, event: JsonObject) -> None:
        match event["Event"]:
            case "SparkListenerApplicationStart":
                self.application_count += 1
            case "SparkListenerApplicationEnd":
                self.has_application_ended = True
            case "SparkListenerExecutorAdded":
                core_counts = self._cores_by_executor
                core_counts[event["Executor ID"]] = int(event["Executor Info"]["Total Cores"])
                self._max_core_count = max(self._max_core_count, sum(core_counts.values()))
            case "SparkListenerExecutorRemoved":
                self._cores_by_executor.pop(event["Executor ID"], None)
            case "SparkListenerJobStart":
                self._record_timestamp(event["Submission Time"])
                self._job_ids_by_stage |= dict.fromkeys(event["Stage IDs"], int(event["Job ID"]))
            case "SparkListenerJobEnd":
                self._record_timestamp(event["Completion Time"])
            case "SparkListenerStageSubmitted":
                self._handle_stage_submitted(event["Stage Info"])
            case "SparkListenerStageCompleted" if "Failure Reason" not in event["Stage Info"]:
                self._succeeded_stage_ids.add(event["Stage Info"]["Stage ID"])
            case "SparkListenerTaskEnd" if event["Task End Reason"]["Reason"] == "Success":
                self._handle_task_end(event["Stage ID"], event["Task Info"], event["Task Metrics"])

    def _record_timestamp(self, milliseconds: int) -> float:
        """Extend the run to the timestamp `milliseconds`; return it as seconds since the start."""
        if self._start_time is None:
            self._start_time = milliseconds / 1000
        elapsed_seconds = max(0.0, milliseconds / 1000 - self._start_time)
        self._last_event_time = max(self._last_event_time, elapsed_seconds)
        return elapsed_seconds

    def _handle_stage_submitted(self, stage_info: JsonObject) -> None:
        stage_id, rdds = stage_info["Stage ID"], stage_info["RDD Info"]
        # A later attempt repeats part of the first, and a stage without tasks has no times.
        if stage_id in self._stages or not stage_info["Number of Tasks"]:
            return
        self._stages[stage_id] = MeasuredStage(
            _DIRECTORY_PATTERN.sub("", stage_info["Stage Name"][:1000]),
            self._job_ids_by_stage.pop(stage_id, -1),
            self._record_timestamp(stage_info["Submission Time"]),
            (),
            has_python_tasks=any(_is_python_rdd(rdd) for rdd in rdds),
        )
        self._parent_ids[stage_id] = [int(parent) for parent in stage_info["Parent IDs"]]
        self._expected_task_counts[stage_id] = int(stage_info["Number of Tasks"])
        cached_rdd_ids = {rdd["RDD ID"] for rdd in rdds if _is_persisted(rdd["Storage Level"])}
        # Spark counts records read from a cache as input, but they are not the run's input.
        if cached_rdd_ids & self._cached_rdd_ids:
            self._cache_reading_stage_ids.add(stage_id)
        self._cached_rdd_ids |= cached_rdd_ids

    def _handle_task_end(self, stage_id: int, task_info: JsonObject, metrics: JsonObject) -> None:
        partition = int(task_info.get("Partition ID", -1))
        partition = partition if partition >= 0 else int(task_info["Index"])
        if partition in self._tasks[stage_id]:
            return
        launch_time = self._record_timestamp(task_info["Launch Time"])
        end_time = self._record_timestamp(task_info["Finish Time"])
        work_seconds = (metrics["Executor Run Time"] + metrics["Result Serialization Time"]) / 1000
        shuffle_read = metrics["Shuffle Read Metrics"]
        input_count = metrics["Input Metrics"]["Records Read"]
        self._tasks[stage_id][partition] = MeasuredTask(
            launch_time,
            max(0.0, end_time - launch_time - work_seconds),
            work_seconds,
            int(input_count + shuffle_read["Total Records Read"]),
            int(shuffle_read["Local Bytes Read"] + shuffle_read["Remote Bytes Read"]),
            int(metrics["Shuffle Write Metrics"]["Shuffle Bytes Written"]),
        )
        self._input_count += 0 if stage_id in self._cache_reading_stage_ids else int(input_count)
        self.task_count += 1

    def build_run(self, seconds: float | None) -> MeasuredRun:
        """Return the successful stages as a run of `seconds`, by default until the last event."""
        if seconds is None and (unknown_ids := self._tasks.keys() - self._stages.keys()):
            raise CannotForecast(
                f"the event log is damaged: stage {unknown_ids.pop()} never starts"
            )
        stages: list[MeasuredStage] = []
        stage_indices: dict[int, int] = {}
        for stage_id in self._stages:
            if stage_id not in self._succeeded_stage_ids:
                continue
            tasks = tuple(task for _, task in sorted(self._tasks[stage_id].items()))
            if len(tasks) < self._expected_task_counts[stage_id]:
                raise CannotForecast(
                    f"the event log is damaged: it has {len(tasks):,} of the "
                    f"{self._expected_task_counts[stage_id]:,} tasks of stage {stage_id}"
                )
            parent_ids = filter(stage_indices.__contains__, self._parent_ids[stage_id])
            parents = tuple(sorted(stage_indices[parent_id] for parent_id in parent_ids))
            stage_indices[stage_id] = len(stages)
            stages.append(self._stages[stage_id]._replace(tasks=tasks, parent_indices=parents))
        return MeasuredRun(
            "spark",
            self._max_core_count,
            self._last_event_time if seconds is None else seconds,
            tuple(stages),
            self._input_count,
            failed_stage_count=len(self._stages) - len(stages),
        )


def _is_python_rdd(rdd: JsonObject) -> bool:
    description = f"{rdd['Name']}{rdd.get('Scope')}"
    return bool(re.search("PythonRDD|EvalPython|InPandas|InArrow", description))


def _is_persisted(level: JsonObject) -> bool:
    return bool(level["Use Memory"] or level["Use Disk"])
