"""The failure policy: fail the job, or ignore failures within limits."""

import pickle
from fractions import Fraction
from numbers import Integral, Real
from typing import NamedTuple

from oop_engine.errors import OopError

type ErrorTypes = type[BaseException] | tuple[type[BaseException], ...]

_NON_IGNORABLE_ERRORS = (MemoryError, pickle.PickleError, OopError)


def validate_error_types(
    errors: ErrorTypes, parameter_name: str
) -> tuple[type[BaseException], ...]:
    """Return `errors` as a tuple. Raise `TypeError` unless it is one or more exception classes."""
    types = errors if isinstance(errors, tuple) else (errors,)
    if not types or not all(isinstance(t, type) and issubclass(t, BaseException) for t in types):
        raise TypeError(
            f"{parameter_name} must be an exception class or a tuple of them, got {errors!r}"
        )
    return types


class ExceededLimit(NamedTuple):
    description: str
    is_count: bool


class Policy(NamedTuple):
    """The errors to ignore, and the limits. The default is strict: it ignores nothing."""

    errors: tuple[type[BaseException], ...] = ()
    max_fraction: Fraction | None = None
    max_count: int | None = None
    should_drop_rows: bool = False
    """Whether a DataFrame row that fails is dropped, instead of getting a null."""

    @classmethod
    def create_relaxed(
        cls,
        max_fraction: float | Fraction | None = None,
        max_count: int | None = None,
        errors: ErrorTypes = Exception,
        drop_rows: bool = False,
    ) -> Policy:
        if max_fraction is None and max_count is None:
            raise ValueError("ignore needs a limit: give max_fraction, max_count or both")
        if max_count is not None and not (_is_number(Integral, max_count) and max_count >= 0):
            raise ValueError(f"max_count must be a non-negative integer, got {max_count!r}")
        if max_fraction is None:
            return cls(validate_error_types(errors, "errors"), None, max_count, drop_rows)
        if not (_is_number(Real, max_fraction) and 0 <= max_fraction <= 1):
            raise ValueError(
                f"max_fraction must be between 0 and 1 (0.01 is 1%), got {max_fraction!r}"
            )
        error_types = validate_error_types(errors, "errors")
        return cls(error_types, _convert_to_fraction(max_fraction), max_count, drop_rows)

    @classmethod
    def parse_limit(cls, limit: str) -> Policy:
        """Return the policy for a command-line `limit` such as `1%` or `25`."""
        try:
            if limit.endswith("%"):
                return cls.create_relaxed(max_fraction=Fraction(limit[:-1]) / 100)
            return cls.create_relaxed(max_count=int(limit))
        except ValueError, ZeroDivisionError:
            raise ValueError(
                f"the limit must be a percentage (0% to 100%) or a count such as 25, got {limit!r}"
            ) from None

    def can_ignore(self, error_type: type[BaseException]) -> bool:
        return (
            issubclass(error_type, self.errors)
            and issubclass(error_type, Exception)
            and not issubclass(error_type, _NON_IGNORABLE_ERRORS)
        )

    def find_exceeded_limit(self, ignored_count: int, fraction: Fraction) -> ExceededLimit | None:
        """Return the limit that `ignored_count` or `fraction` exceeds. Limits are inclusive."""
        if self.max_count is not None and ignored_count > self.max_count:
            return ExceededLimit(f"max_count={self.max_count}", is_count=True)
        if self.max_fraction is not None and fraction > self.max_fraction:
            return ExceededLimit(f"max_fraction={float(self.max_fraction):g}", is_count=False)
        return None


def _is_number(number_type: type, number: object) -> bool:
    return isinstance(number, number_type) and not isinstance(number, bool)


def _convert_to_fraction(number: float | Fraction) -> Fraction:
    """Return the fraction that `number` approximates.

    The floats `0.3` and `1 / 3` are slightly less than 3/10 and 1/3, but as limits they must allow
    exactly those fractions.
    """
    if isinstance(number, Fraction):
        return number
    approximation = Fraction(float(number)).limit_denominator(10**7)
    return approximation if float(approximation) == number else Fraction(str(number))
