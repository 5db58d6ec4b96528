"""Convolution of volumes and signals, on every path of every back end."""

import mmap
import random
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from ops.test_conv_cpu import PATHS, on_each_instruction_set
from ops.test_conv_cuda import PRECISIONS, on_cuda_kernels, on_emulator

from emulator import harness
from oracle import assert_close, pack
from torchragged import _backends
from torchragged._ops.activation import ACTIVATIONS, activation_code
from torchragged._ops.conv import passes_for

MIXED = (4, 5, 7), (1, 1, 1), (7, 6, 5), (1, 3, 6), (29, 2, 1)


@dataclass(frozen=True)
class Layer:
    inputs: int
    outputs: int
    kernel: tuple = (3, 3, 3)
    stride: tuple = (1, 1, 1)
    dilation: tuple = (1, 1, 1)
    padding: tuple = ((1, 1), (1, 1), (1, 1))
    groups: int = 1
    activation: str | None = None
    channels_last: bool = False
    sizes: tuple = MIXED

    @property
    def window(self):
        axes = zip(self.kernel, self.stride, self.dilation, self.padding)
        return [field for *own, padding in axes for field in (*own, *padding)]

    def alone(self, volume, weight, bias):
        padded = F.pad(volume, sum(reversed(self.padding), ()))
        return F.conv3d(
            padded, weight.contiguous(), bias, self.stride, 0, self.dilation, self.groups
        )


class Case:
    """On small integers the direct paths are exact."""

    def __init__(self, layer, precision="float32", device="cpu"):
        self.layer, self.dtype, self.tf32 = layer, PRECISIONS[precision], precision == "tf32"
        self.device = device

        def integers(*shape):
            return torch.randint(-2, 3, shape).double()

        self.volumes = [integers(layer.inputs, *size) for size in layer.sizes]
        self.weight = integers(layer.outputs, layer.inputs // layer.groups, *layer.kernel)
        if layer.channels_last:
            self.weight = self.weight.contiguous(memory_format=torch.channels_last_3d)
        self.bias = integers(layer.outputs)
        outputs = [layer.alone(volume, self.weight, self.bias) for volume in self.volumes]
        self.sizes = [torch.tensor([v.shape[1:] for v in own]) for own in (self.volumes, outputs)]
        self.residual = integers(*pack(outputs).shape)  # It doubles as the output's gradient.

    def expected(self):
        *volumes, weight = leaves = [
            t.clone().requires_grad_() for t in (*self.volumes, self.weight)
        ]
        sums = pack([self.layer.alone(volume, weight, self.bias) for volume in volumes])
        *grads, weight_grad = torch.autograd.grad(sums, leaves, self.residual)
        activation = ACTIVATIONS[activation_code(self.layer.activation)].function
        output = activation(sums.detach() + self.residual)
        means = [part.mean(0) for part in output.split(self.sizes[1].prod(1).tolist())]
        return output, pack(grads), weight_grad, torch.stack(means)

    def run(self):
        given = pack(self.volumes), self.weight, self.bias, self.residual
        input, weight, _, grad = operands = [t.to(self.device, self.dtype) for t in given]
        layer, ops = self.layer, passes_for(self.layer.window)
        shape = layer.window, layer.groups
        rest = *self.sizes, len(grad), *shape, activation_code(layer.activation), self.tf32
        return (
            ops.forward(*operands, *rest),
            ops.input_grad(grad, weight, None, *self.sizes, len(input), *shape, self.tf32),
            ops.weight_grad(input, grad, *self.sizes, *shape, layer.channels_last, self.tf32),
            ops.avg_pool(*operands, *rest),
        )

    def check(self, exact=False):
        for index, (actual, wanted) in enumerate(zip(self.run(), self.expected())):
            if exact and index < 3:
                assert_close(actual, wanted.to(self.dtype), tolerance=0)
            else:
                assert_close(actual, wanted)


def padded(*amounts):
    return tuple((amount, amount) for amount in amounts)


LARGER = (6, 5, 7), (4, 4, 4), (9, 4, 5)
LAYERS = {
    "3x3x3": Layer(16, 24, activation="relu", channels_last=True),
    "odd channels": Layer(5, 19),
    "one input": Layer(1, 8),
    "one output": Layer(16, 1),
    "stride 2": Layer(8, 16, stride=(2, 2, 2)),
    "stride in z alone": Layer(16, 16, stride=(2, 1, 1)),
    "patches": Layer(3, 8, (2, 4, 4), (2, 4, 4), padding=padded(0, 0, 0), sizes=LARGER),
    "gaps": Layer(8, 8, (1, 1, 1), (3, 2, 1), padding=padded(0, 0, 0)),
    "1x1x1": Layer(24, 3, (1, 1, 1), padding=padded(0, 0, 0)),
    "1x3x3": Layer(16, 16, (1, 3, 3), (1, 2, 1), padding=padded(0, 1, 1)),
    "1x3x3 padded in z": Layer(16, 16, (1, 3, 3)),
    "3x1x1": Layer(8, 16, (3, 1, 1), padding=padded(1, 0, 0)),
    "5x5x5": Layer(4, 8, (5, 5, 5), padding=padded(2, 2, 2)),
    "dilated": Layer(8, 8, stride=(2, 1, 3), dilation=(3, 2, 1), padding=padded(3, 2, 1)),
    "grouped": Layer(16, 32, groups=2),
    "depthwise": Layer(12, 12, stride=(2, 1, 1), groups=12),
    "depthwise 1x3x3": Layer(8, 8, (1, 3, 3), padding=padded(0, 1, 1), groups=8),
    "too deep to gather": Layer(
        2, 3, (128, 1, 2), (2, 1, 1), padding=((63, 64), (0, 0), (1, 0)), sizes=MIXED[:2]
    ),
    "negative padding": Layer(4, 4, padding=((-1, 1), (2, 0), (0, 2)), sizes=LARGER),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(backend, name):
    with _backends.options(conv_winograd=-1):
        Case(LAYERS[name], device=backend.device).check(exact=True)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ["3x3x3", "stride 2", "depthwise"])
def test_precision(backend, name, precision):
    Case(LAYERS[name], precision, backend.device).check()


def random_layer(rng):
    kernel, stride, dilation = [[rng.randint(1, most) for _ in "zyx"] for most in (4, 3, 2)]
    padding = [(rng.randint(0, 2), rng.randint(0, 2)) for _ in "zyx"]
    least = [max((k - 1) * d + 1 - sum(p), 1) for k, d, p in zip(kernel, dilation, padding)]
    sizes = [[side + rng.randint(0, 4) for side in least] for _ in range(rng.randint(1, 4))]
    groups = rng.choice([1, 1, 2, 3])
    channels = [groups * rng.choice([1, 3, 8, 17]) for _ in range(2)]
    last = rng.random() < 0.5
    return Layer(*channels, kernel, stride, dilation, padding, groups, None, last, sizes)


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 150))]
)
def test_random_layer(backend, seed):
    Case(random_layer(random.Random(seed)), device=backend.device).check()


