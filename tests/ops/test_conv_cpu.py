"""Every path of the CPU convolution kernels, on layers that cross their block boundaries."""

import ctypes
import io
import mmap
import random
from dataclasses import dataclass, replace
from functools import lru_cache

import pytest
import torch
from ops.test_conv import Layer, arguments, expected_output, operands, random_layer

import torchragged
from oracle import FLOAT_TYPES, assert_close
from torchragged import _C, _backends
from torchragged._ops import conv
from torchragged._ops.activation import ACTIVATIONS

on_each_instruction_set = pytest.mark.parametrize("backend", _C.instruction_sets(), indirect=True)
needs_pairs = pytest.mark.skipif(
    _backends.instruction_set() != "avx512" or not torch.cpu.get_capabilities().get("avx512_bf16"),
    reason="the processor has no bfloat16 instructions",
)

PATHS = {
    "direct": {"conv_winograd": -1, "conv_planes": -1, "conv_pairs": -1},
    "shared weights": {"conv_winograd": 1, "conv_share_weights": 1},
    "own weights": {"conv_winograd": 1, "conv_share_weights": -1},
}
WINOGRAD_PATHS = list(PATHS)[1:]
OPTIONS = PATHS | {"pairs": {"conv_winograd": -1, "conv_pairs": 1}}

MIXED = ((5, 7), (1, 1), (37, 29), (1, 23), (19, 1), (4, 4), (2, 3), (9, 14))
FEW = ((5, 7), (1, 1), (11, 9))
MANY = tuple((1 + index % 3, 1 + index % 5) for index in range(150))


@pytest.fixture(autouse=True)
def restored_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@dataclass
class Case:
    layer: Layer
    sizes: torch.Tensor
    out_sizes: torch.Tensor
    tensors: list  # Input, weight, bias, residual, and the gradient of the sums.

    def run(self):
        """The output, its means, the input's gradient and the weight's."""
        layer, (input, weight, bias, residual, grad) = self.layer, self.tensors
        rest = arguments(layer, self.sizes, self.out_sizes)
        sizes, shape = (self.sizes, self.out_sizes), (layer.window, layer.groups)
        return (
            conv.conv2d(input, weight, bias, residual, *rest),
            conv.conv2d_avg_pool(input, weight, bias, residual, *rest),
            conv.conv2d_input_grad(grad, weight, None, *sizes, len(input), *shape, False),
            conv.conv2d_weight_grad(input, grad, *sizes, *shape, layer.channels_last, False),
        )

    def alone(self):
        *exact, grad = (t.double().detach().requires_grad_() for t in self.tensors)
        sums = expected_output(replace(self.layer, activation=None), self.sizes, *exact)
        activation = next(entry for entry in ACTIVATIONS if entry.name == self.layer.activation)
        output = activation.function(sums.detach())
        means = [part.mean(0) for part in output.split(self.out_sizes.prod(1).tolist())]
        return output, torch.stack(means), *torch.autograd.grad(sums, exact[:2], grad)


def make_case(layer, dtype=torch.float32):
    torch.manual_seed(0)
    exact, sizes, out_sizes = operands(layer, dtype)
    return Case(
        layer, sizes, out_sizes, [t.to(dtype) for t in (*exact, torch.randn_like(exact[3]))]
    )


@lru_cache(maxsize=1)
def solved_case(layer, dtype):
    case = make_case(layer, dtype)
    return case, case.alone()


def check(case, expected, path, threads=(1, 2, 3)):
    for count in threads:
        torch.set_num_threads(count)
        with _backends.options(**OPTIONS[path]):
            actual = case.run()
        for got, wanted in zip(actual, expected, strict=True):
            assert_close(got, wanted)


def pointwise(inputs, outputs, **fields):
    return Layer(inputs, outputs, (1, 1), padding=(0,) * 4, **fields)


