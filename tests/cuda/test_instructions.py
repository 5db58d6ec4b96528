"""The PTX wrappers one by one: the emulator's against CuTe's layouts, and a card's against the
emulator's. A misreading of the manual that kernels and emulator shared would show here."""

import ctypes
import functools
import importlib.util
import shutil
from pathlib import Path

import pytest
import torch

from emulator import harness

TYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
WGMMA = [
    f"wgmma {dtype} {columns}{transposed}"
    for dtype in ("float16", "bfloat16")
    for columns in (64, 128, 256)
    for transposed in ("", " transposed")
]
MMA = [f"mma {dtype}" for dtype in TYPES]
LDMATRIX = ["ldmatrix", "ldmatrix transposed"]


def probe(library, name, *tensors, device="cpu"):
    """Runs a kernel of probe.cu on two inputs and the output's first contents."""
    run = ctypes.CDLL(str(library)).run_probe
    run.restype = ctypes.c_char_p
    a, b, out = (t.to(device, copy=True).contiguous() for t in tensors)
    if error := run(name.encode(), *(ctypes.c_void_p(t.data_ptr()) for t in (a, b, out))):
        raise RuntimeError(error.decode())
    if device == "cuda":
        torch.cuda.synchronize()
    return out.cpu()


def emulate(name, *tensors):
    return probe(harness.build("probe"), name, *tensors)


def integers(*shape):
    return torch.randint(-8, 9, shape).float()


@pytest.fixture(scope="module")
def cute(tmp_path_factory):
    package = importlib.util.find_spec("cutlass_library")
    if package is None:
        pytest.skip("needs CuTe's headers: pip install --no-deps nvidia-cutlass")
    if shutil.which("nvcc") is None:
        pytest.skip("CuTe's headers need those of the CUDA toolkit")
    headers = Path(package.origin).parent / "source" / "include"
    program = tmp_path_factory.mktemp("cute") / "layouts"
    source = Path(__file__).with_name("cute_layouts.cpp")
    harness.run_tool("nvcc", "-std=c++17", "-w", "-I", headers, source, "-o", program)
    lines = (line.split(":") for line in harness.run_tool(program).splitlines())
    return {
        name: torch.tensor([int(number) for number in numbers.split()])
        for name, numbers in lines
        if name != "ERROR"
    }


def deal(matrix, layout, threads=32):
    """Each thread's registers. CuTe numbers a matrix's elements down its columns."""
    return matrix.T.flatten()[layout].view(threads, -1)


