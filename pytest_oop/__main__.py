"""`python -m pytest_oop` is the `pytest-oop` command."""

from pytest_oop.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