DIRECT = {
    "many blocks": Layer(200, 150, activation="relu", sizes=FEW),
    "many blocks, channels last": Layer(144, 272, channels_last=True, sizes=FEW),
    "compact rows": Layer(128, 128, stride=(2, 2), sizes=MIXED),
    "wide 1x1": pointwise(640, 300, sizes=FEW),
    "wide groups with few outputs": pointwise(2048, 32, groups=2, sizes=FEW),
    "narrow 1x1": pointwise(24, 72, activation="hardswish", sizes=MIXED),
    "gaps between strides": pointwise(40, 20, stride=(2, 3), sizes=MIXED),
    "stride shares a factor with dilation": Layer(17, 9, (3, 3), (4, 2), (2, 2), (2,) * 4),
    "4x4 stride 2": Layer(24, 40, (4, 4), (2, 2), padding=(2,) * 4, sizes=MIXED),
    "stem": Layer(3, 64, (7, 7), (2, 2), padding=(3,) * 4, activation="silu", sizes=MIXED),
    "padding wider than the kernel": Layer(3, 8, padding=(7, 5, 4, 6), sizes=FEW),
    "many images": Layer(20, 24, sizes=MANY),
    **{f"to {count} channels": Layer(32, count, sizes=MIXED) for count in (1, 2, 3, 4, 5)},
    "groups to one channel each": Layer(48, 3, groups=3, sizes=MIXED),
    "groups of 16": Layer(320, 320, groups=20, sizes=FEW),
    "uneven groups": Layer(15, 21, groups=3, sizes=MIXED),
    "wide groups": Layer(400, 280, groups=2, sizes=FEW),
    "groups of 4": Layer(60, 60, groups=15, activation="relu", sizes=MIXED),
    "groups of 4, strided": Layer(1100, 1100, (2, 4), (2, 1), padding=(2,) * 4, groups=275),
    "depthwise": Layer(95, 95, groups=95, activation="relu6", sizes=MIXED),
    "depthwise, 3 channels": Layer(3, 3, (5, 5), padding=(2,) * 4, groups=3, sizes=MIXED),
    "depthwise, wide": Layer(1100, 1100, (5, 5), (2, 2), padding=(2,) * 4, groups=1100, sizes=FEW),
}

WINOGRAD = {
    "64 channels": Layer(64, 64, activation="relu", sizes=MIXED),
    "odd channels": Layer(19, 37, activation="gelu", channels_last=True, sizes=MIXED),
    "many blocks": Layer(144, 136, channels_last=True, sizes=FEW),
    "many inputs": Layer(520, 16, sizes=MIXED),
    "many images": Layer(16, 24, sizes=MANY),
    "no padding": Layer(16, 16, padding=(0,) * 4, sizes=((3, 3), (12, 31), (6, 7))),
    "uneven padding": Layer(32, 16, padding=(-1, 3, 4, -2), sizes=((3, 3), (12, 31), (6, 7))),
    "dilated": Layer(24, 32, dilation=(2, 3), padding=(3, 3, 2, 2), sizes=MIXED),
}


@on_each_instruction_set
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", DIRECT)
def test_direct(backend, name, dtype):
    threads = (1, 2, 3) if dtype == torch.float32 else (2,)
    check(*solved_case(DIRECT[name], dtype), "direct", threads)


@on_each_instruction_set
@pytest.mark.parametrize("path", WINOGRAD_PATHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", WINOGRAD)
def test_winograd(backend, name, dtype, path):
    threads = (1, 2, 3) if dtype == torch.float32 else (2,)
    check(*solved_case(WINOGRAD[name], dtype), path, threads)


@on_each_instruction_set
@pytest.mark.parametrize("seed", range(16))
def test_random_layer_of_any_weight_strides(backend, seed):
    rng = random.Random(1000 + seed)
    layer = random_layer(rng)
    if seed % 2:
        channels = rng.randint(16, 70), rng.randint(16, 70)
        layer = Layer(*channels, sizes=[(rng.randint(1, 20), rng.randint(1, 20)) for _ in range(5)])
    case = make_case(layer, rng.choice(FLOAT_TYPES))
    weight, order = case.tensors[1], rng.sample(range(4), 4)
    spread = torch.stack([weight.permute(order)] * rng.randint(1, 2), -1)[..., 0]
    case.tensors[1] = spread.permute([order.index(axis) for axis in range(4)])
    check(case, case.alone(), rng.choice(WINOGRAD_PATHS), [rng.randint(1, 3)])


@on_each_instruction_set
def test_winograd_is_chosen_unless_its_tiles_are_mostly_empty(backend):
    """The paths round differently, so equal bits tell which one ran."""
    for sizes, wanted in [(MIXED, "own weights"), ([(1, 2)] * 200, "direct")]:
        case = make_case(Layer(64, 64, sizes=sizes))
        chosen = case.run()
        for path in ["own weights", "direct"]:
            with _backends.options(**PATHS[path]):
                same = [torch.equal(*pair) for pair in zip(chosen, case.run())]
            assert [same[0], *same[2:]] == [path == wanted] * 3


@on_each_instruction_set
def test_winograd_is_accurate_on_many_positive_pixels(backend):
    """Sums that only grow are the hard case for the weight gradient's cancellation."""
    case = make_case(Layer(16, 16, sizes=[(200, 300)]))
    case.tensors = [t.abs() + 1 for t in case.tensors]
    with _backends.options(conv_winograd=1):
        for got, wanted in zip(case.run(), case.alone()):
            assert_close(got, wanted, 1e-5)


@on_each_instruction_set
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("value", [float("nan"), float("inf"), 3e38])
def test_extreme_values_reach_only_their_own_windows(backend, path, value):
    case = make_case(Layer(16, 32, sizes=MIXED))
    case.tensors[1] *= 0.1
    torch.set_num_threads(2)
    with _backends.options(**PATHS[path]):
        clean = case.run()
        first = int(case.sizes[:2].prod(1).sum())
        last = first + int(case.sizes[2].prod())
        case.tensors[0][first + 66, 3] = case.tensors[4][first + 500, 5] = value
        results = case.run()
    for got, wanted in zip(results[:3], case.alone()):
        assert_close(got, wanted)
    for index in (0, 2):
        assert torch.equal(results[index][:first], clean[index][:first])
        assert torch.equal(results[index][last:], clean[index][last:])


@on_each_instruction_set
@pytest.mark.parametrize("path", PATHS)
def test_infinity_reaches_only_its_own_weight_gradients(backend, path):
    case = make_case(Layer(16, 32, sizes=MIXED))
    case.tensors[0][0, 3] = float("inf")  # A corner, which five of the nine taps never see.
    check(case, case.alone(), path, [2])


@on_each_instruction_set
@pytest.mark.parametrize("path", PATHS)
def test_results_repeat_and_follow_the_weight(backend, path):
    case = make_case(WINOGRAD["64 channels"])
    torch.set_num_threads(3)
    with _backends.options(**PATHS[path]):
        first = case.run()
        for _ in range(5):
            assert all(torch.equal(*pair) for pair in zip(first, case.run()))
        case.tensors[1].data.neg_()
        assert torch.equal(case.run()[2], -first[2])


def against_unreadable_page(tensor, after):
    """A copy of the tensor with a page right after or before it that faults when touched."""
    page, size = mmap.PAGESIZE, tensor.nbytes
    room = -(-size // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, room + page), dtype=torch.uint8)
    guard, start = (room, room - size) if after else (0, page)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + guard), page, 0) == 0
    elements = memory[start : start + size].view(tensor.dtype)
    return elements.as_strided(tensor.shape, tensor.stride()).copy_(tensor)


