"""Installs the package as strangers would, in new environments outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
CLEAN["TORCH_CUDA_ARCH_LIST"] = "8.0"


def run(*command, cwd, env=CLEAN):
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout + result.stderr


def new_environment(folder, borrow):
    """With `borrow`, it sees this environment's packages, which saves installing torch again."""
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    if borrow:
        site = next((folder / "venv").glob("lib/*/site-packages"))
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        run(folder / "venv/bin/python", "-m", "pip", "install", "-U", "setuptools", cwd=folder)
    return folder / "venv/bin/python"


def without_nvcc(folder):
    tools = folder / "tools"
    tools.mkdir()
    for directory in map(Path, CLEAN["PATH"].split(os.pathsep)):
        for tool in directory.glob("*"):
            if tool.name != "nvcc" and not os.path.lexists(tools / tool.name):
                (tools / tool.name).symlink_to(tool)
    kept = {name: value for name, value in CLEAN.items() if not name.startswith("CUDA")}
    return {**kept, "PATH": str(tools)}


def check_installed(python, folder, cuda):
    code = "import torchragged; print(torchragged.__file__)"
    package = Path(run(python, "-c", code, cwd=folder).splitlines()[0]).parent
    assert folder in package.parents
    assert (package / "libtorchragged_cuda.so").exists() == cuda
    assert "torchragged" in run(python, "-m", "torchragged", "info", cwd=folder)
    assert "ragged" in run(python, "-m", "torchragged", "compare", "--no-pretrained", cwd=folder)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    run("git", "clone", ROOT, "clone", cwd=folder)
    return folder / "clone"


@pytest.fixture(scope="module")
def sdist(clone):
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", cwd=clone)
    return next(clone.glob("dist/*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist):
    """Built from the sdist, in isolation, with nvcc if there is one."""
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", sdist, cwd=sdist.parent)
    return next(sdist.parent.glob("*.whl"))


def test_from_a_wheel(wheel, tmp_path):
    names = zipfile.ZipFile(wheel).namelist()
    assert "torchragged/py.typed" in names
    assert any(name.endswith("LICENSE") for name in names)
    python = new_environment(tmp_path, borrow=True)
    run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", wheel, cwd=tmp_path)
    check_installed(python, tmp_path, cuda=shutil.which("nvcc") is not None)


@pytest.mark.parametrize(("source", "flags"), [("sdist", ["--no-build-isolation"]), ("git", [])])
def test_from_source_without_nvcc(source, flags, sdist, clone, tmp_path):
    python = new_environment(tmp_path, borrow=True)
    target = sdist if source == "sdist" else f"git+{clone.as_uri()}"
    install = "-m", "pip", "install", "-v", "--no-deps", "--no-cache-dir", "--ignore-installed"
    log = run(python, *install, *flags, target, cwd=tmp_path, env=without_nvcc(tmp_path))
    assert "building for the CPU only" in " ".join(log.split())
    check_installed(python, tmp_path, cuda=False)


def check_ops(python, folder, *more):
    """The tests come from the checkout, and the package from the environment."""
    chosen = "-k", "not emulator and not cuda and not sanitize"
    run(python, "-m", "pytest", "-q", "tests/ops", "tests/overrides", *more, *chosen, cwd=ROOT)
    shutil.rmtree(folder / "venv")


@pytest.mark.parametrize(
    ("packages", "more"),
    [
        (["torch==2.11.0", "torchvision"], ["tests/compile"]),
        (
            [os.environ.get("CPU_TORCH", "torch==2.13.0+cpu")],
            [
                "--deselect",
                "tests/overrides/test_whole_batch.py::test_stochastic_depth_draws_per_image",
            ],
        ),
    ],
    ids=["oldest", "CPU only"],
)
def test_one_wheel_under_other_torch_versions(wheel, packages, more, tmp_path):
    python = new_environment(tmp_path, borrow=False)
    run(python, "-m", "pip", "install", *packages, "pytest", wheel, cwd=tmp_path)
    check_ops(python, tmp_path, *more)


def test_one_wheel_under_the_newest_torch(wheel, tmp_path):
    python = new_environment(tmp_path, borrow=True)
    run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", wheel, cwd=tmp_path)
    check_ops(python, tmp_path)
