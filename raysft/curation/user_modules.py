"""Importing, forgetting and pickling the user's own modules, for `transform.py`.

A user's module is a source file that is neither installed nor part of raysft. Workers may have no copy of it, and the
user may edit it between two runs in one process.
"""

import importlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import islice
from types import ModuleType

_imported_by_transforms: set[str] = set()


@contextmanager
def importing_from(folder: str | None) -> Iterator[None]:
    """Put the folder first on the import path, and note which of the user's modules are imported meanwhile."""
    module_count = len(sys.modules)
    original_path = sys.path
    if folder:
        sys.path = [folder, *original_path]
    try:
        yield
    finally:
        sys.path = original_path
        new_modules = islice(list(sys.modules), module_count, None)
        _imported_by_transforms.update(filter(_is_user_module, new_modules))


def forget_imports() -> None:
    """Unload the modules that `importing_from` noted.

    A notebook or a cluster's worker outlives a run, and would go on with a module that has been edited since.
    """
    for name in _imported_by_transforms:
        module = sys.modules.pop(name, None)
        bytecode_file = getattr(module, "__cached__", None)
        if bytecode_file:
            with suppress(OSError):
                os.unlink(bytecode_file)  # Python trusts it while its source has the same size and second
    _imported_by_transforms.clear()
    importlib.invalidate_caches()


@contextmanager
def pickling_by_value() -> Iterator[None]:
    """Have cloudpickle include the code of the user's modules. It still refers to installed packages by name."""
    import cloudpickle

    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if _is_user_module(name) and name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _is_user_module(name: str) -> bool:
    module = sys.modules.get(name)
    if type(module) is not ModuleType or module.__name__ != name:
        return False
    file = vars(module).get("__file__")
    if not (file and os.path.isabs(file) and file.endswith(".py")):
        return False
    return not file.startswith(_installation_folders()) and name.split(".")[0] != "raysft"


@cache
def _installation_folders() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
