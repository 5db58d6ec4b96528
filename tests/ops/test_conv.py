import random
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F

from oracle import FLOAT_TYPES, assert_close, pack, random_images, sizes_of
from torchragged._ops import conv
from torchragged._ops.activation import ACTIVATIONS, activation_code


@dataclass(frozen=True)
class Layer:
    inputs: int
    outputs: int
    kernel: tuple = (3, 3)
    stride: tuple = (1, 1)
    dilation: tuple = (1, 1)
    padding: tuple = (1, 1, 1, 1)  # Left, right, top, bottom.
    groups: int = 1
    activation: str | None = None
    channels_last: bool = False
    sizes: tuple = ((5, 7), (1, 1), (13, 9), (1, 6), (4, 2))

    @property
    def window(self):
        y, x = zip(self.kernel, self.stride, self.dilation)
        return (*y, *self.padding[2:], *x, *self.padding[:2])

    def alone(self, image, weight, bias=None):
        # torch's float64 weight gradient is wrong for some grouped channels-last weights.
        padded, weight = F.pad(image, self.padding), weight.contiguous()
        return F.conv2d(padded, weight, bias, self.stride, 0, self.dilation, self.groups)


def operands(layer, dtype):
    """Input, weight, bias and residual, exact in `dtype`; input sizes; output sizes."""
    images = random_images(layer.sizes, layer.inputs)
    weight = torch.randn(layer.outputs, layer.inputs // layer.groups, *layer.kernel).double()
    weight /= weight[0].numel() ** 0.5
    if layer.channels_last:
        weight = weight.contiguous(memory_format=torch.channels_last)
    outputs = [layer.alone(image, weight) for image in images]
    tensors = pack(images), weight, torch.randn(layer.outputs), torch.randn_like(pack(outputs))
    return [t.to(dtype).double() for t in tensors], sizes_of(images), sizes_of(outputs)


def arguments(layer, sizes, out_sizes):
    code = activation_code(layer.activation)
    return sizes, out_sizes, int(out_sizes.prod(1).sum()), layer.window, layer.groups, code, False


def expected_output(layer, sizes, input, weight, bias, residual):
    rows = input.split(sizes.prod(1).tolist())
    images = [part.T.reshape(-1, h, w) for part, (h, w) in zip(rows, sizes.tolist())]
    linear = pack([layer.alone(image, weight, bias) for image in images]) + residual
    return ACTIVATIONS[activation_code(layer.activation)].function(linear)


def check_layer(layer, backend, dtype):
    """All three passes and the pooled form against each image alone."""
    exact, sizes, out_sizes = operands(layer, dtype)
    ours = [t.to(backend.device, dtype, copy=True).requires_grad_() for t in exact]
    expected = expected_output(layer, sizes, *(t.requires_grad_() for t in exact))
    actual = conv.conv2d(*ours, *arguments(layer, sizes, out_sizes))
    assert actual.dtype == dtype
    assert_close(actual, expected)
    grad = torch.randn_like(expected).to(dtype)
    grads = torch.autograd.grad(actual, ours, grad.to(backend.device))
    for got, wanted in zip(grads, torch.autograd.grad(expected, exact, grad.double())):
        assert_close(got, wanted)
    means = torch.stack([part.mean(0) for part in expected.split(out_sizes.prod(1).tolist())])
    assert_close(conv.conv2d_avg_pool(*ours, *arguments(layer, sizes, out_sizes)), means)


LAYERS = {
    "3x3": Layer(64, 64, channels_last=True),
    "3x3 odd channels": Layer(5, 19),
    "3x3 stride 2": Layer(16, 40, stride=(2, 2)),
    "1x1": Layer(24, 136, (1, 1), padding=(0,) * 4),
    "1x1 stride 2": Layer(32, 16, (1, 1), (2, 2), padding=(0,) * 4),
    "stem": Layer(3, 64, (7, 7), (2, 2), padding=(3,) * 4),
    "grey stem": Layer(1, 16),
    "to one channel": Layer(16, 1),
    "dilated": Layer(8, 8, dilation=(2, 3), padding=(3, 3, 2, 2)),
    "even kernel": Layer(8, 6, (2, 4), (1, 3), padding=(1, 2, 0, 1)),
    "grouped": Layer(32, 64, groups=4),
    "depthwise": Layer(24, 24, groups=24),
    "depthwise 5x5 stride 2": Layer(40, 40, (5, 5), (2, 2), padding=(2,) * 4, groups=40),
    "depthwise 7x7": Layer(9, 9, (7, 7), padding=(3,) * 4, groups=9),
    "channel multiplier": Layer(4, 12, groups=4),
    "negative padding": Layer(4, 4, padding=(-1, 1, 2, -2), sizes=((5, 7), (3, 3))),
    "11x11": Layer(6, 4, (11, 11), (4, 4), padding=(5,) * 4),
}


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_layer(backend, name, dtype):
    check_layer(LAYERS[name], backend, dtype)


@pytest.mark.parametrize("activation", [entry.name for entry in ACTIVATIONS[1:]])
@pytest.mark.parametrize("name", ["3x3 stride 2", "depthwise", "grey stem"])
def test_activation(backend, name, activation):
    check_layer(replace(LAYERS[name], activation=activation), backend, torch.float32)


def random_layer(rng):
    groups = rng.choice([1, 1, 1, 2, 3, 8])
    widths = [1, 2, 3, 4, 8, 16, 17, 72] if groups == 1 else [1, 1, 2, 4, 8]
    kernel, stride, dilation = ((rng.randint(1, top), rng.randint(1, top)) for top in (5, 3, 2))
    padding = tuple(rng.randint(0, 3) for _ in range(4))
    least_h = max(1, dilation[0] * (kernel[0] - 1) + 1 - sum(padding[2:]))
    least_w = max(1, dilation[1] * (kernel[1] - 1) + 1 - sum(padding[:2]))
    count = rng.randint(1, 6)
    sizes = [(least_h + rng.randint(0, 11), least_w + rng.randint(0, 11)) for _ in range(count)]
    channels = groups * rng.choice(widths), groups * rng.choice(widths)
    return Layer(*channels, kernel, stride, dilation, padding, groups, None, count > 3, sizes)


@pytest.mark.parametrize("seed", range(24))
def test_random_layer(backend, seed):
    check_layer(random_layer(random.Random(seed)), backend, FLOAT_TYPES[seed % 4])


@pytest.mark.parametrize("name", ["3x3", "stem", "depthwise", "grouped"])
def test_nan_stays_in_its_image_and_results_repeat(backend, name):
    layer = LAYERS[name]
    tensors, sizes, out_sizes = operands(layer, torch.float32)
    tensors = [t.to(backend.device, torch.float32).requires_grad_() for t in tensors]

    def run():
        output = conv.conv2d(*tensors, *arguments(layer, sizes, out_sizes))
        return output, *torch.autograd.grad(output, tensors[:2], output)

    clean = run()
    assert all(torch.equal(first, second) for first, second in zip(clean, run()))
    tensors[0].data[int(sizes[0].prod())] = float("nan")  # The 1x1 image.
    for before, after, table in zip(clean, run(), (out_sizes, sizes)):
        row = int(table[0].prod())
        assert after[row].isnan().all()
        assert torch.equal(after[:row], before[:row])
        assert torch.equal(after[row + 1 :], before[row + 1 :])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["3x3", "depthwise", "stem"])
