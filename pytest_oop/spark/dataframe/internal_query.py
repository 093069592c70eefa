"""Runs the read-only queries with which we learn more about a user's action."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from oop_engine import scope
from oop_engine.capture.policy import Policy
from oop_engine.capture.task_messages import CaptureConfig
from oop_engine.executor.rpc_messages import RegisterTaskResponse
from pytest_oop.spark.dataframe.udf_calls import UdfCall, list_udf_calls, may_run_python
from pytest_oop.spark.internals.sessions import SparkOwner
from pytest_oop.spark.query.model import Query
from pytest_oop.spark.session.task_listener import MessageHandler, TaskAcceptor, TaskListener


def can_run_again(query: Query, extra_calls: Sequence[UdfCall] = ()) -> bool:
    """Return whether we may compute `query` and `extra_calls` once more.

    A Python function runs again only under pytest, and never one that is marked non-deterministic.
    """
    if not scope.get_settings().is_pytest_run:
        return not (extra_calls or may_run_python(query))
    calls = (*extra_calls, *(call for step in query.steps for call in list_udf_calls(step)))
    return all(call.is_deterministic for call in calls)


def accept_unobserved_task(policy: Policy) -> tuple[RegisterTaskResponse, MessageHandler]:
    """Return the config of a task that ignores the errors of `policy`, and a discarding handler."""
    errors = () if policy.should_drop_rows else policy.errors  # A null must not reach a cache.
    response = RegisterTaskResponse(CaptureConfig(Policy(errors), 0, should_search=False))
    return response, lambda message: None


@contextmanager
def run_unobserved(
    owner: SparkOwner, policy: Policy, accept_task: TaskAcceptor | None = None
) -> Iterator[str]:
    """Run the block's actions without counting or reporting them, and yield their jobs' tag.

    UDFs still ignore the errors that `policy` names, so that each step has the same input as in
    the user's action. `accept_task` replaces that config, and receives the tasks' messages.
    """
    accept_task = accept_task or (lambda _: accept_unobserved_task(policy))
    listener = TaskListener(owner, bool(policy.errors), accept_task)
    try:
        with scope.SparkCaptureScope(is_enabled=False), listener.tag_jobs():
            yield listener.tag
    finally:
        listener.close()
