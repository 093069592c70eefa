"""The tests that `make demo` runs. `test_totals` fails intentionally."""

from pathlib import Path

import pytest

from oop_samples import poll


@pytest.fixture(scope="module")
def votes():
    Path("oop-artifacts").mkdir(exist_ok=True)
    return poll.write_votes(Path("oop-artifacts", "votes.txt")).path


def test_totals(oop_sc, votes):
    totals = poll.count_votes(oop_sc, votes)
    assert sum(totals.values()) == 200_000


def test_totals_without_the_bad_votes(oop, oop_sc, votes):
    with oop.ignore(max_fraction=0.01) as ignored:
        totals = poll.count_votes(oop_sc, votes)
    assert ignored.count == 3
    assert sum(totals.values()) == 200_000 - 3
