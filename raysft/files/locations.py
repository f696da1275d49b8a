"""This module handles locations as text: it splits and joins them, and removes their credentials for display."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
# A question mark is also a wildcard, so only `?name=` begins a query.
_QUERY = re.compile(r"\?(?=[\w.-]+=)")
# Passwords are often pasted unescaped, slashes and all. A bucket has no port, so there a colon always begins one.
_LOGIN = re.compile(
    r"(?:(?<=s3://)|(?<=gs://))[^\s/:@]*:[^\s@]*@(?:[^\s/]*@)?"
    r"|(?<=://)[^\s/:@\[]*:(?!\d+[/?])[^\s@]*@(?:[^\s/]*@)?"
    r"|(?<!abfs://)(?<!abfss://)(?<=://)[^\s/?]+@"
)
_PARAMETERS = re.compile(r"(://[^\s?]*(?:\?(?![\w.-]+=)[^\s?]*)*)\?([\w.-]+=[^\s'\"`]*?)(?=[.,:;)]*(?:[\s'\"`]|$))")
_SECRET_NAME = re.compile(r"secret|token|passw|credential|sig|key|auth|^x-amz-|^x-goog-|^policy$|^sas$", re.IGNORECASE)
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")


class Url(NamedTuple):
    scheme: str
    login: str
    """The login includes its closing `@`. It is empty if the URL has none."""
    host: str
    path: str
    """The path is as it was typed, without the first slash."""
    query: str


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def locate(path: str | os.PathLike[str]) -> str:
    """Turn a path that the user typed into a location, which is valid in any working directory."""
    text = os.fspath(path)
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://").removeprefix("localhost"))
    return text if is_url(text) else os.path.abspath(os.path.expanduser(text))


def split_url(location: str) -> Url:
    scheme_end = location.index("://")
    login_start = scheme_end + len("://")
    login_match = _LOGIN.match(location, login_start)
    login = login_match[0] if login_match else ""
    address, *query = _QUERY.split(location[login_start + len(login) :], maxsplit=1)
    host, _, path = address.partition("/")
    return Url(location[:scheme_end].lower(), login, host, path, "".join(query))


def join(location: str, *names: str) -> str:
    """Append names to a location's path. The query of a URL stays at the end."""
    query_mark = _QUERY.search(location) if is_url(location) else None
    path_end = query_mark.start() if query_mark else len(location)
    return "/".join([location[:path_end].rstrip("/"), *names]) + location[path_end:]


def redact(text: str) -> str:
    """Return the text without the credentials of any URL in it."""
    if "://" not in text:
        return text
    return _PARAMETERS.sub(_without_secret_parameters, _LOGIN.sub("", text))


def _without_secret_parameters(url_match: re.Match[str]) -> str:
    address, query = url_match.groups()
    public = "&".join(pair for pair in query.split("&") if not _SECRET_NAME.search(pair.partition("=")[0]))
    return f"{address}?{public}" if public else address


def scrub(text: str, location: str) -> str:
    """Redact a library's message about `location`, which may quote credentials outside any URL."""
    secrets = [os.environ.get(name, "") for name in _SECRET_VARIABLES]
    if is_url(location):
        url = split_url(location)
        secrets += url.login[:-1].split(":", 1)
        pairs = (pair.partition("=") for pair in url.query.split("&"))
        secrets += [value for name, _, value in pairs if _SECRET_NAME.search(name)]
    text = redact(text)
    for secret in secrets:
        if len(secret) >= 8:
            text = text.replace(secret, "***").replace(unquote(secret), "***")
    return text


def cache_folder() -> Path:
    """Return the folder in which raysft caches slow results for this user. Deleting it only costs time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "raysft"
