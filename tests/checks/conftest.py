import pytest


@pytest.fixture(
    params=[
        "local",
        pytest.param("spark", marks=[pytest.mark.spark, pytest.mark.xdist_group("spark")]),
    ]
)
def sc(request, oop):
    """Return a context for the backend in `request.param`, with the harness open."""
    if request.param == "spark":
        return request.getfixturevalue("spark").sparkContext
    return request.getfixturevalue("oop_sc")
