"""Runs Python with a stand-in `cuda` device, which is no hardware. docs/cuda.md describes it.

    python tests/standin/python.py -m pytest -m gpu tests/ops

The first run makes an environment in build/standin. It has the CPU-only torch that CPU_TORCH names,
and takes every other package from the environment that runs this.
"""

import fcntl
import os
import site
import sys
import sysconfig
import venv
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from emulator import harness
from torchragged import _backends

FOLDER = harness.ROOT / "build" / "standin"
CPU_TORCH = os.environ.get("CPU_TORCH", "torch==2.13.0+cpu")


def _make_environment(folder, packages):
    wanted, made = f"{sys.version} {CPU_TORCH}", folder / "made for"
    if made.exists() and made.read_text() == wanted:
        return
    venv.create(folder, clear=True, symlinks=True)
    install = "install", "--no-deps", "--no-compile", "--target", packages, CPU_TORCH
    harness.run_tool(sys.executable, "-m", "pip", *install)
    made.write_text(wanted)


def interpreter():
    """The path of a Python in which torch has the stand-in, as have its subprocesses."""
    folder, tree = FOLDER / "venv", FOLDER / "cmake"
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder}))
    FOLDER.mkdir(parents=True, exist_ok=True)
    with open(FOLDER / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Parallel test workers share the folder.
        _make_environment(folder, packages)
        harness.run_tool(
            *("cmake", "-S", Path(__file__).parent, "-B", tree, "-G", "Ninja"),
            f"-DTORCH_ROOT={packages / 'torch'}",
            f"-DCPU_KERNELS={_backends.library(_backends.instruction_set())}",
        )
        harness.run_tool("cmake", "--build", tree)
        paths = harness.ROOT / "python", harness.ROOT / "tests", *site.getsitepackages()
        start = f"import standin.device; standin.device.install{str(tree), str(harness.build())}"
        lines, startup = "\n".join([*map(str, paths), start, ""]), packages / "standin.pth"
        if not startup.exists() or startup.read_text() != lines:  # Another worker may be reading.
            startup.write_text(lines)
    return folder / "bin" / "python"


if __name__ == "__main__":
    python = interpreter()
    os.execv(python, [python, *sys.argv[1:]])
