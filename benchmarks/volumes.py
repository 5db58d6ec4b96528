"""Convolution of volumes and a SegResNet training step, against torch's best loop."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.measure import Contender, Step, check, race, reused_memory
from benchmarks.report import Row, Table, speed_row
from benchmarks.settings import Settings
from torchragged import RaggedBatch

# torch takes a slow path for a lone volume whose C * D * H is up to 20,480, which would flatter us.
_COUNT, _SHORTEST, _LONGEST = 3, 36, 56
_LOOPS = {"contiguous": torch.contiguous_format, "channels last": torch.channels_last_3d}


def _segresnet(filters: int) -> nn.Module:
    from monai.networks.nets import SegResNet

    return SegResNet(init_filters=filters, in_channels=1, out_channels=3)


# Each with its input channels, the multiple that it needs of a side, and its target.
_CASES: dict[str, tuple[Callable[[], nn.Module], int, int, float]] = {
    "3x3x3, 1 to 16 channels": (partial(nn.Conv3d, 1, 16, 3, padding=1), 1, 1, 0.9),
    "3x3x3, 16 channels": (partial(nn.Conv3d, 16, 16, 3, padding=1), 16, 1, 1.5),
    "3x3x3, 32 channels": (partial(nn.Conv3d, 32, 32, 3, padding=1), 32, 1, 2),
    "3x3x3, 64 channels": (partial(nn.Conv3d, 64, 64, 3, padding=1), 64, 1, 2),
    "3x3x3, stride 2, 32 to 64 channels": (partial(nn.Conv3d, 32, 64, 3, 2, 1), 32, 1, 0.9),
    "3x3x3 depthwise, 32 channels": (partial(nn.Conv3d, 32, 32, 3, 1, 1, groups=32), 32, 1, 0.9),
    "5x5x5, 16 channels": (partial(nn.Conv3d, 16, 16, 5, padding=2), 16, 1, 0.8),
    "1x1x1, 32 to 16 channels": (partial(nn.Conv3d, 32, 16, 1), 32, 1, 0.9),
    "1x1x1, 8 to 2 channels": (partial(nn.Conv3d, 8, 2, 1), 8, 1, 0.9),
    "transposed 2x2x2, 32 to 16 channels": (partial(nn.ConvTranspose3d, 32, 16, 2, 2), 32, 1, 0.9),
    "SegResNet, 8 filters": (partial(_segresnet, 8), 1, 8, 1.5),
    "SegResNet, 16 filters": (partial(_segresnet, 16), 1, 8, 1.5),
}


def _volumes(channels: int, multiple: int, index: int, settings: Settings) -> list[Tensor]:
    shortest, longest = (4, 8) if settings.quick else (_SHORTEST, _LONGEST)
    sizes = np.random.default_rng(index).integers(shortest, longest + 1, (_COUNT, 3))
    generator = torch.Generator().manual_seed(index)
    return [
        torch.randn(channels, *size, generator=generator).to(settings.device, settings.dtype)
        for size in (-(-sizes // multiple) * multiple).tolist()
    ]


@reused_memory()
def _row(name: str, settings: Settings) -> Row:
    build, channels, multiple, target = _CASES[name]
    torch.manual_seed(0)
    models = {"ragged": build().to(settings.device, settings.dtype)}
    for rival, layout in _LOOPS.items():
        models[rival] = copy.deepcopy(models["ragged"]).to(memory_format=layout)

    def prepare(rival: str, index: int) -> Step:
        volumes, model = _volumes(channels, multiple, index, settings), models[rival]
        if rival == "ragged":
            inputs = [RaggedBatch.from_volumes(volumes)]
        else:
            inputs = [volume[None].contiguous(memory_format=_LOOPS[rival]) for volume in volumes]
        model.zero_grad()

        def step() -> list[Tensor]:
            outputs = [model(x.requires_grad_(channels > 1)) for x in inputs]
            torch.autograd.backward(outputs, [y.detach() for y in outputs])
            return [y.detach() for y in outputs]

        return step

    (ragged,), loop = prepare("ragged", 0)(), prepare("contiguous", 0)()
    tolerance = 1e-4 if settings.dtype == torch.float32 else 5e-2
    error = check(ragged.unbind(), [y[0] for y in loop], tolerance)
    del ragged, loop
    contenders: dict[str, Contender] = {rival: partial(prepare, rival) for rival in models}
    timings = race(contenders, settings, memory=True)
    timings.seconds["best loop"] = min([timings.seconds[key] for key in _LOOPS], key=np.median)
    return speed_row(timings, settings.targets({"best loop": target}, {}), error=error)


def tables(settings: Settings) -> Iterator[Table]:
    yield Table(
        "Convolution of volumes",
        f"Forward and backward on {_COUNT} volumes of {_SHORTEST} to {_LONGEST} voxels a side, "
        "fresh every step. Peak memory is for ragged / contiguous / channels last.",
        ["ragged", *_LOOPS, "best loop", "peak MB"],
        [(name, partial(_row, name, settings)) for name in _CASES],
    )
