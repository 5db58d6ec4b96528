"""Single layers against all the rivals, and against a copy where memory is the limit."""

import functools
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import nn

from benchmarks import layers, rearrangements, rivals
from benchmarks.layers import FORWARD, INPUT_GRADIENT, PASSES, Layer
from benchmarks.measure import (
    Contender,
    Step,
    WrongOutput,
    allocated,
    check,
    kernel_time,
    race,
    reused_memory,
)
from benchmarks.rearrangements import WINDOW, Rearrangement
from benchmarks.report import Row, Table, Target, speed_row
from benchmarks.settings import Settings
from benchmarks.workloads import Sizes, Workload, pixels
from torchragged import RaggedBatch

_SHARE_OF_COPY = {"copy": 0.7}
_RESNET_50_3X3 = layers.RESNET_3X3 + layers.RESNET_50_STRIDED
_NORMS = nn.BatchNorm2d, nn.GroupNorm, nn.InstanceNorm2d


def _copy(elements: int, piece: int | None, settings: Settings) -> Contender:
    """A copy into new tensors of `piece` elements, or with None into memory that is there."""

    def prepare(_: int) -> Step:
        source = rivals.noise(elements, settings.device, settings.dtype)
        if piece is None:
            return partial(torch.zeros_like(source).copy_, source)

        def copy() -> torch.Tensor | None:
            for part in source.split(piece):
                result = None  # Freed first, as an op's last output would be.
                result = part.clone()
            return result

        return copy

    return prepare


def _targets(layer: Layer, module: nn.Module, which: str, settings: Settings) -> dict[str, float]:
    if not isinstance(module, nn.Conv2d):
        return settings.targets(_SHARE_OF_COPY, _SHARE_OF_COPY) if which == FORWARD else {}
    speed = 0.9
    if layer in layers.RESNET_3X3[:3] and settings.workloads[0].name == "photos":
        speed = 1.5 if which == FORWARD else 1.2
    depthwise = module.groups == module.in_channels
    return settings.targets({"yardstick": speed}, _SHARE_OF_COPY if depthwise else {})


@reused_memory()
def _row(layer: Layer, which: str, workload: Workload, settings: Settings) -> Row:
    module, label = layer.build(settings), f"{layer.name} {which}"
    sizes = rivals.step_sizes(workload, "ragged", 0, label)
    error = layers.check_layer(layer, module, which, sizes, settings)
    (output,) = layers.layer_step(layer, module, FORWARD, "ragged", sizes, settings)()
    ragged_output = isinstance(output, RaggedBatch)
    ins = int(pixels(sizes)) * layer.channels
    outs = (output.values() if ragged_output else output).numel()
    del output

    def prepare(rival: str, index: int) -> Step:
        sizes = rivals.step_sizes(workload, rival, index, label)
        return layers.layer_step(layer, module, which, rival, sizes, settings)

    conv = isinstance(module, nn.Conv2d)
    names = ["ragged", *rivals.RIVALS] + ["canvas"] * conv
    contenders: dict[str, Contender] = {name: partial(prepare, name) for name in names}
    moved = 0
    if not conv or module.groups == layer.channels:
        # A norm reads what it is given twice; its gradient is given the input too.
        moved = ins * (3 if which == FORWARD else 5) if isinstance(module, _NORMS) else ins + outs
        written = ins if which == INPUT_GRADIENT else outs if ragged_output else None
        piece = None if which == layers.WEIGHT_GRADIENT else written
        contenders["copy"] = _copy(max(ins, outs), piece, settings)
    timings = race(contenders, settings, kernel_time)
    if moved:  # From the copy's own bytes to the layer's.
        scale = moved / (2 * max(ins, outs))
        timings.seconds["copy"] = [seconds * scale for seconds in timings.seconds["copy"]]
    return speed_row(
        timings,
        _targets(layer, module, which, settings),
        flops=2 * outs * module.get_parameter("weight")[0].numel() if conv else 0,
        moved_bytes=moved * settings.dtype.itemsize,
        error=error,
    )


def _geometric_mean(which: str, measure: Callable[[Layer, str], Row], settings: Settings) -> Row:
    speeds = [measure(layer, which).figures["speed"] for layer in _RESNET_50_3X3]
    speed = {name: statistics.geometric_mean(row[name] for row in speeds) for name in speeds[0]}
    bounds = settings.targets(
        {}, {"yardstick": 0.85 if settings.wgmma and which == FORWARD else 0.6}
    )
    targets = [Target(name, speed[name], bound) for name, bound in bounds.items()]
    return Row({name: f"{value:.2f}x" for name, value in speed.items()}, {"speed": speed}, targets)


