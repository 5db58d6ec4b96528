"""Builds the emulator on demand and sends CPU tensors through the CUDA kernels.

Options of the emulated card, for `_backends.options`: `emulator_multiprocessors` (4),
`emulator_shared_bytes` (227 KB), `emulator_reversed`, which runs blocks and threads backwards,
`emulator_last_blocks`, which runs only so many blocks at the end of each grid, and
`emulator_dry_run`, which runs none and so leaves outputs unwritten.
"""

import ctypes
import fcntl
import functools
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from torchragged import _C, _backends

ROOT = Path(__file__).resolve().parents[2]
# A sanitized library loads only in a process that started with ASan.
SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")


def run_tool(*command):
    """Runs a build tool, which pip may have put beside the interpreter, and returns its output."""
    path = os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent)])
    environment = {**os.environ, "PATH": path, "LD_PRELOAD": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"{command[0]} failed:\n{result.stdout[-6000:]}{result.stderr[-6000:]}")
    return result.stdout


@functools.cache
def build(target="kernels", sanitized=SANITIZED):
    """The path of an up-to-date library of tests/emulator/CMakeLists.txt."""
    tree = ROOT / "build" / ("emulator-sanitized" if sanitized else "emulator")
    tree.mkdir(parents=True, exist_ok=True)
    with open(tree / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Parallel test workers share the tree.
        if not (tree / "build.ninja").exists():
            source = Path(__file__).parent
            run_tool("cmake", "-S", source, "-B", tree, "-G", "Ninja", f"-DSANITIZE={sanitized}")
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count()))
        run_tool("cmake", "--build", tree, "--target", target, "--parallel", jobs)
    return tree / f"lib{target}.so"


@contextmanager
def emulated(**options):
    _C.set_backend(cuda=False, path=str(build()))
    try:
        with _backends.options(emulated=1, **options):
            yield
    finally:
        _backends.use_defaults()


@contextmanager
def as_h100():
    """Gives the emulated card an H100's size, which no option can change, as on a card."""
    size = {"emulator_multiprocessors": 132, "emulator_shared_bytes": 227 << 10}
    set_option = _C.set_option

    def set_other_option(name, value):
        return size[name] if name in size else set_option(name, value)

    with _backends.options(**size), mock.patch.object(_C, "set_option", set_other_option):
        yield


@dataclass(frozen=True)
class Launch:
    kernel: str
    blocks: int
    shared_bytes: int
    shared_requests: int
    bank_conflicts: int
    global_accesses: int  # By one thread, through load_global, store_global or an async copy.
    global_bytes: int
    distinct_bytes: int  # Bytes that several lanes of one request share count once.
    sectors: int

    @property
    def sector_use(self):
        return self.distinct_bytes / (32 * self.sectors)

    @property
    def bytes_per_access(self):
        return self.global_bytes / self.global_accesses


def take_records(library):
    take = ctypes.CDLL(str(library)).emulator_take_records
    take.restype = ctypes.c_char_p
    rows = (line.split("\t") for line in take().decode().splitlines())
    return [Launch(kernel, *map(int, counts)) for kernel, *counts in rows]


def kernel_names():
    """Every kernel that the sources can launch, as `Launch.kernel` spells it."""
    name_of = ctypes.CDLL(str(build())).emulator_kernel_name
    name_of.restype = ctypes.c_char_p
    # Each instance of start_kernel leaves its signature in the library.
    signatures = re.findall(rb"start_kernel\([^\0]*kKernel = [^\0]*", build().read_bytes())
    return {name_of(signature).decode() for signature in signatures}


@contextmanager
def recorded(traffic=True):
    """Within `emulated`, gives a list that holds the block's launches once it has ended.

    Counting their traffic is slow. Without it, the fields after `shared_bytes` are 0.
    """
    launches = []
    try:
        with _backends.options(emulator_recording=traffic, emulator_listing=1):
            yield launches
    finally:
        launches += take_records(build())


@contextmanager
def dry_run(multiprocessors=132):
    """As `recorded`, on a card of any size (an H100 by default), but no kernel runs."""
    with (
        emulated(emulator_dry_run=1, emulator_multiprocessors=multiprocessors),
        recorded(traffic=False) as launches,
    ):
        yield launches
