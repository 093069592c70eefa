"""Tracks which step each temporary view of a session stands for."""

import re
import threading
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from oop_engine.attached_state import StateKey
from oop_engine.monkeypatch import PatchStack
from pytest_oop.spark.internals import Method, sessions
from pytest_oop.spark.internals.dataframes import DataFrameHandle, SqlClasses
from pytest_oop.spark.query.steps import (
    MethodCall,
    QueryStep,
    QueryStepKind,
    create_opaque_step,
    get_step,
)

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

_VIEWS_KEY = StateKey[Mapping[str, QueryStep]]("views")
"""Replaced, never changed, so that a `sql()` step can keep the views of its moment."""
_REFERENCES_KEY = StateKey[Mapping[str, QueryStep | None]]("view_references")
"""Of a step on Connect: the view that each name in it stood for when the step was recorded."""
_DEFINITION_WORDS_KEY = StateKey[frozenset[str]]("definition_words")
"""Of a view that SQL defines: the lowercase words of its query, a superset of its input names."""
_views_lock = threading.RLock()
_GLOBAL_PREFIX = "global_temp."
_VIEW_COMMAND = re.compile(
    r"(?:\s|--[^\n]*|/\*.*?\*/)*+(?:create(?:\s+or\s+replace)?(?P<global>\s+global)?"
    r"\s+temp(?:orary)?|drop|alter)\s+view\s+(?:if\s+exists\s+)?(?P<name>(?:[\w.]|`[^`]*`)+)"
    r"(?:\s+as\b(?P<query>.*))?",
    re.IGNORECASE | re.DOTALL,
)
_INDIRECT_VIEW_COMMAND = re.compile(
    r"\bview\s+(?:if\s+exists\s+)?identifier\s*\(|\A\s*(?:execute\s+immediate|begin)\b.*\bview\b",
    re.IGNORECASE | re.DOTALL,
)


def install_view_tracker(patches: PatchStack, classes: SqlClasses) -> None:
    for owner, names, handler, prefix in [
        (classes.dataframe, ("createTempView", "createOrReplaceTempView"), _create_view, ""),
        (
            classes.dataframe,
            ("createGlobalTempView", "createOrReplaceGlobalTempView"),
            _create_view,
            _GLOBAL_PREFIX,
        ),
        (classes.catalog, ("dropTempView",), _drop_view, ""),
        (classes.catalog, ("dropGlobalTempView",), _drop_view, _GLOBAL_PREFIX),
    ]:
        patches.wrap_methods(owner, names, partial(handler, prefix))


def get_views(session: SparkSession) -> Mapping[str, QueryStep]:
    """Return the steps of the temporary views of `session`, by lowercase name."""
    return _VIEWS_KEY.get(session) or {}


def clear_views(session: SparkSession) -> None:
    _VIEWS_KEY.set(session, {})


def get_sql_text(step: QueryStep) -> str:
    (call,) = step.calls
    return str(call.args[0] if call.args else call.kwargs["sqlQuery"])


def track_sql_command(session: SparkSession, step: QueryStep) -> None:
    """Update the views of `session` if the text of `step` creates, alters or drops one."""
    text = get_sql_text(step)
    if _INDIRECT_VIEW_COMMAND.search(text):  # It may have changed any view.
        clear_views(session)
        return
    if (command := _VIEW_COMMAND.match(text)) is None:
        return
    name = (_GLOBAL_PREFIX if command["global"] else "") + command["name"]
    view = None
    if command["query"] and not step.calls[0].kwargs and len(step.calls[0].args) == 1:
        calls = (MethodCall("sql", (command["query"],)),)
        handle = DataFrameHandle(session.table(name))
        view = QueryStep(
            QueryStepKind.SQL, calls, (), step.location, handle, name, views=step.views
        )
        _DEFINITION_WORDS_KEY.set(view, frozenset(re.findall(r"\w+", command["query"].lower())))
    _set_view(session, name, view)


def track_view_references(step: QueryStep, references: Mapping[str, QueryStep | None]) -> None:
    """Record the views that `step` reads by name, which Connect resolves again at each action."""
    if step.handle.is_connect:
        _REFERENCES_KEY.set(step, references)


def invalidate_stale_step(step: QueryStep) -> None:
    """Make `step` opaque if a name of `track_view_references` now stands for another view."""
    references = _REFERENCES_KEY.get(step) or {}
    for name, view in references.items():
        current_views = get_views(step.handle.session)
        if current_views.get(name) is not view:
            reason = f"the view {name} was replaced or dropped after this call"
            step.mark_opaque(reason, references.values())
            _REFERENCES_KEY.set(step, {})
            return


def create_table_step(dataframe: DataFrame, name: str) -> QueryStep:
    reason = f"{name} is a table, or a view whose query is not known"
    return create_opaque_step(dataframe, f"table({name})", reason)


def _set_view(session: SparkSession, name: str, step: QueryStep | None) -> None:
    """Replace or remove the view `name`, and remove the views that SQL has defined on it.

    Spark stores those as text, so they read the new view from now on.
    """
    name = name.replace("`", "").lower()
    with _views_lock:
        views = dict(get_views(session))
        stale_names = [name] if name in views else []
        while stale_names:
            word = re.split(r"\W", stale_name := stale_names.pop())[-1]
            views.pop(stale_name, None)
            stale_names += [
                key
                for key, view in views.items()
                if word in (_DEFINITION_WORDS_KEY.get(view) or ())
            ]
        _VIEWS_KEY.set(session, views if step is None else views | {name: step})


def _create_view(prefix: str, original: Method, dataframe: DataFrame, name: str) -> None:
    original(dataframe, name)
    _set_view(dataframe.sparkSession, prefix + name, get_step(dataframe))


def _drop_view(prefix: str, original: Method, catalog: object, viewName: str) -> object:
    _set_view(sessions.get_session(catalog), prefix + viewName, None)
    return original(catalog, viewName)
