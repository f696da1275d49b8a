"""The only home of Ray Data: the cluster, preparing, and streaming."""

import sys
from types import ModuleType
from typing import Any


class _CallablePackage(ModuleType):
    """`raysft.pipeline` names both this package and the public function, so the package can be called."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from raysft.pipeline.lazy import pipeline

        return pipeline(*args, **kwargs)


sys.modules[__name__].__class__ = _CallablePackage
