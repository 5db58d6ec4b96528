"""Finds the kernels that each GPU test launches on an H100, and picks a few that launch them all.

It needs no card: the tests make a dry run on the emulator. Prints Markdown, and exits with 1 if
there is a kernel that no test launches.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

if __name__ == "__main__":
    ROOT = Path(__file__).resolve().parents[2]
    sys.path[:1] = [str(ROOT), str(ROOT / "tests")]

from benchmarks.networks import NETWORKS
from benchmarks.workloads import Workload, generate, pixels
from emulator import harness
from torchragged import RaggedBatch


@dataclass(frozen=True)
class Case:
    """A line of tests/emulator/launch_log.py."""

    test: str
    kernels: Sequence[str]
    launches: int
    blocks: int
    hopper: bool = False
    repetitive: bool = False

    @property
    def cost(self) -> float:
        """A guess at its time under a sanitizer, where 1 is a test that launches nothing."""
        return 1 + self.launches / 20 + self.blocks / 2000


def read_cases(log: Path) -> list[Case]:
    cases = [Case(**json.loads(line)) for line in log.read_text().splitlines()]
    return sorted(cases, key=lambda case: case.test)


def dry_run(arguments: Sequence[str]) -> list[Case]:
    harness.build()
    with tempfile.NamedTemporaryFile() as log:
        options = "-q", "-p", "no:cacheprovider", "--dry-run", f"--log-launches={log.name}"
        command = [sys.executable, "-m", "pytest", *options, "-m", "gpu and not slow", *arguments]
        result = subprocess.run(command, cwd=harness.ROOT, capture_output=True, text=True)
        if result.returncode != 0:
            sys.exit(f"The dry run failed:\n{result.stdout[-4000:]}{result.stderr[-4000:]}")
        return read_cases(Path(log.name))


def launched(cases: Iterable[Case]) -> set[str]:
    return {kernel for case in cases for kernel in case.kernels}


def choose(cases: Sequence[Case]) -> list[Case]:
    """Takes the case with the most new kernels for its cost, until none has any.

    Cases for Hopper alone come last, so that another card loses only the kernels that it lacks.
    """
    chosen: list[Case] = []
    for hopper in False, True:
        offered = [case for case in cases if case.hopper == hopper and not case.repetitive]
        wanted = launched(offered) - launched(chosen)
        while wanted:
            best = max(offered, key=lambda case: len(wanted.intersection(case.kernels)) / case.cost)
            chosen.append(best)
            wanted -= set(best.kernels)
    return chosen


def resnet_products() -> list[str]:
    """The matrix products of a bfloat16 ResNet-50 training step on 32 photos, a name a launch."""
    model, strides = NETWORKS["ResNet-50"][0]().to(memory_format=torch.channels_last).eval(), {}
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_pre_hook(
                lambda layer, inputs: strides.update({layer: 32 // inputs[0].shape[-1]})
            )
    model(torch.zeros(1, 3, 32, 32))
    photos = Workload("photos", generate("photos"), 32).batches[0]
    with harness.dry_run() as launches:
        for layer, stride in list(strides.items()):
            sizes = -(-photos // stride)
            values = torch.empty(pixels(sizes), layer.in_channels, dtype=torch.bfloat16)
            batch = RaggedBatch.from_packed(values.requires_grad_(stride > 1), sizes)
            layer._forward_pre_hooks.clear()
            output = layer.bfloat16()(batch).values()
            output.backward(torch.empty_like(output))
    return [launch.kernel for launch in launches if "_gemm<" in launch.kernel]


def report(kernels: set[str], cases: Sequence[Case], chosen: Sequence[Case]) -> bool:
    """Whether the chosen cases launch every kernel."""
    columns = kernels, launched(cases), launched(chosen)
    counts = [Counter(kernel.split("<")[0] for kernel in column) for column in columns]
    print(f"| kernel | instances | in all {len(cases)} cases | in the {len(chosen)} chosen |")
    print("|---|--:|--:|--:|")
    for family in sorted(counts[0]):
        print(f"| `{family}` |", *(f"{count[family]} |" for count in counts))
    print("| all |", *(f"{len(column)} |" for column in columns))
    products = resnet_products()
    reached = sum(kernel in columns[2] for kernel in products)
    print(f"\nOf the {len(products)} products of a bfloat16 ResNet-50 training step,", end=" ")
    print(f"{reached} use a kernel that a chosen case launches.")
    missing = sorted(kernels - columns[2])
    for kernel in missing:
        print(f"NEVER LAUNCHED: {kernel}")
    return not missing


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.")
    parser.add_argument("--cases", type=Path, metavar="FILE", help="write the chosen tests' ids")
    arguments, for_pytest = parser.parse_known_args(argv)
    cases = dry_run(["tests/ops", *for_pytest])
    chosen = choose(cases)
    if arguments.cases:
        arguments.cases.write_text("".join(f"{case.test}\n" for case in chosen))
    return not report(harness.kernel_names(), cases, chosen)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
