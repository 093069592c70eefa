"""Filtering, rebuilding and diffing of saved stack frames."""

import inspect
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from oop_engine.capture import stack_frames
from oop_engine.capture.policy import Policy
from oop_engine.capture.stack_frames import SavedFrame
from oop_engine.introspection import Location
from oop_engine.replay.frame_builder import build_traceback_entry
from oop_engine.values.saved_value import SavedValue


def test_list_external_entries_omits_internal_frames():
    try:
        Policy.create_relaxed()
    except ValueError as error:
        all_entries = list(stack_frames.iter_traceback_entries(error.__traceback__))
        external_entries = stack_frames.list_external_entries(error.__traceback__)
    assert len(all_entries) == 2
    assert [entry.tb_frame for entry in external_entries] == [sys._getframe()]


def test_built_frame_has_saved_signature_location_and_variables():
    saved_frame = SavedFrame(
        Location("job.py", 14, "<lambda>"),
        first_line=9,
        parameters=(".0", "deleted", "*rest", "flag", "**options"),
    )
    variables = {".0": 1, "rest": (2,), "flag": 3, "options": {}, "local": 4}
    entry = build_traceback_entry(saved_frame, variables, {"LIMIT": 5})
    frame = entry.tb_frame
    assert stack_frames.get_entry_location(entry) == saved_frame.location
    assert frame.f_code.co_firstlineno == 9
    assert dict(frame.f_locals) == variables and frame.f_globals["LIMIT"] == 5
    assert inspect.getargs(frame.f_code) == ([".0", "deleted", "flag"], "rest", "options")
    assert stack_frames.get_code_parameters(frame.f_code) == saved_frame.parameters


def test_link_traceback_entries_preserves_order():
    entries = [
        build_traceback_entry(SavedFrame(Location("job.py", n, "f")), {}, {}) for n in (1, 2, 3)
    ]
    locations = stack_frames.get_traceback_locations(stack_frames.link_traceback_entries(entries))
    assert [location.line for location in locations] == [1, 2, 3]


saved_variables = st.dictionaries(
    st.sampled_from("abc"), st.builds(SavedValue, st.just("int"), st.binary(max_size=1))
)
saved_frames = st.builds(
    SavedFrame, st.just(Location("job.py", 1, "f")), locals=saved_variables, globals=saved_variables
)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.tuples(saved_frames, saved_frames), st.tuples(saved_frames, saved_frames))
def test_applying_stack_diff_to_base_returns_other_stack(base, other):
    other = tuple(
        b._replace(locals=o.locals, globals=o.globals) for b, o in zip(base, other, strict=True)
    )
    assert stack_frames.apply_stack_changes(base, stack_frames.diff_stacks(base, other)) == other
    assert stack_frames.diff_stacks(base, base) == ()
