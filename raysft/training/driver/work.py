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
_GROUP_TIMEOUT = timedelta(minutes=30)
"""A worker waits this long for the others, one of which may be downloading the model."""


def work(spec: RunSpec, first_step: int, lock: Lock, events: Queue, orders: Queue) -> None:
    """Train from the checkpoint that has done `first_step` steps, until the end or until told to stop."""
    gc.freeze()  # no collection need visit what has been imported
    gc.enable()
    transformers.logging.disable_progress_bar()
    context = ray.train.get_context()
    is_first_rank = context.get_world_rank() == 0
    events.put(Placed(ray.get_runtime_context().get_node_id(), ray.util.get_current_placement_group()))
    try:
        device = get_device()
        _set_threads(context.get_local_world_size(), device)
        _form_process_group(context, device)
        report = events.put if is_first_rank else lambda event: None
        worker = Worker(spec, device, report, RayBatches)
        worker.lock = lock
        worker.report_phase = worker.report
        threading.Thread(target=_await_notice, args=(worker, events), daemon=True).start()
        if is_first_rank:
            threading.Thread(target=_follow_orders, args=(worker, orders), daemon=True).start()
        worker.run(first_step)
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
        rendezvous = dist.TCPStore(address, 0, size, is_master=True, timeout=_GROUP_TIMEOUT, wait_for_workers=False)
        first_address, port = broadcast_from_rank_zero((address, rendezvous.port))
    else:
        first_address, port = broadcast_from_rank_zero(None)
        rendezvous = dist.TCPStore(first_address, port, size, timeout=_GROUP_TIMEOUT)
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
    dist.init_process_group(backend, store=rendezvous, rank=rank, world_size=size, timeout=_GROUP_TIMEOUT)


def _await_notice(worker: Worker, events: Queue) -> None:
    """Stop the worker once a node gives notice of preemption.

    Asking Ray Train for that is a barrier of all ranks through one actor. This runs in a thread, so no step waits.
    """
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


def _set_threads(workers_on_node: int, device: torch.device) -> None:
    """Give the worker its share of the node's cores. Ray would give it a thread for each CPU it reserves, or one."""
    node_id = ray.get_runtime_context().get_node_id()
    resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)
    cores = int(resources.get("CPU") or os.cpu_count() or 1)
    shares = workers_on_node
    if device.type != "cpu":
        shares = max(workers_on_node, int(resources.get("GPU", 0)))
    threads = max(1, cores // shares)
    torch.set_num_threads(threads)
    pa.set_cpu_count(threads)
