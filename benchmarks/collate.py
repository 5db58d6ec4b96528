"""Packing a list of images, against a copy of as many bytes and against pad-and-stack."""

import dataclasses
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import torchragged
from benchmarks import rivals
from benchmarks.measure import Contender, Step, check, race, reused_memory
from benchmarks.report import Row, Table, speed_row
from benchmarks.settings import Settings
from benchmarks.workloads import Workload, pixels

_TARGETS = {"memcpy": 0.5, "pad-and-stack": 1.0}


def pad_and_stack(images: list[Tensor]) -> Tensor:
    """The quick way: one allocation and one copy an image, with no change of layout."""
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    batch = images[0].new_zeros(len(images), 3, height, width)
    for slot, image in zip(batch, images):
        slot[:, : image.shape[1], : image.shape[2]] = image
    return batch


@reused_memory()
def _row(dtype: torch.dtype, workload: Workload, settings: Settings) -> Row:
    def source(index: int) -> tuple[Tensor, list[Tensor]]:
        sizes = workload.batches[index]
        values = rivals.noise(3 * pixels(sizes), torch.device("cpu"), torch.float32)
        if dtype == torch.uint8:
            values = values.view(torch.uint8)[: len(values)].clone()
        parts = values.split((3 * sizes.prod(1)).tolist())
        return values, [part.view(3, h, w) for part, (h, w) in zip(parts, sizes.tolist())]

    def prepare(name: str, index: int) -> Step:
        values, images = source(index)
        if name == "memcpy":
            return values.clone
        return partial(torchragged.collate if name == "collate" else pad_and_stack, images)

    values, images = source(0)
    check(torchragged.collate(images).unbind(), images, tolerance=0)
    contenders: dict[str, Contender] = {
        name: partial(prepare, name) for name in ["collate", *_TARGETS]
    }
    targets = {} if settings.quick else _TARGETS
    return speed_row(race(contenders, settings), targets, moved_bytes=2 * values.nbytes)


def tables(settings: Settings) -> Iterator[Table]:
    workload = settings.workloads[0]
    if not settings.quick:
        workload = dataclasses.replace(workload, count=32, shrink=1)
    yield Table(
        "Collating",
        "`[3, H, W]` images on the host, in the main process. `memcpy` copies as many bytes into a "
        "new tensor, in memory that the allocator has kept. The rate counts a read and a write.",
        ["collate", "rate", *_TARGETS],
        [
            (f"{name} CHW, {workload}", partial(_row, getattr(torch, name), workload, settings))
            for name in ("float32", "uint8")
        ],
    )
