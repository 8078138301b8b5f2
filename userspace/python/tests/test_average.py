"""The mean of finite values is finite."""

import torch
import torch.distributed as dist

from ranks import reduce_scatter_single, run

AVG = dist.ReduceOp.AVG
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def extremes(dtype):
    if not dtype.is_floating_point:
        return torch.tensor([torch.iinfo(dtype).max, torch.iinfo(dtype).min, 1], dtype=dtype)
    limits = torch.finfo(dtype)
    return torch.tensor([limits.max, limits.min, limits.smallest_normal * limits.eps], dtype=dtype)


def test_the_average_of_equal_values_is_that_value_in_every_collective():
    def body(rank):
        for dtype in [*FLOATS, torch.int8, torch.uint8, torch.int32, torch.int64]:
            for due in extremes(dtype), extremes(dtype).repeat(50_000):
                everywhere, on_root, scattered = due.clone(), due.clone(), torch.zeros_like(due)
                dist.all_reduce(everywhere, AVG)
                dist.reduce(on_root, 1, AVG)
                reduce_scatter_single(scattered, due.repeat(3), AVG)
                assert all(torch.equal(result, due) for result in (everywhere, on_root, scattered)), dtype

    run(3, body)


def test_a_sparse_average_is_finite_and_counts_a_missing_entry_as_zero():
    def body(rank):
        for dtype in FLOATS:
            sparse = torch.cat([extremes(dtype), 6 * torch.eye(3, dtype=dtype)[rank]]).to_sparse()
            dist.all_reduce(sparse, AVG)
            assert sparse.to_dense().tolist() == [*extremes(dtype).tolist(), 2, 2, 2]

    run(3, body)