def test_operands_at_odd_addresses(backend, name, dtype):
    layer = LAYERS[name]
    exact, sizes, out_sizes = operands(layer, dtype)
    shifted = [
        torch.empty(t.numel() + 1, dtype=dtype, device=backend.device)
        .as_strided(t.shape, t.stride(), 1)
        .copy_(t)
        for t in exact
    ]
    actual = conv.conv2d(*shifted, *arguments(layer, sizes, out_sizes))
    assert_close(actual, expected_output(layer, sizes, *exact))


def test_transposed_convolution_adds_its_bias(backend):
    layer = Layer(6, 16, stride=(2, 2), sizes=((5, 7), (1, 1), (9, 3)))
    (_, weight, _, _), sizes, out_sizes = operands(layer, torch.float32)
    images, bias = random_images(out_sizes.tolist(), 16), torch.randn(6).double()
    expected = pack([F.conv_transpose2d(image, weight, bias, 2, 1) for image in images])
    ours = [t.to(backend.device, torch.float32) for t in (pack(images), weight, bias)]
    actual = conv.conv2d_input_grad(*ours, sizes, out_sizes, len(expected), layer.window, 1, False)
    assert_close(actual, expected)


SMALL = Layer(2, 4, stride=(2, 1), groups=2, sizes=((3, 2), (1, 3)))


