"""The `transform` step, which calls the user's function on each row.

The function's code travels with the job, so workers need no copy of its file. `FILE.py:NAME` travels as the text of
that file. `MODULE:NAME`, or a function given in Python, travels as a pickle.
"""

import inspect
import os
import pickle
import pkgutil
import sys
import traceback
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from types import ModuleType
from typing import Any

from raysft import files
from raysft.accounting.secrets import unless_secret
from raysft.curation.user_modules import forget_imports, importing_from, pickling_by_value
from raysft.errors import RaysftError, Reject, Skip, UsageError
from raysft.reading.decode import from_json
from raysft.reading.encode import as_written
from raysft.types import Entry


@dataclass(frozen=True)
class Transform:
    """The user's function in a form that can be sent to workers. Calling it is the step's `apply`."""

    name: str
    code: bytes = b""
    """The text of the function's file, which each process runs for itself."""
    folder: str | None = None
    """The folder of that file, from which it may import."""
    pickled: bytes | None = None
    """In place of those two, the function with the values that it refers to."""
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """This is new for each run, so that no process reuses the function or the modules that an earlier run loaded."""

    def __call__(self, entries: list[Entry]) -> list[Any]:
        function = _load_function(self)
        with importing_from(self.folder):
            return [self._transform_row(function, entry.record) for entry in entries]

    def _transform_row(self, function: Callable[[Any], Any], row: Any) -> tuple[Any, ...] | Reject:
        try:
            returned = function(row)
            if inspect.isgenerator(returned):
                returned = list(returned)
        except Exception as error:
            return Reject("transform_error", f"{self.name} raised {_describe(error)}. Mend it, or the row.")

        new_rows = returned if isinstance(returned, list | tuple) else [returned]
        if returned is None or not new_rows:
            return Skip("filtered", f"{self.name} gave no row for it.")
        for new_row in new_rows:
            if not isinstance(new_row, dict):
                kind = type(new_row).__name__
                return Reject("transform_error", f"{self.name} gave a {kind}. Return a dict, a list of them, or None.")
        try:
            # Through JSON, rows that share parts get their own copies, and tuples and arrays become lists.
            return tuple(from_json(as_written(new_rows)))
        except (TypeError, ValueError, RecursionError) as error:
            return Reject("transform_error", f"{self.name} gave a row that is not JSON: {error}. Convert that value.")


def load_transform(function_or_name: str | Callable[..., Any]) -> Transform:
    """Load a recipe's `transform`. Raise RaysftError if it cannot be loaded, or cannot be sent to workers."""
    if not isinstance(function_or_name, str):
        name = getattr(function_or_name, "__qualname__", type(function_or_name).__qualname__)
        transform = _from_function(function_or_name, name)
    elif function_or_name.rpartition(":")[0].endswith(".py"):
        transform = _from_file(function_or_name)
    else:
        transform = _from_function(_import_function(function_or_name), function_or_name)
    _load_function(transform)  # so that a mistake shows before any worker starts
    return transform


def _from_file(name: str) -> Transform:
    path = name.rpartition(":")[0]
    try:
        location = files.locate(path)
        code = files.read_bytes(location)
    except FileNotFoundError:
        raise UsageError(f"`transform: {name}`: no such file. A relative path starts at {os.getcwd()}.") from None
    folder = None if files.is_url(path) else os.path.dirname(location)
    return Transform(files.redact(name), code=code, folder=folder)


def _from_function(function: Callable[..., Any], name: str) -> Transform:
    import cloudpickle

    with pickling_by_value():
        try:
            return Transform(name, pickled=cloudpickle.dumps(function))
        except Exception as error:
            raise UsageError(
                f"the transform {name} cannot be sent to workers: {error}. Give it as FILE.py:NAME, which each worker "
                "runs for itself."
            ) from None


def _import_function(name: str) -> Any:
    forget_imports()
    try:
        with importing_from(os.getcwd()):  # as `python -m` does
            return pkgutil.resolve_name(name)
    except Exception as error:
        raise UsageError(
            f"`transform: {name}` cannot be imported: {error!r:.300}. For a file, write FILE.py:NAME."
        ) from None


@lru_cache(maxsize=64)
def _load_function(transform: Transform) -> Any:
    """Return the user's function itself, which each process makes once."""
    try:
        function = _run_file(transform) if transform.pickled is None else pickle.loads(transform.pickled)
    except Exception as error:
        raise RaysftError(
            f"the transform {transform.name} cannot be loaded: {_describe(error)}. "
            "Mend it; whatever it imports must be installed on every node."
        ) from None
    if not callable(function):
        raise UsageError(f"`transform: {transform.name}` names no function. Check the name after the colon.")
    return function


def _run_file(transform: Transform) -> Any:
    """Run the transform's file as a new module. Return what it defines under the name after the colon, or None."""
    path, _, function_name = transform.name.rpartition(":")
    forget_imports()
    module = ModuleType(f"raysft_transform_{transform.run_id}")
    module.__file__ = path
    sys.modules[module.__name__] = module
    with importing_from(transform.folder):
        exec(compile(transform.code, path, "exec"), vars(module))
    return getattr(module, function_name, None)


def _describe(error: Exception) -> str:
    """Return the exception as text, with the line of the user's function or file that it came through."""
    user_frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    on_line = f" on line {user_frames[0].lineno}" if user_frames else ""
    message = unless_secret(str(error)[:300], str(error))
    return f"{type(error).__name__}{on_line}: {message}".rstrip(".")
