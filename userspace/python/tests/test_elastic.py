"""Groups that lose and gain ranks."""

import json
import multiprocessing
import os
import random
import re
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import braid
from ranks import KILLED, LIMIT_SECONDS, Job, failure_of, run, seconds, torchrun

pytestmark = pytest.mark.newest_only


def start_alone():
    dist.init_process_group("braid", store=dist.HashStore(), rank=0, world_size=1, enable_reconfigure=True)


def exact_sum(step, count):
    world, ramp = dist.get_world_size(), torch.arange(count) % 251
    dist.all_reduce(total := ramp + step + dist.get_rank())
    assert torch.equal(total, world * (ramp + step) + sum(range(world)))


def diagnosis(directory):
    program = Path(os.environ["BRAID_TEST_XTASK"]).with_name("braid")
    return json.loads(subprocess.check_output([program, "diagnose", "--json", directory]))


def test_survivors_go_on_after_each_of_a_hundred_kills_under_loss_and_a_replacement_joins(lab, tmp_path):
    network, kills, size = lab("up", "--mbit", 500), 100, 4
    network.do("loss", 100)

    def member(name, first_turn):
        """Members are named by the order of their births. The oldest is killed in every turn, or else the youngest."""
        network.enter(name % size)
        os.environ.update(BRAID_IFNAME="eth0", BRAID_RECORD_DIR=str(tmp_path / "records"))
        notes = dist.FileStore(str(tmp_path / "notes"))
        start_alone()
        notes.set(f"handle {name}", dist._get_reconfigure_handle())
        for turn in range(first_turn, kills + 1):
            names = members_of(turn)
            handles = [notes.get(f"handle {each}").decode() for each in names]
            dist._reconfigure(2 * turn, handles, timeout=seconds(100)).wait()
            assert (dist.get_rank(), dist.get_world_size()) == (names.index(name), size)
            exact_sum(turn, 3000)
            notes.add(f"summed {turn}", 1)
            while notes.add(f"summed {turn}", 0) < size:
                time.sleep(0.002)
            if turn == kills:
                return
            [victim] = set(names) - set(members_of(turn + 1))
            if name == victim:
                threading.Timer(random.Random(turn).uniform(0, 0.01), os.kill, [os.getpid(), signal.SIGKILL]).start()
            with pytest.raises(dist.DistBackendError, match=f"rank {names.index(victim)}|reconfigured"):
                while True:
                    exact_sum(turn, [2, 6000][turn % 2])
            handles.pop(names.index(victim))
            dist._reconfigure(2 * turn + 1, handles, timeout=seconds(100)).wait()
            exact_sum(turn, 3000)

    def members_of(turn):
        names = list(range(size))
        for born in range(size, size + turn):
            names.pop(0 if born % 3 == 0 else -1)
            names.append(born)
        return names

    processes = {}
    try:
        for turn in range(kills + 1):
            for name in set(members_of(turn)) - set(processes):
                processes[name] = multiprocessing.get_context("fork").Process(target=member, args=[name, turn])
                processes[name].start()
            for name in set(members_of(turn)) - set(members_of(turn + 1) if turn < kills else []):
                processes[name].join(LIMIT_SECONDS)
                assert processes[name].exitcode == (-signal.SIGKILL if turn < kills else 0), (turn, name)
    finally:
        for process in processes.values():
            process.kill()
    report = diagnosis(tmp_path / "records")
    assert report["cause"] == "missing_rank" and not report["other_runs"], report


