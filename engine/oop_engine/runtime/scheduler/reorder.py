"""Randomizes the behavior that Spark leaves unspecified, and preserves all that it guarantees.

Each choice depends only on the seed and on the structure of the job, so a test gets the same
choices alone as in its suite, and a repeated action reads its input in the same order.
"""

import random
from collections.abc import Sequence

_RETRY_PROBABILITY = 0.25


def _create_rng(seed: int, *seed_components: object) -> random.Random:
    return random.Random(repr((seed, *seed_components)))


def choose_default_parallelism(seed: int, excluded_count: int) -> int:
    return _create_rng(seed).choice([count for count in range(1, 9) if count != excluded_count])


def permute_outputs[T](seed: int | None, items: Sequence[T], reader_index: int = 0) -> Sequence[T]:
    """Return the task outputs `items` in the order in which reader `reader_index` receives them.

    The order is unchanged if `seed` is `None`.
    """
    if seed is None:
        return items
    return _create_rng(seed, len(items), reader_index).sample(items, len(items))


def should_retry_task(seed: int, stage_name: str, partition: int) -> bool:
    return _create_rng(seed, stage_name, partition).random() < _RETRY_PROBABILITY
