"""This file chooses the network interface for gloo, the back end by which ranks send each other host memory.

Left alone, gloo binds to the address that the host's name resolves to. That is often 127.0.1.1, which no other node
can reach.
"""

import ipaddress
import os
import socket
from contextlib import suppress
from typing import Any

import psutil
import torch.distributed as dist

_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


def bind_gloo_to(address: str) -> None:
    """Have gloo use the interface that has this address, unless the user has named one."""
    for interface, bindings in psutil.net_if_addrs().items():
        if any(binding.address == address for binding in bindings):
            os.environ.setdefault(_INTERFACE_VARIABLE, interface)


def new_gloo_group(group: Any) -> Any:
    """Return a gloo group with the ranks of `group`, all of which must call this.

    `group` itself may use NCCL, which carries no host memory.
    """
    _bind_gloo_among_ranks(group)
    if group is dist.group.WORLD:
        return dist.new_group(backend="gloo")
    return dist.new_group(dist.get_process_group_ranks(group), backend="gloo", use_local_synchronization=True)


def _bind_gloo_among_ranks(group: Any) -> None:
    """Have gloo use the interface by which this rank reaches the others."""
    address = _address_towards(os.environ.get("MASTER_ADDR"))
    addresses: list[str | None] = [None] * dist.get_world_size(group)
    dist.all_gather_object(addresses, address, group)
    # On the master's own node its name may resolve to loopback. The route to any other node then shows the interface.
    reachable = [other for other in addresses if other and not ipaddress.ip_address(other).is_loopback]
    if reachable and address not in reachable:
        address = _address_towards(reachable[0])
    if address:
        bind_gloo_to(address)


def _address_towards(host: str | None) -> str | None:
    """Return this machine's address on its route to a host. Connecting a datagram socket sends nothing."""
    if not host:
        return None
    with suppress(OSError):
        family, socket_type, _, _, destination = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket_type) as probe:
            probe.connect(destination)
            return str(probe.getsockname()[0])
    return None
