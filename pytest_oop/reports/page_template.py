"""Loads the template of a self-contained page, for the HTML report and the inspector."""

import base64
import hashlib
from collections.abc import Callable
from importlib.resources import files

import jinja2
from markupsafe import Markup

from oop_engine.text_format import escape_text
from pytest_oop.reports.lineage_graph import STYLE


def load_page_template(package: str, **filters: Callable[..., object]) -> jinja2.Template:
    """Return `package`'s `page.html`, with the globals `style`, `script` and `script_hash`.

    `style` is the style sheet that all pages share, and `script` is its `page.js`.
    """
    environment = jinja2.Environment(
        autoescape=True,
        finalize=_escape_value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(filters)
    script = files(package).joinpath("page.js").read_text("utf-8")
    environment.globals.update(
        style=Markup(files(__package__).joinpath("html", "page.css").read_text("utf-8") + STYLE),
        script=Markup(script),
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )
    return environment.from_string(files(package).joinpath("page.html").read_text("utf-8"))


def _escape_value(value: object) -> object:
    """Escape invisible and unencodable characters in `value`. Jinja's autoescape handles markup."""
    return escape_text(value) if type(value) is str else value
