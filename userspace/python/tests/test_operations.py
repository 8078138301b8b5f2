"""What the comparison with Gloo does not reach: order, futures, odd tensors, and torch's layers above the backend."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from ranks import all_gather_single, check_usable, reduce_scatter_single, run


def full(value, size=5):
    return torch.full((size,), float(value))


def test_blocking_and_async_collectives_run_in_the_order_of_their_calls():
    def body(rank):
        tensor = torch.ones(200_000, dtype=torch.int64)[::2]
        works = [dist.all_reduce(tensor, async_op=True) for _ in range(10)]
        dist.all_reduce(tensor)
        assert all(work.is_completed() and work.wait() for work in works)
        return tensor.unique().tolist()

    assert run(3, body) == [[3**11]] * 3


def test_an_async_collective_goes_on_without_a_wait():
    def body(rank):
        work = dist.all_reduce(tensor := full(rank + 1, 1_000_000), async_op=True)
        while not work.is_completed():
            time.sleep(0.01)
        return tensor.unique().item(), work.result()[0].unique().item()

    assert run(2, body) == [(3, 3)] * 2


def test_a_futures_callback_may_start_a_collective_and_wait_for_it():
    def again(future):
        return dist.all_reduce(future.value()[0] + 1, async_op=True).get_future().wait()[0]

    def body(rank):
        totals = []
        for step in range(50):
            work = dist.all_reduce(full(step), async_op=True)
            # So that on some ranks the future is complete before it has its callback.
            time.sleep(0.005 * (step % 3 == rank))
            future = work.get_future().then(again)
            dist.all_reduce(later := full(1, 9))
            totals.append((future.wait()[0].item(), later[0].item()))
        return totals

    assert run(2, body) == [[(2 * (2 * step + 1), 2) for step in range(50)]] * 2


def test_a_waiting_collective_lets_other_threads_run():
    def body(rank):
        store = dist.distributed_c10d._get_default_store()
        if rank == 0:
            threading.Timer(0.5, store.set, ["go", ""]).start()
        else:
            store.wait(["go"])
        check_usable()

    run(2, body)


def test_messages_match_by_tag_and_from_any_source():
    def body(rank):
        if rank > 0:
            for work in [dist.isend(full(10 * rank + tag, 100_000), 0, tag=tag) for tag in (1, 2)]:
                work.wait()
            return None
        tensor, seen = full(0, 100_000), []
        for tag in (2, 2, 1, 1):
            source = dist.recv(tensor, tag=tag)
            seen.append((source, tensor.unique().item()))
        return sorted(seen[:2]), sorted(seen[2:])

    assert run(3, body)[0] == ([(1, 12), (2, 22)], [(1, 11), (2, 21)])


def test_a_batch_of_large_sends_and_receives_does_not_block_itself():
    def body(rank):
        received = [full(0, 2_000_000)[::2] for _ in range(2)]
        neighbours = [(rank + 1) % 3, (rank - 1) % 3]
        batch = [dist.P2POp(dist.isend, full(rank, 1_000_000), peer) for peer in neighbours]
        batch += [dist.P2POp(dist.irecv, tensor, peer) for tensor, peer in zip(received, neighbours, strict=True)]
        works = dist.batch_isend_irecv(batch)
        check_usable()
        works[-1].get_future().wait()
        while not all(work.is_completed() for work in works):
            time.sleep(0.01)
        return [tensor.unique().item() for tensor in received]

    assert run(3, body) == [[1, 2], [2, 0], [0, 1]]


def test_objects_travel_by_every_object_collective():
    def body(rank):
        own, everyone = {"rank": "x" * 1000 * rank}, [{"rank": "x" * 1000 * peer} for peer in range(3)]
        dist.all_gather_object(gathered := [None] * 3, own)
        dist.broadcast_object_list(broadcast := [own], src=2)
        dist.scatter_object_list(scattered := [None], everyone[::-1], src=1)
        dist.gather_object(own, at_root := [None] * 3 if rank == 0 else None)
        assert (gathered, broadcast, scattered) == (everyone, everyone[2:], [everyone[2 - rank]])
        if rank == 0:
            assert dist.recv_object_list(message := [None], 1) == 1
            assert (at_root, message) == (everyone, [everyone[1]])
        elif rank == 1:
            dist.send_object_list([own], 0)

    run(3, body)


def test_functional_collectives_and_distributed_tensors_work_on_a_two_dimensional_mesh():
    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
        inner, own = mesh["inner"], full(rank, 2)
        pair = [rank & 2, rank | 1]
        assert functional.all_reduce(own, "avg", mesh["outer"]).tolist() == [rank % 2 + 1] * 2
        assert functional.all_gather_tensor(own, 0, inner)[::2].tolist() == pair
        assert functional.reduce_scatter_tensor(own, "sum", 0, inner).tolist() == [sum(pair)]
        assert functional.all_to_all_single(own, None, None, inner).tolist() == pair
        assert functional.broadcast(own, 1, inner).tolist() == [pair[1]] * 2
        assert [each.tolist() for each in functional.all_reduce_coalesced([own, own[:1]], "max", inner)] == [
            [pair[1]] * 2,
            [pair[1]],
        ]
        # Its result is a wrapper with no memory of its own.
        dist.all_reduce(wrapped := functional.all_reduce(own, "sum", inner))
        assert wrapped.tolist() == [12, 12]

        whole = torch.arange(35.0).view(5, 7)
        sharded = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
        assert torch.equal(sharded.redistribute(mesh, [Shard(1), Replicate()]).full_tensor(), whole)
        assert torch.equal((sharded @ sharded.t()).full_tensor(), whole @ whole.t())

    run(4, body)


@pytest.mark.parametrize("device", [None, torch.device("cpu")])
def test_the_coalescing_manager_runs_all_of_its_collectives(device):
    def body(rank):
        reduced, gathered, scattered = [full(rank + 1), full(2, 3).long()], [full(0, 4), full(0, 2)], [full(0, 1)]
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            for tensor in reduced:
                dist.all_reduce(tensor)
        manager.wait()
        with dist._coalescing_manager(device=device):
            for tensor in gathered:
                all_gather_single(tensor, full(rank, len(tensor) // 2))
        with dist._coalescing_manager(device=device):
            reduce_scatter_single(scattered[0], full(rank + 2, 2))
        return [tensor.tolist() for tensor in reduced + gathered + scattered]

    assert run(2, body) == [[[3] * 5, [4] * 3, [0, 0, 1, 1], [0, 1], [5]]] * 2


def test_a_groups_own_methods_take_their_short_forms():
    def body(rank):
        group, tensors = dist.group.WORLD, [full(rank + 1) for _ in range(6)]
        group.allreduce(tensors[0]).wait()
        group.allreduce([tensors[1]], dist.ReduceOp.MIN).wait()
        group.broadcast(tensors[2], root=1).wait()
        group.allgather(tensors[3:5], full(rank + 7)).wait()
        group.reduce_scatter(tensors[5], [full(2), full(2)]).wait()
        return [tensor.unique().item() for tensor in tensors]

    assert run(2, body) == [[3, 1, 2, 7, 8, 4]] * 2


def test_sparse_all_reduce_gives_gloos_answer():
    def body(rank):
        gloo = dist.new_group(backend="gloo")
        for shape in [(), (3,)]:
            generator = torch.Generator().manual_seed(rank)
            indices = torch.randint(6, (2, 4 * rank), generator=generator)
            values = torch.randint(9, (4 * rank, *shape), generator=generator).float()
            ours, theirs = (torch.sparse_coo_tensor(indices.clone(), values.clone(), (6, 6, *shape)) for _ in range(2))
            dist.all_reduce(ours, async_op=bool(shape))
            dist.barrier()
            dist.all_reduce(theirs, group=gloo)
            assert torch.equal(ours.to_dense(), theirs.to_dense())
            assert ours.is_coalesced() and ours._nnz() > 0

    run(3, body)


def test_lists_may_hold_a_different_size_for_each_rank():
    def body(rank):
        dist.all_gather(gathered := [full(9, 1000 * peer) for peer in range(3)], full(rank, 1000 * rank))
        dist.reduce_scatter(own := full(9, 1000 * rank), [full(rank + peer, 1000 * peer) for peer in range(3)])
        assert torch.cat(gathered).tolist() == [1] * 1000 + [2] * 2000
        assert own.tolist() == [3 + 3 * rank] * 1000 * rank

    run(3, body)


def test_inputs_and_outputs_may_share_memory():
    def body(rank):
        size = 100_000
        whole = full(rank, 3 * size)
        all_gather_single(whole, whole.chunk(3)[rank])
        assert whole.unique_consecutive().tolist() == [0, 1, 2]
        reduce_scatter_single(whole.chunk(3)[rank], whole)
        assert whole.chunk(3)[rank].unique().item() == 3 * rank
        whole = torch.arange(3.0).repeat_interleave(size) + 10 * rank
        dist.all_to_all_single(whole, whole)
        assert whole.unique_consecutive().tolist() == [rank, 10 + rank, 20 + rank]
        all_gather_single(whole, whole.chunk(3)[0])
        assert whole.unique_consecutive().tolist() == [0, 1, 2]
        dist.all_gather([same := full(9, size)] * 3, full(rank, size))
        assert same.unique().item() == 2

    run(3, body)


@pytest.mark.parametrize("async_op", [False, True])
def test_tensors_are_reduced_by_their_values_whatever_their_strides_or_mode(async_op):
    def reduced(tensor):
        if work := dist.all_reduce(tensor, async_op=async_op):
            work.wait()
        return tensor

    def body(rank):
        whole = torch.arange(120.0).view(2, 3, 4, 5)
        # The ranks disagree on the layout, and what lies between a view's elements must stay.
        layout = torch.channels_last if rank else torch.contiguous_format
        assert torch.equal(reduced(whole.clone(memory_format=layout)), 2 * whole)
        assert torch.equal(reduced((copy := whole.clone())[..., 1::2].transpose(0, 2))._base, copy)
        assert torch.equal(copy, whole * torch.tensor([1, 2, 1, 2, 1]))
        assert reduced(torch.tensor(3.0)).item() == 6
        assert reduced(torch.nn.Parameter(torch.ones(3, 2).t())).unique().item() == 2
        # Its sign is a flag, and not in its memory.
        all_gather_single(signs := full(0, 2), torch.tensor([1j]).conj().imag)
        assert signs.tolist() == [-1, -1]
        with torch.inference_mode():
            assert reduced(torch.ones(4, 2).t()).unique().item() == reduced(torch.ones(4)).unique().item() == 2
        dist.broadcast(small := full(rank + 1).to(torch.float8_e5m2), 1)
        dist.all_gather(shorts := [full(0).short(), full(0).short()], full(rank + 1).short())
        assert small.float()[0] == shorts[1][0] == 2

    run(2, body)


def test_a_bad_argument_is_refused_at_once_and_the_group_goes_on():
    def body(rank):
        for message, call in {
            "10 elements, which is 5 for each": lambda: all_gather_single(full(0, 9), full(0), async_op=True),
            "each of the group's 2 ranks, but got 3": lambda: dist.all_gather([full(0)] * 3, full(0)),
            "has 4 elements, and its tensor 5": lambda: dist.reduce_scatter(full(0), [full(0, 4)] * 2),
            "5 rows cannot be split evenly": lambda: dist.all_to_all_single(full(0), full(0)),
            r"split as \[1, 1\]": lambda: dist.all_to_all_single(full(0), full(0), [1, 1], [1, 4]),
            "both torch.float32 on cpu and torch.int64": lambda: all_gather_single(full(0, 10), full(0).long()),
            "no rank 2 in a group of 2": lambda: dist.broadcast(full(0), 2),
            "a tag runs from 0": lambda: dist.isend(full(0), 1 - rank, tag=-1),
            "cannot reduce torch.float8_e5m2": lambda: dist.all_reduce(full(0).to(torch.float8_e5m2)),
            "SUM or AVG, not MAX": lambda: dist.all_reduce(full(1).to_sparse(), dist.ReduceOp.MAX),
            "cannot reduce torch.float32 by BXOR": lambda: dist.all_reduce(full(0), dist.ReduceOp.BXOR),
        }.items():
            with pytest.raises(ValueError, match=message):
                call()
            check_usable()
        # Some releases of torch refuse it before it reaches a backend.
        with pytest.raises((ValueError, NotImplementedError), match=r"not dense|NestedTensor' backend"):
            dist.all_reduce(torch.nested.nested_tensor([full(0), full(0, 2)]))
        check_usable()

    run(2, body)


def test_runs_agree_bit_for_bit_in_torchs_deterministic_mode():
    def body(rank):
        torch.use_deterministic_algorithms(True)
        generator, results = torch.Generator().manual_seed(rank), []
        for size in (100, 5_000, 60_000, 1_000_000):
            dist.all_reduce(tensor := torch.randn(size, generator=generator))
            results.append(tensor.numpy().tobytes())
        return results

    # The two links measure very differently, and would otherwise get different schedules.
    assert len({tuple(each) for link in ("auto", "udp") for each in run(5, body, env={"BRAID_LINK": link})}) == 1
