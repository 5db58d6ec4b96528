"""Public models, each against its images alone, and how much of them runs packed."""

import pytest
import torch

from adapt_models import MODELS, detector, targets_for, torchvision_swin
from adapting import assert_as_alone, batch, packed
from benchmarks.adapt import op_calls, packed_share
from oracle import assert_close
from torchragged import RaggedBatch, adapt

slow = pytest.mark.slow
DETECTORS = ["FasterRCNN", "MaskRCNN", "RetinaNet", "FCOS"]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=slow) if n == "MobileViT" else n for n in MODELS]
)
def test_a_model_matches_its_images_alone(name):
    case = MODELS[name]
    model = case.build().double().eval()
    adapted = adapt(model, split=list(case.split(1)))
    last = case.sizes[-1]  # The trained size, where there is one.
    for sizes in (case.sizes[:-1], case.sizes, [last] * 2, [last]):
        x, split = batch(sizes, case.channels), case.split(len(sizes))
        assert_as_alone(adapted, model, x, split, 1e-9, **case.shared)
    x, split = batch(case.sizes, case.channels), case.split(len(case.sizes))
    assert packed_share(adapted, x, **split, **case.shared) >= 0.9


def test_attention_that_is_written_as_a_function_has_its_projections_packed():
    model = torchvision_swin().double().eval()
    adapted = adapt(model)
    assert_as_alone(adapted, model, batch([(40, 52), (64, 33), (12, 28)]), tolerance=1e-9)
    assert "features.1.1.attn.linear()" in packed(adapted)


def test_transformers_collects_hidden_states_for_each_image():
    model = MODELS["DINOv2"].build().double().eval()
    adapted, x = adapt(model), batch(MODELS["DINOv2"].sizes)
    adapted(x)
    assert len(adapted(x, output_hidden_states=True).hidden_states) == 3
    assert_as_alone(adapted, model, x, output_hidden_states=True)
    assert packed_share(adapted, x, output_hidden_states=True) >= 0.9


def test_a_vit_trains_with_its_own_checkpointing():
    model = MODELS["ViT"].build().double().train()
    model.set_grad_checkpointing()
    adapted = adapt(model)
    assert_as_alone(adapted, model, batch(MODELS["ViT"].sizes))
    assert packed(adapted) >= {"blocks.0", "blocks.1"}


def test_a_vit_makes_few_more_calls_than_a_dense_batch():
    import timm

    options = {"embed_dim": 8, "num_heads": 2, "img_size": 32, "dynamic_img_size": True}
    model = timm.create_model("vit_tiny_patch16_224", **options).eval()
    x = batch([(16 * (1 + k % 4), 16 * (1 + k // 4)) for k in range(32)], dtype=torch.float32)
    adapted = adapt(model)
    with torch.no_grad():
        adapted(x)
        assert op_calls(adapted, x) <= 4 * op_calls(model, torch.randn(32, 3, 48, 64))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", DETECTORS)
def test_a_detector_matches_its_images_alone(name, training):
    model = detector(name).double().train(training)
    images = [torch.rand(3, *size).double() for size in [(40, 60), (64, 50), (30, 70)]]
    x, split = RaggedBatch.from_images(images), {"targets": targets_for(images)} if training else {}
    adapted = adapt(model, split="targets")
    result = assert_as_alone(adapted, model, x, split, 1e-9)
    assert training or all(len(found["boxes"]) for found in result)
    assert packed_share(adapted, x, **split) >= 0.9
    from_list = adapted(images, **split)
    for ours, theirs in zip(
        *[r.values() if training else r[1].values() for r in (from_list, result)]
    ):
        assert_close(ours, theirs, 1e-9)


@slow
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("Dinov2Model", "facebook/dinov2-small"),
        ("DetrForObjectDetection", "facebook/detr-resnet-50"),
    ],
)
def test_real_weights_on_photos(kind, name):
    import skimage.data
    import transformers

    model = getattr(transformers, kind).from_pretrained(name).double().eval()
    photos = [skimage.data.chelsea(), skimage.data.coffee(), skimage.data.astronaut()]
    images = [torch.from_numpy(photo[::4, ::4].copy()).permute(2, 0, 1) for photo in photos]
    x = RaggedBatch.from_images([(image.double() / 255 - 0.45) / 0.225 for image in images])
    adapted = adapt(model)
    assert_as_alone(adapted, model, x, tolerance=1e-9)
    assert packed_share(adapted, x) >= 0.9
