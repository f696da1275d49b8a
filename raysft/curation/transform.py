"""`transform`: the user's function over rows. Its code travels with the job, so workers need no copy of its file."""

import inspect
import os
import pickle
import pkgutil
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

from xxhash import xxh3_128_hexdigest

from raysft import files
from raysft.errors import RaysftError, Reject, Skip, UsageError
from raysft.reading.decode import from_json
from raysft.reading.encode import as_written
from raysft.types import Entry


@dataclass(frozen=True)
class Transform:
    name: str
    source: bytes
    """The text of its file, or of the function alone where it was given as an object."""
    pickled: bytes | None = None
    """The function with the values that it refers to. None for `FILE.py:NAME`, whose source is run instead."""

    @property
    def fingerprint(self) -> dict[str, str]:
        return {"source": xxh3_128_hexdigest(self.source), "values": xxh3_128_hexdigest(self.pickled or b"")}

    def __call__(self, entries: list[Entry]) -> list[Any]:
        function = _function(self)
        return [self._result(function, entry.record) for entry in entries]

    def _result(self, function: Callable[[Any], Any], row: Any) -> Any:
        try:
            given = function(row)
            given = list(given) if inspect.isgenerator(given) else given
        except Exception as error:
            return Reject("transform_error", f"{self.name} raised {_described(error)}. Mend it, or the row.")
        rows = given if isinstance(given, list | tuple) else [given]
        if given is None or not rows:
            return Skip("filtered", f"{self.name} gave no row for it.")
        if wrong := [type(one).__name__ for one in rows if not isinstance(one, dict)]:
            return Reject("transform_error", f"{self.name} gave a {wrong[0]}. Return a dict, a list of them, or None.")
        try:
            # Rows that share parts get their own copies, and tuples and arrays become lists.
            return tuple(from_json(as_written(rows)))
        except (TypeError, ValueError, RecursionError) as error:
            return Reject("transform_error", f"{self.name} gave a row that is not JSON: {error}. Convert that value.")


def load_transform(given: str | Callable[..., Any]) -> Transform:
    """Raises UsageError if the function cannot be loaded, or cannot be sent to workers."""
    if isinstance(given, str) and (path := given.rpartition(":")[0]).endswith(".py"):
        try:
            transform = Transform(files.redact(given), files.read_bytes(files.locate(path)))
        except FileNotFoundError:
            raise UsageError(f"`transform: {given}`: no such file. A relative path starts at {os.getcwd()}.") from None
    else:
        function = _imported(given) if isinstance(given, str) else given
        name = given if isinstance(given, str) else getattr(given, "__qualname__", type(given).__qualname__)
        source = b""
        with suppress(OSError, TypeError):  # it was typed at a prompt, or is no plain function
            source = inspect.getsource(function).encode()
        transform = Transform(name, source, _pickled(function, name))
    _function(transform)
    return transform


def _imported(name: str) -> Any:
    sys.path.insert(0, folder := os.getcwd())  # as `python -m` would have it
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise UsageError(
            f"`transform: {name}` cannot be imported: {error!r:.300}. For a file, write FILE.py:NAME."
        ) from None
    finally:
        sys.path.remove(folder)


def _pickled(function: Callable[..., Any], name: str) -> bytes:
    """Installed packages are pickled by name, and the user's own modules by value."""
    import cloudpickle

    installed = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    with ExitStack() as stack:
        for key, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if type(module) is ModuleType and module.__name__ == key else None
            is_own = file and os.path.isabs(file) and file.endswith(".py") and not file.startswith(installed)
            if is_own and key.split(".")[0] != "raysft" and key not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            return bytes(cloudpickle.dumps(function))
        except Exception as error:
            raise UsageError(
                f"the transform {name} cannot be sent to workers: {error}. Give it as FILE.py:NAME, which each worker "
                "runs for itself."
            ) from None


@cache
def _function(transform: Transform) -> Any:
    """The function itself, made once in each process."""
    path, _, name = transform.name.rpartition(":")
    try:
        if transform.pickled is not None:
            function = pickle.loads(transform.pickled)
        else:
            module = ModuleType(f"raysft_transform_{transform.fingerprint['source']}")
            module.__file__, sys.modules[module.__name__] = path, module
            exec(compile(transform.source, path, "exec"), vars(module))
            function = getattr(module, name, None)
    except Exception as error:
        raise RaysftError(
            f"the transform {transform.name} cannot be loaded: {_described(error)}. "
            "Mend it; whatever it imports must be installed on every node."
        ) from None
    if not callable(function):
        raise UsageError(f"`transform: {transform.name}` names no function. Check the name after the colon.")
    return function


def _described(error: Exception) -> str:
    """The exception, with the line of the user's function or file that it came through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    place = f" on line {frames[0].lineno}" if frames else ""
    return f"{type(error).__name__}{place}: {error!s:.300}".rstrip(".")
