"""Stubs for the members of PySpark's API that require the JVM."""

from collections.abc import Callable
from typing import Any, NoReturn

from oop_engine.errors import Unsupported, create_uninitialized_error


def raise_unsupported(feature: str, extra_base: type[Exception] | None = None) -> NoReturn:
    """Raise `Unsupported` for `feature`, as an instance of `extra_base` too if that is given."""
    error = create_uninitialized_error(Unsupported, extra_base)
    error.args = (
        f"{feature} is not supported on the embedded engine; run on real Spark with "
        "--oop-backend=spark (and without --oop-no-jvm)",
    )
    raise error


class JvmOnlyMethod:
    """A method that raises `Unsupported` with its own name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Callable[..., NoReturn]:
        def reject_call(*args: object, **kwargs: object) -> NoReturn:
            raise_unsupported(f"{owner.__name__}.{self._name}")

        return reject_call


class JvmOnlyAttribute:
    """An unsupported private attribute, such as `_jrdd`, that third-party libraries access."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        # Also an `AttributeError`, so that `hasattr` returns False instead of raising.
        raise_unsupported(f"{owner.__name__}.{self._name}", AttributeError)
