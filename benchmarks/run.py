"""Times torchragged against padding, bucketing, a loop, a canvas and a dense batch.

Prints Markdown. Exits with 1 if an output was wrong or a row failed; a missed target does not.
"""

import argparse
import json
import os
import platform
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

if __name__ == "__main__":
    # We ask for huge pages under large results. These do so for torch and the engines, and are
    # read as a process starts.
    huge_pages = {"THP_MEM_ALLOC_ENABLE": "1", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    if not huge_pages.keys() <= os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, huge_pages | dict(os.environ))
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks import (
    adapt,
    around,
    attention,
    collate,
    engines,
    exact,
    fusion,
    host,
    memory,
    models,
    operations,
    ops,
    products,
    sampling,
    scaling,
    sequences,
    steps,
    threads,
    volume_ops,
    volumes,
)
from benchmarks.report import run_table
from benchmarks.settings import Settings
from benchmarks.workloads import GENERATORS, Workload, generate, read_sizes
from torchragged import _backends

PARTS = {
    part.__name__.removeprefix("benchmarks."): part.tables
    for part in (
        ops,
        operations,
        models,
        attention,
        products,
        volume_ops,
        around,
        volumes,
        sequences,
        sampling,
        fusion,
        adapt,
        exact,
        collate,
        threads,
        memory,
        host,
        steps,
        scaling,
        engines,  # Last, as OpenVINO leaves the process unable to take a signal.
    )
}

# Images a batch, and what their sides are divided by, so that two cores finish in minutes.
# Smaller images would flatter us: PyTorch's backward pass is slow on very small feature maps.
_CPU_BATCHES = {
    "photos": (16, 2),
    "crops": (32, 1),
    "scenes": (8, 4),
    "lines": (4, 2),
    "equal": (4, 2),
}

_LEGEND = """\
Times are medians, ± half the interquartile range. Under a rival's name stands how many times as
fast the ragged batch is, ± the spread of the rival's times. Outputs are checked first, then all
take turns, channels-last, on inputs that are built beforehand.

- `yardstick`: a dense batch of as many images and pixels, always of the same shape.
  `yardstick NCHW` is the same channels-first, which on some CPUs is faster.
- `loop`: one image at a time.
- `padded`: padded to the batch's tallest and widest image.
- `bucketed`: as many real pixels from a sampler that sorts 100 batches by size, then padded.
- `canvas`: the images tiled with gutters on one large image."""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default="cpu", choices=["cpu", "cuda"])
    add(
        "--dtype",
        default="float32",
        choices=["float32", "bfloat16", "float16"],
        help="models use autocast",
    )
    add("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    add(
        "--workloads",
        nargs="+",
        metavar="NAME",
        help=f"of {', '.join(GENERATORS)} and the files of --sizes; the first gets every row, the "
        "others ResNet-18's",
    )
    add(
        "--sizes",
        nargs="+",
        default=[],
        type=Path,
        metavar="FILE",
        help="lists with one HEIGHT WIDTH a line; photos.txt replaces the generator `photos`, and "
        "a new name becomes the first workload",
    )
    add(
        "--match",
        nargs="+",
        default=[""],
        metavar="TEXT",
        help="only rows whose `table: label` has one of these texts",
    )
    add("--option", nargs="+", default=[], metavar="NAME=N", help="override a kernel's own choice")
    add("--json", type=Path, metavar="FILE", help="write every sample")
    add("--plot", type=Path, metavar="FILE", help="draw ResNet-18's rows")
    effort = parser.add_mutually_exclusive_group().add_argument
    flag: dict[str, Any] = {"dest": "effort", "action": "store_const", "default": "default"}
    effort("--quick", const="quick", help="small batches, two rounds and no targets", **flag)
    effort("--long", const="long", help="more rounds; compile every model", **flag)
    return parser


def _workloads(arguments: argparse.Namespace) -> list[Workload]:
    files = {path.stem: read_sizes(path) for path in arguments.sizes}
    known = [name for name in files if name not in GENERATORS] + list(GENERATORS)
    workloads = []
    for name in arguments.workloads or (known[:2] if arguments.effort == "quick" else known):
        if name not in known:
            raise ValueError(f"no workload is called {name}: choose from {', '.join(known)}")
        count, shrink = (32, 1) if arguments.device == "cuda" else _CPU_BATCHES.get(name, (8, 1))
        if arguments.effort == "quick":
            count, shrink = 3, 1 if arguments.device == "cuda" else max(2, 3 * shrink)
        workloads.append(
            Workload(name, files[name] if name in files else generate(name), count, shrink)
        )
    return workloads


def _machine(arguments: argparse.Namespace) -> str:
    if arguments.device == "cuda":
        hardware = f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}"
    else:
        name = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
        hardware = f"{name}, {_backends.instruction_set()}, {torch.get_num_threads()} threads"
    return f"{hardware}, {arguments.dtype}, torch {torch.__version__}"


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch sees no GPU")
    try:
        workloads = _workloads(arguments)
        options = {name: int(value) for name, value in (o.split("=") for o in arguments.option)}
    except (OSError, ValueError) as problem:
        parser.error(str(problem))
    device, dtype = torch.device(arguments.device), getattr(torch, arguments.dtype)
    settings = Settings(device, dtype, workloads, arguments.effort, bool(options.get("wgmma")))

    rows: list[dict[str, Any]] = []
    results = {"machine": _machine(arguments), "arguments": list(argv), "rows": rows}
    listed = ", ".join(path.name for path in arguments.sizes)
    print(f"{results['machine']}. Sizes: {listed or 'generated'}.\n\n{_LEGEND}")
    start = time.perf_counter()
    with _backends.options(**options):
        for part in arguments.parts:
            for table in PARTS[part](settings):
                for row in run_table(table, *arguments.match):
                    rows.append({"part": part, "finished_at": time.perf_counter() - start} | row)
                    if arguments.json:  # After every row, so that a run cut short keeps its rows.
                        arguments.json.write_text(json.dumps(results, indent=1))
    if not rows:
        parser.error("no row matches")

    met = [target["met"] for row in rows for target in row["targets"]]
    failed = sum("failed" in row for row in rows)
    seconds = time.perf_counter() - start
    print(f"\nRows: {len(rows)}, in {seconds:.0f} s. Failed: {failed}.", end=" ")
    print(f"Targets met: {sum(met)} of {len(met)}.")
    if arguments.plot:
        from benchmarks.plot import draw  # Only a plot needs matplotlib.

        draw(results, arguments.plot)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
