"""Real training gives the losses that it gives without braid."""

import copy
import json
import re
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed import checkpoint
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from ranks import ROOT, run, run_programs, torchrun

EXAMPLE = ROOT / "examples/train/train.py"
SHORT_RUN = ["--steps", "8", "--batch", "4", "--length", "24", "--blocks", "1", "--learning-rate", "1e-3"]
# For the rounding of float32 sums, which the steps compound.
TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def example():
    sys.path.insert(0, str(EXAMPLE.parent))
    import train

    return train


@pytest.fixture(scope="module")
def single_process_losses(example):
    """Of distilgpt2, which this also downloads for the ranks."""
    [losses] = run(1, lambda rank: list(example.train(example.parse([*SHORT_RUN, "--parallel", "none"]))), backend=None)
    # An untrained GPT-2 has a loss of nearly 11.
    assert losses[0] < 7
    return losses


@pytest.mark.newest_only
def test_ddp_on_distilgpt2_follows_gloo_across_the_fabric_while_a_spine_dies(
    lab, example, single_process_losses, monkeypatch
):
    network = lab("up", "--mbit", 500)

    def losses_with(fault):
        def body(rank):
            losses = []
            for step, loss in enumerate(example.train(example.parse(SHORT_RUN))):
                losses.append(loss)
                if fault and (rank, step) == (0, 2):
                    network.do(*fault)
                    carried = network.spine_bytes()
            if fault and rank == 0:
                since = [now - then for now, then in zip(network.spine_bytes(), carried, strict=True)]
                assert since[1] < 10e3 and sum(since) > 100e6, since
            return losses

        return body

    # A host of the lab cannot reach the hub. It has the machine's name, from which Gloo would take its address.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    gloo = run(4, losses_with(None), backend="gloo", lab=network, env={"GLOO_SOCKET_IFNAME": "eth0"})
    before = network.spine_bytes()
    ours = run(4, losses_with(("blackhole", 1)), lab=network)
    assert network.spine_bytes()[1] - before[1] > 10e6
    assert ours == [ours[0]] * 4
    assert ours[0] == pytest.approx(gloo[0], abs=TOLERANCE)
    assert ours[0] == pytest.approx(single_process_losses, abs=TOLERANCE)


@pytest.mark.newest_only
def test_fsdp2_on_distilgpt2_follows_a_single_process_under_torchrun(single_process_losses):
    output = torchrun(2, EXAMPLE, *SHORT_RUN, "--parallel", "fsdp")
    losses = [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", output)]
    assert losses == pytest.approx(single_process_losses, abs=TOLERANCE)


def small_model():
    torch.manual_seed(0)
    layers = [torch.nn.Embedding(50, 33), torch.nn.Linear(33, 65), torch.nn.Tanh(), torch.nn.Linear(65, 50)]
    return torch.nn.Sequential(*layers)


def fit(model, rank=0, world=1):
    """Returns the loss over the whole batch after each step."""
    tokens, optimizer = torch.arange(48), torch.optim.SGD(model.parameters(), 0.5)

    def loss(inputs):
        return torch.nn.functional.cross_entropy(model(inputs), inputs * 7 % 50)

    losses = []
    for _ in range(12):
        loss(tokens[rank::world]).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            losses.append(loss(tokens).item())
    return losses


@pytest.mark.parametrize("mesh", [(3,), (2, 2)], ids=["sharded", "hybrid"])
def test_fsdp2_follows_a_single_process(mesh):
    def body(rank):
        model, devices = small_model(), init_device_mesh("cpu", mesh, mesh_dim_names=("replica", "shard")[-len(mesh) :])
        expected = fit(copy.deepcopy(model))
        for module in [model[1], model[3], model]:
            fully_shard(module, mesh=devices)
        assert fit(model, rank, dist.get_world_size()) == pytest.approx(expected, abs=TOLERANCE)
        assert expected[-1] < expected[0] - 0.5

    run(torch.Size(mesh).numel(), body)


@pytest.mark.parametrize("variant", ["plain", "sparse", "unused", "fp16 hook", "PowerSGD hook"])
def test_ddp_follows_gloo(variant):
    def body(rank):
        curves = []
        for group in [dist.group.WORLD, dist.new_group(backend="gloo")]:
            model = small_model()
            model[0].sparse = variant == "sparse"
            if variant == "unused":
                model[2].spare = torch.nn.Parameter(torch.ones(3))
            model = DistributedDataParallel(model, process_group=group, find_unused_parameters=variant == "unused")
            if variant == "fp16 hook":
                model.register_comm_hook(group, default_hooks.fp16_compress_hook)
            elif variant == "PowerSGD hook":
                state = powerSGD_hook.PowerSGDState(group, matrix_approximation_rank=4, start_powerSGD_iter=2)
                model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
            curves.append(fit(model, rank, 2))
        assert curves[0] == pytest.approx(curves[1], abs=TOLERANCE)
        assert curves[0][-1] < curves[0][0] - 0.5

    run(2, body)


def test_a_sharded_checkpoint_is_saved_in_the_background_and_loaded_again(tmp_path):
    def sharded_state(scale):
        model = fully_shard(small_model(), mesh=init_device_mesh("cpu", (2,)))
        return {name: tensor * scale for name, tensor in model.state_dict().items()}

    def body(rank):
        checkpoint.async_save(sharded_state(1), checkpoint_id=tmp_path).result()
        checkpoint.load(loaded := sharded_state(0), checkpoint_id=tmp_path)
        assert all(
            torch.equal(loaded[name].full_tensor(), tensor) for name, tensor in small_model().state_dict().items()
        )

    run(2, body)


def test_ddp_runs_in_torchs_detailed_debug_mode():
    def body(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        dist.init_process_group("braid")
        losses = fit(DistributedDataParallel(small_model()), rank, 2)
        assert losses == pytest.approx(fit(small_model()), abs=TOLERANCE)

    run(2, body, backend=None)


@pytest.mark.newest_only
def test_the_benchmark_checks_its_data_and_says_what_carried_it():
    script = [ROOT / "bench/torch/collectives.py", "allreduce:1K", "alltoall:64K", "--iters", 3]
    (code, output), _ = run_programs(2, script, env={"BRAID_LINK": "udp"})
    results = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert (code, [(result["bytes"], result["wrong"]) for result in results]) == (0, [(1024, 0), (65536, 0)]), output
    assert results[1]["link_bytes"]["udp"] > 3 * 65536 and results[1]["link_bytes"]["shm"] == 0
