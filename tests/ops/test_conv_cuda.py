"""Every path of the CUDA convolution kernels. On small integers each result is exact."""

import mmap
import random
from dataclasses import replace

import pytest
import torch
from ops.test_conv import LAYERS, Layer, arguments, expected_output, operands, random_layer

from emulator import harness
from oracle import assert_close
from torchragged import _backends
from torchragged._ops import conv

on_cuda_kernels = pytest.mark.parametrize("backend", ["emulator", "cuda"], indirect=True)
on_emulator = pytest.mark.parametrize("backend", ["emulator"], indirect=True)
on_hopper = pytest.mark.parametrize(
    "backend", ["emulator", pytest.param("cuda", marks=pytest.mark.hopper)], indirect=True
)
on_hardware = pytest.mark.parametrize(
    "backend", ["emulator", pytest.param("cuda", marks=pytest.mark.hardware)], indirect=True
)

PRECISIONS = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "tf32": torch.float32,
    "float32": torch.float32,
    "float64": torch.float64,
}
PASSES = "forward", "input_grad", "weight_grad", "pooled"
MIXED = ((5, 7), (1, 1), (17, 15), (1, 9), (3, 2))
MANY = tuple((1 + index % 3, 1 + index % 4) for index in range(100))


class Case:
    """A layer's operands as small integers, and its four passes."""

    def __init__(self, layer, precision, device="cpu"):
        self.layer, self.dtype, self.tf32 = layer, PRECISIONS[precision], precision == "tf32"
        tensors, self.sizes, self.out_sizes = operands(layer, torch.float64)
        self.exact = [t.random_(-2, 3) for t in tensors]
        self.tensors = [t.to(device, self.dtype) for t in self.exact]

    def run(self, name):
        layer = self.layer
        input, weight, _, grad = self.tensors  # The residual doubles as the output's gradient.
        sizes, shape = (self.sizes, self.out_sizes), (layer.window, layer.groups)
        if name == "input_grad":
            return conv.conv2d_input_grad(grad, weight, None, *sizes, len(input), *shape, self.tf32)
        if name == "weight_grad":
            return conv.conv2d_weight_grad(
                input, grad, *sizes, *shape, layer.channels_last, self.tf32
            )
        op = conv.conv2d_avg_pool if name == "pooled" else conv.conv2d
        return op(*self.tensors, *arguments(layer, *sizes)[:-1], self.tf32)

    def check(self, *names):
        leaves = [t.clone().requires_grad_() for t in self.exact]
        output = expected_output(self.layer, self.sizes, *leaves)
        gradients = torch.autograd.grad(output, leaves[:2], self.exact[3])
        means = [part.mean(0) for part in output.split(self.out_sizes.prod(1).tolist())]
        expected = dict(zip(PASSES, (output, *gradients, torch.stack(means))))
        for name in names or PASSES:
            if name == "pooled":
                assert_close(self.run(name), expected[name])
            else:
                assert_close(self.run(name), expected[name].to(self.dtype), tolerance=0)

    def launches(self, name):
        with harness.recorded() as launches:
            self.run(name)
        return launches

    def kernels(self, name):
        return [launch.kernel for launch in self.launches(name)]


# More than one tile each way, with a part of one left over, and steps that straddle taps.
WIDE = Layer(136, 136, (1, 2), padding=(1, 0, 0, 0), channels_last=True, sizes=MIXED)
STRIDED = Layer(24, 40, stride=(2, 2), channels_last=True, sizes=MIXED)
TILES = {
    "float16": [256128, 128128, 256064, 128064, 64064, 128032],
    "bfloat16": [256128, 128128, 256064, 128064, 64064, 128032],
    "tf32": [128128, 128064, 64064, 128032],
    "float32": [128064, 128032],
}
WGMMA_TILES = [128256, 128128, 128064]
WEIGHT_TILES = {
    "float16": [128128, 64192, 64064, 32128],
    "bfloat16": [128128, 64192, 64064, 32128],
    "tf32": [128128, 64128, 32128],
    "float32": [64128, 32128],
}


