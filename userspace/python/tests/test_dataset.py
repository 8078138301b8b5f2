"""`braid.Dataset` as a loader uses it. The cache's and the server's rules are tested in the crate `braid-stage`."""

import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import braid

pytestmark = pytest.mark.newest_only


@pytest.fixture(autouse=True)
def config_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


@pytest.fixture
def served(tmp_path):
    (tmp_path / "served").mkdir()
    for index in range(12):
        (tmp_path / f"served/{index:02}.bin").write_bytes(random.Random(index).randbytes(100_000 * index))
    return tmp_path


def isolated(check, *arguments):
    """Runs a function of this file in a new interpreter, since pytest's own process must start no threads."""
    done = subprocess.run([sys.executable, __file__, check.__name__, *arguments], timeout=120, check=False)
    assert done.returncode == 0


def forked(work):
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return child


def calls_and_errors(root):
    with braid.DatasetServer(f"{root}/served", "127.0.0.1:0") as server:
        data = pickle.loads(pickle.dumps(braid.Dataset(server.address, f"{root}/cache", 1 << 30)))
        due = random.Random(7).randbytes(700_000)
        assert data.names() == [f"{index:02}.bin" for index in range(12)]
        assert (data.size("07.bin"), data.read("07.bin", 699_990, 99)) == (700_000, due[-10:])
        assert data.stats()["fetched_bytes"] == 700_000 - (512 << 10)
        assert data.path("07.bin").read_bytes() == data.open("07.bin").read() == data.read("07.bin") == due
        assert data.read("07.bin", 1 << 40) == data.read("00.bin") == b""
        data.close()
        data.prefetch(["01.bin", "missing", ("11.bin", 0, 1)])
        while data.stats()["fetched_bytes"] != 800_000 + (512 << 10):
            time.sleep(0.01)
        with pytest.raises(FileNotFoundError):
            data.path("missing")
        with pytest.raises(ValueError):
            data.read("../cache")
        with pytest.raises(ValueError):
            data.read("01.bin", -1)
        with pytest.raises(ValueError):
            braid.Dataset("no-port", f"{root}/cache", 1)
        with pytest.raises(TypeError):
            data.prefetch("01.bin")
    assert "torch" not in sys.modules


def strangers(root):
    def read_as(host, **variables):
        os.environ.update(XDG_CONFIG_HOME=f"{root}/{host}", **variables)
        try:
            return braid.Dataset(server.address, tempfile.mkdtemp(dir=root), 1 << 30).read("01.bin")
        finally:
            for name in variables:
                del os.environ[name]

    # As `braid launch` starts it, from a host with a key file of its own.
    os.environ["BRAID_USER_KEY"] = "the launcher's"
    Path(f"{root}/config/braid").mkdir(parents=True)
    Path(f"{root}/config/braid/key").touch(0o600)
    Path(f"{root}/config/braid/key").write_text("the host's\r\n")
    launched = braid.DatasetServer(f"{root}/served", "127.0.0.1:0")
    del os.environ["BRAID_USER_KEY"]
    by_hand = braid.DatasetServer(f"{root}/served", "127.0.0.1:0")
    due = random.Random(1).randbytes(100_000)
    for server in by_hand, launched:
        with pytest.raises(OSError, match=f"copy ~/.config/braid/key from the server's host to {root}/other/braid/key"):
            read_as("other")
        with pytest.raises(OSError, match="requires a key"):
            read_as("other", BRAID_OPEN="1")
        assert server.stats()["requests"] == 0
        assert read_as("config") == read_as("config", BRAID_USER_KEY="another launcher's") == due
        assert read_as("other", BRAID_KEY="the host's") == read_as("other", BRAID_USER_KEY="the host's") == due
    assert read_as("other", BRAID_USER_KEY="the launcher's") == due


def test_only_the_key_of_the_servers_host_or_of_its_launcher_reads_its_files(served):
    isolated(strangers, served)


def test_files_and_ranges_are_read_without_torch_and_mistakes_raise(served):
    isolated(calls_and_errors, served)


def two_epochs(root):
    import torch

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return len(names)

        def __getitem__(self, index):
            due = random.Random(index).randbytes(100_000 * index)
            return data.read(names[index], 9, 99) == due[9:108] and data.path(names[index]).read_bytes() == due

    with braid.DatasetServer(f"{root}/served", "127.0.0.1:0") as server:
        data = braid.Dataset(server.address, f"{root}/cache", 1 << 30)
        names = data.names()
        # The workers are forked while the parent's threads fetch the same files.
        data.prefetch(names)
        loader = torch.utils.data.DataLoader(Samples(), num_workers=3, shuffle=True, multiprocessing_context="fork")
        assert [bool(right) for right in loader] == [True] * 12
        first = server.stats()
        assert data.stats()["fetched_bytes"] == 6_600_000 <= first["bytes_sent"] < 6_610_000
        assert [bool(right) for right in loader] == [True] * 12
        assert server.stats() == first
    assert [bool(right) for right in loader] == [True] * 12


def test_a_loaders_workers_fetch_once_and_its_second_epoch_reads_nothing_from_the_network(served):
    isolated(two_epochs, served)


def orphaned_worker(root):
    (address, tell_address), (outcome, tell_outcome) = os.pipe(), os.pipe()

    def serve():
        with braid.DatasetServer(f"{root}/served", "127.0.0.1:0") as server:
            os.write(tell_address, server.address.encode())
            time.sleep(100)

    def parent():
        data = braid.Dataset(os.read(address, 99).decode(), f"{root}/cache", 1 << 30)
        data.size("11.bin")
        os.kill(server, signal.SIGSTOP)
        data.prefetch(["11.bin"])
        while data.stats()["cached_bytes"] < 1_100_000:
            time.sleep(0.01)
        forked(lambda: (signal.alarm(90), os.write(tell_outcome, data.path("11.bin").read_bytes()[-99:])))
        os.kill(os.getpid(), signal.SIGKILL)

    os.environ["BRAID_PEER_TIMEOUT"] = "60"
    server = forked(serve)
    try:
        assert os.waitpid(forked(parent), 0)[1] == signal.SIGKILL
        os.kill(server, signal.SIGCONT)
        assert os.read(outcome, 99) == random.Random(11).randbytes(1_100_000)[-99:]
    finally:
        os.kill(server, signal.SIGKILL)


def test_a_worker_finishes_the_file_that_its_killed_parent_was_fetching(served):
    isolated(orphaned_worker, served)


def interrupted(root):
    import threading

    def interrupt_once_called():
        calls.append(mute.accept())
        os.kill(os.getpid(), signal.SIGINT)

    calls, os.environ["BRAID_JOIN_TIMEOUT"] = [], "1000"
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        data = braid.Dataset(f"127.0.0.1:{mute.getsockname()[1]}", f"{root}/cache", 1 << 30)
        # That thread can run only if the wait lets go of the GIL.
        threading.Thread(target=interrupt_once_called).start()
        with pytest.raises(KeyboardInterrupt):
            data.path("01.bin")


def test_ctrl_c_ends_a_wait_for_the_server(tmp_path):
    isolated(interrupted, tmp_path)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
