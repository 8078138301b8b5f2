import asyncio
import os
import pickle
import signal
import subprocess

import pytest
import torch
import torch.distributed as dist

from ranks import KILLED, ROOT, run
from stand_in import Gpu

pytestmark = pytest.mark.newest_only


def pair(device="cpu"):
    from torch.distributed._transport import new_transport

    left, right = new_transport("braid", device, timeout=120), new_transport("braid", device, timeout=120)
    assert not left.connected() and left.connect(right.bind()) == 0 and left.connected()
    return left, right


def moves_bytes(left, right):
    source, target, back = torch.arange(300_000, dtype=torch.int32), *torch.zeros(2, 300_000, dtype=torch.int32)
    local, remote = left.register_memory(source), right.register_memory(target).to_remote_buffer()
    remote = type(remote).deserialize(pickle.loads(pickle.dumps(remote)).serialize())
    assert left.write(local.to_view()[4:], remote[:-4], notification=b"shifted") == 0
    assert right.wait_notifications() == [(left.peer_id, b"shifted")]
    assert torch.equal(target[:-1], source[1:]) and target[-1] == 0
    assert left.read(left.register_memory(back).to_mutable_view(), remote, async_op=True).wait()
    assert torch.equal(back, target)
    left.write_batch([(local.to_view(4 * at, 4), remote.slice(4 * (2999 - at), 4)) for at in range(3000)])
    assert torch.equal(target[:3000], source[:3000].flip(0))


@pytest.mark.parametrize("link", ["auto", "udp", "tcp"])
def test_reads_writes_batches_and_notifications(link):
    run(1, lambda _: moves_bytes(*pair()), backend=None, env={"BRAID_LINK": link})


def test_device_memory_goes_through_the_pinned_pipeline(tmp_path):
    subprocess.run([ROOT / "tests/gpu/stand-in", tmp_path], check=True)

    def body(_):
        _gpu = Gpu(tmp_path)
        moves_bytes(*pair(None))

    run(1, body, backend=None, env={"STAND_IN_CUDA_UNIFIED": "1"})


def test_misuse_is_refused_and_unregistered_memory_is_out_of_reach():
    def body(_):
        from torch.distributed._transport import _api

        left, right = pair()
        local, memory = left.register_memory(torch.ones(8)), right.register_memory(target := torch.zeros(4))
        view, remote = local.to_view(0, 16), memory.to_remote_buffer()
        assert isinstance(local, _api.Memory) and isinstance(remote, _api.RemoteBuffer)
        assert isinstance(local.to_mutable_view()[1:], _api.MutableMemoryView)
        for error, text, call in [
            (ValueError, "not within", lambda: left.write(local.to_view(), remote)),
            (TypeError, "mutable", lambda: left.read(view, remote)),
            (ValueError, "another transport", lambda: right.write(view, remote)),
            (ValueError, "not connected", lambda: right.write(memory.to_view(), local.to_remote_buffer())),
            (ValueError, "not connected", lambda: right.send_notification(left.peer_id, b"x")),
            (ValueError, "contiguous", lambda: left.register_memory(torch.ones(4, 4).T)),
            (ValueError, "no descriptor", lambda: type(remote).deserialize(b"x")),
            (ValueError, "bind", lambda: left.connect(b"\xff")),
        ]:
            with pytest.raises(error, match=text):
                call()
        right.unregister_memory(right.register_memory(target))
        with pytest.raises(dist.DistBackendError, match="withdrawn"):
            left.write(view, remote)
        assert not target.any() and right.wait_notifications(timeout=0) == []

        asyncio.run(left.write_async(view, right.register_memory(target).to_remote_buffer()))
        assert target.all()
        asyncio.run(left.close_async())
        with pytest.raises(RuntimeError, match="closed"):
            left.write(view, remote)

    run(1, body, backend=None)


def test_a_dead_peer_fails_a_transfer():
    def body(rank):
        from torch.distributed._transport import new_transport

        transport, store = new_transport("braid"), dist.distributed_c10d._get_default_store()
        transport.connect_rank(1 - rank, tag="test")
        memory = transport.register_memory(torch.zeros(1000))
        store.set(str(rank), memory.to_remote_buffer().serialize())
        if rank == 1:
            transport.wait_notifications()
            os.kill(os.getpid(), signal.SIGKILL)
        remote = type(memory.to_remote_buffer()).deserialize(store.get("1"))
        with pytest.raises(dist.DistBackendError):
            while True:
                transport.write(memory.to_view(), remote, notification=b"die")

    assert run(2, body, backend="gloo", env={"BRAID_PEER_TIMEOUT": "2"}) == [None, KILLED]