@reused_memory()
def _rearrangement_row(
    idiom: Rearrangement, channels: int, sizes_at: Callable[[int], Sizes], settings: Settings
) -> Row:
    def inputs(rival: str, index: int) -> list[torch.Tensor]:
        sizes = -(-sizes_at(index) // WINDOW) * WINDOW
        values = rivals.packed_noise(sizes, channels, settings.device, settings.dtype)
        return [idiom.prepare(x) for x in rivals.arrange(rival, values, sizes)]

    def prepare(rival: str, index: int) -> Step:
        batches = inputs(rival, index)
        return lambda: [idiom.run(x) for x in batches]

    _, held, actual = allocated(prepare("ragged", 0), settings.device)
    expected = rivals.each_image(prepare("loop", 0)())
    check(rivals.each_image(actual), expected, 0)
    elements = sum(image.numel() for image in expected)
    if held < elements * settings.dtype.itemsize:
        raise WrongOutput("the result is a view, so there is no copy to time")
    del actual, expected

    def kernel(index: int) -> Step:
        step = prepare("ragged", index)
        with rearrangements.KernelCalls() as recorded:
            step()
        return recorded.replay

    contenders = {
        "kernel": kernel,
        "copy": _copy(elements, elements, settings),
        "idiom": partial(prepare, "ragged"),
    }
    bound = {"copy": 0.6} if channels == 64 and idiom in rearrangements.WHOLE_PIXELS else {}
    row = speed_row(
        race(contenders, settings, kernel_time),
        settings.targets(bound, bound),
        moved_bytes=2 * elements * settings.dtype.itemsize,
    )
    speed = row.figures["speed"]
    row.cells["with planning"] = f"{speed['copy'] / speed['idiom']:.2f}x"
    return row


def _rearrangement_table(settings: Settings) -> Table:
    workload = settings.workloads[0]

    def usual(stride: int) -> Callable[[int], Sizes]:
        return partial(rivals.step_sizes, workload.but(stride=stride), "ragged", row="rearranging")

    def one(index: int) -> Sizes:
        side = int(pixels(usual(4)(index)) ** 0.5)
        return np.array([[side, side + WINDOW]])

    def many(index: int) -> Sizes:
        count = int(pixels(usual(4)(index))) // (2 * WINDOW) ** 2 + 1
        return np.random.default_rng(index).integers(1, 4, (count, 2)) * WINDOW

    few = [rearrangements.SWAP_SIDES, rearrangements.PARTITION, rearrangements.CROP]
    groups = [
        ("64 channels", 64, usual(4), rearrangements.WHOLE_PIXELS + rearrangements.TRANSPOSES),
        ("64 channels, one image", 64, one, few),
        ("64 channels, tiny images", 64, many, few),
        ("3 channels", 3, usual(1), [*few, rearrangements.FLIP, rearrangements.PLANES]),
        ("1 channel", 1, usual(1), [*few, rearrangements.FLIP]),
    ]
    return Table(
        "Rearranging",
        f"{workload}, at stride 4 for 64 channels, with sides rounded up to multiples of {WINDOW}. "
        "One image, or tiny ones of 4 to 12 pixels a side, hold about as many pixels. `copy` is "
        "the kernel's share of a plain copy's bandwidth, and `with planning` that of the whole "
        "idiom on fresh sizes.",
        ["kernel", "rate", "copy", "with planning"],
        [
            (
                f"{idiom.name}, {label}",
                partial(_rearrangement_row, idiom, channels, sizes, settings),
            )
            for label, channels, sizes, idioms in groups
            for idiom in idioms
        ],
    )


def tables(settings: Settings) -> Iterator[Table]:
    workload = settings.workloads[0]
    early = workload.count if settings.cuda or settings.long else min(workload.count, 8)

    @functools.cache
    def at_depth(depth: int, convolution: bool) -> Workload:
        return workload.but(count=early if convolution and depth < 16 else None, stride=depth)

    @functools.cache
    def measure(layer: Layer, which: str) -> Row:
        batches = at_depth(layer.depth, layer not in layers.MEMORY_BOUND)
        return _row(layer, which, batches, settings)

    def cases(chosen: list[Layer], passes: tuple[str, ...]) -> list[tuple[str, Callable[[], Row]]]:
        return [
            (f"{layer.name}, {which}", partial(measure, layer, which))
            for layer in chosen
            for which in passes
        ]

    convolutions = cases(layers.CONVOLUTIONS, PASSES)
    if settings.cuda or settings.long:
        others = [layer for layer in _RESNET_50_3X3 if layer not in layers.CONVOLUTIONS]
        convolutions += cases(others, PASSES)
        for which in PASSES:
            mean = partial(_geometric_mean, which, measure, settings)
            convolutions.append((f"ResNet-50's 3x3, geometric mean, {which}", mean))
    note = f"{workload}, at the sizes that reach each layer, fresh every step."
    fewer = f" Layers before stride 16 take {early} images." if early < workload.count else ""
    if settings.cuda:
        note += " Times are the GPU's, with the host a millisecond ahead."
    else:
        note += " The allocator keeps freed memory, so that nobody pays for page faults."
    yield Table(
        "Convolutions",
        f"{note}{fewer} FLOPs are those of a direct convolution on the real pixels.",
        ["ragged", "rate", *rivals.RIVALS, "canvas", "copy"],
        convolutions,
    )
    yield Table(
        "Pooling, norms and resizing",
        f"{note} `copy` is the share of a copy's bandwidth, where the copy allocates its output as "
        "the layer does. A norm counts two reads and a write, its gradient four reads and a write.",
        ["ragged", "rate", *rivals.RIVALS, "copy"],
        cases(layers.MEMORY_BOUND, (FORWARD, INPUT_GRADIENT)),
    )
    yield _rearrangement_table(settings)
