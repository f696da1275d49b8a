"""The network interface for gloo. Left alone, it binds to what the host's name resolves to, often 127.0.1.1."""

import ipaddress
import os
import socket
from contextlib import suppress
from typing import Any

import psutil
import torch.distributed as dist

_VARIABLE = "GLOO_SOCKET_IFNAME"


def bind_gloo_to(address: str) -> None:
    """Have gloo use the interface that has this address, unless the user has named one."""
    for name, held in psutil.net_if_addrs().items():
        if any(one.address == address for one in held):
            os.environ.setdefault(_VARIABLE, name)


def new_gloo_group(group: Any) -> Any:
    """A gloo group of the same ranks, all of which call this. Their own may be NCCL, which carries no host memory."""
    bind_gloo_among_ranks(group)
    if group is dist.group.WORLD:
        return dist.new_group(backend="gloo")
    return dist.new_group(dist.get_process_group_ranks(group), backend="gloo", use_local_synchronization=True)


def bind_gloo_among_ranks(group: Any = None) -> None:
    """Have gloo use the interface by which this rank reaches the others. Every rank of `group` calls this."""
    own = _address_towards(os.environ.get("MASTER_ADDR"))
    every: list[str | None] = [None] * dist.get_world_size(group)
    dist.all_gather_object(every, own, group)
    # On the master's own node its name may resolve to loopback. The way to any other node then shows the interface.
    outside = [one for one in every if one and not ipaddress.ip_address(one).is_loopback]
    if outside and own not in outside:
        own = _address_towards(outside[0])
    if own:
        bind_gloo_to(own)


def _address_towards(host: str | None) -> str | None:
    """This machine's address on its route to a host. Connecting a datagram socket sends nothing."""
    with suppress(OSError):
        family, kind, _, _, place = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(place)
            return str(probe.getsockname()[0]) if host else None
    return None
