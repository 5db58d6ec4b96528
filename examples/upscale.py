"""Trains a 2x upscaler on images of different sizes, against ragged targets."""

import torch
import torch.nn.functional as F
from torch import nn

from torchragged import RaggedBatch


def smooth_image() -> torch.Tensor:
    height, width = (2 * torch.randint(12, 40, (2,))).tolist()
    coarse = torch.rand(1, 3, height // 8, width // 8)
    return F.interpolate(coarse, (height, width), mode="bicubic")[0].clamp(0, 1)


def train(steps: int = 200) -> list[float]:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.Conv2d(3, 3, 3, padding="same"),
        nn.Sigmoid(),
    )
    optimizer, losses = torch.optim.Adam(model.parameters(), 3e-2), []
    for step in range(steps):
        targets = RaggedBatch.from_images([smooth_image() for _ in range(8)])
        loss = F.mse_loss(model(F.avg_pool2d(targets, 2)), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 40 == 0 or step == steps - 1:
            print(f"step {step:3}  loss {losses[-1]:.5f}")
    return losses


if __name__ == "__main__":
    train()
