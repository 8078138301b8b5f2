"""Which interface a group uses. A host's own name is never looked up: it is often 127.0.1.1."""

from __future__ import annotations

import os
import socket
from collections import Counter
from ipaddress import ip_address
from pathlib import Path
from typing import TypedDict

import torch.distributed as dist

from braid import _native

# A UDP socket needs some port to connect to, which looks up the route and sends nothing.
_DISCARD_PORT = 9
# With any of these the user, and not the route, has decided where the endpoint is.
_CHOSEN_BY = ("BRAID_IFNAME", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "BRAID_ADVERTISE")


class Whereabouts(TypedDict):
    # The same for ranks that share a loopback interface.
    host: str
    # The address from which this host reaches the master, unless that is a loopback address.
    source: str | None
    # Of the endpoints that the process has open.
    ips: list[str]
    # Whether the group is as large as the process's default one.
    is_whole_job: bool


def whereabouts(store: dist.Store, ips: list[str], is_whole_job: bool) -> Whereabouts:
    try:
        host = f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        host = socket.gethostname()
    return {"host": host, "source": _source_towards(_master(store)), "ips": ips, "is_whole_job": is_whole_job}


def route_to(own: Whereabouts, members: list[Whereabouts]) -> str | None:
    """An address that the interface must hold or reach; `None` for the default route's."""
    if elsewhere := [member for member in members if member["host"] != own["host"]]:
        # On the master's own host its name may mean loopback, so the way back to another host decides.
        return own["source"] or next((member["source"] for member in elsewhere if member["source"]), None)
    # Any interface will do, so as few endpoints as possible are opened.
    if in_use := Counter(ip for member in members for ip in member["ips"]):
        return in_use.most_common(1)[0][0]
    return "127.0.0.1" if any(member["is_whole_job"] for member in members) else own["source"]


def route_to_strangers(store: dist.Store) -> str | None:
    """For members that are yet to come, and may be anywhere unless the store takes only callers from this host."""
    master = _master(store)
    return _source_towards(master) or ("127.0.0.1" if master in ("127.0.0.1", "::1", "localhost") else None)


def serves(ip: str, route: str | None) -> bool:
    """Whether the endpoint at `ip` will do for a group that needs `route`."""
    if ip == route:
        return True
    if _is_loopback(ip):
        return route is not None and _is_loopback(route)
    return route is None or any(map(os.environ.get, _CHOSEN_BY)) or ip == _source_towards(route)


def ensure_reachable(endpoint: _native.Endpoint, members: list[Whereabouts]) -> None:
    if _is_loopback(endpoint.ip) and len({member["host"] for member in members}) > 1:
        variable = next(filter(os.environ.get, _CHOSEN_BY), None)
        fix = f"change or unset {variable}" if variable else "name one that leads to them in BRAID_IFNAME"
        raise _native.Error(
            f"it listens on {endpoint.ip}, of interface {endpoint.interface}, and the group has ranks on other hosts, "
            f"which cannot reach that; {fix}"
        )


def interface_patterns() -> str | None:
    """The interfaces that the user has named for Gloo or NCCL, in NCCL's syntax."""
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        return f"={names}"
    return os.environ.get("NCCL_SOCKET_IFNAME") or None


def _master(store: dist.Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return str(store.host) if isinstance(store, dist.TCPStore) else os.environ.get("MASTER_ADDR")


def _source_towards(host: str | None) -> str | None:
    if not host:
        return None
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((host, _DISCARD_PORT))
            source: str = probe.getsockname()[0]
    except OSError:
        # The store may be reached by IPv6, which braid does not speak.
        return None
    return None if _is_loopback(source) else source


def _is_loopback(ip: str) -> bool:
    return ip_address(ip).is_loopback
