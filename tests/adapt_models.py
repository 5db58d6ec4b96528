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


def torchvision_swin():
    from torchvision.models import SwinTransformer

    return SwinTransformer([4, 4], 8, [2, 2], [2, 2], [4, 4], num_classes=3)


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
    """With a narrow backbone and narrow heads, and otherwise as torchvision builds it."""
    from torchvision.models import detection
    from torchvision.models.detection import faster_rcnn, mask_rcnn
    from torchvision.models.detection.backbone_utils import BackboneWithFPN
    from torchvision.ops.feature_pyramid_network import LastLevelP6P7

    two_stage, width = name.endswith("RCNN"), 64 if name == "FCOS" else 16
    layers = [torch.nn.Conv2d(3, width, 7, 4 if two_stage else 8, 3)]
    for _ in range(3 if two_stage else 2):
        layers += [torch.nn.ReLU(), torch.nn.Conv2d(width, width, 3, 2, 1)]
    levels = {str(place): str(place // 2) for place in range(0, len(layers), 2)}
    extra = None if two_stage else LastLevelP6P7(width, width)
    body = torch.nn.Sequential(*layers)
    backbone = BackboneWithFPN(body, levels, [width] * len(levels), width, extra)
    options = {"min_size": 64, "max_size": 128}
    if two_stage:
        options |= {f"rpn_post_nms_top_n_{mode}": 6 for mode in ("train", "test")}
        options |= {
            "box_head": faster_rcnn.TwoMLPHead(width * 49, 16),
            "box_predictor": faster_rcnn.FastRCNNPredictor(16, 3),
            "box_detections_per_img": 4,
            # Every candidate is sampled, so that the losses do not depend on the random state.
            "rpn_batch_size_per_image": 100_000,
        }
    else:
        options |= {"num_classes": 3, "score_thresh": 0.0, "topk_candidates": 20}
    if name == "MaskRCNN":
        options["mask_head"] = mask_rcnn.MaskRCNNHeads(width, [8], 1)
        options["mask_predictor"] = mask_rcnn.MaskRCNNPredictor(8, 8, 3)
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
