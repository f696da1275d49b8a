"""This module gets an image's bytes from a data URI, a file or the web.

A record may come from anyone. So a file or a download is limited in size, a download is limited in time, and the host
is checked again after every redirect. `reach.py` says which files and hosts are allowed.
"""

import base64
import queue
import threading
import urllib.parse
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from raysft import files
from raysft.errors import RaysftError, Reject
from raysft.files.failures import TRANSIENT_STATUSES
from raysft.images.header import MOST_BYTES, over_the_limit
from raysft.images.reach import check_host, image_label

_MOST_REDIRECTS = 5
_SILENCE_SECONDS = 30
_DEADLINE_SECONDS = 120
"""One try at an image may take this long, with all its redirects."""


class _TransientFailure(NamedTuple):
    """A failure that may not happen on another try."""

    message: str


def is_on_the_web(reference: str) -> bool:
    return reference.lower().startswith(("http://", "https://"))


def from_data_uri(uri: str) -> bytes:
    try:
        return base64.b64decode(uri.partition(",")[2] + "==")
    except ValueError:
        raise Reject("bad_image", "its embedded image is not valid base64, and may be cut off. Replace it.") from None


def read_file(location: str, info: files.FileInfo | None, reference: str) -> bytes:
    """Return the bytes of the file at `location`. `reference` is how the record names it."""
    if info is None or info.is_folder:
        raise Reject(
            "missing_image",
            f"{image_label(reference)} is not at {files.redact(location):.300}. Give --image-root the folder that "
            "its path starts from.",
        )
    if info.size > MOST_BYTES:
        raise over_the_limit(image_label(reference), f"{MOST_BYTES:,} bytes")
    if not info.size:
        return b""  # a pipe or a device has no size, and may have no end
    return files.read_bytes(location)


def download(url: str, hosts: Sequence[str]) -> bytes:
    """Return the bytes at a URL on one of these hosts, or raise Reject.

    A server that is down is waited for like any other. If it stays down the run stops, as its images are not missing.
    """
    check_host(url, hosts)
    try:
        outcome = files.attempt("fetch", url, lambda: _try_until_deadline(url, hosts))
    except files.StorageError as error:
        raise RaysftError(f"{error} To leave its records out, take the host out of `images.fetch`.") from None
    if isinstance(outcome, Reject):
        raise Reject(outcome.reason, outcome.detail)
    return outcome


def _try_until_deadline(url: str, hosts: Sequence[str]) -> bytes | Reject:
    """Try the download once. Return the bytes or the refusal, and raise a failure that is worth another try.

    The timeout of `requests` starts again with every byte. So a thread does the work, and is abandoned if it is late.
    """
    outcomes: queue.SimpleQueue[bytes | Reject | _TransientFailure] = queue.SimpleQueue()

    def fetch() -> None:
        # No raised error is passed on: its traceback would make a cycle that holds the bytes read so far.
        try:
            outcomes.put(_follow_redirects(url, hosts))
        except Reject as refusal:
            outcomes.put(Reject(refusal.reason, refusal.detail))
        except Exception as error:
            outcomes.put(_TransientFailure(str(error)))

    threading.Thread(target=fetch, daemon=True).start()
    try:
        outcome = outcomes.get(timeout=_DEADLINE_SECONDS)
    except queue.Empty:
        raise TimeoutError(f"the image took over {_DEADLINE_SECONDS} s") from None
    if isinstance(outcome, _TransientFailure):
        raise ConnectionError(outcome.message)
    return outcome


def _follow_redirects(url: str, hosts: Sequence[str]) -> bytes:
    """Return the body at the end of the redirects. Raise ConnectionError for a transient failure, and else Reject."""
    import requests

    label = image_label(url)
    for _ in range(_MOST_REDIRECTS + 1):
        check_host(url, hosts)
        try:
            with _session().get(url, allow_redirects=False, stream=True, timeout=_SILENCE_SECONDS) as response:
                if not response.is_redirect:
                    return _read_body(response, label)
                url = urllib.parse.urljoin(url, response.headers["location"])
        except (ValueError, requests.exceptions.ContentDecodingError) as error:
            fault = f"has a URL, a redirect or an encoding that is not valid ({type(error).__name__})"
            raise Reject("missing_image", f"{label} {fault}. Mend its URL.") from None
        except requests.RequestException as error:
            raise ConnectionError(type(error).__name__) from None
    raise Reject("missing_image", f"{label} is redirected over {_MOST_REDIRECTS} times. Mend its URL.")


def _read_body(response: Any, label: str) -> bytes:
    if response.status_code in TRANSIENT_STATUSES:
        raise ConnectionError(f"HTTP {response.status_code}")
    if response.status_code >= 300:
        raise Reject("missing_image", f"{label} gives HTTP {response.status_code}. Mend its URL.")
    data = bytearray()
    for block in response.iter_content(1 << 20):
        data += block
        if len(data) > MOST_BYTES:
            raise over_the_limit(label, f"{MOST_BYTES:,} bytes")
    return bytes(data)


@cache
def _session() -> Any:
    import requests

    class Session(requests.Session):
        def get_redirect_target(self, response: Any) -> None:
            """Report no target. Even if it follows no redirect, `requests` would read the whole body of one."""

    return Session()
