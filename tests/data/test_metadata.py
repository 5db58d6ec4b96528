"""MONAI's MetaTensors through collate and decollate."""

import io

import pytest
import torch
from torch.utils.data import DataLoader

import torchragged
from oracle import assert_close

monai = pytest.importorskip("monai")
T, MetaTensor = monai.transforms, monai.data.MetaTensor

SIZES = [(6, 5, 4), (4, 7, 5)]


def scans():
    return [
        {
            "image": MetaTensor(
                torch.rand(1, *size),
                affine=torch.diag(torch.tensor([k + 1.0, -1, 1, 1])),
                meta={"name": f"scan {k}"},
            ),
            "label": torch.rand(1, *size) > 0.5,
        }
        for k, size in enumerate(SIZES)
    ]


def transform():
    return T.Compose([T.Flipd("image", 0), T.BorderPadd("image", 1), T.Rotate90d("image")])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("decollate", [torchragged.decollate, monai.data.decollate_batch])
def test_a_transform_can_be_inverted(workers, decollate):
    raw, forward = scans(), transform()
    samples = [forward(scan) for scan in raw]
    collate = torchragged.Collate(spatial_dims=3)
    (batch,) = DataLoader(samples, 2, collate_fn=collate, num_workers=workers)
    batch["image"] = batch["image"].to("cpu", torch.float64).float()
    for _ in range(2):  # Inverting uses up neither the batch's record nor the sample's.
        for record, scan in zip(decollate(batch), raw, strict=True):
            assert type(record["label"]) is torch.Tensor
            restored = forward.inverse(record)["image"]
            assert torch.equal(restored, scan["image"])
            assert_close(restored.affine, scan["image"].affine)
            assert restored.meta["name"] == scan["image"].meta["name"]
    assert len(samples[0]["image"].applied_operations) == 3


def test_a_prediction_can_be_inverted():
    raw, forward = scans(), transform()
    batch = torchragged.Collate(spatial_dims=3)([forward(scan) for scan in raw])
    records = torchragged.decollate({**batch, "pred": batch["image"] * 2})
    invert = T.Invertd("pred", forward, orig_keys="image")
    for record, scan in zip(records, raw, strict=True):
        assert torch.equal(invert(record)["pred"], scan["image"] * 2)


def test_stacked_crops_keep_their_own_metadata():
    crop = T.RandSpatialCropSamplesd(["image", "label"], 3, num_samples=2)
    samples = [crop(scan) for scan in scans()]
    batch = torchragged.Collate(spatial_dims=3, join_lists=True, stacked="image")(samples)
    for record, sample in zip(torchragged.decollate(batch), samples[0] + samples[1], strict=True):
        for key in ("image", "label"):
            assert torch.equal(record[key].affine, sample[key].affine)


def test_a_saved_batch_still_loads_with_weights_only():
    batch, file = torchragged.Collate(spatial_dims=3)(scans())["image"], io.BytesIO()
    torch.save(batch, file)
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=True).values(), batch.values())