@on_each_instruction_set
@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        Layer(19, 37),
        Layer(3, 5, (5, 5), padding=(2,) * 4),
        Layer(16, 3, channels_last=True),
        Layer(13, 13, groups=13),
        Layer(12, 12, groups=3),
        pointwise(7, 9),
    ],
    ids=lambda layer: f"{layer.inputs} to {layer.outputs}",
)
def test_nothing_is_read_outside_the_operands(backend, layer, after):
    case = make_case(layer)
    expected = case.alone()
    case.tensors = [against_unreadable_page(t, after) for t in case.tensors]
    for path in PATHS:
        check(case, expected, path, [1])


@needs_pairs
@pytest.mark.parametrize("name", DIRECT)
def test_pairs(name):
    check(*solved_case(DIRECT[name], torch.bfloat16), "pairs")


@needs_pairs
@pytest.mark.parametrize("seed", range(40))
def test_pairs_stay_inside_the_operands_of_random_layers(seed):
    rng = random.Random(seed)
    layer = random_layer(rng)
    inputs, outputs = (layer.groups * 2 * rng.randint(1, 40) for _ in range(2))
    case = make_case(replace(layer, inputs=inputs, outputs=outputs), torch.bfloat16)
    expected = case.alone()
    case.tensors = [against_unreadable_page(t, seed % 2) for t in case.tensors]
    check(case, expected, "pairs", [rng.randint(1, 3)])


@needs_pairs
def test_an_infinity_reaches_nothing_through_its_pair():
    case = make_case(Layer(16, 32, sizes=FEW), torch.bfloat16)
    case.tensors[0][0, 3] = case.tensors[0][-1, 8] = float("inf")
    check(case, case.alone(), "pairs", [2])


@needs_pairs
@pytest.mark.parametrize(("inputs", "exact", "passes"), [(32, 0, 4), (33, 0, 1), (32, 1, 0)])
def test_pairs_need_even_inputs_and_no_exact_mode(inputs, exact, passes):
    case = make_case(pointwise(inputs, 32), torch.bfloat16)
    with _backends.options(conv_pairs=1, exact=exact), torchragged.trace(file := io.StringIO()):
        case.run()
    assert file.getvalue().count("bfloat16 pairs") == passes


@on_each_instruction_set
@pytest.mark.parametrize("seed", range(12))
def test_random_wide_groups(backend, seed):
    """Blocks split both the groups and each group's channels."""
    rng = random.Random(seed)
    groups, kernel = rng.randint(2, 4), rng.choice([1, 1, 2])
    channels = [rng.choice([520, 530, 600, 1030]), rng.choice([1, 4, 8, 16, 32])]
    inputs, outputs = (groups * count for count in channels[:: rng.choice([1, 1, -1])])
    layer = Layer(inputs, outputs, (kernel,) * 2, groups=groups, sizes=[(3, 3), (1, 2)])
    case = make_case(layer)
    check(case, case.alone(), "direct", [rng.choice([1, 2, 16])])
