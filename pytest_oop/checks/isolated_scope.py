"""A scope for rerunning a pipeline without counting or reporting its ignored records again."""

from oop_engine import scope
from oop_engine.capture.policy import Policy
from oop_engine.driver.policy_scope import PolicyScope


class IsolatedPolicyScope(PolicyScope):
    """Applies the enclosing policy with a separate failure tracker, which is then discarded."""

    is_failure_expected = True
    should_report = False

    def __init__(self) -> None:
        enclosing_scope = scope.get_innermost_scope(PolicyScope)
        super().__init__(enclosing_scope.policy if enclosing_scope else Policy())
