"""The Python examples in README.md and docs/ run, and their relative links resolve."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S), 1)
}
SPARK_FIXTURE_EXAMPLES = {
    name: code for name, code in EXAMPLES.items() if "def test_" in code and "oop_spark" in code
}


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=name, marks=[pytest.mark.spark] if "pyspark" in code else [])
        for name, code in EXAMPLES.items()
        if name not in SPARK_FIXTURE_EXAMPLES
    ],
)
def test_example_exits_with_status_zero(project, code):
    path = project.makepyfile(test_example=code)
    result = project.run_pytest() if "def test_" in code else project.runpython(path)
    assert result.ret == 0


@pytest.mark.spark
def test_spark_fixture_examples_pass_in_one_session(project):
    for name, code in SPARK_FIXTURE_EXAMPLES.items():
        project.makepyfile(**{f"test_{name.replace('-', '_')}": code})
    test_count = sum(code.count("def test_") for code in SPARK_FIXTURE_EXAMPLES.values())
    project.run_pytest().assert_outcomes(passed=test_count)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
