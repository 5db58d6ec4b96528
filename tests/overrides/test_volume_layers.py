"""Pooling, resizing, padding, norms and losses on signals, images and volumes."""

import math

import pytest
import torch
import torch.nn.functional as F
from alone import check_alone
from idioms import check_idiom
from torch import nn
from volume_lines import (
    BEYOND_SIGNALS,
    EAGER_ONLY,
    ON_PACKED_VALUES,
    SIZES,
    WITH_KERNELS,
    check_line,
    check_one_graph,
    items,
)

from oracle import assert_close
from torchragged import RaggedBatch

each_rank = pytest.mark.parametrize("sides", [1, 2, 3])
LINES = WITH_KERNELS + ON_PACKED_VALUES


@pytest.mark.parametrize("line", WITH_KERNELS + BEYOND_SIGNALS)
def test_volumes_on_each_back_end(backend, line):
    check_line(line, device=backend.device)


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@each_rank
@pytest.mark.parametrize("line", LINES + EAGER_ONLY)
def test_every_rank(line, sides):
    check_line(line, sides)


@pytest.mark.parametrize("line", BEYOND_SIGNALS)
def test_images(line):
    check_line(line, 2)


@pytest.mark.parametrize(
    "sizes",
    [[(4, 5, 5), (7, 5, 5)], [(4, 4, 4)] * 4, [(5, 4, 6)]],
    ids=["clips", "four cubes of four", "one"],
)
@pytest.mark.parametrize("line", LINES + BEYOND_SIGNALS)
def test_where_sizes_agree(line, sizes):
    check_line(line, sizes=sizes)


@pytest.mark.slow
@pytest.mark.parametrize("sides", [1, 3])
@pytest.mark.parametrize("line", LINES)
def test_compiled_as_one_graph_for_any_sizes(line, sides):
    check_one_graph(line, sides)


def test_a_level_of_a_network_compiles_as_one_graph():
    check_one_graph("F.interpolate(F.max_pool3d(F.pad(x, (1,) * 6), 2), sides, mode=linear) + y")


def of_rank(sides, channels=4):
    return items([size[-sides:] for size in SIZES], channels)


def side_by_side(x):
    """All pixels of a batch as one dense signal."""
    return torch.cat([item.flatten(-x.image_sizes.shape[1]) for item in x], -1)[None]


@pytest.mark.parametrize("sizes", [[(1, 4, 6), (1, 5, 3)], [(3, 1, 1), (1, 1, 1), (1, 2, 9)]])
def test_sides_of_one(backend, sizes):
    def layers(x):
        return (
            F.max_pool3d(x, (1, 3, 3), (1, 2, 2), (0, 1, 1), return_indices=True),
            F.avg_pool3d(x, 1, 2),
            F.adaptive_avg_pool3d(x, (None, 2, 2)),
            F.interpolate(x, scale_factor=2, mode="trilinear", align_corners=True),
            F.pad(x, (1,) * 6, "replicate"),
            F.group_norm(x, 1),
            x.flip(2, 3),
        )

    check_alone(layers, items(sizes), device=backend.device)


def test_pooling_windows_and_features_gives_indices_too():
    check_idiom("F.max_pool1d(t, 2, return_indices=True), F.lp_pool1d(t, 2, 2)")
    check_idiom("F.max_pool2d(p.mT.reshape(-1, 4, 2, 2), (1, 2), return_indices=True)")


