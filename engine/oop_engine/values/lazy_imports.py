"""Pickles an unresolved `lazy import` of Python 3.15, so that it stays lazy for the reader."""

import gc
import sys

from oop_engine.introspection import LAZY_IMPORT_TYPE, is_lazy_import
from oop_engine.values.placeholders import Placeholder


def reduce_lazy_import(lazy_import: object) -> tuple[object, ...]:
    """Return a reduction that recreates `lazy_import` from import statements.

    The object has no attributes: its repr has the dotted name, and a `from` import refers to the
    lazy import of its module.
    """
    name = repr(lazy_import).split("'")[1]
    if any(map(is_lazy_import, gc.get_referents(lazy_import))):
        module, _, attribute = name.rpartition(".")
        return _create_lazy_import, ([f"from {module} import {attribute}"],)
    # `lazy import a.b` and `lazy import a.c` share the one variable `a`.
    prefix = name.partition(".")[0] + "."
    siblings = sorted(other for other in vars(sys)["lazy_modules"] if other.startswith(prefix))
    return _create_lazy_import, ([f"import {module}" for module in (*siblings, name)],)


def _create_lazy_import(statements: list[str]) -> object:
    """Run the import `statements`, which bind one name. Python 3.14 imports at once."""
    variables: dict[str, object] = {}
    if LAZY_IMPORT_TYPE is None:
        try:
            exec(statements[-1], variables)
        except ImportError as error:  # The code may never use it.
            return Placeholder("module", str(error))
    else:
        exec("\n".join(f"lazy {statement}" for statement in statements), variables)
    return variables.popitem()[1]