def each_tile(tiles):
    pairs = [(precision, tile) for precision, shapes in tiles.items() for tile in shapes]
    return pytest.mark.parametrize(("precision", "tile"), pairs)


@each_tile(TILES)
@on_cuda_kernels
def test_tile(backend, precision, tile):
    if tile == 256128 and backend.name == "cuda":
        card = torch.cuda.get_device_properties(0)
        tile = tile if card.shared_memory_per_block_optin >= 148 << 10 else 0
    with _backends.options(cuda_tile=tile):
        Case(WIDE, precision, backend.device).check("forward", "input_grad")
        Case(STRIDED, precision, backend.device).check("input_grad", "pooled")


@each_tile(WEIGHT_TILES)
@on_cuda_kernels
def test_weight_gradient_tile(backend, precision, tile):
    with _backends.options(cuda_weight_tile=tile, emulator_multiprocessors=1):
        Case(WIDE, precision, backend.device).check("weight_grad")
    with _backends.options(cuda_weight_tile=tile):
        Case(replace(STRIDED, sizes=MANY * 3), precision, backend.device).check("weight_grad")


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "tf32"])
@pytest.mark.parametrize(("tile", "weight_tile"), [(128064, 64128), (128032, 32064)])
@on_cuda_kernels
def test_stem_tile(backend, precision, tile, weight_tile):
    """A large card gives small test images the narrow tiles, and ResNet's batches the wide ones."""
    layer = Layer(3, 72, **same(7), stride=(2, 2), sizes=MIXED)
    with _backends.options(cuda_tile=tile, cuda_weight_tile=weight_tile):
        Case(layer, precision, backend.device).check("forward", "weight_grad")
        Case(replace(layer, channels_last=True), precision, backend.device).check("forward")


@each_tile(dict.fromkeys(["float16", "bfloat16"], WGMMA_TILES))
@on_hopper
def test_wgmma(backend, precision, tile):
    with _backends.options(wgmma=1, cuda_tile=tile, cuda_copy_weights=1):
        Case(WIDE, precision, backend.device).check("forward", "input_grad")
        layer = replace(STRIDED, inputs=72, outputs=67, sizes=MIXED[:2])
        Case(layer, precision, backend.device).check("forward", "input_grad", "pooled")


