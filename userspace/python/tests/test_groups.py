"""Making, mixing and ending groups."""

import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import braid
from braid._torch.meeting import Meeting, NeverJoinedError
from ranks import Job, check_usable, failure_of, run, run_programs, seconds


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def test_overlapping_groups_share_one_endpoint_and_run_at_once():
    def body(rank):
        memberships = [[0, 1], [1, 2, 3], [0, 3], [2], [0, 1, 2, 3], [0, 1]]
        groups = [(ranks, dist.new_group(ranks)) for ranks in memberships]
        own = [(ranks, group, torch.full((50_000,), rank + 1)) for ranks, group in groups if rank in ranks]
        # In opposite orders on neighbouring ranks, which would be a deadlock if the groups shared a queue.
        works = [dist.all_reduce(tensor, group=group, async_op=True) for _, group, tensor in own[:: (-1) ** rank]]
        assert all(work.wait() for work in works)
        for ranks, group, tensor in own:
            assert tensor.unique().item() == sum(ranks) + len(ranks)
            dist.broadcast(tensor.fill_(rank), ranks[-1], group=group)
            assert tensor.unique().item() == ranks[-1]

    job = Job(4, body)
    job.results()
    assert [log.count(" link udp") for log in job.output] == [1] * 4


def test_a_group_made_by_its_members_alone_works_beside_another_default_backend():
    def body(rank):
        if rank > 0:
            check_usable(group := dist.new_group([1, 2], backend="braid", use_local_synchronization=True))
            assert dist.get_backend(group) == "braid"
            dist.destroy_process_group(group)

    run(3, body, backend="gloo")


def test_a_group_can_be_destroyed_and_made_again_on_the_same_store_without_a_leak():
    def body(rank):
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 3, rank == 0)
        usage = []
        for attempt in range(6):
            # The ranks change places, and one sits out every other time.
            world, place = 3 - attempt % 2, (rank + attempt) % 3
            if place < world:
                dist.init_process_group("braid", store=store, rank=place, world_size=world)
                check_usable(group := dist.new_group())
                work = dist.all_reduce(tensor := torch.ones(1_000_000), async_op=True)
                unmatched = [dist.irecv(torch.ones(1), group=each) for each in (None, group)]
                future = unmatched[1].get_future() if attempt == 5 else None
                dist.destroy_process_group()
                assert all(failure_of(each.wait) for each in unmatched) and (not future or future.done())
                assert work.is_completed() and tensor.unique().item() == world
                assert "destroyed" in failure_of(group.allreduce, [tensor])
                usage.append((descriptors(), threading.active_count()))
            store.set(f"{attempt}/{rank}", "")
            store.wait([f"{attempt}/{peer}" for peer in range(3)])
        assert len(set(usage)) == 1
        with pytest.raises(RuntimeError, match="in no braid group"):
            braid.stats()
        body.store = store

    run(3, body, backend=None)


@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("first_world", [2, 3, 4])
def test_a_meeting_ignores_what_finished_and_unfinished_ones_left_in_the_store(late, first_world):
    store = dist.HashStore()

    def attend(label, world, place, timeout, delay=0.0):
        threading.Event().wait(delay)
        meeting = Meeting(store, list(range(world)), place, timeout)
        return [meeting.exchange(f"{label}{turn}{place}") for turn in "ab"]

    with ThreadPoolExecutor(4) as pool:
        for absent in [None, 1, None, 0]:
            earlier = [
                pool.submit(attend, "old", first_world, n, 0.2 if absent in (0, 1) else 60)
                for n in range(first_world)
                if n != absent
            ]
            assert {type(each.exception()) for each in earlier} == {type(None) if absent is None else NeverJoinedError}
            now = [pool.submit(attend, "x", 3, place, 60, 0.1 * (place == late)) for place in range(3)]
            assert [each.result() for each in now] == [[["xa0", "xa1", "xa2"], ["xb0", "xb1", "xb2"]]] * 3


def test_importing_torch_registers_the_backend_and_loads_no_native_code():
    check = "import sys, torch; print(torch.distributed.is_backend_available('braid'), 'braid._native' in sys.modules)"
    [(code, output)] = run_programs(1, ["-c", check])
    assert (code, output.split()[-2:]) == (0, ["True", "False"])


def test_braid_serves_the_cpu_beside_another_backend_or_says_that_torch_would_drop_it():
    def refused(rank):
        with pytest.raises(ValueError, match=r'would drop the other backend of "cpu:braid,cuda:nccl".*new_group'):
            dist.init_process_group("cpu:braid,cuda:nccl")

    def body(rank):
        before = braid.stats()["bytes_sent"]
        dist.all_reduce(torch.ones(100_000))
        assert braid.stats()["bytes_sent"] - before >= 400_000
        return [dist.group.WORLD._get_backend(torch.device(device)).name() for device in ("cpu", "cuda")]

    if torch.__version__ < "2.9":
        run(1, refused, backend=None)
    else:
        # Gloo stands in for NCCL, which torch does not start without a GPU.
        assert run(2, body, backend="cpu:braid,cuda:gloo") == [["braid", "gloo"]] * 2


