"""What a forward pass keeps for backward, and the workspace that a layer takes besides."""

from collections.abc import Iterator
from functools import partial

from benchmarks import layers, networks
from benchmarks.layers import FORWARD, PASSES, Layer
from benchmarks.measure import allocated
from benchmarks.report import Row, Table, Target, show_bytes
from benchmarks.settings import Settings
from benchmarks.workloads import Workload


def _row(figures: dict[str, int], ratio: float, bound: float, settings: Settings) -> Row:
    cells = {name: show_bytes(count) for name, count in figures.items()}
    targets = [
        Target(name, ratio, bound, at_most=True) for name in settings.targets({"ratio": 0}, {})
    ]
    return Row(cells | {"ratio": f"{ratio:.2f}x"}, {"bytes": figures, "ratio": ratio}, targets)


def _kept_row(name: str, workload: Workload, settings: Settings) -> Row:
    model, kept = networks.build(name, settings).train(), {}
    for rival, sizes in ("ragged", workload.batches[0]), ("yardstick", workload.yardstick):
        (batch,) = networks.inputs(rival, sizes, settings)
        with networks.autocast(settings):
            kept[rival] = allocated(partial(model, batch), settings.device)[1]
    return _row(kept, kept["ragged"] / kept["yardstick"], 1.05, settings)


def _workspace_row(layer: Layer, which: str, workload: Workload, settings: Settings) -> Row:
    module, figures = layer.build(settings), {}

    def peak_and_held(which: str, times: int) -> tuple[int, int]:
        sizes = (-(-workload.batches[0] // layer.depth)).repeat(times, axis=0)
        step = layers.layer_step(layer, module, which, "ragged", sizes, settings)
        return allocated(step, settings.device)[:2]

    for name, times in ("workspace", 1), ("at 4x the batch", 4):
        peak, held = peak_and_held(which, times)
        figures[name] = peak - held
    figures["output at 4x"] = peak_and_held(FORWARD, 4)[1]
    growth = figures["at 4x the batch"] - figures["workspace"]
    return _row(figures, growth / figures["output at 4x"], 1, settings)


def tables(settings: Settings) -> Iterator[Table]:
    first = settings.workloads[0]
    workloads = {name: networks.affordable(name, first, settings) for name in networks.NETWORKS}
    yield Table(
        "Memory kept for backward",
        "What is still allocated after a training forward pass.",
        ["ragged", "yardstick", "ratio"],
        [
            (f"{name}, {workload}", partial(_kept_row, name, workload, settings))
            for name, workload in workloads.items()
        ],
    )
    workload = first.but(count=min(first.count, 8))
    convolutions = layers.RESNET_3X3[0], layers.RESNET_50_STRIDED[0], layers.STEM, layers.DEPTHWISE
    passes = [(layer, which) for layer in convolutions for which in PASSES]
    passes += [(layer, FORWARD) for layer in (layers.MAX_POOL, layers.GROUP_NORM)]
    yield Table(
        "Workspace",
        f"Peak memory of a pass beyond its result, for {workload} and for four times as many. "
        "The ratio is the workspace's growth over the size of the layer's output.",
        ["workspace", "at 4x the batch", "output at 4x", "ratio"],
        [
            (f"{layer.name}, {which}", partial(_workspace_row, layer, which, workload, settings))
            for layer, which in passes
        ],
    )
