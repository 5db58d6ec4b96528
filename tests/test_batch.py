import copy
import io
import pickle

import numpy as np
import pytest
import torch
from alone import SIZES, batch

from oracle import assert_close, pack, random_images
from torchragged import RaggedBatch


def same(batch, images):
    assert len(batch) == len(images)
    for actual, expected in zip(batch, images):
        assert type(actual) is torch.Tensor
        assert actual.dtype == expected.dtype
        assert torch.equal(actual, expected)


def test_packing():
    images = random_images(SIZES, 3)
    x = RaggedBatch.from_images(images)
    assert type(x.values()) is torch.Tensor
    assert torch.equal(x.values(), pack(images))
    assert x.offsets().tolist() == [0, 35, 51, 105]
    assert x.image_sizes.tolist() == [list(size) for size in SIZES]
    assert (x.dim(), x.ndim, x.shape[:2], x.size(1), x.numel()) == (4, 4, (3, 3), 3, 315)
    assert [side.tolist() for side in x.shape[2:]] == [[5, 4, 9], [7, 4, 6]]
    assert (
        repr(x) == f"{x}" == "RaggedBatch([3, 3, H, W], sizes=[5x7, 4x4, 9x6], dtype=torch.float64)"
    )
    same(x, images)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16], ids=str)
def test_masks_and_other_dtypes(backend, dtype):
    masks = [torch.randint(2, size).to(backend.device, dtype) for size in SIZES]
    x = RaggedBatch.from_images(masks)
    assert (x.dim(), x.values().shape) == (3, (105,))
    same(x, masks)
    same(x[[2, 0]], [masks[2], masks[0]])
    same(RaggedBatch.from_padded(x.to_padded(1), x.image_sizes), masks)
    same(RaggedBatch.from_packed(x.values(), x.image_sizes), masks)


def test_strided_images():
    images = [image.flip(1).transpose(1, 2)[:, ::2] for image in random_images(SIZES, 3)]
    same(RaggedBatch.from_images(images), images)


def test_from_packed_shares_values_but_not_sizes():
    values, sizes = torch.zeros(10, 2), torch.tensor([[2, 3], [2, 2]])
    x = RaggedBatch.from_packed(values, sizes)
    values += 1
    sizes += 1
    x.image_sizes.zero_()
    assert type(values) is torch.Tensor
    same(x, [torch.ones(2, 2, 3), torch.ones(2, 2, 2)])


def test_padding(backend):
    images = random_images(SIZES, 2)
    padded = RaggedBatch.from_images(images).to(backend.device).to_padded(fill=-1)
    expected = torch.full((3, 2, 9, 7), -1.0).double()
    for canvas, image in zip(expected, images):
        canvas[:, : image.shape[1], : image.shape[2]] = image
    assert type(padded) is torch.Tensor
    assert torch.equal(padded.cpu(), expected)
    same(RaggedBatch.from_padded(padded, np.array(SIZES, np.int32)).cpu(), images)


def test_constructors_and_accessors_are_differentiable():
    def round_trip(*images):
        x = RaggedBatch.from_images(images)
        x = RaggedBatch.from_packed(x.values() * 2, x.image_sizes)
        x = RaggedBatch.from_padded(x.to_padded().sin(), x.image_sizes)
        return *x[[1, 0, 1]].unbind(), x[1:][0]

    images = [image.requires_grad_() for image in random_images([(2, 3), (3, 1)], 2)]
    assert torch.autograd.gradcheck(round_trip, images)


@pytest.mark.parametrize(
    ("index", "chosen"),
    [
        (slice(1, None), [1, 2]),
        (slice(None, None, 2), [0, 2]),
        (slice(None, None, -1), [2, 1, 0]),
        ([2, -3, 2], [2, 0, 2]),
        (np.array([1]), [1]),
        (torch.tensor([True, False, True]), [0, 2]),
    ],
)
def test_choosing_images(index, chosen):
    images = random_images(SIZES, 3)
    same(RaggedBatch.from_images(images)[index], [images[i] for i in chosen])


def test_one_image_splitting_and_joining():
    images = random_images(SIZES, 3)
    x = RaggedBatch.from_images(images)
    assert torch.equal(x[-1], images[2])
    assert torch.equal(x[torch.tensor(1), 2, 1:], images[1][2, 1:])
    same(torch.cat(x.split(2)[::-1]), [images[2], *images[:2]])
    same(x.flip(0), images[::-1])
    with pytest.raises(IndexError, match="image 3 is out of range"):
        x[3]
    with pytest.raises(ValueError, match="images, not 0"):
        x[2:2]


