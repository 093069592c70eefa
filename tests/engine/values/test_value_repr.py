"""`format_repr` agrees with `repr`, and formats only what it returns."""

import collections
import dataclasses
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oop_engine.values.saved_value import get_error_message
from oop_engine.values.value_repr import format_repr
from pytest_oop import JobFailed

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    content: object


class Wrapper:
    def __init__(self, content):
        self.content = content

    def __repr__(self):
        return f"Wrapper of {self.content!r}"


def build_complete_graph(node_count=30):
    """Return a dict whose builtin repr has about `node_count` factorial items."""
    nodes = [{"id": index} for index in range(node_count)]
    for node in nodes:
        node["peers"] = [peer for peer in nodes if peer is not node]
    return nodes[0]


VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text("ab\n é") | st.binary(max_size=0),
    lambda items: (
        st.lists(items)
        | st.lists(items).map(tuple)
        | st.lists(items).map(collections.deque)
        | st.dictionaries(st.text("ab"), items)
        | st.builds(Pair, items, items)
        | st.builds(Box, items)
    ),
    max_leaves=10,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(VALUES, st.integers(4, 80))
def test_result_is_truncated_builtin_repr(value, max_length):
    text = repr(value)
    expected = text if len(text) <= max_length else text[: max_length - 3] + "..."
    assert format_repr(value, max_length) == expected


@pytest.mark.parametrize(
    ("wrap", "prefix"),
    [
        (lambda graph: graph, ""),
        (lambda graph: (graph,), "("),
        (Box, "Box(content="),
        (Wrapper, "Wrapper(content="),
        (lambda graph: Pair(1, graph), "Pair(left=1, right="),
        (lambda graph: types.SimpleNamespace(a=graph), "SimpleNamespace(a="),
        (lambda graph: collections.deque([graph]), "deque(["),
        (collections.OrderedDict, "OrderedDict("),
    ],
)
def test_graph_with_exponential_repr_is_truncated(wrap, prefix):
    text = format_repr(wrap(build_complete_graph()), 200)
    assert text.startswith(prefix + "{'id': 0, 'peers': [{'id': 1, 'peers': [{")
    assert len(text) == 200


def test_items_beyond_max_length_are_not_formatted():
    formatted_items = []

    class Item:
        def __repr__(self):
            formatted_items.append(self)
            return "item"

    assert format_repr(Box([Item() for _ in range(10_000)]), 27) == "Box(content=[item, item,..."
    assert len(formatted_items) == 3


def test_large_object_keeps_its_own_repr():
    class Model(Wrapper):
        def __repr__(self):
            return f"<Model of {len(self.content)} weights>"

    assert format_repr(Model([0.0] * 10_000)) == "<Model of 10000 weights>"


def test_addresses_set_order_and_errors_are_normalized():
    value = [object(), {"b", "c", "a"}, 10**5000]
    expected = "[<object object>, {'a', 'b', 'c'}, <int whose repr raised ValueError>]"
    assert format_repr(value) == expected


@pytest.mark.parametrize("arguments", [(), ("a",), (1,), ("a", [2]), (None,), (b"a",), ((),)])
@pytest.mark.parametrize("error_type", [ValueError, KeyError])
def test_error_message_equals_str(error_type, arguments):
    assert get_error_message(error_type(*arguments)) == str(error_type(*arguments))


def test_job_reports_record_with_exponential_repr(oop_sc):
    def reject_record(record):
        raise ValueError(record)

    with pytest.raises(JobFailed, match=r"ValueError: \{'id': 0, 'peers': \[\{'id': 1"):
        oop_sc.parallelize([build_complete_graph()]).map(reject_record).collect()
