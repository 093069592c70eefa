"""GitHub annotations and step summaries respect GitHub's syntax and size limits."""

import pytest

from pytest_oop.reports import github


@pytest.fixture
def entry(run_and_read_entries, oop_sc):
    return run_and_read_entries(oop_sc.parallelize(["100%\r\n"]).map(int).collect)[0]


def replace_location(entry, **fields):
    (group,) = entry.manifest.groups
    frame = group.user_frame._replace(location=group.user_frame.location._replace(**fields))
    group = group._replace(first_snapshot=group.first_snapshot._replace(stack=(frame,)))
    return entry._replace(manifest=entry.manifest._replace(groups=(group,)))


def test_annotation_escapes_properties_and_message(entry):
    entries = [replace_location(entry, file="/repo/a,b:c%.py", line=7)]

    (command,) = github.iter_workflow_commands(entries, "/repo")

    assert command.startswith("::error file=a%2Cb%3Ac%25.py,line=7,title=map(int) failed::")
    assert r"%0Aindex 0   '100%25\r\n'%0A" in command


def test_annotations_over_limit_are_counted_in_notice(entry):
    entries = [replace_location(entry, line=line) for line in range(1, 14)]

    commands = list(github.iter_workflow_commands(entries))

    assert len(commands) == github.MAX_ANNOTATIONS + 1
    assert commands[-1] == "::notice::3 more errors in the step summary"


def test_oversized_summary_is_truncated_between_reports_with_note(entry):
    summary = github.render_step_summary([entry] * 5000)

    rendered_count = summary.count("</details>")
    assert 0.99 * github.MAX_SUMMARY_BYTES < len(summary.encode()) <= github.MAX_SUMMARY_BYTES
    assert summary.endswith(f"There is no room for {5000 - rendered_count:,} more reports.\n\n")
