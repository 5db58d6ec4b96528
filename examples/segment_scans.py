"""A MONAI training loop on whole scans of different sizes. It needs `pip install monai`."""

from typing import Any

import torch
from monai import transforms
from monai.data import Dataset, MetaTensor, decollate_batch
from monai.inferers import sliding_window_inference
from monai.losses import DiceLoss
from monai.metrics import DiceMetric
from monai.networks.nets import UNet
from torch.utils.data import DataLoader

import torchragged

KEYS = ["image", "label"]


def scans(count: int) -> list[dict[str, Any]]:
    """Noisy volumes with a bright ball, which is the label."""
    samples = []
    for _ in range(count):
        size = torch.randint(11, 25, (3,))
        places = torch.stack(torch.meshgrid(*map(torch.arange, size), indexing="ij"), -1)
        center, radius = size * (0.3 + 0.4 * torch.rand(3)), 3 + 2 * torch.rand(())
        label = ((places - center).norm(dim=-1) < radius).float()[None]
        image, affine = (
            100 * label + 30 * torch.randn_like(label),
            torch.diag(torch.tensor([-1.0, 1, 1, 1])),
        )
        samples.append({"image": MetaTensor(image, affine), "label": MetaTensor(label, affine)})
    return samples


def train(epochs: int = 8) -> float:
    """Returns the mean Dice score on fresh scans, measured on their own grids."""
    torch.manual_seed(0)
    prepare = transforms.Compose(
        [
            transforms.NormalizeIntensityd("image"),
            transforms.Flipd(KEYS, 0),
            transforms.DivisiblePadd(KEYS, 4),  # The U-Net halves twice, also for a scan alone.
        ]
    )
    collate, held_out = torchragged.Collate(spatial_dims=3), scans(6)
    training = DataLoader(Dataset(scans(24), prepare), 4, shuffle=True, collate_fn=collate)
    validation = DataLoader(Dataset(held_out, prepare), 3, collate_fn=collate)

    model = UNet(3, 1, 2, channels=(8, 16, 32), strides=(2, 2), num_res_units=1, norm="batch")
    criterion = DiceLoss(to_onehot_y=True, softmax=True)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for epoch in range(epochs):
        for batch in training:
            loss = criterion(model(batch["image"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}  loss {loss.item():.4f}")

    # MONAI lays its windows out for one size, so it runs for each scan in turn.
    infer = torchragged.per_image(sliding_window_inference)
    restore = transforms.Compose(
        [
            transforms.EnsureTyped("pred"),
            transforms.Invertd(["pred", "label"], prepare, orig_keys=KEYS),
            transforms.AsDiscreted(["pred", "label"], argmax=[True, False], to_onehot=2),
        ]
    )
    metric = DiceMetric(include_background=False)
    model.eval()
    with torch.no_grad():
        for batch in validation:
            batch["pred"] = infer(batch["image"], (16, 16, 16), 4, model)
            records = [restore(record) for record in decollate_batch(batch)]
            metric([own["pred"] for own in records], [own["label"] for own in records])
    assert records[-1]["pred"].shape[1:] == held_out[-1]["image"].shape[1:]
    dice = metric.aggregate().item()
    print(f"Dice {dice:.3f}")
    return dice


if __name__ == "__main__":
    train()
