"""Jobs across a long route, and on public addresses. Those exist only inside the lab's namespaces."""

import os
import socket
import time
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist

import braid
from ranks import run

pytestmark = pytest.mark.newest_only


def test_across_a_lossy_long_route_sums_are_exact_and_a_large_send_needs_no_receive(lab):
    cloud = lab("cloud", "--rtt-us", 20_000, "--spread-us", 2000, "--loss", 50, "--flow-mbit", 40, "--mtu", 1500)

    def body(rank):
        for count in (3, 300_001, 2_500_003):
            dist.all_reduce(total := torch.arange(count) * (rank + 1))
            assert torch.equal(total, 3 * torch.arange(count))
        dist.send(torch.full((500_000,), rank), 1 - rank)
        dist.recv(received := torch.full((500_000,), -1), 1 - rank)
        assert received.eq(1 - rank).all()
        start = time.monotonic()
        dist.barrier(), dist.barrier(), dist.barrier()
        assert time.monotonic() - start >= 0.02
        return braid.stats()["bytes_retransmitted"]

    assert all(run(2, body, lab=cloud, env={"BRAID_COMPRESS": "0"}))


@pytest.mark.parametrize(
    ("network", "settings", "link", "is_readable"),
    [
        ("11.0.0", ("", ""), "udp", False),
        ("11.0.0", ("0", ""), "tcp", False),
        ("11.0.0", ("", "0"), "udp", False),
        ("11.0.0", ("0", "0"), "udp", True),
        ("10.0.0", ("", ""), "udp", True),
    ],
)
def test_a_public_address_is_encrypted_unless_both_ends_decline(lab, network, settings, link, is_readable):
    pair, secret = lab("pair"), b"a gradient that nobody may read "
    for host in (0, 1):
        pair.shell(host, f"ip address flush dev eth0; ip address add {network}.{host + 1}/24 dev eth0")

    def body(rank):
        os.environ.update({"BRAID_ENCRYPT": settings[rank]} if settings[rank] else {})
        dist.init_process_group("braid")
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.htons(3)) as tap:
            dist.barrier()
            sent, captured = torch.tensor(list(secret * 1000), dtype=torch.uint8), b""
            dist.broadcast(received := sent * (rank == 0), 0)
            assert torch.equal(received, sent)
            with suppress(BlockingIOError):
                while True:
                    captured += tap.recv(1 << 16)
        assert len(captured) > 10_000
        return secret in captured

    env = {"MASTER_ADDR": f"{network}.1", "BRAID_LINK": link, "BRAID_COMPRESS": "0"}
    assert run(2, body, backend=None, lab=pair, env=env) == [is_readable] * 2
