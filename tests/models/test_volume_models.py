"""Unmodified networks and losses for scans, clips and signals, against each item alone."""

import copy
import math

import pytest
import torch
from alone import assert_gradients_close, check_alone
from monai import losses
from monai.networks import nets
from torchvision.models import video
from volume_lines import items

from oracle import assert_close

_MULTIPLES = (2, 1, 3), (1, 3, 2)
slow = pytest.mark.slow


def _dynunet(sides):
    return nets.DynUNet(sides, 1, 3, [3] * 3, [1, 2, 2], [2, 2], [4, 8, 8], res_block=True)


# Each takes the number of sides. Then come its channels, and what its sides are multiples of.
NETWORKS = {
    "UNet": (lambda d: nets.UNet(d, 1, 3, (4, 8, 8), (2, 2), num_res_units=2), 1, 4),
    "SegResNet": (lambda d: nets.SegResNet(d, dropout_prob=0.1), 1, 8),
    "SegResNetDS": (lambda d: nets.SegResNetDS(d, 4, blocks_down=(1, 1, 1)), 1, 4),
    "DynUNet": (_dynunet, 1, 4),
    "DenseNet": (lambda d: nets.DenseNet(d, 1, 3, 8, 4, (2, 2)), 1, 9),
    "AttentionUnet": (lambda d: nets.AttentionUnet(d, 1, 2, (4, 8, 8), (2, 2)), 1, 4),
    "HighResNet": (lambda d: nets.HighResNet(d), 1, 3),
    "resnet10": (lambda d: nets.resnet10(spatial_dims=d, widen_factor=0.125), 3, 9),
    "r3d_18": (lambda _: video.r3d_18(), 3, 5),
    "DenseNet121": (lambda d: nets.DenseNet121(d, 1, 3), 1, 30),
    "VNet": (nets.VNet, 1, 16),
    "mc3_18": (lambda _: video.mc3_18(), 3, 5),
    "r2plus1d_18": (lambda _: video.r2plus1d_18(), 3, 5),
}
_LONG = "DenseNet121", "VNet", "mc3_18", "r2plus1d_18"
_FOR_SIGNALS_TOO = "UNet", "SegResNetDS", "DynUNet", "DenseNet", "AttentionUnet", "resnet10"


@pytest.mark.parametrize(
    ("name", "sides"),
    [pytest.param(name, 3, marks=slow if name in _LONG else ()) for name in NETWORKS]
    + [(name, 1) for name in _FOR_SIGNALS_TOO],
)
def test_outputs_and_gradients_match_each_item_alone(name, sides):
    build, channels, unit = NETWORKS[name]
    multiples = _MULTIPLES if unit < 16 else ((1, 1, 2), (2, 1, 1))
    sizes = [[unit * multiple for multiple in size[-sides:]] for size in multiples]
    (output,) = check_alone(build(sides).eval(), items(sizes, channels), tolerance=1e-9)
    first, second = (item.flatten()[:10] for item in output.detach())
    assert (first - second).abs().max() > 1e-9 * first.abs().max()


@pytest.mark.parametrize("name", ["DenseNet", "AttentionUnet"])
def test_training_mode_equals_a_dense_batch_of_equal_volumes(name):
    model = NETWORKS[name][0](3).double().train()
    twin, volumes = copy.deepcopy(model), items([(12, 16, 20)] * 3, 1)
    for network, input in (model, volumes), (twin, volumes.to_padded()):
        network(input).square().sum().backward()
    grads = [[p.grad for p in network.parameters()] for network in (model, twin)]
    assert_gradients_close(*grads, 1e-9)
    for ours, theirs in zip(model.buffers(), twin.buffers()):
        assert_close(ours, theirs, 1e-9)


_CLASSES = {"to_onehot_y": True, "softmax": True}
DICE, FOCAL = losses.DiceLoss(**_CLASSES), losses.FocalLoss(to_onehot_y=True)
BENDING = losses.BendingEnergyLoss(reduction="sum")


def _cross_entropy(scores, labels):
    return torch.nn.functional.cross_entropy(scores, labels[:, 0].long())


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("loss", "by_item", "by_voxel"),
    [
        (DICE, DICE, None),
        (FOCAL, None, FOCAL),
        (losses.DiceCELoss(**_CLASSES), DICE, _cross_entropy),
        (losses.DiceFocalLoss(**_CLASSES), DICE, FOCAL),
        (*[losses.GeneralizedDiceLoss(**_CLASSES, include_background=False)] * 2, None),
        (*[losses.TverskyLoss(**_CLASSES, alpha=0.3)] * 2, None),
        (lambda x, _: BENDING(x) / len(x), lambda x, _: BENDING(x), None),
    ],
    ids=["Dice", "focal", "Dice and CE", "Dice and focal", "generalized", "Tversky", "bending"],
)
def test_a_loss_is_a_mean_over_items_or_over_voxels(loss, by_item, by_voxel, dtype):
    sizes = (5, 6, 7), (9, 5, 5), (6, 8, 11)
    x = items(sizes, 3, dtype).requires_grad_()
    labels = items(sizes, 3).argmax(1, keepdim=True).to(dtype)
    alone, expected = [item.detach().double().requires_grad_() for item in x], 0
    for item, own, size in zip(alone, labels, sizes):
        share = math.prod(size) / sum(map(math.prod, sizes))
        for term, weight in (by_item, 1 / len(sizes)), (by_voxel, share):
            expected += 0 if term is None else weight * term(item[None], own[None].double())
    actual = loss(x, labels)
    # Some of these losses compute in float32 whatever they are given.
    assert_close(actual, expected, 1e-5)
    grads = torch.autograd.grad([actual, expected], [x, *alone])
    for got, wanted in zip(grads[0], grads[1:], strict=True):
        assert_close(got, wanted, 1e-5)