def test_writes_reach_the_batch_as_they_do_through_views():
    def write(x):
        x[:, 0] = 1
        x[:, 1:, 1:3, ::2] += 2
        x[..., -1:, :].zero_()
        x[:, :, 1:][:, :, 1:].mul_(3)
        x[:, 1:3].neg_()
        x[x > 2] = 7
        return x

    images = random_images(SIZES, 3)
    x = write(RaggedBatch.from_images(images))
    x[1] = 5
    expected = [write(image[None])[0] for image in images]
    same(x, [expected[0], torch.full_like(images[1], 5), expected[2]])


def test_gradients_are_batches():
    x = batch().requires_grad_()
    seen = []
    y = x * x
    y.retain_grad()
    y.register_hook(lambda grad: seen.append(grad.sum((2, 3))) or grad * 2)
    y.backward(torch.ones_like(y))
    assert_close(x.grad.values(), 4 * x.values())
    assert y.grad.image_sizes.tolist() == x.image_sizes.tolist()
    assert seen[0][:, 0].tolist() == [35, 16, 54]
    x.grad = None
    (x * 3).sum().backward(inputs=[x])
    assert (x.grad == 3).all()


def saved(x):
    file = io.BytesIO()
    torch.save({"batch": x}, file)
    file.seek(0)
    return torch.load(file, weights_only=True)["batch"]


@pytest.mark.parametrize("clone", [saved, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x[:, 0], lambda x: x[1:].movedim(1, 3), lambda x: x.flatten(2)]
)
def test_copies(clone, view):
    x = view(batch()).detach().requires_grad_()
    twin = clone(x)
    assert type(twin) is RaggedBatch
    assert twin.requires_grad and twin.is_leaf
    assert twin.data_ptr() != x.data_ptr()
    same(twin, x.unbind())


def test_a_slice_is_saved_without_the_rest():
    x = batch([(100, 100), (1, 1)])
    assert len(pickle.dumps(x[1:])) < 1000


def test_a_batch_from_inference_mode_can_train_later():
    x, layer = batch(dtype=torch.float32), torch.nn.Conv2d(4, 1, 3, 2)
    with torch.inference_mode():
        layer(x)
    layer(x).sum().backward()
    assert layer.bias.grad.item() == 6 + 1 + 8


def test_introspection_does_not_raise():
    x = batch()
    assert "to_padded" in dir(x)
    assert x.T.shape[2:] == (4, 3)
    assert not hasattr(x, "H")
    assert not hasattr(x.shape[2], "T")


IMAGE = torch.ones(3, 2, 2)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([], "list is empty"),
        ([IMAGE, IMAGE[:1]], r"image 1 is \[1, 2, 2\].*channels"),
        ([IMAGE, IMAGE, IMAGE.double()], "image 2 has dtype torch.float64"),
        ([IMAGE, IMAGE.to("meta")], "image 1 is on device meta"),
        ([IMAGE, IMAGE[None]], r"image 1 is \[1, 3, 2, 2\]"),
        ([IMAGE, IMAGE[:, :0]], "image 1 is 0x2"),
        ([IMAGE, IMAGE.numpy()], "image 1 is a ndarray"),
    ],
)
def test_bad_images(images, message):
    with pytest.raises((ValueError, TypeError), match=message):
        RaggedBatch.from_images(images)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([(2, 2), (1, 1)], "add up to 5 pixels, but values has 6"),
        ([(2, 2), (-1, -2)], "image 1 is -1x-2"),
        ([(2**32, 2**32), (2, 3)], "image 0 is 4294967296x4294967296"),
        ([(2**70, 1)], "rows of integers"),
        ([(2**24, 2**24)] * 2**16, "at most 2000000000 pixels"),
        ([(2.0, 3.0)], "integers"),
        (torch.tensor([2, 3]), r"must be \[N, 2\]"),
        ([], "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_sizes(sizes, message):
    with pytest.raises(ValueError, match=message):
        RaggedBatch.from_packed(torch.ones(6, 1), sizes)


def test_sizes_beyond_the_padding():
    with pytest.raises(ValueError, match="image 1 is 2x5, larger than the padded 4x4"):
        RaggedBatch.from_padded(torch.ones(2, 1, 4, 4), [(4, 4), (2, 5)])
