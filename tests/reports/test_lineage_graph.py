"""Layout and SVG rendering of the lineage graph."""

from itertools import combinations, pairwise
from xml.etree import ElementTree

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from oop_engine.capture.operators import OperatorKind
from oop_engine.lineage import StepMetrics
from pytest_oop.reports.lineage_graph import (
    NODE_HEIGHT,
    NODE_WIDTH,
    compute_layout,
    infer_output_counts,
    render_svg,
)


@st.composite
def draw_pipeline(draw):
    return [
        StepMetrics(
            n, f"step {n}", tuple(draw(st.lists(st.integers(0, n - 1), max_size=3)) if n else ())
        )
        for n in range(draw(st.integers(1, 12)))
    ]


@seed(2018)
@settings(deadline=None, database=None)
@given(draw_pipeline())
def test_layout_edges_point_down_and_nothing_overlaps_nodes(steps):
    layout = compute_layout(steps)

    tops = {node.step.id: node.top for node in layout.nodes}
    half_width = NODE_WIDTH // 2
    assert len(tops) == len(steps)
    assert all(half_width <= top.x <= layout.width - half_width for top in tops.values())
    assert all(a.y != b.y or abs(a.x - b.x) > NODE_WIDTH for a, b in combinations(tops.values(), 2))
    assert {(edge[0], edge[-1]) for edge in layout.edges} == {
        ((tops[parent].x, tops[parent].y + NODE_HEIGHT), tops[step.id])
        for step in steps
        for parent in step.parent_ids
    }
    for edge in layout.edges:
        assert all(a.y < b.y for a, b in pairwise(edge))
        assert all(
            p.y != t.y or abs(p.x - t.x) > half_width for p in edge[1:-1] for t in tops.values()
        )


def test_output_count_is_inferred_from_next_step_input():
    steps = [
        StepMetrics(1, "textFile()", ()),
        StepMetrics(2, "filter(keep)", (1,), 100, 1),
        StepMetrics(3, "map(parse)", (2,), 40, 3, kind=OperatorKind.MAP),
        StepMetrics(4, "flatMap(split)", (3,), 37),
    ]

    assert infer_output_counts(steps) == {1: 100, 2: 40, 3: 37}
    assert infer_output_counts(steps[:3])[3] == 37


def test_long_pipeline_is_cropped_around_step_with_ignored_records():
    steps = [
        StepMetrics(n, f"map(<{n}>)", (n - 1,) if n else (), 9, int(n == 700)) for n in range(5000)
    ]

    texts = list(ElementTree.fromstring(render_svg(steps)).itertext())

    assert {"map(<690>)", "map(<700>)", "map(<710>)", "1 lost"} < set(texts)
    assert texts[-1] == "4,960 more steps not drawn"
