"""Convolution of signals and volumes as users call it: layers, fused forms, `fuse` and compile."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from alone import check_alone
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode
from zoo import with_random_norms

import torchragged
from oracle import assert_close
from torchragged import RaggedBatch

SIZES = {1: [(9,), (4,), (14,)], 3: [(4, 5, 7), (3, 3, 3), (7, 6, 4)]}
each_rank = pytest.mark.parametrize("sides", SIZES)


def batch(sides, channels=4, sizes=None):
    items = [torch.randn(channels, *size).double() for size in sizes or SIZES[sides]]
    return (RaggedBatch.from_signals if sides == 1 else RaggedBatch.from_volumes)(items)


def of_rank(name, sides, module=nn):
    return getattr(module, f"{name}{sides}d")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Conv", {"padding": 1}),
        ("Conv", {"stride": 2, "groups": 2, "bias": False}),
        ("Conv", {"padding": "same", "dilation": 2}),
        ("Conv", {"padding": 1, "padding_mode": "replicate"}),
        ("ConvTranspose", {"stride": 2, "padding": 1, "output_padding": 1}),
        ("ConvTranspose", {"stride": 4, "dilation": 2, "groups": 2}),
    ],
)
@each_rank
def test_layer(backend, sides, name, options):
    check_alone(of_rank(name, sides)(4, 6, 3, **options), batch(sides), device=backend.device)


@each_rank
def test_output_size_undoes_a_stride(sides):
    down = of_rank("Conv", sides)(4, 5, 3, 2, 1).double().requires_grad_(False)
    up = of_rank("ConvTranspose", sides)(5, 4, 3, 2, 1).double().requires_grad_(False)
    check_alone(lambda x: x + up(down(x), output_size=x.shape), batch(sides))


def test_clips_whose_frames_were_channels():
    images = RaggedBatch.from_images([torch.randn(6, *size[1:]).double() for size in SIZES[3]])
    weight = torch.randn(5, 2, 2, 3, 3).double()
    check_alone(lambda x: F.conv3d(x.unflatten(1, (2, 3)), weight, padding=1).mean(2), images)


@each_rank
def test_an_item_smaller_than_the_kernel_is_named(sides):
    size = "4" if sides == 1 else "3x3x3"
    with pytest.raises(RuntimeError, match=f"conv{sides}d.* 1, which is {size} here, is too small"):
        of_rank("Conv", sides)(4, 4, 5 if sides == 1 else 4).double()(batch(sides))


def test_another_rank_is_refused():
    with pytest.raises(NotImplementedError, match=r"conv2d of anything but \[N, C, H, W\]"):
        nn.Conv2d(4, 4, 1).double()(batch(3))
    with pytest.raises(NotImplementedError, match=r"conv3d of anything but \[N, C, D, H, W\]"):
        nn.Conv3d(4, 4, 1).double()(batch(1))


@each_rank
def test_epilogue(backend, sides):
    fused = of_rank("Conv", sides, torchragged.nn)(4, 4, 3, padding=1, activation="silu")
    check_alone(fused, batch(sides), batch(sides), device=backend.device)


class Strip(nn.Module):
    """Adds a map and a strip of it, of which either is convolved."""

    def __init__(self, sides, convolves_strip, pooled):
        super().__init__()
        self.conv = of_rank("Conv", sides)(4, 4, 3, padding=1)
        self.pool = of_rank("AdaptiveAvgPool", sides)(1) if pooled else nn.Identity()
        self.convolves_strip = convolves_strip

    def forward(self, x):
        strip = x[:, :, :1]
        total = self.conv(strip) + x if self.convolves_strip else self.conv(x) + strip
        return self.pool(total.relu())


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("convolves_strip", [False, True])
@pytest.mark.parametrize("sides", [1, 2, 3])
def test_a_fused_sum_broadcasts_along_a_side(sides, convolves_strip, pooled):
    items = [torch.randn(4, *size[:sides]).double() for size in SIZES[3]]
    x = (RaggedBatch.from_signals, RaggedBatch.from_images, RaggedBatch.from_volumes)[sides - 1](
        items
    )
    model = Strip(sides, convolves_strip, pooled).double()
    fused = torchragged.fuse(model)
    assert fused.fused_0.activation == "relu"
    (output,) = check_alone(lambda x: fused(x), x)
    for actual, item in zip(output, items):
        assert_close(actual[None], model(item[None]))


def test_a_sum_that_broadcasts_compiles():
    fused = torchragged.fuse(Strip(3, convolves_strip=True, pooled=False).double())
    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(fused, backend=counter, fullgraph=True)
    check_alone(lambda x: fused(x), batch(3), run=lambda _: compiled)
    assert counter.frame_count == 1


@each_rank
def test_a_stack_of_items(sides):
    def each_pair_of_channels(x):
        pairs = x.reshape(-1, 2, *x.shape[2:])
        return of_rank("conv", sides, F)(pairs, weight, stride=2).reshape(x.shape[0], 6, -1)

    weight = torch.randn(3, 2, *[2] * sides).double()
    check_alone(each_pair_of_channels, batch(sides))


@each_rank
def test_masked_average(sides):
    x, mask = batch(sides), batch(sides, 1)[:, 0] > 0
    pool = of_rank("GlobalAvgPool", sides, torchragged.nn)(keepdim=True)
    (means,) = check_alone(pool, x, mask)
    assert means.shape == (3, 4, *[1] * sides)
    assert_close(means[2].flatten(), x[2][:, mask[2]].mean(1))


class Residual(nn.Module):
    def __init__(self, sides):
        super().__init__()
        conv, norm = of_rank("Conv", sides), of_rank("BatchNorm", sides)
        instance_norm = of_rank("InstanceNorm", sides)(4, affine=True)
        self.body = nn.Sequential(conv(4, 4, 3, padding=1), norm(4))
        self.middle = nn.Sequential(norm(4), instance_norm, nn.SiLU(), of_rank("Dropout", sides)())
        self.head = nn.Sequential(conv(4, 6, 2), nn.ReLU(), of_rank("AdaptiveAvgPool", sides)(1))

    def forward(self, x):
        return self.head(self.middle((self.body(x) + x).relu()))


class Branching(Residual):
    def forward(self, x):
        return super().forward(x) if isinstance(x, torch.Tensor) else None


@pytest.mark.parametrize("kind", [Residual, Branching])
@each_rank
def test_fuse(sides, kind):
    model, x = with_random_norms(kind(sides)).double(), batch(sides)
    fused = torchragged.fuse(model)
    fused.load_state_dict(model.state_dict())
    if kind is Residual:
        names = [type(layer).__name__ for layer in fused.children()]
        assert names[:3] == [f"Conv{sides}d", "InstanceNorm", f"PooledConv{sides}d"]
        fused = pickle.loads(pickle.dumps(fused))
    with torch.no_grad(), torch.profiler.profile() as profile:
        output = fused(x)
    assert any(event.name.endswith("d_avg_pool") for event in profile.events())
    for actual, item in zip(output, x):
        assert_close(actual[None], model(item[None]), 1e-9)
        assert_close(fused(item[None]), model(item[None]), 1e-9)


def test_a_folded_norm_is_not_applied_along_another_axis():
    """Without N, BatchNorm1d takes the length for its channels."""
    fused = torchragged.fuse(nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)))
    with pytest.raises(ValueError, match="expected 3D input"):
        fused(torch.randn(4, 4))


@each_rank
def test_compiled(sides):
    down = of_rank("Conv", sides, torchragged.nn)(4, 5, 3, 2, 1, activation="relu")
    model = nn.Sequential(down, of_rank("ConvTranspose", sides)(5, 2, 2, 2))
    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    check_alone(
        model, batch(sides), run=lambda f: torch.compile(f, backend=counter, fullgraph=True)
    )
    assert counter.frame_count == 1


@each_rank
def test_flops(sides):
    layer, x = of_rank("Conv", sides)(4, 6, 3, groups=2).double(), batch(sides)
    with FlopCounterMode(display=False) as ours:
        layer(x.requires_grad_()).sum().backward()
    with FlopCounterMode(display=False) as alone:
        for item in x.detach():
            layer(item[None].requires_grad_()).sum().backward()
    assert ours.get_total_flops() == alone.get_total_flops() > 0
