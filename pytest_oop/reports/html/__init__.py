"""Renders the self-contained HTML report, which needs JavaScript only to search and to copy."""

from collections.abc import Sequence
from functools import cache

import jinja2
from markupsafe import Markup

from oop_engine.driver.failure_message import (
    format_details,
    format_error,
    format_explanation,
    format_headline,
    get_record_noun,
)
from oop_engine.text_format import format_count, format_percent, truncate_text
from pytest_oop.reports.entry import ReportEntry
from pytest_oop.reports.failure_summary import format_totals, group_by_cause
from pytest_oop.reports.html import view_model
from pytest_oop.reports.lineage_graph import render_svg
from pytest_oop.reports.page_template import load_page_template


def render_report(entries: Sequence[ReportEntry]) -> str:
    entries = sorted(entries, key=lambda entry: not entry.failed)
    entry_numbers = {id(entry): number for number, entry in enumerate(entries, 1)}
    return _load_template().render(
        totals=format_totals(entries),
        causes=[
            (cause, entry_numbers[id(cause.first_occurrence.entry)])
            for cause in group_by_cause(entries)
        ],
        jobs=view_model.build_job_views(entries),
    )


@cache
def _load_template() -> jinja2.Template:
    return load_page_template(
        __name__,
        truncate_text=truncate_text,
        format_details=format_details,
        format_error=format_error,
        format_explanation=format_explanation,
        get_record_noun=get_record_noun,
        format_headline=format_headline,
        format_percent=format_percent,
        format_count=format_count,
        format_number="{:,}".format,
        render_svg=lambda steps: Markup(render_svg(steps)),
    )
