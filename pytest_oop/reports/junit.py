"""Builds the properties for pytest's JUnit XML file, and renders a standalone JUnit report."""

from collections.abc import Sequence
from itertools import groupby

from oop_engine.driver.failure_message import format_headline
from oop_engine.text_format import escape_text
from pytest_oop.reports.entry import ReportEntry


def build_properties(entry: ReportEntry) -> list[tuple[str, object]]:
    count_property = f"oop_{'failed' if entry.failed else 'ignored'}_records", entry.manifest.total
    if not entry.artifact:
        return [count_property]
    return [count_property, ("oop_artifact", escape_text(entry.artifact))]


def render_report(entries: Sequence[ReportEntry]) -> str:
    """Return JUnit XML with one `testcase` for each test in `entries`, named as pytest names it."""
    from xml.etree.ElementTree import Element, SubElement, indent, tostring

    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="pytest-oop", errors="0")
    for test, entry_group in groupby(entries, lambda entry: entry.manifest.test):
        test_entries = list(entry_group)
        classname, name = _split_nodeid(escape_text(test))
        test_case = SubElement(suite, "testcase", classname=classname, name=name)
        properties_element = SubElement(test_case, "properties")
        for key, value in (pair for entry in test_entries for pair in build_properties(entry)):
            SubElement(properties_element, "property", name=key, value=str(value))
        if failed_entries := [entry for entry in test_entries if entry.failed]:
            headline = escape_text(format_headline(failed_entries[0].manifest))
            failure = SubElement(test_case, "failure", message=headline)
            failure.text = "\n\n".join(entry.report for entry in failed_entries)
        if ignored_reports := [entry.report for entry in test_entries if not entry.failed]:
            SubElement(test_case, "system-out").text = "\n\n".join(ignored_reports)
    suite.set("tests", str(len(suite)))
    suite.set("failures", str(len(suite.findall("testcase/failure"))))
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _split_nodeid(nodeid: str) -> tuple[str, str]:
    address, bracket, parameters = nodeid.partition("[")
    file, *nested_names = address.split("::")
    *parent_names, name = [file.removesuffix(".py").replace("/", "."), *nested_names]
    return ".".join(parent_names), name + bracket + parameters
