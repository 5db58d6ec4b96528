"""The parts of benchmarks/gpu_check.sh that need no card."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks.gpu import sweep
from benchmarks.settings import Settings
from benchmarks.workloads import Workload
from emulator import harness


def gpu_check(folder, *stages, **variables):
    environment = {**os.environ, "PYTHON": sys.executable, "OUT": str(folder), **variables}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    script = harness.ROOT / "benchmarks" / "gpu_check.sh"
    return subprocess.run([script, *stages], env=environment, capture_output=True, text=True)


def test_skips_fail_and_later_stages_still_run(tmp_path):
    result = gpu_check(tmp_path, "instructions", "sweep")
    table = [line.split()[:2] for line in result.stdout.splitlines()[-2:]]
    assert (result.returncode, table) == (1, [["instructions", "FAILED"], ["sweep", "FAILED"]])
    first, second = (tmp_path / "log.txt").read_text().split("== sweep")
    assert "no GPU, but TORCHRAGGED_REQUIRE_GPU is set" in first
    assert "torch sees no GPU" in second


def test_a_spent_budget_and_an_unknown_stage_are_named(tmp_path):
    assert "OUT OF TIME" in gpu_check(tmp_path, "tests", BUDGET="0").stdout
    assert "no stage is called test:" in gpu_check(tmp_path, "test").stderr


@pytest.mark.parametrize(
    ("wgmma", "kilobytes", "row", "timed"),
    [
        (False, 99, "3x3 64→64, forward", 7),
        (False, 227, "3x3 64→64, weight gradient", 6),
        (False, 227, "3x3 67→64, forward", 3),
        (True, 227, "3x3 64→64, input gradient", 5),
    ],
)
def test_sweep_times_each_tile_that_fits(capsys, wgmma, kilobytes, row, timed):
    workload = Workload("small", np.array([(12, 20), (8, 8), (16, 4)]), 2)
    settings = Settings(torch.device("cpu"), torch.bfloat16, [workload], "quick", wgmma)
    with harness.emulated(emulator_shared_bytes=kilobytes << 10):
        assert sweep.sweep(settings, row)
    assert capsys.readouterr().out.splitlines()[-1].count("x)") == timed


@pytest.mark.parametrize("value", ["0", "1"])
def test_the_environment_turns_wgmma_on(value):
    code = "from torchragged import _C; print(_C.set_option('wgmma', 0))"
    environment = {**os.environ, "TORCHRAGGED_WGMMA": value}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment).split() == [
        value.encode()
    ]
