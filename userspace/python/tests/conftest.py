"""`cargo xtask test --python` runs these. Ranks are forks of this process, so it must start no threads of its own."""

import os

for name in [name for name in os.environ if name.startswith(("BRAID_", "GLOO_", "NCCL_"))]:
    if not name.startswith("BRAID_TEST_"):
        del os.environ[name]
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false")
os.environ.update(TORCH_CPP_LOG_LEVEL="ERROR", PYTORCH_NVML_BASED_CUDA_CHECK="1", HF_HUB_DISABLE_PROGRESS_BARS="1")

import pytest  # noqa: E402
import torch._dynamo  # noqa: E402, F401 (it takes seconds, so once here and not in every rank)

from lab import Lab  # noqa: E402


@pytest.fixture
def lab():
    """Builds a lab from the arguments of `cargo xtask lab`."""
    labs = []

    def build(*arguments):
        labs.append(Lab())
        labs[-1].do(*arguments)
        return labs[-1]

    yield build
    for each in labs:
        each.do("down")


@pytest.fixture(scope="session", autouse=True)
def early_jobs(request):
    """Starts now the job of each test that is marked `starts_early`, so that its long wait costs no time."""
    marks = {item: item.get_closest_marker("starts_early") for item in request.session.items}
    jobs = {item: mark.kwargs["start"]() for item, mark in marks.items() if mark}
    yield jobs
    for job in jobs.values():
        job.stop()


@pytest.fixture
def early_job(early_jobs, request):
    return early_jobs[request.node]


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "starts_early" in item.keywords)
