"""An edit gives a live lambda the code that a fresh run would have at its position."""

import pytest

from oop_engine.hot_reload.code_patcher import apply_edits
from oop_engine.hot_reload.source_diff import SourceEdit, UnsupportedEditError

INCREMENT, DOUBLE = "lambda n: n + 1", "lambda n: n * 2"


def load_functions(source, file):
    exec(compile(source, file, "exec"), namespace := {"__name__": file})
    return namespace["build"]()


@pytest.mark.parametrize(
    ("old_source", "new_source"),
    [
        *(
            (template.format(INCREMENT, DOUBLE), template.format(DOUBLE, INCREMENT))
            for template in (
                "def build(): return [{}, {}]",
                "def build():\n steps = []\n steps += [{}]\n steps += [{}]\n return steps",
                "first = {}\nsecond = {}\ndef build(): return [first, second]",
                "def build(): return [(lambda: {})(), (lambda: {})()]",
                "build = lambda: [{}, {}]",
            )
        ),
        (
            f"first = {INCREMENT}\nsecond = {DOUBLE}\ndef build(): return [first, second]",
            f"second = {DOUBLE}\nfirst = {INCREMENT}\ndef build(): return [first, second]",
        ),
        (
            "def build(): return [lambda n: 1, lambda n: 2]",
            "def build(): return [lambda n: 2, lambda n: 1]",
        ),
    ],
)
def test_edited_lambdas_match_fresh_run(request, old_source, new_source):
    file = request.node.name
    functions = load_functions(old_source, file)
    with apply_edits([SourceEdit(file, file, old_source, new_source)], is_strict=True):
        results = [function(5) for function in functions]
    assert results == [function(5) for function in load_functions(new_source, "fresh")]


def test_swapped_default_values_of_lambdas_are_refused():
    template = "steps = [lambda n, k={}: n + k, lambda n, k={}: n * k]"
    edit = SourceEdit("steps.py", "steps", template.format(1, 2), template.format(2, 1))
    with pytest.raises(UnsupportedEditError, match="default values of a lambda"):
        apply_edits([edit], is_strict=True)
