"""Builds the compiled parts by driving CMakeLists.txt with ninja."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()


class CMakeBuild(build_ext):
    def run(self) -> None:
        torch = importlib.util.find_spec("torch")
        if torch is None or torch.origin is None:
            raise SystemExit("torchragged needs torch>=2.11 to build: install it first")
        package = Path(self.get_ext_fullpath("torchragged._C")).parent.resolve()
        # An in-place build keeps its objects, so that the next one is incremental.
        tree = ROOT / "build" / "cmake" if self.inplace else Path(self.build_temp)
        if not self.inplace:
            shutil.rmtree(tree, ignore_errors=True)
        # An earlier build with nvcc must not leave its kernels in a build without.
        (package / "libtorchragged_cuda.so").unlink(missing_ok=True)
        # pip puts cmake and ninja beside the interpreter, which need not be on the PATH.
        path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
        environment = {**os.environ, "PATH": path}
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": package,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
            "TORCH_ROOT": Path(torch.origin).parent,
            "TORCH_CUDA_ARCH_LIST": os.environ.get("TORCH_CUDA_ARCH_LIST", ""),
            "TORCHRAGGED_CUDA": os.environ.get("TORCHRAGGED_CUDA", "1"),
        }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count()))
        for arguments in (
            ["-S", ROOT, "-B", tree, "-G", "Ninja", *definitions],
            ["--build", tree, "--parallel", jobs],
        ):
            subprocess.run(["cmake", *arguments], check=True, env=environment)


setup(ext_modules=[Extension("torchragged._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