def same(kernel):
    return {"kernel": (kernel, kernel), "padding": (kernel // 2,) * 4}


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("kernel", [3, 5, 7])
@on_cuda_kernels
def test_depthwise(backend, kernel, stride, precision):
    channels = {"float16": 4, "bfloat16": 72, "float32": 20}[precision]
    sizes = ((5, 7), (1, 1), (9, 35), (2, 8), (1, 17))
    layer = Layer(
        channels, channels, **same(kernel), stride=(stride,) * 2, groups=channels, sizes=sizes
    )
    Case(layer, precision, backend.device).check(*PASSES[:3])


SPECIAL = {
    "dilated depthwise": Layer(
        8, 8, dilation=(2, 3), padding=(3, 3, 2, 2), groups=8, sizes=((4, 53), (1, 2))
    ),
    "depthwise, uneven padding": Layer(
        8, 8, stride=(2, 2), padding=(0, 3, -1, 4), groups=8, sizes=MIXED
    ),
    "depthwise, many images": Layer(8, 8, groups=8, sizes=MANY),
    "stem of 1": Layer(1, 24, **same(5), sizes=MIXED),
    "stem of 2": Layer(2, 7, stride=(2, 2), sizes=MANY),
    "stem of 3": Layer(3, 64, **same(7), stride=(2, 2), sizes=MIXED),
    "stem of 4": Layer(4, 72, (4, 4), (4, 4), padding=(0, 3, 0, 3), channels_last=True),
    "groups of 4": Layer(12, 12, groups=3, channels_last=True),
    "groups of 24": Layer(48, 80, stride=(2, 1), groups=2, channels_last=True),
    "head": Layer(40, 3, sizes=MIXED),
    "head of 8": Layer(20, 8, stride=(2, 1), sizes=MIXED),
    "gradient of 6": Layer(6, 24, stride=(2, 2), sizes=MIXED),
    "stride and dilation with a factor": Layer(16, 16, (3, 4), (4, 6), (2, 4), (7, 7, 3, 3)),
    "stride past the images": Layer(16, 16, stride=(1 << 24, 1 << 20)),
    "widest gathered kernel": Layer(
        8, 16, (1, 127), padding=(63, 63, 0, 0), sizes=((1, 140), (2, 3))
    ),
    "wider kernel": Layer(2, 3, (129, 1), (2, 1), padding=(0, 0, 64, 64), sizes=((140, 1), (2, 3))),
}


@pytest.mark.parametrize("precision", ["bfloat16", "tf32", "float32"])
@pytest.mark.parametrize("name", SPECIAL)
@on_cuda_kernels
def test_special_layer(backend, name, precision):
    Case(SPECIAL[name], precision, backend.device).check()


ODD = {
    "RGB stem": replace(SPECIAL["stem of 3"], channels_last=True),
    "narrow RGB stem": Layer(3, 16, channels_last=True, sizes=MANY),
    "two tiles each way": replace(WIDE, inputs=67, outputs=70),
    "groups": Layer(26, 22, (3, 4), (2, 3), (1, 2), (4, 3, 1, 1), groups=2, channels_last=True),
    "stride past the kernel": Layer(9, 11, stride=(4, 5), channels_last=True, sizes=MIXED),
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ODD)
@on_cuda_kernels
def test_weights_read_by_element(backend, name, precision):
    Case(ODD[name], precision, backend.device).check("forward", "input_grad", "pooled")


def misalign_weight(case):
    """As in a flat buffer of all parameters."""
    weight = case.tensors[1]
    moved = weight.new_empty(weight.numel() + 1)[1:].as_strided(weight.shape, weight.stride())
    case.tensors[1] = moved.copy_(weight)
    return case


@pytest.mark.parametrize("copy", [0, 1])
@pytest.mark.parametrize("precision", ["float16", "float32"])
@on_cuda_kernels
def test_misaligned_weights(backend, precision, copy):
    with _backends.options(cuda_copy_weights=copy):
        for layer in STRIDED, SPECIAL["stem of 4"], ODD["groups"]:
            misalign_weight(Case(layer, precision, backend.device)).check(*PASSES[:2])


@pytest.mark.parametrize("precision", PRECISIONS)
@on_emulator
def test_channels_last_weights_are_copied_only_on_request(backend, precision):
    layers = *ODD.values(), replace(WIDE, outputs=67), SPECIAL["stem of 1"]
    cases = [Case(replace(layer, sizes=((2, 3),)), precision) for layer in layers]
    cases.append(misalign_weight(Case(replace(WIDE, sizes=((2, 3),)), precision)))

    def copies(case, name):
        return any("repack_filters" in kernel for kernel in case.kernels(name))

    with _backends.options(wgmma=1):
        assert not any(copies(case, name) for case in cases for name in PASSES)
    with _backends.options(cuda_copy_weights=1):
        assert copies(cases[0], "forward") and copies(cases[-1], "input_grad")


@pytest.mark.parametrize("precision", ["float16", "tf32", "float32"])
@on_emulator
def test_a_stems_input_gradient_has_its_own_kernel(backend, precision):
    (kernel,) = Case(ODD["narrow RGB stem"], precision).kernels("input_grad")
    assert kernel.startswith("few_outputs")


@pytest.mark.parametrize(
    "seed", [*range(40), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(40, 400))]
)
@on_cuda_kernels
def test_random_layer_on_random_card(backend, seed):
    rng = random.Random(1000 + seed)
    card = {
        "emulator_multiprocessors": rng.choice([1, 3, 132]),
        "emulator_shared_bytes": rng.choice([99, 163, 227]) << 10,
        "emulator_reversed": rng.randint(0, 1),
        "wgmma": backend.name == "emulator" and rng.randint(0, 1),
    }
    with _backends.options(**card):
        Case(random_layer(rng), list(PRECISIONS)[seed % 5], backend.device).check()


@pytest.mark.parametrize("name", ["3x3 stride 2", "stem"])
@on_cuda_kernels
def test_tf32_rounds_to_nearest_and_only_when_allowed(backend, name):
    value = 1 + 3 * 2.0**-12  # Truncated it is 1, and rounded 1 + 2^-10.
    for precision, factor in ("tf32", 1 + 2.0**-10), ("float32", value):
        case = Case(replace(LAYERS[name], sizes=((5, 7),)), precision, backend.device)
        for tensor in case.tensors:
            tensor.fill_(1)
        counts = [case.run(name) for name in PASSES[1:3]]
        case.tensors[3].fill_(value)
        for which, count in zip(PASSES[1:3], counts):
            assert_close(case.run(which), count.double() * factor, tolerance=0)


@pytest.mark.parametrize("name", ["3x3 stride 2", "stem", "depthwise", "channel multiplier"])
@on_emulator
def test_results_do_not_depend_on_the_order_of_threads(backend, name):
    case = Case(replace(LAYERS[name], sizes=MIXED), "tf32")
    for tensor in case.tensors:
        tensor.normal_()
    forwards = [case.run(which) for which in PASSES]
    with _backends.options(emulator_reversed=1):
        assert all(torch.equal(case.run(which), first) for which, first in zip(PASSES, forwards))


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (STRIDED, ["window_gemm", "window_gemm", "weight_gemm merge_splits"]),
        (SPECIAL["groups of 24"], ["window_gemm", "window_gemm", "weight_gemm merge_splits"]),
        (SPECIAL["stem of 4"], ["window_gemm", "few_outputs", "weight_gemm merge_splits"]),
        (LAYERS["depthwise"], ["depthwise", "depthwise", "depthwise_weight_grad merge_splits"]),
        (
            replace(STRIDED, channels_last=False),
            ["repack_filters window_gemm"] * 2 + ["weight_gemm merge_splits"],
        ),
    ],
    ids=["dense", "grouped", "stem", "depthwise", "channels first"],
)
@pytest.mark.parametrize("sizes", [((6, 6),), MANY], ids=["one", "many"])
@on_emulator
def test_launches(backend, sizes, layer, expected):
    """They do not depend on the images, and channels-last weights are read where they are."""
    case = Case(replace(layer, sizes=sizes), "bfloat16")
    names = [" ".join(kernel.split("<")[0] for kernel in case.kernels(name)) for name in PASSES[:3]]
    assert names == expected


