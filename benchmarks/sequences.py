"""Recurrent layers, the CTC loss and a CRNN on text lines, against a loop over the lines."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.measure import Contender, Step, check, race
from benchmarks.networks import INFERENCE, MODES, autocast
from benchmarks.report import Row, Table, speed_row
from benchmarks.settings import Settings
from benchmarks.workloads import Workload, generate
from examples.text_lines import CRNN
from torchragged import RaggedBatch

HEIGHT, STRIDE, CLASSES, STEPS_A_LABEL = 32, 4, 80, 3
_CHANNELS_FIRST = "loop NCHW"
_TARGETS = {"layer": {"loop": 0.9}, "CRNN": {"loop": 1.3, _CHANNELS_FIRST: 1.3}}

# From a module and its input to an output that has the lines first.
Layer = Callable[[Any, Tensor], Tensor]


def _widths(workload: Workload, index: int) -> list[int]:
    """Of lines that are scaled to one height, as a CRNN needs."""
    sizes = workload.batches[index]
    return np.maximum(sizes[:, 1] * HEIGHT // sizes[:, 0], 4 * STRIDE).tolist()


def _ctc(scores: Tensor) -> Tensor:
    """Each line's loss, for a text with a letter to every few steps."""
    steps = scores.lengths(0) if isinstance(scores, RaggedBatch) else torch.tensor([len(scores)])
    counts = steps // STEPS_A_LABEL
    text = torch.arange(int(counts.max()), device=scores.device) % (CLASSES - 1) + 1
    targets = text.expand(len(steps), -1)
    return F.ctc_loss(scores.log_softmax(2), targets, steps, counts, reduction="none")


def _row(
    layer: Layer,
    item_shape: Callable[[int], tuple[int, ...]],
    mode: str,
    targets: dict[str, float],
    workload: Workload,
    settings: Settings,
    modules: dict[str, nn.Module],
) -> Row:
    """`item_shape` gives an item's shape for a width, with its channels last."""

    def prepare(rival: str, index: int) -> Step:
        generator = torch.Generator().manual_seed(0)
        shapes = map(item_shape, _widths(workload, index))
        items = [torch.randn(shape, generator=generator).to(settings.device) for shape in shapes]
        items = [item.movedim(-1, 0) for item in items]
        is_lines = items[0].dim() == 3
        pack = RaggedBatch.from_images if is_lines else RaggedBatch.from_signals
        inputs = [pack(items)] if rival == "ragged" else [item[None] for item in items]
        if rival == _CHANNELS_FIRST:  # With one channel, the strides alone choose torch's kernel.
            inputs = [torch.empty_like(x, memory_format=torch.contiguous_format) for x in inputs]
            inputs = [x.copy_(item) for x, item in zip(inputs, items)]
        module = modules[rival]
        inputs = [x.requires_grad_(mode != INFERENCE and not is_lines) for x in inputs]

        @torch.set_grad_enabled(mode != INFERENCE)
        def step() -> list[Tensor]:
            outputs = []
            module.zero_grad()
            for x in inputs:
                with autocast(settings):
                    outputs.append(layer(module, x))
                if mode != INFERENCE:
                    outputs[-1].backward(outputs[-1].detach())
            return outputs

        return step

    for own in modules["ragged"].modules():
        own.training = not isinstance(own, nn.BatchNorm2d)  # So that a loop can be the reference.
    ragged, loop = prepare("ragged", 0)(), prepare("loop", 0)()
    tolerance = 1e-3 if settings.dtype == torch.float32 else 5e-2
    error = check(ragged[0].detach().unbind(), [y[0].detach() for y in loop], tolerance)
    for module in modules.values():
        module.train(mode != INFERENCE)
    contenders: dict[str, Contender] = {key: partial(prepare, key) for key in modules}
    return speed_row(race(contenders, settings), settings.targets(targets, {}), error=error)


def _recurrent(kind: str, sizes: tuple[int, int], mode: str, *rest: Any) -> Row:
    torch.manual_seed(0)
    module = getattr(nn, kind)(*sizes, bidirectional=True).to(rest[1].device)

    def layer(module: nn.Module, x: Tensor) -> Tensor:
        return module(x.permute(2, 0, 1))[0].transpose(0, 1)

    return _row(
        layer,
        lambda w: (w // STRIDE, sizes[0]),
        mode,
        _TARGETS["layer"],
        *rest,
        {"ragged": module, "loop": module},
    )


def _loss(mode: str, *rest: Any) -> Row:
    def layer(_: nn.Module, x: Tensor) -> Tensor:
        return _ctc(x.permute(2, 0, 1))

    return _row(
        layer,
        lambda w: (w // STRIDE, CLASSES),
        mode,
        _TARGETS["layer"],
        *rest,
        dict.fromkeys(["ragged", "loop"], nn.Identity()),
    )


def _crnn(mode: str, *rest: Any) -> Row:
    torch.manual_seed(0)
    first = CRNN(CLASSES).to(rest[1].device)
    last = copy.deepcopy(first).to(memory_format=torch.channels_last)
    models = {"ragged": last, "loop": last, _CHANNELS_FIRST: first}
    targets = {} if mode == INFERENCE else _TARGETS["CRNN"]
    return _row(
        lambda model, x: _ctc(model(x)), lambda w: (HEIGHT, w, 1), mode, targets, *rest, models
    )


def tables(settings: Settings) -> Iterator[Table]:
    given = [own.listed for own in settings.workloads if own.name == "lines"]
    count = 2 if settings.quick else 32 if settings.cuda else 16
    lines = Workload("lines", given[0] if given else generate("lines"), count)
    layers = [("LSTM", (512, 256), lines), ("LSTM", (64, 64), lines), ("GRU", (512, 256), lines)]
    layers += [("RNN", (64, 64), lines), ("LSTM", (512, 256), lines.but(count=1))]
    cases: list[tuple[str, Callable[..., Row], Workload]] = [
        (f"{kind} {sizes[0]}→{sizes[1]}", partial(_recurrent, kind, sizes), own)
        for kind, sizes, own in layers
    ]
    cases += [("CTC loss", _loss, lines), ("CRNN", _crnn, lines)]
    yield Table(
        "Sequences",
        f"Lines are scaled to a height of {HEIGHT}, and have a step for every {STRIDE} columns. "
        "Recurrent layers run in both directions. The CRNN has its published size, and ends in "
        f"the CTC loss over {CLASSES} classes.",
        ["ragged", "loop", _CHANNELS_FIRST],
        [
            (f"{name}, {mode}, {own}", partial(row, mode, own, settings))
            for name, row, own in cases
            for mode in MODES
        ],
    )
