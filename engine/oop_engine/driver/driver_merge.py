"""Runs the final merge of `reduce`, `fold` and `aggregate` on the driver, capturing failures."""

import copy
from typing import NoReturn

from oop_engine.capture.error_handler import CombinerError
from oop_engine.capture.failure_collector import convert_operator_error
from oop_engine.capture.input_reader import InputReader, PartitionKey, RecordBatch
from oop_engine.capture.operator_chain import OperatorChain
from oop_engine.capture.operators import Operator
from oop_engine.capture.task_messages import TaskMetrics
from oop_engine.capture.task_recorder import TaskRecorder
from oop_engine.driver.action import Action, ResumeRequest
from oop_engine.driver.driver_failures import DriverFailure, build_failure_batch
from oop_engine.driver.task_report import TaskReport
from oop_engine.lineage import DRIVER_PARTITION, Step
from oop_engine.values.arguments import MISSING


def fold_on_driver[T](action: Action, operator: Operator, values: list[T]) -> list[T]:
    """Fold `values` with `operator`. Return a list of the result, or [] if there is none."""
    while True:
        try:
            if action.pause_handler is None:
                return _run_fold(action, operator, values)
            # Fold copies, because a resumed job needs the unmodified values.
            parameter, copies = copy.deepcopy((operator.parameter, values))
            return _run_fold(action, operator._replace(parameter=parameter), copies)
        except ResumeRequest:
            action.prepare_resume(should_rerun_all=False)


def _run_fold[T](action: Action, operator: Operator, values: list[T]) -> list[T]:
    recorder = TaskRecorder(action.config._replace(watchpoints=()), action.add_failure_batch)
    reader = InputReader([RecordBatch(PartitionKey(operator.id, DRIVER_PARTITION), values)])
    result = recorder.run_task(
        lambda: list(OperatorChain([operator], [DRIVER_PARTITION], reader, recorder).records)
    )
    if result is not MISSING:
        return result
    assert recorder.pending_failure is not None
    _raise_driver_failure(action, operator, recorder.metrics, recorder.pending_failure.raised_error)


def fail_on_driver(action: Action, combiner_error: CombinerError) -> NoReturn:
    """Fail `action` with `combiner_error`, which was raised in PySpark's own final merge."""
    operator = combiner_error.operator
    error, raised_error = convert_operator_error(operator, DRIVER_PARTITION, combiner_error.error)
    failure = DriverFailure(combiner_error.operands)
    action.add_failure_batch(build_failure_batch(operator, error, [failure]))
    _raise_driver_failure(action, operator, TaskMetrics({}, has_failed=True), raised_error)


def _raise_driver_failure(
    action: Action, operator: Operator, metrics: TaskMetrics, user_error: BaseException
) -> NoReturn:
    if operator.id != action.lineage.id:
        action.lineage = Step(operator.id, operator.name, (action.lineage,))
    action.reread_input = None
    action.add_task_report(TaskReport.from_task(metrics, (), ()))
    # On the driver PySpark raises the user's exception, so the error gets that type too.
    action.enforce_policy(user_error if isinstance(user_error, Exception) else None)
    raise AssertionError("enforce_policy() returned for a failed action")