WINOGRAD = {
    "3x3x3": Layer(17, 70),
    "more channels than a block": Layer(72, 16, sizes=MIXED[:2]),
    "unpadded": Layer(16, 16, padding=padded(0, 0, 0), sizes=(*LARGER, *[(3, 3, 3)] * 30)),
    "dilated": Layer(16, 16, dilation=(2, 2, 1), padding=padded(2, 2, 1)),
    "two taps, stride 2": Layer(16, 16, (2, 3, 3), (2, 1, 1)),
    "one tap": LAYERS["1x3x3 padded in z"],
}


@pytest.mark.parametrize("path", list(PATHS)[1:])
@pytest.mark.parametrize("name", WINOGRAD)
@on_each_instruction_set
def test_winograd(backend, name, path):
    with _backends.options(**PATHS[path]):
        Case(WINOGRAD[name]).check()


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_value_that_is_not_finite_reaches_only_its_windows(backend, value):
    case = Case(Layer(16, 16, sizes=LARGER), device=backend.device)
    case.volumes[1][3, 1, 2, 2] = value
    with _backends.options(conv_winograd=1):
        case.check()


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "tf32"])
@pytest.mark.parametrize(("tile", "weight_tile"), [(128064, 64128), (128032, 32128)])
@on_cuda_kernels
def test_tile(backend, precision, tile, weight_tile):
    layer = Layer(72, 72, (2, 1, 2), (2, 1, 1), padding=padded(1, 0, 1), sizes=MIXED[:3])
    with _backends.options(cuda_tile=tile, cuda_weight_tile=weight_tile):
        Case(layer, precision, backend.device).check(exact=True)


@on_emulator
def test_a_flat_window_takes_the_kernels_for_images(backend):
    def kernels(name):
        with harness.recorded() as launches:
            Case(replace(LAYERS[name], channels_last=True)).run()
        return {launch.kernel for launch in launches}

    assert "depthwise<float, 3, 1, 1>" in kernels("depthwise 1x3x3") - kernels("depthwise")


def test_the_ops_agree_with_their_fakes_and_have_second_derivatives():
    case = Case(Layer(2, 3, stride=(2, 1, 1), sizes=((3, 2, 2), (1, 1, 2))), "float64")
    given = pack(case.volumes), case.weight, case.bias, case.residual
    operands = [t.requires_grad_() for t in given]
    rest = *case.sizes, len(case.residual), case.layer.window, 1, 0, False
    torch.library.opcheck(torch.ops.torchragged.conv3d, (*operands, *rest))

    def function(*tensors):
        return passes_for(case.layer.window).forward(*tensors, *rest)

    assert torch.autograd.gradgradcheck(function, operands, fast_mode=True)


def test_sizes_that_the_window_does_not_give_are_refused():
    case = Case(LAYERS["one input"])
    case.sizes[1][0] = torch.tensor([5, 4, 7])
    with pytest.raises(RuntimeError, match="does not turn image 0 of 4x5x7 into 5x4x7"):
        case.run()


@pytest.mark.parametrize("backend", ["baseline", "emulator"], indirect=True)
def test_offsets_past_32_bits(backend):
    """The large volume is never written, and the stride skips most of it."""
    channels, large, small = 64, (130, 512, 512), (3, 4, 5)
    skipped = large[0] * large[1] * large[2]
    memory = mmap.mmap(-1, (skipped + 60) * channels * 2, flags=mmap.MAP_PRIVATE)
    input = torch.frombuffer(memory, dtype=torch.bfloat16).view(-1, channels)
    assert skipped * channels > 2**31
    case = Case(Layer(channels, 8, stride=(64, 256, 256), sizes=(small,)), "bfloat16")
    input[skipped:] = pack(case.volumes)
    weight, bias = case.weight.bfloat16(), case.bias.bfloat16()
    sizes = torch.tensor([large, small]), torch.tensor([(3, 2, 2), (1, 1, 1)])
    grad = torch.cat([torch.zeros(12, 8), case.residual]).bfloat16()
    window, ops = case.layer.window, passes_for(case.layer.window)
    output, _, weight_grad, _ = case.expected()
    actual = ops.forward(input, weight, bias, grad, *sizes, 13, window, 1, 0, False)
    assert_close(actual[12:], output)
    assert_close(ops.weight_grad(input, grad, *sizes, window, 1, False, False), weight_grad)
