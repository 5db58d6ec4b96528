import pytest
import torch
import torch.nn.functional as F
from alone import SIZES, batch, check_alone

import torchragged
from oracle import FLOAT_TYPES, assert_close
from torchragged import nn

ACTIVATIONS = {"relu": F.relu, "gelu": F.gelu, "silu": F.silu, "sigmoid": torch.sigmoid}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("padding_mode", ["zeros", "reflect"])
def test_conv2d(backend, activation, padding_mode):
    options = {"kernel_size": (3, 4), "padding": "same", "padding_mode": padding_mode}
    stock, fused = (
        torch.nn.Conv2d(4, 6, **options),
        nn.Conv2d(4, 6, activation=activation, **options),
    )
    fused.load_state_dict(stock.state_dict())
    x, residual = torch.randn(2, 4, 5, 5), torch.randn(2, 6, 5, 5)
    assert_close(fused(x, residual), ACTIVATIONS[activation](stock(x) + residual))
    check_alone(fused, batch(), batch(channels=6), device=backend.device)


def test_a_residual_may_broadcast():
    check_alone(nn.Conv2d(4, 6, 1, activation="relu"), batch(), batch(channels=1))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    "stock", [torch.nn.GroupNorm(2, 4), torch.nn.InstanceNorm2d(4, affine=True)]
)
def test_sample_norm(backend, activation, stock):
    torch.nn.init.normal_(stock.weight)
    fused = nn.SampleNorm(getattr(stock, "num_groups", 4), 4, activation=activation)
    fused.load_state_dict(stock.state_dict())
    x = torch.randn(2, 4, 5, 5)
    assert_close(fused(x), ACTIVATIONS[activation](stock(x)))
    check_alone(fused, batch(), device=backend.device)


@pytest.mark.parametrize(
    "mask",
    [lambda m: m[:, 0] > 0, lambda m: m[:, :1] > 0, lambda m: m.exp(), lambda m: m[:, 0] > 9],
)
def test_masked_pool(backend, mask):
    def pool(x, m):
        return nn.GlobalAvgPool2d(keepdim=True)(x, mask(m))

    check_alone(pool, batch(), batch(), device=backend.device)


def test_masked_pool_by_hand():
    x = torchragged.RaggedBatch.from_images(
        [torch.tensor([[[1, 3, torch.nan]]]), torch.ones(1, 2, 2)]
    )
    mask = torchragged.RaggedBatch.from_images(
        [torch.tensor([[1, 3, 0]]), torch.zeros(2, 2).long()]
    )
    assert nn.functional.global_avg_pool2d(x, mask).tolist() == [[2.5], [0]]


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize(
    "layer",
    [
        torch.nn.Conv2d(4, 5, 3),
        torch.nn.InstanceNorm2d(4),
        torch.nn.GroupNorm(2, 4),
        torch.nn.AdaptiveAvgPool2d(1),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_stock_layers_in_each_dtype(backend, layer, dtype):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check_alone(layer, batch(), device=backend.device, dtype=dtype)


def test_unknown_activation():
    with pytest.raises(ValueError, match="unknown activation 'tanh'"):
        nn.Conv2d(1, 1, 1, activation="tanh")


def test_per_image():
    def spectrum(x, *, scale):
        return {"map": torch.fft.fft2(x).abs().transpose(2, 3) * scale, "rows": [x[:, :, 0, 0]]}

    def function(x):
        return torchragged.per_image(spectrum)(x, scale=2)

    image, rows = check_alone(function, batch())
    assert image.image_sizes.tolist() == [[w, h] for h, w in SIZES]
    assert type(rows) is torch.Tensor


def test_per_image_of_a_module_keeps_its_parameters():
    layer = torch.nn.Sequential(torch.nn.Conv2d(4, 2, 3), torch.nn.FractionalMaxPool2d(1, 1))
    wrapped = torchragged.per_image(layer, ragged=False).double()
    assert list(wrapped.parameters()) == list(layer.parameters())
    assert wrapped(batch()).shape == (3, 2, 1, 1)
