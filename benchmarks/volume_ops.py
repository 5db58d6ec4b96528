"""The layers on volumes other than convolution, forward and backward, against torch's best loop."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.measure import Contender, Step, check, race, reused_memory
from benchmarks.report import Row, Table, speed_row
from benchmarks.settings import Settings
from torchragged import RaggedBatch

CHANNELS, CLASSES = (1, 4, 16, 32, 64), (2, 4, 14, 32, 64)
_COUNT, _SHORTEST = 4, 20
_LONGEST, _LONGEST_IF_FEW = 36, 64  # A network has few channels where its volumes are largest.
_LOOPS = {"contiguous": torch.contiguous_format, "channels last": torch.channels_last_3d}


def _unpooled(x: Tensor) -> Tensor:
    return F.max_unpool3d(*F.max_pool3d(x, 2, return_indices=True), 2, output_size=x.shape)


def _dice(x: Tensor, labels: Tensor) -> Tensor:
    shares = x.softmax(1)
    one_hot = torch.zeros_like(x).scatter_(1, labels[:, None], 1)
    return (shares * one_hot).sum((2, 3, 4)) / (shares.sum((2, 3, 4)) + one_hot.sum((2, 3, 4)))


# Of the input x, a target y like it, labels k and a parameter w for each channel.
# fmt: off
_LAYERS: dict[str, Callable[..., Tensor]] = {
    "max pool 2": lambda x, **_: F.max_pool3d(x, 2),
    "max pool 3, stride 2": lambda x, **_: F.max_pool3d(x, 3, 2, 1),
    "max pool 3, stride 1": lambda x, **_: F.max_pool3d(x, 3, 1, 1),
    "max pool and unpool": lambda x, **_: _unpooled(x),
    "average pool 2": lambda x, **_: F.avg_pool3d(x, 2),
    "average pool 3, stride 2": lambda x, **_: F.avg_pool3d(x, 3, 2, 1),
    "power-average pool": lambda x, **_: F.lp_pool3d(x, 2, 2),
    "adaptive average": lambda x, **_: F.adaptive_avg_pool3d(x, 4),
    "adaptive maximum": lambda x, **_: F.adaptive_max_pool3d(x, 4),
    "global average": lambda x, **_: F.adaptive_avg_pool3d(x, 1),
    "global maximum": lambda x, **_: F.adaptive_max_pool3d(x, 1),
    "nearest, doubled": lambda x, **_: F.interpolate(x, scale_factor=2),
    "nearest, halved": lambda x, **_: F.interpolate(x, scale_factor=0.5),
    "trilinear, doubled": lambda x, **_: F.interpolate(x, scale_factor=2, mode="trilinear"),
    "trilinear, halved": lambda x, **_: F.interpolate(x, scale_factor=0.5, mode="trilinear"),
    "constant padding": lambda x, **_: F.pad(x, (1,) * 6),
    "reflection padding": lambda x, **_: F.pad(x, (1,) * 6, "reflect"),
    "replication padding": lambda x, **_: F.pad(x, (1,) * 6, "replicate"),
    "circular padding": lambda x, **_: F.pad(x, (1,) * 6, "circular"),
    "flip D": lambda x, **_: x.flip(2),
    "flip W": lambda x, **_: x.flip(4),
    "batch norm": lambda x, w, **_: F.batch_norm(x, None, None, w, w, training=True),
    "batch norm, evaluating": lambda x, w, **_: F.batch_norm(x, w.detach(), w.detach(), w, w),
    "instance norm": lambda x, w, **_: F.instance_norm(x, weight=w, bias=w),
    "group norm": lambda x, w, **_: F.group_norm(x, math.gcd(len(w), 4), w, w),
    "layer norm": lambda x, w, **_: F.layer_norm(x.movedim(1, -1), w.shape, w, w),
    "PReLU, one slope": lambda x, w, **_: F.prelu(x, w[:1]),
    "PReLU": lambda x, w, **_: F.prelu(x, w),
    "channel dropout": lambda x, **_: F.dropout3d(x, 0.25),
    "softmax": lambda x, **_: x.softmax(1),
    "argmax": lambda x, **_: x.argmax(1),
    "one-hot": lambda k, w, **_: F.one_hot(k, len(w)),
    "cross entropy": lambda x, k, **_: F.cross_entropy(x, k),
    "soft cross entropy": lambda x, y, **_: F.cross_entropy(x, y),
    "NLL": lambda x, k, **_: F.nll_loss(x, k),
    "BCE with logits": lambda x, y, **_: F.binary_cross_entropy_with_logits(x, y),
    "MSE": lambda x, y, **_: F.mse_loss(x, y),
    "Dice": lambda x, k, **_: _dice(x, k),
}
# fmt: on
_OVER_CLASSES = "softmax", "argmax", "one-hot", "cross entropy", "soft cross entropy", "NLL", "Dice"
# These are random, or span the batch, and so differ from a loop's. The tests have their values.
_UNLIKE_A_LOOP = "batch norm", "channel dropout"


@lru_cache(4)
def _operands(
    channels: int, index: int, quick: bool, device: torch.device, dtype: torch.dtype
) -> dict[str, list[Tensor]]:
    longest = _LONGEST_IF_FEW if channels <= 4 else _LONGEST
    shortest, longest = (4, 8) if quick else (_SHORTEST, longest)
    sizes = np.random.default_rng(index).integers(shortest, longest + 1, (_COUNT, 3)).tolist()
    generator = torch.Generator().manual_seed(index)

    def noise() -> list[Tensor]:
        volumes = [torch.rand(channels, *size, generator=generator) for size in sizes]
        return [volume.sub_(0.25).to(device, dtype) for volume in volumes]

    labels = [torch.randint(channels, size, generator=generator) for size in sizes]
    return {"x": noise(), "y": noise(), "k": [k.to(device) for k in labels]}


@reused_memory()
def _row(name: str, channels: int, settings: Settings) -> Row:
    weight = torch.linspace(0.5, 1, channels).to(settings.device, settings.dtype).requires_grad_()

    def operands(index: int) -> dict[str, list[Tensor]]:
        return _operands(channels, index, settings.quick, settings.device, settings.dtype)

    def prepare(rival: str, index: int) -> Step:
        given = operands(min(index, 1))
        if rival == "ragged":
            calls = [{key: RaggedBatch.from_volumes(items) for key, items in given.items()}]
        else:
            layout = partial(Tensor.clone, memory_format=_LOOPS[rival])
            calls = [
                {"x": layout(x[None]), "y": layout(y[None]), "k": k[None]}
                for x, y, k in zip(*given.values())
            ]
        for call in calls:
            call["x"].requires_grad_()

        def step() -> list[Tensor]:
            outputs = [_LAYERS[name](**call, w=weight) for call in calls]
            for output in outputs:
                if output.requires_grad:
                    output.backward(output.detach())
            return outputs

        return step

    (ragged,), loop = prepare("ragged", 0)(), prepare("contiguous", 0)()
    tolerance, error = 1e-4 if settings.dtype == torch.float32 else 5e-2, None
    if ragged.dim() == 0:  # A loss's mean spans all voxels.
        voxels = torch.tensor([k.numel() for k in operands(0)["k"]], device=ragged.device)
        mean = (torch.stack(loop).detach() * voxels).sum() / voxels.sum()
        error = check([ragged.detach() + 1], [mean + 1], tolerance)
    elif name not in _UNLIKE_A_LOOP:
        ours, theirs = ragged.detach().unbind(), [y[0].detach() for y in loop]
        error = check([y + 1 for y in ours], [y + 1 for y in theirs], tolerance)
    del ragged, loop
    contenders: dict[str, Contender] = {key: partial(prepare, key) for key in ("ragged", *_LOOPS)}
    timings = race(contenders, settings)
    timings.seconds["best loop"] = min([timings.seconds[key] for key in _LOOPS], key=np.median)
    return speed_row(timings, settings.targets({"best loop": 0.9}, {}), error=error)


def tables(settings: Settings) -> Iterator[Table]:
    yield Table(
        "Layers on volumes",
        f"Forward and backward on {_COUNT} volumes of {_SHORTEST} to {_LONGEST} voxels a side, or "
        f"up to {_LONGEST_IF_FEW} with 4 channels or fewer. The batch is made anew for every step. "
        "The allocator keeps freed memory, so that nobody pays for page faults.",
        ["ragged", *_LOOPS, "best loop"],
        [
            (
                f"{name}, {channels} channel{'s' * (channels > 1)}",
                partial(_row, name, channels, settings),
            )
            for usual, classes in zip(CHANNELS, CLASSES)
            for name in _LAYERS
            for channels in [classes if name in _OVER_CLASSES else usual]
        ],
    )
