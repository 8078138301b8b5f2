"""Runs PyTorch's own `distributed_test.py` on three ranks: BACKEND [TEST...]. Prints each test's outcome as JSON.

Its runner starts new interpreters for every test, which takes far longer than the tests. Here the ranks are forks.
"""

import inspect
import json
import os
import re
import sys
import tempfile
import unittest
from functools import partial
from multiprocessing import Pipe

import pytest

# This selects the tests that Gloo gets.
os.environ.update(BACKEND="gloo", WORLD_SIZE="3")

import torch._dynamo  # noqa: F401 (it takes seconds, so once here and not in every rank)
import torch.distributed as dist
from torch.testing._internal import common_distributed
from torch.testing._internal.distributed import distributed_test

from ranks import Job


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    pass


def body(backend, name, directory, rank):
    start = dist.init_process_group
    dist.init_process_group = lambda **how: start(**{**how, "backend": backend})
    os.environ.update(TEMP_DIR=directory, INIT_METHOD=f"file://{directory}/init_dir/shared_init_file")
    _reader, writer = Pipe()
    try:
        Suite._run(rank, name, f"{directory}/store", writer)
    except SystemExit as end:
        skips = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}
        assert end.code in skips or not end.code
        return "skipped" if end.code else "passed"


def outcome(backend, name):
    with tempfile.TemporaryDirectory() as directory:
        for part in "barrier", "test_dir", "init_dir":
            os.mkdir(f"{directory}/{part}")
        try:
            results = Job(3, partial(body, backend, name, directory), backend=None).results()
        except pytest.fail.Exception as failure:
            return str(failure)
    return "passed" if results == ["passed"] * 3 else "skipped"


if __name__ == "__main__":
    backend, *names = sys.argv[1:]
    for name in names or unittest.defaultTestLoader.getTestCaseNames(Suite):
        test = getattr(Suite, name)
        needs_gpu = "cuda" in name or re.search("@skip_if_(no|lt_x)_gpu", inspect.getsource(test))
        if not (needs_gpu or getattr(test, "_skipped_reason", None)):
            print(json.dumps([name, outcome(backend, name)]), flush=True)
