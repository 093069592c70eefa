"""Lays out a pipeline's steps from top to bottom, and draws them as SVG."""

from collections import deque
from collections.abc import Iterator, Sequence
from html import escape
from itertools import pairwise
from typing import NamedTuple

from oop_engine.capture.operators import OperatorKind
from oop_engine.lineage import StepMetrics
from oop_engine.text_format import escape_text, format_count, truncate_text

MAX_STEPS = 40
"""A loop can create thousands of steps. Those nearest to a step that ignored records are drawn."""

NODE_WIDTH, NODE_HEIGHT = 264, 46
_NODE_GAP, _ROW_HEIGHT, _EDGE_WIDTH, _MARGIN = 16, 66, 12, 2
_MAX_NAME_LENGTH = 30
_ONE_TO_ONE_KINDS = (OperatorKind.MAP, OperatorKind.MAP_VALUES, OperatorKind.KEY_BY)

STYLE = """
.graph rect { fill: var(--card, #fff); stroke: var(--edge, #777); }
.graph path { fill: none; stroke: var(--edge, #777); stroke-width: 1.5; }
.graph text { fill: var(--muted, #555); font: 11.5px system-ui, sans-serif; }
.graph .name { fill: var(--text, #000); font: 600 13px ui-monospace, monospace; }
.graph .lossy rect { fill: var(--wash, #fee); stroke: var(--tone, #b00); stroke-width: 2; }
.graph .lost { fill: var(--tone, #b00); font-weight: 700; }
"""
"""The CSS for a page that embeds the SVG. The page may define the variables."""


class Point(NamedTuple):
    x: int
    y: int


class GraphNode(NamedTuple):
    step: StepMetrics
    output_count: int | None
    top: Point
    """The midpoint of the node's top border."""


class GraphLayout(NamedTuple):
    nodes: list[GraphNode]
    edges: list[list[Point]]
    """The points of each edge, from the parent's bottom through any rows between to the child's
    top.
    """
    width: int
    height: int
    omitted_count: int


def infer_output_counts(steps: Sequence[StepMetrics]) -> dict[int, int]:
    """Return output counts by step id where they can be inferred. Only inputs are measured."""
    counts: dict[int, int] = {}
    for step in steps:
        if step.input_count is not None and len(step.parent_ids) == 1:
            counts[step.parent_ids[0]] = max(step.input_count, counts.get(step.parent_ids[0], 0))
        if step.input_count is not None and step.kind in _ONE_TO_ONE_KINDS:
            counts[step.id] = max(step.input_count - step.ignored_count, 0)
    return counts


def compute_layout(steps: Sequence[StepMetrics]) -> GraphLayout:
    """Position each of `steps` below its parents, which precede it. No edge crosses a node."""
    output_counts, visible_steps = infer_output_counts(steps), _select_visible_steps(steps)
    rows = _assign_rows(visible_steps)
    nodes: dict[int, GraphNode] = {}
    edges = {
        (parent, step.id): list[Point]() for step in visible_steps for parent in step.parent_ids
    }
    right = 0
    for row in range(max(rows.values(), default=-1) + 1):
        y = _MARGIN + row * _ROW_HEIGHT
        # The nodes in this row and the edges that pass through it, each with its preferred x.
        slots: list[tuple[float, StepMetrics | tuple[int, int]]] = []
        for step in visible_steps:
            if rows[step.id] == row:
                parent_xs = [edges[parent, step.id][-1].x for parent in step.parent_ids]
                slots.append((sum(parent_xs) / len(parent_xs) if parent_xs else right, step))
        slots += [(edges[e][-1].x, e) for e in edges if rows[e[0]] < row < rows[e[1]]]
        cursor = _MARGIN
        for preferred_x, slot in sorted(slots, key=lambda pair: pair[0]):
            half_width = (NODE_WIDTH if isinstance(slot, StepMetrics) else _EDGE_WIDTH) // 2
            is_source = isinstance(slot, StepMetrics) and not slot.parent_ids
            min_x = cursor + half_width
            top = Point(min_x if is_source else max(min_x, round(preferred_x)), y)
            cursor = top.x + half_width + _NODE_GAP
            bottom = Point(top.x, y + NODE_HEIGHT)
            if isinstance(slot, StepMetrics):
                nodes[slot.id] = GraphNode(slot, output_counts.get(slot.id), top)
                for (parent, child), points in edges.items():
                    points += [top] if child == slot.id else [bottom] if parent == slot.id else []
            else:
                edges[slot] += [top, bottom]
        right = max(right, cursor - _NODE_GAP)
    height = max((node.top.y + NODE_HEIGHT for node in nodes.values()), default=0)
    width, omitted_count = right + _MARGIN, len(steps) - len(visible_steps)
    return GraphLayout([*nodes.values()], [*edges.values()], width, height + _MARGIN, omitted_count)


