"""The messages that executors and the driver exchange, and the job tag that names an action."""

import re
from typing import NamedTuple

from oop_engine.capture.task_messages import CaptureConfig
from oop_engine.introspection import Location
from oop_engine.shared_key import SharedKey

ACTION_TAG_PROPERTY = "spark.oop.action"

ACTION_TAG_PATTERN = re.compile(r"oop-action-(\d+)(-relaxed)?")


def format_action_tag(action_id: int, is_relaxed: bool) -> str:
    return f"oop-action-{action_id}{'-relaxed' if is_relaxed else ''}"


class DriverAddress(NamedTuple):
    """The address of the driver endpoint, and the key that authenticates both sides."""

    host: str
    port: int
    shared_key: SharedKey
    can_decrypt: bool
    """Whether the driver has `cryptography`, which an encrypted error payload requires."""
    sender_action_id: int = 0
    """On Sail, the action that pickled the function. It has ended if a view or a name holds it."""


class UdfKey(NamedTuple):
    """Identifies a UDF without an id, so that equal UDFs have equal pickles for Spark."""

    name: str
    location: Location | None
    digest: int = 0
    """A checksum that distinguishes the closures of one function."""


class RegisterTask(NamedTuple):
    """The first message of a task's connection."""

    action_id: int | None
    """None on Sail, whose tasks have no task context."""
    operator_key: int | UdfKey
    """The key of a UDF, or the id of the last operator of an RDD's chain."""
    partition: int
    stage_id: int
    attempt_id: int
    """Unique across all attempts of all tasks."""
    sender_action_id: int = 0
    """That of the `DriverAddress`, for a task that has no `action_id`."""


class RegisterTaskResponse(NamedTuple):
    """The driver's reply to `RegisterTask`."""

    config: CaptureConfig
    operator_id: int = 0
    """The step id that the driver assigned to the UDF."""
    call_site: Location = Location("", 0, "")
    """The location of the user's call of the action."""
    should_stop: bool = False
    """Whether the action has already violated its policy."""