@pytest.mark.parametrize("name", MMA)
def test_mma_agrees_with_cute(cute, name):
    dtype = TYPES[name.split()[1]]
    a, b = (integers(rows, 32 // dtype.itemsize) for rows in (16, 8))
    sums = integers(16, 8)
    b_words = deal(b, cute[f"{name} b"]).repeat(1, 2)
    layout = cute[f"{name} sums"]
    actual = emulate(
        name, deal(a, cute[f"{name} a"]).to(dtype), b_words.to(dtype), deal(sums, layout)
    )
    assert torch.equal(actual, deal(sums + a @ b.T, layout))


@pytest.mark.parametrize("name", LDMATRIX)
def test_ldmatrix_agrees_with_cute(cute, name):
    elements = torch.arange(256, dtype=torch.int16)
    rows, expected = (elements[cute[f"{name} {end}"][::16] // 16] for end in ("from", "to"))
    assert torch.equal(emulate(name, rows, rows, torch.zeros_like(rows)), expected)


@pytest.mark.parametrize("name", WGMMA)
def test_wgmma_agrees_with_cute(cute, name):
    _, dtype, columns, *transposed = name.split()
    b_name = " ".join(["wgmma", columns, *transposed])
    a, b = integers(64, 64), integers(int(columns), 64)
    shared = torch.zeros(32 << 10)
    shared[cute["wgmma 64"]] = a.flatten()
    shared[cute[b_name] + a.numel()] = b.flatten()
    b_descriptors = cute[f"{b_name} descriptors"] + a.numel() // 8
    descriptors = torch.stack([cute["wgmma 64 descriptors"], b_descriptors], 1)
    expected = deal(a @ b.T, cute[f"wgmma {columns} sums"], threads=128)
    actual = emulate(name, shared.to(TYPES[dtype]), descriptors, torch.zeros_like(expected))
    assert torch.equal(actual, expected)


def operands(name):
    """Inputs on which every instruction is exact, and the output's first contents."""
    kind, *details = name.split()
    if kind == "mma":
        dtype = TYPES[details[0]]
        return *integers(2, 32, 16 // dtype.itemsize).to(dtype), integers(32, 4)
    if kind == "wgmma":
        # The kernels' descriptors: rows of 128 bytes, and panels of 64 rows.
        along = torch.arange(4) * 2 + (1 << 16 | 64 << 32 | 1 << 62)
        across = torch.arange(4) * 128 + (512 << 16 | 64 << 32 | 1 << 62)
        descriptors = torch.stack([along, (across if "transposed" in name else along) + 512], 1)
        shared = integers(32 << 10).to(TYPES[details[0]])
        return shared, descriptors, torch.zeros(128, int(details[1]) // 2)
    words = torch.randn(2, 32, 4).view(torch.int32) | 1  # No ties, which cards round differently.
    return *words, torch.zeros(6, 32, 4, dtype=torch.int32)


def test_copies_fill_with_zeros():
    a, b, out = operands("copies")
    expected = a * (torch.arange(32) % 3 != 0)[:, None]
    assert torch.equal(emulate("copies", a, b, out), expected.expand(6, -1, -1))


def test_conversions_round_to_nearest():
    a, b, out = operands("conversions")
    tf32, half, bfloat, shuffled = emulate("conversions", a, b, out)[0].T.contiguous()
    values, lanes = a.view(torch.float32), torch.arange(32)
    mantissa, exponent = values[:, 0].frexp()
    assert torch.equal(tf32.view(torch.float32), (mantissa * 2048).round().ldexp(exponent - 11))
    assert torch.equal(half.view(torch.float16), values[:, :2].half().flatten())
    assert torch.equal(bfloat.view(torch.bfloat16), values[:, :2].bfloat16().flatten())
    assert torch.equal(shuffled, a[lanes ^ 5, 2] - a[7, 3])


@functools.cache
def build_for_card(capability):
    target = "90a" if capability == (9, 0) else "{}{}".format(*capability)
    library = harness.ROOT / "build" / f"libprobe_sm_{target}.so"
    library.parent.mkdir(exist_ok=True)
    harness.run_tool(
        *("nvcc", "-std=c++20", "--expt-relaxed-constexpr", "-shared", "-Xcompiler=-fPIC"),
        f"-gencode=arch=compute_{target},code=sm_{target}",
        *("-I", harness.ROOT / "csrc", "-o", library, "-x", "cu"),
        Path(__file__).with_name("probe.cu"),
        harness.ROOT / "csrc" / "cuda" / "runtime.cpp",
    )
    return library


@pytest.mark.gpu
@pytest.mark.hardware
@pytest.mark.parametrize(
    "name",
    [*MMA, *LDMATRIX, "copies", "conversions"]
    + [pytest.param(name, marks=pytest.mark.hopper) for name in WGMMA],
)
def test_card_agrees_with_emulator(name):
    tensors = operands(name)
    library = build_for_card(torch.cuda.get_device_capability())
    assert torch.equal(probe(library, name, *tensors, device="cuda"), emulate(name, *tensors))


@pytest.mark.parametrize("name", [*MMA, *LDMATRIX, *WGMMA])
def test_the_cards_operands_give_distinct_results(name):
    assert len(emulate(name, *operands(name)).unique()) > 50


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="no nvcc")
def test_a_launch_that_cannot_run_names_the_fix():
    """With no driver, or with a card for which the library has no code."""
    hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    fixes = "Update the NVIDIA driver|no CUDA-capable device|TORCH_CUDA_ARCH_LIST=|8.0 .Ampere"
    with pytest.raises(RuntimeError, match=fixes):
        probe(build_for_card((8, 0) if hopper else (9, 0)), "copies", *operands("copies"))
