"""Prints tables of which of timm's families run on a RaggedBatch.

One small model of each family, in float64, with random weights. "Runs" means that the logits and
the input gradients of two images of different sizes are within 1e-8 of each image's alone.
"""

import re
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import timm
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from alone import batch, check_alone
from zoo import enliven, never_alone

CONVOLUTIONAL = """
    repvgg_a0 gernet_s mobileone_s0 resnet26t eca_resnext26ts gcresnext26ts
    regnetz_b16 convmixer_1024_20_ks9_p14 convnext_atto convnextv2_atto cs3darknet_focus_s
    cspresnet50 densenet121 dla46_c dpn68 efficientnet_lite0 tf_efficientnetv2_b0 mixnet_s
    efficientnet_cc_b0_4e fasternet_t0 focalnet_tiny_srf ghostnet_050 ghostnetv2_100
    hardcorenas_a hgnetv2_b0 hrnet_w18_small inception_next_atto inception_resnet_v2 inception_v3
    inception_v4 mambaout_femto poolformer_s12 convformer_s18 mobilenetv3_small_050
    mobilenetv4_conv_small_035 nasnetalarge nf_regnet_b0 dm_nfnet_f0 pnasnet5large rdnet_tiny
    regnety_002 repghostnet_050 repvit_m0_9 res2net50_48w_2s resnest14d resnet10t ecaresnet26t
    resnetblur18 resnetv2_50d_gn resnetv2_50d_evos resnetv2_50d_frn resnetv2_50x1_bit rexnet_100
    selecsls42 legacy_seresnet18 skresnet18 starnet_s050 tresnet_m vgg11 ese_vovnet19b_slim_dw
    legacy_xception xception41 cspnext_tiny lcnetv2_small fastvit_t8
"""
ATTENTION = """
    caformer_s18 cpubone_nano crossvit_9_240 csatv2 davit_tiny deit_tiny_distilled_patch16_224
    edgenext_xx_small efficientvim_m1 efficientvit_b0 efficientvit_m0 emo_1m emo2_1m
    eva02_tiny_patch14_224 fastvit_sa12 iformer_t lambda_resnet26t lowformer_b0
    maxvit_pico_rw_256 mobilenetv4_hybrid_medium mobilevit_xxs mobilevitv2_050 mvitv2_tiny
    naflexvit_base_patch16_gap nextvit_small pvt_v2_b0 sam2_hiera_tiny samvit_base_patch16
    shvit_s1 swiftformer_xs swin_tiny_patch4_window7_224 swinv2_tiny_window8_256
    swinv2_cr_tiny_ns_224 tiny_vit_5m_224 tinynext_t twins_pcpvt_small twins_svt_small
    vit_tiny_patch16_224 vit_tiny_r_s16_p8_224 vit_small_patch14_reg4_dinov2 xcit_nano_12_p16_224
"""
SIZES = [(96, 128), (160, 96)]
# What timm needs to take more than one size, also for an image alone.
OPTIONS: dict[str, dict[str, Any]] = {
    "deit": {"dynamic_img_size": True},
    "eva": {"dynamic_img_size": True, "dynamic_img_pad": True},
    "maxvit": {"img_size": 32},
    "naflexvit": {"depth": 2},
    "samvit": {"depth": 3},
    "swin": {"strict_img_size": False},
    "vit_": {"dynamic_img_size": True, "dynamic_img_pad": True},
}


def options_of(name: str) -> dict[str, Any]:
    return next((options for start, options in OPTIONS.items() if name.startswith(start)), {})


def verdict(name: str) -> str:
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=10, **options_of(name))
    model = enliven(model, SIZES).double().requires_grad_(False)
    try:
        # Some layers call .float(), which would round both sides to float32.
        with mock.patch.object(torch.Tensor, "float", lambda x: x.double()):
            check_alone(lambda x: never_alone(model, x), batch(SIZES, 3), tolerance=1e-8)
    except AssertionError:
        return "DIFFERS"
    except (RuntimeError, TypeError, AttributeError) as error:
        return "raises: " + re.split(r"\. | - |\n", str(error))[0]
    return "runs"


def print_table(names: list[str]) -> None:
    families = {
        name: family for family in timm.list_modules() for name in timm.list_models(module=family)
    }
    print("| Family | Model | Result |\n|---|---|---|")
    for name in sorted(names, key=lambda name: (families[name], name)):
        print(f"| {families[name]} | `{name}` | {verdict(name)} |", flush=True)
    print()


if __name__ == "__main__":
    for names in [sys.argv[1:]] if sys.argv[1:] else [CONVOLUTIONAL.split(), ATTENTION.split()]:
        print_table(names)
