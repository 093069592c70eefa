"""Explains why a relaxed policy did not apply to a group of failures."""

from oop_engine.capture.operators import OperatorKind
from oop_engine.capture.output_buffer import has_emitted_output
from oop_engine.capture.policy import Policy
from oop_engine.driver.failures import Group

NOT_IGNORED_PREFIX = "not ignored: "
"""A backend that knows the reason adds a hint with this prefix to its failures."""


def add_ignore_hint(group: Group, policy: Policy) -> None:
    """Add to the failed `group` a hint that says why `policy` did not ignore it."""
    hints = group.details.hints
    if not any(hint.startswith(NOT_IGNORED_PREFIX) for hint in hints):
        hint = NOT_IGNORED_PREFIX + _find_reason(group, policy)
        group.details = group.details._replace(hints=(*hints, hint))


def _find_reason(group: Group, policy: Policy) -> str:
    operator, error_type = group.snapshots[0].operator, type(group.error)
    if operator.kind == OperatorKind.QUERY:
        return "no failing row was identified"
    if operator.kind in OperatorKind.PER_PARTITION_KINDS:
        return f"{operator.name} takes a whole partition, so no single record is at fault"
    if operator.kind == OperatorKind.PARTITION_BY_KEY:
        return f"{operator.name} assigns records to partitions, which cannot omit any"
    if operator.kind not in OperatorKind.PER_RECORD_KINDS:
        return f"{operator.name} takes several records at once, so no single record is at fault"
    if operator.is_builtin:
        return f"{operator.name} is not a function of yours that takes a single record"
    if not issubclass(error_type, policy.errors):
        names = ", ".join(allowed_type.__name__ for allowed_type in policy.errors)
        return f"{error_type.__name__} does not match errors=({names})"
    if not policy.can_ignore(error_type):
        return f"{error_type.__name__} is never ignored"
    if has_emitted_output(group.error):
        return "some outputs of the record were already emitted"
    return f"the backend cannot skip a single record in {operator.name}"
