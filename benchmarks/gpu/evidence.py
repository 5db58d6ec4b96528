"""What can be known about the CUDA kernels without a card: their machine code, for each target in
the built library, and the emulator's count of their memory traffic. None of it is a speed.

Prints Markdown, and exits with 1 if a rule is broken.
"""

import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

if __name__ == "__main__":
    ROOT = Path(__file__).resolve().parents[2]
    sys.path[:1] = [str(ROOT), str(ROOT / "tests")]

from ops.test_conv import Layer
from ops.test_conv_cuda import PASSES, TILES, WEIGHT_TILES, WGMMA_TILES, Case, same

from benchmarks.gpu.sass import Kernel, read_kernels
from emulator import harness
from torchragged import RaggedBatch, _backends

MOST_INSTRUCTIONS_PER_HMMA = 3.5
LARGE_FORWARD_TILE = re.compile(r"window_gemm<forward, TensorCores<\w+16>, Tiling<(256|128, 128)")
SIZES = (9, 10), (1, 1), (7, 6)


def required_opcodes(kernel: Kernel) -> set[str]:
    if "Warpgroup" in kernel.name:
        return {"HGMMA", "LDGSTS"} if kernel.target == "sm_90a" else set()
    if "few_outputs" in kernel.name:
        return {"FFMA" if "PlainCores" in kernel.name else "HMMA"}
    if "PlainCores" in kernel.name:
        return {"DFMA" if "double" in kernel.name else "FFMA", "LDGSTS"}
    if "TensorCores" in kernel.name:
        # ldmatrix cannot transpose 32-bit elements.
        transposed_words = "weight_gemm" in kernel.name and "<float>" in kernel.name
        return {"HMMA", "LDGSTS", "LDS" if transposed_words else "LDSM"}
    return set()


def code_faults(kernel: Kernel) -> Iterator[str]:
    loop = kernel.main_loop
    if kernel.local_bytes:
        yield f"{kernel.local_bytes} bytes of local memory"
    if missing := required_opcodes(kernel) - set(loop):
        yield f"no {', '.join(sorted(missing))} in the main loop"
    large = kernel.target == "sm_80" and LARGE_FORWARD_TILE.match(kernel.name)
    if large and loop.total() > MOST_INSTRUCTIONS_PER_HMMA * loop["HMMA"]:
        yield f"{loop.total()} instructions for {loop['HMMA']} HMMA"


def check_machine_code() -> list[str]:
    kernels = read_kernels(_backends.library("cuda"), looped="_gemm|few_outputs")
    columns = "HMMA", "HGMMA", "LDSM", "LDGSTS"
    print("| target | kernel | registers | local bytes | main loop |", *(f"{c} |" for c in columns))
    print("|---|---|" + "--:|" * 7)
    for kernel in sorted(kernels, key=lambda kernel: (kernel.target, kernel.name)):
        if "BFloat16" in kernel.name and required_opcodes(kernel):
            loop = kernel.main_loop
            counts = kernel.registers, kernel.local_bytes, loop.total(), *(loop[c] for c in columns)
            print(f"| {kernel.target} | `{kernel.name}` |", *(f"{count} |" for count in counts))
    targets = ", ".join(sorted({kernel.target for kernel in kernels}))
    print(f"\nThose are the bfloat16 products. {len(kernels)} kernels were checked, for {targets}.")
    faults = [f"{k.target} {k.name}: {fault}" for k in kernels for fault in code_faults(k)]
    if not any(LARGE_FORWARD_TILE.match(kernel.name) for kernel in kernels):
        faults.append("the library has no large forward tile")
    return faults


def run_convolutions() -> None:
    """Every kind of kernel and each tile, on aligned channels."""
    dense = Layer(64, 64, channels_last=True, sizes=SIZES)

    def run(layer: Layer, precision: str, passes: Sequence[str], **options: int) -> None:
        with _backends.options(**options):
            for name in passes:
                Case(layer, precision).run(name)

    for precision in "bfloat16", "tf32", "float32":
        for tile in TILES[precision]:
            run(replace(dense, stride=(2, 1)), precision, PASSES[:2], cuda_tile=tile)
        for tile in WEIGHT_TILES[precision]:
            run(dense, precision, ["weight_grad"], cuda_weight_tile=tile)
    for tile in WGMMA_TILES:
        run(dense, "bfloat16", PASSES[:2], wgmma=1, cuda_tile=tile)
    run(replace(dense, groups=2), "bfloat16", PASSES)
    run(replace(dense, outputs=8), "float32", ["forward"])
    # An output of 16-byte pixels ends on a sector only if their count is even.
    run(replace(dense, outputs=8, sizes=(*SIZES, (1, 1))), "float16", ["forward"])
    for kernel, stride in (3, 1), (5, 2), (7, 1):
        layer = replace(dense, **same(kernel), stride=(stride, stride), groups=64)
        run(layer, "bfloat16", PASSES[:3])


def run_other_layers() -> None:
    layers = (
        nn.MaxPool2d(3, 2, 1),
        nn.AvgPool2d(3, 2, 1),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveAvgPool2d(2),  # Threads share its windows.
        nn.AdaptiveMaxPool2d(2),
        nn.BatchNorm2d(64),
        nn.GroupNorm(8, 64),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Upsample(scale_factor=2),
        nn.ReplicationPad2d(1),
    )
    for dtype, layer in itertools.product([torch.bfloat16, torch.float32], layers):
        images = [torch.randn(64, *size, dtype=dtype) for size in (*SIZES, (16, 20))]
        output = layer.to(dtype)(RaggedBatch.from_images(images).requires_grad_())
        output.backward(output.detach())


def check_traffic() -> list[str]:
    with harness.emulated(), harness.recorded() as recorded:
        run_convolutions()
        run_other_layers()
    by_kernel: dict[str, list[harness.Launch]] = {}
    for launch in recorded:
        by_kernel.setdefault(launch.kernel, []).append(launch)
    print("\n| kernel | shared requests | bank conflicts | sectors | used |\n|---|" + "--:|" * 4)
    faults = []
    for kernel, launches in sorted(by_kernel.items()):
        requests = sum(launch.shared_requests for launch in launches)
        conflicts = sum(launch.bank_conflicts for launch in launches)
        sectors = sum(launch.sectors for launch in launches)
        used = min((launch.sector_use for launch in launches if launch.sectors), default=1)
        print(f"| `{kernel}` | {requests} | {conflicts} | {sectors} | {used:.0%} |")
        if conflicts or used < 1:
            faults.append(f"{kernel}: {conflicts} bank conflicts, {used:.1%} of sectors used")
    return faults


def main() -> int:
    if not _backends.library("cuda").exists():
        sys.exit("torchragged was built without CUDA kernels: put nvcc on the PATH and build again")
    faults = check_machine_code() + check_traffic()
    print("", *(f"BROKEN: {fault}" for fault in faults), f"{len(faults)} rules broken.", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
