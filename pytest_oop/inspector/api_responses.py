"""Builds the API's JSON responses, passing user data through the job's `Redactor`."""

import os
from collections.abc import Container, Iterator

from oop_engine.driver.failure_message import format_error, format_frame_location, format_origin
from oop_engine.driver.manifest import SavedGroup, build_manifest
from oop_engine.lineage import shorten_path
from oop_engine.runtime.task.progress_events import RecordSample
from oop_engine.text_format import escape_lines, escape_text
from oop_engine.values.saved_value import SavedValue
from pytest_oop.inspector.job_status import JobStatus, JobStatusSnapshot
from pytest_oop.reports.lineage_graph import compute_layout, infer_output_counts, render_svg

MAX_GROUPS = 20
MAX_RECORDS_PER_GROUP = 5

type ApiResponse = dict[str, object]


def build_job_summary(job: JobStatus) -> ApiResponse:
    file, line_number, function_name = job.call_site
    return {
        "id": job.job_id,
        "site": escape_text(f"{shorten_path(file)}:{line_number} in {function_name}"),
        "state": job.state,
        "seconds": round(job.elapsed_seconds, 3),
        "tasks_started": job.tasks_started,
        "tasks_ended": job.tasks_ended,
    }


def build_job_detail(job: JobStatus, sampled_operator_ids: Container[int]) -> ApiResponse:
    """Return the summary of `job` with its steps, samples and failure groups."""
    # Read the state before the snapshot, so that a job reported as ended has its final counts.
    job_summary = build_job_summary(job)
    snapshot, redactor = job.take_snapshot(), job.redactor
    groups = snapshot.failure_set.groups[:MAX_GROUPS]
    failure_set = snapshot.failure_set._replace(groups=groups, steps=())
    texts, saved_groups = redactor.repeat_until_stable(
        lambda: (
            {value: redactor.redact_value(value).text for value in _iter_saved_values(snapshot)},
            build_manifest(failure_set, redactor, MAX_RECORDS_PER_GROUP, 1).groups,
        )
    )
    redactor.evict_unused_values()
    output_counts = infer_output_counts(snapshot.steps)
    return job_summary | {
        "steps": [
            {
                "id": step.id,
                "name": escape_text(redactor.redact_source(step.name)),
                "parents": step.parent_ids,
                "received": step.input_count,
                "emitted": output_counts.get(step.id),
                "lost": step.ignored_count,
                "rate": round(snapshot.rates[step.id], 1) if step.id in snapshot.rates else None,
                "can_sample": step.id in job.sampleable_ids,
                "sampling": step.id in sampled_operator_ids,
                "samples": [
                    _encode_sample(entry, texts) for entry in snapshot.samples.get(step.id, ())
                ],
            }
            for step in snapshot.steps
        ],
        "failures": [
            _encode_group(entry, group.count)
            for entry, group in zip(saved_groups, groups, strict=True)
        ],
        "more_failures": sum(group.count for group in snapshot.failure_set.groups[MAX_GROUPS:]),
    }


def build_job_graph(job: JobStatus) -> ApiResponse:
    """Return the SVG graph of `job` and the step id of each node. The page fills in the counts."""
    steps = [
        step._replace(
            name=escape_text(job.redactor.redact_source(step.name)),
            input_count=0 if step.id in job.operator_ids else None,
        )
        for step in job.steps
    ]
    return {
        "svg": render_svg(steps),
        "boxes": [node.step.id for node in compute_layout(steps).nodes],
    }


def _iter_saved_values(snapshot: JobStatusSnapshot) -> Iterator[SavedValue]:
    yield from snapshot.functions
    for samples in snapshot.samples.values():
        for sample in samples:
            yield from filter(None, (sample.source_record, sample.record, sample.result))


def _encode_sample(sample: RecordSample, texts: dict[SavedValue, str]) -> ApiResponse:
    return {
        "partition": sample.partition_key.partition,
        "position": sample.position,
        "record": escape_lines(texts[sample.record]),
        "result": sample.result and escape_lines(texts[sample.result]),
    }


def _encode_group(group: SavedGroup, failure_count: int) -> ApiResponse:
    root = os.getcwd()
    return {
        "step": group.operator_id,
        "outcome": group.outcome,
        "count": failure_count,
        "error": escape_lines(format_error(group.first_snapshot.errors[0])),
        "where": escape_text(format_frame_location(group.user_frame, root)),
        "source": escape_text(group.user_frame.source_line),
        "records": [
            {
                "origin": escape_text(format_origin(failed_record.origin, root)),
                "record": escape_lines(failed_record.record.text),
            }
            for failed_record in group.failed_records
        ],
    }
