"""The hooks by which an active scope configures and observes each action."""

from typing import TYPE_CHECKING

from oop_engine.scope import Scope

if TYPE_CHECKING:  # The plugin imports this module in every pytest run.
    from oop_engine.capture.task_messages import CaptureConfig
    from oop_engine.driver.action import Action
    from oop_engine.driver.failure_tracker import FailureTracker


class ActionListener(Scope):
    def override_capture_config(self, config: CaptureConfig) -> CaptureConfig:
        """Return the `config` that tasks get inside this scope."""
        return config

    def on_action_end(self, action: Action) -> None:
        """Handle an `action` that failed or ignored records."""

    def on_breakpoint_hits(self, breakpoint_tracker: FailureTracker) -> None:
        """Handle the records that reached breakpoints and watchpoints during an action."""
