"""Which threads a scope governs."""

import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from oop_engine import scope
from oop_engine.driver.policy_scope import PolicyScope
from pytest_oop import Context, Harness, IgnoreLimitExceeded, JobFailed


@pytest.fixture
def call_in_thread():
    """A function that calls its argument in one other thread, the same for the whole test."""
    with ThreadPoolExecutor(1) as executor:
        yield lambda function, *args: executor.submit(function, *args).result()


def test_each_thread_is_held_to_its_own_limit(oop, oop_sc):
    barrier = threading.Barrier(2, timeout=60)

    def count_numbers(max_count):
        with oop.ignore(max_count=max_count) as ignored:
            barrier.wait()
            try:
                return oop_sc.parallelize("1xyz").map(int).count(), ignored.count
            finally:
                barrier.wait()

    with ThreadPoolExecutor(2) as executor:
        exceeding, passing = executor.submit(count_numbers, 1), executor.submit(count_numbers, 3)
    assert isinstance(exceeding.exception(), IgnoreLimitExceeded)
    assert passing.result() == (1, 3)


def test_block_of_other_thread_does_not_govern_test_thread(oop, oop_sc, call_in_thread):
    with ExitStack() as stack:
        call_in_thread(stack.enter_context, oop.ignore(max_count=9))
        with pytest.raises(JobFailed):
            oop_sc.parallelize("1x").map(int).count()
    assert call_in_thread(scope.get_innermost_scope, PolicyScope) is None


def test_own_block_wins_over_later_block_of_test_thread(oop, call_in_thread):
    def get_max_count():
        return scope.get_innermost_scope(PolicyScope).policy.max_count

    with ExitStack() as stack:
        call_in_thread(stack.enter_context, oop.ignore(max_count=1))
        with oop.ignore(max_count=9):
            assert (call_in_thread(get_max_count), get_max_count()) == (1, 9)
            stack.close()
            assert call_in_thread(get_max_count) == 9


def test_block_shared_by_two_threads_stays_open_until_each_exits(oop, call_in_thread):
    block = oop.ignore(max_count=1)
    with block:
        call_in_thread(block.__enter__)
        call_in_thread(block.__exit__)
        assert scope.get_innermost_scope(PolicyScope) is not None
    assert call_in_thread(scope.get_innermost_scope, PolicyScope) is None


def test_disabling_spark_capture_does_not_affect_other_threads(oop, call_in_thread):
    with scope.SparkCaptureScope(is_enabled=False):
        assert not scope.get_settings().should_capture_spark
        assert call_in_thread(scope.get_settings).should_capture_spark


def test_harness_of_other_thread_inherits_pytest_and_does_not_govern_it(call_in_thread):
    with ExitStack() as stack:
        call_in_thread(stack.enter_context, Harness(window=3))
        thread_settings = call_in_thread(scope.get_settings)
        assert (thread_settings.window_size, thread_settings.is_pytest_run) == (3, True)
        assert scope.get_settings().window_size == 20
        call_in_thread(stack.close)


def test_context_of_other_thread_is_active_everywhere(call_in_thread):
    with call_in_thread(Context, "local[1]") as context:
        total = context.accumulator(0)
        context.range(3).foreach(total.add)
        assert total.value == 3


def test_thread_without_harness_follows_only_an_unambiguous_one(project):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        from oop_engine import scope
        from oop_engine.driver.policy_scope import PolicyScope
        from pytest_oop import Harness

        def print_state():
            limits = [block.policy.max_count for block in scope.list_scopes(PolicyScope)]
            print(limits, *scope.get_settings().redaction_rules)

        first, second, third = (ThreadPoolExecutor(1) for _ in range(3))
        first.submit(Harness(ignore="1", redact="a").__enter__).result()
        third.submit(print_state).result()
        second.submit(Harness(ignore="2", redact="b").__enter__).result()
        for executor in (first, second, third):
            executor.submit(print_state).result()
    """
    result = project.runpython_c(textwrap.dedent(script))
    assert result.outlines == ["[1] a", "[1] a", "[2] b", "[] a b"]
