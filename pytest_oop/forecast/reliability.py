"""The reliability of a pool whose workers fail independently, at a constant rate."""

import math
from bisect import bisect_left
from dataclasses import dataclass

from pytest_oop.forecast.errors import CannotForecast
from pytest_oop.forecast.scenario import MAX_WORKERS, check_count, check_quantity


@dataclass(frozen=True)
class Reliability:
    """One worker's mean times to failure and to repair, in any unit that all times share."""

    mttf: float
    mttr: float = 0

    def __post_init__(self) -> None:
        check_quantity("mttf", self.mttf)
        if self.mttr:
            check_quantity("mttr", self.mttr)

    @property
    def availability(self) -> float:
        """The fraction of the time that a worker is up."""
        return self.mttf / (self.mttf + self.mttr)

    def survival(self, workers: int, mission: float) -> float:
        """Return the probability that at least one of `workers` lasts `mission`, unrepaired."""
        check_count("workers", workers, MAX_WORKERS)
        check_quantity("mission", mission)
        return 1 - (-math.expm1(-mission / self.mttf)) ** workers

    def workers_for(self, chance: float, mission: float) -> int:
        """Return the smallest worker count whose `survival` of `mission` is at least `chance`."""
        check_probability(chance)
        pool_sizes = range(1, MAX_WORKERS + 1)
        index = bisect_left(pool_sizes, chance, key=lambda workers: self.survival(workers, mission))
        if index == len(pool_sizes):
            raise CannotForecast(
                f"not even {MAX_WORKERS:,} workers last mission={mission:g} with chance={chance:g}"
            )
        return pool_sizes[index]

    def pool_mttf(self, workers: int) -> float:
        """Return the mean time until all `workers` have failed, without repairs."""
        check_count("workers", workers, MAX_WORKERS)
        return self.mttf * math.fsum(1 / survivor_count for survivor_count in range(1, workers + 1))


def check_probability(probability: float) -> None:
    if not 0 < probability < 1:
        raise CannotForecast(f"the chance must be above 0 and below 1, not {probability!r}")
