"""Every kind of operation on images of few and many channels, against torch's best loop."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from benchmarks.measure import Contender, Step, check, race, reused_memory
from benchmarks.report import Row, Table, speed_row
from benchmarks.settings import Settings
from benchmarks.workloads import Workload
from torchragged import RaggedBatch

# The images in a batch, and the stride at which they are seen.
CHANNELS = {1: (16, 1), 3: (16, 1), 21: (16, 3), 64: (16, 5)}
_LOOPS = {"contiguous": torch.contiguous_format, "channels last": torch.channels_last}
_DRAWS = 3  # Batches that the rounds take in turn. Each round packs its own anew.


def _total_variation(x: Tensor) -> Tensor:
    down, across = x[:, :, 1:] - x[:, :, :-1], x[..., 1:] - x[..., :-1]
    return down.abs().sum((1, 2, 3)) + across.abs().sum((1, 2, 3))


def _blur(x: Tensor) -> Tensor:
    window = torch.full((x.shape[1], 1, 11, 11), 1 / 121, dtype=x.dtype, device=x.device)
    return F.conv2d(x, window, padding=5, groups=x.shape[1])


def _ssim(x: Tensor, y: Tensor) -> Tensor:
    mean_x, mean_y = _blur(x), _blur(y)
    product, squares = mean_x * mean_y, mean_x**2 + mean_y**2
    covariance, variances = _blur(x * y) - product, _blur(x * x) + _blur(y * y) - squares
    similarity = (2 * product + 1e-4) * (2 * covariance + 9e-4)
    return (similarity / ((squares + 1e-4) * (variances + 9e-4))).mean((1, 2, 3))


def _dice(x: Tensor, labels: Tensor) -> Tensor:
    shares, one_hot = x.softmax(1), F.one_hot(labels, x.shape[1]).permute(0, 3, 1, 2).to(x.dtype)
    return (shares * one_hot).sum((2, 3)) / (shares + one_hot).sum((2, 3))


def _normalized(x: Tensor) -> Tensor:
    return transforms.normalize(x, [0.45] * x.shape[1], [0.225] * x.shape[1])


def _column(w: Tensor) -> Tensor:
    return w[:, None, None]


# Of the input x, a target y like it, a map m of one channel, labels k, a parameter w for each
# channel and a parameter s for each image and channel.
# fmt: off
_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "relu": lambda x, **_: x.relu(),
    "sigmoid": lambda x, **_: x.sigmoid(),
    "gelu": lambda x, **_: F.gelu(x),
    "x + y": lambda x, y, **_: x + y,
    "x * y": lambda x, y, **_: x * y,
    "x * 2 - 1": lambda x, **_: x * 2 - 1,
    "clamp": lambda x, **_: x.clamp(0, 0.5),
    "where": lambda x, y, **_: torch.where(y > 0, x, y),
    "to bfloat16": lambda x, **_: x.bfloat16(),
    "v2.Normalize": lambda x, **_: _normalized(x),
    "x * [C, 1, 1]": lambda x, w, **_: x * _column(w),
    "x + [C, 1, 1]": lambda x, w, **_: x + _column(w),
    "x / [C, 1, 1]": lambda x, w, **_: x / _column(w),
    "x > [C, 1, 1]": lambda x, w, **_: x > _column(w),
    "maximum with [C, 1, 1]": lambda x, w, **_: torch.maximum(x, _column(w.detach()) - 0.5),
    "x * [N, C, 1, 1]": lambda x, s, **_: x * s,
    "x / [N, C, 1, 1]": lambda x, s, **_: x / s,
    "x * [N, 1, H, W]": lambda x, m, **_: x * m,
    "x - [N, 1, H, W]": lambda x, m, **_: x - m,
    "lerp by [N, 1, H, W]": lambda x, y, m, **_: torch.lerp(x, y, m),
    "masked_fill by [N, 1, H, W]": lambda x, m, **_: x.masked_fill(m > 0, 0),
    "prelu": lambda x, w, **_: F.prelu(x, w),
    "sum(1)": lambda x, **_: x.sum(1),
    "mean(1)": lambda x, **_: x.mean(1, keepdim=True),
    "amax(1)": lambda x, **_: x.amax(1),
    "max(1)": lambda x, **_: x.max(1).values,
    "argmax(1)": lambda x, **_: x.argmax(1),
    "any(1)": lambda x, **_: (x > 0.5).any(1),
    "prod(1)": lambda x, **_: x.prod(1),
    "var(1)": lambda x, **_: x.var(1, correction=0),
    "norm(dim=1)": lambda x, **_: x.norm(dim=1),
    "normalize": lambda x, **_: F.normalize(x),
    "cosine_similarity": lambda x, y, **_: F.cosine_similarity(x, y),
    "logsumexp(1)": lambda x, **_: x.logsumexp(1),
    "softmax(1)": lambda x, **_: x.softmax(1),
    "log_softmax(1)": lambda x, **_: x.log_softmax(1),
    "cumsum(1)": lambda x, **_: x.cumsum(1),
    "topk(1, 1)": lambda x, **_: x.topk(1, 1).values,
    "gather(1)": lambda x, k, **_: x.gather(1, k[:, None]),
    "mean((2, 3))": lambda x, **_: x.mean((2, 3)),
    "mean((1, 2, 3))": lambda x, **_: x.mean((1, 2, 3)),
    "std((2, 3))": lambda x, **_: x.std((2, 3)),
    "amax((2, 3))": lambda x, **_: x.amax((2, 3)),
    "sum(2)": lambda x, **_: x.sum(2),
    "sum(3)": lambda x, **_: x.sum(3),
    "softmax(3)": lambda x, **_: x.softmax(3),
    "cumsum(2)": lambda x, **_: x.cumsum(2),
    "cumsum(3)": lambda x, **_: x.cumsum(3),
    "mean((0, 2, 3))": lambda x, **_: x.mean((0, 2, 3)),
    "crop": lambda x, **_: x[:, :, 2:-2, 2:-2].contiguous(),
    "every other pixel": lambda x, **_: x[:, :, ::2, ::2] * 2,
    "one channel": lambda x, **_: x[:, :1] * 2,
    "all channels but one": lambda x, **_: x[:, min(x.shape[1] - 1, 1) :] * 2,
    "channels by a list": lambda x, **_: x[:, list(range(x.shape[1]))[::-1]],
    "cat(1)": lambda x, y, **_: torch.cat([x, y], 1),
    "cat(3)": lambda x, y, **_: torch.cat([x, y], 3),
    "unbind and stack": lambda x, **_: torch.stack(x.unbind(1), 1),
    "repeat channels": lambda x, m, **_: m.repeat(1, x.shape[1], 1, 1),
    "flip(1)": lambda x, **_: x.flip(1),
    "flip(2)": lambda x, **_: x.flip(2),
    "flip(3)": lambda x, **_: x.flip(3),
    "roll": lambda x, **_: x.roll((3, 5), (2, 3)),
    "constant padding": lambda x, **_: F.pad(x, (2,) * 4),
    "reflection padding": lambda x, **_: F.pad(x, (2,) * 4, "reflect"),
    "max pool": lambda x, **_: F.max_pool2d(x, 3, 2, 1),
    "average pool": lambda x, **_: F.avg_pool2d(x, 2),
    "bilinear, halved": lambda x, **_: F.interpolate(x, scale_factor=0.5, mode="bilinear"),
    "11x11 blur": lambda x, **_: _blur(x),
    "rot90": lambda x, **_: x.rot90(1, (2, 3)),
    "group norm": lambda x, w, **_: F.group_norm(x, 1, w, w),
    "batch norm, evaluating": lambda x, w, **_: F.batch_norm(x, w.detach(), w.detach(), w, w),
    "instance norm": lambda x, w, **_: F.instance_norm(x, weight=w, bias=w),
    "layer norm": lambda x, w, **_: F.layer_norm(x.movedim(1, -1), w.shape, w, w),
    "mixing channels": lambda x, w, **_: torch.einsum("nchw,dc->ndhw", x, w.outer(w)),
    "cross_entropy": lambda x, k, **_: F.cross_entropy(x, k),
    "nll_loss": lambda x, k, **_: F.nll_loss(x, k),
    "mse_loss": lambda x, y, **_: F.mse_loss(x, y),
    "BCE with logits": lambda x, y, **_: F.binary_cross_entropy_with_logits(x, y),
    "Dice": lambda x, k, **_: _dice(x, k),
    "total variation": lambda x, **_: _total_variation(x),
    "SSIM": lambda x, y, **_: _ssim(x, y),
}
# fmt: on
# One or two of each family. The others run on 3 channels only, unless the run is long.
_AT_EVERY_WIDTH = (
    *("relu", "x * y", "clamp", "v2.Normalize", "x * [N, C, 1, 1]", "x * [N, 1, H, W]"),
    *("mean(1)", "max(1)", "normalize", "softmax(1)", "cumsum(1)", "gather(1)"),
    *("mean((2, 3))", "amax((2, 3))", "sum(2)", "softmax(3)", "cumsum(3)"),
    *("crop", "one channel", "cat(1)", "flip(3)", "reflection padding"),
    *("max pool", "bilinear, halved", "11x11 blur", "group norm", "mixing channels"),
    *("cross_entropy", "mse_loss"),
)
_OVER_THE_BATCH = "mean((0, 2, 3))", "cross_entropy", "nll_loss", "mse_loss", "BCE with logits"
_WITHOUT_GRADIENT = "x > [C, 1, 1]", "argmax(1)", "any(1)"


@lru_cache(_DRAWS)
def _operands(
    channels: int, workload: Workload, draw: int, device: torch.device, dtype: torch.dtype
) -> dict[str, list[Tensor]]:
    sizes, generator = workload.batches[draw].tolist(), torch.Generator().manual_seed(draw)

    def noise(count: int) -> list[Tensor]:
        images = [torch.rand(count, *size, generator=generator) for size in sizes]
        return [image.sub_(0.25).to(device, dtype) for image in images]

    labels = [torch.randint(channels, size, generator=generator).to(device) for size in sizes]
    return {"x": noise(channels), "y": noise(channels), "m": noise(1), "k": labels}


def prepare(
    name: str, channels: int, backward: bool, workload: Workload, settings: Settings,
    rival: str, index: int,
) -> Step:  # fmt: skip
    operation, kind = _OPERATIONS[name], {"device": settings.device, "dtype": settings.dtype}
    used = operation.__code__.co_varnames
    given = _operands(channels, workload, index % _DRAWS, *kind.values())
    given = {key: items for key, items in given.items() if key in used}
    weight = torch.linspace(0.5, 1, channels, **kind).requires_grad_(backward)
    scales = torch.linspace(1, 2, workload.count * channels, **kind).view(-1, channels, 1, 1)
    if rival == "ragged":
        calls = [{key: RaggedBatch.from_images(items) for key, items in given.items()}]
        calls[0]["s"] = scales
    else:
        calls = [{"s": own[None]} for own in scales]
        for key, items in given.items():
            # torch has no gradient for nll_loss channels-last.
            stays = key == "k" or name == "nll_loss"
            layout = torch.contiguous_format if stays else _LOOPS[rival]
            for call, item in zip(calls, items):
                call[key] = item[None].clone(memory_format=layout)
    for call in calls:
        for key in call.keys() & {"x", "m", "s"}:
            call[key].requires_grad_(backward)

    def step() -> list[Tensor]:
        outputs = []
        for call in calls:
            outputs.append(operation(**call, w=weight))
            if backward:
                outputs[-1].backward(outputs[-1].detach())
        return outputs

    return step


def _error(name: str, step: Callable[..., Step], workload: Workload, settings: Settings) -> float:
    (ragged,), loop = step("ragged", 0)(), step("contiguous", 0)()
    if name in _OVER_THE_BATCH:
        areas = workload.batches[0].prod(1).tolist()
        ours = [ragged]
        theirs = [sum(mean.double() * area for mean, area in zip(loop, areas)) / math.fsum(areas)]
    else:
        ours, theirs = ragged.unbind(), [output[0] for output in loop]
    # Some results are all zeros, such as a softmax's logarithm over one channel.
    shifted = [[part.detach() + 1 for part in parts] for parts in (ours, theirs)]
    return check(*shifted, 2e-4 if settings.dtype == torch.float32 else 1e-1)


def _row(name: str, channels: int, backward: bool, workload: Workload, settings: Settings) -> Row:
    step = partial(prepare, name, channels, backward, workload, settings)
    error = _error(name, step, workload, settings)
    contenders: dict[str, Contender] = {key: partial(step, key) for key in ("ragged", *_LOOPS)}
    rows = []
    for allocator in [reused_memory, contextlib.nullcontext][: 1 + settings.long]:
        with allocator():
            timings = race(contenders, settings, memory=not rows)
        timings.seconds["best loop"] = min([timings.seconds[key] for key in _LOOPS], key=np.median)
        rows.append(speed_row(timings, settings.targets({"best loop": 1.0}, {}), error=error))
    if settings.long:
        rows[0].cells["with page faults"] = rows[1].cells["best loop"]
        rows[0].figures["speed"]["with page faults"] = rows[1].figures["speed"]["best loop"]
    return rows[0]


def tables(settings: Settings) -> Iterator[Table]:
    first = settings.workloads[0]
    for channels, (count, stride) in CHANNELS.items():
        workload = first.but(count=min(count, first.count), stride=stride)
        yield Table(
            f"Operations on {channels} channel{'s' * (channels > 1)}",
            f"{workload}. The allocator keeps freed memory. --long adds a column for the best "
            "loop with the allocator as a program finds it.",
            ["ragged", *_LOOPS, "best loop", "peak MB", *["with page faults"] * settings.long],
            [
                (
                    f"{name}, {'forward and backward' if backward else 'forward'}",
                    partial(_row, name, channels, backward, workload, settings),
                )
                for name in (_OPERATIONS if channels == 3 or settings.long else _AT_EVERY_WIDTH)
                for backward in (False, True)
                if not (backward and name in _WITHOUT_GRADIENT)
            ],
        )
