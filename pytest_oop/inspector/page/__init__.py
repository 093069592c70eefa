"""Renders the inspector's page. It contains no job data; its script polls the API."""

from functools import cache
from importlib.resources import files

from markupsafe import Markup

from pytest_oop.reports.page_template import load_page_template

_TEMPLATE = load_page_template(__name__)


@cache
def render_page() -> str:
    own_style = files(__name__).joinpath("page.css").read_text("utf-8")
    return _TEMPLATE.render(own_style=Markup(own_style))


@cache
def build_content_security_policy() -> str:
    """Return a policy that allows only the page's own script and same-origin requests."""
    digest = _TEMPLATE.globals["script_hash"]
    return (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    )