@each_rank
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_a_loss_spans_all_real_pixels(sides, reduction, dtype):
    weight = torch.tensor([0.5, 1, 2, 0.25])

    def losses(x, y, k):
        w, options = weight.to(x.dtype), {"reduction": reduction}
        return [
            F.cross_entropy(x, k, **options),
            F.cross_entropy(x, k, w, ignore_index=2, **options),
            F.cross_entropy(x, k, w, ignore_index=2, label_smoothing=0.2, **options),
            F.cross_entropy(x, y, **options),
            F.cross_entropy(x, y, w, label_smoothing=0.2, **options),
            F.nll_loss(-x.abs(), k, w, **options),
            F.binary_cross_entropy_with_logits(x, y, **options),
            F.poisson_nll_loss(x, y, **options),
            F.mse_loss(x, y, **options),
        ]

    x, y = of_rank(sides).to(dtype).requires_grad_(), of_rank(sides).sigmoid().to(dtype)
    k, dense = y.argmax(1), side_by_side(x).detach().double().requires_grad_()
    expected = losses(dense, side_by_side(y).double(), side_by_side(k))
    for actual, wanted in zip(losses(x, y, k), expected, strict=True):
        assert (actual.dtype, actual.shape) == (dtype, ())
        assert_close(actual, wanted)
        grads = torch.autograd.grad([actual, wanted], [x, dense])
        assert_close(side_by_side(grads[0]), grads[1])


@pytest.mark.parametrize("kind", [nn.BatchNorm3d, nn.SyncBatchNorm])
def test_batch_norm_spans_all_real_voxels(kind):
    x, ours, theirs = of_rank(3), kind(4).double(), nn.BatchNorm1d(4).double()
    assert_close(side_by_side(ours(x)), theirs(side_by_side(x)))
    assert_close(ours.running_var, theirs.running_var)


@each_rank
def test_instance_norm_tracks_the_mean_of_its_items_statistics(sides):
    x, layer = of_rank(sides), getattr(nn, f"InstanceNorm{sides}d")(4, 1e-5, 1.0, True, True)
    layer.double()(x)
    pairs = [torch.var_mean(item.flatten(1), 1) for item in x]
    for tracked, each in zip((layer.running_var, layer.running_mean), zip(*pairs)):
        assert_close(tracked, torch.stack(each).mean(0))
    check_alone(layer.eval(), x)


@each_rank
@pytest.mark.parametrize("inplace", [False, True])
def test_dropout_takes_whole_channels_of_each_item(sides, inplace):
    x = of_rank(sides, 64)
    given = x.clone()
    y = getattr(nn, f"Dropout{sides}d")(0.5, inplace)(given)
    factors = [(ours / item).flatten(1) for ours, item in zip(y, x)]
    kept = torch.stack([factor[:, 0] for factor in factors])
    assert all(factor.eq(factor[:, :1]).all() for factor in factors)
    assert kept.unique().tolist() == [0, 2] and len(kept.unique(dim=0)) == len(x)
    assert (y is given) == inplace


@each_rank
def test_autocast_gives_the_dense_dtypes(sides):
    def layers(x):
        pools = [f"{kind}_pool{sides}d" for kind in ("max", "avg", "adaptive_max", "adaptive_avg")]
        pooled = getattr(F, pools[0])(x, 1, return_indices=True)
        return [
            *[getattr(F, pool)(x, 2) for pool in pools],
            *[F.pad(x, (1, 1) * sides, mode) for mode in ("reflect", "replicate", "circular")],
            *[F.interpolate(x, 3, mode=mode) for mode in ("nearest", "area")],
            getattr(F, f"lp_pool{sides}d")(x, 2, 2),
            getattr(F, f"max_unpool{sides}d")(*pooled, 1),
            F.cross_entropy(x, x.argmax(1)),
            F.cross_entropy(x, x),
            F.prelu(x.float(), torch.ones(4)),
            x.softmax(1),
        ]

    x = of_rank(sides).bfloat16()
    with torch.autocast("cpu"):
        assert [y.dtype for y in layers(x)] == [y.dtype for y in layers(x[0][None])]


