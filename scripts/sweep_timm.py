"""Prints a table of which of timm's convolutional families run on a RaggedBatch.

One small model of each family, in float64, with random weights. "Runs" means that the logits and
the input gradients of two images of different sizes are within 1e-8 of each image's alone.
"""

import sys
from pathlib import Path
from unittest import mock

import timm
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from alone import batch, check_alone
from zoo import enliven

MODELS = """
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
SIZES = [(96, 128), (160, 96)]


def verdict(name: str) -> str:
    torch.manual_seed(0)
    model = enliven(timm.create_model(name, num_classes=10), SIZES).double().requires_grad_(False)
    try:
        # Some norms call .float(), which would round both sides to float32.
        with mock.patch.object(torch.Tensor, "float", lambda x: x.double()):
            check_alone(lambda x: model(x), batch(SIZES, 3), tolerance=1e-8)
    except AssertionError:
        return "DIFFERS"
    except (RuntimeError, TypeError, AttributeError) as error:
        return "raises: " + str(error).split(". ")[0].splitlines()[0]
    return "runs"


if __name__ == "__main__":
    families = {
        name: family for family in timm.list_modules() for name in timm.list_models(module=family)
    }
    print("| family | model | result |\n|---|---|---|")
    for name in sys.argv[1:] or MODELS.split():
        print(f"| {families[name]} | `{name}` | {verdict(name)} |", flush=True)
