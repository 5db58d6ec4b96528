"""The parts of benchmarks/gpu_check.sh that need no card."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks.gpu import cases, sweep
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


def with_tools(folder, **scripts):
    """Variables under which these shell scripts take the place of the tools that they name."""
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name).chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}", "TORCH_CUDA_ARCH_LIST": "9.0"}


def limits(result):
    return {
        name: int(limit) for name, limit in re.findall(r"== (\w+), within (\d+)", result.stdout)
    }


def test_nothing_runs_after_a_failed_build(tmp_path):
    result = gpu_check(tmp_path, PYTHON="true", **with_tools(tmp_path, cmake="exit 1"))
    build, *others = (tmp_path / "summary.txt").read_text().strip().splitlines()
    assert (result.returncode, list(limits(result))) == (1, ["build"])
    assert "FAILED" in build and all("not run: no build" in line for line in others)


def test_the_stages_share_the_whole_budget(tmp_path):
    variables = {"PYTHON": "true", "BUDGET": "10000", **with_tools(tmp_path, cmake="true")}
    assert min(limits(gpu_check(tmp_path, "build", "tests", **variables)).values()) > 9900
    check, tests, last = limits(
        gpu_check(tmp_path, "check", "tests", "sweep", **variables)
    ).values()
    assert check < tests < 9000 and last > 9900


def test_a_stage_that_hangs_leaves_time_for_the_next(tmp_path):
    variables = with_tools(tmp_path, **{"compute-sanitizer": "sleep 100"})
    gpu_check(tmp_path, "sanitizer", "tests", PYTHON="true", BUDGET="8", **variables)
    summary = (tmp_path / "summary.txt").read_text()
    assert re.search("sanitizer +OUT OF TIME.*\ntests +passed", summary)


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("nvcc") is None, reason="no nvcc")
def test_the_build_is_for_the_card_and_has_line_numbers(tmp_path):
    """Ninja only says what it would compile."""
    cmake = shutil.which("cmake")
    script = f'if [ "$1" = --build ]; then {cmake} "$@" -- -t commands; else {cmake} "$@"; fi'
    variables = with_tools(tmp_path, cmake=script)
    result = gpu_check(tmp_path, "build", TREE=str(tmp_path / "tree"), **variables)
    assert result.returncode == 0, result.stdout[-4000:]
    entries = json.loads((tmp_path / "tree" / "compile_commands.json").read_text())
    units = [entry["command"] for entry in entries if entry["file"].endswith(".cu")]
    assert units and all("-lineinfo" in unit and "sm_90a" in unit for unit in units)


def test_the_cheapest_cases_that_launch_every_kernel_are_chosen():
    offered = [
        cases.Case("gradcheck", "abcd", 1, 1, repetitive=True),
        cases.Case("wgmma", "abcw", 1, 1, hopper=True),
        cases.Case("huge", "abc", 1, 10**6),
        cases.Case("pair", "ab", 2, 2),
        cases.Case("single", "a", 1, 1),
        cases.Case("last", "c", 1, 1),
    ]
    assert [case.test for case in cases.choose(offered)] == ["pair", "last", "wgmma"]


def test_a_kernel_that_no_case_launches_is_named(capsys):
    found = cases.dry_run(["tests/ops/test_conv_cuda.py", "-k", "test_stem_tile and 128064"])
    kernels = harness.kernel_names()
    assert not cases.report(kernels, found, found)
    missing = set(re.findall("NEVER LAUNCHED: (.*)", capsys.readouterr().out))
    assert kernels - missing == cases.launched(found)
    stems = {kernel for kernel in kernels if "kStemForward" in kernel}
    assert stems - missing == {kernel for kernel in stems if "Tiling<128, 64," in kernel} != set()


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
