"""What `cargo xtask gpu` builds, on the stand-in driver."""

import os
import subprocess
import sys

import pytest

from ranks import ROOT


@pytest.mark.newest_only
def test_the_bundle_runs_each_step_goes_on_after_a_failure_and_writes_one_report(tmp_path):
    subprocess.run([ROOT / "tests/gpu/stand-in", tmp_path / "driver"], check=True)
    env = {"PATH": "/usr/bin:/bin", "OMP_NUM_THREADS": "1", "LD_LIBRARY_PATH": str(tmp_path / "driver")}
    flags = ["--rehearse", "--timeout", "300", "--python", sys.executable, "--nccl", "absent.so"]
    steps = ["nccl-braid-simple", "torch", "training", "pcie", "bench"]
    ended = subprocess.run([f"{os.environ['BRAID_TEST_BUNDLE']}/run", *flags, *steps], cwd=tmp_path, env=env)
    report = (tmp_path / "braid-gpu-report.txt").read_text()
    verdicts = [line.split()[0] for line in report.partition("A rehearsal")[2].splitlines()[1:]]
    assert (ended.returncode, verdicts) == (1, ["FAILED", "passed", "passed", "passed", "passed"]), report
    assert all(words in report for words in ["absent.so", "FSDP2: the losses are", "pageable", "device/host"]), report
