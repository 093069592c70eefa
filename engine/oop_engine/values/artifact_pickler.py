"""Writes pickles that stay loadable when this package's modules and attributes are renamed."""

import copyreg
from types import FunctionType
from typing import Any

from oop_engine import stored_names
from oop_engine.values.placeholders import Placeholder
from oop_engine.values.rows import reduce_row
from oop_engine.values.saved_value import TolerantPickler, get_type_name
from oop_engine.values.serializer import is_importable

_INTERNAL_PREFIXES = ("oop_engine.", "pytest_oop.")


class ArtifactPickler(TolerantPickler):
    """Refers to internal objects by their stored names. One with none becomes a placeholder."""

    def reducer_override(self, obj: Any) -> object:
        if reduced_row := reduce_row(obj):
            return reduced_row
        is_definition = type(obj) is FunctionType or issubclass(type(obj), type)
        definition = obj if is_definition else type(obj)
        name = stored_names.find_stored_name(definition)
        if name is None and _needs_stored_name(definition):
            return Placeholder, (get_type_name(type(obj)), "it exists only inside a job")
        if name is not None and is_definition:
            return stored_names.get_stored_object, (name,)
        if name in stored_names.ATTRIBUTES:
            values = [getattr(obj, attribute) for attribute in stored_names.ATTRIBUTES[name]]
            create = vars(copyreg)["__newobj__"]
            return create, (definition,), values, None, None, stored_names.set_stored_attributes
        return super().reducer_override(obj)


def _needs_stored_name(definition: object) -> bool:
    """Return whether pickle would import `definition` from a module that is free to move."""
    module = str(definition.__module__)
    is_internal = module.startswith(_INTERNAL_PREFIXES) and module != stored_names.__name__
    return is_internal and is_importable(definition)
