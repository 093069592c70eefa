"""Every private name of PySpark that we use is listed, and so checked when capture starts."""

import ast
import re
from pathlib import Path

import pytest

from pytest_oop import Unsupported
from pytest_oop.spark import internals

INTERNALS_DIRECTORY = Path(internals.__file__).parent
TABLES = (internals.SHARED_NAMES, internals.CLASSIC_NAMES, internals.CONNECT_NAMES)
# An attribute of the embedded engine's RDD, and two documented columns of Spark's readers.
OTHER_NAMES = {"_node", "_corrupt_record", "_metadata"}
NAMED_TUPLE_NAMES = {"_asdict", "_fields", "_replace"}


def find_private_names(paths):
    """Return the private attributes, of objects other than `self`, that `paths` use or name."""
    names = set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "sys"):
            names.add(node.attr)
        elif isinstance(node, ast.Call | ast.Subscript):
            operands = node.args if isinstance(node, ast.Call) else [node.slice]
            names |= {str(each.value) for each in operands if isinstance(each, ast.Constant)}
    return {name for name in names if re.fullmatch(r"_[a-z]\w+", name)} - NAMED_TUPLE_NAMES


def test_every_private_name_of_internals_is_listed():
    paths = (path for table in TABLES for module_paths in table.values() for path in module_paths)
    listed_names = {path.rpartition(".")[2] for path in paths}
    assert find_private_names(INTERNALS_DIRECTORY.glob("[a-z]*.py")) - listed_names == set()


def test_no_other_spark_module_uses_private_name():
    package = INTERNALS_DIRECTORY.parent
    paths = [*package.rglob("*.py"), *(package.parent / "backends").glob("*.py")]
    other_paths = (path for path in paths if path.parent != INTERNALS_DIRECTORY)
    assert find_private_names(other_paths) <= OTHER_NAMES


@pytest.mark.smoke
def test_listed_names_exist_and_missing_one_raises():
    for table in TABLES:
        internals.check_private_names(table)
    with pytest.raises(Unsupported, match=r"lacks pyspark\.rdd\.PipelinedRDD\._gone"):
        internals.check_private_names({"pyspark.rdd": ("PipelinedRDD._gone",)})
