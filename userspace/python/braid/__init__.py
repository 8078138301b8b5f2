"""A multipath transport for distributed training, as the `torch.distributed` backend "braid".

torch finds the backend by itself: `init_process_group("braid")` needs no import of this package. `Dataset` gives data
loaders their files, and needs no torch. `Publisher` and `Subscriber` carry weights from one job to others.
"""

# torch imports this module whenever it is imported itself, so it loads neither torch nor the native library.
from __future__ import annotations

import sys
from typing import Any, TypedDict

from braid._dataset import CacheStats, Dataset, DatasetServer, ServerStats
from braid._weights import Publisher, Subscriber

__all__ = [
    "CacheStats",
    "Dataset",
    "DatasetServer",
    "Publisher",
    "ServerStats",
    "Stats",
    "Subscriber",
    "register",
    "stats",
]


class Stats(TypedDict):
    """This process's newest endpoint, and the totals of all that it has open."""

    link: str
    interface: str
    bytes_sent: int
    bytes_retransmitted: int
    xdp_bytes_sent: int
    kernel_bytes_sent: int
    tcp_bytes_sent: int
    shm_bytes_sent: int


def stats() -> Stats:
    """Which link this process uses, and what each has carried. Raises `RuntimeError` unless it is in a braid group."""
    from braid._torch.process import process

    return process.stats()


def register() -> None:
    """Tells torch of the backend. Needed only where `TORCH_DEVICE_BACKEND_AUTOLOAD=0` keeps torch from asking."""
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend("braid", _create, extended_api=True, devices=["cpu", "cuda"])


def _create(options: Any, _backend_options: object) -> Any:
    from braid._torch import classes

    if getattr(options, "enable_reconfigure", False):
        from braid._torch import elastic

        return elastic.create(options)
    # Only the caller's frame tells whether other backends are to share the group.
    return classes.create(options, sys._getframe(1).f_locals.get("backend_config"))


def __getattr__(name: str) -> str:
    if name != "__version__":
        raise AttributeError(f"module 'braid' has no attribute {name!r}")
    from importlib.metadata import version

    return version("braid")


if "torch" in sys.modules:
    register()
