"""Attaches a probe to each aggregation that user code calls, on any backend's RDD class."""

import sys
from collections.abc import Callable
from functools import wraps

from oop_engine import scope
from oop_engine.api.rdd import RDD
from oop_engine.introspection import (
    get_signature,
    is_backend_frame,
)
from oop_engine.monkeypatch import PatchStack
from oop_engine.probes.aggregation_methods import AGGREGATION_METHODS
from pytest_oop.checks.aggregations.probe import AggregationProbe
from pytest_oop.checks.isolated_scope import IsolatedPolicyScope


class AggregationInterceptor:
    """Intercepts attribute lookup on RDDs and passes each new probe to `on_probe`.

    It does not replace the methods, because a backend patches and restores those at other times.
    Intercepting the lookup keeps the probe outermost, so it receives the unwrapped functions.
    """

    def __init__(self, on_probe: Callable[[AggregationProbe], None]) -> None:
        self.is_paused = False
        self._on_probe = on_probe

    def install_patches(self, patches: PatchStack) -> None:
        def __getattribute__(rdd: RDD[object], name: str) -> object:
            attribute = object.__getattribute__(rdd, name)
            if (
                name not in AGGREGATION_METHODS
                or self.is_paused
                or scope.list_scopes(IsolatedPolicyScope)
            ):
                return attribute
            caller_frame = sys._getframe(1)
            if is_backend_frame(caller_frame):
                return attribute
            return self._wrap_with_probe(rdd, name)

        def patch_rdd_class(rdd_class: type) -> None:
            patches.set_attribute(rdd_class, "__getattribute__", __getattribute__)

        patch_rdd_class(RDD)
        # The Spark Connect client package has no RDD class.
        patches.patch_on_import(
            "pyspark", lambda pyspark: patch_rdd_class(getattr(pyspark, "RDD", RDD))
        )

    def _wrap_with_probe(self, rdd: RDD[object], method_name: str) -> Callable[..., object]:
        original_method = getattr(rdd, method_name)

        @wraps(original_method)
        def call_with_probe(*args: object, **kwargs: object) -> object:
            try:
                signature = get_signature(getattr(RDD, method_name))
                bound_arguments = signature.bind(rdd, *args, **kwargs)
            except TypeError:
                bound_arguments = None  # The original method raises a more precise error.
            if bound_arguments is None:
                return original_method(*args, **kwargs)
            probe = AggregationProbe(rdd, method_name, bound_arguments.args[1:], sys._getframe(1))
            result = getattr(probe.sampled_rdd, method_name)(*args, **kwargs)
            self._on_probe(probe)
            return result

        return call_with_probe
