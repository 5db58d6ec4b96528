"""A data set's mean and standard deviation."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.hub import tqdm  # tqdm's own if that is installed.

from torchragged._batch import RaggedBatch
from torchragged._shape.shape import holds_images
from torchragged.data.structure import fields_of
from torchragged.nn.normalize import white_level

# Bounds the float64 copy, and keeps it in a CPU's cache. On a GPU, launches cost more than bytes.
_CPU_CHUNK, _GPU_CHUNK = 1 << 18, 1 << 24


def channel_stats(batches: Iterable[Any], *, progress: bool = True) -> tuple[Tensor, Tensor]:
    """Each channel's mean and standard deviation over all pixels, as float64 CPU `[C]` tensors.

    Takes batches of images, or structures whose first `[N, C, H, W]` field is one. uint8 counts as
    `x / 255`, so that `nn.Normalize(*channel_stats(loader))` standardizes the loader's batches.
    """
    if isinstance(batches, RaggedBatch):
        batches = [batches]
    count, mean, squares = 0, torch.empty(0), torch.empty(0)
    total = operator.length_hint(batches) or None
    with tqdm(total=total, unit="batch", disable=not progress) as bar:
        for index, batch in enumerate(batches):
            for planes in () if batch is None else _chunks(batch, index):
                if count == 0:
                    mean, squares = planes.new_zeros(2, len(planes))
                elif len(planes) != len(mean):
                    raise ValueError(
                        f"channel_stats: batch {index} has {len(planes)} channels, but those "
                        f"before it have {len(mean)}"
                    )
                # Chan's merge: squares are taken about means, so a large mean costs no precision.
                pixels, own_mean = planes.shape[1], planes.mean(1)
                shift, share = own_mean - mean, pixels / (count + pixels)
                squares += planes.sub_(own_mean[:, None]).square_().sum(1)
                squares += shift.square() * (count * share)
                mean += shift * share
                count += pixels
            bar.update(1)
    if count == 0:
        raise ValueError("channel_stats got no images")
    return mean.cpu(), (squares / count).sqrt().cpu()


def _first_images(batch: Any) -> Tensor | None:
    if isinstance(batch, Tensor):
        return batch if batch.dim() == 4 else None
    found = map(_first_images, (fields_of(batch) or {}).values())
    return next((images for images in found if images is not None), None)


def _chunks(batch: Any, index: int) -> Iterable[Tensor]:
    """A batch's pixels, as fresh float64 `[C, some pixels]` tensors."""
    images = _first_images(batch)
    if images is None:
        raise TypeError(
            f"channel_stats: item {index}, a {type(batch).__name__}, holds no [N, C, H, W] batch. "
            "Pass a DataLoader with collate_fn=torchragged.collate, not a data set"
        )
    images = images.detach()
    if images.is_complex() or (isinstance(images, RaggedBatch) and not holds_images(images._shape)):
        raise TypeError(f"channel_stats: batch {index} does not hold real [N, C, H, W] images")
    values = (
        images.values() if isinstance(images, RaggedBatch) else images.movedim(1, 3).flatten(0, 2)
    )
    elements = _CPU_CHUNK if values.is_cpu else _GPU_CHUNK
    for rows in values.split(max(elements // values.shape[1], 1)):
        planes = rows.T.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
        yield planes.div_(white_level(values.dtype))
