"""Trains a small U-Net to find discs in images of different sizes, against ragged masks."""

import torch
import torch.nn.functional as F
from torch import nn

from torchragged import RaggedBatch


def block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
        nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )


class UNet(nn.Module):
    """Plain PyTorch: nothing here knows of ragged batches. It takes any size from 8x8."""

    def __init__(self, in_channels: int = 3, classes: int = 2, width: int = 16) -> None:
        super().__init__()
        widths = [width, 2 * width, 4 * width, 8 * width]
        self.stem = block(in_channels, width)
        self.down = nn.ModuleList(block(thin, 2 * thin) for thin in widths[:-1])
        self.up = nn.ModuleList(block(3 * thin, thin) for thin in reversed(widths[:-1]))
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, skips = self.stem(x), []
        for down in self.down:
            skips.append(x)
            x = down(F.max_pool2d(x, 2))
        for up in self.up:
            skip = skips.pop()
            x = F.interpolate(x, size=skip.shape[-2:], mode="bilinear")
            x = up(torch.cat([skip, x], 1))
        return self.head(x)


def noisy_disc() -> tuple[torch.Tensor, torch.Tensor]:
    height, width = torch.randint(16, 56, (2,)).tolist()
    y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    distance = torch.hypot(y - torch.rand(1) * height, x - torch.rand(1) * width)
    mask = (distance < min(height, width) / 3).long()
    return mask + torch.randn(3, height, width), mask


def train(steps: int = 60) -> list[float]:
    torch.manual_seed(0)
    model, losses = UNet(width=8), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(steps):
        images, masks = zip(*[noisy_disc() for _ in range(8)])
        logits = model(RaggedBatch.from_images(images))
        loss = F.cross_entropy(logits, RaggedBatch.from_images(masks))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 10 == 0 or step == steps - 1:
            print(f"step {step:3}  loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    train()