@pytest.mark.parametrize("activation", [None, "sigmoid", "silu", "gelu"])
def test_first_and_second_derivatives(backend, activation):
    layer = replace(SMALL, activation=activation)
    tensors, sizes, out_sizes = operands(layer, torch.float64)
    tensors = [t.to(backend.device).requires_grad_() for t in tensors]

    def function(*tensors):
        return conv.conv2d(*tensors, *arguments(layer, sizes, out_sizes))

    assert torch.autograd.gradcheck(function, tensors, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True)


def direct_calls(device="cpu", requires_grad=False):
    tensors, sizes, out_sizes = operands(SMALL, torch.float32)
    x, weight, bias, y = (t.to(device).float().requires_grad_(requires_grad) for t in tensors)
    forward = [x, weight, bias, y, sizes, out_sizes, len(y), SMALL.window, 2, 1, False]
    return {
        "conv2d": forward,
        "conv2d_avg_pool": [t.detach() for t in forward[:4]] + forward[4:],
        "conv2d_input_grad": [y, weight, None, sizes, out_sizes, len(x), SMALL.window, 2, False],
        "conv2d_weight_grad": [x, y, sizes, out_sizes, SMALL.window, 2, True, False],
    }


@pytest.mark.parametrize("name", direct_calls())
def test_opcheck(backend, name):
    op = getattr(torch.ops.torchragged, name).default
    torch.library.opcheck(op, direct_calls(backend.device, requires_grad=True)[name])


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, torch.ones(8, 2), "add up to 9 pixels, not 8"),
        (0, torch.ones(9, 4), "the batch has 4 channels"),
        (0, torch.ones(9, 2, dtype=torch.uint8), "expected dtype float32"),
        (1, torch.ones(4, 1, 3, 2), r"weight has shape \[4, 1, 3, 2\]"),
        (1, torch.ones(4, 1, 3, 3).double(), "weight has dtype Double"),
        (2, torch.ones(5), "bias has shape"),
        (3, torch.ones(6, 4), "residual has shape"),
        (4, torch.tensor([[3, 2], [-1, -3]]), "image 1 is -1x-3"),
        (4, torch.tensor([[2, 3], [1, 3]]), "does not turn image 0 of 2x3 into 2x2"),
        (4, torch.tensor([[3, 3]]), "1 input sizes but 2 output sizes"),
        (4, torch.tensor([[2**32, 2**32], [3, 3]]), "image 0"),
        (6, 2**40, "add up to 7 pixels"),
        (7, (3, 0, 1, 1, 1) * 2, "must be positive"),
        (8, 3, "do not split into 3 groups"),
        (9, 99, "unknown activation"),
    ],
)
def test_inconsistent_arguments_raise(position, value, message):
    call = direct_calls()["conv2d"]
    call[position] = value
    with pytest.raises(RuntimeError, match=message):
        torch.ops.torchragged.conv2d(*call)
