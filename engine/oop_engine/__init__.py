"""The part of pytest-oop that runs jobs. Import public names from `pytest_oop`.

PYTEST_DONT_REWRITE
"""
