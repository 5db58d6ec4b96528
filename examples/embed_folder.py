"""Embeds each photo of a folder at its own size, and writes file names beside vectors.

python examples/embed_folder.py FOLDER embeddings.csv
"""

import argparse
import csv
from pathlib import Path

import timm
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

import torchragged


@torch.inference_mode()
def embed(folder: Path, output: Path, model: torch.nn.Module, device: str, workers: int) -> None:
    photos = torchragged.ImageFolder(
        folder, max_side=1024, by_class=False, return_paths=True, skip_unreadable=True
    )
    loader = DataLoader(
        photos,
        batch_sampler=torchragged.PixelBudgetSampler(photos.image_sizes, 4_000_000, shuffle=False),
        collate_fn=torchragged.collate,
        num_workers=workers,
        pin_memory=device != "cpu",
    )
    config = timm.data.resolve_model_data_config(model)
    normalize = torchragged.nn.Normalize(config["mean"], config["std"])
    model.eval().to(device)
    with output.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        writer = csv.writer(file)
        # A batch is None if none of its files could be decoded.
        for index, (images, _, paths) in enumerate(filter(None, tqdm(loader, unit="batch"))):
            vectors = model(normalize(images.to(device, non_blocking=True))).cpu()
            if index == 0:
                writer.writerow(["file", *range(vectors.shape[1])])
            for path, vector in torchragged.decollate((paths, vectors)):
                writer.writerow([path, *vector.numpy()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Embeds a folder of photos into a CSV file.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    network = timm.create_model(options.model, pretrained=True, num_classes=0)
    embed(options.folder, options.output, network, options.device, options.workers)
