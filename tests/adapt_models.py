"""Tiny versions of public models that use sizes as real ints, and each one's inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

SIZES = [(32, 48), (64, 32), (48, 80), (32, 32)]


@dataclass
class Case:
    build: Callable
    sizes: list = field(default_factory=lambda: SIZES)
    channels: int = 3
    split: Callable = lambda count: {}
    shared: dict = field(default_factory=dict)


def timm_model(name, **options):
    import timm

    return timm.create_model(name, num_classes=5, **options)


def from_transformers(name, config, **options):
    import transformers

    return getattr(transformers, name)(getattr(transformers, config)(**options))


_BLOCKS = {"embed_dim": 24, "depth": 2, "num_heads": 2}
_LAYERS = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def depth_anything():
    import transformers

    backbone = transformers.Dinov2Config(
        **_LAYERS | {"num_hidden_layers": 4},
        patch_size=8,
        image_size=32,
        out_indices=[1, 2, 3, 4],
        reshape_hidden_states=False,
    )
    return from_transformers(
        "DepthAnythingForDepthEstimation",
        "DepthAnythingConfig",
        backbone_config=backbone,
        patch_size=8,
        reassemble_hidden_size=24,
        neck_hidden_sizes=[8, 8, 16, 16],
        fusion_hidden_size=8,
        head_hidden_size=8,
        initializer_range=0.2,
    )


def detr():
    import transformers

    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"]
    )
    sides = ("encoder", "decoder")
    options = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    return from_transformers(
        "DetrForObjectDetection",
        "DetrConfig",
        backbone_config=backbone,
        d_model=16,
        num_queries=5,
        **{f"{side}_{name}": value for side in sides for name, value in options.items()},
    )


def conditional_unet():
    import diffusers

    return diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=12,
        attention_head_dim=2,
    )


def pixart():
    import diffusers

    return diffusers.PixArtTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        num_layers=2,
        cross_attention_dim=24,
        caption_channels=12,
        sample_size=8,
        use_additional_conditions=False,
    )


def prompts(count):
    return {
        "timestep": torch.randint(1000, (count,)),
        "encoder_hidden_states": torch.randn(count, 7, 12, dtype=torch.float64),
    }


MODELS = {
    "ViT": Case(
        lambda: timm_model("vit_tiny_patch16_224", img_size=32, dynamic_img_size=True, **_BLOCKS)
    ),
    "EVA-02": Case(
        lambda: timm_model(
            "eva02_tiny_patch14_224", img_size=32, patch_size=8, dynamic_img_size=True, **_BLOCKS
        )
    ),
    "NaFlexViT": Case(lambda: timm_model("naflexvit_base_patch16_gap", **_BLOCKS)),
    "MobileViT": Case(lambda: timm_model("mobilevit_xxs"), [(64, 96), (96, 64), (80, 112)]),
    "DINOv2": Case(
        lambda: from_transformers(
            "Dinov2Model", "Dinov2Config", patch_size=8, image_size=32, **_LAYERS
        )
    ),
    "DINOv3": Case(
        lambda: from_transformers(
            "DINOv3ViTModel",
            "DINOv3ViTConfig",
            patch_size=8,
            intermediate_size=48,
            num_register_tokens=2,
            **_LAYERS,
        )
    ),
    "SigLIP": Case(
        lambda: from_transformers(
            "SiglipVisionModel",
            "SiglipVisionConfig",
            patch_size=8,
            image_size=32,
            intermediate_size=48,
            **_LAYERS,
        ),
        shared={"interpolate_pos_encoding": True},
    ),
    "Swin": Case(
        lambda: from_transformers(
            "SwinModel", "SwinConfig", embed_dim=12, depths=[2, 2], num_heads=[2, 2], window_size=4
        ),
        [(44, 60), (64, 48), (50, 81), (48, 48)],
    ),
    "Depth Anything": Case(depth_anything),
    "DETR": Case(detr),
    "UNet2DConditionModel": Case(conditional_unet, [(8, 12), (9, 7), (16, 8)], 4, prompts),
    "PixArt": Case(pixart, [(8, 12), (8, 8), (16, 10)], 4, prompts),
}


def detector(name):
    """With a small backbone, and otherwise as torchvision builds it."""
    from torchvision.models import detection, resnet18
    from torchvision.models.detection.backbone_utils import _resnet_fpn_extractor
    from torchvision.ops.feature_pyramid_network import LastLevelP6P7
    from torchvision.ops.misc import FrozenBatchNorm2d

    options = {"num_classes": 3, "min_size": 64, "max_size": 128}
    body = resnet18(norm_layer=FrozenBatchNorm2d)
    if name.endswith("RCNN"):
        backbone = _resnet_fpn_extractor(body, 3)
        options |= {"box_detections_per_img": 4, "box_batch_size_per_image": 1000}
        options |= {f"rpn_post_nms_top_n_{mode}": 6 for mode in ("train", "test")}
        # Every candidate is sampled, so that the losses do not depend on the random state.
        options |= {"rpn_batch_size_per_image": 100_000}
    else:
        backbone = _resnet_fpn_extractor(body, 3, [2, 3, 4], LastLevelP6P7(256, 256))
        options |= {"score_thresh": 0.0, "topk_candidates": 20}
    return getattr(detection, name)(backbone, **options)


def targets_for(images):
    targets = []
    for count, image in enumerate(images, 1):
        height, width = image.shape[1:]
        corners = torch.cat([torch.rand(count, 2) * 0.3, 0.6 + torch.rand(count, 2) * 0.4], 1)
        targets.append(
            {
                "boxes": (corners * torch.tensor([width, height] * 2)).to(image.dtype),
                "labels": torch.randint(1, 3, (count,)),
                "masks": torch.randint(2, (count, height, width), dtype=torch.uint8),
            }
        )
    return targets
