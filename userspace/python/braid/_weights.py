"""Publishing a model's weights to processes that share no group with the trainer. It loads torch only when used."""

from __future__ import annotations

import operator
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

# After a publisher has moved on or died in the middle of an update.
_RETRY_SECONDS = 0.02


class Publisher:
    """Offers versions of a model at `address`, a `HOST:PORT` of this host.

    Port 0 takes any, which `address` then shows. If the model is sharded, every rank makes one with the same address,
    which is on any of their hosts.
    """

    def __init__(self, address: str, *, traffic_class: str = "low") -> None:
        import torch.distributed as dist

        from braid import _native

        self._tracker: _native.Tracker | None = None
        self._not_listening: ConnectionError | None = None
        try:
            self._tracker = _native.Tracker(address)
        except ConnectionError as error:
            # Another rank may be the one that listens. Only the model tells whether this one has a part in it.
            if not dist.is_initialized():
                raise
            self._not_listening = error
        self.address = self._tracker.address if self._tracker else address
        self._native = _native.Publisher(self.address, traffic_class)

    def publish(self, state: Mapping[str, Tensor], step: int) -> None:
        """Makes `state` the newest version. Returns once the tensors may change again; waits for no subscriber."""
        from braid._torch.shards import Part

        part = Part(state)
        if self._not_listening and part.place[1] == 1:
            raise ConnectionError(f"{self._not_listening}, and publish a model that is not sharded from one rank only")
        self._native.publish(part.spans, part.element_sizes, part.description, operator.index(step), part.place)

    def stats(self) -> dict[str, int]:
        """Its endpoint's counters, such as `bytes_sent`."""
        return self._native.counters()

    def close(self) -> None:
        """Ends at once. A subscriber in the middle of an update keeps its old version."""
        self._native.close()
        if self._tracker:
            self._tracker.close()

    def __enter__(self) -> Publisher:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Subscriber:
    """Takes versions from the publisher at `address`, which may start later or start again."""

    def __init__(self, address: str, *, traffic_class: str = "low") -> None:
        from braid import _native

        self._native, self._lock = _native.Subscriber(address, traffic_class), threading.Lock()

    def update(self, state: Mapping[str, Tensor], timeout: float | None = None) -> int:
        """Waits for a version newer than the last that it took, writes it into `state` and returns its step.

        After any error, `state` is as it was. `TimeoutError` comes after `timeout` seconds, and `ValueError` lists the
        names, shapes and types that differ from the publisher's.
        """
        from braid._native import Stale
        from braid._torch.shards import Targets

        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must be None or seconds from 0 up, not {timeout}")
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        with self._lock:
            while True:
                try:
                    step, descriptions = self._native.wait(max(deadline - time.monotonic(), 0))
                    targets = Targets(state, descriptions)
                    self._native.take(targets.order, targets.spans, max(deadline - time.monotonic(), 0))
                    targets.stage.store()
                    return step
                except Stale as error:
                    if time.monotonic() > deadline:
                        raise TimeoutError(str(error)) from None
                    time.sleep(_RETRY_SECONDS)
                finally:
                    self._native.decline()

    def stats(self) -> dict[str, int]:
        """Its endpoint's counters, such as `bytes_sent`, which is mostly what it has relayed."""
        return self._native.counters()

    def close(self) -> None:
        self._native.close()

    def __enter__(self) -> Subscriber:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
