"""Trainer, Accelerate, Lightning and Ray Train run on braid across the fabric, by the lines that the manual gives."""

import os
import re
import secrets
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import braid
from ranks import ROOT, run

pytestmark = pytest.mark.newest_only
INPUTS = torch.arange(16 * 300.0).view(16, 300).sin()


def from_manual(framework, **names):
    """Runs the Python in the framework's row, and returns its value."""
    [code] = re.findall(rf"^\|[^|]*{framework}[^|]*\|[^`]*`([^`]+)`", (ROOT / "docs/pytorch.md").read_text(), re.M)
    return eval(code, {"torch": torch, **names})


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(300, 300)

    def forward(self, x):
        return {"loss": (self.layer(x) - x).square().mean()}


def fit(model, optimizer, batch, backward=torch.Tensor.backward):
    for _ in range(3):
        backward(model(batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()


def check(model):
    """Three steps on each rank's share are three steps on the whole, and braid carried the gradients."""
    fit(alone := Model(), torch.optim.SGD(alone.parameters(), 1), INPUTS)
    torch.testing.assert_close(list(model.parameters()), list(alone.parameters()))
    assert dist.get_backend() == "braid" and braid.stats()["bytes_sent"] > 3 * 300 * 300 * 4


def with_accelerate(rank):
    from accelerate import Accelerator

    from_manual("Accelerate")
    accelerator, model = Accelerator(cpu=True), Model()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1))
    fit(model, optimizer, INPUTS[rank::2], accelerator.backward)
    check(model)


def with_trainer(rank):
    from transformers import Trainer, TrainingArguments

    from_manual("Trainer")
    plain = {"optim": "sgd", "learning_rate": 1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    small = {"use_cpu": True, "max_steps": 3, "per_device_train_batch_size": 8, "save_strategy": "no"}
    arguments = TrainingArguments(os.environ["BRAID_RECORD_DIR"], **plain, **small)
    Trainer(model := Model(), arguments, train_dataset=[{"x": row} for row in INPUTS]).train()
    check(model)


def with_lightning(rank):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    strategy = from_manual("Lightning", DDPStrategy=lightning.pytorch.strategies.DDPStrategy)
    (module := Module()).model = Model()
    trainer = lightning.Trainer(strategy=strategy, accelerator="cpu", num_nodes=2, max_epochs=3, barebones=True)
    os.environ["NODE_RANK"] = str(rank)
    trainer.fit(module, torch.utils.data.DataLoader(INPUTS, batch_size=8))
    check(module)


@pytest.mark.parametrize("body", [with_accelerate, with_trainer, with_lightning])
def test_a_framework_trains_across_the_fabric(lab, body):
    network = lab("up")
    run(2, body, backend=None, lab=network, env={"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"})
    assert sum(network.spine_bytes()) > 2e6


def in_ray_worker():
    import ray.train.torch

    model = ray.train.torch.prepare_model(Model())
    fit(model, torch.optim.SGD(model.parameters(), 1), INPUTS[dist.get_rank() :: 2])
    check(model)


def test_ray_train_trains_across_the_fabric(lab, tmp_path_factory):
    network, directory = lab("up", "--mbit", 500), tmp_path_factory.mktemp("r")
    head = f"{network.address(0)}:6379"

    def body(rank):
        notes = dist.FileStore(str(directory / "notes"))
        role = ["--address", head] if rank else ["--head", "--include-dashboard=false", f"--temp-dir={directory}"]
        node = [f"--node-ip-address={network.address(rank)}", "--num-cpus=1", "--object-store-memory=100000000"]
        # In a process namespace, so that all of Ray's processes end with this one.
        confined = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "timeout", "400"]
        with subprocess.Popen(
            [*confined, sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *role, *node]
        ) as ray_node:
            try:
                notes.wait(["trained"]) if rank else train()
                notes.set("trained", "")
            finally:
                ray_node.kill()

    def train():
        import ray
        from ray.train.torch import TorchConfig, TorchTrainer

        ray.init(head, _node_ip_address=network.address(0))
        where = {
            "scaling_config": ray.train.ScalingConfig(num_workers=2),
            "run_config": ray.train.RunConfig(storage_path=str(directory)),
        }
        TorchTrainer(in_ray_worker, torch_config=from_manual("Ray Train", TorchConfig=TorchConfig), **where).fit()
        ray.shutdown()

    path = os.pathsep.join([str(ROOT / "userspace/python/tests"), os.environ.get("PYTHONPATH", "")])
    ray_settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    run(2, body, backend=None, lab=network, env={"PYTHONPATH": path, **ray_settings})
    assert sum(network.spine_bytes()) > 2e6
