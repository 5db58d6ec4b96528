"""Runs each method over a folder, a batch at a time, and prints how they differ."""

import os
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from torchragged import _machine
from torchragged._adapt.adapted import adapt
from torchragged._batch import RaggedBatch
from torchragged._compare.methods import BATCH_PIXELS, METHODS, Model, padded_groups
from torchragged._extras import require
from torchragged.data.collation import collate
from torchragged.data.files import ImageFolder, read_image
from torchragged.data.sampler import PixelBudgetSampler
from torchragged.nn.normalize import Normalize

# These are inside scikit-image's wheel; many of its other samples are downloads.
SAMPLE_PHOTOS = (
    "astronaut.png",
    "camera.png",
    "chelsea.png",
    "clock_motion.png",
    "coffee.png",
    "coins.png",
    "motorcycle_left.png",
    "rocket.jpg",
)
_ROW = "{:<24} {:>10}  {:<28} {}"
_SUMMARY = "{:<11} {:>9} {:>19} {:>16} {:>14}"


def plain_text(text: str, stream: TextIO) -> str:
    """Escapes what a terminal would act on, and what the stream cannot encode."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class _Totals:
    """What the summary needs of the batches so far."""

    def __init__(self) -> None:
        self.photos = self.pixels = self.padded_pixels = 0
        self.seconds = dict.fromkeys(METHODS, 0.0)
        self.distances = {name: torch.zeros(()) for name in METHODS}
        self.agreements: Counter[str] = Counter()

    def add(self, sizes: list[list[int]], logits: dict[str, Tensor]) -> None:
        self.photos += len(sizes)
        self.pixels += sum(height * width for height, width in sizes)
        self.padded_pixels += sum(area for _, area in padded_groups(sizes))
        alone = logits["one by one"]
        for name, own in logits.items():
            self.distances[name] = self.distances[name].maximum((own - alone).abs().max())
            self.agreements[name] += int((own.argmax(1) == alone.argmax(1)).sum())

    def print(self) -> None:
        print()
        print(
            _SUMMARY.format(
                "method", "time", "largest logit error", "same prediction", "padding waste"
            )
        )
        for name in METHODS:
            waste = 1 - self.pixels / self.padded_pixels if name == "padded" else 0
            agreement = f"{self.agreements[name]} of {self.photos}"
            seconds, distance = f"{self.seconds[name]:.3f} s", f"{self.distances[name]:.1e}"
            print(_SUMMARY.format(name, seconds, distance, agreement, f"{waste:.0%}"))


def compare(
    folder: str | None, model: str, device: str | None, pretrained: bool, max_side: int
) -> None:
    timm, tqdm = require("timm", "demo"), require("tqdm", "demo").tqdm
    require("PIL", "demo")
    target = _machine.choose_device(device)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tqdm.write(
            plain_text(f"warning: {message}", sys.stderr), sys.stderr
        )
        warnings.filterwarnings("ignore", "collate dropped")  # Each file has been named by then.
        root, loader = _photos(folder, max_side)
        network, normalize, name_of = _load(timm, model, pretrained, target)
        weights = "pretrained" if pretrained else "random"
        place = _machine.describe(target)
        print(f"{model} with {weights} weights on {place}; sides limited to {max_side}\n")
        print(_ROW.format("photo", "size", "ragged", "padded"))
        totals = _Totals()
        count, watched = len(loader.dataset), sys.stdout.isatty() and sys.stderr.isatty()  # type: ignore[arg-type]
        with tqdm(total=count, unit="photo", leave=False, disable=not watched) as bar:
            for images, _, paths in filter(None, loader):
                batch = normalize(images.to(target, non_blocking=True))
                logits = _run_methods(network, batch, paths, totals)
                sizes = batch.image_sizes.tolist()
                totals.add(sizes, logits)
                bar.update(len(paths))
                guesses = [_predictions(logits[name], name_of) for name in ("ragged", "padded")]
                for path, (height, width), *own in zip(paths, sizes, *guesses):
                    name = plain_text(os.path.relpath(path, root), sys.stdout)
                    bar.write(_ROW.format(name, f"{height}x{width}", *own))
    if totals.photos == 0:
        raise OSError(f"none of the photos in {root!r} could be read")
    totals.print()


def _photos(folder: str | None, max_side: int) -> tuple[str, DataLoader[Any]]:
    photos: Any
    if folder is None:
        root = str(Path(require("skimage", "demo").__file__).with_name("data"))
        paths = [os.path.join(root, name) for name in SAMPLE_PHOTOS]
        photos = [(read_image(path, max_side=max_side), -1, path) for path in paths]
        sizes: Any = [image.shape[1:] for image, _, _ in photos]
    else:
        root = os.path.expanduser(folder)
        photos = ImageFolder(
            root, max_side=max_side, by_class=False, return_paths=True, skip_unreadable=True
        )
        sizes = photos.image_sizes
    sampler = PixelBudgetSampler(sizes, BATCH_PIXELS, shuffle=False, num_replicas=1)
    return root, DataLoader(photos, batch_sampler=sampler, collate_fn=collate)


def _load(
    timm: Any, name: str, pretrained: bool, device: torch.device
) -> tuple[Model, Normalize, Callable[[int], str]]:
    """The network, the normalization that it expects, and the name of each class."""
    torch.manual_seed(0)
    try:
        network = timm.create_model(name, pretrained=pretrained)
        if hasattr(network, "dynamic_img_size"):  # A ViT takes one size unless it is told more.
            any_size = {"dynamic_img_size": True, "dynamic_img_pad": True}
            network = timm.create_model(name, pretrained=pretrained, **any_size)
    except Exception as error:  # The hub's client has error types of its own.
        offline = " To run without a download, pass --no-pretrained." if pretrained else ""
        raise RuntimeError(f"cannot load the timm model {name!r}: {error}.{offline}") from error
    network.eval().requires_grad_(False).to(device, memory_format=torch.channels_last)
    config = timm.data.resolve_model_data_config(network)
    normalize = Normalize(config["mean"], config["std"])
    subset = timm.data.infer_imagenet_subset(network) if pretrained else None
    if subset is None:
        return adapt(network), normalize, "class {}".format
    describe = timm.data.ImageNetInfo(subset).index_to_description
    return adapt(network), normalize, lambda index: describe(index).split(",")[0]


def _run_methods(
    network: Model, batch: RaggedBatch, paths: list[str], totals: _Totals
) -> dict[str, Tensor]:
    logits = {}
    for name, method in METHODS.items():
        try:
            if totals.photos == 0:  # The first call rehearses, loads kernels and grows the heap.
                method(network, batch).cpu()
            if batch.is_cuda:
                torch.cuda.synchronize(batch.device)
            start = time.perf_counter()
            logits[name] = method(network, batch).cpu()
            totals.seconds[name] += time.perf_counter() - start
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            raise RuntimeError(
                f"the model cannot run {name} on the batch that starts at {paths[0]!r}: {error}"
            ) from error
    return logits


def _predictions(logits: Tensor, name_of: Callable[[int], str]) -> list[str]:
    chances, classes = logits.softmax(1).max(1)
    return [f"{name_of(c)} {chance:.0%}" for chance, c in zip(chances.tolist(), classes.tolist())]
