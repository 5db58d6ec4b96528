import pytest
import torch
from alone import batch, check_alone
from torchvision.transforms import v2

from oracle import FLOAT_TYPES, assert_close
from torchragged import RaggedBatch
from torchragged.nn import Normalize

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
SIZES = [(5, 7), (1, 1), (41, 30)]
standardize = torch.ops.torchragged.standardize


def byte_images(channels=3, sizes=SIZES):
    return [torch.randint(0, 256, (channels, *size), dtype=torch.uint8) for size in sizes]


def expected(image, mean=MEAN, std=STD):
    mean, std = torch.tensor([mean, std], dtype=torch.float64)[..., None, None]
    return (image.double() / (255 if image.dtype == torch.uint8 else 1) - mean) / std


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("channels", [1, 3, 70])
def test_bytes_to_floats(backend, dtype, channels):
    mean, std = (torch.rand(2, channels) + 0.1).tolist()
    images = byte_images(channels)
    x = RaggedBatch.from_images(images).to(backend.device)
    for start in (0, 1):  # The slice starts at an odd address.
        result = Normalize(mean, std, dtype=dtype)(x[start:])
        assert result.dtype == dtype
        for actual, image in zip(result, images[start:], strict=True):
            assert_close(actual, expected(image, mean, std))


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_floats_and_their_gradients(backend, dtype):
    check_alone(Normalize(MEAN, STD), batch(SIZES, 3), device=backend.device, dtype=dtype)


def test_several_threads():
    (image,) = byte_images(sizes=[(301, 203)])
    assert_close(Normalize(MEAN, STD)(RaggedBatch.from_images([image]))[0], expected(image))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.bool, torch.float32], ids=str)
def test_dense_and_ragged_input_of_any_type(dtype):
    image = byte_images()[0].to(dtype)
    for x in (image[None], RaggedBatch.from_images([image])):
        result = Normalize(MEAN, STD)(x)
        assert result.dtype == torch.float32
        assert_close(result[0], expected(image))


def test_half_changes_the_result_and_not_the_constants():
    layer = Normalize(40001, 2).half()
    result = layer(RaggedBatch.from_images([torch.full((2, 1, 1), 40004, dtype=torch.int32)]))
    assert result.dtype == torch.float16 and result.values().tolist() == [[1.5, 1.5]]
    assert not layer.state_dict()


def test_compiles_whole():
    layer = Normalize(MEAN, STD)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    images = byte_images()
    assert_close(compiled(RaggedBatch.from_images(images))[2], expected(images[2]))


def test_opcheck():
    constants = [1.0, 2.0], [3.0, 4.0]
    x = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    torch.library.opcheck(standardize.default, (x, *constants, x.dtype))
    torch.library.opcheck(standardize.default, (x.detach().byte(), *constants, torch.half))
    assert torch.autograd.gradgradcheck(lambda x: standardize(x, *constants, x.dtype) ** 2, x)


def test_bad_arguments():
    x = RaggedBatch.from_images(byte_images(4))
    for call, message in [
        (lambda: Normalize(MEAN, STD)(x), "3 means .* 4 channels"),
        (lambda: Normalize(0, 1)(x[:, 0]), r"\[N, C, H, W\]"),
        (lambda: Normalize(0, 1)(x.permute(0, 2, 3, 1)), r"\[N, C, H, W\]"),
        (lambda: Normalize(0, [1, 0]), "positive std"),
        (lambda: Normalize(float("nan"), 1), "finite mean"),
        (lambda: Normalize(0, 1, dtype=torch.int32), "floating-point"),
        (lambda: standardize(x.values(), [0.0], [1.0] * 4, torch.float32), "1 centers"),
        (lambda: standardize(x.values(), [0.0] * 4, [1.0] * 4, torch.uint8), "dtype float32"),
        (lambda: standardize(torch.ones(2, 1), [0.0], [1.0], torch.float64), "output's dtype"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()


TO_FLOAT = v2.ToDtype(torch.float32, scale=True)


@pytest.mark.parametrize(
    "steps",
    [
        [TO_FLOAT],
        [v2.ToDtype(torch.float64)],
        [v2.ToDtype(torch.int32, scale=True), v2.ToDtype(torch.uint8, scale=True)],
        [TO_FLOAT, v2.ToDtype(torch.uint8, scale=True)],
        [TO_FLOAT, v2.Normalize(MEAN, STD)],
        [TO_FLOAT, v2.Normalize([0.5], [0.25], inplace=True)],
    ],
)
def test_torchvision_gives_what_it_gives_each_image(steps):
    images, transform = byte_images(), v2.Compose(steps)
    result, labels = transform(RaggedBatch.from_images(images), torch.arange(3))
    assert labels.tolist() == [0, 1, 2]
    for actual, image in zip(result, images, strict=True):
        torch.testing.assert_close(actual, transform(image), rtol=0, atol=0)


def test_torchvision_raises_where_it_cannot_serve():
    x = RaggedBatch.from_images(byte_images())
    with pytest.raises(TypeError, match="float tensor"):
        v2.Normalize(MEAN, STD)(x)
    with pytest.raises(NotImplementedError):
        v2.ToImage()(x)


def test_torchvision_looks_a_dtype_up_by_the_exact_class():
    x = RaggedBatch.from_images(byte_images())
    assert v2.ToDtype({RaggedBatch: torch.half, "others": None})(x).dtype == torch.half
    with pytest.raises(ValueError, match="No dtype was specified"):
        v2.ToDtype({torch.Tensor: torch.half})(x)
    with pytest.warns(UserWarning, match="no scaling"):
        v2.ToDtype({torch.Tensor: torch.half, "others": None}, scale=True)(x)
