"""What Ray Train does to its workers' processes before they begin.

Its controller loads this module. With Ray's own back end for torch it would import torch, before any worker starts.
So the workers form their process group themselves.
"""

import gc
from typing import Any

from ray.train.backend import Backend, BackendConfig


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL must see all of a node's GPUs to link them directly

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(gc.disable)  # collecting during the imports would cost a second. `work` turns it on again


class WorkerProcesses(BackendConfig):
    @property
    def backend_cls(self) -> type:
        return _Backend
