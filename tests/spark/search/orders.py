"""A small table in which each of a few rows has one kind of bad value."""

import pyarrow as pa


def create_orders(session):
    """Rows 2 and 6 have no numeric `price`, row 3 has no ISO `day`, and row 5 has no `qty`."""
    table = pa.table(
        {
            "id": range(8),
            "price": ["1", "2", "n/a", "4", "5", "6", "", "8"],
            "qty": [1, 2, 1, 2, 1, 0, 1, 2],
            "day": [*["2026-03-01"] * 3, "31/02/2026", *["2026-03-02"] * 4],
        }
    )
    # Spark evaluates a projection of a local relation while it plans, before it prunes columns.
    return session.createDataFrame(table).coalesce(1)
