"""The op layer and the CPU kernels under AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
import pytest
import torch

from emulator.harness import ROOT, run_tool
from torchragged import _C


@pytest.mark.slow
def test_cpu_kernels_under_sanitizers():
    tree, best = ROOT / "build" / "cpu-sanitized", _C.instruction_sets()[-1]
    package = tree / "python" / "torchragged"
    sources = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "python/torchragged", package, ignore=sources, dirs_exist_ok=True)
    settings = {
        "CMAKE_CXX_FLAGS": "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all",
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY": package,
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
        "TORCH_ROOT": Path(torch.__file__).parent,
        "TORCHRAGGED_CUDA": "0",
    }
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    run_tool("cmake", "-S", ROOT, "-B", tree, "-G", "Ninja", *definitions)
    run_tool("cmake", "--build", tree, "--target", "_C", f"torchragged_{best}", "-j", "2")
    runtimes = [
        run_tool("c++", f"-print-file-name=lib{name}.so").strip() for name in ("asan", "stdc++")
    ]
    environment = {
        **os.environ,
        "ASAN_OPTIONS": "detect_leaks=0",
        "LD_PRELOAD": " ".join(runtimes),
        "PYTHONPATH": str(package.parent),
    }
    # The identity warp needs fused multiply-adds, which GCC does not form at -O1.
    left_out = {*_C.instruction_sets(), "emulator", "cuda", "opcheck", "identity_warp"} - {best}
    others = " or ".join(left_out)
    tests = ["tests/ops", "tests/reliability/test_fuzz.py", "tests/reliability/test_chains.py"]
    command = [sys.executable, "-m", "pytest", "-qxs", *tests, "-k", f"not ({others})"]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
