"""The host's time for an operation, on a batch so small that nothing else counts."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import networks, rivals
from benchmarks.measure import Contender, Step, check, race
from benchmarks.report import Row, Table, Target, show_time
from benchmarks.settings import Settings

_CALLS = 100
_CHANNELS = 8
_SIZES = {"ragged": np.array([[4, 6], [5, 8]]), "yardstick": np.array([[4, 8], [4, 8]])}


class _Layer(NamedTuple):
    weight: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor
    shift: Tensor


class _Operation(NamedTuple):
    function: Callable[[Tensor, _Layer], Tensor]
    most: float = 4  # Times a plain tensor's time.
    spans_batch: bool = False


def _batch_norm(training: bool, x: Tensor, layer: _Layer) -> Tensor:
    return F.batch_norm(x, layer.mean, layer.variance, layer.scale, layer.shift, training)


def _all_four(x: Tensor, layer: _Layer) -> Tensor:
    return F.max_pool2d(F.relu(F.conv2d(x, layer.weight, padding=1)) + x, 2)


_ALL_FOUR = "conv, ReLU, add and pool"
_OPERATIONS = {
    "conv": _Operation(lambda x, layer: F.conv2d(x, layer.weight, padding=1)),
    "ReLU": _Operation(lambda x, _: F.relu(x), 3.5),
    "add": _Operation(lambda x, _: x + x, 3.5),
    "pool": _Operation(lambda x, _: F.max_pool2d(x, 2)),
    "global pool": _Operation(lambda x, _: F.adaptive_avg_pool2d(x, 1), 3.5),
    "mean((2, 3))": _Operation(lambda x, _: x.mean((2, 3)), 3.5),
    "batch norm, evaluating": _Operation(partial(_batch_norm, False), 3.5),
    "batch norm, training": _Operation(partial(_batch_norm, True), 3.5, spans_batch=True),
    "cat of channels": _Operation(lambda x, _: torch.cat([x, x], 1)),
    "flatten(2).transpose(1, 2)": _Operation(lambda x, _: x.flatten(2).transpose(1, 2), 6),
    _ALL_FOUR: _Operation(_all_four),
}


def _row(name: str, fresh: bool, autograd: bool, settings: Settings) -> Row:
    weight = rivals.noise(9 * _CHANNELS**2, settings.device, settings.dtype)
    weight = weight.view(_CHANNELS, 3, 3, _CHANNELS).permute(0, 3, 1, 2).requires_grad_(autograd)
    vectors = torch.ones(4, _CHANNELS, device=settings.device, dtype=settings.dtype)
    layer, (operation, most, spans_batch) = _Layer(weight, *vectors), _OPERATIONS[name]

    def inputs(rival: str) -> list[Tensor]:
        sizes = _SIZES.get(rival, _SIZES["ragged"])
        values = rivals.packed_noise(sizes, _CHANNELS, settings.device, settings.dtype)
        return rivals.arrange(rival, values, sizes)

    def outputs(rival: str) -> list[Tensor]:
        if spans_batch and rival == "loop":  # All pixels as one image, and then apart again.
            images = inputs(rival)
            joined = operation(torch.cat([x.flatten(2) for x in images], 2), layer)
            parts = joined.split([x[0, 0].numel() for x in images], 2)
            return rivals.each_image([part.reshape(x.shape) for part, x in zip(parts, images)])
        return rivals.each_image([operation(input, layer) for input in inputs(rival)])

    def prepare(rival: str, _: int) -> Step:
        batches = [inputs(rival)[0] for _ in range(_CALLS)] if fresh else inputs(rival) * _CALLS

        def step() -> None:
            for batch in batches:
                operation(batch, layer)

        return step

    check(outputs("ragged"), outputs("loop"), max(1e-3, 4 * torch.finfo(settings.dtype).eps))
    contenders: dict[str, Contender] = {rival: partial(prepare, rival) for rival in _SIZES}
    timings = race(contenders, settings, rounds=25).seconds
    seconds = {rival: [time / _CALLS for time in times] for rival, times in timings.items()}
    ratio = float(np.median(seconds["ragged"]) / np.median(seconds["yardstick"]))
    cells = {"ragged": show_time(seconds["ragged"]), "plain": show_time(seconds["yardstick"])}
    bounds = settings.targets({"ratio": most}, {"ratio": most})
    targets = [Target(key, ratio, bound, at_most=True) for key, bound in bounds.items()]
    return Row(cells | {"ratio": f"{ratio:.2f}x"}, {"seconds": seconds, "ratio": ratio}, targets)


class _Residual(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(*_conv_and_norm(), nn.ReLU(inplace=True), *_conv_and_norm())

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(super().forward(x) + x)


def _conv_and_norm() -> list[nn.Module]:
    return [nn.Conv2d(_CHANNELS, _CHANNELS, 3, padding=1, bias=False), nn.BatchNorm2d(_CHANNELS)]


def _compiled_row(settings: Settings) -> Row:
    torch.manual_seed(0)
    torch.compiler.reset()
    stem, blocks = nn.Conv2d(3, _CHANNELS, 3, 2, 1), [_Residual() for _ in range(4)]
    model = nn.Sequential(stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model.to(settings.device).to(memory_format=torch.channels_last)
    variants: dict[str, Any] = {"compiled": torch.compile(model), "eager": model}

    def prepare(variant: str, index: int) -> Step:
        sizes = np.random.default_rng(index).integers(6, 12, (2, 2))
        return networks.model_step(variants[variant], networks.TRAINING, "ragged", sizes, settings)

    # A gradient is off by what its small batch norms make of rounding.
    tolerance = max(1e-2, 16 * torch.finfo(settings.dtype).eps)
    check(prepare("compiled", 0)(), prepare("eager", 0)(), tolerance)
    contenders: dict[str, Contender] = {variant: partial(prepare, variant) for variant in variants}
    seconds = race(contenders, settings, rounds=25).seconds
    ratio = float(np.median(seconds["compiled"]) / np.median(seconds["eager"]))
    cells = {variant: show_time(times) for variant, times in seconds.items()}
    bounds = settings.targets({"ratio": 1}, {"ratio": 1})
    targets = [Target(key, ratio, bound, at_most=True) for key, bound in bounds.items()]
    return Row(cells | {"ratio": f"{ratio:.2f}x"}, {"seconds": seconds, "ratio": ratio}, targets)


def tables(settings: Settings) -> Iterator[Table]:
    cases = [(name, partial(_row, name, False, False, settings)) for name in _OPERATIONS]
    cases += [
        (f"{_ALL_FOUR}, with autograd", partial(_row, _ALL_FOUR, False, True, settings)),
        (f"{_ALL_FOUR}, new batch each call", partial(_row, _ALL_FOUR, True, False, settings)),
    ]
    yield Table(
        "Host time",
        f"Two images of 64 pixels in all and {_CHANNELS} channels. The ratio is of times, so lower "
        "is better. A new batch also has to derive the sizes of its results.",
        ["ragged", "plain", "ratio"],
        cases,
    )
    if not settings.stand_in:  # It has no Triton.
        yield Table(
            "A compiled step on a tiny batch",
            f"Four residual blocks of {_CHANNELS} channels, on two small images of fresh sizes. "
            "The ratio is of times.",
            ["compiled", "eager", "ratio"],
            [("training", partial(_compiled_row, settings))],
        )
