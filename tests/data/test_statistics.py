import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader

from oracle import pack
from torchragged import RaggedBatch, channel_stats, collate
from torchragged.nn import Normalize


@pytest.mark.parametrize("batch_size", [1, 2])
def test_every_pixel_weighs_the_same(batch_size, capsys):
    samples = [(torch.zeros(1, 1, 1), 0), (torch.ones(1, 1, 3), 1)]
    mean, std = channel_stats(DataLoader(samples, batch_size, collate_fn=collate))
    assert (mean.item(), std.item()) == pytest.approx((0.75, 0.75**0.5 / 2), abs=1e-15)
    assert "100%" in capsys.readouterr().err


def test_a_large_mean_costs_no_precision():
    images = [torch.randn(3, *size).double() + 1e7 for size in [(400, 300), (1, 1), (7, 9)]]
    batches = [{"id": ["a"], "image": RaggedBatch.from_images(images[:2])}, None, images[2][None]]
    std, mean = torch.std_mean(pack(images) - 1e7, 0, correction=0)
    results = channel_stats(iter(batches), progress=False)
    torch.testing.assert_close(results, (mean + 1e7, std), rtol=0, atol=1e-8)
    assert images[2].min() > 1e6  # The input is as it was.


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.float16], ids=str)
def test_the_result_standardizes_the_data(backend, dtype):
    x = collate([torch.randint(0, 200, (3, side, 5)).to(dtype) for side in (2, 9)])
    x = x.to(backend.device)
    std, mean = torch.std_mean(Normalize(*channel_stats(x))(x).values().float(), 0, correction=0)
    assert mean.abs().max() < 1e-3 and (std - 1).abs().max() < 1e-3


def test_bad_input():
    x = collate([torch.ones(3, 2, 2)])
    for batches, message in [
        ([], "no images"),
        ([x, x[:, :1]], "batch 1 has 1 channels"),
        ([(torch.ones(3, 2, 2), 0)], "not a data set"),
        ([x.permute(0, 2, 3, 1)], r"\[N, C, H, W\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            channel_stats(batches, progress=False)


def test_only_torch_and_numpy_are_needed():
    code = """
import sys
sys.modules.update(dict.fromkeys(["PIL", "tqdm", "torchvision", "timm", "skimage", "pandas"]))
import numpy, torchragged
print(torchragged.channel_stats([torchragged.collate([numpy.ones((2, 2, 1))])])[0].item())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1.0\n"
