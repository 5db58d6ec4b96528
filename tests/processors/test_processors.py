"""Processors that this machine is not, under qemu-user."""

import os
import platform
import re
import subprocess
import sys

import pytest

from emulator.harness import ROOT, run_tool
from processors import aarch64

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 host"),
]
# By qemu's names. It has no AVX-512.
X86_64_V3 = (
    "pni ssse3 sse4.1 sse4.2 popcnt cx16 lahf-lm avx avx2 bmi1 bmi2 f16c fma abm movbe xsave"
)
PRINT_INSTRUCTION_SETS = """
#include <cstdio>
#include "ops/instruction_sets.h"
int main() { for (const auto& name : torchragged::instruction_sets()) std::puts(name.c_str()); }
"""


def test_a_processor_that_lacks_one_feature_of_a_level_gets_the_baseline(tmp_path):
    aarch64.require("qemu-x86_64")
    source, program = tmp_path / "main.cpp", tmp_path / "main"
    source.write_text(PRINT_INSTRUCTION_SETS)
    run_tool("c++", "-std=c++20", f"-I{ROOT / 'csrc'}", source, "-o", program)

    def chosen(processor):
        return run_tool("qemu-x86_64", "-cpu", processor, program).split()

    assert chosen("Haswell") == ["baseline", "avx2"]
    for feature in X86_64_V3.split():
        assert chosen(f"Haswell,-{feature}") == ["baseline"], feature


def passed_on_aarch64(*arguments):
    options = "-qx", "-p", "no:cacheprovider", "-p", "processors.aarch64"
    path = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "-k", "baseline and not opcheck", *arguments],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]
    return int(re.search(r"(\d+) passed", result.stdout)[1])


def test_the_aarch64_kernels_against_the_oracle():
    aarch64.require(aarch64.COMPILER, "qemu-aarch64")
    assert passed_on_aarch64("tests/test_check.py::test_every_case_passes") >= 10
    assert passed_on_aarch64("tests/ops", "--every=5") >= 100