@pytest.mark.newest_only
@pytest.mark.parametrize("backend", ["braid", "cpu:braid,cuda:gloo"])
def test_a_group_can_be_split(backend):
    def body(rank):
        check_usable(half := dist.split_group(split_ranks=[[0, 2], [1, 3]]))
        check_usable(dist.split_group(half, [[0], [1]]))
        return dist.get_process_group_ranks(half)

    assert run(4, body, backend=backend) == [[0, 2], [1, 3]] * 2


def test_a_bad_setting_on_one_rank_is_reported_by_all():
    def body(rank):
        if rank == 1:
            os.environ["BRAID_PATHS"] = "many"
        return failure_of(dist.init_process_group, "braid")

    for message in run(3, body, backend=None):
        assert "rank 1 cannot start" in message and "BRAID_PATHS" in message


def test_ranks_that_never_join_a_group_are_named():
    def body(rank):
        if rank in (0, 2):
            return failure_of(dist.new_group, timeout=seconds(5))

    for message in run(4, body)[::2]:
        assert "ranks 1, 3 did not join the group within 5 s" in message


def separate_group(store, name, place, size, timeout=100):
    """A group with its own store and numbering, as trainers make with inference servers."""
    c10d, store = dist.distributed_c10d, dist.PrefixStore(name, store)
    how = {"group_name": name, "timeout": seconds(timeout)}
    group, _ = c10d._new_process_group_helper(size, place, [], dist.Backend("braid"), store, **how)
    c10d._world.pg_group_ranks[group] = {member: member for member in range(size)}
    return group


def sum_in(group, value):
    dist.all_reduce(tensor := torch.full((100_000,), value), group=group)
    return tensor.unique().item()


def client_of_store():
    """One for each thread, since a client does one thing at a time."""
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)


