"""Record contents are escaped and truncated in every output."""

import ast
import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

INJECTION_TEXTS = [
    "\n::error::forged\n  ::stop-commands::x\r::warning::forged ##[error]forged ##vso[task.x]",
    "<script>alert(1)</script>]]></pre></code>\n\n# forged\n```\n![x](x.png) [x](y) | *x*",
    "\x1b[2J\x1b]0;title\x07\x00\x08\x7f\x9b\u2028\u202e\uffff",
    "lone \ud800 and \udfff",
    "'''\"\"\"\\\nimport forged %0A $(forged) {{ 7 * 7 }}",
]
CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u202e]")

INJECTION_MODULE = f"""
class RawRepr:
    def __init__(self, text):
        self.text = text
    def __repr__(self):
        return self.text

def raise_error(record):
    print(str(record).encode(errors="replace").decode())
    raw_repr = RawRepr(str(record))
    error = ValueError(str(record))
    error.add_note(str(record))
    raise error from KeyError(raw_repr)

def make_records():
    texts = {INJECTION_TEXTS!a}
    return ["".join(texts), RawRepr("".join(texts)), *texts]
"""


def collect_tags(markup):
    tags = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.feed(markup)
    return tags


@pytest.mark.parametrize(
    "options", [["-n1"], ["--tb=long", "--showlocals"]], ids=["xdist", "verbose"]
)
def test_markup_control_characters_and_ci_commands_are_escaped(
    project, collect_all_outputs, options
):
    project.makepyfile(
        injection=INJECTION_MODULE,
        test_it="""
        from injection import make_records, raise_error

        def test_failed(oop_sc):
            records = make_records()
            oop_sc.parallelize(records).map(raise_error).collect()

        def test_ignored(oop, oop_sc, capfd):
            with oop.ignore(max_count=9):
                oop_sc.parallelize(make_records()[1:]).map(raise_error).collect()
        """,
    )

    result, outputs = collect_all_outputs(*options)

    result.assert_outcomes(failed=1, passed=1)
    texts = {name: data.decode() for name, data in outputs.items() if ".oop/" not in name}
    for name, text in texts.items():
        assert not CONTROL_CHARACTERS.search(text), name
        assert not re.search(r"##(vso)?\[", text), name
        commands = re.findall(r"^\s*::(\S*)", text, re.MULTILINE)
        expected = ["error", "warning"] if name in ("pytest stdout", "report stdout") else []
        assert commands == expected, name
    for stem in ("run", "merged"):
        assert "<script>" in ElementTree.fromstring(texts[f"{stem}.xml"]).findtext(".//failure")
        assert texts[f"{stem}.html"].count("<script") == 1
        report = json.loads(texts[f"{stem}.json"])
        assert json.dumps(report, ensure_ascii=False).encode()  # No lone surrogate is left.
        messages = [record["message"] for record in report["entries"][0]["groups"][0]["records"]]
        assert messages[2:6] == [*INJECTION_TEXTS[:3], r"lone \ud800 and \udfff"]
    summary = MarkdownIt("commonmark").enable("table").render(texts["summary.md"])
    expected_tags = {"h3", "table", "tr", "th", "td", "code", "details", "summary", "pre"}
    assert collect_tags(summary) == expected_tags
    test_module = ast.parse(texts["make-test test_it-test_failed.oop stdout"])
    constants = {node.value for node in ast.walk(test_module) if isinstance(node, ast.Constant)}
    assert set(INJECTION_TEXTS) < constants


def test_hundred_megabyte_record_is_truncated_in_every_output(project, collect_all_outputs):
    project.makepyfile(
        """
        def raise_error(record):
            raise ValueError(record)

        def test_it(oop_sc):
            oop_sc.range(1).map(lambda n: "word " * 20_000_000).map(raise_error).collect()
        """
    )

    result, outputs = collect_all_outputs()

    result.stdout.fnmatch_lines(["*index 0 *placeholder for str: it is larger than*"])
    assert max(map(len, outputs.values())) < 100_000
