"""Resizing and sampling, against torchvision's or torch's own on one image at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torchragged
from benchmarks.measure import Contender, Step, check, race
from benchmarks.networks import INFERENCE, MODES
from benchmarks.report import Row, Table, speed_row
from benchmarks.settings import Settings
from benchmarks.workloads import Workload
from torchragged import RaggedBatch

POINTS, BOXES = 512, 64  # For each image.
_RIVALS = "ragged", "loop", "loop NCHW"


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable[..., Tensor]
    alone: Callable[..., Tensor] | None = None  # Where the loop calls something else.
    operand: Callable[[int, int], Tensor] | None = None  # From an image's size; may be ragged.
    channels: int = 3
    stride: int = 1
    dtype: torch.dtype | None = None
    modes: tuple[str, ...] = tuple(MODES)


def _resize(name: str, dtype: torch.dtype, size: Any, mode: str = "bilinear") -> Case:
    from torchvision.transforms import v2

    ours = torchragged.nn.Resize(size, interpolation=mode)
    theirs = v2.Resize(size, v2.InterpolationMode(mode))
    return Case(f"Resize {name}", ours, theirs, dtype=dtype, modes=(INFERENCE,))


def _flow(height: int, width: int) -> Tensor:
    """[2, H, W]: a slight turn, with noise of about a pixel."""
    turn = torch.tensor([[[0.98, 0.1, 0], [-0.1, 0.98, 0]]])
    grid = F.affine_grid(turn, [1, 1, height, width], align_corners=False)[0].permute(2, 0, 1)
    return grid + torch.randn(grid.shape) / max(height, width)


def _warp(x: Tensor, flow: Tensor, mode: str = "bilinear") -> Tensor:
    return F.grid_sample(x, flow.permute(0, 2, 3, 1), mode, align_corners=False)


def _at_points(x: Tensor, points: Tensor) -> Tensor:
    return F.grid_sample(x, points.view(len(x), 1, -1, 2), align_corners=False)


def _affine_grid(x: Any, theta: Tensor) -> Tensor:
    return F.affine_grid(theta.view(-1, 2, 3), x.shape, align_corners=False)


def _meshgrid(x: Tensor) -> Tensor:
    ys, xs = (torch.arange(side, dtype=x.dtype, device=x.device) for side in x.shape[2:])
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"))[None]


def _boxes(height: int, width: int) -> Tensor:
    corners = torch.rand(BOXES, 2, 2).sort(1).values * torch.tensor([width, height])
    return corners.flatten()


def _roi_align(x: Tensor, boxes: Tensor, samples: int) -> Tensor:
    from torchvision.ops import roi_align

    owners = torch.arange(len(x), device=x.device).repeat_interleave(BOXES)[:, None]
    rois = torch.cat([owners, boxes.detach().view(-1, 4)], 1)
    return roi_align(x, rois, 7, sampling_ratio=samples, aligned=True).unflatten(0, (len(x), -1))


def _keypoints(height: int, width: int) -> Tensor:
    return torch.cat([torch.randint(side, (POINTS,)) for side in (height, width)])


def _by_index(x: Tensor, places: Tensor) -> Tensor:
    ys, xs = places.chunk(2, 1)
    return x[torch.arange(len(x), device=x.device)[:, None], :, ys, xs]


def _by_gather(x: Tensor, places: Tensor) -> Tensor:
    ys, xs = places.chunk(2, 1)
    index = ys * x.shape[3] + xs
    return x.flatten(2).gather(2, index[:, None].expand(-1, x.shape[1], -1))


@cache
def _cases() -> list[Case]:
    features: dict[str, Any] = {"channels": 128, "stride": 8}
    return [
        *[
            case
            for dtype, name in [(torch.float32, "float32"), (torch.uint8, "uint8")]
            for case in [
                _resize(f"{name} to a shorter side of 256", dtype, 256),
                _resize(f"{name} to 224x224, bicubic", dtype, (224, 224), "bicubic"),
                _resize(f"{name} to a shorter side of 64", dtype, 64),
                _resize(f"{name} to a shorter side of 800", dtype, 800),
            ]
        ],
        _resize("uint8 to a shorter side of 256, nearest", torch.uint8, 256, "nearest"),
        Case("warp 3 channels", _warp, operand=_flow, stride=2),
        Case("warp 1 channel", _warp, operand=_flow, stride=2, channels=1),
        Case("warp 3 channels, bicubic", partial(_warp, mode="bicubic"), operand=_flow, stride=2),
        Case("warp 3 channels, nearest", partial(_warp, mode="nearest"), operand=_flow, stride=2),
        Case("warp features", _warp, operand=_flow, **features),
        Case("features at points", _at_points, None, lambda *_: torch.rand(2 * POINTS), **features),
        Case("affine_grid", _affine_grid, operand=lambda *_: torch.randn(6), stride=2),
        Case("coordinates", torchragged.coordinates, _meshgrid, stride=2, modes=(INFERENCE,)),
        Case("RoIAlign, 2 samples", partial(_roi_align, samples=2), operand=_boxes, **features),
        Case("RoIAlign, adaptive", partial(_roi_align, samples=0), operand=_boxes, **features),
        Case("keypoints by index", _by_index, operand=_keypoints, **features),
        Case("keypoints by gather", _by_gather, operand=_keypoints, **features),
    ]


def _inputs(case: Case, rival: str, sizes: list[list[int]], settings: Settings) -> list[Any]:
    """The arguments of each call. Grids and boxes need float32, and so their images have it."""
    torch.manual_seed(0)
    images = [torch.rand(*size, case.channels).permute(2, 0, 1) * 255 for size in sizes]
    columns = [[image.to(settings.device, case.dtype) for image in images]]
    if case.operand is not None:
        columns.append([case.operand(*size).to(settings.device) for size in sizes])
    if rival == "ragged":
        joins = {3: RaggedBatch.from_images, 1: torch.stack}
        return [[joins[column[0].dim()](column) for column in columns]]
    if rival == "loop NCHW":
        columns[0] = [image.contiguous() for image in columns[0]]
    return [[tensor[None] for tensor in own] for own in zip(*columns)]


def _row(case: Case, mode: str, workload: Workload, settings: Settings) -> Row:
    def prepare(rival: str, index: int) -> Step:
        calls = _inputs(case, rival, workload.batches[index].tolist(), settings)
        function = case.function if rival == "ragged" else case.alone or case.function
        for tensor in (tensor for call in calls for tensor in call):
            tensor.requires_grad_(mode != INFERENCE and tensor.is_floating_point())

        def step() -> list[Tensor]:
            outputs = []
            for call in calls:
                outputs.append(function(*call))
                if mode != INFERENCE:
                    outputs[-1].backward(outputs[-1].detach())
            return outputs

        return step

    ragged, loop = prepare("ragged", 0)(), prepare("loop", 0)()
    # A card's rounding of a byte that lies halfway may go either way.
    tolerance = 1e-3 if case.dtype != torch.uint8 else 1.01 / 255 * settings.cuda
    error = check(ragged[0].detach().unbind(), [y[0].detach() for y in loop], tolerance)
    contenders: dict[str, Contender] = {rival: partial(prepare, rival) for rival in _RIVALS}
    least = dict.fromkeys(_RIVALS[1:], 0.8 if case.dtype == torch.uint8 else 1.0)
    return speed_row(race(contenders, settings), settings.targets(least, {}), error=error)


def tables(settings: Settings) -> Iterator[Table]:
    workload = settings.workloads[0]
    native = (
        workload if settings.quick else Workload(workload.name, workload.listed, workload.count)
    )
    rows = [
        (case, mode, native.but(stride=case.stride)) for case in _cases() for mode in case.modes
    ]
    yield Table(
        "Resizing and sampling",
        f"Features have 128 channels, and each image has {POINTS} points or {BOXES} boxes of 7x7 "
        "bins. The loops call torchvision's `v2.Resize` and `roi_align`, on images that are "
        "channels-last or NCHW. All rows but those of uint8 are in float32.",
        list(_RIVALS),
        [
            (f"{c.name}, {mode}, {own}", partial(_row, c, mode, own, settings))
            for c, mode, own in rows
        ],
    )
