"""Runs on the stand-in device what otherwise needs a card: the GPU tests and gpu_check.sh."""

import json
import os
import subprocess

import pytest
from standin.python import interpreter

from benchmarks.gpu import cases
from emulator import harness

pytestmark = pytest.mark.slow

# In compute-sanitizer's place. It runs the tests under one of the tools, and logs their launches.
SANITIZER = """#!/bin/bash
echo "$2" >>"$OUT/tools.txt"
[ "$2" = memcheck ] || exit 0
while [[ $1 = --* ]]; do shift 2; done
exec "$@" --log-launches="$OUT/launches.json"
"""


def run(*command, succeeds=True, **variables):
    inherited = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    environment = inherited | {name: str(value) for name, value in variables.items()}
    result = subprocess.run(
        command, cwd=harness.ROOT, env=environment, capture_output=True, text=True
    )
    assert (result.returncode == 0) == succeeds, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout


def rehearse(folder, *stages, kernels="emulator"):
    """Expects the stages to pass, on small images and with no limit on their time."""
    (folder / "compute-sanitizer").write_text(SANITIZER)
    (folder / "compute-sanitizer").chmod(0o755)
    for name in "photos", "crops":
        (folder / f"{name}.txt").write_text("33 40\n48 35\n20 24\n")
    run(
        *("benchmarks/gpu_check.sh", *stages),
        PYTHON=interpreter(),
        STANDIN_KERNELS=kernels,
        PATH=f"{folder}:{os.environ['PATH']}",
        OUT=folder,
        BUDGET=100_000,
        TEST_SECONDS=1000,
        WORKERS=0,
        # A stage that chooses its own rows overrides this --match.
        TIMING_OPTIONS=f"--quick --match 64→64 --sizes {folder}/photos.txt {folder}/crops.txt",
    )
    summary = [line.split()[:2] for line in (folder / "summary.txt").read_text().splitlines()]
    assert summary[1:] == [[stage, "passed"] for stage in stages]


def rows(path):
    return {row["case"]: row for row in json.loads(path.read_text())["rows"]}


def test_the_gpu_tests(tmp_path):
    rehearse(tmp_path, "tests", "compile")


def test_the_stage_of_attention(tmp_path):
    rehearse(tmp_path, "attention", kernels="cpu")
    assert len(rows(tmp_path / "attention.json")) == 4


def test_the_sanitizer_sees_every_kernel(tmp_path):
    """What the dry run says of the cases is true. Those for wgmma have a stage of their own."""
    rehearse(tmp_path, "cases", "sanitizer")
    missed = harness.kernel_names() - cases.launched(cases.read_cases(tmp_path / "launches.json"))
    assert missed == {kernel for kernel in harness.kernel_names() if "Warpgroup" in kernel}
    tools = (tmp_path / "tools.txt").read_text().split()
    assert sorted(tools) == ["memcheck", "racecheck", "synccheck"]


SMALL_CHECK = """
import sys, torch
from torchragged.__main__ import main
from torchragged._check import report, timing

for case, _ in report.TIMED:
    timing.time_layer(case, 4, torch.device("cuda"))
report.TIMED = []
cpu = torch.device("cpu")
report.FAMILIES = {name: family for name, family in report.FAMILIES.items() if family.runs_on(cpu)}
sys.exit(main(["check", "--device", "cuda"]))
"""


def test_the_check_command():
    """Less the sizes that are meant for a card, which would take many minutes."""
    output = run(interpreter(), "-c", SMALL_CHECK, STANDIN_KERNELS="cpu")
    assert "not hardware" in output and "checks passed" in output


def test_the_stages_that_time(tmp_path):
    rehearse(tmp_path, "targets", "wgmma", "sweep", "benchmark", kernels="cpu")
    timed = rows(tmp_path / "targets.json")
    assert {"ResNet-50 training, 3 photos", "ResNet-18 training, 3 crops"} < set(timed)
    assert not any(row["targets"] for row in timed.values())


def test_a_step_makes_few_uploads_and_never_waits(tmp_path):
    rehearse(tmp_path, "host")
    timed = rows(tmp_path / "host.json")
    assert "conv, ReLU, add and pool" in timed
    counts = timed["ResNet-50 training, 3 photos"]["counts"]
    ragged, dense = counts["ragged"], counts["yardstick"]
    assert ragged["launches"] >= 3 * 53 and dense["launches"] == 0  # It has 53 convolutions.
    assert ragged["launches"] <= 450
    assert ragged["waits"] == ragged["pageable_uploads"] == 0
    assert 0 < ragged["uploads"] < 20


LAYER_TIME = """
import torch, torch.nn.functional as F
from benchmarks.measure import kernel_time
from standin import device
from torchragged import RaggedBatch

x = RaggedBatch.from_images([torch.randn(4, 5, 7), torch.randn(4, 3, 2)]).cuda()
device.Event.record = lambda event: setattr(event, "time", device.state.uploads / 1e3)
before = device.state.uploads
print(kernel_time(lambda: F.max_pool2d(x, 2), x.device), device.state.uploads - before)
"""


def test_a_layers_time_leaves_out_the_uploads_of_its_tables():
    """The device's clock is made to count uploads."""
    assert run(interpreter(), "-c", LAYER_TIME).split() == ["0.0", "2"]


FAULTS = """
import os, time
import pytest, torch

pytestmark = pytest.mark.gpu

def test_fault():
    def fail():
        raise RuntimeError("an illegal memory access was encountered")
    torch.cuda.synchronize = fail

def test_hang():
    time.sleep(1000)

def test_later():
    torch.cuda.synchronize()
"""


def test_a_fault_or_a_hang_fails_only_its_own_test(tmp_path):
    (tmp_path / "test_faults.py").write_text(FAULTS)
    options = "-p", "conftest", "-n", "1", "--timeout=5", "--timeout-method=thread", "-rA"
    output = run(interpreter(), "-m", "pytest", *options, tmp_path, succeeds=False)
    failed = {line.split("::")[1].split()[0] for line in output.splitlines() if "FAILED " in line}
    assert failed == {"test_fault", "test_hang"}
    assert any("PASSED" in line and "test_later" in line for line in output.splitlines())
