"""Filling the templates in assets/. Every value is escaped unless it is marked as markup."""

import re
from functools import cache
from html import escape
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup


def render(template: str, **values: Any) -> str:
    page = _environment().get_template(template).render(asset=_asset, **values)
    # Half of a surrogate pair cannot be written as UTF-8.
    return re.sub(r"[\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", page)


@cache
def _environment() -> Environment:
    """It keeps the templates that it has compiled."""
    environment = Environment(
        loader=PackageLoader("locos._report", "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {
        "ensure_ascii": False,
        "allow_nan": False,
        "separators": (",", ":"),
    }
    return environment


def framed(page: str, title: str) -> str:
    """For a notebook. The sandbox keeps the page's script and styles apart from its own."""
    return (
        f'<iframe sandbox="allow-scripts" srcdoc="{escape(page)}" title="{escape(title)}" '
        'style="width:100%;height:760px;border:0"></iframe>'
    )


def _asset(name: str) -> Markup:
    return Markup((files("locos._report") / "assets" / name).read_text(encoding="utf-8"))
