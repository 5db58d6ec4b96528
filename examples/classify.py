"""Trains an ordinary classifier on images of different sizes. Only `collate_fn` changes."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import torchragged


def striped_images(count: int) -> list[tuple[torch.Tensor, int]]:
    """Noisy images whose stripes run across (label 0) or down (label 1)."""
    samples = []
    for index in range(count):
        height, width = torch.randint(8, 48, (2,)).tolist()
        stripes = torch.randn(1, 1, width) if index % 2 else torch.randn(1, height, 1)
        samples.append((stripes + 0.3 * torch.randn(3, height, width), index % 2))
    return samples


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 3)
        self.head = nn.Linear(16, 2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(F.relu(self.conv(x)).mean([2, 3]))


def train(epochs: int = 5) -> float:
    """Returns the accuracy on fresh images."""
    torch.manual_seed(0)
    loader = DataLoader(striped_images(256), 16, shuffle=True, collate_fn=torchragged.collate)
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    for epoch in range(epochs):
        for images, labels in loader:
            loss = F.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}  loss {loss.item():.4f}")
    images, labels = torchragged.collate(striped_images(100))
    accuracy = (model(images).argmax(1) == labels).float().mean().item()
    print(f"accuracy {accuracy:.0%} on {images}")
    return accuracy


if __name__ == "__main__":
    train()
