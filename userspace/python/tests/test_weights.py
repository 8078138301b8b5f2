import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import braid
from ranks import KILLED, ROOT, free_port, run, run_programs


def model(seed):
    torch.manual_seed(seed)
    state = {
        "embedding": torch.randn(700, 300).bfloat16(),
        "transposed": torch.randn(33, 65).T,
        "empty": torch.empty(0, 4),
    }
    return {**state, "tied": state["embedding"], "count": torch.tensor(seed), "mask": torch.rand(9) > 0.5}


def same(left, right):
    return left.keys() == right.keys() and all(torch.equal(left[name], right[name]) for name in left)


def sent_once(end):
    stats = end.stats()
    return stats["bytes_sent"] - stats["bytes_retransmitted"]


def alone(test):
    """In a process of its own, since this one must start no threads."""

    def in_a_process():
        run(1, lambda _: test(), backend=None)

    return in_a_process


@alone
def test_only_what_changed_is_sent_and_an_altered_subscriber_is_repaired():
    trained, served = model(1), model(2)
    with braid.Publisher("127.0.0.1:0") as publisher, braid.Subscriber(publisher.address) as subscriber:
        publisher.publish(trained, 10)
        assert subscriber.update(served, timeout=60) == 10 and same(served, trained)
        whole = sent_once(publisher)
        trained["embedding"].view(-1)[::100] *= 1.01
        publisher.publish(trained, 11)
        published = {name: tensor.clone() for name, tensor in trained.items()}
        trained["embedding"].zero_()
        assert subscriber.update(served, timeout=60) == 11 and same(served, published)
        assert sent_once(publisher) - whole < whole / 20
        served["transposed"][3, 3] = 7
        publisher.publish(published, 12)
        assert subscriber.update(served) == 12 and same(served, published)
        with pytest.raises(TimeoutError, match="no newer version"):
            subscriber.update(served, timeout=0.2)


@alone
def test_subscribers_relay_to_each_other_and_one_that_has_gone_costs_nothing():
    trained = {"weights": torch.randint(256, (16 << 20,), dtype=torch.uint8)}

    def update(subscriber):
        assert subscriber.update(served := {"weights": torch.zeros_like(trained["weights"])}, timeout=120) == 1
        assert same(served, trained)

    with braid.Publisher("127.0.0.1:0") as publisher:
        publisher.publish(trained, 1)
        subscribers = [braid.Subscriber(publisher.address) for _ in range(4)]
        update(subscribers[0])
        with ThreadPoolExecutor() as threads:
            list(threads.map(update, subscribers[1:3]))
        assert sum(sent_once(each) for each in subscribers) > 1 << 20
        for each in subscribers[:3]:
            each.close()
        update(subscribers[3])


@alone
def test_a_mismatch_is_listed_and_changes_nothing():
    def wrong():
        state = {**model(2), "transposed": torch.zeros(65, 34), "count": torch.tensor(2.0), "extra": torch.ones(1)}
        return {name: tensor for name, tensor in state.items() if name != "mask"}

    with braid.Publisher("127.0.0.1:0") as publisher, braid.Subscriber(publisher.address) as subscriber:
        publisher.publish(model(1), 1)
        with pytest.raises(ValueError) as raised:
            subscriber.update(served := wrong(), timeout=60)
        assert same(served, wrong())
        assert [line.strip() for line in str(raised.value).splitlines()[1:]] == [
            "'mask' is published, but missing here",
            "'transposed' is float32 [65, 34] here, but published as float32 [65, 33]",
            "'count' is float32 [] here, but published as int64 []",
            "'extra' is not published",
        ]
        publisher.publish({**model(1), "tied": model(3)["tied"]}, 2)
        with pytest.raises(ValueError, match="shares its memory"):
            subscriber.update(served := model(2), timeout=60)
        assert same(served, model(2))
        with pytest.raises(ConnectionError, match="cannot listen"):
            braid.Publisher(publisher.address)
        with pytest.raises(TypeError, match="state_dict"):
            publisher.publish(torch.nn.Linear(1, 1), 3)
        os.environ["BRAID_KEY"] = "not the publisher's key"
        with pytest.raises(ConnectionError, match="BRAID_KEY"):
            braid.Subscriber(publisher.address).update(served, timeout=60)


@alone
def test_a_wait_ends_by_ctrl_c_or_by_closing():
    subscriber = braid.Subscriber(f"127.0.0.1:{free_port()}")
    with pytest.raises(TimeoutError, match="no publisher answers"):
        subscriber.update(model(1), timeout=0.1)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        subscriber.update(model(1))
    with pytest.raises(RuntimeError):
        threading.Timer(0.2, subscriber.close).start()
        subscriber.update(model(1))


def test_a_publisher_that_is_killed_leaves_whole_versions_and_its_successor_is_found(tmp_path):
    address = f"127.0.0.1:{free_port()}"

    def wait_for(name):
        while not (tmp_path / name).exists():
            time.sleep(0.01)

    def body(rank):
        if rank == 0:
            publisher = braid.Publisher(address)
            threading.Thread(target=lambda: (wait_for("3"), os.kill(os.getpid(), signal.SIGKILL))).start()
            for step in range(1, 10**9):
                publisher.publish(model(step), step)
        if rank == 1:
            wait_for("3")
            while True:
                try:
                    publisher = braid.Publisher(address)
                    break
                except ConnectionError:
                    time.sleep(0.01)
            publisher.publish(model(0), 0)
            return wait_for("done")
        subscriber, served, steps = braid.Subscriber(address), model(0), []
        while 0 not in steps:
            steps.append(subscriber.update(served, timeout=120))
            assert same(served, model(steps[-1]))
            (tmp_path / str(len(steps))).touch()
        return (tmp_path / "done").touch()

    assert run(3, body, backend=None) == [KILLED, None, None]


def test_sharded_ranks_publish_their_own_shards():
    address = f"127.0.0.1:{free_port()}"

    def network(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(400, 301), torch.nn.BatchNorm1d(301), torch.nn.Linear(301, 1))

    def body(rank):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

        mesh, others = init_device_mesh("cpu", (2,)), {"columns": Shard(1), "replicated": Replicate()}
        plain = torch.arange(35.0).view(5, 7)
        state = fully_shard(network(1), mesh=mesh).state_dict()
        state.update({name: distribute_tensor(plain, mesh, [placement]) for name, placement in others.items()})
        gathered = sent_once(braid)
        with braid.Publisher(address) as publisher:
            publisher.publish(state, 5)
            assert sent_once(braid) - gathered < 10_000
            if rank == 0:
                served = {**network(2).state_dict(), **{name: torch.zeros(5, 7) for name in others}}
                assert braid.Subscriber(address).update(served, timeout=60) == 5
                assert same(served, {**network(1).state_dict(), **dict.fromkeys(others, plain)})
            dist.barrier()
            return sent_once(publisher)

    first, second = run(2, body)
    assert 0.4 < first / (first + second) < 0.6 and first + second > 4 * 400 * 301 * 0.7


@pytest.mark.newest_only
def test_the_example_feeds_two_generators():
    [(code, output)] = run_programs(1, [ROOT / "examples/weights/rollout.py", "--steps", 12])
    assert code == 0, output
    assert output.count("has the trainer's weights of step 12") == 2, output
