"""The networks on which users of Gloo and of NCCL's sockets get stuck. Each host is a network namespace."""

import os
import subprocess
import time

import pytest
import torch
import torch.distributed as dist

import braid
from ranks import Job, check_usable, failure_of, run


def interface_after_use(rank):
    check_usable()
    return braid.stats()["interface"]


def add_docker_bridges(network):
    """As Docker does: the same address on every host. A default route through it makes it the obvious choice."""
    for host in range(2):
        network.shell(
            host,
            "ip link add docker0 type veth peer name container; ip address add 172.17.0.1/16 dev docker0;"
            "ip link set container up; ip link set docker0 up; ip route replace default via 172.17.0.2",
        )


def test_a_master_whose_own_name_is_127_0_1_1_is_reached_and_docker0_is_not_picked(lab, tmp_path):
    add_docker_bridges(network := lab("pair"))
    hosts, master = [0, 0, 1], network.address(0)

    def body(rank):
        (names := tmp_path / f"hosts{rank}").write_text(f"{master if hosts[rank] else '127.0.1.1'} node0\n")
        # This process has mounts of its own.
        subprocess.run(["mount", "--bind", names, "/etc/hosts"], check=True)
        dist.init_process_group("braid")
        return interface_after_use(rank)

    assert run(3, body, backend=None, lab=network, hosts=hosts, env={"MASTER_ADDR": "node0"}) == ["eth0"] * 3


@pytest.mark.newest_only
def test_the_interface_variables_of_nccl_and_gloo_are_honoured(lab):
    network = lab("pair", "--second-nic")
    for env, interface in [
        ({}, "eth0"),
        ({"NCCL_SOCKET_IFNAME": "=eth1"}, "eth1"),
        ({"NCCL_SOCKET_IFNAME": "^eth0,lo"}, "eth1"),
        ({"NCCL_SOCKET_IFNAME": "ib,eth"}, "eth0"),
        ({"GLOO_SOCKET_IFNAME": "eth1", "NCCL_SOCKET_IFNAME": "eth0"}, "eth1"),
        ({"BRAID_IFNAME": "eth0", "GLOO_SOCKET_IFNAME": "eth1"}, "eth0"),
    ]:
        assert run(2, interface_after_use, lab=network, env=env) == [interface] * 2, env
    refusal = lambda rank: failure_of(dist.init_process_group, "braid")  # noqa: E731
    for message in run(2, refusal, backend=None, lab=network, env={"NCCL_SOCKET_IFNAME": "=eth"}):
        assert "=eth" in message


@pytest.mark.newest_only
def test_where_udp_is_blocked_a_job_says_so_and_runs_on_tcp_unless_it_must_not(lab):
    (network := lab("up", "--hosts", 1)).do("block-udp")
    job = Job(2, lambda rank: (check_usable(), braid.stats()["tcp_bytes_sent"])[1], lab=network)
    assert all(job.results()) and all("by TCP alone" in log for log in job.output)
    refusal = lambda rank: failure_of(dist.init_process_group, "braid")  # noqa: E731
    messages = run(2, refusal, backend=None, lab=network, env={"BRAID_LINK": "udp"})
    for peer, message in zip([1, 0], messages, strict=True):
        assert f"rank {peer}" in message and "UDP is blocked" in message and "BRAID_PORTS" in message


@pytest.mark.newest_only
@pytest.mark.parametrize("narrow", ["route", "host"])
def test_large_messages_pass_where_mtus_differ(lab, narrow):
    network = lab("up", "--hosts", 1)
    network.do("mtu", 1400, "--silent") if narrow == "route" else network.shell(1, "ip link set eth0 mtu 1500")

    def body(rank):
        dist.all_reduce(tensor := torch.arange(500_000) + rank)
        assert torch.equal(tensor, 2 * torch.arange(500_000) + 1)

    run(2, body, lab=network)


def test_root_gets_af_xdp_on_request_and_keeps_it_across_a_fork(lab):
    def body(rank):
        if not (child := os.fork()):
            time.sleep(1)
            os._exit(0)
        for _ in range(50):
            check_usable()
        os.waitpid(child, 0)
        before = braid.stats()["xdp_bytes_sent"]
        for _ in range(50):
            check_usable()
        return braid.stats()["link"], braid.stats()["xdp_bytes_sent"] > before

    assert run(2, body, lab=lab("pair"), env={"BRAID_ATTACH": "1"}) == [("xdp", True)] * 2


@pytest.mark.newest_only
def test_a_user_without_privileges_gets_udp(lab):
    def body(rank):
        # The package may lie where that user cannot read.
        import braid._torch.classes

        os.chmod(os.environ["BRAID_RECORD_DIR"], 0o777)
        os.setuid(65534)
        dist.init_process_group("braid")
        check_usable()
        return braid.stats()["link"]

    assert run(2, body, backend=None, lab=lab("pair")) == ["udp"] * 2
