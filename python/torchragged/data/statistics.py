"""A data set's mean and standard deviation."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.hub import tqdm  # tqdm's own if that is installed.

from torchragged import _compat
from torchragged._batch import RaggedBatch
from torchragged._overrides.arguments import nchw
from torchragged._shape.shape import spatial_sides
from torchragged.data.structure import fields_of
from torchragged.nn.normalize import white_level

# Bounds the float64 copy, and keeps it in a CPU's cache. On a GPU, launches cost more than bytes.
_CPU_CHUNK, _GPU_CHUNK = 1 << 18, 1 << 24


def channel_stats(batches: Iterable[Any], *, progress: bool = True) -> tuple[Tensor, Tensor]:
    """Each channel's mean and standard deviation over all pixels, as float64 CPU `[C]` tensors.

    Takes batches of `[N, C, H, W]`, `[N, C, D, H, W]` or `[N, C, L]`, or structures whose first
    field with channels is one. uint8 counts as `x / 255`, so that
    `nn.Normalize(*channel_stats(loader))` standardizes the loader's batches.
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


def _first_images(batch: Any, plain_rank: int) -> Tensor | None:
    if isinstance(batch, RaggedBatch):
        return batch if spatial_sides(batch._shape) else None
    if isinstance(batch, Tensor):
        return batch if batch.dim() == plain_rank else None
    found = (_first_images(field, plain_rank) for field in (fields_of(batch) or {}).values())
    return next((images for images in found if images is not None), None)


def _chunks(batch: Any, index: int) -> Iterable[Tensor]:
    """A batch's pixels, as fresh float64 `[C, some pixels]` tensors."""
    # A plain [N, C, L] batch cannot be told from one image of a data set.
    images = _first_images(batch, 4)
    images = _first_images(batch, 5) if images is None else images
    if images is None:
        raise TypeError(
            f"channel_stats: item {index}, a {type(batch).__name__}, holds no [N, C, H, W] batch, "
            "nor one of volumes or signals. "
            "Pass a DataLoader with collate_fn=torchragged.collate, not a data set"
        )
    images = images.detach()
    if images.is_complex():
        raise TypeError(f"channel_stats: batch {index} does not hold real [N, C, H, W] images")
    if isinstance(images, RaggedBatch):
        with _compat.as_packed():
            values = nchw(images, "channel_stats", images._shape.rank - 2).values.detach()
    else:
        values = images.as_subclass(Tensor).movedim(1, -1).flatten(0, -2)
    elements = _CPU_CHUNK if values.is_cpu else _GPU_CHUNK
    for rows in values.split(max(elements // values.shape[1], 1)):
        planes = rows.T.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
        yield planes.div_(white_level(values.dtype))
