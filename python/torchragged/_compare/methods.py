"""Three ways to run a classifier on photos of different sizes."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from torchragged._batch import RaggedBatch

Model = Callable[[Tensor], Tensor]

BATCH_PIXELS = 2_500_000
# One very wide and one very tall photo would pad to more than any memory holds.
PADDED_PIXELS = 2 * BATCH_PIXELS


def padded_groups(sizes: Sequence[Sequence[int]]) -> Iterator[tuple[slice, int]]:
    """Runs of images that pad to at most PADDED_PIXELS, or are one image, and their padded area."""
    start = height = width = 0
    for index, (h, w) in enumerate(sizes):
        if index > start and (index + 1 - start) * max(height, h) * max(width, w) > PADDED_PIXELS:
            yield slice(start, index), (index - start) * height * width
            start, height, width = index, 0, 0
        height, width = max(height, h), max(width, w)
    yield slice(start, len(sizes)), (len(sizes) - start) * height * width


def _dense(model: Model, images: Tensor) -> Tensor:
    return model(images.contiguous(memory_format=torch.channels_last))


def ragged(model: Model, batch: RaggedBatch) -> Tensor:
    return model(batch)


def padded(model: Model, batch: RaggedBatch) -> Tensor:
    groups = padded_groups(batch.image_sizes.tolist())
    return torch.cat([_dense(model, _pad(batch[group])) for group, _ in groups])  # type: ignore[arg-type]


def _pad(batch: RaggedBatch) -> Tensor:
    """Straight to channels last, so that padding is not charged for a transposition."""
    return batch.permute(0, 2, 3, 1).to_padded().permute(0, 3, 1, 2)  # type: ignore[attr-defined]


def one_by_one(model: Model, batch: RaggedBatch) -> Tensor:
    return torch.cat([_dense(model, image[None]) for image in batch])


METHODS = {"ragged": ragged, "padded": padded, "one by one": one_by_one}
