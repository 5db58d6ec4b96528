"""Ten times the pixels, and ten times the images."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import nn

from benchmarks import networks
from benchmarks.measure import Contender, Step, race
from benchmarks.networks import TRAINING
from benchmarks.report import Row, Table, Target, show_bytes, show_time
from benchmarks.settings import Settings
from benchmarks.workloads import Sizes


def _row(small: Sizes, large: Sizes, settings: Settings) -> Row:
    torch.manual_seed(0)
    model = (
        nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1),
            nn.GroupNorm(4, 16),
            nn.MaxPool2d(2),
            nn.ReLU(inplace=True),
            nn.AdaptiveAvgPool2d(1),
        )
        .to(settings.device)
        .to(memory_format=torch.channels_last)
    )
    networks.check_model([model], model, TRAINING, small, settings)

    def prepare(sizes: Sizes, _: int) -> Step:
        return networks.model_step(model, TRAINING, "ragged", sizes, settings)

    contenders: dict[str, Contender] = {
        "1x": partial(prepare, small),
        "10x": partial(prepare, large),
    }
    timings = race(contenders, settings, memory=True)
    seconds, peaks = timings.seconds, timings.peak_bytes
    growth = {
        "time": float(np.median(seconds["10x"]) / np.median(seconds["1x"])),
        "memory": peaks["10x"] / peaks["1x"],
    }
    cells = {name: f"{show_time(seconds[name])}, {show_bytes(peaks[name])}" for name in contenders}
    cells |= {name: f"{ratio:.1f}x" for name, ratio in growth.items()}
    targets = [
        Target(name, growth[name], 11, at_most=True) for name in settings.targets(growth, {})
    ]
    return Row(cells, {"seconds": seconds, "peak_bytes": peaks, "growth": growth}, targets)


def tables(settings: Settings) -> Iterator[Table]:
    # Both batches are larger than a cache, or the ratio would measure the cache.
    rng = np.random.default_rng(0)
    few = rng.integers(150, 250, (16, 2)) // (8 if settings.quick else 1)
    many = rng.integers(4, 13, (100 if settings.quick else 10_000, 2))
    yield Table(
        "Scaling",
        "Time and peak memory of a training step of convolution, group norm, max pool, ReLU and "
        "global pool.",
        ["1x", "10x", "time", "memory"],
        [
            (f"10x the pixels in {len(few)} images", partial(_row, few, few * (2, 5), settings)),
            (
                f"10x the images, to {10 * len(many):,}",
                partial(_row, many, np.tile(many, (10, 1)), settings),
            ),
        ],
    )
