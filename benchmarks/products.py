"""Products over pixels, and the models that use them, against a loop over the images."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import Contender, Step, check, race
from benchmarks.networks import INFERENCE, MODES
from benchmarks.report import Row, Table, speed_row
from benchmarks.settings import Settings
from benchmarks.workloads import Workload
from torchragged import RaggedBatch

CHANNELS, HEADS, STRIDE = 128, 4, 16


def _heads(x: Tensor) -> Tensor:
    return x.flatten(2).unflatten(1, (HEADS, -1)).mT


def _explicit_attention(x: Tensor) -> Tensor:
    q = _heads(x)
    return (q / 32 @ q.mT).softmax(-1) @ q


def _linear_attention(x: Tensor) -> Tensor:
    q = _heads(x)
    return q @ (q.mT @ q)


def _swin(settings: Settings) -> Any:
    import timm

    model = timm.create_model(
        "swin_tiny_patch4_window7_224", strict_img_size=False, depths=(2,) * 4
    )
    return model.eval().to(settings.device, memory_format=torch.channels_last)


_LAYERS: dict[str, Callable[[Tensor], Tensor]] = {
    "explicit attention": _explicit_attention,
    "linear attention": _linear_attention,
    "Gram matrix": lambda x: torch.einsum("nchw,ndhw->ncd", x, x),
    "antialiased resizing": lambda x: F.interpolate(x, (4, 4), mode="bicubic", antialias=True),
}


def _row(name: str, mode: str, workload: Workload, settings: Settings) -> Row:
    torch.manual_seed(0)
    function = _LAYERS.get(name) or _swin(settings)
    channels, stride = (CHANNELS, STRIDE) if name in _LAYERS else (3, 1)
    return against_loop(function, channels, stride, mode, workload, settings)


def against_loop(
    function: Callable[[Tensor], Tensor],
    channels: int,
    stride: int,
    mode: str,
    workload: Workload,
    settings: Settings,
) -> Row:
    """On images whose sides are multiples of 16 before they are divided by the stride."""

    def prepare(rival: str, index: int) -> Step:
        sizes = np.maximum(workload.batches[index] // STRIDE, 1) * (STRIDE // stride)
        generator = torch.Generator().manual_seed(0)
        images = [torch.randn(*size, channels, generator=generator) for size in sizes.tolist()]
        images = [image.to(settings.device).permute(2, 0, 1) for image in images]
        inputs = (
            [RaggedBatch.from_images(images)] if rival == "ragged" else [x[None] for x in images]
        )
        inputs = [x.requires_grad_(mode != INFERENCE) for x in inputs]

        @torch.set_grad_enabled(mode != INFERENCE)
        def step() -> list[Tensor]:
            outputs = []
            for x in inputs:
                with torch.autocast(x.device.type, settings.dtype, settings.dtype != torch.float32):
                    outputs.append(function(x))
                if mode != INFERENCE:
                    outputs[-1].backward(outputs[-1].detach())
            return outputs

        return step

    ragged, loop = prepare("ragged", 0)(), prepare("loop", 0)()
    tolerance = 1e-4 if settings.dtype == torch.float32 else 5e-2
    error = check(ragged[0].detach().unbind(), [y[0].detach() for y in loop], tolerance)
    contenders: dict[str, Contender] = {key: partial(prepare, key) for key in ("ragged", "loop")}
    return speed_row(race(contenders, settings), {}, error=error)


def tables(settings: Settings) -> Iterator[Table]:
    workload = settings.workloads[0]
    few = workload if settings.cuda else workload.but(count=min(workload.count, 4))
    cases = [(name, mode, workload) for name in _LAYERS for mode in MODES]
    yield Table(
        "Products",
        f"The layers take {CHANNELS} channels in {HEADS} heads, at a stride of {STRIDE}. Swin has "
        "the widths of Swin-T, and two blocks in each stage.",
        ["ragged", "loop"],
        [
            (f"{name}, {mode}, {own}", partial(_row, name, mode, own, settings))
            for name, mode, own in [*cases, ("Swin", INFERENCE, few)]
        ],
    )
