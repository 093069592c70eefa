"""Stubs `sc._jvm`, `sc._jsc` and `sc._gateway` for the setup calls that suites make on them."""

import re
from typing import Any

from oop_engine.api.conf import SparkConf
from oop_engine.api.unsupported import raise_unsupported

_NO_OP_CALL_PATTERN = re.compile(
    r"log4j|slf4j|System\.(clear|set)Property|hadoopConfiguration(\.set\w*)?$"
    r"|_gateway\.(shutdown|close|proc)"
)


class JavaStub:
    """A Java object that accepts logging and configuration calls, and rejects all others."""

    def __init__(self, attribute_path: str, conf: SparkConf | None = None) -> None:
        self._attribute_path = attribute_path
        self._conf = conf

    def __getattr__(self, name: str) -> JavaStub:
        if name.startswith("__"):
            raise AttributeError(name)
        return JavaStub(f"{self._attribute_path}.{name}", self._conf)

    def __call__(self, *args: Any) -> JavaStub:
        if not _NO_OP_CALL_PATTERN.search(self._attribute_path):
            raise_unsupported(self._attribute_path)
        if self._conf is not None and "hadoopConfiguration.set" in self._attribute_path:
            self._conf.set(f"spark.hadoop.{args[0]}", args[1])
        return self


class JavaStubDescriptor:
    """A `JavaStub` on an instance, and None on the class, where PySpark checks for a JVM."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> JavaStub | None:
        return None if instance is None else JavaStub(self._name)