def test_a_group_grows_in_any_order_on_the_same_connections_and_refuses_bad_handles():
    def body(rank):
        notes = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), is_master=rank == 0)
        start_alone()
        assert dist._supports_reconfigure() and "_reconfigure" in failure_of(dist.barrier)
        notes.set(str(rank), own := dist._get_reconfigure_handle())
        handles = [notes.get(str(each)).decode() for each in range(3)]
        for bad in [own, own], [handles[rank - 1]]:
            with pytest.raises(ValueError, match="own, and each only once"):
                dist._reconfigure(1, bad)
        assert "bad address" in failure_of(dist._reconfigure, 1, [own, "nonsense"])
        if rank < 2:
            dist._reconfigure(1, handles[:2]).wait()
            exact_sum(0, 100_000)
            with pytest.raises(ValueError, match="new uuid"):
                dist._reconfigure(1, handles[:2])
        sent = braid.stats()["bytes_sent"]
        for uuid, members in enumerate([handles[::-1], set(handles)], 2):
            dist._reconfigure(uuid, members).wait()
            assert dist.get_rank() == (2 - rank if uuid == 2 else sorted(handles).index(own))
            exact_sum(uuid, 100_000)
        assert braid.stats()["bytes_sent"] > sent + 100_000
        body.notes = notes

    (job := Job(3, body, backend=None)).results()
    assert [log.count(" link udp") for log in job.output] == [1] * 3


@pytest.mark.parametrize("flags", [0, 1], ids=["default", "abort"])
def test_a_group_is_shrunk_twice_around_killed_ranks(flags):
    def body(rank):
        notes = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), is_master=False)
        for victim, place in (1, 1), (3, 2):
            exact_sum(0, 1)
            notes.set(f"{victim} {rank}", "")
            if rank == victim:
                notes.wait([f"{victim} {each}" for each in range(5) if each != 1])
                os.kill(os.getpid(), signal.SIGKILL)
            assert re.search(f"rank {place} |shrunk", failure_of(exact_sum, 0, 1_000_000))
            dist.shrink_group([place], shrink_flags=flags)
            exact_sum(1, 100_000)
        dist.barrier(dist.new_group())
        return dist.get_rank(), dist.get_world_size()

    assert run(5, body) == [(0, 3), KILLED, (1, 3), KILLED, (2, 3)]


def test_torchft_goes_from_quorum_to_quorum_on_one_endpoint():
    def body(rank):
        from braid.torchft import ProcessGroupBraid

        port, group = int(os.environ["MASTER_PORT"]), ProcessGroupBraid(seconds(100))
        body.notes = notes = dist.TCPStore("127.0.0.1", port, is_master=rank == 0)
        for quorum, members in enumerate([[0, 1, 2], [0, 2], [3, 2, 0]]):
            if rank not in members:
                continue
            group.configure(f"127.0.0.1:{port}/{quorum}", str(rank), members.index(rank), len(members), quorum)
            work = group.allreduce([tensor := torch.full((100_000,), rank + 1.0)], dist.AllreduceOptions())
            assert work.get_future().wait()[0].unique().item() == sum(members) + len(members) and not group.errored()
            notes.set(f"{quorum} {rank}", "")
            notes.wait([f"{quorum} {each}" for each in members])
            if quorum == 0:
                if rank == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                failure_of(group.allreduce([tensor], dist.AllreduceOptions()).wait)
                assert isinstance(group.errored(), dist.DistBackendError)
        group.shutdown()
        with pytest.raises(RuntimeError, match="in no braid group"):
            braid.stats()

    job = Job(4, body, backend=None)
    assert job.results() == [None, KILLED, None, None]
    assert [log.count(" link udp") for log in job.output] == [1] * 4


def test_torchrun_restarts_a_job_whose_rank_was_killed_and_diagnose_says_so(tmp_path, monkeypatch):
    (script := tmp_path / "job.py").write_text("""
import os, torch, torch.distributed as dist
dist.init_process_group("braid")
attempt, total = os.environ["TORCHELASTIC_RESTART_COUNT"], torch.ones(1)
if attempt == "0" and dist.get_rank() == 1:
    os.kill(os.getpid(), 9)
dist.all_reduce(total)
os.write(1, f"attempt {attempt} total {total.item()}\\n".encode())
""")
    monkeypatch.setenv("BRAID_RECORD_DIR", str(tmp_path / "records"))
    assert torchrun(2, "--max-restarts", 1, "--monitor-interval", 2, script).count("attempt 1 total 2.0") == 2
    report = diagnosis(tmp_path / "records")
    assert report["cause"] != "healthy" and not report["other_runs"], report
    assert report["findings"][0]["ranks"] == [1] or not report["run"]["earlier"], report
