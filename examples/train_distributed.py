"""Trains on several processes, each of which takes about equally many pixels at every step.

torchrun --standalone --nproc-per-node 2 examples/train_distributed.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from classify import Classifier, striped_images
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import torchragged


def train(epochs: int = 5) -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpus else "gloo")

    torch.manual_seed(0)  # Every rank holds the same data set, and the sampler divides it.
    samples = striped_images(256)
    sampler = torchragged.PixelBudgetSampler([image.shape[1:] for image, _ in samples], 8000)
    loader = DataLoader(samples, batch_sampler=sampler, collate_fn=torchragged.collate)
    model = DistributedDataParallel(Classifier().to(device))
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)

    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        # Batches differ in length. Dividing by their mean length gives all images one weight.
        mean_length = len(samples) / (len(sampler) * dist.get_world_size())
        totals = torch.zeros(2, device=device)
        for images, labels in loader:
            logits = model(images.to(device, non_blocking=True))
            loss = F.cross_entropy(logits, labels.to(device, non_blocking=True), reduction="sum")
            optimizer.zero_grad()
            (loss / mean_length).backward()
            optimizer.step()
            totals[0] += loss.detach()
            totals[1] += len(images)
        dist.all_reduce(totals)
        if dist.get_rank() == 0:
            total_loss, seen = totals.tolist()
            print(f"epoch {epoch}  images {seen:.0f}  loss {total_loss / seen:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    train()
