import copy

import pytest
import torch
from alone import assert_gradients_close, batch, check_alone
from zoo import PHOTO_SIZES, build, enliven

from oracle import assert_close

TORCHVISION = """
    resnet18 resnext50_32x4d vgg11 densenet121 mobilenet_v2 mobilenet_v3_small efficientnet_b0
    regnet_y_400mf convnext_tiny shufflenet_v2_x0_5 squeezenet1_1 googlenet fcn_resnet50
    deeplabv3_mobilenet_v3_large lraspp_mobilenet_v3_large FeaturePyramidNetwork
"""
TIMM = """
    convnextv2_atto tf_efficientnet_b0 resnetv2_50d_gn test_nfnet nf_regnet_b0 hrnet_w18_small
    ghostnetv2_100 resnest14d
"""
MODELS = [
    *(f"torchvision/{name}" for name in TORCHVISION.split()),
    *(f"timm/{name}" for name in TIMM.split()),
    *(f"smp/{name}" for name in ("Unet", "FPN", "DeepLabV3Plus")),
]


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_match_each_image_alone(name):
    # These need multiples of 32, also for an image alone.
    sizes = [(32, 96), (64, 32)] if "smp" in name or "hrnet" in name else PHOTO_SIZES
    model = enliven(build(name), sizes)
    # In float64, since a float32 network's ReLUs do not all switch where the oracle's do.
    outputs = check_alone(model, batch(sizes, 3), tolerance=1e-9)
    first, second = (image.flatten()[:10] for image in outputs[0].detach())
    assert (first - second).abs().max() > 1e-6 * first.abs().max()


@pytest.mark.parametrize("name", ["torchvision/resnet18", "torchvision/mobilenet_v3_small"])
def test_float32_logits(backend, name):
    model, images = enliven(build(name)), batch([(33, 40), (20, 17)], 3, torch.float32)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual = model.to(backend.device)(images.to(backend.device))
        model.cpu().double()
        expected = torch.cat([model(image[None].double()) for image in images])
    assert_close(actual, expected)


@pytest.mark.parametrize("name", ["torchvision/resnet18", "timm/ghostnetv2_100"])
def test_training_mode_equals_a_dense_batch_of_equal_images(name):
    model = enliven(build(name)).double().train()
    for module in model.modules():
        if hasattr(module, "drop_rate"):
            module.drop_rate = 0
    twin, images = copy.deepcopy(model), batch([(64, 70)] * 3, 3)
    for network, input in ((model, images), (twin, images.to_padded())):
        network(input).square().sum().backward()
    grads = [[p.grad for p in network.parameters()] for network in (model, twin)]
    assert_gradients_close(*grads, 1e-9)
    for ours, theirs in zip(model.buffers(), twin.buffers()):
        assert_close(ours, theirs, 1e-9)