def _unpool(x, change=lambda indices: indices, **options):
    maxima, indices = F.max_pool3d(x, 1, return_indices=True)
    return F.max_unpool3d(maxima, change(indices), 1, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x: F.max_pool3d(x, (5, 2, 2)),
            RuntimeError,
            "1, which is 4x6x4 here, is too small",
        ),
        (lambda x: F.max_pool3d(x, 3, dilation=(1, 2, 1)), RuntimeError, "0, which is 5x4x7 here"),
        (lambda x: F.avg_pool3d(x, (5, 1, 1), 1, (2, 0, 0)), RuntimeError, "1, which is 4x6x4"),
        (lambda x: F.lp_pool3d(x, 2, (1, 1, 5)), RuntimeError, "1, which is 4x6x4"),
        (lambda x: F.max_pool1d(x.flatten(2), 100), RuntimeError, "1, which is 96 here"),
        (lambda x: F.interpolate(x, None, (0.22, 1, 1)), RuntimeError, "1, which is 4x6x4"),
        (lambda x: F.pad(x, (0,) * 5 + (4,), "reflect"), RuntimeError, "1 is 4x6x4; reflection"),
        (lambda x: F.pad(x, (0, x.shape[4] - 5), "circular"), NotImplementedError, "-1, for .* 1"),
        (lambda x: F.max_pool3d(x, (2, 2)), RuntimeError, "one value or three"),
        (lambda x: F.max_pool2d(x, 2), NotImplementedError, "not H and W"),
        (lambda x: F.interpolate(x, 2, mode="bilinear"), NotImplementedError, "5 dimensions"),
        (lambda x: F.lp_pool3d(x, 0, 2), ValueError, "must not be zero"),
        (lambda x: F.gaussian_nll_loss(x, x, x[..., 0]), NotImplementedError, "fewer dimensions"),
        (lambda x: _unpool(x, lambda k: k.clamp(min=96)), RuntimeError, "1 lies outside its 96"),
        (lambda x: _unpool(x, lambda k: k - 1), RuntimeError, "0 lies outside its 140"),
        (lambda x: _unpool(x, lambda k: k.int()), RuntimeError, "must be int64"),
        (lambda x: _unpool(x, lambda k: k.flip(0)), RuntimeError, "0 do not match"),
        (lambda x: _unpool(x, output_size=(5, 4, 7)), ValueError, "5x4x7 for .* 1 .* of 4x6x4"),
    ],
)
def test_mistakes_name_their_item(call, error, message):
    with pytest.raises(error, match=message):
        call(of_rank(3))


def test_a_scan_of_more_voxels_than_a_side_may_have():
    sizes = (2, 2, 2), (66, 512, 500)
    values = torch.ones(sum(map(math.prod, sizes)), 1, dtype=torch.bfloat16)
    values[8::2], values[-1] = -1, 5
    x = RaggedBatch.from_packed(values, sizes)
    assert F.instance_norm(x).values()[-3:, 0].tolist() == [1, -1, 5]
    assert F.adaptive_max_pool3d(x, 1, True)[1].flatten().tolist() == [0, len(values) - 9]
    assert F.dropout3d(x, 1.0).values()[-1] == 0
    assert x.flatten(2).flip(2).values()[8] == 5


@pytest.mark.slow
@pytest.mark.hardware
def test_offsets_beyond_31_bits(backend):
    if backend.name == "emulator":
        pytest.skip("would take hours")
    sizes = (64, 256, 256), (2, 2, 2)
    values = torch.ones(2**22 + 8, 512, dtype=torch.bfloat16, device=backend.device)
    values[-8:], values[-1] = 3, 11
    x = RaggedBatch.from_packed(values, sizes).requires_grad_()
    for layer, last, grad in [
        (lambda: F.max_pool3d(x, 2), 11, 11),
        (lambda: F.avg_pool3d(x, 2), 4, 0.5),
        (lambda: F.interpolate(x, scale_factor=0.5, mode="trilinear"), 4, 0.5),
        (lambda: F.interpolate(x, scale_factor=0.5, mode="nearest-exact"), 11, 11),
        (lambda: F.pad(x, (-1, 0) * 3), 11, 11),
    ]:
        y = layer()
        assert y.values()[[0, -1], -1].tolist() == [1, last]
        assert torch.autograd.grad(y, x, y.detach())[0].values()[-1, -1] == grad
