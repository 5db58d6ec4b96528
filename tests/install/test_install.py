"""Installs the package as strangers would, in new environments outside the checkout.

It installs the last commit. Eleven builds take a while; CMAKE_CXX_COMPILER_LAUNCHER and
CMAKE_CUDA_COMPILER_LAUNCHER can name a compiler cache.
"""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
BUILD_TOOLS = "setuptools>=77", "pybind11", "ninja", "cmake"
TEST_TOOLS = "pytest", "einops"
SEARCHED = [path for path in map(Path, os.get_exec_path()) if path != Path(sys.prefix, "bin")]
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
CLEAN |= {"PATH": os.pathsep.join(map(str, SEARCHED)), "TORCH_CUDA_ARCH_LIST": "8.0"}
CLEAN["PIP_COMPILE"] = "0"  # Most of torch is never imported.

needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="no nvcc")
each_build = pytest.mark.parametrize("build", [pytest.param("nvcc", marks=needs_nvcc), "no nvcc"])


def run(*command, cwd, env=CLEAN):
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout + result.stderr


class Environment:
    """With a `base`, it sees that one's packages, which saves installing torch again."""

    def __init__(self, folder, base=None):
        self.folder = folder
        run(sys.executable, "-m", "venv", "venv", cwd=folder)
        self.packages = next((folder / "venv").glob("lib/*/site-packages"))
        if base is not None:
            (self.packages / "base.pth").write_text(str(base.packages))

    def python(self, *arguments, cwd=None, env=CLEAN):
        return run(self.folder / "venv/bin/python", *arguments, cwd=cwd or self.folder, env=env)

    def install(self, *arguments, env=CLEAN):
        return self.python("-m", "pip", "install", *arguments, env=env)

    def check_commands(self, build):
        assert (self.packages / "torchragged" / "py.typed").exists()
        assert ("sm_80" in self.python("-m", "torchragged", "info")) == (build == "nvcc")
        table = self.python("-m", "torchragged", "compare", "--no-pretrained", "--max-side", "96")
        assert "8 of 8" in next(row for row in table.splitlines() if row.startswith("ragged "))

    def check_ops(self, *more):
        """The tests come from the checkout, and the package from the environment."""
        tests = "tests/ops", "tests/overrides", *more, "-k", "not emulator and not cuda"
        self.python("-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, cwd=ROOT)


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # With torch it holds gigabytes.


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    tools = tmp_path_factory.mktemp("tools")
    for tool in (tool for directory in SEARCHED for tool in directory.glob("*")):
        if tool.name != "nvcc" and not os.path.lexists(tools / tool.name):
            (tools / tool.name).symlink_to(tool)
    kept = {name: value for name, value in CLEAN.items() if not name.startswith("CUDA")}
    return {"nvcc": CLEAN, "no nvcc": {**kept, "PATH": str(tools)}}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    run("git", "clone", ROOT, ".", cwd=clone)
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", cwd=clone)
    return {"sdist": next(clone.glob("dist/*.tar.gz")).as_uri(), "git": f"git+{clone.as_uri()}"}


@pytest.fixture(scope="module")
def wheels(sources, variables, tmp_path_factory):
    built = {}
    for build, env in variables.items():
        folder = tmp_path_factory.mktemp("wheel")
        options = "--no-deps", "--no-cache-dir", "--no-build-isolation"
        run(sys.executable, "-m", "pip", "wheel", *options, sources["sdist"], cwd=folder, env=env)
        built[build] = next(folder.glob("*.whl"))
    return built


@pytest.fixture(scope="module")
def base(wheels, tmp_path_factory):
    """The package's declared dependencies and nothing else, so the newest torch."""
    base = Environment(tmp_path_factory.mktemp("base"))
    base.install(f"{wheels['nvcc']}[demo]")
    base.python("-m", "pip", "uninstall", "-y", "torchragged")
    yield base
    shutil.rmtree(base.folder)


@each_build
def test_from_a_wheel(build, wheels, base, folder):
    assert any(name.endswith("LICENSE") for name in zipfile.ZipFile(wheels[build]).namelist())
    environment = Environment(folder, base)
    environment.install(f"{wheels[build]}[demo]")
    environment.check_commands(build)


@each_build
@pytest.mark.parametrize("isolation", ["isolated", "not isolated"])
@pytest.mark.parametrize("source", ["sdist", "git"])
def test_from_source(source, isolation, build, sources, variables, base, folder):
    environment, options = Environment(folder, base), ["-v", "--no-cache-dir"]
    if isolation == "not isolated":
        environment.install(*BUILD_TOOLS)
        options.append("--no-build-isolation")
    log = environment.install(*options, sources[source], env=variables[build])
    assert ("building for the CPU only" in " ".join(log.split())) == (build == "no nvcc")
    assert "CMake Warning" not in log
    environment.check_commands(build)


def test_one_wheel_under_the_newest_torch(wheels, base, folder):
    environment = Environment(folder, base)
    environment.install(*TEST_TOOLS, wheels["nvcc"])
    environment.check_ops()


def test_one_wheel_and_a_build_under_the_oldest_torch(wheels, sources, variables, folder):
    environment = Environment(folder)
    environment.install("torch==2.11.0", "torchvision", *TEST_TOOLS, wheels["nvcc"])
    assert "checks passed" in environment.python("-m", "torchragged", "check")
    environment.check_ops("tests/compile")
    environment.install(*BUILD_TOOLS)
    options = "--no-build-isolation", "--no-cache-dir", "--no-deps", "--force-reinstall"
    environment.install(*options, sources["sdist"], env=variables["no nvcc"])
    assert "not built" in environment.python("-m", "torchragged", "info")
    environment.python(
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "tests/test_right_values.py",
        "-k",
        "not emulator",
        cwd=ROOT,
    )


def test_one_wheel_under_a_cpu_only_torch(wheels, folder):
    environment = Environment(folder)
    environment.install(
        os.environ.get("CPU_TORCH", "torch==2.13.0+cpu"), *TEST_TOOLS, wheels["nvcc"]
    )
    assert "for CUDA none" in environment.python("-m", "torchragged", "info")
    needs_torchvision = "tests/overrides/test_whole_batch.py::test_stochastic_depth_draws_per_image"
    environment.check_ops("--deselect", needs_torchvision)
