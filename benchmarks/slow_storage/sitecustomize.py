"""With this folder on PYTHONPATH, `slow:///path` is that local path, written at the pace of a distant server."""

import time
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileOpener, LocalFileSystem

BYTES_A_SECOND = 25e6


class _SlowFile(LocalFileOpener):
    def write(self, data: Any) -> int:
        time.sleep(memoryview(data).nbytes / BYTES_A_SECOND)
        return int(super().write(data))


class SlowFileSystem(LocalFileSystem):
    protocol = "slow"

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return str(super()._strip_protocol(path.removeprefix("slow://")))

    def _open(self, path: str, mode: str = "rb", block_size: Any = None, **options: Any) -> _SlowFile:
        return _SlowFile(self._strip_protocol(path), mode, fs=self, **options)


fsspec.register_implementation("slow", SlowFileSystem)
