"""Render a page as one HTML file that loads nothing else. Whatever a template prints of the user's text stays text."""

import base64
import hashlib
from importlib import resources
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from raysft import __version__, files
from raysft.accounting.secrets import without_secrets
from raysft.console import counted, printable
from raysft.inspecting.lines import file_lines_text
from raysft.inspecting.masks import ShownTree

_LONGEST_TEXT = 6000


class _ClippedText(NamedTuple):
    start: str
    hidden_characters: int
    end: str


def render_page(template: str, **variables: Any) -> str:
    """Return the HTML of one of this package's templates."""
    script = _read_asset("page.js")
    frame_variables = {
        "style": Markup(_read_asset("page.css")),
        "script": Markup(script),
        # The page's security policy lets only the script with this hash run.
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "version": __version__,
    }
    return _environment().get_template(template).render(**frame_variables, **variables)


def short_name(store_path: str) -> str:
    path_without_query = files.redact(store_path).partition("?")[0]
    return path_without_query.rstrip("/").rpartition("/")[2]


def _read_asset(name: str) -> str:
    return resources.files("raysft.inspecting.report").joinpath(name).read_text(encoding="utf-8")


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read_asset),
        autoescape=True,
        finalize=_make_safe,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "commas": "{:,}".format,
        "percent": "{:.1%}".format,
        "css_percent": "{:.3%}".format,
        "counted": counted,
        "clipped": _clipped,
        "file_lines": _file_lines,
    }
    return environment


def _make_safe(output: Any) -> Any:
    """Mask secrets and control characters in whatever the template prints. `Markup` is the page's own, and stays."""
    if type(output) is str:
        return printable(without_secrets(output))
    return output


def _file_lines(tree: ShownTree) -> str:
    return file_lines_text((member.source, member.line) for member in tree.members)


def _clipped(text: str) -> _ClippedText:
    """Leave out the middle of a long text."""
    if len(text) <= _LONGEST_TEXT:
        return _ClippedText(text, 0, "")
    kept = _LONGEST_TEXT // 3
    return _ClippedText(text[:kept], len(text) - 2 * kept, text[-kept:])
