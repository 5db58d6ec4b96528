"""Times each tile of the CUDA convolution kernels beside the heuristic's choice and cuDNN.

Prints Markdown. Exits with 1 if a tile's output was wrong.
"""

import argparse
import statistics
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from benchmarks import layers, rivals
from benchmarks.measure import Contender, Step, kernel_time, race
from benchmarks.report import Row, Table, run_table
from benchmarks.settings import Settings
from benchmarks.workloads import Workload, generate, read_sizes
from torchragged import _backends

# As 1000 * rows + columns, for the 16-bit types. 0 leaves the choice to the heuristic.
TILES = 0, 256128, 128128, 256064, 128064, 64064, 128032
WGMMA_TILES = 0, 128256, 128128, 128064
WEIGHT_TILES = 0, 128128, 64192, 64064, 32128

LAYERS = [
    layer
    for layer in layers.CONVOLUTIONS
    if layer.channels >= 64 and "depthwise" not in layer.name and "groups" not in layer.name
]


def _label(tile: int) -> str:
    return {0: "chosen", 1: "copied"}.get(tile, f"{tile // 1000}x{tile % 1000}")


def _row(
    layer: layers.Layer, which: str, option: str, tiles: Sequence[int], settings: Settings
) -> Row:
    workload, module = settings.workloads[0].but(stride=layer.depth), layer.build(settings)
    sizes = workload.batches[0]
    step = layers.layer_step(layer, module, which, "ragged", sizes, settings)
    dense_module = layer.build(settings)
    dense = layers.layer_step(layer, dense_module, which, "yardstick", workload.yardstick, settings)

    def with_tile(tile: int, run: Step) -> object:
        with _backends.options(**{option: tile}):
            return run()

    def prepare(tile: int, _round: int) -> Step:
        return partial(with_tile, tile, step)

    contenders: dict[str, Contender] = {"yardstick": lambda _: dense}
    check = partial(layers.check_layer, layer, module, which, sizes[:4], settings)
    for tile in tiles:
        try:
            with_tile(tile, check)
        except RuntimeError as error:
            if "has no tile" not in str(error):
                raise
            continue  # It needs more shared memory than this card has.
        contenders[_label(tile)] = partial(prepare, tile)
    timings = race(contenders, settings, kernel_time).seconds
    seconds = {name: statistics.median(times) for name, times in timings.items()}

    values = rivals.packed_noise(sizes, layer.channels, settings.device, settings.dtype)
    outputs = module(*rivals.arrange("ragged", values, sizes)).values().numel()
    flops = 2 * outputs * module.get_parameter("weight")[0].numel()
    cells = {
        name: f"{flops / time / 1e12:.0f} ({seconds['yardstick'] / time:.2f}x)"
        for name, time in seconds.items()
    }
    return Row(cells, {"seconds": seconds})


def sweep(settings: Settings, match: str = "") -> bool:
    """Whether every row ran."""
    plans: list[tuple[str, Sequence[layers.Layer], Sequence[str], str, Sequence[int]]]
    if settings.wgmma:
        plans = [("wgmma", LAYERS, layers.PASSES[:2], "cuda_tile", WGMMA_TILES)]
    else:
        plans = [
            ("mma.sync", LAYERS, layers.PASSES[:2], "cuda_tile", TILES),
            ("mma.sync, weights", LAYERS, layers.PASSES[2:], "cuda_weight_tile", WEIGHT_TILES),
            ("odd channels", layers.ODD, layers.PASSES[:1], "cuda_copy_weights", (0, 1)),
        ]
    note = f"{settings.workloads[0]}. TFLOP/s, and the speed against dense channels-last cuDNN."
    rows: list[dict[str, object]] = []
    with _backends.options(wgmma=settings.wgmma):
        for title, chosen, passes, option, tiles in plans:
            cases = [
                (f"{layer.name}, {which}", partial(_row, layer, which, option, tiles, settings))
                for layer in chosen
                for which in passes
            ]
            table = Table(f"Tiles: {title}", note, ["yardstick", *map(_label, tiles)], cases)
            rows += run_table(table, match)
    return bool(rows) and not any("failed" in row for row in rows)


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wgmma", action="store_true", help="Hopper's tiles instead")
    parser.add_argument("--match", default="", metavar="TEXT", help="only rows with this text")
    parser.add_argument("--sizes", nargs="+", default=[], type=Path, help="the first is used")
    parser.add_argument("--quick", action="store_true", help="3 images and two rounds")
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    name = arguments.sizes[0].stem if arguments.sizes else "photos"
    listed = read_sizes(arguments.sizes[0]) if arguments.sizes else generate(name)
    workload = Workload(name, listed, 3 if arguments.quick else 32)
    effort = "quick" if arguments.quick else "default"
    settings = Settings(torch.device("cuda"), torch.bfloat16, [workload], effort, arguments.wgmma)
    return not sweep(settings, arguments.match)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
