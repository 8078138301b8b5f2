"""braid for torchft, which must be installed: `Manager(pg=braid.torchft.ProcessGroupBraid(), ...)`."""

from __future__ import annotations

from datetime import timedelta

import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

from braid._torch.classes import whole_group
from braid._torch.process import Membership, process
from braid._torch.work import seconds, translated

__all__ = ["ProcessGroupBraid"]


class ProcessGroupBraid(ProcessGroupWrapper):
    """Replicas that stay from one quorum to the next keep their connections. `timeout` is for joining and each call."""

    def __init__(self, timeout: timedelta = timedelta(seconds=60)) -> None:
        super().__init__(timeout)
        self._membership: Membership | None = None

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        name, limit = f"quorum {self._quorum_id}", seconds(self._timeout, None)
        new = process.join(store, list(range(world_size)), rank, name, limit, succeeds=not dist.is_initialized())
        # A step is committed only if its collectives succeeded.
        new.scheduler.waits_block = True
        old, self._membership = self._membership, new
        if not old or old.endpoint is not new.endpoint:
            process.keep_listening(new.endpoint, self)
            if old:
                process.stop_listening(old.endpoint, self)
        return whole_group(store, new, self._timeout)

    def getBackendName(self) -> str:
        return "torchft-braid"

    def errored(self) -> Exception | None:
        cause = self._membership and self._membership.communicator.failure()
        return translated(cause) if cause else None

    def shutdown(self) -> None:
        if old := self._membership:
            self._membership = None
            process.leave(old)
            process.stop_listening(old.endpoint, self)
        super().shutdown()
