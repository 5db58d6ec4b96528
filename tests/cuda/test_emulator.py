"""The emulator passes right kernels and catches each planted mistake."""

import ctypes
import os
import subprocess
import sys

import pytest
import torch

from emulator import harness


def run(kernel, mistake="", input=None):
    """The output of a kernel of mistakes.cu, and the record of its launch."""
    library = harness.build("mistakes")
    function = ctypes.CDLL(str(library)).run_with_mistake
    function.restype = ctypes.c_char_p
    input, output = torch.arange(2048.0) if input is None else input, torch.zeros(128)
    pointers = (ctypes.c_void_p(t.data_ptr()) for t in (input, output))
    error = function(kernel.encode(), mistake.encode(), *pointers)
    launches = harness.take_records(library)
    if error:
        raise RuntimeError(error.decode())
    return output, launches[0]


def test_right_kernels_pass():
    threads = torch.arange(128)
    assert torch.equal(
        run("pipeline")[0], torch.arange(2048.0).view(4, 128, 4).sum(0)[threads ^ 32, 0]
    )
    assert torch.equal(run("exchange")[0], (threads ^ 7).float())
    assert torch.equal(run("wgmma")[0], torch.full([128], 16.0))


@pytest.mark.parametrize(
    ("kernel", "mistake", "message"),
    [
        ("pipeline", "no wait", "missing wait: thread 32 is still copying"),
        ("pipeline", "short wait", "missing wait"),
        ("pipeline", "no commit", "missing wait"),
        ("pipeline", "no last wait", "a copy outlives its thread"),
        ("pipeline", "warp barrier before reading", "nobody wrote"),
        ("pipeline", "no barrier before refilling", "missing wait|race"),
        ("pipeline", "barrier in a branch", "divergence"),
        ("pipeline", "stage out of bounds", "out of bounds: byte 4096 of 4096"),
        ("pipeline", "misaligned source", "misaligned access of 16 global bytes"),
        ("pipeline", "empty grid", "cannot launch a grid of 0"),
        ("pipeline", "tall grid", "cannot launch a grid of 1 x 65536"),
        ("pipeline", "too much shared memory", "the card does not have"),
        ("exchange", "two writers", "race: write .* after another thread's write"),
        ("exchange", "no warp barrier", "nobody wrote"),
        ("exchange", "no warp barrier before overwriting", "race: read .* thread 0's write"),
        ("exchange", "overwriting another warp's operand", "race: write .* thread's read"),
        ("exchange", "unwritten", "nobody wrote"),
        ("exchange", "early return", "divergence"),
        ("wgmma", "no fence", "missing fence.proxy.async"),
        ("wgmma", "fence before the writes", "missing fence.proxy.async"),
        ("wgmma", "fence after the barrier", "missing fence.proxy.async"),
        ("wgmma", "no begin", "without a wgmma.fence"),
        ("wgmma", "late wait", "race: .* under a wgmma"),
        ("wgmma", "no wait", "never waited for"),
    ],
)
def test_mistake_is_caught(kernel, mistake, message):
    with pytest.raises(RuntimeError, match=message):
        run(kernel, mistake)


def test_traffic_counts():
    clean = run("pipeline")[1]
    assert (clean.bank_conflicts, clean.sector_use) == (0, 1)
    assert run("pipeline", "bank conflicts")[1].bank_conflicts == 3 * 4 * 4  # Steps times warps.
    assert run("pipeline", "half-used sectors")[1].sectors == clean.sectors + 2048 * 4 // 32


if harness.SANITIZED:

    def test_overread_of_a_tensor_is_caught(capfd):
        run("pipeline")
        if (child := os.fork()) == 0:
            run("pipeline", "overread")
            os._exit(0)
        assert os.waitpid(child, 0)[1] != 0
        assert "heap-buffer-overflow" in capfd.readouterr().err


@pytest.mark.slow
def test_ops_under_sanitizers():
    """Runs the emulator's share of tests/ops again, with ASan and UBSan."""
    for target in "kernels", "mistakes":
        harness.build(target, sanitized=True)
    # ASan must come before the C++ library, and that before whatever throws.
    libraries = (
        harness.run_tool("c++", f"-print-file-name=lib{name}.so") for name in ("asan", "stdc++")
    )
    environment = {
        **os.environ,
        "LD_PRELOAD": " ".join(path.strip() for path in libraries),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:protect_shadow_gap=0",
    }
    tests = [f"{__file__}::test_overread_of_a_tensor_is_caught", "tests/ops"]
    # ASan ends the process, so what it writes must not wait in pytest's capture.
    options = "-qx", "--capture=sys", "-p", "no:cacheprovider", "-k", "emulator"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *tests],
        cwd=harness.ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[:6000]
