import random

import pytest
import torch

from oracle import pack, sizes_of
from torchragged import RaggedBatch

pack_into = torch.ops.torchragged.pack_into
TYPES = [torch.uint8, torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


def strided_image(choose, channels, dtype, largest=40, sides=2):
    """[C, H, W], or with other sides, stored in any order of axes, with gaps or repeats."""
    shape = [channels, *[choose.randint(1, largest) for _ in range(sides)]]
    axes = list(range(sides + 1))
    order = choose.choice([axes, [*axes[1:], 0], choose.sample(axes, len(axes))])
    steps = [choose.choice([1, 1, 1, 1, 2]) for _ in shape]
    room = [shape[axis] * steps[axis] + choose.choice([0, 0, 3]) for axis in order]
    stored = torch.randint(0, 2 if dtype == torch.bool else 256, room).to(dtype)
    image = stored.permute([order.index(axis) for axis in axes])
    image = image[tuple(slice(0, size * step, step) for size, step in zip(shape, steps))]
    return image[:, :1].expand(shape) if choose.random() < 0.1 else image


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_any_strides_and_channels(backend, dtype):
    choose = random.Random(0)
    for channels in (1, 2, 3, 4, 5, 67):
        images = [strided_image(choose, channels, dtype).to(backend.device) for _ in range(24)]
        batch = RaggedBatch.from_images(images)
        assert torch.equal(batch.values(), pack(images))
        assert torch.equal(batch.image_sizes, sizes_of(images))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
def test_threads_meet_inside_an_image(dtype):
    choose = random.Random(1)
    for _ in range(6):
        images = [strided_image(choose, 3, dtype, largest=500) for _ in range(3)]
        assert torch.equal(RaggedBatch.from_images(images).values(), pack(images))


@pytest.mark.parametrize(
    ("sides", "largest", "make"),
    [(1, 40, "from_signals"), (3, 6, "from_volumes"), (3, 60, "from_volumes")],
)
def test_signals_and_volumes_of_any_strides(sides, largest, make):
    choose = random.Random(2)
    for channels, dtype in zip((1, 2, 3, 4, 5, 2), TYPES):
        count = 1200 // largest // sides
        items = [strided_image(choose, channels, dtype, largest, sides) for _ in range(count)]
        batch = getattr(RaggedBatch, make)(items)
        assert torch.equal(batch.values(), pack(items))
        assert batch.image_sizes.tolist() == [list(item.shape[1:]) for item in items]
        masks = getattr(RaggedBatch, make)([item[0] for item in items])
        assert torch.equal(masks.values(), pack(items)[:, 0])


def test_a_volume_of_another_depth():
    with pytest.raises(RuntimeError, match="image 0 is not 3x2x4"):
        pack_into(torch.empty(24, 1), [torch.ones(1, 2, 2, 4)], torch.tensor([[3, 2, 4]]), False)


def test_lazy_conjugates_and_negations_are_resolved():
    image = torch.randn(2, 3, 4, dtype=torch.complex64).conj()
    assert torch.equal(RaggedBatch.from_images([image])[0], image)
    assert torch.equal(RaggedBatch.from_images([image.imag])[0], image.imag)


def test_a_packed_batch_is_no_view_of_its_image():
    image = torch.zeros(1, 2, 2)
    RaggedBatch.from_images([image]).add_(1)
    assert not image.any()


def test_opcheck():
    images = [torch.randn(3, 2, 4), torch.randn(3, 1, 1)]
    torch.library.opcheck(pack_into.default, (torch.empty(9, 3), images, sizes_of(images), False))


@pytest.mark.parametrize(
    ("packed", "images", "message"),
    [
        (torch.empty(7, 3), [torch.ones(3, 2, 4)], "add up to 8"),
        (torch.empty(8, 3), [], "0 images for 1 sizes"),
        (torch.empty(8, 3), [torch.ones(3, 4, 2)], "image 0 is not 2x4"),
        (torch.empty(8, 3), [torch.ones(2, 2, 4)], "with 3 channels"),
        (torch.empty(8, 3), [torch.ones(2, 4)], "with 3 channels"),
        (torch.empty(8, 3), [torch.ones(())], "image 0 is not"),
        (torch.empty(8, 3), [torch.ones(3, 2, 4, dtype=torch.uint8)], "dtype"),
        (torch.empty(1, 3).expand(8, 3), [torch.ones(3, 2, 4)], "contiguous"),
        (torch.empty(24), [torch.ones(3, 2, 4)], "pixels, channels"),
    ],
)
def test_inconsistent_arguments(packed, images, message):
    with pytest.raises(RuntimeError, match=message):
        pack_into(packed, images, torch.tensor([[2, 4]]), False)
