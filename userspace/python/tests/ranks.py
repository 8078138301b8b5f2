"""Runs a function on every rank of a job."""

import faulthandler
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

ROOT = Path(__file__).resolve().parents[3]
# Far beyond any test's need, even on a crowded machine. It only turns a hang into a failure.
LIMIT_SECONDS = 400
# Outside a lab, nothing may touch the machine's own interfaces.
LOOPBACK = {"BRAID_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
KILLED = "killed"

# torch renamed these.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def seconds(count):
    return timedelta(seconds=count)


def failure_of(call, *arguments, **keywords):
    """The message of the error that the call must raise."""
    with pytest.raises(dist.DistBackendError) as raised:
        call(*arguments, **keywords)
    return str(raised.value)


def check_usable(group=None):
    total = torch.tensor([dist.get_rank() + 1])
    dist.all_reduce(total, group=group)
    assert total.item() == sum(rank + 1 for rank in dist.get_process_group_ranks(group or dist.group.WORLD))


class Job:
    """Calls `body(rank)` in a process for each rank, in a default group of `backend` unless that is `None`."""

    def __init__(self, world, body, *, backend="braid", env=None, lab=None, hosts=None):
        self.directory = tempfile.TemporaryDirectory(prefix="braid-")
        self.path = Path(self.directory.name)
        self.deadline = time.monotonic() + LIMIT_SECONDS
        place = {"MASTER_ADDR": lab.address(0)} if lab else LOOPBACK
        env = {**place, "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(world), **(env or {})}
        env["BRAID_RECORD_DIR"] = str(self.path)
        self.pids, self.exited = [], set()
        for rank in range(world):
            if pid := os.fork():
                self.pids.append(pid)
                continue
            try:
                self._become_rank(rank, {**env, "RANK": str(rank)})
                if lab:
                    lab.enter(hosts[rank] if hosts else rank)
                self._run(rank, body, backend)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)

    def _become_rank(self, rank, env):
        log = os.open(self.path / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
        for descriptor in (1, 2):
            os.dup2(log, descriptor)
        sys.stdout = sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115
        os.environ.update(env)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        faulthandler.enable(sys.stderr)
        faulthandler.register(signal.SIGUSR2, sys.stderr)

    def _run(self, rank, body, backend):
        if backend:
            dist.init_process_group(backend)
        value = body(rank)
        # Rank 0's store must last until every rank is done.
        _store = dist.is_initialized() and dist.distributed_c10d._get_default_store()
        if dist.is_initialized():
            dist.destroy_process_group()
        (self.path / f"{rank}.part").write_bytes(pickle.dumps(value))
        (self.path / f"{rank}.part").rename(self.path / f"{rank}.result")
        time.sleep(10 * LIMIT_SECONDS)

    def logs(self):
        return [(self.path / f"{rank}.log").read_text(errors="replace") for rank in range(len(self.pids))]

    def results(self):
        """What each rank returned, or `KILLED` for one that ended by SIGKILL."""
        try:
            results = {}
            while len(results) < len(self.pids):
                results.update(self._newly_finished(results))
                if len(results) < len(self.pids) and time.monotonic() > self.deadline:
                    self._signal(signal.SIGUSR2)
                    self._fail("the job hung")
                time.sleep(0.02)
            self.output = self.logs()
            return [results[rank] for rank in range(len(self.pids))]
        finally:
            self.stop()

    def _newly_finished(self, known):
        for rank, pid in enumerate(self.pids):
            if rank in known:
                continue
            if (result := self.path / f"{rank}.result").exists():
                yield rank, pickle.loads(result.read_bytes())
            elif (ended := os.waitpid(pid, os.WNOHANG))[0]:
                self.exited.add(pid)
                if (code := os.waitstatus_to_exitcode(ended[1])) != -signal.SIGKILL:
                    self._fail(f"rank {rank} exited with {code}")
                yield rank, KILLED

    def _fail(self, why):
        time.sleep(1)
        pytest.fail("\n".join([why, *(f"--- rank {rank}\n{log}" for rank, log in enumerate(self.logs()))]), False)

    def _signal(self, number):
        for pid in set(self.pids) - self.exited:
            os.kill(pid, number)

    def stop(self):
        self._signal(signal.SIGKILL)
        for pid in set(self.pids) - self.exited:
            os.waitpid(pid, 0)
            self.exited.add(pid)
        self.directory.cleanup()


def run(world, body, **settings):
    return Job(world, body, **settings).results()


def run_programs(world, arguments, env=None):
    """Starts a fresh interpreter for each rank. Returns each one's exit code and output."""
    env = {**os.environ, **LOOPBACK, "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(world), **(env or {})}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, *map(str, arguments)]
    programs = [subprocess.Popen(command, env={**env, "RANK": str(rank)}, **output) for rank in range(world)]
    try:
        outputs = [program.communicate(timeout=LIMIT_SECONDS)[0] for program in programs]
        return [(program.returncode, text) for program, text in zip(programs, outputs, strict=True)]
    finally:
        for program in programs:
            program.terminate()
            program.wait()


def torchrun(world, *arguments):
    """Returns what the job printed."""
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", world, "--master-addr", "127.0.0.1"]
    [(code, output)] = run_programs(1, [*launch, "--master-port", free_port(), *arguments])
    assert code == 0, output
    return output
