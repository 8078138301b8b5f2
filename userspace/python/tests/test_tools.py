"""braid in PyTorch's profiler, flight recorder, logs and test suite."""

import json
import time

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ranks import ROOT, failure_of, run, run_programs, seconds

# This compares the backend's name with "gloo".
NAMED_FOR_GLOO = {"test_get_backend"}
# These need torchvision, a GPU or four ranks, and do not say so.
FAILED_BY_GLOO = {
    "test_SyncBatchNorm_process_group",
    "test_batch_isend_irecv_mixed_backend_err",
    "test_batch_isend_irecv_op_err",
    "test_new_subgroups_with_group_param",
}


def store():
    return dist.distributed_c10d._get_default_store()


def test_the_profiler_shows_each_operation_with_its_shape_until_it_ends():
    def body(rank):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            if rank == 1:
                store().wait(["started"])
            work = dist.all_reduce(torch.ones(3, 5), async_op=True)
            with torch.profiler.record_function("meanwhile"):
                time.sleep(0.05)
            store().set("started", "")
            work.wait()
            dist.broadcast(torch.ones(7), 0)
            (dist.send if rank else dist.recv)(torch.ones(2), 1 - rank)
        events = {event.name: event for event in profile.events()}
        if rank == 0:
            assert events["braid:all_reduce"].time_range.end > events["meanwhile"].time_range.end
        return {name: event.input_shapes for name, event in events.items() if name.startswith("braid:")}

    common = {"braid:all_reduce": [[3, 5]], "braid:broadcast": [[7]]}
    assert run(2, body) == [{**common, "braid:recv": [[2]]}, {**common, "braid:send": [[2]]}]


@pytest.mark.newest_only
def test_the_flight_recorder_tells_finished_operations_from_a_hung_one():
    def body(rank):
        dist.all_reduce(torch.ones(1))
        dist.broadcast(torch.ones(1), 0, async_op=True).wait()
        (dist.send if rank else dist.recv)(torch.ones(2), 1 - rank)
        if rank == 1:
            store().wait(["dumped"])
        work = dist.barrier(async_op=True)
        entries = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(backend="braid"))["entries"]
        store().set("dumped", "")
        return work.wait() and [entry["state"] for entry in entries]

    assert run(2, body)[0] == ["completed"] * 3 + ["scheduled"]


def test_ddps_log_names_the_backend():
    def body(rank):
        groups = [None, dist.new_group()]
        models = [DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group) for group in groups]
        return [model._get_ddp_logging_data()["backend_name"] for model in models]

    assert run(2, body) == [["braid"] * 2] * 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_groups_time_out_can_be_changed():
    def body(rank):
        if rank == 1:
            return store().wait(["failed"])
        dist.distributed_c10d._set_pg_timeout(seconds(0.2))
        assert "timed out after 200.0ms: rank 1 never" in failure_of(dist.all_reduce, torch.ones(1))
        store().set("failed", "")

    run(2, body)


def test_a_monitored_barrier_with_no_time_does_not_wait():
    def body(rank):
        if rank == 1:
            return store().wait(["failed"])
        assert "rank 1 never" in failure_of(dist.group.WORLD.monitored_barrier, seconds(0))
        store().set("failed", "")

    run(2, body)


@pytest.mark.newest_only
def test_pytorchs_own_distributed_tests_pass_but_for_those_that_look_for_gloos_name():
    [(code, output)] = run_programs(1, [ROOT / "userspace/python/tests/torchs_suite.py", "braid"])
    outcomes = dict(json.loads(line) for line in output.splitlines() if line.startswith('["test_'))
    failed = {name: outcome for name, outcome in outcomes.items() if outcome not in ("passed", "skipped")}
    assert code == 0 and set(failed) - FAILED_BY_GLOO == NAMED_FOR_GLOO, failed or output
    assert list(outcomes.values()).count("passed") >= 102
