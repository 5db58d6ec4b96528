"""A pytest plugin under which the `baseline` kernels are those for aarch64, run by qemu-user.

    PYTHONPATH=tests pytest -p processors.aarch64 tests/ops -k baseline

torch and the op layer stay native. channel.h says how a kernel crosses over.
"""

import itertools
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from emulator.harness import ROOT, run_tool
from torchragged import _backends

HERE, TREE = Path(__file__).parent, ROOT / "build" / "aarch64"
COMPILER = "aarch64-linux-gnu-g++"
PACKAGES = {COMPILER: "g++-aarch64-linux-gnu", "qemu-aarch64": "qemu-user"}
PACKAGES["qemu-x86_64"] = "qemu-user"


def require(*tools):
    missing = [tool for tool in tools if shutil.which(tool) is None]
    if missing:
        packages = " ".join(PACKAGES[tool] for tool in missing)
        pytest.fail(f"found no {' or '.join(missing)}: apt-get install {packages}", pytrace=False)


def build():
    """The back end that forwards to the guest, and the command that starts the guest."""
    require(COMPILER, "qemu-aarch64")
    run_tool("cmake", "-S", HERE, "-B", TREE, "-G", "Ninja")
    run_tool(
        "cmake", "--build", TREE, "--parallel", os.environ.get("MAX_JOBS", str(os.cpu_count()))
    )
    kernels, host = TREE / "libtorchragged_baseline.so", TREE / "libhost.so"
    symbols = re.findall(r" T (torchragged_\w+)", run_tool("aarch64-linux-gnu-nm", "-D", kernels))
    listed = "-DKERNELS=" + " ".join(f"KERNEL({symbol})" for symbol in symbols)
    options = "-std=c++20", "-O1", "-shared", "-fPIC", f"-I{ROOT / 'csrc'}", listed
    run_tool("c++", *options, HERE / "host.cpp", "-o", host)
    libc = Path(run_tool(COMPILER, "-print-file-name=libc.so.6").strip()).resolve()
    # The oldest core, so that an instruction past the baseline is an error.
    return host, [
        "qemu-aarch64",
        "-cpu",
        "cortex-a53",
        "-L",
        libc.parents[1],
        TREE / "guest",
        kernels,
    ]


def occupied(process):
    """The address ranges of a process, with room to grow."""
    for line in Path(f"/proc/{process}/maps").read_text().splitlines():
        start, stop = (int(address, 16) for address in line.split()[0].split("-"))
        if "[v" not in line:  # The kernel's own pages.
            room = 2**23 if "[stack]" in line else 2**32
            yield start - room, stop + room


def start_guest(command):
    """The guest needs this process's addresses free, which a random layout nearly always gives."""
    for _ in range(10):
        ours, theirs = socket.socketpair()
        with theirs:
            guest = subprocess.Popen(command, stdin=theirs)
        assert ours.recv(1), "the guest did not start"
        pairs = itertools.product(occupied("self"), occupied(guest.pid))
        if not any(a[0] < b[1] and b[0] < a[1] for a, b in pairs):
            return guest, ours
        ours.close()
        guest.wait()
    pytest.fail("qemu keeps taking this process's addresses: turn address randomization on")


@pytest.fixture(scope="session", autouse=True)
def aarch64_as_baseline():
    host, command = build()
    guest, channel = start_guest(command)
    native = _backends.library
    with pytest.MonkeyPatch.context() as patch, _backends.options(guest_socket=channel.fileno()):
        patch.setattr(
            _backends, "library", lambda name: host if name == "baseline" else native(name)
        )
        yield
    channel.close()
    assert guest.wait() == 0
    assert str(host) in Path("/proc/self/maps").read_text(), "no test ran an aarch64 kernel"
