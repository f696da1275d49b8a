"""What each Ray Train worker runs: the loop, and the threads that tell it when to stop."""

import gc
import os
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import pyarrow as pa
import ray
import ray.train
import torch
import torch.distributed as dist
import transformers
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import get_device
from ray.util.queue import Queue

from raysft.errors import RaysftError
from raysft.loading.network import bind_gloo_to
from raysft.modeling.weights.pretrained import first_line
from raysft.store.lock import Lock
from raysft.training.driver.messages import Crash, Order, Placed, PreemptionNotice
from raysft.training.loop import Worker
from raysft.training.ray_batches import RayBatches
from raysft.training.spec import RunSpec

_NOTICE_POLL_SECONDS = 1.0
_PATIENCE = timedelta(minutes=30)
"""How long a worker waits for the others, as for one that downloads the model."""


def work(spec: RunSpec, start: int, lock: Lock, events: Queue, orders: Queue) -> None:
    """Train from the checkpoint that has done `start` steps, until the end or until told to stop."""
    gc.freeze()  # no collection need visit what has been imported
    gc.enable()
    transformers.logging.disable_progress_bar()
    context = ray.train.get_context()
    is_first = context.get_world_rank() == 0
    events.put(Placed(ray.get_runtime_context().get_node_id(), ray.util.get_current_placement_group()))
    try:
        device = get_device()
        _set_threads(context.get_local_world_size(), device)
        _form_process_group(context, device)
        worker = Worker(spec, device, events.put if is_first else lambda event: None, RayBatches)
        worker.lock = lock
        worker.report_phase = worker.report
        threading.Thread(target=_await_notice, args=(worker, events), daemon=True).start()
        if is_first:
            threading.Thread(target=_follow_orders, args=(worker, orders), daemon=True).start()
        worker.run(start)
    except RaysftError as error:  # the driver may hear first of another rank, which only lost this one
        events.put(error)
        raise
    except Exception as error:
        events.put(Crash(f"{type(error).__name__}: {first_line(error)}"))
        raise


def _form_process_group(context: Any, device: torch.device) -> None:
    """Join the other workers: by NCCL on GPUs, and else by gloo on the interface of this node's Ray address."""
    rank = context.get_world_rank()
    size = context.get_world_size()
    address = ray.util.get_node_ip_address()
    bind_gloo_to(address)
    if rank == 0:
        meeting = dist.TCPStore(address, 0, size, is_master=True, timeout=_PATIENCE, wait_for_workers=False)
        first_address, port = broadcast_from_rank_zero((address, meeting.port))
    else:
        first_address, port = broadcast_from_rank_zero(None)
        meeting = dist.TCPStore(first_address, port, size, timeout=_PATIENCE)
    os.environ.update(  # as torchrun sets them
        MASTER_ADDR=first_address,
        MASTER_PORT=str(port),
        RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_RANK=str(context.get_local_rank()),
        LOCAL_WORLD_SIZE=str(context.get_local_world_size()),
    )
    backend = "gloo"
    if device.type == "cuda":
        backend = "nccl"
        torch.cuda.set_device(device)
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # a collective that times out ends the worker
    dist.init_process_group(backend, store=meeting, rank=rank, world_size=size, timeout=_PATIENCE)


def _await_notice(worker: Worker, events: Queue) -> None:
    """Asking Ray Train is a barrier of all ranks through one actor. In a thread, no step waits for it."""
    with suppress(ray.exceptions.RayError):
        while ray.train.get_preemption_info() is None:
            time.sleep(_NOTICE_POLL_SECONDS)
        events.put(PreemptionNotice())
        worker.stop.set()


def _follow_orders(worker: Worker, orders: Queue) -> None:
    with suppress(ray.exceptions.RayError):
        while (order := orders.get()) is not Order.STOP:
            if order is Order.STOP_AT_CHECKPOINT:
                worker.stop_at_checkpoint.set()
            else:
                worker.stop_at_checkpoint.clear()
        worker.stop.set()


def _set_threads(workers_here: int, device: torch.device) -> None:
    """A worker's part of its node's cores. Ray would give it a thread for each CPU that it reserves, or one."""
    here = ray.get_runtime_context().get_node_id()
    node = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
    sharing = workers_here if device.type == "cpu" else max(workers_here, int(node.get("GPU", 0)))
    threads = max(1, int(node.get("CPU") or os.cpu_count() or 1) // sharing)
    torch.set_num_threads(threads)
    pa.set_cpu_count(threads)
