"""Public models with attention or products over pixels, small and unmodified."""

import pytest
import torch
import torch.nn.functional as F
from alone import batch, check_alone
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from zoo import enliven, never_alone

from oracle import assert_close
from torchragged._ops import sides

SIZES = [(64, 96), (96, 32)]
SMALL = [(12, 8), (8, 20)]


class Call(nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, x):
        return self.call(self.model, x)


class NonLocal(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Conv2d(3, 4, 1) for _ in range(3))
        self.out = nn.Sequential(nn.Conv2d(4, 3, 1), nn.BatchNorm2d(3))

    def forward(self, x):
        n = x.size(0)
        query = self.query(x).view(n, 4, -1).permute(0, 2, 1)
        key, value = (F.max_pool2d(f(x), 2).view(n, 4, -1) for f in (self.key, self.value))
        scores = torch.matmul(query, key)
        weights = F.softmax(scores, dim=-1) + scores / scores.size(-1)
        y = torch.matmul(weights, value.permute(0, 2, 1)).permute(0, 2, 1).contiguous()
        return x + self.out(y.view(n, 4, *x.size()[2:]))


class NetVLAD(nn.Module):
    """Written with every residual, as is usual, and not as a product."""

    def __init__(self):
        super().__init__()
        self.assign, self.centres = nn.Conv2d(3, 5, 1), nn.Parameter(torch.rand(5, 3))

    def forward(self, x):
        n, c = x.shape[:2]
        weights = F.softmax(self.assign(x).view(n, 5, -1), dim=1)
        points = x.view(n, c, -1)
        centres = self.centres.expand(points.size(-1), -1, -1).permute(1, 2, 0).unsqueeze(0)
        residuals = points.expand(5, -1, -1, -1).permute(1, 0, 2, 3) - centres
        residuals *= weights.unsqueeze(2)
        return F.normalize(F.normalize(residuals.sum(dim=-1), dim=2).view(n, -1), dim=1)


def timm_model(name, fused=None, **options):
    import timm

    model = timm.create_model(name, num_classes=10, **options)
    for module in model.modules():
        if fused is not None and hasattr(module, "fused_attn"):
            module.fused_attn = fused
    return model


def swin(fused, name="swin_tiny_patch4_window7_224"):
    sizes = {"embed_dim": 8, "depths": (2, 2), "num_heads": (2, 4)}
    return timm_model(name, fused, strict_img_size=False, **sizes)


def caformer():
    from timm.models import metaformer as parts

    return parts.MetaFormer(
        num_classes=10,
        depths=[1] * 4,
        dims=[8, 16, 64, 64],
        token_mixers=[parts.SepConv] * 2 + [parts.Attention] * 2,
        norm_layers=[parts.LayerNorm2dNoBias] * 2 + [parts.LayerNormNoBias] * 2,
    )


def torchvision_swin():
    from torchvision.models import SwinTransformer

    return SwinTransformer([4, 4], 8, [2, 2], [2, 4], [3, 3], num_classes=10)


def segformer(attention):
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    config = SegformerConfig(
        hidden_sizes=[8, 16, 16, 32],
        depths=[1] * 4,
        num_attention_heads=[1, 2, 2, 4],
        decoder_hidden_size=16,
        attn_implementation=attention,
    )
    return Call(SegformerForSemanticSegmentation(config), lambda model, x: model(x).logits)


def unet(explicit=False):
    from diffusers import UNet2DModel
    from diffusers.models.attention_processor import Attention, AttnProcessor

    model = UNet2DModel(
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )
    for module in model.modules():
        if explicit and isinstance(module, Attention):
            module.set_processor(AttnProcessor())
    return Call(model, lambda model, x: model(x, 7).sample)


def autoencoder():
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        block_out_channels=(8, 16),
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        norm_num_groups=4,
    )
    return Call(model, lambda model, x: (model(x).sample, model.encode(x).latent_dist.kl()))


PVT = {"depths": (1, 1, 1, 1), "embed_dims": (8, 16, 20, 32)}
MODELS = {
    "PVTv2": (lambda: timm_model("pvt_v2_b0", True, **PVT), SIZES),
    "PVTv2, explicit": (lambda: timm_model("pvt_v2_b0", False, **PVT), SIZES),
    "CAFormer": (caformer, SIZES),
    "Swin": (lambda: swin(False), SIZES),
    "Swin, fused": (lambda: swin(True), SIZES),
    "Swin V2": (lambda: swin(None, "swinv2_tiny_window8_256"), SIZES),
    "torchvision's Swin": (torchvision_swin, SIZES),
    "gcresnext": (lambda: timm_model("gcresnext26ts"), SIZES),
    "EfficientViT": (lambda: timm_model("efficientvit_b0"), SIZES),
    "EfficientViT, windows": (lambda: Call(timm_model("efficientvit_m0"), never_alone), SIZES),
    "Segformer": (lambda: segformer("sdpa"), SIZES),
    "Segformer, explicit": (lambda: segformer("eager"), SIZES),
    "UNet2DModel": (unet, SMALL),
    "UNet2DModel, explicit": (lambda: unet(True), SMALL),
    "AutoencoderKL": (autoencoder, SMALL),
    "non-local block": (NonLocal, SMALL),
    "NetVLAD": (NetVLAD, SMALL),
}


def built(name):
    build, sizes = MODELS[name]
    return enliven(build(), sizes), sizes


def keep_float64(monkeypatch):
    """Some layers ask for float32, which would round both sides."""
    monkeypatch.setattr(torch.Tensor, "float", lambda x: x.double())
    monkeypatch.setattr(torch, "float32", torch.float64)
    monkeypatch.setattr(sides, "takes", lambda _: False)  # It would take that float32 at its word.


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_match_each_image_alone(name, monkeypatch):
    model, sizes = built(name)
    keep_float64(monkeypatch)
    outputs = check_alone(model, batch(sizes, 3), tolerance=1e-9)
    first, second = (image.flatten()[:10] for image in outputs[0].detach())
    assert (first - second).abs().max() > 1e-6 * first.abs().max()


@pytest.mark.parametrize("name", ["PVTv2, explicit", "Swin", "UNet2DModel, explicit"])
def test_a_batch_of_one(name, monkeypatch):
    model, sizes = built(name)
    keep_float64(monkeypatch)
    check_alone(model, batch(sizes[:1], 3), tolerance=1e-9)


@pytest.mark.parametrize("name", ["PVTv2, explicit", "Swin", "Segformer", "UNet2DModel, explicit"])
def test_a_training_step_under_autocast(name):
    model, sizes = built(name)
    x = batch(sizes, 3, torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        actual, alone = model.train()(x), model(x[0][None])
    assert (actual.dtype, actual[0].shape) == (alone.dtype, alone[0].shape)
    actual.float().square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["non-local block", "PVTv2, explicit"])
def test_compiled_as_one_graph_for_any_sizes(name):
    torch.compiler.reset()
    model, sizes = built(name)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for own in (sizes, [(w + 32, h) for h, w in sizes * 2]):
        x = batch(own, 3, torch.float32)
        for actual, image in zip(compiled(x), x, strict=True):
            assert_close(actual, model(image[None])[0])
    assert counter.frame_count == 1