@on_emulator
def test_strided_input_gradient_skips_the_taps_that_miss(backend):
    dense = Layer(64, 64, channels_last=True, sizes=((32, 16),))
    with _backends.options(cuda_tile=128064):
        full, strided = (
            Case(layer, "bfloat16").launches("input_grad")[0].global_bytes
            for layer in (dense, replace(dense, stride=(2, 2)))
        )
    assert strided < 0.35 * full


@pytest.mark.parametrize("name", ["3x3", "stem", "depthwise"])
@on_emulator
def test_pooling_allocates_no_feature_map(backend, name):
    layer = replace(LAYERS[name], sizes=((30, 30),), stride=(1, 1))
    case = Case(layer, "bfloat16")
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        case.run("pooled")
    largest = max(event.nbytes() for event in profile.kineto_results.events())
    assert 0 < largest < case.tensors[3].nbytes / 4


@pytest.mark.parametrize(
    ("outputs", "side", "multiprocessors", "kilobytes", "tile"),
    [
        (256, 64, 4, 227, "256, 128"),
        (256, 64, 4, 99, "128, 128"),
        (256, 16, 132, 227, "64, 64"),
        (64, 64, 4, 227, "256, 64"),
        (24, 64, 4, 227, "128, 32"),
    ],
)
@on_emulator
def test_tile_follows_the_layer_and_the_card(
    backend, outputs, side, multiprocessors, kilobytes, tile
):
    case = Case(Layer(256, outputs, channels_last=True, sizes=((side, side),)), "bfloat16")
    card = {"emulator_multiprocessors": multiprocessors, "emulator_shared_bytes": kilobytes << 10}
    with _backends.options(**card, emulator_last_blocks=1):
        assert f"Tiling<{tile}," in case.kernels("forward")[0]