@pytest.mark.parametrize("meeting_place", ["tcp", "file"])
def test_jobs_that_are_each_on_one_host_make_a_group_together(lab, tmp_path, meeting_place):
    network = lab("pair")

    def body(rank):
        if meeting_place == "tcp":
            host = os.environ["MASTER_ADDR"] if rank == 2 else "127.0.0.1"
            body.store = dist.TCPStore(host, int(os.environ["MASTER_PORT"]), is_master=rank == 0)
        else:
            body.store = dist.FileStore(str(tmp_path / "both"))
        os.environ["MASTER_ADDR"] = "localhost"
        own = dist.FileStore(str(tmp_path / "first")) if rank < 2 else dist.HashStore()
        dist.init_process_group("braid", store=own, rank=rank % 2, world_size=2 - rank // 2)
        interfaces = [braid.stats()["interface"]]
        group = separate_group(body.store, "weights", rank, 3)
        assert sum_in(group, rank + 1) == 6
        check_usable()
        check_usable(dist.new_group())
        interfaces.append(braid.stats()["interface"])
        dist.destroy_process_group(group)
        check_usable()
        return [*interfaces, braid.stats()["interface"]]

    assert run(3, body, backend=None, lab=network, hosts=[0, 0, 1]) == [["lo", "eth0", "lo"]] * 3


@pytest.mark.newest_only
def test_a_later_group_takes_the_interface_that_leads_to_its_own_store(lab):
    network = lab("pair", "--second-nic")
    address = network.shell(0, "ip -4 -brief address show eth1").split()[-1].partition("/")[0]

    def body(rank):
        group = separate_group(dist.TCPStore(address, int(os.environ["MASTER_PORT"])), "second", rank, 2)
        assert sum_in(group, rank + 1) == 3
        check_usable()
        return braid.stats()["interface"]

    assert run(2, body, lab=network) == ["eth1"] * 2


@pytest.mark.newest_only
def test_loopback_is_named_as_the_cause_when_a_variable_keeps_a_rank_there(lab):
    def body(rank):
        if rank == 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        return failure_of(dist.init_process_group, "braid")

    for message in run(2, body, backend=None, lab=lab("pair")):
        assert "rank 1 cannot start: it listens on 127.0.0.1" in message and "GLOO_SOCKET_IFNAME" in message


@pytest.mark.newest_only
def test_a_job_on_one_host_needs_no_network(lab, tmp_path):
    (network := lab("pair")).shell(0, "ip link delete eth0")

    def body(rank):
        dist.init_process_group("braid", f"file://{tmp_path}/store", rank=rank, world_size=3)
        check_usable()
        part = dist.new_group([0, 2])
        if rank != 1:
            check_usable(part)
        return braid.stats()["interface"]

    env = {"MASTER_ADDR": "localhost"}
    assert run(3, body, backend=None, lab=network, hosts=[0] * 3, env=env) == ["lo"] * 3


def test_a_group_that_waits_for_a_late_member_holds_up_no_other():
    def body(rank):
        def serve(client):
            return sum_in(separate_group(client_of_store(), f"client{client}", min(rank, 1), 2, 30), client)

        notes = client_of_store()
        if rank == 0:
            with ThreadPoolExecutor(1) as pool:
                late = pool.submit(serve, 1)
                time.sleep(0.5)
                return [serve(2), notes.set("served", ""), late.result()][::2]
        if rank == 1:
            notes.wait(["served"])
        return serve(rank)

    assert run(3, body) == [[4, 2], 2, 4]


def test_groups_of_the_same_ranks_that_are_made_at_once_stay_apart():
    def body(rank):
        def use(number):
            together.wait()
            group = separate_group(stores[number], f"{turn}/{number}", rank, 3)
            return [sum_in(group, 10**number) for _ in range(3)]

        stores, together = [client_of_store() for _ in range(5)], threading.Barrier(5)
        for turn in range(3):  # noqa: B007
            with ThreadPoolExecutor(5) as pool:
                assert list(pool.map(use, range(5))) == [[3 * 10**number] * 3 for number in range(5)]

    run(3, body)


@pytest.mark.parametrize("wait", ["small", "large", "message"])
def test_after_a_time_out_old_and_new_groups_work_and_the_latecomers_data_lands_nowhere(wait):
    def body(rank):
        spare, doomed, notes = dist.new_group(), dist.new_group(), client_of_store()
        check_usable(spare)
        doomed._get_backend(torch.device("cpu")).set_timeout(seconds(0.3))
        tensor = torch.full((100_000 if wait == "large" else 1,), 1000)
        if rank == 1:
            notes.wait(["timed out"])
        if wait == "message":
            message = failure_of(dist.send if rank else dist.recv, tensor, 1 - rank, group=doomed)
        else:
            message = failure_of(lambda: (dist.all_reduce(tensor, group=doomed), dist.barrier(doomed)))
        notes.set("timed out", "")
        for group in dist.new_group(), spare, dist.group.WORLD:
            check_usable(group)
            assert sum_in(group, rank + 1) == 3
        return message

    assert all("rank 1 never arrived" in message for message in run(2, body, env={"BRAID_LINK": "udp"}))


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        while Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "T":
            time.sleep(0.01)
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.newest_only
def test_making_a_group_ends_in_time_when_the_stores_process_is_stopped():
    def body(rank):
        notes = client_of_store()
        if rank == 0:
            notes.set("pid", str(os.getpid()))
        else:
            with stopped(int(notes.get("pid"))):
                assert "store did not answer" in failure_of(dist.new_group, timeout=seconds(0.2))
        check_usable()

    run(2, body)


@pytest.mark.newest_only
def test_a_rank_that_stops_inside_a_call_is_named_by_that_call_or_by_the_groups_end():
    def body(rank):
        groups, tensors = [dist.new_group() for _ in range(2)], [torch.ones(1), torch.ones(1_000_000)]
        notes, before = client_of_store(), braid.stats()["bytes_sent"]
        if rank == 1:
            works = [dist.all_reduce(each, group=its, async_op=True) for each, its in zip(tensors, groups, strict=True)]
            # Until both have sent their signatures.
            while braid.stats()["bytes_sent"] < before + 128:
                time.sleep(0.01)
            notes.set("pid", str(os.getpid()))
            assert "rank 1 stopped answering" in failure_of(works[1].wait)
        else:
            with stopped(int(notes.get("pid"))):
                for group in groups:
                    group._get_backend(torch.device("cpu")).set_timeout(seconds(0.5))
                dist.all_reduce(tensors[0], group=groups[0])
                dist.destroy_process_group(groups[0])
                assert "rank 1 stopped answering" in failure_of(dist.all_reduce, tensors[1], group=groups[1])
        check_usable()
        check_usable(dist.new_group())

    (job := Job(2, body)).results()
    assert re.search("the close of group .* timed out .* rank 1 stopped answering", job.output[0])


def test_braid_log_silences_the_line_about_the_link():
    job = Job(1, lambda rank: check_usable(), env={"BRAID_LOG": "warn"})
    job.results()
    assert "link" not in job.output[0]


@pytest.mark.parametrize("link", ["auto", "udp"])
def test_ranks_talk_again_in_a_new_group_after_the_peer_time_out(link):
    def body(rank):
        notes, old = client_of_store(), dist.new_group()
        check_usable(old)
        if rank == 1:
            notes.set("pid", str(os.getpid()))
            notes.wait(["given up"])
            assert "no answer" in failure_of(check_usable, old)
        else:
            with stopped(int(notes.get("pid"))):
                message = failure_of(check_usable, old)
            assert "rank 1" in message and "is stopped" in message, message
            notes.set("given up", "")
        check_usable(dist.new_group())

    run(2, body, env={"BRAID_LINK": link, "BRAID_PEER_TIMEOUT": "3"})