def _select_visible_steps(steps: Sequence[StepMetrics]) -> list[StepMetrics]:
    neighbours: dict[int, list[int]] = {step.id: [] for step in steps}
    for step in steps:
        for parent in step.parent_ids:
            neighbours[step.id].append(parent)
            neighbours[parent].append(step.id)
    pending = deque(
        [step.id for step in steps if step.ignored_count] or [step.id for step in steps[-1:]]
    )
    visible_ids = set(neighbours) if len(steps) <= MAX_STEPS else set()
    while pending and len(visible_ids) < MAX_STEPS:
        if (step_id := pending.popleft()) not in visible_ids:
            visible_ids.add(step_id)
            pending += neighbours[step_id]
    return [
        step._replace(
            parent_ids=tuple(p for p in dict.fromkeys(step.parent_ids) if p in visible_ids)
        )
        for step in steps
        if step.id in visible_ids
    ]


def _assign_rows(steps: Sequence[StepMetrics]) -> dict[int, int]:
    rows: dict[int, int] = {}
    for step in steps:
        rows[step.id] = max((rows[parent] + 1 for parent in step.parent_ids), default=0)
    return rows


def render_svg(steps: Sequence[StepMetrics]) -> str:
    """Return an escaped `<svg>` element for `steps`. The embedding page must include `STYLE`."""
    layout = compute_layout(steps)
    height = layout.height + (22 if layout.omitted_count else 0)
    elements = [*map(_render_edge, layout.edges), *map(_render_node, layout.nodes)]
    if layout.omitted_count:
        omitted_text = format_count(layout.omitted_count, "more step")
        elements.append(f'<text x="{_MARGIN}" y="{height - 5}">{omitted_text} not drawn</text>')
    return (
        f'<svg class="graph" role="list" aria-label="Pipeline" width="{layout.width}" '
        f'height="{height}" viewBox="0 0 {layout.width} {height}">{"".join(elements)}</svg>'
    )


def _render_edge(points: list[Point]) -> str:
    curves = "".join(
        f"C{a.x} {(a.y + b.y) // 2} {b.x} {(a.y + b.y) // 2 - 6} {b.x} {b.y}"
        for a, b in pairwise(points)
    )
    return f'<path d="M{points[0].x} {points[0].y}{curves}m-4 -6l4 6l4 -6"/>'


def _render_node(node: GraphNode) -> str:
    name = escape_text(truncate_text(node.step.name, 300))
    counts = " · ".join(_format_counts(node))
    class_attribute = ' class="lossy"' if node.step.ignored_count else ""
    left = node.top.x - NODE_WIDTH // 2
    label = escape(truncate_text(name, _MAX_NAME_LENGTH))
    return (
        f'<g role="listitem"{class_attribute} transform="translate({left} {node.top.y})">'
        f'<title>{escape(name)}</title><rect width="{NODE_WIDTH}" height="{NODE_HEIGHT}" rx="6"/>'
        f'<text class="name" x="12" y="{19 if counts else 28}">{label}</text>'
        f'<text x="12" y="36">{counts}</text></g>'
    )


def _format_counts(node: GraphNode) -> Iterator[str]:
    if node.step.input_count is not None:
        yield f"{node.step.input_count:,} in"
    if node.output_count is not None:
        yield f"{node.output_count:,} out"
    if node.step.ignored_count:
        yield f'<tspan class="lost">{node.step.ignored_count:,} lost</tspan>'