def test_the_emulators_dry_run_names_the_launches_and_runs_none():
    case = Case(replace(WIDE, sizes=((30, 30),)), "bfloat16")
    with harness.emulated(emulator_multiprocessors=1), harness.recorded(traffic=False) as real:
        case.run("forward")
    with harness.dry_run(multiprocessors=1) as small:
        case.run("forward")
    with harness.dry_run() as large:
        case.run("forward")
    with harness.dry_run(), harness.recorded() as counted:
        case.run("forward")
    assert small == real and small[0].kernel != large[0].kernel
    assert counted[0].global_accesses == 0 < counted[0].blocks


@on_emulator
def test_wgmma_runs_only_on_request(backend):
    case = Case(replace(WIDE, sizes=((2, 2),)), "bfloat16")
    for wgmma in 0, 1:
        with _backends.options(wgmma=wgmma):
            assert ["WarpgroupCores" in case.kernels(name)[0] for name in PASSES[:2]] == [wgmma] * 2


@on_cuda_kernels
def test_unknown_tile_raises(backend):
    with (
        _backends.options(cuda_tile=7),
        pytest.raises(RuntimeError, match=r"no tile .* cuda_tile=7"),
    ):
        Case(STRIDED, "bfloat16", backend.device).run("forward")


def after_zeros(rows, tail, device):
    """`tail` after many rows of zeros, which on the CPU take no memory until they are touched."""
    shape = rows + len(tail), tail.shape[1]
    if device == "cpu":
        pages = mmap.mmap(-1, shape[0] * shape[1] * tail.itemsize, flags=mmap.MAP_PRIVATE)
        values = torch.frombuffer(pages, dtype=tail.dtype).view(shape)
    else:
        values = tail.new_zeros(shape)
    values[rows:] = tail
    return values


HUGE = {
    "dense": Layer(64, 64, channels_last=True),
    "stem": Layer(4, 64, channels_last=True),
    "few outputs": Layer(64, 8, channels_last=True),
    "depthwise": Layer(64, 64, groups=64),
    "direct": Layer(32, 64, groups=32),
}


@pytest.mark.parametrize("name", HUGE)
@on_hardware
def test_offsets_beyond_32_bits(backend, name):
    """A small image after 2^31 elements of zeros. The emulator runs only the last blocks."""
    layer = replace(HUGE[name], sizes=((3, 5),))
    small = Case(layer, "bfloat16", backend.device)
    huge = Case(layer, "bfloat16", backend.device)
    huge.sizes = huge.out_sizes = torch.tensor([(1 << 13, (1 << 12) + 1), (3, 5)])
    rows = int(huge.sizes[0].prod())
    input, weight, bias, grad = small.tensors
    huge.tensors = [
        after_zeros(rows, input, backend.device),
        weight,
        bias,
        after_zeros(rows, grad, backend.device),
    ]
    with _backends.options(emulator_last_blocks=4, emulator_multiprocessors=1 << 20):
        for which in PASSES[:2]:
            assert torch.equal(huge.run(which)[rows:], small.run(which))
    if backend.name == "cuda":
        assert torch.equal(huge.run("weight_grad"), small.run("weight_grad"))


@pytest.mark.parametrize("name", ["dense", "depthwise"])
@on_hardware
def test_weight_gradient_reads_beyond_32_bits(backend, name):
    """Negative padding leaves only the last rows of a huge image."""
    small = Case(
        replace(HUGE[name], padding=(1, 1, 0, 0), sizes=((6, 5),)), "bfloat16", backend.device
    )
    expected = small.run("weight_grad")
    above = 7 << 20
    small.layer = replace(small.layer, padding=(1, 1, -above, 0))
    small.sizes = torch.tensor([(above + 6, 5)])
    small.tensors[0] = after_zeros(above * 5, small.tensors[0], backend.device)
    assert torch.equal(small.run("weight_grad"), expected)
