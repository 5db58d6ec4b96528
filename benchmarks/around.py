"""What losses and post-processing do around a model, against a loop over the images."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.networks import MODES
from benchmarks.products import against_loop
from benchmarks.report import Table
from benchmarks.settings import Settings


def _patches_and_back(x: Tensor, kernel: int, stride: int) -> Tensor:
    return F.fold(F.unfold(x, kernel, stride=stride), x.shape[2:], kernel, stride=stride)


def _spectrum_and_back(x: Tensor) -> Tensor:
    return torch.fft.irfft2(torch.fft.rfft2(x), s=x.shape[2:])


def _own_kernels(x: Tensor) -> Tensor:
    n, c, h, w = x.shape
    kernels = torch.full((n * c, 1, 5, 5), 0.04, device=x.device)
    return F.conv2d(x.reshape(1, -1, h, w), kernels, padding=2, groups=n * c).view(n, c, h, w)


def _class_sums(x: Tensor) -> Tensor:
    values = x.flatten(1)
    classes = (values.detach().sigmoid() * 20).long()
    return values.new_zeros(x.shape[0], 21).scatter_add(1, classes, values)


# Each with its channels, and the stride at which it sees the images.
_CASES: dict[str, tuple[Callable[[Tensor], Tensor], int, int]] = {
    "unfold 3x3, 3 channels": (lambda x: F.unfold(x, 3, padding=1), 3, 2),
    "unfold 3x3, 64 channels": (lambda x: F.unfold(x, 3, padding=1), 64, 8),
    "unfold 16x16 at a stride of 16, 3 channels": (lambda x: F.unfold(x, 16, stride=16), 3, 1),
    "unfold and fold 3x3, 64 channels": (partial(_patches_and_back, kernel=3, stride=1), 64, 8),
    "unfold and fold 8x8 at a stride of 4": (partial(_patches_and_back, kernel=8, stride=4), 3, 1),
    "rfft2 and irfft2, 3 channels": (_spectrum_and_back, 3, 1),
    "rfft2 and irfft2, 64 channels": (_spectrum_and_back, 64, 8),
    "a 5x5 kernel for each image": (_own_kernels, 3, 2),
    "scatter_add into 21 classes": (_class_sums, 1, 1),
}


def tables(settings: Settings) -> Iterator[Table]:
    workload = settings.workloads[0]
    yield Table(
        "Around a model",
        "Layers of 64 channels see the images at a stride of 8.",
        ["ragged", "loop"],
        [
            (f"{name}, {mode}, {workload}", partial(against_loop, *case, mode, workload, settings))
            for name, case in _CASES.items()
            for mode in MODES
        ],
    )
