"""This module handles the failures of file systems. The rest of the package does its work through `attempt`.

A transient failure is one that may pass, such as a timeout or a 503, and it is retried. Any other failure becomes an
error with a cause and a remedy.
"""

import errno
import os
import random
import re
import shutil
import time
from collections.abc import Callable
from typing import TypeVar

from raysft.console import say, size_text
from raysft.errors import RaysftError, UsageError
from raysft.files.locations import Url, locate, redact, scrub, split_url
from raysft.files.systems import is_local

T = TypeVar("T")

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
TRANSIENT_STATUSES = frozenset([408, 425, 429, *range(500, 600)]) - {501, 505}
"""These HTTP statuses are transient. Proxies have codes of their own, such as Cloudflare's 520 to 530."""
_PATIENCE_SECONDS = 300.0
_FIRST_CONTACT_SECONDS = 10.0
_SAY_EVERY_SECONDS = 15.0
_FIRST_PAUSE_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 4.0
_TRANSIENT_TEXT = re.compile(
    r"NETWORK_CONNECTION|SLOW_DOWN|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT|THROTTLING|UNAVAILABLE"
    r"|InternalError|SlowDown|NO_SUCH_UPLOAD|HTTP status (?:408|42[59]|5(?!0[15])\d\d)"
)
_TRANSIENT_TYPES = re.compile(r"Connect|Timeout|NetworkError|RemoteProtocol|PayloadError|IncompleteRead")
_DENIED = re.compile(r"ACCESS_DENIED|SIGNATURE|INVALID_ACCESS_KEY|Forbidden|Unauthorized|HTTP status 40[13]|\b40[13]\b")
_servers_that_answered: set[Url] = set()


class StorageError(RaysftError):
    """A file could not be read or written."""


def attempt(verb: str, location: str, action: Callable[[], T]) -> T:
    """Run `action`, and retry it while a remote server is unreachable. `verb` says what it does to `location`.

    The time allowed for retries counts from the first failure, however long the action had run by then.
    """
    server = None if is_local(location) else split_url(location)._replace(path="")
    first_failure_time = None
    waited_at_last_notice = -_SAY_EVERY_SECONDS
    pause = _FIRST_PAUSE_SECONDS
    while True:
        try:
            result = action()
        except RaysftError:
            raise
        except Exception as error:
            if server is None or not _is_transient(error):
                raise explain_failure(verb, location, error) from None
            if not first_failure_time:
                first_failure_time = time.monotonic()
            waited = time.monotonic() - first_failure_time
            patience = _patience(server)
            if waited >= patience:
                raise StorageError(
                    f"cannot {verb} {redact(location)}: its server did not answer for {waited:.0f} s "
                    f"({_cause(error, location)}). Check the endpoint and the server, then run the same command again."
                ) from None
            # One failure is routine on an object store, so the user is told only from the second on.
            if pause > _FIRST_PAUSE_SECONDS and waited - waited_at_last_notice >= _SAY_EVERY_SECONDS:
                waited_at_last_notice = waited
                say(f"Waiting for the server of {server.scheme}://{server.host}, for up to {patience:.0f} s.")
            time.sleep(min(pause * random.uniform(0.5, 1), patience - waited))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        else:
            if server is not None:
                _servers_that_answered.add(server)
            return result


def _patience(server: Url) -> float:
    """Return the number of seconds for which a server is retried."""
    setting = os.environ.get("RAYSFT_RETRY_SECONDS")
    if setting:
        try:
            return float(setting)
        except ValueError:
            raise UsageError(f"RAYSFT_RETRY_SECONDS is {setting!r}. Set it to a number of seconds.") from None
    # A server that never answered is more likely a typing mistake than an outage, but a Ray worker may start in one.
    if server in _servers_that_answered or "RAY_RAYLET_PID" in os.environ:
        return _PATIENCE_SECONDS
    return _FIRST_CONTACT_SECONDS


def _is_transient(error: Exception) -> bool:
    response = getattr(error, "response", None)
    status = getattr(error, "status", None) or getattr(response, "status_code", None)
    if isinstance(status, int):
        return status in TRANSIENT_STATUSES
    class_names = " ".join(error_class.__name__ for error_class in type(error).__mro__)
    return bool(_TRANSIENT_TYPES.search(class_names) or _TRANSIENT_TEXT.search(str(error)))


def _cause(error: Exception, location: str) -> str:
    """Return the error's own message on one line, without credentials."""
    number = getattr(error, "errno", None) or 0
    text = os.strerror(number) if number > 0 else str(error)
    if "AWS Error" in text:  # pyarrow first repeats the bucket and the key
        text = text[text.index("AWS Error") :]
    return " ".join(scrub(text, location).split()).rstrip(".") or type(error).__name__


def explain_failure(verb: str, location: str, error: Exception) -> Exception:
    """Return the error to raise in place of a file system's own."""
    if isinstance(error, FileNotFoundError) and verb != "write":
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), redact(location))
    cause = _cause(error, location)
    number = getattr(error, "errno", None)
    if number == errno.EFBIG:
        remedy = "Raise the file size limit (`ulimit -f`) or use another disk, then run the same command again."
    elif number in NO_ROOM:
        remedy = f"The disk is full{_free_space_note(location)}. Free some space, then run the same command again."
    elif "NO_SUCH_BUCKET" in cause:
        remedy = "Create the bucket, or correct its name."
    elif not is_local(location):
        remedy = "Check the credentials and what they allow." if _DENIED.search(cause) else "Check the URL."
    elif number in (errno.EACCES, errno.EPERM, errno.EROFS):
        remedy = "Change its permissions, or name another place."
    else:
        remedy = "Check the path."
    return StorageError(f"cannot {verb} {redact(location)}: {cause}. {remedy}")


def _free_space_note(location: str) -> str:
    try:
        usage = shutil.disk_usage(os.path.dirname(locate(location)))
    except OSError:
        return ""
    return f" ({size_text(usage.free)} free of {size_text(usage.total)})"
